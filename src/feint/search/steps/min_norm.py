"""Descent whose radius closes in on the smallest change that fools the model."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.search.batch import Batch, Tracker
from feint.search.loop import descend
from feint.search.steps.pgd import Descent
from feint.threats.threat import difference, per_row


@dataclass(init=False)
class _Last:
    """For each row's last point: the norm of its change, and whether it fools the model."""

    sizes: Tensor
    fooled: Tensor


class NormTracker(Tracker):
    """Looks for the smallest change among the points that fool the model."""

    def __init__(self, batch: Batch, noise: float) -> None:
        super().__init__(batch)
        self.noise, self.last = noise, batch.attach(_Last())

    def value(self, batch: Batch) -> Tensor:
        self.last.sizes = batch.threat.norm(difference(batch.x, batch.points))
        self.last.fooled = self.margin(batch) < -self.noise
        return self.last.sizes.masked_fill(~self.last.fooled, torch.inf)

    def margin(self, batch: Batch) -> Tensor:
        return batch.margins.amin(1)


@dataclass(frozen=True)
class MinNorm:
    """After each step, the radius moves to where a line through the clean margin would meet zero.

    That needs no knowledge of the norm. The line is trusted less and less as the run goes on.
    """

    descent: Descent
    #: The largest share by which the radius may change, at the first and the last step.
    trust: tuple[float, float]

    def __call__(
        self, engine: Engine, batch: Batch, clean: Tensor, most: Tensor
    ) -> tuple[NormTracker, Tensor]:
        """Search within the radii `most`, given each row's `clean` margin on its target.

        No row is dropped. Also returns the radius that each ended at.
        """
        tracker, steps, whole = (
            NormTracker(batch, engine.noise),
            self.descent.steps,
            batch.threat.whole,
        )
        step_down, widths = self.descent.rules(batch)
        (first, last), level = self.trust, batch.radii

        def move(step: int) -> Tensor:
            nonlocal level
            trust = first * (last / first) ** (step / max(steps - 1, 1))
            margin = batch.margins.gather(1, batch.targets[:, None])[:, 0]
            # Aims a little past the boundary, so that most points on the way are examples.
            wanted = clean * (1 + trust / 8) + 1.5 * engine.noise
            factor = wanted / (clean - margin).clamp(min=1e-30)
            if step:
                level = level * factor.nan_to_num(1.0).clamp(1 / (1 + trust), 1 + trust)
            cap = batch.best - 1 if whole else batch.best * (1 + trust)
            level = torch.minimum(level, torch.minimum(most, cap))
            if whole:
                level = level.clamp(min=1)
            batch.radii = level.ceil() if whole else level
            return step_down(step)

        descend(engine, batch, steps, move, tracker, widths)
        margin = batch.margins.gather(1, batch.targets[:, None])[:, 0]
        factor = (clean / (clean - margin).clamp(min=1e-30)).nan_to_num(2.0)
        return tracker, batch.radii * factor.clamp(0.02, 4)


def tightened(engine: Engine, batch: Batch, tries: int) -> tuple[Tensor, Tensor]:
    """The examples nearest the inputs on the lines through `batch.points`, by false position.

    Also returns whether each is an example. A point that is none is first tried further out.
    """
    x, y, change = batch.x, batch.y, batch.points - batch.x
    every, margin = engine.margins(x, y), engine.margins(batch.points, y).amin(1)
    start, widest = every.amin(1), every.nan_to_num(0.0, 0.0, 0.0).abs().amax(1)
    # An example on the very boundary would be lost to the rounding of another batch size.
    room = engine.noise + 2e-4 * start.abs() + 2e-6 * widest
    best, found = batch.points, margin < -engine.noise
    near, far = torch.zeros_like(start), torch.ones_like(start)
    above, below = start + 2 * room, margin + 2 * room
    for _ in range(0 if batch.threat.whole else tries):
        share = (above / (above - below)).nan_to_num(1.0)
        share = torch.where(found, share.clamp(0.02, 1.05), share.abs().clamp(1.01, 2))
        length = near + (far - near) * share
        points = batch.project(x + change * per_row(length, x))
        margin = engine.margins(points, y).amin(1)
        good = margin < -room
        best = torch.where(per_row(good, x), points, best)
        moves_far = good | ~found
        far, below = length.where(moves_far, far), (margin + 2 * room).where(moves_far, below)
        near, above = near.where(moves_far, length), above.where(moves_far, margin + 2 * room)
        found |= good
    return best, found
