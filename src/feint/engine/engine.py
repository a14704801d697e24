"""One pass of the search: margins at some points, and their gradient."""

from __future__ import annotations

import copy
from typing import ClassVar, Self

import torch
from torch import Tensor

from feint.engine.gradients.smoothing import Smoothing
from feint.errors import out_of_memory
from feint.goals import Goal
from feint.models.model import Model


def _mean(draws: list[Tensor]) -> Tensor:
    return draws[0] if len(draws) == 1 else torch.stack(draws).mean(0)


class Engine:
    """Runs a model for a goal. A random model's margins and gradients are means over draws."""

    #: Whether gradients come from a backward pass through `model`, so that a copy gives the same.
    backpropagates: ClassVar[bool] = True
    #: Whether gradients come from the model with its discrete choices made soft.
    softens: ClassVar[bool] = False

    def __init__(self, model: Model, goal: Goal) -> None:
        self.model = model
        self.goal = goal
        self.smoothing = Smoothing()
        #: How far rounding may move a margin. A run goes on until it is further below zero.
        self.noise = 0.0
        #: Multiplies gradients, to keep them inside the range of float16.
        self.gain = 1.0
        #: Gradients are taken within these bounds: at 0 itself, a root or a logarithm has none.
        self.interior: tuple[float, float] | None = None

    def pursuing(self, goal: Goal) -> Self:
        """The same engine, for another goal."""
        engine = copy.copy(self)
        engine.goal = goal
        return engine

    def margins(self, points: Tensor, y: Tensor) -> Tensor:
        """The margins at each point, batch × targets. Below zero, the model is fooled."""
        with torch.no_grad():
            return _mean([self._margins(points, y) for _ in range(self.model.draws)])

    def gradient(
        self, points: Tensor, y: Tensor, targets: Tensor, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """All margins, and the gradient of each point's own target, smoothed by its width.

        The gradient is shaped like `points`; for `targets` of batch × k, it is batch × k × ….
        """
        smoothed = [] if widths is None or not self.smoothing else [widths]
        draws = [self._gradient(points, y, targets, *smoothed) for _ in range(self.model.draws)]
        return _mean([margins for margins, _ in draws]), _mean([gradient for _, gradient in draws])

    def _margins(self, points: Tensor, y: Tensor) -> Tensor:
        return self.goal.margins(self.model(points), y)

    def _differentiable_scores(self, points: Tensor, y: Tensor) -> Tensor:
        """The scores to take a gradient of. A model that writes text needs `y` for them."""
        return self.model(points)

    def _gradient(
        self, points: Tensor, y: Tensor, targets: Tensor, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if not self.model.differentiable:
            with torch.no_grad():
                return self._margins(points, y), _zeros(points, targets)
        inside = points.detach() if self.interior is None else points.clamp(*self.interior)
        points = inside.requires_grad_()
        with torch.enable_grad():
            with self.smoothing.applied(widths, self.model.dtype):
                scores = self._differentiable_scores(points, y)
            margins = self.goal.margins(scores, y)
            columns = [targets[:, None]] if targets.ndim == 1 else targets.split(1, dim=1)
            own = (margins.gather(1, at) if margins.shape[1] > 1 else margins for at in columns)
            totals = [part.sum() if self.gain == 1 else part.sum() * self.gain for part in own]
        try:
            found = [
                torch.autograd.grad(total, points, retain_graph=total is not totals[-1])[0]
                for total in totals
            ]
        except RuntimeError as error:
            if out_of_memory(error):
                raise
            # There is no gradient to be had. The search notices, and turns to random search.
            return margins.detach(), _zeros(points, targets)
        self.model.cost.backward += targets.numel()
        gradient = found[0] if targets.ndim == 1 else torch.stack(found, 1)
        return margins.detach(), gradient.contiguous().nan_to_num_(0.0)


def _zeros(points: Tensor, targets: Tensor) -> Tensor:
    return points.new_zeros(*targets.shape, *points.shape[1:])
