"""The smoothed backward pass: exact outputs, but gradients that see past nearby kinks.

A ReLU that is just off passes no gradient, though the threat may be able to turn it on. Here it
gets the slope `sigmoid(z / width)`, where the width is a multiple of how far an attack moves that
channel. Layers are intercepted as function calls, so the model itself is not edited.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.core.calls import Call, Intercept
from feint.search.slopes import RULES, tiles

Apply = Callable[[], Tensor]
#: From each channel's sharpness to the factor for gradients.
Slope = Callable[[Tensor], Tensor]


class _WithSlope(torch.autograd.Function):
    """Applies a layer as it is, and multiplies gradients by a given slope."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, apply: Apply, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        out = apply()
        if out is z:
            ctx.mark_dirty(z)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (slope,) = ctx.saved_tensors
        if gradient.shape != slope.shape:  # pooling
            gradient = F.interpolate(gradient, slope.shape[2:])
        return slope * gradient, None, None


def _layers(visit: Callable[[Tensor, Apply, Slope], Tensor]) -> Intercept:
    """Hands each layer that has a rule to `visit`, during one forward pass."""

    def route(call: Call) -> Tensor:
        (z, *rest), rule = call.args, RULES[call.name]
        if z.ndim < 2 or (call.name == "max_pool2d" and not tiles(*call.args, **call.kwargs)):
            return call.run()
        return visit(
            z, call.run, lambda sharpness: rule(z.detach(), sharpness, *rest, **call.kwargs)
        )

    return Intercept(RULES, route)


def _channel_shape(z: Tensor) -> tuple[int, ...]:
    channel = 1 if z.ndim > 3 else z.ndim - 1
    return tuple(n if axis == channel else 1 for axis, n in enumerate(z.shape))


class Smoothing:
    """The width of each layer in one model, measured between clean and attacked inputs."""

    def __init__(self) -> None:
        self._shapes: list[torch.Size] = []
        self._sharpness = torch.empty(0)

    def __bool__(self) -> bool:
        return bool(self._shapes)

    def measure(self, model: Callable[[Tensor], Tensor], x: Tensor, attacked: Tensor) -> None:
        """Run `model` on both batches and keep how far each channel moved."""
        clean: list[Tensor] = []
        found: list[Tensor] = []

        def keep(z: Tensor, apply: Apply, _: Slope) -> Tensor:
            clean.append(z.clone())
            return apply()

        def compare(z: Tensor, apply: Apply, _: Slope) -> Tensor:
            if clean and clean[0].shape == z.shape:
                shape = _channel_shape(z)
                energy = (z - clean.pop(0)).float().square_()
                # Weighted by itself, so that a change in a few places is not averaged away.
                moved = energy.square().sum_to_size(shape) / energy.sum_to_size(shape)
                moved = moved.nan_to_num_(0.0).sqrt_()
                found.append(1 / moved.clamp_(min=1e-3 * moved.mean() + 1e-20))
            return apply()

        with torch.no_grad():
            with _layers(keep):
                model(x)
            with _layers(compare):
                model(attacked)
        self._shapes = [part.shape for part in found]
        if found:
            self._sharpness = torch.cat([part.flatten() for part in found])

    def applied(self, widths: Tensor | None, dtype: torch.dtype) -> AbstractContextManager[Any]:
        """A context for one forward pass, in which each input's slopes get its own width."""
        if widths is None:
            return nullcontext()
        scaled = (
            (self._sharpness / widths[:, None]).clamp_(max=torch.finfo(dtype).max / 8).to(dtype)
        )
        sizes = [shape.numel() for shape in self._shapes]
        remaining = zip(self._shapes, scaled.split(sizes, dim=1), strict=True)

        def smooth(z: Tensor, apply: Apply, slope: Slope) -> Tensor:
            shape, sharpness = next(remaining, (torch.Size(), scaled))
            if shape != _channel_shape(z) or not z.requires_grad:
                return apply()
            if len(z) != len(sharpness):  # the layer's first axis is not the batch
                sharpness = sharpness[:1]
            return _WithSlope.apply(z, apply, slope(sharpness.view(-1, *shape[1:]).to(z.dtype)))

        return _layers(smooth)
