"""Data from a table, with a row for each input."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from feint.data.labels import NAMES
from feint.data.readers.arrays import from_arrays
from feint.data.readers.one_hot import Group, find_groups
from feint.data.readers.sheets import as_numbers, require_filled
from feint.data.source import Source
from feint.errors import FeintError, extra

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Table:
    """A table's inputs, as rows × columns. A text column holds positions in its `texts` list."""

    names: list[str]
    values: NDArray[np.float64]
    texts: dict[int, list[str]]

    def with_categories(self, categories: Mapping[str, Sequence[str]]) -> Table:
        """The same table, whose text columns may also take the `categories` of a model's encoder.

        A word that differs from one of those only in Unicode form or in outer spaces becomes it.
        """
        texts = {}
        for at, words in self.texts.items():
            known = categories.get(self.names[at], ())
            spelling = {_plain(word): word for word in known}
            exact = set(known)
            own = [word if word in exact else spelling.get(_plain(word), word) for word in words]
            present = set(own)
            texts[at] = own + [word for word in known if word not in present]
        return replace(self, texts=texts)

    def groups(self, listed: Collection[int] = ()) -> list[Group]:
        """The columns that are, or may be, one-hot. `listed` are those known to be categorical."""
        numbers = [at for at in range(len(self.names)) if at not in self.texts]
        return find_groups(self.names, self.values, numbers, listed)

    def naming(self, columns: Sequence[int]) -> str:
        """The first few of these columns, for a message."""
        more = f" and {len(columns) - 6} more" if len(columns) > 6 else ""
        return ",".join(self.names[at] for at in columns[:6]) + more

    def frame(self, rows: Any) -> pd.DataFrame:
        """`rows` (N × columns) as a DataFrame, with text columns as text again."""
        columns = dict(zip(self.names, np.asarray(rows).T, strict=True))
        for at, words in self.texts.items():
            codes = np.rint(columns[self.names[at]]).astype(int)
            columns[self.names[at]] = np.array(words)[codes.clip(0, len(words) - 1)]
        return extra("pandas", "tables").DataFrame(columns)


def _plain(text: str) -> str:
    return normalize("NFKC", text).strip()


def find_column(names: Sequence[str], wanted: str, option: str) -> str:
    """The column with this name, in any letter case or Unicode form if no other fits."""
    alike = [name for name in names if _plain(name).casefold() == _plain(wanted).casefold()]
    found = [name for name in alike if name == wanted] or alike
    if not found:  # LightGBM saves a space in a name as an underscore
        found = [name for name in names if name.replace(" ", "_") == wanted]
    if len(found) != 1:
        raise FeintError(f"{option} {wanted} is not a column; some are {', '.join(names[:20])}.")
    return found[0]


def split_labels(
    frame: pd.DataFrame, label: str | None, inputs: Collection[str] = (),
    numerals: Collection[str] = (),
) -> tuple[pd.DataFrame, Any]:  # fmt: skip
    """The table without its labels, and those. `inputs` are columns known not to be labels.

    `numerals` are class names that look like numbers. Text that is all among them stays text.
    """
    frame = frame.rename(columns=str)
    names = [name for name in frame.columns if name not in inputs]
    if label is None:
        usual = [name for name in names if name.lower() in NAMES[1:]]
        few = max(2, len(frame) // 2)
        likely = [name for name in names if frame[name].nunique() <= few or name.lower() in NAMES]
        if len(usual) != 1 and likely:
            raise FeintError(
                f"The column {likely[-1]} might hold the labels; name their column with --label, "
                "or give --label none."
            )
        label = usual[0] if len(usual) == 1 else "none"
    if label == "none" and label not in names:
        return frame, None
    label = find_column(list(frame.columns), label, "--label")
    require_filled(column := frame[label])
    text = column.astype(str).str.replace(",", ".")
    numbers = extra("pandas", "tables").to_numeric(text, errors="coerce")
    y = column.to_numpy(str) if numbers.isna().any() else np.array(as_numbers(column))
    if column.dtype.kind == "O" and numbers.isin([*map(int, numerals)]).all():
        y = y.astype(int).astype(str)
    return frame.drop(columns=label), y


def from_frame(
    name: str, frame: pd.DataFrame, y: Any, wanted: Sequence[str] = ()
) -> tuple[Source, Table]:
    """A table of inputs. `wanted` are the columns that the model asks for, in its order."""
    frame = frame.rename(columns=str)
    if wanted:
        found = [find_column(list(frame.columns), column, "The model's input") for column in wanted]
        frame = frame[found].set_axis(list(wanted), axis=1)
    if frame.empty:
        raise FeintError("The data is empty; give at least one labelled input.")
    columns, texts = [], {}
    for at, column in enumerate(frame.columns):
        if (numbers := as_numbers(frame[column])) is None:
            words, codes = np.unique(frame[column].to_numpy(str), return_inverse=True)
            texts[at] = words.tolist()
        columns.append(codes if numbers is None else numbers.to_numpy())
    table = Table(list(frame.columns), np.stack(columns, 1).astype(float), texts)
    return replace(from_arrays(table.values, y), name=name), table
