"""Tries many variants of a shard's examples on the user's own model, and keeps the best."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from feint.engine.batching import Batches
from feint.search.state import AttackState

#: A call to the model holds at most so many rows, values, and bytes of activations.
_ROWS, _VALUES, _BYTES = 2**15, 2**21, 2**26
#: From positions among some trials, their points (trials × values).
Build = Callable[[Tensor], Tensor]


class Tried(NamedTuple):
    """For each trial: its row of the shard, whether it fools, and what the model said."""

    rows: Tensor
    build: Build
    fooled: Tensor
    outputs: Tensor
    scores: Tensor


class Trials:
    """A shard's examples, seen by column. A one-hot group of several values is one column."""

    def __init__(self, state: AttackState, sizes: Tensor, batch_size: int | None) -> None:
        self.state, self.threat, self.x = state, state.threat, state.x
        runtime, width, discrete = state.runtime, state.x.shape[1], state.threat.discrete
        #: For each row, the size that no trial may pass.
        self.sizes = sizes
        self.low, self.high = self.threat.ends(self.x, state.radii)
        first = torch.arange(width, device=self.x.device)
        for group in discrete.groups:
            first[list(group)] = min(group)
        #: The column of each value, and how many columns there are.
        self.column_of = first.unique(return_inverse=True)[1]
        self.columns = int(self.column_of.max()) + 1
        #: Each column's values (columns × the most in a group), padded with its first.
        longest = max(map(len, discrete.groups), default=1)
        self.members = first.unique()[:, None].repeat(1, longest)
        for group in discrete.groups:
            self.members[self.column_of[group[0]], : len(group)] = first.new_tensor(group)
        #: For each value, whether it is a quantity, and whether it must be a whole number.
        self.numeric = torch.ones_like(first, dtype=torch.bool)
        self.numeric[[*discrete.categories, *(at for one in discrete.groups for at in one)]] = False
        self.whole = torch.zeros_like(self.numeric)
        self.whole[list(discrete.integers)] = True
        # A forest takes as long for one row as for a thousand, so calls are larger than a search's.
        self._chunk = max(1, min(_ROWS, _VALUES // width))
        size = max(runtime.batches.size, _BYTES // max(1, runtime.footprint))
        self._runtime = runtime if batch_size else replace(runtime, batches=Batches(size))

    def radii(self, rows: Tensor) -> Tensor:
        """Those sizes as the rows' own radii."""
        return self.sizes[rows] * self.threat.scales(self.x[rows])

    def moved(self, rows: Tensor) -> Tensor:
        """Which values each example changes (rows × values). A missing one never does."""
        return (self.state.points[rows] != self.x[rows]) & ~self.x[rows].isnan()

    def changed(self, rows: Tensor) -> Tensor:
        """Which columns each example changes (rows × columns)."""
        counts = rows.new_zeros(len(rows), self.columns)
        return counts.index_add_(1, self.column_of, self.moved(rows).long()) > 0

    def counts(self, rows: Tensor) -> Tensor:
        """How many columns each example changes."""
        return self.changed(rows).sum(1)

    def margins(self, rows: Tensor, scores: Tensor) -> Tensor:
        """The goal's margins (trials × targets) for scores of these rows."""
        return self.state.runtime.goal.margins(scores, self.state.y[rows])

    def allows(self, rows: Tensor, at: Tensor, values: Tensor) -> Tensor:
        """Whether each value lies within the threat's ends for its row and position."""
        return (values >= self.low[rows, at]) & (values <= self.high[rows, at])

    def run(self, rows: Tensor, build: Build) -> Tried:
        """Judge one trial for each of `rows`, which may repeat. They are built in chunks."""
        state = self.state
        outputs = state.outputs.new_empty(len(rows), state.outputs.shape[1])
        scores = state.scores.new_empty(len(rows), state.scores.shape[1])
        for start in range(0, len(rows), self._chunk):
            part = torch.arange(start, min(start + self._chunk, len(rows)), device=rows.device)
            outputs[part], scores[part] = self._runtime.judge(build(part))
        fooled = state.runtime.goal.fooled(outputs, state.y[rows])
        # A wrong answer shows more than no answer does.
        fooled &= ~outputs.isnan().any(1) | state.after[rows].isnan().any(1)
        return Tried(rows, build, fooled, outputs, scores)

    def keep(self, tried: Tried, costs: Tensor) -> Tensor:
        """Make each row's example its cheapest trial that fools, is allowed and is small enough.

        Returns those trials' positions. No example changes in any other way.
        """
        state, threat, left = self.state, self.threat, tried.fooled.nonzero()[:, 0]
        left = left[costs[left].argsort(stable=True)]
        kept = [left[:0]]
        while len(left):
            places = torch.arange(len(left), device=left.device)
            first = places.new_full((len(self.x),), len(left))
            first.scatter_reduce_(0, tried.rows[left], places, "amin")
            best = left[first[first < len(left)]]
            rows, points = tried.rows[best], tried.build(best)
            good = threat.contains(self.x[rows], points, state.radii[rows])
            sizes, proved = threat.measured(self.x[rows], points), state.proved_radii[rows]
            good &= (sizes <= self.sizes[rows]) & ((sizes > proved) | (proved == 0))
            state.points[rows[good]] = points[good]
            state.after[rows[good]] = tried.outputs[best[good]]
            kept.append(best[good])
            left = left[torch.isin(tried.rows[left], rows[~good]) & ~torch.isin(left, best)]
        return torch.cat(kept)
