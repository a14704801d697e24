"""Tries every value of each of a table's categories, whose codes have no slope to follow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.engine.batching import Batches
from feint.engine.engine import Engine
from feint.search.batch import Batch, MarginTracker, Start
from feint.search.state import AttackState
from feint.threats.threat import Threat

#: A column with more values than this has them all tried on a sample of the rows only. The others
#: get so many of the worst, and all that lowered some margin by this share of what they have left.
_MANY, _WITHIN = 300, 0.5


def screen(state: AttackState, threat: Threat) -> dict[int, Tensor]:
    """For each column with many values, the most that each lowered a margin of a few survivors."""
    inputs, drops = state.survivors(), {}
    sample = inputs[state.sample_positions(len(inputs), min(16, max(3, len(inputs) // 10)))]
    for columns, values in threat.choices():

        def drop(pairs: Tensor, columns: list[int] = columns, values: Tensor = values) -> Tensor:
            row, value = pairs.unbind(1)
            trial = state.x[row]
            trial[:, columns] = values.to(trial)[value]
            points = threat.projection(state.x[row], state.radii[row])(trial)
            lowered = state.clean[row] - state.engine.margins(points, state.y[row])
            return lowered.nan_to_num(0.0, torch.inf).amax(1)

        if len(values) > _MANY and len(sample):
            pairs = torch.cartesian_prod(sample, torch.arange(len(values)).to(sample))
            found = state.runtime.batches.map(pairs, drop)
            drops[columns[0]] = found.view(len(sample), -1).amax(0)
    return drops


@dataclass
class _State:
    """Each row's best point for its own target, and the margins there, batch × targets."""

    points: Tensor
    margins: Tensor


@dataclass(frozen=True)
class CoordinateSearch:
    """One column at a time, it keeps the value with the lowest margin on the row's target.

    Where columns add up, as in a linear model, one round finds the worst case.
    """

    threat: Threat
    batches: Batches
    #: What `screen` found.
    drops: Mapping[int, Tensor]
    rounds: int
    starts: tuple[Start, ...]
    name: str = "every value"

    @property
    def passes(self) -> int:
        values = sum(min(len(values), _MANY) for _, values in self.threat.choices())
        return (1 + self.rounds * values) * len(self.starts)

    def __call__(self, engine: Engine, batch: Batch, generator: torch.Generator) -> MarginTracker:
        tracker = MarginTracker(batch, engine.noise)
        batch.margins = engine.margins(batch.points, batch.y)
        held = batch.attach(_State(batch.points, batch.margins.clone()))
        tracker.update(batch)
        for columns, values in self.threat.choices() * self.rounds:
            if len(batch) and columns:
                self._column(engine, batch, held, columns, values.to(batch.x))
                tracker.update(batch)
        return tracker

    def _column(
        self, engine: Engine, batch: Batch, held: _State, columns: list[int], values: Tensor
    ) -> None:
        owners, bases = self.threat.with_room(batch.x, held.points, columns, batch.radii)

        def points(base: Tensor, value: Tensor) -> Tensor:
            trial, row = bases[base], owners[base]
            trial[:, columns] = values[value]
            return self.threat.projection(batch.x[row], batch.radii[row])(trial)

        def margins(pairs: Tensor) -> Tensor:
            """For each pair of a point and a value, the margin of every target."""
            base, value = pairs.unbind(1)
            found = engine.margins(points(base, value), batch.y[owners[base]])
            return found.nan_to_num(-torch.inf, torch.inf, -torch.inf)

        every = torch.arange(len(batch), device=batch.x.device)
        wanted = every.new_ones(len(batch), len(values), dtype=torch.bool)
        if (drops := self.drops.get(columns[0])) is not None:
            wanted = drops >= _WITHIN * held.margins.amin(1, keepdim=True)
            wanted[:, drops.topk(_MANY).indices] = True
        base, value = (pairs := wanted[owners].nonzero()).unbind(1)
        row, found = owners[base], self.batches.map(pairs, margins)

        def best(by: Tensor) -> tuple[Tensor, Tensor]:
            """Each row's point and margins, for its value with the least of these."""
            order = by.argsort(stable=True)
            order = order[row[order].argsort(stable=True)]
            first = order[torch.searchsorted(row.contiguous(), every)]
            return points(base[first], value[first]), found[first]

        own = batch.targets[:, None]
        batch.points, batch.margins = best(found.amin(1))
        along, reached = best(found.gather(1, own[row])[:, 0])
        better = reached.gather(1, own) < held.margins.gather(1, own)
        held.points = along.where(better, held.points)
        held.margins = reached.where(better, held.margins)
