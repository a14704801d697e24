"""The threats for tables, whose columns must stay valid: a radius for each, or a count of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.threats.boxes import ScaledBox
from feint.threats.lp import L0
from feint.threats.threat import (
    Discrete,
    Projection,
    Threat,
    difference,
    furthest,
    unit_length,
    within,
)

#: So many columns are named in a description.
_LISTED = 12


@dataclass(frozen=True)
class Tabular(Threat):
    """What each column of a table may hold. Categories change freely."""

    #: By column name, in the order of the inputs, how far it may move. A fixed column has 0.
    limits: Mapping[str, float] = field(default_factory=dict)
    integers: tuple[int, ...] = ()
    #: For each categorical column, the values that it may take, in ascending order.
    categories: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    #: Categorical columns of which exactly one is 1 and the rest are 0.
    groups: tuple[tuple[int, ...], ...] = ()
    #: The positions in `groups` of those that may also be all 0, since a column was dropped.
    dropped: tuple[int, ...] = ()
    #: For a column whose limits down and up differ, those two. `limits` has the larger.
    sides: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    #: For a column with a range of its own, its lowest and highest value. None is no bound.
    ranges: Mapping[int, tuple[float | None, float | None]] = field(default_factory=dict)

    @property
    def discrete(self) -> Discrete:
        fixed = [at for at, limit in enumerate(self.limits.values()) if not limit]
        free = sorted(self.categories.keys() - fixed)
        return Discrete(self.integers, free, self.groups, fixed)

    def choices(self) -> list[tuple[list[int], Tensor]]:
        """Columns with rows of values to try: the ends of the range, and then every category.

        A row is allowed once it is projected: an input whose 1 is in a fixed column of a group
        keeps it there.
        """
        moving = {at for at, limit in enumerate(self.limits.values()) if limit}
        singles = sorted(moving.difference(*self.groups), key=lambda at: at in self.categories)
        choices = [
            ([at], torch.tensor(self.categories.get(at, self.bounds), dtype=torch.float64)[:, None])
            for at in singles
        ]
        for number, group in enumerate(self.groups):
            free = [at for at in group if at in moving]
            count = len(free) + (number in self.dropped)
            choices.append((free, torch.eye(count, len(free), dtype=torch.float64)))
        return choices

    @cached_property
    def _table(self) -> Tensor:
        """As 4 × columns: the limits down and up, and the lowest and the highest value."""
        rows = []
        for at, limit in enumerate(self.limits.values()):
            low, high = self.ranges.get(at, self.bounds)
            if values := self.categories.get(at):  # which a model may get in float32
                first, last = torch.tensor([values[0], values[-1]], dtype=torch.float32).tolist()
                low, high = min(first, values[0]), max(last, values[-1])
            span = self.low if low is None else low, self.high if high is None else high
            rows.append((*self.sides.get(at, (limit, limit)), *span))
        return torch.tensor(rows, dtype=torch.float64).T

    def _limits(self, like: Tensor) -> Tensor:
        return self._table[:2].amax(0).to(like)

    def clipped(self, points: Tensor) -> Tensor:
        return points.clamp(*self._table[2:].to(points))

    def _unclipped_ends(self, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        """The ends of the columns of numbers, before their ranges."""
        raise NotImplementedError

    def _ends(self, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        (low, high), kinds = self._unclipped_ends(x, radii), self.discrete
        free, whole = list(kinds.categories), list(self.integers)
        low[:, free], high[:, free] = -torch.inf, torch.inf
        # In float32, a value that is on its bound may have been rounded past it.
        low, high = self.clipped(low).minimum(x), self.clipped(high).maximum(x)
        low[:, whole], high[:, whole] = low[:, whole].ceil(), high[:, whole].floor()
        for group in map(list, self.groups):
            fixed = [at for at in group if at in kinds.fixed]
            held = (x[:, fixed].any(1) | x[:, group].isnan().any(1))[:, None]
            for end in (low, high):
                end[:, group] = torch.where(held, x[:, group], end[:, group])
        return low, high

    def _valid(self, points: Tensor) -> Tensor:
        """Rounds, in place, to whole numbers, one-hot groups and the nearest categories."""
        points[:, list(self.integers)] = points[:, list(self.integers)].round()
        for number, group in enumerate(map(list, self.groups)):
            values, free = points[:, group], self._limits(points)[group] > 0
            # A fixed column keeps the 1 if it has it, and otherwise never gets it.
            top, hot = values.where(free, (values - 0.5) * torch.inf).max(1, keepdim=True)
            ones = top > 0.5 if number in self.dropped else torch.ones_like(top)
            rounded = torch.zeros_like(values).scatter_(1, hot, ones.to(values))
            points[:, group] = torch.where(top.isnan(), values, rounded)
        grouped = {at for group in self.groups for at in group}
        for column, allowed in self.categories.items():
            if column in grouped:
                continue
            values, own = points.new_tensor(allowed), points[:, column].contiguous()
            nearest = values[torch.bucketize(own, (values[1:] + values[:-1]) / 2)]
            points[:, column] = torch.where(own.isnan(), own, nearest)
        return points

    def _nearest(self, x: Tensor, radii: Tensor) -> Projection:
        """Each column on its own."""
        low, high = self.ends(x, radii)
        return lambda points: self._valid(points.clamp_(low, high))

    def projection(self, x: Tensor, radii: Tensor | None = None) -> Projection:
        return self._nearest(x, self.radii(x, radii))  # `ends` holds what is masked or missing

    def contains(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        valid = self._valid(points.clone())
        return within(points, *self.ends(x.double(), radii)) & within(points, valid, valid)

    def round_inside(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        return self.projection(x, radii)(points.clone())

    def dual_bound(self, slopes: Tensor) -> Tensor:
        return torch.full_like(slopes[:, 0], torch.inf)  # categories change at any radius

    def _number_text(self, at: int) -> str:
        """How a column of numbers may change, to follow its name."""
        raise NotImplementedError

    def _columns_text(self) -> str:
        names, limits = list(self.limits), list(self.limits.values())

        def words(at: int, name: str) -> str:
            if not limits[at]:
                return f"{name} is fixed"
            for number, group in enumerate(self.groups):
                if at in group:
                    free = [one for one in group if limits[one]]
                    count = len(free) + (number in self.dropped)
                    whole = f"{name} to {names[free[-1]]}, one-hot, may take any of {count} values"
                    return whole if at == free[0] else ""
            if at in self.categories:
                return f"{name} may take any of its {len(self.categories[at])} values"
            return f"{name} {self._number_text(at)}"

        parts = [text for at, name in enumerate(names) if (text := words(at, name))]
        more = f"; and {len(parts) - _LISTED} more columns" if len(parts) > _LISTED else ""
        return "; ".join(parts[:_LISTED]) + more

    def _span_text(self, at: int) -> str:
        """A column's range and whether it is whole, each after a space or a comma."""
        low, high = self.ranges.get(at, (None, None))
        whole = " in whole numbers" * (at in self.integers)
        if low is not None and high is not None:
            return f"{whole}, between {low:g} and {high:g}"
        bound = f", at least {low:g}" if low is not None else ""
        return whole + (f", at most {high:g}" if high is not None else bound)


