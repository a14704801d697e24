"""Trains one patch for many pictures, in the one descent loop.

It lowers the expected loss over placements (Brown et al., 2017; Athalye et al., 2018), with the
terms for smoothness and printable colours of Sharif et al. (2016).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.engine.engine import Engine
from feint.engine.runtime import Runtime
from feint.goals import Losses
from feint.search.batch import Batch
from feint.search.loop import descend
from feint.search.steps.pgd import StepPlan
from feint.threats.lp import Linf
from feint.threats.patch import Patch, printable
from feint.threats.threat import ThreatModel

#: The weights of the two terms, beside a gradient of the loss whose mean size is 1.
_SMOOTH, _PRINTABLE = 0.03, 0.2
#: Total variation sums √(step² + this), which has a gradient at a step of 0.
_ROUNDED = 1e-4


@dataclass(frozen=True)
class _Schedule:
    #: Adam's first rate for the patch itself, and for any copies that are so many times coarser.
    rates: dict[int, float]
    #: The share of the newest gradient in Adam's mean.
    newest: float
    #: The smoothing of the backward pass at the first and the last step.
    smoothing: StepPlan


_ANYWHERE = _Schedule({1: 0.15}, 0.2, StepPlan((0.5, 0.2)))
#: A detector's batch is one picture, and on a small box only coarse shapes are left of the patch.
_ON_OBJECTS = _Schedule({1: 0.4, 4: 0.2}, 0.05, StepPlan((0.25, 0.1)))


class _Expected(Engine):
    """Its one input is a threat's parameters, and its gradient that over a fresh random batch."""

    def __init__(
        self,
        runtime: Runtime,
        threat: ThreatModel,
        batches: Iterator[tuple[Tensor, Tensor]],
        seed: int,
    ) -> None:
        super().__init__(runtime.fast.model, runtime.fast.goal)
        self._engine = runtime.fast.pursuing(Losses(self.goal.loss))
        self._runtime, self._threat, self._batches = runtime, threat, batches
        self._generator = torch.Generator().manual_seed(seed)

    def fit_smoothing(self, grey: Tensor) -> None:
        """By how far a patch of noise moves each layer, beside a grey one in the same places."""
        x, y = (part[: self._runtime.batches.size] for part in next(self._batches))
        patches = grey, torch.rand(grey.shape, generator=self._generator)
        both = (self._threat.apply(x, one, y, torch.Generator().manual_seed(0)) for one in patches)
        self._engine.smoothing.measure(self.model, *both)

    def gradient(
        self, points: Tensor, y: Tensor, targets: Tensor, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        (x, y), patch = next(self._batches), points.detach().requires_grad_()

        def slope(part: Tensor) -> Tensor:
            with torch.enable_grad():
                pasted = self._threat.apply(x[part], patch[0], y[part], self._generator)
                each = None if widths is None else widths.expand(len(part))
                _, gradient = self._engine.gradient(pasted.detach(), y[part], 0 * part, each)
                return torch.autograd.grad((pasted * gradient).sum(), patch)[0]

        total = self._runtime.batches.map(torch.arange(len(x), device=x.device), slope).sum(0, True)
        return total.new_zeros(1, 1), total


def _regulariser_gradient(patch: Tensor, colours: Tensor | None) -> Tensor:
    """The gradient of the patch's total variation, and of its distance from printable colours."""
    slope = torch.zeros_like(patch)
    for axis in (2, 3):
        step, count = patch.diff(dim=axis), patch.shape[axis] - 1
        pull = _SMOOTH * step * (step.square() + _ROUNDED).rsqrt()
        slope.narrow(axis, 1, count).add_(pull), slope.narrow(axis, 0, count).sub_(pull)
    if colours is not None:
        nearest = colours[torch.cdist(patch[0].flatten(1).T, colours).argmin(1)]
        slope += 2 * _PRINTABLE * (patch - nearest.T.reshape(patch.shape))
    return slope


def train(
    runtime: Runtime,
    threat: Patch,
    batches: Iterator[tuple[Tensor, Tensor]],
    channels: int,
    steps: int,
    seed: int,
    on_step: Callable[[int, Tensor], None],
) -> Tensor:
    """A patch of channels × height × width, from 0 to 1. `on_step` sees it before each step."""
    device, outline = runtime.model.device, threat.outline
    grey = torch.full((1, channels, *outline.shape), 0.5, device=device)
    colours = None if (palette := printable(channels)) is None else palette.to(device)
    plan = _ON_OBJECTS if threat.on_objects else _ANYWHERE
    batch, project = Batch(Linf(0.5), grey, grey), threat.projection(grey)
    moments: dict[int, tuple[Tensor, Tensor]] = {}

    def adam(slope: Tensor, coarser: int, step: int) -> Tensor:
        sides = [max(1, n // coarser) for n in outline.shape]
        slope = F.interpolate(slope, sides, mode="bilinear", antialias=True)
        mean, spread = moments.setdefault(coarser, (0 * slope, 0 * slope))
        mean.lerp_(slope, plan.newest), spread.lerp_(slope.square(), max(0.02, 1 / (step + 1)))
        return F.interpolate(mean / (spread.sqrt() + 1e-8), outline.shape, mode="bilinear")

    def move(step: int) -> Tensor:
        on_step(step, batch.points[0])
        usual = batch.gradient.abs().sum() / (channels * float(outline.sum()))
        slope = batch.gradient / usual.clamp(min=1e-30) + _regulariser_gradient(
            batch.points, colours
        )
        share = 0.03 + 0.97 * math.cos(math.pi / 2 * step / steps) ** 2
        change = sum(rate * adam(slope, coarser, step) for coarser, rate in plan.rates.items())
        return project(batch.points - share * change)

    def widths(step: int) -> Tensor:
        return grey.new_full((1,), plan.smoothing.at(step, steps)[0])

    engine = _Expected(runtime, threat, batches, seed)
    engine.fit_smoothing(grey[0])
    return descend(engine, batch, steps, move, None, widths)[0]
