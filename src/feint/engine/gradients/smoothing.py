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

from feint.engine.gradients.slopes import RULES, extreme_shares, pool_shares, pool_tiles_input
from feint.graph import ops
from feint.graph.intercept import Call, Intercept

Apply = Callable[[], Tensor]
#: Applies the layer so that its gradient is smoothed, given each channel's sharpness.
Smooth = Callable[[Tensor], Tensor]
#: Smoothed on feature maps only. On batch × values they may be making the scores.
_ON_MAPS_ONLY = ops.LOGS_AND_ROOTS | ops.EXTREMES
_SMOOTHED = {*RULES, *ops.EXTREMES, "max_pool2d"}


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
        return ctx.saved_tensors[0] * gradient, None, None


class _SoftPool(torch.autograd.Function):
    """Applies a max pool as it is, and shares gradients out within each window."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, apply: Apply, sharpness: Tensor) -> Tensor:
        out = apply()
        ctx.save_for_backward(*pool_shares(z, sharpness, out))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weights, totals = ctx.saved_tensors
        spread = F.interpolate(totals.reciprocal() * gradient, weights.shape[2:])
        return spread.mul_(weights), None, None


def _extreme_with_slope(call: Call, slope: Tensor) -> Any:
    """The exact result of a `max` or `min` along some axes, with the gradient of `slope`."""
    out = call.run(call.input.detach())
    if isinstance(out, Tensor):
        return out + slope.view_as(out)
    return type(out)((out[0] + slope.view_as(out[0]), out[1]))


def _at_smoothable_layers(visit: Callable[[Tensor, Apply, Smooth], Tensor]) -> Intercept:
    """Hands each layer that can be smoothed to `visit`, during one forward pass."""

    def route(call: Call) -> Any:
        (z, *rest), pool = call.args, call.name == "max_pool2d"
        if z.ndim < 2 + (call.name in _ON_MAPS_ONLY) or not z.is_floating_point():
            return call.run()
        extreme, axes = call.name in ops.EXTREMES, call.kwargs.get("dim", *rest[:1])
        if (pool and not pool_tiles_input(*call.args, **call.kwargs)) or (
            extreme and not isinstance(axes, int | tuple | list)
        ):
            return call.run()

        def smooth(sharpness: Tensor) -> Any:
            if pool:
                return _SoftPool.apply(z, call.run, sharpness)
            if extreme:
                shares = extreme_shares(
                    z.detach(), sharpness, axes, 1 if "max" in call.name else -1
                )
                return _extreme_with_slope(call, ((z - z.detach()) * shares).sum(axes))
            slope = RULES[call.name](z.detach(), sharpness, *rest, **call.kwargs)
            return _WithSlope.apply(z, call.run, slope)

        return visit(z, call.run, smooth)

    return Intercept(_SMOOTHED, route)


def _channel_shape(z: Tensor) -> tuple[int, ...]:
    """The shape of one value for each channel of `z`: axis 1 of a map, or else the last."""
    channel = 1 if z.ndim > 3 else z.ndim - 1
    return tuple(n if axis == channel else 1 for axis, n in enumerate(z.shape))


class Smoothing:
    """The width of each layer in one model, measured between clean and attacked inputs."""

    def __init__(self) -> None:
        self._shapes: list[torch.Size] = []
        self._sharpness = torch.empty(0)
        #: The radius that it was measured at, if inputs are searched at other radii.
        self.radius: float | None = None

    def scaled(self, widths: Tensor, radii: Tensor) -> Tensor:
        """The `widths` (batch) adjusted for inputs that are searched at these `radii` (batch)."""
        if not self.radius:
            return widths
        return widths * (radii / self.radius).clamp_(0.02, 2).to(widths.dtype)

    def __bool__(self) -> bool:
        return bool(self._shapes)

    def measure(self, model: Callable[[Tensor], Tensor], x: Tensor, attacked: Tensor) -> None:
        """Run `model` on both batches and keep how far each channel moved."""
        clean: list[Tensor] = []
        found: list[Tensor] = []

        def keep(z: Tensor, apply: Apply, _: Smooth) -> Tensor:
            clean.append(z.clone())
            return apply()

        def compare(z: Tensor, apply: Apply, _: Smooth) -> Tensor:
            if clean and clean[0].shape == z.shape:
                shape = _channel_shape(z)
                energy = (z - clean.pop(0)).float().square_()
                # Weighted by itself, so that a change in a few places is not averaged away.
                moved = energy.square().sum_to_size(shape) / energy.sum_to_size(shape)
                moved = moved.nan_to_num_(0.0).sqrt_()
                found.append(1 / moved.clamp_(min=1e-3 * moved.mean() + 1e-20))
            return apply()

        with torch.no_grad():
            with _at_smoothable_layers(keep):
                model(x)
            with _at_smoothable_layers(compare):
                model(attacked)
        self._shapes = [part.shape for part in found]
        if found:
            self._sharpness = torch.cat([part.flatten() for part in found])

    def applied(self, widths: Tensor | None, dtype: torch.dtype) -> AbstractContextManager[Any]:
        """A context for one forward pass, in which each input has its own of `widths` (batch)."""
        if widths is None:
            return nullcontext()
        scaled = (
            (self._sharpness / widths.to(self._sharpness.device)[:, None])
            .clamp_(max=torch.finfo(dtype).max / 8)
            .to(dtype)
        )
        sizes = [shape.numel() for shape in self._shapes]
        remaining = zip(self._shapes, scaled.split(sizes, dim=1), strict=True)

        def smooth(z: Tensor, apply: Apply, smoothed: Smooth) -> Tensor:
            shape, sharpness = next(remaining, (torch.Size(), scaled))
            if shape != _channel_shape(z) or not z.requires_grad:
                return apply()
            if len(z) != len(sharpness):  # the layer's first axis is not the batch
                sharpness = sharpness[:1]
            return smoothed(sharpness.view(-1, *shape[1:]).to(z.dtype))

        return _at_smoothable_layers(smooth)
