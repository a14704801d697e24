"""Smoothed derivatives of activations and pooling, for the backward pass.

Each rule takes the layer's input `z`, the `sharpness` (one over the width) of each channel
and the layer's own arguments. It returns the factor, shaped like `z`, that multiplies gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.graph import ops

Rule = Callable[..., Tensor]
#: How much further from zero, in widths. More would hide the quiet bands of a spectrogram.
_FLOOR = 0.03
#: Their slope is one operator of the input, which saves running them forward again.
_OWN_BACKWARD = {"gelu", "silu", "mish", "hardswish"}


def _relu(z: Tensor, sharpness: Tensor, inplace: bool = False) -> Tensor:
    return (z * sharpness).sigmoid_()


def _leaky(
    z: Tensor, sharpness: Tensor, negative_slope: Any = 0.01, inplace: bool = False
) -> Tensor:
    return _relu(z, sharpness).mul_(1 - negative_slope).add_(negative_slope)


def _prelu(z: Tensor, sharpness: Tensor, weight: Tensor) -> Tensor:
    return _leaky(z, sharpness, weight.detach().view(-1, *[1] * (z.ndim - 2)))


def _clipped(
    z: Tensor, sharpness: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Tensor:
    return _relu(z - min_val, sharpness).sub_(_relu(z - max_val, sharpness))


def _curved(function: Callable[..., Tensor], scale: float) -> Rule:
    """A smooth activation keeps its own slope, stretched once the width passes `scale`."""
    name = function.__name__
    backward = getattr(torch.ops.aten, f"{name}_backward") if name in _OWN_BACKWARD else None

    def rule(z: Tensor, sharpness: Tensor, *args: Any, inplace: bool = False, **kw: Any) -> Tensor:
        shrink = (1 + (scale * sharpness.float()) ** -2).rsqrt_().to(z.dtype)
        if backward is not None:
            return backward(z.new_ones(()).expand_as(z), z * shrink, *args, **kw)
        shrunk = (z * shrink).requires_grad_()
        # A sum, since passing `grad_outputs` makes PyTorch spend a second importing SymPy.
        return torch.autograd.grad(function(shrunk, *args, **kw).sum(), shrunk)[0]

    return rule


def _steep(slope: Callable[[Tensor], Tensor]) -> Rule:
    """A logarithm or a root has the slope that it has a little further from zero."""
    return lambda z, sharpness: slope(z + (_FLOOR / sharpness).clamp(min=torch.finfo(z.dtype).tiny))


def extreme_shares(z: Tensor, sharpness: Tensor, axes: Any, sign: int) -> Tensor:
    """A softmax over values of which the largest, or with a `sign` of -1 the least, is taken."""
    scaled = z * (4 * sign * sharpness.flatten(1).median(1).values.view(-1, *[1] * (z.ndim - 1)))
    return (scaled - scaled.logsumexp(axes, keepdim=True)).exp_()


def pool_tiles_input(
    z: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    *__: Any,
    **_: Any,
) -> bool:
    """Whether a max pool's square windows cover `z` exactly once."""
    sides = {side for v in (kernel_size, stride or kernel_size) for side in _pair(v)}
    plain = set(_pair(padding)) == {0} and set(_pair(dilation)) == {1}
    return (
        plain and z.ndim == 4 and len(sides) == 1 and not any(n % max(sides) for n in z.shape[2:])
    )


def _pair(value: Any) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value)


def pool_shares(z: Tensor, sharpness: Tensor, pooled: Tensor) -> tuple[Tensor, Tensor]:
    """A softmax over each window of a max pool, so that runners-up get some of the gradient.

    Returns its numerators, and each window's denominator.
    """
    weights = F.interpolate(pooled, z.shape[2:]).sub_(z).mul_(sharpness * -4).clamp_(min=-30).exp_()
    return weights, F.avg_pool2d(weights, z.shape[2] // pooled.shape[2], divisor_override=1)


RULES: dict[str, Rule] = {
    "relu": _relu,
    "leaky_relu": _leaky,
    "prelu": _prelu,
    "hardtanh": _clipped,
    "relu6": lambda z, sharpness, **_: _clipped(z, sharpness, 0, 6),
    **{name: _curved(getattr(F, name), 0.2) for name in ops.SMOOTH_RELUS},
    "tanh": _curved(torch.tanh, 0.4),
    "abs": lambda z, sharpness: 2 * _relu(z, sharpness) - 1,
    "log": _steep(torch.reciprocal),
    "log10": _steep(lambda z: 0.4343 / z),
    "sqrt": _steep(lambda z: z.rsqrt() / 2),
}
