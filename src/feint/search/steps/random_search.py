"""Random search on scores alone, for inputs of any rank.

It follows the Square attack (Andriushchenko, Croce, Flammarion and Hein, 2020): push one random
window up or down as a whole, keep the move if the margin dropped, and let the windows shrink.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.search.batch import Batch, MarginTracker, Start
from feint.search.windows import windows
from feint.threats.threat import per_row


@dataclass
class Accepted:
    """The state of a random search: each row's last accepted point."""

    points: Tensor

    def update(self, batch: Batch) -> None:
        """Accept moves that did not raise the margin. Level ones carry it across flat ground."""
        accept = batch.margins.amin(1) <= batch.best
        self.points = batch.points.where(per_row(accept, batch.x), self.points)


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

    def __call__(self, engine: Engine, batch: Batch, generator: torch.Generator) -> MarginTracker:
        tracker, (first, last) = MarginTracker(batch, engine.noise), self.shares
        held = batch.attach(Accepted(batch.points))
        for query in range(self.queries + 1):
            if query:
                share = first * (last / first) ** (query / self.queries)
                signs = windows(batch.x, share, generator)
                jumped = batch.threat.random_move(
                    batch.x, held.points, signs, batch.radii, generator
                )
                batch.points = batch.project(jumped)
                if self.inside and query % 2:
                    short = torch.empty_like(batch.x).uniform_(generator=generator)
                    batch.points = batch.project(held.points.lerp(batch.points, short))
            if not tracker.evaluate(engine, batch):
                break
            held.update(batch)
        return tracker
