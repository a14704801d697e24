"""Data from a table: a row for each input, and the threat that suits its columns."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from feint import parsing
from feint.data.labels import NAMES
from feint.data.readers.arrays import from_arrays
from feint.data.readers.one_hot import Group, find_groups
from feint.data.readers.sheets import as_numbers, require_filled
from feint.data.source import Source
from feint.errors import FeintError, extra
from feint.threats.tabular import Columns

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Table:
    """The inputs' columns. Text is held as positions in a list of the column's values."""

    names: list[str]
    values: NDArray[np.float64]
    texts: dict[int, list[str]]

    def knowing(self, categories: Mapping[str, Sequence[str]]) -> Table:
        """The same table, whose text columns may also take these values."""
        more = {at: categories.get(self.names[at], ()) for at in self.texts}
        texts = {at: list(dict.fromkeys([*words, *more[at]])) for at, words in self.texts.items()}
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
        """Rows in the user's own units and words."""
        columns = dict(zip(self.names, np.asarray(rows).T, strict=True))
        for at, words in self.texts.items():
            codes = np.rint(columns[self.names[at]]).astype(int)
            columns[self.names[at]] = np.array(words)[codes.clip(0, len(words) - 1)]
        return extra("pandas", "tables").DataFrame(columns)


def find_column(names: Sequence[str], wanted: str, option: str) -> str:
    """The column with this name, in any letter case if no other fits."""
    found = [n for n in names if n == wanted] or [
        n for n in names if n.casefold() == wanted.casefold()
    ]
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
        likely = [
            n for n in names if frame[n].nunique() <= max(2, len(frame) // 2) or n.lower() in NAMES
        ]
        if len(usual) != 1 and likely:
            raise FeintError(
                f"The column {likely[-1]} might hold the labels; name their column with --label, "
                "or give --label none."
            )
        label = usual[0] if len(usual) == 1 else "none"
    if label == "none" and label not in names:
        return frame, None
    label = find_column(list(frame.columns), label, "--label")
    require_filled(frame[label])
    numbers = extra("pandas", "tables").to_numeric(
        frame[label].astype(str).str.replace(",", "."), errors="coerce"
    )
    y = frame[label].to_numpy(str) if numbers.isna().any() else np.array(as_numbers(frame[label]))
    if frame[label].dtype.kind == "O" and numbers.isin([*map(int, numerals)]).all():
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


def _listed(given: str | Sequence[str]) -> list[str]:
    parts = given.split(",") if isinstance(given, str) else given
    return [part.strip() for part in parts if part.strip()]


def listed_columns(table: Table, option: str, given: str | Sequence[str]) -> set[int]:
    """The positions of the columns that an option names."""
    names = table.names
    return {names.index(find_column(names, name, f"--{option}")) for name in _listed(given)}


def _radius(text: Any, column: NDArray[np.float64]) -> float:
    if isinstance(text, str) and text.strip().endswith("sd"):
        return parsing.radius(text.strip().removesuffix("sd")) * float(column.std())
    return parsing.radius(text)


def _is_zero(radius: Any) -> bool:
    return radius is not None and not _radius(radius, np.arange(2.0))


def _kept_valid(
    table: Table, categorical: set[int], fixed: set[int], numbers: set[int]
) -> list[Group]:
    """The one-hot groups that may change. `numbers` are columns that have their own radius."""
    groups = []
    for group in table.groups(categorical | fixed if categorical else ()):
        moving = [at for at in group.columns if at not in fixed]
        if numbers.issuperset(moving):
            continue
        if group.sure and numbers.intersection(moving):
            raise FeintError(
                f"The columns {table.naming(moving)} are one-hot; give none of them a radius in "
                "--eps to keep them so, or each of them one to move them as numbers."
            )
        if group.sure:
            groups.append(group)
        elif unsaid := [at for at in moving if at not in numbers and at not in categorical]:
            raise FeintError(
                f"The 0s and 1s of {table.naming(unsaid)} may encode a category; list them in "
                "--categorical to let them switch or in --fixed to keep them, or give each its own "
                "radius in --eps to move them as numbers."
            )
    return groups


def column_threat(
    table: Table,
    eps: float | str | Mapping[str, float | str],
    bounds: tuple[float, float] | None,
    **kinds: str | Sequence[str],
) -> Columns:
    """`eps` is one radius, such as `0.5sd`, or `name=radius` pairs with `*` for the other columns.

    `kinds` lists the `fixed`, `integer` and `categorical` columns.
    """
    names, values = table.names, table.values
    fixed, integer, categorical = (
        listed_columns(table, kind, kinds[kind]) for kind in ("fixed", "integer", "categorical")
    )
    if not isinstance(eps, Mapping):
        pairs = (
            (part.rpartition("=") for part in _listed(str(eps)))
            if "=" in str(eps)
            else [("", "", eps)]
        )
        eps = {name.strip() or "*": radius for name, _, radius in pairs}
    given = {
        "*" if name == "*" else find_column(names, name, "--eps"): r for name, r in eps.items()
    }
    allowed = {at: tuple(np.unique(values[:, at]).tolist()) for at in categorical}
    allowed |= {at: tuple(map(float, range(len(words)))) for at, words in table.texts.items()}
    # A radius of 0 holds a column that is not listed as a category.
    zero = (at for at, name in enumerate(names) if _is_zero(given.get(name, given.get("*"))))
    fixed |= set(zero) - allowed.keys()
    numbers = {at for at, name in enumerate(names) if name in given and at not in allowed}
    groups = _kept_valid(table, categorical, fixed, numbers)
    allowed |= {at: (0.0, 1.0) for group in groups for at in group.columns}
    radii = {}
    for at, name in enumerate(names):
        if at in fixed:
            radii[name] = 0.0
        elif at in allowed:
            radii[name] = allowed[at][-1] - allowed[at][0]
        elif (radius := given.get(name, given.get("*"))) is None:
            raise FeintError(
                f"--eps gives no radius for {name}; add {name}=RADIUS or *=RADIUS, or list it in "
                "--fixed."
            )
        else:
            radii[name] = _radius(radius, values[:, at])
        if at in integer and (values[:, at] % 1).any():
            raise FeintError(
                f"--integer {name} holds fractions; leave it out, or round the column."
            )
    reach = np.array(list(radii.values()))
    low, high = bounds or (
        math.floor((values - reach).min()) - 1,
        math.ceil((values + reach).max()) + 1,
    )
    return Columns(
        1.0,
        low,
        high,
        radii,
        tuple(sorted(integer)),
        allowed,
        groups=tuple(group.columns for group in groups),
        dropped=tuple(number for number, group in enumerate(groups) if group.dropped),
    )
