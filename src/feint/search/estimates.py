"""Engines for models that give scores and no gradients."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from feint.core.goal import Goal
from feint.core.model import Model
from feint.core.threat import Threat
from feint.search.batches import Batches
from feint.search.engine import Engine


class Differences(Engine):
    """Moves one value at a time, as far as the threat's own steps go, so as to see past stairs."""

    def __init__(self, model: Model, goal: Goal, threat: Threat, batches: Batches) -> None:
        super().__init__(model, goal)
        self._threat, self._batches = threat, batches

    def gradient(
        self, points: Tensor, y: Tensor, routes: Tensor, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        threat, margins, count = self._threat, self.margins(points, y), points[0].numel()
        axes = torch.eye(count).to(points).view(count, *points.shape[1:])
        steps = threat.steepest(axes) * (threat.high - threat.low if threat.whole else threat.eps)

        def slopes(jobs: Tensor) -> Tensor:
            row, axis = jobs // count, jobs % count
            project = threat.around(points[row])
            up, down = project(points[row] + steps[axis]), project(points[row] - steps[axis])
            rise = self.margins(up, y[row]) - self.margins(down, y[row])
            return rise.gather(1, routes[row, None])[:, 0] / (up - down).flatten(1).sum(1)

        found = self._batches.map(torch.arange(len(points) * count, device=points.device), slopes)
        return margins, found.nan_to_num_(0, 0, 0).view_as(points)


class Transfer(Engine):
    """The model's own margins, with the gradient of a stand-in's."""

    def __init__(self, model: Model, goal: Goal, stand_in: nn.Module) -> None:
        super().__init__(model, goal)
        self._guide = Engine(Model(stand_in, model.device, torch.float32), goal)

    def gradient(
        self, points: Tensor, y: Tensor, routes: Tensor, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self.margins(points, y), self._guide.gradient(points, y, routes)[1]
