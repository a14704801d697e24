"""Descent whose radius closes in on the smallest change that fools the model."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.search.batch import Batch, Watcher
from feint.search.loop import Descent, descend
from feint.threats.threat import per_row


class Smallest(Watcher):
    """Looks for the smallest change among the points that fool the model."""

    def __init__(self, rows: Batch, noise: float) -> None:
        super().__init__(rows)
        self.noise = noise

    def value(self, rows: Batch) -> Tensor:
        rows.sizes = rows.threat.norm(rows.points - rows.x)
        rows.fooled = self.margin(rows) < -self.noise
        return rows.sizes.masked_fill(~rows.fooled, torch.inf)

    def margin(self, rows: Batch) -> Tensor:
        return rows.margins.amin(1)


@dataclass(frozen=True)
class MinNorm:
    """After each step, the radius moves to where a line through the clean margin would meet zero.

    That needs no knowledge of the norm. The line is trusted less and less as the run goes on.
    """

    descent: Descent
    #: The largest share by which the radius may change, at the first and the last step.
    trust: tuple[float, float]

    def __call__(self, engine: Engine, rows: Batch, most: Tensor) -> tuple[Smallest, Tensor]:
        """Search within the radii `most`, for rows that have their target's margin as `clean`.

        Also returns the radius that each row ended at.
        """
        watcher, steps, whole = Smallest(rows, engine.noise), self.descent.steps, rows.threat.whole
        step_down, widths = self.descent.rules(rows)
        first, last = self.trust
        rows.level = rows.radii

        def move(rows: Batch, step: int) -> Tensor:
            trust = first * (last / first) ** (step / max(steps - 1, 1))
            margin = rows.margins.gather(1, rows.targets[:, None])[:, 0]
            # Aims a little past the boundary, so that most points on the way are examples.
            wanted = rows.clean * (1 + trust / 8) + 1.5 * engine.noise
            factor = wanted / (rows.clean - margin).clamp(min=1e-30)
            if step:
                rows.level = rows.level * factor.nan_to_num(1.0).clamp(1 / (1 + trust), 1 + trust)
            cap = rows.best - 1 if whole else rows.best * (1 + trust)
            rows.level = torch.minimum(rows.level, torch.minimum(most, cap))
            if whole:
                rows.level = rows.level.clamp(min=1)
            rows.radii = rows.level.ceil() if whole else rows.level
            return step_down(rows, step)

        descend(engine, rows, steps, move, watcher, widths)
        margin = rows.margins.gather(1, rows.targets[:, None])[:, 0]
        factor = (rows.clean / (rows.clean - margin).clamp(min=1e-30)).nan_to_num(2.0)
        return watcher, rows.radii * factor.clamp(0.02, 4)


def tightened(engine: Engine, rows: Batch, tries: int) -> tuple[Tensor, Tensor]:
    """The examples nearest the inputs on the lines through `rows.points`, by false position.

    Also returns whether each is an example. A point that is none is first tried further out.
    """
    x, y, change = rows.x, rows.y, rows.points - rows.x
    every, margin = engine.margins(x, y), engine.margins(rows.points, y).amin(1)
    start, widest = every.amin(1), every.nan_to_num(0.0, 0.0, 0.0).abs().amax(1)
    # An example on the very boundary would be lost to the rounding of another batch size.
    room = engine.noise + 2e-4 * start.abs() + 2e-6 * widest
    best, found = rows.points, margin < -engine.noise
    near, far = torch.zeros_like(start), torch.ones_like(start)
    above, below = start + 2 * room, margin + 2 * room
    for _ in range(0 if rows.threat.whole else tries):
        share = (above / (above - below)).nan_to_num(1.0)
        share = torch.where(found, share.clamp(0.02, 1.05), share.abs().clamp(1.01, 2))
        length = near + (far - near) * share
        points = rows.project(x + change * per_row(length, x))
        margin = engine.margins(points, y).amin(1)
        good = margin < -room
        best = torch.where(per_row(good, x), points, best)
        moves_far = good | ~found
        far, below = (
            torch.where(moves_far, length, far),
            (margin + 2 * room).where(moves_far, below),
        )
        near, above = near.where(moves_far, length), above.where(moves_far, margin + 2 * room)
        found |= good
    return best, found
