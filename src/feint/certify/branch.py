"""Branch and bound over one input's neurons, with their bounds tightened on the way.

A branch is proved once its margin is above zero. So its neurons need bounds only where the margin
is at most zero, which is a small part of the region. Bounds found under that constraint (Kotha et
al., 2023) often do the work of many splits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from feint.certify.activations import Curve
from feint.certify.dual import Branches, Solution, Steps, Terms, solve
from feint.certify.reduced import Reduced

# The optimiser's steps: for a margin from the start, and for a child from its parent's solution;
_ROOT, _CHILD = Steps(12, 0.5, 0.3, 0.8), Steps(3, 0.06, 0.4, 0.8)
# for a neuron's bounds among ReLUs, among curves, and under a branch's constraints;
_PLAIN, _CURVED, _CUT = Steps(3, 0.5, 0, 0.6), Steps(9, 0.3, 0, 0.8), Steps(7, 0.4, 0.3, 0.75)
# for a margin after that, and for a branch with nothing left to split.
_AFTER, _LAST = Steps(6, 0.25, 0.15, 0.75), Steps(60, 0.3, 0.5, 0.93)
#: A branch that is so many splits from a proof is tightened, if so many have passed since it was.
_DEEP, _EVERY = 10, 3
#: How many neurons that takes at the root, and below it.
_AT_ROOT, _BELOW_ROOT = 96, 48
#: Tightening is repeated if it closes this share of the gap; at the root, also if at its pace it
#: would close all of it within this share of the budget.
_AGAIN, _ROOT_SHARE = 0.25, 0.5
#: With no more activations than this, one round leaves little for the next.
_SHALLOW = 6
#: A branch with nothing left to split is solved again while that closes this share of its gap.
_GAINING = 0.02
#: No neurons are tightened beyond those that have this share of the costs.
_COVERED = 0.99
#: The branches that are solved at once; and those of them from which examples are sought.
_CPU_BATCH, _GPU_BATCH, _LOOKED_AT = 64, 2048, 4
#: The most terms that a branch may have, and the most splits that are foreseen for one.
_MOST_TERMS, _FORESEEN = 200, 40


class GaveUp(Exception):
    """The budget is spent or plainly too small, or an example has been found."""


@dataclass
class Budget:
    """Work, counted in multiplications. Other steps count by what they take beside one."""

    left: float
    #: Whether to give up early on what looks too hard for it.
    thrifty: bool = True

    def spend(self, work: float) -> None:
        self.left -= work
        if self.left < 0:
            raise GaveUp


class _Open(NamedTuple):
    """Branches that are not yet proved, and how each is to be split."""

    branches: Branches
    #: The neuron to split, and the size of its coefficient.
    neurons: Tensor
    weights: Tensor
    #: How many of the dearest neurons it takes for their costs to add up to the gap.
    depths: Tensor
    #: The splits since its neurons' bounds were tightened.
    ages: Tensor

    @property
    def size(self) -> int:
        return len(self.ages)

    def pick(self, chosen: Tensor) -> _Open:
        return _Open(self.branches[chosen], *(part[chosen] for part in self[1:]))

    @classmethod
    def joined(cls, parts: Sequence[_Open]) -> _Open:
        rest = map(torch.cat, zip(*(one[1:] for one in parts), strict=True))
        return cls(Branches.joined([one.branches for one in parts]), *rest)


class Tree:
    """Proves margins of a reduced network, depth first and the hardest branches first."""

    def __init__(self, net: Reduced, budget: Budget, look: Callable[[Tensor], None]) -> None:
        """`look` gets changes of the input (changes × values) that may fool the model."""
        self.net, self.budget, self.look = net, budget, look
        self.batch = _CPU_BATCH if net.bias.is_cpu else _GPU_BATCH
        #: The work of one step of one branch, and that of a step however few they are.
        neurons = sum(net.bias[one.rows].numel() * one.activation.work for one in net.hidden)
        self._work = 2 * net.size + neurons + 25 * net.region.x.shape[1]
        self._overhead = 2e6 * len(net.layers)
        #: How far the margin at hand ranges, to which its multiplier's unit is fitted.
        self._spread = 1.0

    def _solve(self, branches: Branches, steps: Steps, scored: bool = True) -> Solution:
        self.budget.spend((steps.number + 2) * (len(branches) * self._work + self._overhead))
        return solve(self.net, branches, steps, scored)

    def _start(self, rows: Tensor, sides: Tensor | float = 1.0) -> Branches:
        """For each of these rows, the whole region."""
        net, zeros = self.net, self.net.bias.new_zeros(len(rows))
        low, high, slopes = (
            part.T.expand(len(rows), -1) for part in (net.low, net.high, net.slopes)
        )
        return Branches(Terms.of(rows, zeros + sides, 0, 1), low, high, slopes, zeros - torch.inf)

    def roots(self) -> Tensor:
        """A bound on each margin with no split, after tightening the neurons that matter to any."""
        net = self.net
        margins = torch.arange(net.neurons, len(net.bias), device=net.bias.device)
        solved = self._solve(self._start(margins), _ROOT)
        self.look(solved.change.T)
        curved = any(isinstance(one.activation, Curve) for one in net.hidden)
        bounds, before = solved.branches.bounds, -math.inf
        while len(net.hidden) > 1 and before * (1 - _AGAIN) < (lowest := float(bounds.min())) <= 0:
            chosen = _dearest(solved.costs[:, bounds <= 0].sum(1), net.neurons)
            chosen = chosen[chosen >= net.hidden[0].rows.stop]  # the first layer's are exact
            steps = _CURVED if curved else _PLAIN
            self._tighten(net.low[:, 0], net.high[:, 0], chosen, self._start, steps)
            solved, before = self._solve(self._start(margins), _ROOT), lowest
            bounds = bounds.fmax(solved.branches.bounds)
            if len(net.hidden) <= _SHALLOW:
                break
        return bounds

    def _tighten(
        self,
        low: Tensor,
        high: Tensor,
        neurons: Tensor,
        problems: Callable[[Tensor, Tensor], Branches],
        steps: Steps,
    ) -> None:
        """Narrow these neurons' bounds in place, the early ones first, to the later ones' gain."""
        for part in neurons.split(_CPU_BATCH // 2 if low.is_cpu else _GPU_BATCH // 16):
            if count := len(part):
                sides = low.new_tensor([1, -1]).repeat_interleave(count)
                found = self._solve(problems(part.repeat(2), sides), steps, False).branches.bounds
                # Bounds cross only where the branch is empty, and then any will do.
                low[part] = low[part].maximum(found[:count]).minimum(high[part])
                high[part] = high[part].minimum(-found[count:]).maximum(low[part])

    def _cut(self, branch: Branches, neurons: Tensor) -> Solution:
        """Tighten these neurons of a single branch, where its margin is at most zero."""
        low, high = branch.low[0].clone(), branch.high[0].clone()

        def problems(neurons: Tensor, sides: Tensor) -> Branches:
            count, units = len(neurons), (high - low)[neurons] / self._spread
            given = Terms(*(part.expand(count, -1) for part in branch.terms))
            given = given._replace(sides=given.sides * units[:, None])
            lows, highs, slopes = (part.expand(count, -1) for part in (low, high, branch.slopes))
            terms = Terms.of(neurons, sides, 0, 1).then(given)
            return Branches(terms, lows, highs, slopes, torch.full_like(sides, -torch.inf))

        self._tighten(low, high, neurons, problems, _CUT)
        return self._solve(replace(branch, low=low[None], high=high[None]), _AFTER)

    def prove(self, margins: Tensor) -> None:
        """Show that these margins are never all at most zero, or raise `GaveUp`."""
        net, rows = self.net, (margins + self.net.neurons).expand(2, -1)
        ends, zeros = (
            self._start(rows[:, 0], net.bias.new_tensor([1, -1])),
            net.bias.new_zeros(rows[:, 1:].shape),
        )
        ends.terms = ends.terms.then(Terms(rows[:, 1:], zeros + 1, zeros, zeros))
        ends = self._solve(ends, _ROOT).branches
        self._spread = max(float(-ends.bounds.sum()), float(-ends.bounds[0]), 1e-30)
        root = self._solve(ends[rows.new_zeros(1)], _CHILD)
        stack = self._settle(root, rows.new_full((1,), _EVERY), root=True)
        while stack:
            parts = [stack.pop()]
            while stack and sum(one.size for one in (*parts, stack[-1])) <= self.batch // 2:
                parts.append(stack.pop())
            parents = _Open.joined(parts)
            affordable = self.budget.left / ((_CHILD.number + 2) * self._work)
            if self.budget.thrifty and parents.depths.max() > 2 + math.log2(1 + affordable):
                raise GaveUp
            solved = self._solve(self._split(parents), _CHILD)
            stack += self._settle(solved, parents.ages.repeat(2) + 1)

    def _split(self, parents: _Open) -> Branches:
        """Two children for each, in which its neuron lies below a point, and above it."""
        each, neurons = torch.arange(parents.size).to(parents.ages), parents.neurons
        low, high = parents.branches.low[each, neurons], parents.branches.high[each, neurons]
        points = torch.zeros_like(low)
        for layer in self.net.hidden:
            own = (neurons >= layer.rows.start) & (neurons < layer.rows.stop)
            points = layer.activation.split_points(low, high).where(own, points)
        children = parents.branches[each.repeat(2)]
        children.high[each, neurons] = children.low[each + parents.size, neurons] = points
        sides = torch.cat([parents.weights, -parents.weights])
        children.terms = children.terms.then(
            Terms.of(neurons.repeat(2), sides, points.repeat(2), 0)
        )
        if children.terms.rows.shape[1] > _MOST_TERMS:
            raise GaveUp
        return children

    def _plan(self, solved: Solution, ages: Tensor) -> tuple[_Open, Tensor]:
        """The branches that are still open, and their neurons' costs (branches × neurons)."""
        gap = math.inf
        while True:
            left = (~(solved.branches.bounds > 0)).nonzero()[:, 0]
            costs, branches, ages = solved.costs.T[left], solved.branches[left], ages[left]
            if (costs > 0).any(1).all():
                break
            before, gap = gap, -float(branches.bounds[~(costs > 0).any(1)].sum())
            if not gap < before * (1 - _GAINING):  # a linear branch, whose margin reaches zero
                self.look(solved.change.T[left])
                raise GaveUp
            solved = self._solve(branches, _LAST)
        dearest, neurons = costs.topk(min(_FORESEEN, costs.shape[1]))
        depths = (dearest.cumsum(1) < -branches.bounds[:, None]).sum(1) + 1
        neurons = neurons[:, :1].flatten()
        return _Open(
            branches, neurons, solved.coefficients[neurons, left].abs(), depths, ages
        ), costs

    def _settle(self, solved: Solution, ages: Tensor, root: bool = False) -> list[_Open]:
        """What is left of these branches after tightening, in batches, with the hardest last."""
        bounds = solved.branches.bounds
        if (bounds > 0).all():
            return []
        self.look(solved.change.T[bounds.topk(min(_LOOKED_AT, len(ages)), largest=False).indices])
        plans, costs = self._plan(solved, ages)
        deep = (plans.depths >= _DEEP) & (plans.ages >= _EVERY)
        found = [plans.pick((~deep).nonzero()[:, 0]) if deep.any() else plans]
        found += [self._tightened(plans.pick(at), costs[at], root) for at in deep.nonzero()]
        plans = _Open.joined(found)
        if plans.size <= self.batch // 2:
            return [plans] * bool(plans.size)
        order = plans.branches.bounds.argsort(stable=True)
        return [plans.pick(part) for part in reversed(order.split(self.batch // 2))]

    def _tightened(self, one: _Open, costs: Tensor, root: bool) -> _Open:
        """A single branch after as many rounds as pay. It has no size if they proved it."""
        while True:
            before, left = float(one.branches.bounds), self.budget.left
            neurons = _dearest(costs[0], _AT_ROOT if root else _BELOW_ROOT)
            one, costs = self._plan(self._cut(one.branches, neurons), one.ages * 0)
            if not one.size or one.depths < _DEEP:
                return one
            pace = (left - self.budget.left) / (_ROOT_SHARE * left) if root else 1
            if not one.branches.bounds > before * (1 - min(_AGAIN, pace)):
                return one


def _dearest(costs: Tensor, most: int) -> Tensor:
    """In order, the neurons that have nearly all of the costs, but no more than `most`."""
    costs, order = costs.sort(descending=True, stable=True)
    count = int((costs.cumsum(0) - costs < _COVERED * costs.sum()).sum())
    return order[: min(most, count)].sort().values
