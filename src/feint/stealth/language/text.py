"""The owner's text: a text file, a table, JSON Lines, or strings and tables from Python."""

from __future__ import annotations

import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from feint.data.readers.documents import Row, documents
from feint.errors import FeintError, explained
from feint.options import TOKENS

#: So many characters are read for each token that is wanted. A token has about four, so the tokens
#: are drawn from several times as much text, and a larger file is read no further.
_CHARACTERS_PER_TOKEN = 32
#: The text column is chosen on so many rows.
_SNIFFED_ROWS = 100
_TEXT_NAMES = ("text", "sentence", "content", "document", "messages")
_LABEL_NAMES = ("label", "labels", "class", "target")


@dataclass
class Texts:
    """Documents in a seeded random order, and their labels as the data has them."""

    strings: list[str]
    labels: list[Any] | None = None
    name: str = "text in memory"

    def __len__(self) -> int:
        return len(self.strings)

    def __iter__(self) -> Iterator[str]:
        return iter(self.strings)

    def __getitem__(self, part: slice) -> Texts:
        return Texts(self.strings[part], self.labels and self.labels[part], self.name)


def read_text(
    data: Any,
    column: str | None = None,
    label: str | None = None,
    most_tokens: int = TOKENS,
    seed: int = 0,
) -> Texts:
    """The documents in `data`, from its start, until there are ample for `most_tokens`.

    `column` and `label` name a table's columns, where its headings do not make them plain.
    """
    if isinstance(data, Texts):
        return data
    named = isinstance(data, str | os.PathLike)
    name = os.fspath(data) if named else Texts.name
    room, pairs = _CHARACTERS_PER_TOKEN * most_tokens, []
    fix = "a language model needs text: Parquet, or a text file, CSV or JSON Lines saved as UTF-8"
    source = documents(Path(data).expanduser()) if named else (row for row in _rows(data))
    with explained(f"{name} cannot be read", fix), closing(source):
        for text, its_label in _pairs(source, name, column, label):
            if text.strip():
                pairs.append((text[:room], its_label))
                if (room := room - len(text)) <= 0:
                    break
    if not pairs:
        raise FeintError(f"There is no text in {name}; give some ordinary text.")
    random.Random(seed).shuffle(pairs)
    strings, labels = map(list, zip(*pairs, strict=True))
    return Texts(strings, None if all(one is None for one in labels) else labels, name)


def _rows(data: Any) -> Iterable[Row]:
    """The strings or rows of something in memory."""
    if hasattr(data, "itertuples"):  # a DataFrame
        rows = data.itertuples(index=False, name=None)
        return (dict(zip(data.columns, row, strict=True)) for row in rows)
    if hasattr(data, "to_batches"):  # an Arrow table
        return (row for batch in data.to_batches(1024) for row in batch.to_pylist())
    if isinstance(data, Mapping):
        return (dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True))
    if not isinstance(data, Iterable):
        raise FeintError(f"The text cannot be a {type(data).__name__}; give strings or a file.")
    return data


def _pairs(
    rows: Iterator[Row], name: str, column: str | None, label: str | None
) -> Iterator[tuple[str, Any]]:
    """Each row's text and label."""
    first = list(islice(rows, _SNIFFED_ROWS))
    if tabular := [row for row in first if isinstance(row, Mapping)]:
        headings = list(dict.fromkeys(chain.from_iterable(tabular)))
        if label is None:
            label = next((h for h in headings if _plain(h) in _LABEL_NAMES), None)
        else:
            label = _heading(headings, "--label", label, name)
        if column is None:
            column = _text_column(tabular, [h for h in headings if h != label], name)
        else:
            column = _heading(headings, "--column", column, name)
    elif first and (column or label):
        raise FeintError(f"{name} has no columns; leave out --{'column' if column else 'label'}.")
    for row in chain(first, rows):
        if isinstance(row, Mapping):
            yield _as_text(row.get(column)), None if label is None else row.get(label)
        elif isinstance(row, str) or _is_missing(row):
            yield _as_text(row), None
        else:
            raise FeintError(
                f"A language model reads text, and {name} holds a {type(row).__name__}; give "
                "strings, or a table with a column of them."
            )


def _is_missing(cell: Any) -> bool:
    """Whether it is None, NaN or pandas' NA."""
    return cell is None or str(cell) in ("nan", "<NA>")


def _plain(heading: Any) -> str:
    return str(heading).strip().lower()


def _heading(headings: Sequence[Any], flag: str, wanted: str, name: str) -> Any:
    if wanted in headings:
        return wanted
    for heading in headings:
        if _plain(heading) == _plain(wanted):
            return heading
    known = ", ".join(repr(heading)[:40] for heading in headings[:20])
    raise FeintError(f"{name} has no column {wanted}; give {flag} one of {known}.")


def _text_column(rows: Sequence[Mapping[Any, Any]], headings: Sequence[Any], name: str) -> Any:
    """The column with a usual name, or else the one that has most of the words."""
    for usual in _TEXT_NAMES:
        for heading in headings:
            if _plain(heading) == usual:
                return heading
    letters = {
        heading: sum(sum(map(str.isalpha, _as_text(row.get(heading))[:1000])) for row in rows)
        for heading in headings
    }
    if not any(letters.values()):
        raise FeintError(f"No column of {name} holds text; give a table with a column of it.")
    ranked = sorted(letters, key=letters.__getitem__, reverse=True)
    if len(ranked) > 1 and letters[ranked[0]] < 2 * letters[ranked[1]]:
        raise FeintError(
            f"Both {ranked[0]!r:.40} and {ranked[1]!r:.40} of {name} hold text; name one with "
            "--column."
        )
    return ranked[0]


def _as_text(cell: Any) -> str:
    """A cell's text. A conversation gives its turns, one a line, and a missing value none."""
    if isinstance(cell, str):
        return cell.encode(errors="replace").decode()  # a tokenizer refuses half a surrogate pair
    if isinstance(cell, Mapping):
        return _as_text(cell.get("content") or cell.get("text") or cell.get("value"))
    if isinstance(cell, list | tuple | np.ndarray):
        return "\n".join(filter(None, map(_as_text, cell)))
    return ""
