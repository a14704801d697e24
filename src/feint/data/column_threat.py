"""The threat model of a table, from --eps, --range, --fixed, --integer and --categorical."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from feint.data import amounts
from feint.data.readers.one_hot import Group
from feint.data.readers.tables import Table, find_column
from feint.data.source import Source
from feint.errors import FeintError
from feint.threats.tabular import Columns, SparseColumns


def listed_columns(table: Table, option: str, given: str | Sequence[str]) -> set[int]:
    """The positions of the columns that an option names."""
    names = table.names
    listed = amounts.split_list(given)
    return {names.index(find_column(names, name, f"--{option}")) for name in listed}


def _by_name(names: Sequence[str], given: Any, option: str) -> dict[str, Any]:
    """A mapping, or `name=entry` pairs, under each column's exact name or `*` for the others."""
    if isinstance(given, Mapping):
        pairs = [(str(name), entry) for name, entry in given.items()]
    else:
        parts = (part.rpartition("=") for part in amounts.split_list(given))
        pairs = [(name.strip() or "*", entry) for name, _, entry in parts]
    found: dict[str, Any] = {}
    for name, entry in pairs:
        if (name := name if name == "*" else find_column(names, name, option)) in found:
            raise FeintError(f"{option} has {name} twice; give it once.")
        found[name] = entry
    return found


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


