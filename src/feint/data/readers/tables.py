"""Data from a table, with a row for each input."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feint.data.labels import NAMES
from feint.data.readers.arrays import from_arrays
from feint.data.readers.categories import as_words, folded
from feint.data.readers.one_hot import Group, find_groups
from feint.data.readers.sheets import as_numbers, require_filled
from feint.data.source import Source
from feint.errors import FeintError, extra

if TYPE_CHECKING:
    import pandas as pd


class Expected(NamedTuple):
    """What a model knows of the table that it takes."""

    #: Its columns, in its order.
    columns: Sequence[str] = ()
    #: By column, the words or numbers that it knows as categories, in its order.
    categories: Mapping[str, Sequence[Any]] = MappingProxyType({})
    #: The columns that it must get as pandas categories.
    typed: Collection[str] = ()


@dataclass(frozen=True)
class Table:
    """A table's inputs, as rows × columns. A text column holds positions in its `texts` list.

    A missing value is NaN, in a text column too.
    """

    names: list[str]
    values: NDArray[np.float64]
    texts: dict[int, list[str]]
    #: For a column of numbers that the model or its type shows to be categories, all of those.
    levels: dict[int, list[float]] = field(default_factory=dict)
    #: The pandas category type of each column that the model gets as one.
    dtypes: dict[int, Any] = field(default_factory=dict)
    #: The text columns in which a missing value was None, which an encoder tells from NaN.
    nones: set[int] = field(default_factory=set)

    def groups(self, listed: Collection[int] = ()) -> list[Group]:
        """The columns that are, or may be, one-hot. `listed` are those known to be categorical."""
        numbers = [at for at in range(len(self.names)) if at not in self.texts | self.levels]
        return find_groups(self.names, self.values, numbers, listed)

    def naming(self, columns: Sequence[int]) -> str:
        """The first few of these columns, for a message."""
        more = f" and {len(columns) - 6} more" if len(columns) > 6 else ""
        return ",".join(self.names[at] for at in columns[:6]) + more

    def frame(self, rows: Any) -> pd.DataFrame:
        """`rows` (N × columns) as a DataFrame, with text and category columns as they were."""
        pandas, columns = extra("pandas", "tables"), list(np.asarray(rows).T)
        for at, words in self.texts.items():
            codes = np.nan_to_num(np.rint(columns[at]).clip(0, len(words) - 1), nan=-1).astype(int)
            cells = np.array([*words, None if at in self.nones else np.nan], object)[codes]
            as_given = at in self.nones or (codes < 0).all()
            columns[at] = pandas.Series(cells, dtype=object if as_given else None)
        for at, dtype in self.dtypes.items():
            own = dtype.categories
            own = own.astype(str) if at in self.texts else own.astype(np.asarray(rows).dtype)
            columns[at] = pandas.Categorical.from_codes(own.get_indexer(columns[at]), dtype=dtype)
        return pandas.DataFrame(dict(zip(self.names, columns, strict=True)))


def find_column(names: Sequence[str], wanted: str, option: str) -> str:
    """The column with this name, in any letter case, spacing or Unicode form if no other fits."""
    found = [name for name in names if name == wanted]
    found = found or [name for name in names if folded(name) == folded(wanted)]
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
    name: str, frame: pd.DataFrame, y: Any, expected: Expected, typed: bool = False
) -> tuple[Source, Table]:
    """A table of inputs, as the model expects it. In a `typed` one, every cell is text."""
    frame = frame.rename(columns=str)
    if wanted := expected.columns:
        found = [find_column(list(frame.columns), column, "The model's input") for column in wanted]
        frame = frame[found].set_axis(list(wanted), axis=1)
    if frame.empty:
        raise FeintError("The data is empty; give at least one labelled input.")
    table = Table(list(frame.columns), np.empty(frame.shape), {})
    for at, column in enumerate(table.names):
        _read_column(table, at, frame[column], expected, typed)
    names = {"name": name, "row_names": frame.index, "column_names": table.names}
    return replace(from_arrays(table.values, y), **names), table  # type: ignore[arg-type]


def _read_column(
    table: Table, at: int, column: pd.Series[Any], expected: Expected, typed: bool
) -> None:
    """Fill in one column of the table, with all the categories that it or the model has."""
    pandas, name = extra("pandas", "tables"), table.names[at]
    own: Any = column.dtype if column.dtype.name == "category" else None
    known = [one for one in expected.categories.get(name, ()) if not pandas.isna(one)]
    known = known or ([] if own is None else own.categories.tolist())
    column = column if own is None else column.astype(object)
    # An encoder's categories may be those of a column that an earlier step makes, by this name.
    sure, spelled = own is not None or name in expected.typed, [str(one) for one in known]
    of_words = not all(isinstance(one, Real) for one in known)
    words = as_words(column, spelled, typed) if of_words else []
    is_text = of_words and (sure or not any(words) or bool(set(words).intersection(spelled)))
    if is_text or (numbers := as_numbers(column)) is None:
        words = words or as_words(column, spelled, typed)
        present = sorted({word for word in words if word is not None})
        table.texts[at] = list(dict.fromkeys([*present, *spelled]))
        codes: dict[str | None, int] = {word: code for code, word in enumerate(table.texts[at])}
        table.values[:, at] = [codes.get(word, np.nan) for word in words]
        unknown: list[Any] = sorted(set(present).difference(spelled))
        if any(cell is None for cell in column[column.isna()]):
            table.nones.add(at)
    else:
        table.values[:, at], given = numbers, numbers[~np.isnan(numbers)]
        if not known or of_words or not (sure or 2 * np.isin(given, known).sum() >= len(given)):
            return
        unknown = [int(n) if n.is_integer() else n for n in np.setdiff1d(given, known).tolist()]
        table.levels[at] = sorted(map(float, [*known, *unknown]))
    if known and sure:
        table.dtypes[at] = pandas.CategoricalDtype([*known, *unknown], bool(own and own.ordered))
