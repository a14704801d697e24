"""Matches the words in a table's column to the categories that a model knows."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from feint.data.readers.sheets import MISSING, NOT_AVAILABLE
from feint.errors import FeintError

if TYPE_CHECKING:
    import pandas as pd


def folded(text: str) -> str:
    """The text without what a reader would overlook: case, spaces, Unicode form, unseen marks."""
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return "".join(c for c in text if not c.isspace() and unicodedata.category(c) != "Cf")


def _key(word: str) -> str:
    """What alike words share, less a full stop. A spreadsheet turns the code 007 into 7 or 7.0."""
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", folded(word).removesuffix("."))


def as_words(column: pd.Series[Any], known: Sequence[str], typed: bool) -> list[str | None]:
    """Each cell as the model spells it, or None if it is missing.

    In a file that is `typed` as text, a word such as NA means missing unless the model knows it.
    """
    exact, alike = set(known), defaultdict(list)
    for word in known:
        alike[_key(word)].append(word)
    blanks = (MISSING | {"none"} if known else NOT_AVAILABLE) if typed else set()
    cells = column.astype(str).tolist()

    def spelled(word: str) -> str | None:
        if word in exact:
            return word
        matches = alike.get(_key(word), [])
        same_case = [one for one in matches if _trimmed(one) == _trimmed(word)]
        if len(matches := same_case or matches) > 1:
            raise FeintError(
                f"{word!r} in row {column.index[cells.index(word)]} of {column.name} could be the "
                f"model's {matches[0]!r} or its {matches[1]!r}; write one of those."
            )
        return matches[0] if matches else None if word.lower() in blanks else word

    spelling = {word: spelled(word) for word in column.dropna().astype(str).unique()}
    return [None if gap else spelling[cell] for cell, gap in zip(cells, column.isna(), strict=True)]


def _trimmed(word: str) -> str:
    return unicodedata.normalize("NFKC", word).strip()
