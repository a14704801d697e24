"""Scores that are linear in the input, from their gradients or from probes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.threats.threat import Threat, difference


class Category(NamedTuple):
    """Columns of a table that take one of some rows of values."""

    columns: list[int]
    #: As choices × columns; and as choices × outputs, what each adds to the scores.
    values: Tensor
    effects: Tensor

    def current(self, x: Tensor) -> Tensor:
        """The choice that each row has."""
        if len(self.columns) > 1:
            return torch.cdist(x[:, self.columns].nan_to_num(0.0), self.values).argmin(1)
        values, order = self.values[:, 0].sort()
        middles = values[:-1] + values.diff() / 2
        return order[torch.bucketize(x[:, self.columns[0]].contiguous(), middles)]

    def held(self, x: Tensor, threat: Threat) -> Tensor:
        """Whether each row keeps its choice: it is missing, or its 1 is in a fixed column."""
        group = next((one for one in threat.discrete.groups if self.columns[0] in one), ())
        fixed = [at for at in group if at not in self.columns]
        return x[:, fixed].any(1) | x[:, self.columns].isnan().any(1)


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
        change = difference(x, points).flatten(1) @ self.slopes.T
        for one in self.categories:
            change += one.effects[one.current(points)] - one.effects[one.current(x)]
        return change

    def as_module(self) -> nn.Module:
        """A layer with these slopes, to take gradients from."""
        layer = nn.utils.skip_init(nn.Linear, *self.slopes.shape[::-1], bias=False)
        layer.weight = nn.Parameter(self.slopes.float(), requires_grad=False)
        return nn.Sequential(nn.Flatten(), layer)


def _choices(threat: Threat) -> list[tuple[list[int], Tensor]]:
    categories = threat.discrete.categories
    return [one for one in threat.choices() if one[0] and one[0][0] in categories]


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
    steps, choices = threat.probe_steps(filled := threat.filled(x)), _choices(threat)
    steps[[at for columns, _ in choices for at in columns]] = 0
    if steps[list(encoded)].any():
        return None
    x = filled.where(steps.view_as(x) != 0, x)  # other inputs have the values that this one lacks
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
