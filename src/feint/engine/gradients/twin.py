"""A quantised model's own margins, with the gradients of its float twin."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.goals import Goal
from feint.models.model import Model

if TYPE_CHECKING:
    from feint.engine.runtime import Runtime


class TwinGradients(Engine):
    """Every point is judged by the model itself, rounding and all. The twin only shows the way."""

    backpropagates = False

    def __init__(self, model: Model, goal: Goal, twin: Runtime) -> None:
        super().__init__(model, goal)
        self._twin, self.smoothing = twin, twin.exact.smoothing

    def gradient(
        self, points: Tensor, y: Tensor, targets: Tensor, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        guide = self._twin.fast.pursuing(self.goal)
        self.gain = guide.gain
        return self.margins(points, y), guide.gradient(points, y, targets, widths)[1]

    def _margins(self, points: Tensor, y: Tensor) -> Tensor:
        """Quantised scores often tie. A tie that the model decides wrongly counts as below zero."""
        outputs, scores = self.model.read(points)
        margins = self.goal.margins(scores, y)
        won = self.goal.fooled(outputs, y)[:, None] & (margins == margins.amin(1, keepdim=True))
        return margins.where(~won, margins.clamp(max=-2 * self.noise - torch.finfo().tiny))
