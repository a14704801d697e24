"""Decides rows exactly: by each tree's extremes, then by relaxation, then by an integer program."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from feint.certify.trees.forest import Forest
from feint.certify.trees.program import RowProgram
from feint.certify.trees.reach import Boxes, Choices, reach, starts_of
from feint.certify.trees.relaxation import relax
from feint.certify.trees.single_changes import single_changes
from feint.models.trees.ensemble import Flags, Floats, Integers

#: The leaves that are worked on at once.
_LEAVES = 2**16
#: The relaxation's rounds: their steps, and whether only each row's nearest margin is tried.
_ROUNDS = (10, True), (15, False), (60, False)
#: How often the solver may reach leaves that are a tie within rounding, and do not fool the model.
_TIES = 12
#: A program of so many leaves gets its budget of branches. A larger one gets fewer, or none.
_USUAL_LEAVES = 500
#: Where changes are counted: the sets of variables that cost as much as a branch, and the sets
#: that are decided at once.
_SETS_FOR_A_BRANCH, _SETS = 5, 512


class Margins(NamedTuple):
    """A goal as `goals.ScorePairs` has it, in arrays."""

    ahead: Integers
    behind: Integers
    offset: Floats
    needed: int

    def pick(self, rows: Integers) -> Margins:
        return Margins(self.ahead[rows], self.behind[rows], self.offset[rows], self.needed)


class Misread(Exception):
    """The model did not do what its trees say."""


#: Whether the model is fooled on these rows with these values (rows × variables).
Judge = Callable[[Integers, Floats], Flags]
#: The boxes of these rows, as they are with these values.
BoxesAt = Callable[[Integers, Floats], Boxes]


@dataclass
class _Sums:
    """Some of the rows' margins, as sums over the trees that can still vary."""

    boxes: Boxes
    choices: Choices
    #: As leaves × margins; and as rows × margins, what their sum must not exceed to fool the model.
    values: Floats
    levels: Floats

    def points(self, states: Flags) -> Floats:
        points, choices = self.boxes.own.copy(), self.choices
        points[choices.state_row[states], choices.variable[states]] = choices.value[states]
        return points


