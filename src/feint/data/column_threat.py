"""The threat model of a table, from --eps, --fixed, --integer and --categorical."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feint import parsing
from feint.data.readers.one_hot import Group
from feint.data.readers.tables import Table, find_column
from feint.errors import FeintError
from feint.threats.tabular import Columns

#: One radius, such as `0.5sd`, or `name=radius` pairs with `*` for the other columns.
Radii = float | str | Mapping[str, float | str]


def _split_list(given: str | Sequence[str]) -> list[str]:
    parts = given.split(",") if isinstance(given, str) else given
    return [part.strip() for part in parts if part.strip()]


def listed_columns(table: Table, option: str, given: str | Sequence[str]) -> set[int]:
    """The positions of the columns that an option names."""
    names = table.names
    return {names.index(find_column(names, name, f"--{option}")) for name in _split_list(given)}


def _radii_by_name(names: Sequence[str], eps: Radii) -> dict[str, Any]:
    """The radii as they were written, under each column's exact name or `*`."""
    if not isinstance(eps, Mapping):
        if "=" not in str(eps):
            return {"*": eps}
        pairs = (part.rpartition("=") for part in _split_list(str(eps)))
        eps = {name.strip() or "*": radius for name, _, radius in pairs}
    return {name if name == "*" else find_column(names, name, "--eps"): eps[name] for name in eps}


def _radius(text: Any, column: NDArray[np.float64]) -> float:
    """A radius in the column's units. The suffix `sd` counts standard deviations."""
    if isinstance(text, str) and text.strip().endswith("sd"):
        return parsing.radius(text.strip().removesuffix("sd")) * float(column.std())
    return parsing.radius(text)


def _is_zero(radius: Any) -> bool:
    return radius is not None and not _radius(radius, np.arange(2.0))


def _one_hot_groups(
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
        elif unlisted := [at for at in moving if at not in numbers and at not in categorical]:
            raise FeintError(
                f"The 0s and 1s of {table.naming(unlisted)} may encode a category; list them in "
                "--categorical to let them switch or in --fixed to keep them, or give each its own "
                "radius in --eps to move them as numbers."
            )
    return groups


def column_threat(
    table: Table, eps: Radii, bounds: tuple[float, float] | None, **kinds: str | Sequence[str]
) -> Columns:
    """A radius for each column. `kinds` lists the `fixed`, `integer` and `categorical` ones."""
    names, values = table.names, table.values
    fixed, integer, categorical = (
        listed_columns(table, kind, kinds[kind]) for kind in ("fixed", "integer", "categorical")
    )
    given = _radii_by_name(names, eps)
    written = [given.get(name, given.get("*")) for name in names]
    allowed = {at: tuple(np.unique(values[:, at]).tolist()) for at in categorical}
    allowed |= {at: tuple(map(float, range(len(words)))) for at, words in table.texts.items()}
    # A radius of 0 fixes a column that is not listed as a category.
    fixed |= {at for at, radius in enumerate(written) if _is_zero(radius)} - allowed.keys()
    numbers = {at for at, name in enumerate(names) if name in given and at not in allowed}
    groups = _one_hot_groups(table, categorical, fixed, numbers)
    allowed |= {at: (0.0, 1.0) for group in groups for at in group.columns}
    radii = {}
    for at, name in enumerate(names):
        if at in fixed:
            radii[name] = 0.0
        elif at in allowed:
            radii[name] = allowed[at][-1] - allowed[at][0]
        elif written[at] is None:
            raise FeintError(
                f"--eps gives no radius for {name}; add {name}=RADIUS or *=RADIUS, or list it in "
                "--fixed."
            )
        else:
            radii[name] = _radius(written[at], values[:, at])
        if at in integer and (values[:, at] % 1).any():
            fix = "leave it out, or round the column"
            raise FeintError(f"--integer {name} holds fractions; {fix}.")
    if not bounds:  # a range that no allowed change reaches
        reach = np.array(list(radii.values()))
        bounds = math.floor((values - reach).min()) - 1, math.ceil((values + reach).max()) + 1
    members = tuple(group.columns for group in groups)
    dropped = tuple(number for number, group in enumerate(groups) if group.dropped)
    integers = tuple(sorted(integer))
    return Columns(1.0, *bounds, radii, integers, allowed, groups=members, dropped=dropped)
