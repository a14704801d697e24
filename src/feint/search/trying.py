"""Tries every value of each of a table's categories, whose codes have no slope to follow."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from feint.core.columns import Columns
from feint.search.engine import Engine
from feint.search.method import Rows, Start, Tally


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
        return (1 + self.rounds * len(self.threat.choices())) * len(self.starts)

    def __call__(self, engine: Engine, rows: Rows, generator: torch.Generator) -> Tally:
        tally, rows.held = Tally(rows, engine.noise), rows.points
        rows.level = torch.full_like(tally.values, torch.inf)
        for columns, values in [([], []), *self.threat.choices() * self.rounds]:
            trial = rows.held.clone()
            trial[:, columns] = trial.new_tensor(values)
            rows.points = rows.project(trial)
            rows.margins = engine.margins(rows.points, rows.y)
            margin = rows.margins.gather(1, rows.routes[:, None])[:, 0]
            rows.held = rows.points.where((margin < rows.level)[:, None], rows.held)
            rows.level = rows.level.fmin(margin)
            if not tally.note(rows):
                break
        return tally
