"""Projected descent on a margin: the one gradient loop."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.threat import Threat, per_row
from feint.search.engine import Engine
from feint.search.method import Contenders, Start, Tally


@dataclass(frozen=True)
class Style:
    """How a run's steps and smoothing shrink, and where it begins."""

    #: The smoothing at the first and the last step; zero for the true gradient.
    widths: tuple[float, float] = (0.0, 0.0)
    #: The first step, as a share of the threat's own stride.
    stride: float = 1.0
    #: Steps shrink as this power of the share of the run that is left.
    power: float = 2.0
    start: Start = "clean"

    def at(self, step: int, steps: int) -> tuple[float, float]:
        """The width and the stride of one step."""
        first, last = self.widths
        width = first and first * (last / first) ** (step / max(steps - 1, 1))
        return width, self.stride * (1 - step / steps) ** self.power


@dataclass(frozen=True)
class Descent:
    """A run in each of `styles`, side by side, so that even a few contenders fill a batch."""

    name: str
    steps: int
    styles: tuple[Style, ...] = (Style(),)

    @property
    def starts(self) -> tuple[Start, ...]:
        return tuple(style.start for style in self.styles)

    @property
    def passes(self) -> int:
        return (2 * self.steps + 1) * len(self.styles)

    def __call__(
        self,
        engine: Engine,
        threat: Threat,
        rows: Contenders,
        points: Tensor,
        generator: torch.Generator,
    ) -> Tally:
        tally, project = Tally(points, engine.noise), threat.around(rows.x)
        table = [
            [style.at(step, self.steps) for style in self.styles] for step in range(self.steps)
        ]
        smooth = any(style.widths[0] for style in self.styles)
        for settings in points.new_tensor(table):
            widths = settings[rows.runs, 0] if smooth else None
            margins, gradient = engine.gradient(points, rows.y, rows.routes, widths)
            keep = tally.note(points, margins)
            if keep is not None:
                if not len(keep):
                    return tally
                rows, points, gradient = rows.only(keep), points[keep], gradient[keep]
                project = threat.around(rows.x)
            strides, down = per_row(settings[rows.runs, 1], points), threat.steepest(gradient)
            points = project(points.addcmul(down, strides, value=-threat.eps * threat.stride))
        tally.note(points, engine.margins(points, rows.y))
        return tally
