"""The worst case of each pixel under a linear model, when each value has an interval of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

#: From weights on the scores (classes × H × W), their sum's gradient (channels × H × W).
Pullback = Callable[[Tensor], Tensor]
#: A pixel's scores may read inputs this many pixels away, and all slopes may be this many.
_MOST_REACH, _MOST_SLOPES = 3, 2**26
#: A proof leaves room for this many roundings of the sum of the sizes of a score's terms.
_ROUNDINGS = 16


def _reach(pullback: Pullback, shape: tuple[int, int, int], like: Tensor) -> int | None:
    """How far from a pixel its scores read, found from each row and column. None if too far."""
    generator, reach = torch.Generator().manual_seed(0), 0
    for axis in (1, 2):
        for at in range(shape[axis]):
            weights = like.new_zeros(shape)
            line = weights.select(axis, at)
            line.copy_(1 + torch.rand(line.shape, generator=generator))  # so that none cancel
            read = pullback(weights).nonzero()[:, axis]
            reach = max(reach, int((read - at).abs().max()) if len(read) else 0)
            if reach > _MOST_REACH:
                return None
    return reach


@dataclass(frozen=True)
class LinearMaps:
    """A linear model whose scores for a pixel read only a square window around it."""

    #: Classes × (channels · window) × pixels.
    slopes: Tensor
    reach: int

    @classmethod
    def of(cls, pullback: Pullback, classes: int, picture: Tensor) -> LinearMaps | None:
        """The model for pictures like this (channels × H × W), unless it reads too widely."""
        channels, height, width = picture.shape
        if (reach := _reach(pullback, shape := (classes, height, width), picture)) is None:
            return None
        side = 2 * reach + 1
        if classes * side**2 * picture.numel() > _MOST_SLOPES:
            return None
        slopes = picture.new_zeros(classes, channels * side**2, height, width)
        # Pixels that are a window apart share no input, so one pass gives the slopes of them all.
        for score, row, column in product(range(classes), range(side), range(side)):
            weights, these = picture.new_zeros(shape), (..., *_every(side, row, column))
            weights[score][these] = 1
            windows = F.unfold(pullback(weights), side, padding=reach)
            slopes[score][these] = windows.view_as(slopes[score])[these]
        return cls(slopes.flatten(2), reach)

    def _windows(self, values: Tensor) -> Tensor:
        return F.unfold(values.double(), 2 * self.reach + 1, padding=self.reach)

    def worst(
        self, x: Tensor, scores: Tensor, truth: Tensor, low: Tensor, high: Tensor, caution: float
    ) -> tuple[Tensor, Tensor | None]:
        """For one picture, which pixels no change can make wrong; and the worst change of all.

        `x`, `low` and `high` are channels × H × W, `scores` classes × pixels, and `truth` pixels.
        Where pixels share inputs, each is judged by its own worst change, and none is returned.
        `caution` multiplies the room for rounding.
        """
        centre, own = self._windows(x), truth.clamp(min=0).long()
        down, up = self._windows(low) - centre, self._windows(high) - centre
        every = torch.arange(len(own), device=own.device)
        ahead, lead = self.slopes[own, :, every].T.double(), scores[own, every].double()
        rounding = caution * _ROUNDINGS * torch.finfo(scores.dtype).eps
        sizes = centre.abs() + up - down
        safe, lowest = truth >= 0, torch.full_like(lead, torch.inf)
        falls = torch.zeros_like(centre, dtype=torch.bool)
        for rival, behind in enumerate(self.slopes):
            slopes = ahead - behind
            margin = lead - scores[rival] + (slopes * down.where(slopes > 0, up)).sum(0)
            margin = margin.masked_fill(own == rival, torch.inf)
            terms = ((ahead.abs() + behind.abs()) * sizes).sum(0) + lead.abs() + scores[rival].abs()
            safe &= margin > rounding * (terms + 1)
            falls, lowest = (slopes > 0).where(margin < lowest, falls), lowest.minimum(margin)
        if self.reach:
            return safe, None
        changed = (~safe & (truth >= 0)).view_as(x[0])
        return safe, low.where(falls.view_as(x), high).where(changed, x)


def _every(side: int, row: int, column: int) -> tuple[slice, slice]:
    return slice(row, None, side), slice(column, None, side)
