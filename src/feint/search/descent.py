"""Projected descent on a margin: the one gradient loop."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.threat import Threat
from feint.search.engine import Engine
from feint.search.method import Contenders, Start, Tally


@dataclass(frozen=True)
class Descent:
    """A run of steps that shrink, with the smoothing, to almost nothing."""

    name: str
    steps: int
    #: The smoothing at the first and the last step; zero for the true gradient.
    widths: tuple[float, float] = (0.0, 0.0)
    #: The first step, as a share of the threat's own stride.
    stride: float = 1.0
    #: Steps shrink as this power of the share of the run that is left.
    power: float = 2.0
    start: Start = "clean"

    @property
    def passes(self) -> int:
        return 2 * self.steps + 1

    def __call__(
        self,
        engine: Engine,
        threat: Threat,
        rows: Contenders,
        points: Tensor,
        generator: torch.Generator,
    ) -> Tally:
        tally, project = Tally(points, engine.noise), threat.around(rows.x)
        first, last = self.widths
        stride = threat.eps * threat.stride * self.stride
        for step in range(self.steps):
            width = first and first * (last / first) ** (step / max(self.steps - 1, 1))
            margins, gradient = engine.gradient(points, rows.y, rows.routes, width)
            keep = tally.note(points, margins)
            if keep is not None:
                if not len(keep):
                    return tally
                rows, points, gradient = rows.only(keep), points[keep], gradient[keep]
                project = threat.around(rows.x)
            length = stride * (1 - step / self.steps) ** self.power
            points = project(torch.sub(points, threat.steepest(gradient), alpha=length))
        tally.note(points, engine.margins(points, rows.y))
        return tally