class Decider:
    """The state of some rows: for each, whether it is `fooled`, and which margins are `safe`."""

    def __init__(self, forest: Forest, boxes: Boxes, goal: Margins, judge: Judge) -> None:
        self.forest, self.boxes, self.goal, self.judge = forest, boxes, goal, judge
        self.fooled, self.safe = np.zeros(len(boxes), bool), goal.ahead == goal.behind
        base = np.r_[forest.ensemble.base, 0]
        #: As rows × margins: what the trees that cannot vary add up to, and the best lower bound.
        self._fixed = goal.offset + base[goal.ahead] - base[goal.behind]
        self._bounds = np.zeros_like(self._fixed)
        #: As rows × margins: the leaves of the trees that can; and which those are, as packed bits.
        self._sizes = np.zeros_like(goal.ahead)
        self._varying = np.zeros(
            (*goal.ahead.shape, (len(forest.ensemble.roots) + 7) // 8), np.uint8
        )
        #: The relaxation's best point for each row, and by how much it falls short.
        self._nearest, self._reached = boxes.own.copy(), np.full(len(boxes), np.inf)
        #: A margin above this is safe. One within `forest.rounding` of zero is left to the model.
        self._levels = np.full_like(self._fixed, forest.rounding)
        self._ties = forest.quantum > 0 and not goal.offset.any()
        if self._ties and forest.exact and len(base) > 3:  # of two classes, a tie may go to either
            self._levels = np.where(goal.ahead < goal.behind, -0.5, 0.5) * forest.quantum

    @property
    def proved(self) -> Flags:
        return ((~self.safe).sum(1) < self.goal.needed) & ~self.fooled

    def open_rows(self) -> Integers:
        return np.flatnonzero(~self.proved & ~self.fooled)

    def best_changes(self, rows: Integers, boxes: Boxes) -> tuple[Floats, Floats]:
        """For these rows in these boxes, the change of one variable that comes nearest the goal.

        Returns by how much each is sure to fall short, and the rows' values after it.
        """
        excess, points = np.empty(len(rows)), boxes.own.copy()
        for part, done in _adapting(np.arange(len(rows))):
            owners, variables, values, scores = single_changes(self.forest, boxes[part])
            at = rows[part][owners]
            ahead, behind = (np.take_along_axis(scores, side[at], 1) for side in self.goal[:2])
            over = ahead - behind + self.goal.offset[at] - self._levels[at]
            over = np.sort(np.where(self.safe[at], np.inf, over))[:, self.goal.needed - 1]
            best = np.lexsort((over, owners))[starts_of(owners)]
            excess[part], points[part, variables[best]] = over[best], values[best]
            done(4 * len(over) + len(part) * len(self.forest.ensemble.roots))
        return excess, points

    def change_greedily(self, boxes_at: BoxesAt) -> None:
        """Make the best single change again and again, while that helps.

        Where changes are counted, it starts from the row itself, and is exact for a single one.
        Otherwise it starts from the relaxation's best point.
        """
        points, rows = (
            (self.boxes.own if self.boxes.counted else self._nearest).copy(),
            self.open_rows(),
        )
        excess, rows = np.full(len(points), np.inf), rows[self.boxes.most[rows] > 0]
        for step in range(1, self.boxes.most.max() + 1):
            if not len(rows):
                return
            before = excess[rows]
            excess[rows], points[rows] = self.best_changes(rows, boxes_at(rows, points[rows]))
            if len(low := rows[excess[rows] <= 0]):
                self.fooled[low] = self.judge(low, points[low])
            if step == 1 and self.boxes.counted:
                self.safe[rows[(self.boxes.most[rows] == 1) & (excess[rows] > 0)]] = True
            going = (
                (self.boxes.most[rows] > step)
                & (excess[rows] < before - self.forest.rounding)
                & ~self.fooled[rows]
            )
            rows = rows[going]

    def bound(self, quick: bool = False) -> None:
        """Settle what can be settled for all rows at once; if `quick`, in one round."""
        for rows, done in _adapting(self.open_rows()):
            done(self._extremes(rows))
        for steps, nearest in _ROUNDS[:1] if quick else _ROUNDS:
            rows = self.open_rows()
            wanted = ~self.safe[rows]
            if nearest:
                lowest = np.where(wanted, self._bounds[rows], np.inf).argmin(1)
                wanted = lowest[:, None] == np.arange(wanted.shape[1])
            at, margins = np.nonzero(wanted & (self._sizes[rows] > 0))
            found = [
                self._relax(rows[at[part]], margins[part], steps)
                for part in _parts(self._sizes[rows[at], margins])
            ]
            if found:
                self._try(*map(np.concatenate, zip(*found, strict=True)))

    def _extremes(self, rows: Integers) -> int:
        """Bound each margin by each tree's least leaf. Returns how many values that took."""
        forest, boxes, count = self.forest, self.boxes[rows], len(self.forest.ensemble.roots)
        every = np.divmod(np.arange(len(boxes) * count), count)
        row, leaf = np.divmod(reach(forest, boxes, *every).leaves, len(forest.tree))
        starts = starts_of(row * count + forest.tree[leaf])
        ahead, behind = (forest.values[leaf[:, None], side[rows][row]] for side in self.goal[:2])
        shape, sizes = (len(boxes), count, -1), np.diff(starts, append=len(leaf))
        first = starts.repeat(sizes)
        differs = (ahead != ahead[first]) | (behind != behind[first])
        varying = np.logical_or.reduceat(differs, starts).reshape(shape)
        least = np.minimum.reduceat(ahead - behind, starts).reshape(shape)
        self._bounds[rows] = self._fixed[rows] + least.sum(1)
        self._fixed[rows] += (least * ~varying).sum(1)
        self._sizes[rows] = (sizes.reshape(shape) * varying).sum(1)
        self._varying[rows] = np.packbits(varying, 1).transpose(0, 2, 1)
        # The row is not fooled as it is, so a margin that cannot move is safe, even at a tie.
        unmoved = (self._sizes[rows] == 0) & (self.goal.needed == 1)
        self.safe[rows] |= (self._bounds[rows] > self._levels[rows]) | unmoved
        return ahead.size // 2 + 1

    def _sums(self, rows: Integers, margins: Integers) -> _Sums:
        """For rows, which may repeat, and some margins of each (rows × margins)."""
        forest, boxes, at = self.forest, self.boxes[rows], (rows[:, None], margins)
        own = np.unpackbits(self._varying[at], 2, len(forest.ensemble.roots)).astype(bool)
        choices = Choices(forest, boxes, reach(forest, boxes, *np.nonzero(own.any(1))))
        row, leaf = choices.leaf_row, choices.leaf
        ahead, behind = (forest.values[leaf[:, None], side[at][row]] for side in self.goal[:2])
        values = (ahead - behind) * own[row, :, forest.tree[leaf]]
        return _Sums(boxes, choices, values, self._levels[at] - self._fixed[at])

    def _relax(
        self, rows: Integers, margins: Integers, steps: int
    ) -> tuple[Integers, Floats, Floats]:
        """Returns the rows, how far above its level each margin stayed, and their points."""
        sums = self._sums(rows, margins[:, None])
        bounds, reached, states = relax(sums.choices, sums.values[:, 0], steps)
        fixed, levels = self._fixed[rows, margins], sums.levels[:, 0]
        self._bounds[rows, margins] = np.maximum(self._bounds[rows, margins], fixed + bounds)
        self.safe[rows, margins] |= bounds > levels
        return rows, reached - levels, sums.points(states)

    def _try(self, rows: Integers, excess: Floats, points: Floats) -> None:
        """Keep each row's best point, and let the model judge it if it may be enough."""
        order = np.lexsort((excess, rows))
        best = order[starts_of(rows[order])]
        better = best[excess[best] < self._reached[rows[best]]]
        self._nearest[rows[better]], self._reached[rows[better]] = points[better], excess[better]
        if len(best := best[excess[best] <= 0]):
            self.fooled[rows[best]] = fooled = self.judge(rows[best], points[best])
            sure = excess[best] < -self._levels[rows[best]].max(1) - self.forest.rounding
            if self.goal.needed == 1 and (sure & ~fooled).any():
                raise Misread

    def solve(self, row: int, nodes: int) -> None:
        """Settle one row by integer programs of at most about so many branches each."""
        if self.boxes[row : row + 1].counted:
            tested = np.unique(self.forest.variable[self.forest.ensemble.left >= 0])
            free = tested[~self.boxes.pinned[row, tested]].tolist()
            most = min(int(self.boxes.most[row]), len(free))
            if math.comb(len(free), most) <= _SETS_FOR_A_BRANCH * nodes:
                self._try_each_set(row, combinations(free, most), nodes)
                return
        left = np.flatnonzero(~self.safe[row])
        left = left[np.argsort(self._bounds[row, left], kind="stable")]
        for margins in left[:, None] if self.goal.needed == 1 else [left]:
            if not self.fooled[row] and self._impossible(row, margins, nodes):
                self.safe[row, margins] = True

    def _try_each_set(self, row: int, sets: Iterator[tuple[int, ...]], nodes: int) -> None:
        """Decide a row for each set of variables that may change. Each is a box of few sides."""
        examples, proved = list[Floats](), True

        def judge(rows: Integers, points: Floats) -> Flags:
            examples.extend(points[fooled := self.judge(np.full_like(rows, row), points)])
            return fooled

        while not examples and len(some := np.array(list(islice(sets, _SETS)), np.intp)):
            boxes = self.boxes[rows := np.full(len(some), row)]
            pinned = np.ones_like(boxes.pinned)
            np.put_along_axis(pinned, some, False, 1)
            boxes = replace(boxes, pinned=pinned, most=np.full(len(some), pinned.shape[1]))
            each = Decider(self.forest, boxes, self.goal.pick(rows), judge)
            each.safe |= self.safe[row]
            each.bound()
            for one in each.open_rows().tolist():
                if not examples:
                    each.solve(one, nodes)
            proved &= bool(each.proved.all())
        if examples:  # the judge keeps the last point that it saw
            self.fooled[[row]] = self.judge(np.array([row]), examples[0][None])
        self.safe[row] |= proved

    def _impossible(self, row: int, margins: Integers, nodes: int) -> bool:
        """Whether these margins are shown never to fool the model."""
        if not self._sizes[row, margins].any():
            return True
        rows, forest = np.array([row]), self.forest
        sums = self._sums(rows, margins[None])
        nodes = int(nodes * min(1, _USUAL_LEAVES / len(sums.values)) ** 2)
        program = RowProgram(sums.choices, sums.values, sums.levels[0], self.goal.needed)
        for _ in range(_TIES if nodes else 0):
            states, impossible = program.solve(nodes)
            if states is None:
                return impossible
            self.fooled[rows] = self.judge(rows, sums.points(states))
            if self.fooled[row]:
                return False
            hit = sums.choices.leaves_at(states)
            reached = self._fixed[row, margins] + sums.values[hit].sum(0)
            if (reached < -forest.rounding).sum() >= self.goal.needed:
                raise Misread
            if self._ties and self.goal.needed == 1 and abs(reached[0]) <= forest.rounding:
                # All ties of equal votes round alike, and this one fell the right way.
                program = RowProgram(
                    sums.choices, sums.values, -forest.quantum / 2 - self._fixed[row, margins], 1
                )
            else:
                program.rule_out(hit)
        return False


def _adapting(rows: Integers) -> Iterator[tuple[Integers, Callable[[int], None]]]:
    """Runs of the rows, each with a function that takes how many leaves it came to."""
    start, step, taken = 0, 1, list[int]()
    while start < len(rows):
        yield rows[start : start + step], taken.append
        start, step = start + step, int(np.clip(_LEAVES * step / taken.pop(), 1, 8 * step))


def _parts(sizes: Integers) -> Iterator[Integers]:
    """Runs of positions whose sizes add up to about `_LEAVES`."""
    if len(sizes):
        yield from np.split(np.arange(len(sizes)), starts_of(sizes.cumsum() // _LEAVES)[1:])
