"""Scores that are linear in the input, and the allowed point at which a linear margin is lowest."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.threats.audio import Snr
from feint.threats.lp import L0, L1, L2, Linf, PixelL0, channel_axis
from feint.threats.tabular import Columns
from feint.threats.threat import Threat

#: The threats that give each value an interval of its own, and all that have a closed form. These
#: are exact types, since a subclass may allow other changes.
BOXES = (Linf, Columns)
SOLVED = (*BOXES, L2, Snr, L1, L0, PixelL0)


class Category(NamedTuple):
    """Columns of a table that take one of some rows of values."""

    columns: list[int]
    #: As choices × columns; and as choices × outputs, what each adds to the scores.
    values: Tensor
    effects: Tensor

    def current(self, x: Tensor) -> Tensor:
        """The choice that each row has."""
        if len(self.columns) > 1:
            return torch.cdist(x[:, self.columns], self.values).argmin(1)
        values, order = self.values[:, 0].sort()
        middles = values[:-1] + values.diff() / 2
        return order[torch.bucketize(x[:, self.columns[0]].contiguous(), middles)]


@dataclass
class Linear:
    """How scores move with the input, in float64."""

    #: The shape of the inputs that it holds for. Clips or pictures may come in others too.
    shape: torch.Size
    #: As outputs × values of an input. It is zero for the columns of `categories`.
    slopes: Tensor
    categories: list[Category] = field(default_factory=list)
    #: The least difference of two scores that the model is sure to keep, as a softmax may not.
    resolution: float = 0.0

    def moved(self, x: Tensor, points: Tensor) -> Tensor:
        """By how much the scores differ at `points` from those at `x`."""
        x, points = x.double(), points.double()
        change = (points - x).flatten(1) @ self.slopes.T
        for one in self.categories:
            change += one.effects[one.current(points)] - one.effects[one.current(x)]
        return change

    def as_module(self) -> nn.Module:
        """A layer with these slopes, to take gradients from."""
        layer = nn.utils.skip_init(nn.Linear, *self.slopes.shape[::-1], bias=False)
        layer.weight = nn.Parameter(self.slopes.float(), requires_grad=False)
        return nn.Sequential(nn.Flatten(), layer)


def _choices(threat: Threat) -> list[tuple[list[int], Tensor]]:
    if not isinstance(threat, Columns):
        return []
    return [one for one in threat.choices() if one[0] and one[0][0] in threat.categories]


def from_slopes(slopes: Tensor, threat: Threat, resolution: float = 0.0) -> Linear:
    """The model with this Jacobian, of outputs × the shape of an input."""
    shape = slopes.shape[1:]
    slopes, categories = slopes.flatten(1).to(torch.float64, copy=True), []
    for columns, values in _choices(threat):
        values = values.to(slopes)
        categories.append(Category(columns, values, values @ slopes[:, columns].T))
        slopes[:, columns] = 0
    return Linear(shape, slopes, categories, resolution)


def from_probes(
    scores: Callable[[Tensor], Tensor], threat: Threat, x: Tensor, encoded: Collection[int]
) -> Linear | None:
    """The model of `scores`, from one change of each value of the single input `x`.

    The scores must be a sum over columns, and linear in all but the `encoded` ones. Returns None
    if the threat moves one of those like a number.
    """
    down, up = (room[0] for room in rooms(threat, x, threat.radii(x)))
    steps, choices = torch.where(up > -down, up, down), _choices(threat)
    if isinstance(threat, Columns):  # another row may have room where this one has none
        steps = x.new_tensor(list(threat.limits.values())) * threat.eps
    elif threat.mask is None:
        steps = steps.where(steps != 0, 1.0)
    steps[[at for columns, _ in choices for at in columns]] = 0
    if steps[list(encoded)].any():
        return None
    base, free = scores(x), steps.nonzero()[:, 0]
    slopes = x.new_zeros(base.shape[1], len(steps))
    for part in free.split(max(1, 2**22 // len(steps))) if len(free) else ():
        moved = x + (F.one_hot(part, len(steps)) * steps).view(-1, *x.shape[1:])
        slopes[:, part] = ((scores(moved) - base) / steps[part, None]).T
    categories = []
    for columns, values in choices:
        rows = x.repeat(len(values), 1)
        rows[:, columns] = values.to(x)
        categories.append(Category(columns, values.to(x), scores(rows) - base))
    return Linear(x.shape[1:], slopes, categories)


def rooms(threat: Threat, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
    """As inputs × values, the furthest that each value can move down, and up."""
    x, far = x.double(), 2 * (threat.high - threat.low)
    clip = threat.projection(x, radii) if type(threat) in BOXES else threat.clipped
    down, up = (threat.apply_mask(clip(x + side * far) - x).flatten(1) for side in (-1, 1))
    return down, up


def lowest_change(
    threat: Threat, slopes: Tensor, down: Tensor, up: Tensor, radii: Tensor, shape: torch.Size
) -> Tensor:
    """For each row of `slopes`, the allowed change with the lowest product. All are rows × values.

    Values move against their slopes: under L∞ all the way, under L1 the steepest first, under L0
    those that gain most, and under L2 in proportion until they meet their bounds.
    """
    ends, budget = torch.where(slopes > 0, down, up) * (slopes != 0), radii[:, None]
    if type(threat) in BOXES:
        return ends
    if isinstance(threat, L0):
        gains, axis = (slopes * ends).view(-1, *shape), None
        if isinstance(threat, PixelL0):
            gains = gains.sum(axis := channel_axis(shape) + 1, keepdim=True)
        ranks = gains.flatten(1).argsort(dim=1, stable=True).argsort(1)
        kept = (ranks < budget.floor()).view_as(gains)
        return (ends.view(-1, *shape) * kept).flatten(1) if axis else ends * kept.flatten(1)
    steep, room = slopes.abs(), ends.abs()
    if isinstance(threat, L1):
        order = steep.argsort(dim=1, descending=True, stable=True)
        before = torch.empty_like(room).scatter_(1, order, room.gather(1, order).cumsum(1)) - room
        return (budget - before).clamp(torch.zeros_like(room), room).copysign(ends)
    # Whichever values are taken to be at their bounds, the scale that fills the radius with the
    # others is no larger than the true one; so the largest such scale is the true one.
    order = (room / steep).nan_to_num(0.0).argsort(dim=1, stable=True)
    full, weights = room.gather(1, order).square(), steep.gather(1, order).square()
    spare, rest = budget.square() - (full.cumsum(1) - full), weights.flip(1).cumsum(1).flip(1)
    scale = (spare / rest).nan_to_num(0.0, 0.0, 0.0).amax(1, keepdim=True).sqrt()
    return torch.minimum(scale * steep, room).copysign(ends)


def longest_moves(threat: Threat, slopes: Tensor) -> Tensor:
    """For each row of `slopes`, a bound on how far a change of radius 1 moves its product."""
    if isinstance(threat, Columns):
        return torch.full_like(slopes[:, 0], torch.inf)
    if isinstance(threat, L0):
        moved = len(slopes[0]) if isinstance(threat, PixelL0) else 1
        return slopes.abs().amax(1) * (threat.high - threat.low) * moved
    dual = 1 if isinstance(threat, Linf) else 2 if isinstance(threat, L2) else torch.inf
    return torch.linalg.vector_norm(slopes, dual, dim=1)
