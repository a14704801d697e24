"""The rules for activations and max pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.certify.activations import POOL_PADDING, Curve, ReLU, WindowMax, gated
from feint.certify.lowering.builder import (
    MODERATE,
    Builder,
    NoBound,
    Squashed,
    Value,
    both,
    rule,
)
from feint.certify.network import Affine, Nonlinear
from feint.graph import ops

#: Softplus turns linear at a threshold. Under these it jumps there, and over them it overflows.
_THRESHOLDS = 20, 80


@rule("max_pool2d max_pool2d_with_indices")
def _max_pool(
    build: Builder, x: Value, size: Any, stride: Any = (), padding: Any = 0, gaps: Any = 1, *_: Any
) -> Any:
    """Each window's values become channels, of which `WindowMax` keeps one."""
    several = isinstance(build.example, tuple | list)
    shape, count = (build.example[0] if several else build.example).shape, math.prod(both(size))
    if len(x.shape) == 3:
        x = Value(x.node, torch.Size([1, *x.shape]))
    if x.shape[0] != 1:
        raise build.refuse()
    channels, wide = x.shape[1], (1, x.shape[1] * count, *shape[-2:])
    picks = torch.eye(count).view(count, 1, *both(size)).repeat(channels, 1, 1, 1)
    settings = both(stride or size), both(padding), both(gaps), channels
    windows = build.convolve(x, picks, wide, *settings)
    node = build.nodes[windows.node]
    assert isinstance(node, Affine)
    inside = node.product(lambda _: build.like.new_ones(1, x.shape.numel())).view(wide)
    if not inside.all():
        windows = build.sum((windows, 1), (inside < 0.5, POOL_PADDING), shape=wide)
    kept = build.activate(windows, WindowMax(count, shape[-2:].numel()))
    adding = (1, 1), (0, 0), (1, 1), channels
    out = build.convolve(
        kept, torch.ones(channels, count, 1, 1), (1, channels, *shape[-2:]), *adding
    )
    out = Value(out.node, shape)
    return (out, NoBound("the position of a maximum")) if several else out


@rule("adaptive_max_pool2d")
def _adaptive_max_pool(build: Builder, x: Value, size: Sequence[int]) -> Any:
    if any(whole % part for whole, part in zip(x.shape[-2:], size, strict=True)):
        raise build.refuse()
    return _max_pool(build, x, [n // part for n, part in zip(x.shape[-2:], size, strict=True)])


@rule("relu")
def _relu(build: Builder, x: Value) -> Value:
    return build.activate(x, ReLU())


@rule("leaky_relu prelu_kernel")
def _leaky(build: Builder, x: Any, leak: Any = 0.01) -> Value:
    if isinstance(leak, Value):
        raise build.refuse()
    return build.sum((x, leak), (_relu(build, x), 1 - leak))


@rule("abs")
def _absolute(build: Builder, x: Value) -> Value:
    return _leaky(build, x, -1.0)


@rule("clamp clamp_min")
def _clamp(build: Builder, x: Any, min: Any = None, max: Any = None) -> Value:
    """The larger of two is one of them plus a ReLU of their difference, and the less likewise."""
    for side, limit in ((1, min), (-1, max)):
        if limit is None or (isinstance(limit, float) and limit == -side * math.inf):
            continue
        if not isinstance(x, Value) and not isinstance(limit, Value):
            x = x.clamp(min=limit)  # the upper limit is what changes
        elif isinstance(limit, int | float) and (side, limit) == (1, 0):
            x = _relu(build, x)
        else:
            x = build.sum((limit, 1), (_relu(build, build.sum((x, side), (limit, -side))), side))
    return x


@rule("hardtanh")
def _hardtanh(build: Builder, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return _clamp(build, x, min_val, max_val)


@rule("maximum")
def _larger(build: Builder, a: Any, b: Any) -> Value:
    return _clamp(build, *((a, b) if isinstance(a, Value) else (b, a)))


@rule("minimum clamp_max")
def _less(build: Builder, a: Any, b: Any) -> Value:
    return _clamp(build, a, None, b) if isinstance(a, Value) else _clamp(build, b, None, a)


def _gelu(z: Tensor, approximate: str) -> Tensor:
    return F.gelu(z, approximate=approximate)


_SIGMOID = Curve(torch.sigmoid)
_CURVES = {"sigmoid": _SIGMOID, "tanh": Curve(torch.tanh), "erf": Curve(torch.erf)}
_CURVES |= {name: Curve(getattr(F, name)) for name in ("hardsigmoid", "hardswish", "silu", "mish")}
#: Those that level off, so that a line times one of them straightens.
_GATES = [_CURVES[name] for name in ("sigmoid", "tanh", "erf", "hardsigmoid")]


@rule(_CURVES)
def _curve(build: Builder, x: Value) -> Value:
    return build.activate(x, _CURVES[ops.name_of(build.target)])


@rule("gelu")
def _gaussian(build: Builder, x: Value, approximate: str = "none") -> Value:
    return build.activate(x, Curve(_gelu, (approximate,)))


@rule("elu celu")
def _elu(build: Builder, x: Value, alpha: float = 1, scale: float = 1, inner: float = 1) -> Value:
    if inner != 1 or (ops.name_of(build.target) == "celu" and alpha != 1) or abs(alpha) > MODERATE:
        raise build.refuse()
    return build.sum((build.activate(x, Curve(F.elu, (float(alpha),))), scale))


@rule("softplus")
def _softplus(build: Builder, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    if not _THRESHOLDS[0] <= threshold <= _THRESHOLDS[1] or not beta:
        raise build.refuse()
    return build.sum((build.activate(build.sum((x, beta)), Curve(F.softplus)), 1 / beta))


@rule(ops.SQUASHES - {"sigmoid"})
def _softmax(build: Builder, x: Value, axis: int, *_: Any) -> Squashed:
    if x.shape[axis] != x.shape.numel():
        raise build.refuse()
    return Squashed(x, ops.name_of(build.target))


@rule("mul")
def _multiply(build: Builder, a: Any, b: Any) -> Value:
    """By a constant; or a value by a gate of itself, as an export spells out GELU or SiLU."""
    if not isinstance(a, Value) or not isinstance(b, Value):
        return build.sum((a, b) if isinstance(a, Value) else (b, a))
    for line, bent in ((a, b), (b, a)) if a.shape == b.shape else ():
        (root, slope, intercept), (at, gain, bias) = map(build.scaled, (line.node, bent.node))
        gate = build.nodes[at]
        if isinstance(gate, Nonlinear) and gate.activation in _GATES:
            same, scale, shift = build.scaled(gate.source)
            if same == root:
                numbers = slope / scale, intercept - slope * shift / scale, gain, bias
                if max(map(abs, (*numbers, shift))) <= MODERATE:
                    curve = Curve(gated, (gate.activation, *numbers))
                    return build.activate(Value(gate.source, a.shape), curve)
    raise NoBound("a product of two values that change")
