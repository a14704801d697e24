"""Engines that take a model's margins from the model, and their gradient from elsewhere."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.engine.batching import Batches
from feint.engine.engine import Engine
from feint.engine.gradients.bpda import BPDA
from feint.goals import Goal
from feint.models.model import Model
from feint.threats.threat import Threat

#: The shortest step of a finite difference, in radii.
_NARROWEST = 1 / 16


class Differences(Engine):
    """Moves one value at a time. Long steps see past stairs, and short ones give the true slope.

    Where a run asks for smoothing, its steps are that much longer.
    """

    backpropagates = False

    def __init__(
        self, model: Model, goal: Goal, threat: Threat, batches: Batches, narrow: bool
    ) -> None:
        super().__init__(model, goal)
        self._threat, self._batches = threat, batches
        self._shortest = _NARROWEST if narrow else 1.0

    def gradient(
        self, points: Tensor, y: Tensor, targets: Tensor, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        threat, margins, count = self._threat, self.margins(points, y), points[0].numel()
        wanted = targets.view(len(points), -1)
        shares = points.new_zeros(len(points)) if widths is None else 3 * widths
        shares, least = shares.clamp(self._shortest, 1), points.new_zeros(count)
        least[list(threat.discrete.integers)] = 1

        def slopes(jobs: Tensor) -> Tensor:
            row, axis = jobs // count, jobs % count
            start, axes = points[row], F.one_hot(axis, count).to(points)
            length = threat.high - threat.low if threat.whole else threat.eps
            steps = threat.steepest(axes.view_as(start).clone()).flatten(1) * length
            steps = torch.maximum(steps * shares[row, None], least * axes).view_as(start)
            project = threat.projection(start)
            up, down = project(start + steps), project(start - steps)
            rise = self.margins(up, y[row]) - self.margins(down, y[row])
            return rise.gather(1, wanted[row]) / (up - down).flatten(1).nansum(1, keepdim=True)

        found = self._batches.map(torch.arange(len(points) * count, device=points.device), slopes)
        found = found.nan_to_num_(0, 0, 0).view(len(points), count, -1).mT
        return margins, found.reshape(*targets.shape, *points.shape[1:])


class Transfer(Engine):
    """The model's own margins, with the gradient of another model's."""

    backpropagates = False

    def __init__(self, model: Model, goal: Goal, guide: Model) -> None:
        super().__init__(model, goal)
        self._guide = guide

    def gradient(
        self, points: Tensor, y: Tensor, targets: Tensor, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        guide = Engine(self._guide, self.goal)
        return self.margins(points, y), guide.gradient(points, y, targets)[1]


class Softened(Transfer):
    """The gradient of the model with soft choices, which sharpen as a run's smoothing shrinks."""

    softens = True

    def __init__(self, model: Model, goal: Goal, width: float) -> None:
        self._soft, self._width = BPDA(model.module, bridge=False), width
        self._soft.exact = False
        super().__init__(model, goal, replace(model, module=self._soft, differentiable=True))

    def gradient(
        self, points: Tensor, y: Tensor, targets: Tensor, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        smoothing = 0.0 if widths is None else float(widths.mean())
        self._soft.width = self._width * (0.15 + 3 * min(smoothing, 0.3))
        return super().gradient(points, y, targets)
