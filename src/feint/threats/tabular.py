"""The threat for tables: a radius for each column, and columns that must stay valid."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.threats.lp import Linf
from feint.threats.threat import Discrete, Projection, furthest


@dataclass(frozen=True)
class Columns(Linf):
    """Each column moves by at most `eps` times its own limit. Categories change freely."""

    #: By column name, in the order of the inputs. A fixed column has 0.
    limits: Mapping[str, float] = field(default_factory=dict)
    integers: tuple[int, ...] = ()
    #: For each categorical column, the values that it may take, in ascending order.
    categories: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    #: What the limits are, if they are all one of something.
    unit: str = ""
    #: Categorical columns of which exactly one is 1 and the rest are 0.
    groups: tuple[tuple[int, ...], ...] = ()
    #: The positions in `groups` of those that may also be all 0, since a column was dropped.
    dropped: tuple[int, ...] = ()

    kind, listed = "columns", False
    closed_form = box = True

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

    def size_text(self, size: float) -> str:
        return f"{size:.4g}{self.unit}"

    def _limits(self, like: Tensor) -> Tensor:
        return like.new_tensor(list(self.limits.values()))

    def _reach(self, radii: Tensor) -> Tensor:
        """How far each value may move (batch × columns)."""
        limits, free = self._limits(radii), list(self.categories)
        reach = limits * radii[:, None]
        reach[:, free] = limits[free]
        return reach

    def norm(self, change: Tensor) -> Tensor:
        sizes = (change.abs() / self._limits(change)).nan_to_num(0.0, torch.inf)
        sizes[:, list(self.discrete.categories)] = 0
        return sizes.amax(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign_() * self._limits(gradient)

    def _nearest(self, x: Tensor, radii: Tensor) -> Projection:
        reach, whole = self._reach(radii), list(self.integers)
        low, high = (x - reach).clamp_(min=self.low), (x + reach).clamp_(max=self.high)
        low[:, whole], high[:, whole] = low[:, whole].ceil(), high[:, whole].floor()
        return lambda points: self._valid(points.clamp_(low, high))

    def _ends(self, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        reach, whole = self._reach(radii), list(self.integers)
        low, high = (self.clipped(furthest(x, reach, side)) for side in (-1, 1))
        low[:, whole], high[:, whole] = low[:, whole].ceil(), high[:, whole].floor()
        for at in self.discrete.categories:
            low[:, at], high[:, at] = self.categories[at][0], self.categories[at][-1]
        return low, high

    def _valid(self, points: Tensor) -> Tensor:
        """Rounds, in place, to whole numbers, one-hot groups and the nearest categories."""
        points[:, list(self.integers)] = points[:, list(self.integers)].round()
        for number, group in enumerate(map(list, self.groups)):
            values, free = points[:, group], self._limits(points)[group] > 0
            # A fixed column keeps the 1 if it has it, and otherwise never gets it.
            top, hot = values.where(free, (values - 0.5) * torch.inf).max(1, keepdim=True)
            ones = top > 0.5 if number in self.dropped else torch.ones_like(top)
            points[:, group] = torch.zeros_like(values).scatter_(1, hot, ones.to(values))
        grouped = {at for group in self.groups for at in group}
        for column, allowed in self.categories.items():
            if column in grouped:
                continue
            values = points.new_tensor(allowed)
            nearest = torch.bucketize(
                points[:, column].contiguous(), (values[1:] + values[:-1]) / 2
            )
            points[:, column] = values[nearest]
        return points

    def _scaled(self, noise: Tensor, radii: Tensor) -> Tensor:
        return noise * self._reach(radii)

    def random_move(
        self, x: Tensor, points: Tensor, signs: Tensor, radii: Tensor, generator: torch.Generator
    ) -> Tensor:
        # Half of the moves stop short: a category, or a tree's leaf, may lie between the ends.
        length = torch.empty_like(signs).uniform_(0, 2, generator=generator)
        return points + signs * self._reach(radii.to(x.dtype)) * torch.where(length > 1, 2, length)

    def contains(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        low, high = self.ends(x.double(), radii)
        return ((points >= low) & (points <= high) & (self._valid(points.clone()) == points)).all(1)

    def round_inside(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        return self._valid(points.clamp(*self.ends(x, radii)))

    def dual_bound(self, slopes: Tensor) -> Tensor:
        return torch.full_like(slopes[:, 0], torch.inf)  # categories change at any radius

    def probe_steps(self, x: Tensor) -> Tensor:
        return self._limits(x) * self.eps  # another row may have room where this one has none

    def widest(self, shape: tuple[int, ...]) -> float:
        return self.eps

    def check_radius(self, shape: tuple[int, ...]) -> None:
        """Each column's radius was checked against that column."""

    def describe(self) -> str:
        names, limits = list(self.limits), list(self.limits.values())

        def words(at: int, name: str, radius: float) -> str:
            if not radius or (
                at in self.integers and radius * self.eps < 1 and at not in self.categories
            ):
                return f"{name} is fixed"
            for number, group in enumerate(self.groups):
                if at in group:
                    free = [one for one in group if limits[one]]
                    count = len(free) + (number in self.dropped)
                    whole = f"{name} to {names[free[-1]]}, one-hot, may take any of {count} values"
                    return whole if at == free[0] else ""
            if at in self.categories:
                return f"{name} may take any of its {len(self.categories[at])} values"
            return f"{name} ± {radius * self.eps:.4g}" + " in whole numbers" * (at in self.integers)

        parts = [text for at, pair in enumerate(self.limits.items()) if (text := words(at, *pair))]
        more = f"; and {len(parts) - 12} more columns" if len(parts) > 12 else ""
        return "; ".join(parts[:12]) + more
