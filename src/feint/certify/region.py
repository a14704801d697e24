"""The inputs that a proof covers, and the lowest that a linear function gets on them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.certify.intervals import Interval, between
from feint.certify.rows import Rows, dot

#: Steps towards the best multiplier for an L2 ball within a box. Any gives a true bound.
_BALL_STEPS = 2


@dataclass(frozen=True)
class Region:
    """For each input of `x` (inputs × values), a box of changes between `down` and `up`."""

    x: Tensor
    down: Tensor
    up: Tensor
    #: If given, each input's change is also no longer than this (L2).
    radii: Tensor | None = None
    #: One-hot values, as categories × choices, padded with the position after the last value.
    #: Exactly one of each category is 1, and it can only be one that the box lets reach 1.
    categories: Tensor | None = None
    #: Which values change by whole numbers only, the one-hot ones among them.
    whole: Tensor | None = None

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, inputs: Tensor | slice) -> Region:
        radii = None if self.radii is None else self.radii[inputs]
        return replace(
            self, x=self.x[inputs], down=self.down[inputs], up=self.up[inputs], radii=radii
        )

    def within(self, x: Tensor, low: Tensor, high: Tensor) -> Region:
        """Boxes with these corners, for values of the same kinds."""
        return replace(self, x=x, down=low - x, up=high - x)

    @property
    def dimension(self) -> int:
        """The most values of an input that can change, with a category as one."""
        free = F.pad(self.up > self.down, (0, 1))
        if self.categories is None:
            return int(free.sum(1).max())
        choices = free[:, self.categories]
        return int((free.sum(1) - choices.sum((1, 2)) + choices.any(2).sum(1)).max())

    def holds(self, points: Tensor) -> bool:
        """Whether points that `worst` gave are allowed, and not just nearly so."""
        if self.radii is not None:
            return bool(((points - self.x).norm(dim=1) <= self.radii).all())
        return self.whole is None or not (points - self.x)[:, self.whole].frac().any()

    @property
    def is_box(self) -> bool:
        return self.radii is None and self.categories is None

    @property
    def interval(self) -> Interval:
        return between(self.x + self.down, self.x + self.up)

    @cached_property
    def _table(self) -> Tensor:
        """As inputs × 2 × values: the middle of the box, and half of its width."""
        return torch.stack(between(self.down, self.up), 1)

    def lowest(self, rows: Rows) -> Tensor:
        """Groups × rows: a lower bound on the rows' products with any allowed change."""
        if self.is_box:
            middle, half = rows.take(self._table).unbind(1)
            return dot(rows.values, middle) - dot(rows.values.abs(), half)
        rows = rows if self.categories is None else rows.dense()
        shortfall = self.worst(rows, change := torch.empty_like(rows.values))
        return (rows.values * change).sum(2) + shortfall

    def worst(self, rows: Rows, change: Tensor) -> Tensor | float:
        """Fill in, for each row, the `change` whose product with it is about the lowest.

        Returns what must be added to that product (groups × rows) to make it a lower bound.
        """
        slopes, (middle, half) = rows.values, rows.take(self._table)[:, :, None].unbind(1)
        if self.radii is not None:
            found, shortfall = _in_ball(
                slopes, middle - half, middle + half, self.radii[rows.inputs, None, None]
            )
            change.copy_(found)
            return shortfall
        torch.sign(slopes, out=change).mul_(-half).add_(middle)
        if (choices := self.categories) is not None:
            x, real = (
                F.pad(self.x[rows.inputs, None], (0, 1))[..., choices],
                choices < self.x.shape[1],
            )
            barred = x + F.pad(middle + half, (0, 1))[..., choices] < 0.5
            best = F.pad(slopes, (0, 1))[..., choices].masked_fill(barred, torch.inf).argmin(3)
            change[..., choices[real]] = (F.one_hot(best, choices.shape[1]) - x)[..., real]
        return 0.0


def _in_ball(slopes: Tensor, down: Tensor, up: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
    """`Region.worst`, with a Lagrange multiplier on the squared length."""
    tiny = torch.finfo(slopes.dtype).tiny
    slopes = slopes / (largest := slopes.abs().amax(2, keepdim=True).clamp_(min=tiny))
    step = radii / torch.linalg.vector_norm(slopes, dim=2, keepdim=True).clamp_(min=1)
    for _ in range(_BALL_STEPS):
        length = torch.linalg.vector_norm((slopes * -step).clamp_(down, up), dim=2, keepdim=True)
        step = step * (radii / length.clamp_(min=tiny)).clamp_(1, 16)
    change = (slopes * -step).clamp_(down, up)
    spare = radii.square() - change.square().sum(2, keepdim=True)
    return change, (-spare * largest / (2 * step).clamp_(min=tiny))[..., 0]
