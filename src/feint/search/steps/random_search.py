"""Random search on scores alone, for inputs of any rank.

It follows the Square attack (Andriushchenko, Croce, Flammarion and Hein, 2020): push one random
window up or down as a whole, keep the move if the margin fell, and let the windows shrink.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from feint.engine.engine import Engine
from feint.search.batch import Batch, Start, Tally
from feint.search.windows import windows
from feint.threats.threat import per_row


@dataclass(frozen=True)
class RandomSearch:
    """A run of `queries` moves, judged by the lowest margin on any target."""

    name: str
    queries: int
    #: The share of the input that a window covers, at the first and the last move.
    shares: tuple[float, float] = (0.2, 0.002)
    starts: tuple[Start, ...] = ("best",)
    #: Whether half of the moves stop short, as a tree's worst leaf may lie between the ends.
    inside: bool = False

    @property
    def passes(self) -> int:
        return (self.queries + 1) * len(self.starts)

    def __call__(self, engine: Engine, rows: Batch, generator: torch.Generator) -> Tally:
        tally, (first, last) = Tally(rows, engine.noise), self.shares
        rows.held = rows.points
        for query in range(self.queries + 1):
            if query:
                share = first * (last / first) ** (query / self.queries)
                signs = windows(rows.x, share, generator)
                jumped = rows.threat.jumped(rows.x, rows.held, signs, rows.radii, generator)
                rows.points = rows.project(jumped)
                if self.inside and query % 2:
                    short = torch.empty_like(rows.x).uniform_(generator=generator)
                    rows.points = rows.project(rows.held.lerp(rows.points, short))
            rows.margins = engine.margins(rows.points, rows.y)
            if not tally.note(rows):
                break
            # Level moves are kept too: they carry the search across flat ground.
            accept = rows.margins.amin(1) <= rows.best
            rows.held = torch.where(per_row(accept, rows.x), rows.points, rows.held)
        return tally
