"""One row's choices as an integer program (Kantchelian et al., 2016; Mišić, 2020)."""

from __future__ import annotations

import numpy as np

from feint.certify.solver import Program
from feint.certify.trees.forest import spans
from feint.certify.trees.reach import Choices
from feint.models.trees.ensemble import Flags, Floats


class RowProgram:
    """Finds states at which `needed` of some sums of leaves are at most their `levels`.

    Its variables are a share for each leaf; for each state, whether its variable takes that one or
    an earlier one, which a solver branches on well; and whether each sum is among the needed.
    """

    def __init__(self, choices: Choices, values: Floats, levels: Floats, needed: int) -> None:
        """`values` is leaves × sums."""
        self.choices, (leaves, sums), states = choices, values.shape, len(choices.same)
        self._first = first = np.isin(np.arange(states), choices.variables)
        self._states = upto = leaves + np.arange(states)
        scale = max(float(np.abs(values).max()), 1e-300)
        values, levels, counted = values / scale, levels / scale, leaves + states + np.arange(sums)
        self.program = program = Program(
            costs=np.r_[values.mean(1), np.zeros(states + sums)],
            low=np.r_[np.zeros(leaves), np.roll(first, -1), np.full(sums, needed == sums)],
            high=np.ones(leaves + states + sums),
            whole=np.arange(leaves + states + sums) >= leaves,
        )
        trees = np.cumsum(np.isin(np.arange(leaves), choices.trees)) - 1
        program.require([(trees, np.arange(leaves), 1)], 1, 1)
        later = upto[~first]
        program.require(
            [(np.arange(len(later)), later, 1), (np.arange(len(later)), later - 1, -1)], 0
        )
        counts, inner = choices.last - choices.first, ~first[choices.run_start]
        branches = [
            (np.repeat(np.arange(len(counts)), counts), spans(choices.first, counts), 1),
            (choices.run_branch, upto[choices.run_stop - 1], 1),
            (choices.run_branch[inner], upto[choices.run_start[inner]] - 1, -1),
        ]
        program.require(branches, high=1)
        over = (np.maximum.reduceat(values, choices.trees).sum(0) - levels).clip(0)
        leaf, which = np.nonzero(values)
        terms = [(which, leaf, values[leaf, which]), (np.arange(sums), counted, over)]
        program.require(terms, high=levels + over)
        program.require([(0, counted, 1)], needed)
        if choices.most is not None:
            kept = [(0, upto[choices.same], 1), (0, upto[choices.same & ~first] - 1, -1)]
            program.require(kept, len(choices.variables) - choices.most[0])

    def solve(self, nodes: int) -> tuple[Flags | None, bool]:
        """Such states, if it finds any within so many branches; and whether there are none."""
        found = self.program.solve(nodes, any_will_do=True)
        if found.x is None:
            return None, found.bound == np.inf
        upto = found.x[self._states] > 0.5
        return upto & (self._first | ~np.roll(upto, 1)), False

    def rule_out(self, leaves: Flags) -> None:
        """Exclude just this choice of leaves."""
        self.program.require([(0, np.flatnonzero(leaves), 1)], high=leaves.sum() - 1)
