"""A tree ensemble's tests, in the user's own columns.

A *variable* is a column, or a group of one-hot ones. Its values fall into *slots*: the stretches
between the thresholds on it, or its categories. All slots are numbered in one sequence, with one
left unused after each variable, and each branch of a tree rules out some runs of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feint.models.trees.ensemble import Flags, Floats, Integers, Trees

#: The values of a table that is handed to the model's steps at once.
_TABLE_VALUES = 2**20
#: Shares of a vote with this denominator add up without rounding.
_SHARES = 64
#: Scores that are closer than this may have the same probability in float32.
_SQUASHING = 1e-6


#: Columns, and the rows of values (choices × columns) of which they take one.
Category = tuple[list[int], Floats]


class NotOrdered(Exception):
    """A column moves as a number, but the model reads it as a category. It has its position."""


def spans(starts: Integers, counts: Integers) -> Integers:
    """So many numbers from each start, one run after another."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


class Forest:
    """For rows like `sample` (1 × columns), and the columns that can move."""

    def __init__(
        self,
        trees: Trees,
        features: Callable[[NDArray[Any]], Floats],
        sample: NDArray[Any],
        ranges: tuple[NDArray[Any], NDArray[Any]],
        categories: Sequence[Category],
        whole: Sequence[int],
        squashed: bool,
    ) -> None:
        """`ranges` has each column's lowest and highest value, which are equal if it is fixed.

        `squashed` says that scores may become probabilities, which hide the least differences.
        """
        self.ensemble = ensemble = trees.ensemble
        self.features, self.categories, self._sample = features, categories, sample
        self.columns = count = sample.shape[1]
        #: Each column's variable. Categories are numbered after the columns.
        self.variable_of = np.arange(count)
        for at, (columns, _) in enumerate(categories):
            self.variable_of[columns] = count + at
        splits = np.flatnonzero(ensemble.left >= 0)
        #: For each node: its variable; and for a number, the largest value on its low side.
        self.variable = np.zeros(len(ensemble.left), np.intp)
        self.variable[splits] = self.variable_of[trees.sources[ensemble.feature[splits]]]
        self.threshold = np.full(len(ensemble.left), np.nan)
        #: Its children, as nodes × 2. For a number, the low side is the first.
        self.children = np.stack([ensemble.left, ensemble.right], 1)
        moves = np.r_[ranges[0] < ranges[1], np.zeros(len(categories), bool)]
        numeric = splits[moves[self.variable[splits]]]
        odd = ensemble.by_category[numeric] | ~trees.ordered[ensemble.feature[numeric]]
        if odd.any():
            raise NotOrdered(int(self.variable[numeric[odd][0]]))
        self._find_thresholds(numeric, ranges, whole)
        self._number_slots(splits, whole)
        self._number_leaves()
        self._measure_rounding(squashed)

    def _measure_rounding(self, squashed: bool) -> None:
        """A library may add leaves in float32, in any order, and then squash the sum."""
        sizes, base = np.abs(self.values), self.ensemble.base
        count = len(self.ensemble.roots)
        largest = np.maximum.reduceat(sizes.max(1), self.first_leaf[self.ensemble.roots]).sum()
        #: How far that may move a margin.
        self.rounding = float(
            (count + 16) * 2.0**-23 * (largest + np.abs(base).max()) + _SQUASHING * squashed
        )
        #: If every leaf is a vote of one weight, or a simple share of one: the margins' least step.
        self.quantum = 0.0
        #: Whether those votes add up exactly, so that the first of two equal scores is the answer.
        self.exact = False
        for unit in (1.0, 1 / count):
            steps = np.r_[self.values.ravel(), base] / unit * _SHARES
            if np.abs(steps - steps.round()).max() < 1e-9 and steps.any():
                self.quantum, self.exact = (
                    unit / _SHARES * np.gcd.reduce(steps.round().astype(int)),
                    True,
                )
        if not self.exact and len(weights := np.unique(sizes[sizes > 0])) == 1:
            one_way = not ((self.values > 0).any(0) & (self.values < 0).any(0)).any()
            votes = (base[:, None] - base) / weights[0]
            self.quantum = weights[0] * (one_way and np.abs(votes - votes.round()).max() < 1e-4)
        if self.quantum < 4 * self.rounding:
            self.quantum, self.exact = 0.0, False

    def _sends_left(self, nodes: Integers, values: NDArray[Any], rows: Integers) -> Flags:
        """Whether nodes send these values of their own columns left.

        Nodes that share a row and a column have the same value, so that one table serves them all.
        """
        table = np.repeat(self._sample, rows.max(initial=0) + 1, 0)
        table[rows, self.variable[nodes]] = values
        tested = self.ensemble.feature[nodes]
        return self.ensemble.goes_left(nodes, self.features(table)[rows, tested])

    def _find_thresholds(
        self, nodes: Integers, ranges: tuple[NDArray[Any], NDArray[Any]], whole: Sequence[int]
    ) -> None:
        """By bisection through the model's own steps, which is exact to the last place."""
        nodes = nodes[np.argsort(self.variable[nodes], kind="stable")]
        columns = self.variable[nodes]
        ranks = np.arange(len(nodes)) - np.searchsorted(columns, columns)
        step = max(1, _TABLE_VALUES // self.columns)
        for first in range(0, ranks.max(initial=-1) + 1, step):
            part = np.flatnonzero((ranks >= first) & (ranks < first + step))
            own, rows = nodes[part], ranks[part] - first
            low, high = (end[columns[part]] for end in ranges)
            at_low = self._sends_left(own, low, rows)
            constant = at_low == self._sends_left(own, high, rows)
            below, above = _ordinal(low), _ordinal(high)
            while (below + 1 < above).any():
                middle = (below >> 1) + (above >> 1) + (below & above & 1)
                same = self._sends_left(own, _float(middle, low.dtype), rows) == at_low
                below, above = np.where(same, middle, below), np.where(same, above, middle)
            self.threshold[own] = np.where(constant, np.inf, _float(below, low.dtype))
            self.children[own[~at_low]] = self.children[own[~at_low], ::-1]
        rounded = nodes[np.isin(columns, whole)]
        self.threshold[rounded] = np.floor(self.threshold[rounded])

    def _number_slots(self, splits: Integers, whole: Sequence[int]) -> None:
        dtype, lows, highs = self._sample.dtype, list[Floats](), list[Floats]()
        runs, first = list[tuple[Integers, Integers, Integers]](), [0]
        #: For a test on a category, whether some choice takes each side (nodes × 2).
        self.possible = np.zeros((len(self.variable), 2), bool)
        order = splits[np.argsort(self.variable[splits], kind="stable")]
        count = self.columns + len(self.categories)
        for at, nodes in enumerate(
            np.split(order, np.searchsorted(self.variable[order], range(1, count)))
        ):
            if at < self.columns:
                nodes = nodes[np.isfinite(self.threshold[nodes])]
                cuts, ranks = np.unique(self.threshold[nodes], return_inverse=True)
                after = np.nextafter(cuts.astype(dtype), dtype.type(np.inf))
                lows.append(np.r_[-np.inf, np.ceil(after) if at in whole else after, np.nan])
                highs.append(np.r_[cuts, np.inf, np.nan])
                cut, start = first[-1] + ranks + 1, np.full_like(ranks, first[-1])
                runs += [(self.children[nodes, 0], cut, start + len(cuts) + 1)]
                runs += [(self.children[nodes, 1], start, cut)]
            else:
                left = self._choices_left(self.categories[at - self.columns], nodes)
                self.possible[nodes] = np.stack([left.any(1), ~left.all(1)], 1)
                lows.append(np.r_[np.arange(left.shape[1]), np.nan])
                highs.append(lows[-1])
                for side, barred in enumerate((~left, left)):
                    rows, edges = np.nonzero(np.diff(barred, prepend=False, append=False))
                    runs.append(
                        (
                            self.children[nodes[rows[::2]], side],
                            *(first[-1] + edges.reshape(-1, 2).T),
                        )
                    )
            first.append(first[-1] + len(lows[-1]))
        #: Each slot's variable; and its lowest and highest value, or the number of its choice.
        self.slot_variable = np.repeat(np.arange(count), np.diff(first))
        self.slot_low, self.slot_high = np.concatenate(lows), np.concatenate(highs)
        branches, starts, stops = map(np.concatenate, zip(*runs, strict=True))
        order = np.argsort(branches, kind="stable")
        #: The runs of slots that each node's own branch rules out, as compressed rows.
        self.run_first = np.searchsorted(branches[order], np.arange(len(self.variable) + 1))
        self.run_start, self.run_stop = starts[order], stops[order]

    def _choices_left(self, category: Category, nodes: Integers) -> Flags:
        """Nodes × choices: whether each sends each left."""
        table = np.repeat(self._sample, len(category[1]), 0)
        table[:, category[0]] = category[1]
        tested = self.features(table).T[self.ensemble.feature[nodes]]
        every = np.repeat(nodes, tested.shape[1])
        return self.ensemble.goes_left(every, tested.ravel()).reshape(tested.shape)

    def _number_leaves(self) -> None:
        """From left to right, so that each node's leaves follow one another."""
        levels, counts = [self.ensemble.roots], np.ones(len(self.variable), np.intp)
        while len(inner := levels[-1][self.children[levels[-1], 0] >= 0]):
            levels[-1:] = inner, self.children[inner].ravel()
        for inner in reversed(levels[:-1]):
            counts[inner] = counts[self.children[inner]].sum(1)
        roots, first = self.ensemble.roots, np.full_like(counts, -1)
        first[roots] = counts[roots].cumsum() - counts[roots]
        for inner in levels[:-1]:
            low, high = self.children[inner].T
            first[low], first[high] = first[inner], first[inner] + counts[low]
        #: Each node's first leaf and the one after its last; each leaf's tree and its values.
        self.first_leaf, self.last_leaf = first, first + counts
        leaves = np.flatnonzero((self.children[:, 0] < 0) & (first >= 0))
        self.tree = np.repeat(np.arange(len(roots)), counts[roots])
        self.values = np.pad(
            self.ensemble.values[leaves[np.argsort(first[leaves])]], ((0, 0), (0, 1))
        )


def _ordinal(values: NDArray[Any]) -> NDArray[np.int64]:
    """Each float's place among all floats of its type."""
    places = np.abs(values).view(f"i{values.itemsize}").astype(np.int64)
    return np.where(values < 0, -places, places)


def _float(places: NDArray[np.int64], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.copysign(np.abs(places).astype(f"i{dtype.itemsize}").view(dtype), places).astype(
        dtype
    )
