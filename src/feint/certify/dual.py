"""Bounds with optimised slopes and multipliers (α,β-CROWN; Wang et al., 2021) on a `Reduced`.

For given lines, a backward pass finds the change of the input that lowers the Lagrangian most, and
a forward pass along the same lines gives its value and its gradients. Autograd is not needed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.certify.activations import Line
from feint.certify.reduced import Reduced
from feint.certify.rows import Rows


class Terms(NamedTuple):
    """Functions `side * (z[row] - point)`, as branches × terms. Those with no side are padding.

    A branch's first term is the one to bound from below, given that the others are at most zero.
    """

    rows: Tensor
    sides: Tensor
    points: Tensor
    #: The Lagrange multipliers (β), of which the first is 1. The size of a side is their unit.
    multipliers: Tensor

    @classmethod
    def of(cls, rows: Tensor, sides: Tensor, points: Tensor | float, multiplier: float) -> Terms:
        """One term for each branch."""
        zeros = torch.zeros_like(sides)
        return cls(*(part[:, None] for part in (rows, sides, zeros + points, zeros + multiplier)))

    def then(self, more: Terms) -> Terms:
        """These and more for each branch, with the padding last and no longer than it must be."""
        both = Terms(*(torch.cat(pair, 1) for pair in zip(self, more, strict=True)))
        unused, order = (both.sides == 0).byte().sort(stable=True)
        order = order[:, : int((unused == 0).sum(1).max())]
        return Terms(*(part.gather(1, order) for part in both))


@dataclass
class Branches:
    """Parts of one input's problem."""

    terms: Terms
    #: As branches × neurons: the bounds on their inputs, and the slopes of their lines (α).
    low: Tensor
    high: Tensor
    slopes: Tensor
    #: The best lower bound so far.
    bounds: Tensor

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, chosen: Tensor) -> Branches:
        own = (self.low, self.high, self.slopes, self.bounds)
        picked = [part.index_select(0, chosen) for part in (*self.terms, *own)]
        return Branches(Terms(*picked[:4]), *picked[4:])

    @classmethod
    def joined(cls, parts: Sequence[Branches]) -> Branches:
        if len(parts) == 1:
            return parts[0]
        most = max(part.terms.rows.shape[1] for part in parts)
        terms = ([F.pad(t, (0, most - t.shape[1])) for t in part.terms] for part in parts)
        own = ((part.low, part.high, part.slopes, part.bounds) for part in parts)
        return cls(
            Terms(*map(torch.cat, zip(*terms, strict=True))),
            *map(torch.cat, zip(*own, strict=True)),
        )


class Steps(NamedTuple):
    """Steps along the signs of the gradients, which shrink by `decay`."""

    number: int
    #: The first step of a slope, as a share of its range; and that of a multiplier.
    slope: float
    multiplier: float
    decay: float


class Solution(NamedTuple):
    branches: Branches
    #: As neurons × branches: each one's coefficient, and about how much its line costs the bound.
    coefficients: Tensor
    costs: Tensor
    #: As values × branches, the change of the input at which the bound is met.
    change: Tensor


def solve(net: Reduced, branches: Branches, steps: Steps, scored: bool = True) -> Solution:
    """Raise the branches' bounds. Unless `scored`, the solution has only those."""
    rows, sides, points, multipliers = (part.T.contiguous() for part in branches.terms)
    low, high, slopes = (
        t.T.clone(memory_format=torch.contiguous_format)
        for t in (branches.low, branches.high, branches.slopes)
    )
    hidden, neurons, inputs = net.hidden, net.neurons, net.region.x.shape[1]
    families = [one.activation.family(low[one.rows], high[one.rows]) for one in hidden]
    spans = [family.most - family.least for family in families]
    own_slopes = [
        slopes[one.rows].clamp_(f.least, f.most) for one, f in zip(hidden, families, strict=True)
    ]
    on_rows, z = low.new_empty(2, len(net.bias), len(branches))
    values = low.new_empty(inputs + neurons, len(branches))
    best, origin, multipliers = branches.bounds, rows.new_zeros(1), multipliers.clone()
    mean, square = torch.zeros_like(multipliers), torch.full_like(multipliers, 1e-30)
    for step in range(steps.number + 1):
        on_rows.zero_().scatter_add_(0, rows, sides * multipliers)
        lines, coefficients = list[Line](), list[Tensor]()
        for layer, family, own in zip(hidden[::-1], families[::-1], own_slopes[::-1], strict=True):
            coefficients.insert(0, net.coefficients(layer, on_rows))
            lines.insert(0, family.line(own, coefficients[0]))
            on_rows[layer.rows].addcmul_(coefficients[0], lines[0].slope)
        on_input = Rows(net.coefficients(net.layers[0], on_rows).T[None], origin)
        shortfall = net.region.worst(on_input, values[:inputs].T[None])
        size = steps.decay**step * (step < steps.number)
        for layer, line, family, own, span in zip(
            hidden, lines, families, own_slopes, spans, strict=True
        ):
            here = net.rows_of(layer, values, z[layer.rows])
            torch.addcmul(line.intercept, line.slope, here, out=values[layer.columns])
            if size:
                rise = (line.weight * (here if line.touch is None else here - line.touch)).sign_()
                own.addcmul_(rise, span, value=size * steps.slope).clamp_(family.least, family.most)
        net.rows_of(net.layers[-1], values, z[neurons:])
        excess = z.gather(0, rows).sub_(points).mul_(sides)
        found = (excess * multipliers).sum(0) - (net.slack.T @ on_rows.abs_())[0] + shortfall
        best = best.fmax(found.view(-1).nan_to_num_(-torch.inf, -torch.inf))
        if size:
            excess[0] = 0
            mean.lerp_(excess, 0.5), square.addcmul_(excess, excess)
            rate = size * steps.multiplier * (step + 1) ** 0.5 / (1 - 0.5 ** (step + 1))
            multipliers.addcmul_(mean / square.sqrt(), 1 + multipliers / 2, value=rate).clamp_(
                min=0
            )
    if not scored:
        return Solution(replace(branches, bounds=best), low, low, low)
    terms = branches.terms._replace(multipliers=multipliers.T)
    costs = [family.cost(one) for family, one in zip(families, coefficients, strict=True)]
    solved = replace(branches, terms=terms, slopes=slopes.T.contiguous(), bounds=best)
    return Solution(
        solved, torch.cat([low[:0], *coefficients]), torch.cat([low[:0], *costs]), values[:inputs]
    )
