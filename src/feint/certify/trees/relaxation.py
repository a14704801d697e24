"""Bounds on a sum of leaves by Lagrangian relaxation, for many rows at once.

With a price on each branch's constraint, every tree and every variable chooses alone, and the sum
of their choices is a lower bound. The prices follow the gradient of a softened minimum, and what
the variables choose on the way is tried as an example.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from feint.certify.trees.reach import Choices, totals_by
from feint.models.trees.ensemble import Flags, Floats, Integers

#: The softened minimum's first and last temperature, in a tree's usual range of values.
_HOT, _COLD = 0.3, 0.04
#: A step's length in temperatures, its momentum, and the steps between two examples.
_RATE, _MOMENTUM, _EVERY = 0.5, 0.8, 5


class Relaxed(NamedTuple):
    #: For each row, a lower bound on the sum, and the lowest sum that was reached.
    bounds: Floats
    reached: Floats
    #: The states that reach it.
    states: Flags


class _Groups:
    """Runs of entries, of each of which one is chosen."""

    def __init__(self, starts: Integers, rows: Integers, count: int) -> None:
        self.starts, self.rows, self.count = starts, rows[starts], count
        self.group = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))

    def choose(self, costs: Floats, temperature: float) -> tuple[Floats, Floats]:
        """Each group's least cost, and each entry's share of a soft choice."""
        least = np.minimum.reduceat(costs, self.starts)
        shares = np.exp((least[self.group] - costs) / temperature)
        return least, shares / np.add.reduceat(shares, self.starts)[self.group]

    def best(self, weights: Floats) -> Flags:
        """Marks the first of the heaviest entries of each group."""
        tops = np.flatnonzero(weights == np.maximum.reduceat(weights, self.starts)[self.group])
        chosen = np.zeros(len(weights), bool)
        chosen[tops[np.diff(self.group[tops], prepend=-1) > 0]] = True
        return chosen

    def total(self, amounts: Floats | Flags) -> Floats:
        return totals_by(self.rows, amounts, self.count)

    def ranks(self, amounts: Floats) -> Integers:
        """Each group's place in its row, from the least amount."""
        ranks = np.empty_like(self.rows)
        ranks[np.lexsort((amounts, self.rows))] = np.arange(len(ranks))
        return ranks - np.searchsorted(self.rows, self.rows)


def relax(choices: Choices, values: Floats, steps: int) -> Relaxed:
    """For a value of each of the leaves, of which one for each tree is summed."""
    trees = _Groups(choices.trees, choices.leaf_row, choices.count)
    variables = _Groups(choices.variables, choices.state_row, choices.count)
    spread = np.maximum.reduceat(values, trees.starts) - np.minimum.reduceat(values, trees.starts)
    scale = trees.total(spread) / trees.total(spread > 0).clip(1)
    values = values / (scale := np.where(scale > 0, scale, 1))[choices.leaf_row]
    prices, mean, square = np.zeros((3, len(choices.first)))
    bounds, reached = np.full(choices.count, -np.inf), np.full(choices.count, np.inf)
    best, usual = choices.same.copy(), np.zeros(len(choices.same))
    for step in range(1, steps + 1):
        temperature = _HOT * (_COLD / _HOT) ** (step / steps)
        of_trees, leaves = trees.choose(values + choices.on_leaves(prices), temperature)
        of_variables, states = _choose_states(
            choices, variables, choices.on_states(prices), temperature
        )
        paid = np.bincount(choices.branch_row, prices, choices.count)
        bounds = np.maximum(bounds, trees.total(of_trees) + variables.total(of_variables) - paid)
        excess = choices.of_leaves(leaves) + choices.of_states(states) - 1
        mean += (1 - _MOMENTUM) * (excess - mean)
        square += 0.1 * (excess * excess - square)
        prices = (prices + _RATE * temperature * mean / (np.sqrt(square) + 0.05)).clip(0)
        usual += 0.3 * (states - usual)
        if step % _EVERY == 0:
            chosen = _rounded(choices, variables, usual)
            sums = np.bincount(choices.leaf_row, values * choices.leaves_at(chosen), choices.count)
            best = np.where((sums < reached)[choices.state_row], chosen, best)
            reached = np.minimum(reached, sums)
    return Relaxed(bounds * scale, reached * scale, best)


def _choose_states(
    choices: Choices, variables: _Groups, costs: Floats, temperature: float
) -> tuple[Floats, Floats]:
    """`choose`, where only the variables that gain most may change, if they are counted."""
    if choices.most is None:
        return variables.choose(costs, temperature)
    own, (least, shares) = costs[choices.same], variables.choose(costs, temperature)
    ranks, most = variables.ranks(least - own), choices.most[variables.rows]
    # The shares pass softly from staying to changing, between the last that may and the next.
    edge = variables.total((own - least) * ((ranks == most - 1) | (ranks == most))) / 2
    moving = (1 + np.tanh((own - least - edge[variables.rows]) / temperature))[variables.group] / 2
    return np.where(ranks < most, least, own), moving * shares + (1 - moving) * choices.same


def _rounded(choices: Choices, variables: _Groups, shares: Floats) -> Flags:
    """An allowed state for each variable, from soft choices."""
    if choices.most is None:
        return variables.best(shares)
    changes = variables.ranks(shares[choices.same]) < choices.most[variables.rows]
    return np.where(changes[variables.group], variables.best(shares * ~choices.same), choices.same)
