"""The leaves that a row can reach, and the choices that lead to them, for many rows at once."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from feint.certify.trees.forest import Forest, spans
from feint.models.trees.ensemble import Flags, Floats, Integers


@dataclass(frozen=True)
class Boxes:
    """What some rows may become. Each is rows × variables, where a category has its choice."""

    own: Floats
    low: Floats
    high: Floats
    #: Whether a variable stays as it is: it is fixed, missing or held by another.
    pinned: Flags
    #: The model's features for each row as it is.
    features: Floats
    #: For each row, the most variables that may change.
    most: Integers

    def __len__(self) -> int:
        return len(self.own)

    def __getitem__(self, rows: Integers | slice) -> Boxes:
        return Boxes(*(getattr(self, one.name)[rows] for one in fields(self)))

    @property
    def counted(self) -> bool:
        """Whether the number of changes is limited."""
        return bool((self.most < self.own.shape[1]).any())


class Reach(NamedTuple):
    #: `row * leaves + leaf`, ascending.
    leaves: Integers
    #: The tests that can go either way, and their rows.
    forks: Integers
    rows: Integers


def reach(forest: Forest, boxes: Boxes, rows: Integers, trees: Integers) -> Reach:
    """Follow each of these rows down each one's tree."""
    ensemble, width = forest.ensemble, boxes.own.shape[1]
    low, high, pinned = boxes.low.ravel(), boxes.high.ravel(), boxes.pinned.ravel()
    some_pinned, counted = pinned.any(), boxes.counted
    nodes, leaves, forks, owners = ensemble.roots[trees], [rows[:0]], [rows[:0]], [rows[:0]]
    # The variables that a path has changed, as bits. Two that share one count once, which is safe.
    changed, spare = (np.zeros_like(rows), boxes.most[rows]) if counted else (rows[:0], rows[:0])
    while len(nodes):
        at = rows * width + (variables := forest.variable[nodes])
        thresholds = forest.threshold[nodes]
        sides = [low[at] <= thresholds, high[at] > thresholds]
        if forest.categories:
            sides = [side | forest.possible[nodes, k] for k, side in enumerate(sides)]
        inner = ensemble.left[nodes] >= 0
        if some_pinned or counted:
            known = np.flatnonzero(inner & (pinned[at] | counted))
            tests = nodes[known]
            left = ensemble.goes_left(tests, boxes.features[rows[known], ensemble.feature[tests]])
            own = np.zeros_like(inner)
            own[known] = left == (forest.children[tests, 0] == ensemble.left[tests])
            sides = [np.where(pinned[at], own ^ bool(k), side) for k, side in enumerate(sides)]
        done, both = np.flatnonzero(~inner), np.flatnonzero(inner & sides[0] & sides[1])
        leaves.append(rows[done] * len(forest.tree) + forest.first_leaf[nodes[done]])
        forks.append(nodes[both])
        owners.append(rows[both])
        first, second = (np.flatnonzero(side & inner) for side in sides)
        going = np.r_[first, second]
        nodes = np.r_[forest.children[nodes[first], 0], forest.children[nodes[second], 1]]
        rows = rows[going]
        if counted:
            bits = (1 << variables[going] % 63) * np.r_[~own[first], own[second]]
            spare = spare[going] - (bits & ~changed[going] != 0)
            kept = spare >= 0
            nodes, rows, spare, changed = (
                a[kept] for a in (nodes, rows, spare, changed[going] | bits)
            )
    return Reach(np.sort(np.concatenate(leaves)), np.concatenate(forks), np.concatenate(owners))


def starts_of(labels: Integers) -> Integers:
    """Where each run of equal labels begins."""
    return np.flatnonzero(np.diff(labels, prepend=-1))


class Choices:
    """For each row, one leaf of each tree and one *state* of each variable must be chosen.

    A state is a run of slots that no fork of the row tells apart. A branch's leaves cannot be
    chosen together with a state that it rules out. All rows' arrays follow one another.
    """

    def __init__(self, forest: Forest, boxes: Boxes, found: Reach) -> None:
        self.count, leaves, slots = len(boxes), len(forest.tree), len(forest.slot_low)
        #: Each leaf's row and its number in the forest, and where each tree's leaves begin.
        self.leaf_row, self.leaf = np.divmod(found.leaves, leaves)
        self.trees = starts_of(self.leaf_row * leaves + forest.tree[self.leaf])
        order = np.argsort(found.rows, kind="stable")
        branches, rows = forest.children[found.forks[order]].ravel(), found.rows[order].repeat(2)
        #: Each branch's row, its first leaf and the one after its last.
        self.branch_row = rows
        self.first, self.last = (
            np.searchsorted(found.leaves, rows * leaves + end[branches])
            for end in (forest.first_leaf, forest.last_leaf)
        )
        counts = np.diff(forest.run_first)[branches]
        runs = spans(forest.run_first[branches], counts)
        #: For each run of states that is ruled out: its branch, its first state and its end.
        self.run_branch = np.repeat(np.arange(len(branches)), counts)
        ends = (
            np.stack([forest.run_start[runs], forest.run_stop[runs]])
            + rows[self.run_branch] * slots
        )
        edges, places = np.unique(ends, return_inverse=True)
        real = ~np.isnan(forest.slot_low[edges % slots])  # the others end a variable
        self.run_start, self.run_stop = (real.cumsum() - real)[places.reshape(ends.shape)]
        #: Each state's row and variable, and where each variable's states begin.
        self.state_row, start = np.divmod(edges[real], slots)
        self.variable = forest.slot_variable[start]
        self.variables = starts_of(self.state_row * slots + self.variable)
        own, stop = boxes.own[self.state_row, self.variable], edges[1:][real[:-1]] % slots
        #: Each state's value that is nearest to the row's own, and whether it is that one.
        self.value = np.clip(own, forest.slot_low[start], forest.slot_high[stop - 1])
        self.same = self.value == own
        self.most = boxes.most if boxes.counted else None

    def on_leaves(self, amounts: Floats) -> Floats:
        """For each leaf, the sum of the amounts of the branches that lead to it."""
        return covering(self.first, self.last, amounts, len(self.leaf))

    def on_states(self, amounts: Floats) -> Floats:
        """For each state, that of the branches that rule it out."""
        return covering(self.run_start, self.run_stop, amounts[self.run_branch], len(self.value))

    def leaves_at(self, states: Flags) -> Flags:
        """The leaves to which one state of each variable leads."""
        return self.on_leaves(self.of_states(states.astype(float))) < 0.5

    def of_leaves(self, weights: Floats) -> Floats:
        """For each branch, the sum of its leaves' weights."""
        totals = np.r_[0, weights.cumsum()]
        return totals[self.last] - totals[self.first]

    def of_states(self, weights: Floats) -> Floats:
        """For each branch, that of the states that it rules out."""
        totals = np.r_[0, weights.cumsum()]
        runs = totals[self.run_stop] - totals[self.run_start]
        return totals_by(self.run_branch, runs, len(self.first))


def covering(starts: Integers, stops: Integers, amounts: Floats, count: int) -> Floats:
    """For so many places, the sum of the amounts of the runs that cover each."""
    steps = np.bincount(starts, amounts, count + 1) - np.bincount(stops, amounts, count + 1)
    return steps[:-1].cumsum()


def totals_by(labels: Integers, amounts: Floats | Flags, count: int) -> Floats:
    """The sum of the amounts that have each of so many labels."""
    return np.bincount(labels, amounts, count).astype(float, copy=False)
