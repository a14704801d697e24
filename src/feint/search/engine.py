"""One pass of the search: margins at some points, and their gradient."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from feint.core.errors import out_of_memory
from feint.core.goal import Goal
from feint.core.model import Model
from feint.search.smoothing import Smoothing


def _mean(draws: list[Tensor]) -> Tensor:
    return draws[0] if len(draws) == 1 else torch.stack(draws).mean(0)


class Engine:
    """Runs a model for a goal. A random model's margins and gradients are means over draws."""

    def __init__(self, model: Model, goal: Goal) -> None:
        self.model = model
        self.goal = goal
        self.smoothing = Smoothing()
        #: How far rounding may move a margin. A run goes on until it is further below zero.
        self.noise = 0.0
        #: Multiplies gradients, to keep them inside the range of float16.
        self.gain = 1.0
        #: Gradients are taken within these bounds: at 0 itself, a root or a logarithm has none.
        self.interior = (-math.inf, math.inf)

    def margins(self, points: Tensor, y: Tensor) -> Tensor:
        """The margin of every route at each point."""
        with torch.no_grad():
            draws = (self._margins(points, y) for _ in range(self.model.draws))
            return _mean(list(draws))

    def gradient(
        self, points: Tensor, y: Tensor, routes: Tensor, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """All margins, and the gradient of each point's own route, smoothed by its width."""
        smoothed = [] if widths is None or not self.smoothing else [widths]
        draws = [self._gradient(points, y, routes, *smoothed) for _ in range(self.model.draws)]
        return _mean([margins for margins, _ in draws]), _mean([gradient for _, gradient in draws])

    def _margins(self, points: Tensor, y: Tensor) -> Tensor:
        return self.goal.margins(self.model(points), y)

    def _gradient(
        self, points: Tensor, y: Tensor, routes: Tensor, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if not self.model.differentiable:
            with torch.no_grad():
                return self._margins(points, y), torch.zeros_like(points)
        points = points.clamp(*self.interior).requires_grad_()
        with torch.enable_grad():
            with self.smoothing.applied(widths, self.model.dtype):
                scores = self.model(points)
            margins = self.goal.margins(scores, y)
            total = margins.gather(1, routes[:, None]).sum() * self.gain
        try:
            (gradient,) = torch.autograd.grad(total, points)
        except RuntimeError as error:
            if out_of_memory(error):
                raise
            # There is no gradient to be had. The race notices, and turns to random search.
            return margins.detach(), torch.zeros_like(points)
        self.model.cost.backward += len(points)
        return margins.detach(), gradient.contiguous().nan_to_num_(0.0)
