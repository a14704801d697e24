"""Tries every value of each of a table's categories, whose codes have no slope to follow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.columns import Columns
from feint.search.engine import Engine
from feint.search.method import Rows, Start, Tally

#: A round tries a sample of so many of a column's values, which may be as many as the rows.
_MOST = 300


@dataclass(frozen=True)
class Trying:
    """One column at a time, it keeps the value with the lowest margin on the row's route.

    Where columns add up, as in a linear model, one round finds the worst case.
    """

    threat: Columns
    rounds: int
    starts: tuple[Start, ...]
    name: str = "every value"

    @property
    def passes(self) -> int:
        values = sum(min(len(values), _MOST) for _, values in self.threat.choices())
        return (1 + self.rounds * values) * len(self.starts)

    def _moves(self, generator: torch.Generator) -> Iterator[tuple[list[int], Tensor]]:
        yield [], torch.empty(0)
        for columns, values in self.threat.choices() * self.rounds:
            order = torch.randperm(len(values), generator=generator, device=generator.device)
            yield from ((columns, row) for row in values[order[:_MOST].cpu()])

    def __call__(self, engine: Engine, rows: Rows, generator: torch.Generator) -> Tally:
        tally, rows.held = Tally(rows, engine.noise), rows.points
        rows.level = torch.full_like(tally.values, torch.inf)
        for columns, values in self._moves(generator):
            trial = rows.held.clone()
            trial[:, columns] = values.to(trial)
            rows.points = rows.project(trial)
            rows.margins = engine.margins(rows.points, rows.y)
            margin = rows.margins.gather(1, rows.routes[:, None])[:, 0]
            rows.held = rows.points.where((margin < rows.level)[:, None], rows.held)
            rows.level = rows.level.fmin(margin)
            if not tally.note(rows):
                break
        return tally