class ColumnRules:
    """What the options say of each column, apart from its radius."""

    def __init__(
        self, table: Table, source: Source, ranges: Any, bounds: tuple[float, float] | None,
        **kinds: str | Sequence[str],
    ) -> None:  # fmt: skip
        """`ranges` are by name, `bounds` for all; `kinds` are `fixed`, `integer`, `categorical`."""
        self.table, self.source, self.bounds = table, source, bounds
        self.fixed, self.integer, self.categorical = (
            listed_columns(table, kind, kinds[kind]) for kind in ("fixed", "integer", "categorical")
        )
        self.ranges = _by_name(table.names, ranges or {}, "--range")
        #: Each column without its missing values, or a single 0 if it has no others.
        self.values = [
            one[one == one] if (one == one).any() else np.zeros(1) for one in table.values.T
        ]
        for at in sorted(self.integer):
            if (self.values[at] % 1).any():
                fix = "leave it out, or round the column"
                raise FeintError(f"--integer {table.names[at]} holds fractions; {fix}.")

    def box(self, eps: Any) -> Columns:
        """A radius for each column, from one such as `0.5sd` or from one for each name."""
        names, named = self.table.names, isinstance(eps, Mapping) or "=" in str(eps)
        # A sign means a direction only after a name.
        given = _by_name(names, eps, "--eps") if named else {"*": eps}

        def reach(name: str, deviation: float) -> tuple[float, float]:
            if (written := given.get(name, given.get("*"))) is None:
                raise FeintError(
                    f"--eps gives no radius for {name}; add {name}=RADIUS or *=RADIUS, or list it "
                    "in --fixed."
                )
            if named:
                return amounts.reach(name, written, deviation)
            return (amounts.radius(written, deviation),) * 2

        # A radius of 0 fixes a column that it names, and otherwise all but categories.
        categories = self._categories()
        written = {at for at, name in enumerate(names) if name in given}
        others = set(range(len(names))) - categories.keys() if "*" in given else set()
        zero = {at for at in written | others if not any(reach(names[at], 1))} - self.categorical
        fields = self._kinds(self.fixed | zero, written - categories.keys())
        sides = {at: reach(names[at], float(self.values[at].std())) for at in fields.pop("numbers")}
        for at in written.intersection(fields["categories"]):
            if len(set(reach(names[at], 1))) > 1:
                raise _has_no_order("--eps", names[at])
        fields = self._bounded(fields, sides)
        limits = fields["limits"].values()
        return Columns(1.0, *self._outer(limits), **fields)

    def sparse(self, eps: float) -> SparseColumns:
        """A count of columns. Where no range is given, each keeps the one it has in the data."""
        fields = self._kinds(self.fixed, set())
        fields = self._bounded(fields, dict.fromkeys(numbers := fields.pop("numbers"), (1.0, 1.0)))
        limits, sides, ranges = fields["limits"], fields["sides"], fields["ranges"]
        for at in numbers:
            usual = self.bounds or (float(self.values[at].min()), float(self.values[at].max()))
            low, high = ranges.get(at, (None, None))
            ranges[at] = usual[0] if low is None else low, usual[1] if high is None else high
            limits[self.table.names[at]] *= (width := ranges[at][1] - ranges[at][0])
            if at in sides:
                sides[at] = sides[at][0] * width, sides[at][1] * width
        free = [bool(limit) for limit in limits.values()]
        bounds = self._outer(limits.values())
        return SparseColumns(eps, *bounds, **fields, mask=None if all(free) else torch.tensor(free))

    def _categories(self) -> dict[int, tuple[float, ...]]:
        """The values of each column that is a category on its own."""
        table = self.table
        allowed = {at: tuple(np.unique(self.values[at]).tolist()) for at in self.categorical}
        allowed |= {at: tuple(levels) for at, levels in table.levels.items()}
        return allowed | {at: tuple(map(float, range(len(w)))) for at, w in table.texts.items()}

    def _kinds(self, fixed: set[int], named: set[int]) -> dict[str, Any]:
        """A threat's fields, and its `numbers`: the free columns whose limits are still 0."""
        names, allowed = self.table.names, self._categories()
        groups = _one_hot_groups(self.table, self.categorical, fixed, named)
        allowed |= {at: (0.0, 1.0) for group in groups for at in group.columns}
        limits = dict.fromkeys(names, 0.0)
        limits |= {names[at]: own[-1] - own[0] for at, own in allowed.items() if at not in fixed}
        return {
            "limits": limits,
            "integers": tuple(sorted(self.integer)),
            "categories": allowed,
            "groups": tuple(group.columns for group in groups),
            "dropped": tuple(number for number, group in enumerate(groups) if group.dropped),
            "numbers": [at for at in range(len(names)) if at not in fixed and at not in allowed],
        }

    def _bounded(
        self, fields: dict[str, Any], reaches: Mapping[int, tuple[float, float]]
    ) -> dict[str, Any]:
        """The fields with how far these columns may fall and rise, held to their `--range`."""
        names, sides, ranges = self.table.names, {}, {}
        for at in fields["categories"]:
            if names[at] in self.ranges:
                raise _has_no_order("--range", names[at])
        for at, (down, up) in reaches.items():
            span, way = amounts.bounds(
                names[at], self.ranges.get(names[at], self.ranges.get("*", ".."))
            )
            down, up = down * (way != "up"), up * (way != "down")
            fields["limits"][names[at]] = max(down, up)
            if down != up:
                sides[at] = down, up
            if span != (None, None):
                self._require_inside(at, *span)
                ranges[at] = span
        return fields | {"sides": sides, "ranges": ranges}

    def _require_inside(self, at: int, low: float | None, high: float | None) -> None:
        column = self.table.values[:, at]
        outside = column < (-math.inf if low is None else low)
        outside |= column > (math.inf if high is None else high)
        if outside.any():
            row, rows = int(outside.argmax()), self.source.row_names
            raise FeintError(
                f"Row {row if rows is None else rows[row]} has {column[row]:g} for "
                f"{self.table.names[at]}, outside its --range; widen that, or correct the row."
            )

    def _outer(self, limits: Iterable[float]) -> tuple[float, float]:
        """The range for all columns: the given one, or else one that no allowed change reaches."""
        pairs = list(zip(self.values, limits, strict=True))
        low = min(float(column.min()) - limit for column, limit in pairs)
        high = max(float(column.max()) + limit for column, limit in pairs)
        return self.bounds or (math.floor(low) - 1, math.ceil(high) + 1)


def _has_no_order(option: str, name: str) -> FeintError:
    return FeintError(
        f"{name} is a category, which has no range and no direction; leave it out of {option}, or "
        "list it in --fixed."
    )