@dataclass(frozen=True)
class Columns(Tabular, ScaledBox):
    """Each column moves by at most `eps` times its own limit."""

    kind, listed = "columns", False
    closed_form = box = True

    def _reach(self, like: Tensor, radii: Tensor) -> Tensor:
        reach, free = super()._reach(like, radii), list(self.categories)
        reach[:, free] = self._limits(like)[free]
        return reach

    def norm(self, change: Tensor) -> Tensor:
        down, up = self._table[:2].to(change)
        sizes = (change.abs() / torch.where(change < 0, down, up)).nan_to_num(0.0, torch.inf)
        sizes[:, list(self.discrete.categories)] = 0
        return sizes.amax(1)

    def _unclipped_ends(self, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        down, up = self._table[:2, None].to(x) * radii[:, None]
        return furthest(x, down, -1), furthest(x, up, 1)

    def random_move(
        self, x: Tensor, points: Tensor, signs: Tensor, radii: Tensor, generator: torch.Generator
    ) -> Tensor:
        # Half of the moves stop short: a category, or a tree's leaf, may lie between the ends.
        length = torch.empty_like(signs).uniform_(0, 2, generator=generator)
        return points + signs * self._reach(x, radii) * torch.where(length > 1, 2, length)

    def widest(self, shape: tuple[int, ...]) -> float:
        return self.eps

    def far_radius(self, shape: tuple[int, ...]) -> float:
        return 64 * self.eps  # a table has no edge at which every row is fooled

    def check_radius(self, shape: tuple[int, ...]) -> None:
        """Each column's radius was checked against that column."""

    def _number_text(self, at: int) -> str:
        down, up = (self._table[:2, at] * self.eps).tolist()
        if at in self.integers and max(down, up) < 1:
            return "is fixed"
        ways = [f"may fall by {down:.4g}"] * (down > 0) + [f"may rise by {up:.4g}"] * (up > 0)
        return (f"± {up:.4g}" if down == up else " or ".join(ways)) + self._span_text(at)

    def describe(self) -> str:
        return self._columns_text()


@dataclass(frozen=True)
class SparseColumns(Tabular, L0):
    """At most `eps` columns change, each to any valid value. A one-hot group counts as one.

    A column's limit is the width of its range.
    """

    kind, listed = "sparse-columns", False
    closed_form = True
    wording = "up to {} columns may change (L0)"

    @cached_property
    def _members(self) -> tuple[Tensor, Tensor]:
        """Each unit's columns (columns × units, padded with their count); each column's unit."""
        count = len(self.limits)
        singles = sorted(set(range(count)).difference(*self.groups))
        units = [torch.tensor(unit) for unit in (*zip(singles, strict=True), *self.groups)]
        owners = torch.empty(count, dtype=torch.long)
        for number, unit in enumerate(units):
            owners[unit] = number
        return torch.nn.utils.rnn.pad_sequence(units, padding_value=count), owners

    def _units(self, values: Tensor) -> Tensor:
        return F.pad(values, (0, 1))[:, self._members[0].to(values.device)]

    def _spread(self, per_unit: Tensor, like: Tensor) -> Tensor:
        return per_unit[:, self._members[1].to(like.device)]

    def _unclipped_ends(self, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        down, up = self._table[:2].to(x) > 0
        return x.masked_fill(down, -torch.inf), x.masked_fill(up, torch.inf)

    def steepest(self, gradient: Tensor) -> Tensor:
        shares = self._limits(gradient) / (self.high - self.low)
        return unit_length(gradient.mul_(shares)).mul_(shares)

    def _scaled(self, noise: Tensor, radii: Tensor) -> Tensor:
        return noise * self._limits(noise)

    def _nearest(self, x: Tensor, radii: Tensor) -> Projection:
        """Distances are shares of each column's range."""
        valid, scale = super()._nearest(x, radii), self._limits(x).square()

        def project(points: Tensor) -> Tensor:
            wanted, rounded = points - x, valid(points)
            gain = (2 * wanted - (rounded - x)) * (rounded - x) / scale
            return self._keep_best(x, rounded, gain.nan_to_num_(0.0), radii)

        return project

    def contains(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        return super().contains(x, points, radii) & (self.size(x, points) <= self.radii(x, radii))

    def _random_values(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Any category; and numbers at an end half of the time, as a tree's leaf may be between."""
        shares, free = torch.empty_like(x).uniform_(generator=generator), list(self.categories)
        spread = 2 * shares - 0.5
        spread[:, free] = shares[:, free]
        return torch.lerp(*self.ends(x), spread)

    def with_room(
        self, x: Tensor, points: Tensor, columns: list[int], radii: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A point that has used up its count comes once without each of its changes."""
        changed = self._units(difference(x, points) != 0).any(1)
        changed[:, own := self._members[1][columns[0]]] = False
        undone = changed & (changed.sum(1) >= radii.floor())[:, None]
        undone[:, own] = ~undone.any(1)
        rows, units = undone.nonzero().unbind(1)
        back = self._members[1].to(units) == units[:, None]
        return rows, torch.where(back, x[rows], points[rows])

    def value_ranges(self, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        down, up = (difference(x.double(), end) for end in self.ends(x.double(), radii))
        return down, up

    def probe_steps(self, x: Tensor) -> Tensor:
        return self._limits(x)

    def _number_text(self, at: int) -> str:
        down, up = self._table[:2, at].tolist()
        return f"may {'move' if down and up else 'rise' if up else 'fall'}{self._span_text(at)}"

    def describe(self) -> str:
        return f"{self._limit_text()}: {self._columns_text()}"
