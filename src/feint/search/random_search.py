"""Random search on scores alone, for inputs of any rank.

It follows the Square attack (Andriushchenko, Croce, Flammarion and Hein, 2020): push one random
window up or down as a whole, keep the move if the margin fell, and let the windows shrink.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.threat import Threat, per_row
from feint.search.engine import Engine
from feint.search.method import Contenders, Start, Tally
from feint.search.windows import windows


@dataclass(frozen=True)
class RandomSearch:
    """A run of `queries` moves, judged by the lowest margin on any route."""

    name: str
    queries: int
    #: The share of the input that a window covers, at the first and the last move.
    shares: tuple[float, float] = (0.2, 0.002)
    starts: tuple[Start, ...] = ("best",)

    @property
    def passes(self) -> int:
        return (self.queries + 1) * len(self.starts)

    def __call__(
        self,
        engine: Engine,
        threat: Threat,
        rows: Contenders,
        points: Tensor,
        generator: torch.Generator,
    ) -> Tally:
        tally, project = Tally(points, engine.noise), threat.around(rows.x)
        first, last = self.shares
        trial, lowest = points, torch.full_like(rows.y, torch.inf, dtype=points.dtype)
        for query in range(self.queries + 1):
            if query:
                share = first * (last / first) ** (query / self.queries)
                trial = project(
                    threat.jump(windows(points, share, generator), generator).add_(points)
                )
            margins = engine.margins(trial, rows.y)
            # Level moves are kept too: they carry the search across flat ground.
            accept = margins.amin(1) <= lowest
            lowest = torch.where(accept, margins.amin(1), lowest)
            points = torch.where(per_row(accept, points), trial, points)
            keep = tally.note(trial, margins)
            if keep is not None:
                if not len(keep):
                    break
                rows, points, lowest = rows.only(keep), points[keep], lowest[keep]
                project = threat.around(rows.x)
        return tally
