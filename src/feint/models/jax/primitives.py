"""JAX's primitives in PyTorch, and which of them may hide a gradient.

A rule takes a primitive's operands, and its parameters by name.
"""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.graph.replay import Rule

Padding = Sequence[tuple[int, int]]
#: Primitives that only call a program.
CALLS = {"jit", "pjit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, dtype.name)


def _plain(function: Rule) -> Rule:
    """The rule for a primitive whose parameters do not change its result."""
    return lambda *operands, **_: function(*operands)


def _require(supported: bool, what: str) -> None:
    if not supported:
        raise NotImplementedError(what)


def _broadcast(x: Tensor, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Tensor:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


def _reshape(x: Tensor, *, new_sizes: Any, dimensions: Any = None, **_: Any) -> Tensor:
    return (x if dimensions is None else x.permute(dimensions)).reshape(new_sizes)


def _slice(x: Tensor, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Tensor:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _dynamic_slice(x: Tensor, *starts: Tensor, slice_sizes: Any, **_: Any) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        x = x.narrow(axis, max(0, min(int(start), x.shape[axis] - size)), size)
    return x


def _split(x: Tensor, *, sizes: Any, axis: int, result: int, **_: Any) -> Tensor:
    return x.narrow(axis, sum(sizes[:result]), sizes[result])


def _gather(x: Tensor, at: Tensor, *, dimension_numbers: Any, slice_sizes: Any, **_: Any) -> Tensor:
    """Picks along one axis, as `x[:, columns]` does."""
    axes, offsets = dimension_numbers.start_index_map, dimension_numbers.offset_dims
    whole = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    _require(len(axes) == 1 and list(slice_sizes) == whole, "a gather along several axes")
    _require(dimension_numbers.collapsed_slice_dims == axes, "a gather of windows")
    picked = x.movedim(axes[0], 0)[at[..., 0].long().clamp(0, x.shape[axes[0]] - 1)]
    return picked.movedim(tuple(range(at.ndim - 1, picked.ndim)), offsets)


def _padded(x: Tensor, padding: Padding, value: float = 0.0) -> Tensor:
    """With the last axes padded, each by so much before and after."""
    amounts = [amount for pair in reversed(padding) for amount in pair]
    return F.pad(x, amounts, value=value) if any(amounts) else x


def _pad(x: Tensor, value: Tensor, *, padding_config: Any, **_: Any) -> Tensor:
    _require(not any(between for *_, between in padding_config), "padding between values")
    return _padded(x, [config[:2] for config in padding_config], value.item())


def _iota(*, dtype: Any, shape: Any, dimension: int, **_: Any) -> Tensor:
    steps = torch.arange(shape[dimension]).to(torch_dtype(dtype))
    return _broadcast(steps, shape=shape, broadcast_dimensions=[dimension])


def _dot(a: Tensor, b: Tensor, *, dimension_numbers: Any, **params: Any) -> Tensor:
    if (wanted := params.get("preferred_element_type")) is not None:
        a, b = a.to(torch_dtype(wanted)), b.to(torch_dtype(wanted))
    summed, shared = (list(zip(*axes, strict=True)) for axes in dimension_numbers)
    if b.ndim == 2 and summed == [(a.ndim - 1, 0)] and not shared:
        return a @ b
    left, right = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for ours, theirs in summed + shared:
        right[theirs] = left[ours]
    out = [left[ours] for ours, _ in shared]
    out += [axis for axis in left + right if (axis in left) != (axis in right)]
    return torch.einsum(f"{''.join(left)},{''.join(right)}->{''.join(out)}", a, b)


def _convolution(x: Tensor, weight: Tensor, *, dimension_numbers: Any, **params: Any) -> Tensor:
    _require(params["batch_group_count"] == 1, "a convolution in groups of inputs")
    x_axes, weight_axes, out_axes = dimension_numbers
    x, padding = x.permute(x_axes), params["padding"]
    for axis, step in enumerate(params["lhs_dilation"], 2):  # as in a transposed convolution
        if step > 1:
            spaced = F.pad(x.movedim(axis, -1)[..., None], (0, step - 1)).flatten(-2)
            x = spaced[..., : 1 - step].movedim(-1, axis)
    even = [max(0, min(pair)) for pair in padding]
    x = _padded(x, [(low - n, high - n) for (low, high), n in zip(padding, even, strict=True)])
    window = params["window_strides"], even, params["rhs_dilation"], params["feature_group_count"]
    out = getattr(F, f"conv{x.ndim - 2}d")(x, weight.permute(weight_axes), None, *window)
    return out.movedim(tuple(range(x.ndim)), tuple(out_axes))


def _pool(largest: bool) -> Rule:
    """The largest value in each window, or their sum."""

    def rule(x: Tensor, *, window_dimensions: Any, window_strides: Any, **params: Any) -> Tensor:
        dilations = *params["base_dilation"], *params["window_dilation"]
        _require(set(dilations) == {1} and x.ndim > 2, "dilated or flat pooling")
        windows = list(zip(window_dimensions, window_strides, strict=True))
        channel = 1 if windows[1] == (1, 1) else x.ndim - 1
        _require(windows[0] == windows[channel] == (1, 1), "pooling over channels")
        sides, strides = zip(*windows[1:channel], *windows[channel + 1 :], strict=True)
        x = _padded(x, params["padding"], -math.inf if largest else 0.0).movedim(channel, 1)
        out = getattr(F, f"{'max' if largest else 'avg'}_pool{len(sides)}d")(x, sides, strides)
        return (out if largest else out * math.prod(sides)).movedim(1, channel)

    return rule


def _reduction(function: Rule) -> Rule:
    return lambda x, *, axes, **_: function(x, tuple(axes)).to(x.dtype) if axes else x


def _position(function: Rule) -> Rule:
    return lambda x, *, axes, index_dtype, **_: function(x, axes[0]).to(torch_dtype(index_dtype))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _select(which: Tensor, *cases: Tensor) -> Tensor:
    _require(len(cases) == 2, "a choice among more than two arrays")
    return torch.where(which.bool(), cases[1], cases[0])


def _round(x: Tensor, *, rounding_method: int, **_: Any) -> Tensor:
    """Halves go to the even number, or with a method of 0, away from zero."""
    return x.round() if rounding_method else (x + 0.5 - (x < 0).to(x.dtype)).trunc()


def _with_number(function: Rule) -> Rule:
    return lambda x, *numbers: function(x, *map(float, numbers))


#: The functions of `jax.nn` that are taken whole, so that the search can smooth them.
ACTIVATIONS: dict[str, Rule] = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "selu", "silu", "softplus", "mish")},
    **{name: _with_number(getattr(F, name)) for name in ("leaky_relu", "elu", "celu")},
    "hard_tanh": F.hardtanh,
    "hard_silu": F.hardswish,
    "logaddexp": torch.logaddexp,
}
_SAME_NAMES = """add sub mul neg abs pow square sqrt rsqrt exp exp2 expm1 log log1p tanh erf erfc
    sin cos atan asin acos sinh cosh asinh"""
#: Their results have no jumps, and JAX's derivative of them is the true one.
_CONTINUOUS: dict[str, Rule] = {
    **ACTIVATIONS,
    **{name: _plain(getattr(torch, name)) for name in _SAME_NAMES.split()},
    "add_any": _plain(torch.add),
    "div": _plain(_divide),
    "max": _plain(torch.maximum),
    "min": _plain(torch.minimum),
    "clamp": _plain(lambda low, x, high: x.clamp(low, high)),
    "logistic": _plain(torch.sigmoid),
    "integer_pow": lambda x, *, y, **_: x**y,
    "softmax": lambda x, *, axis: x.softmax(axis),
    "is_nan": _plain(torch.isnan),
    "is_finite": _plain(lambda x: ~(x.isnan() | x.isinf())),
    "select_n": _plain(_select),
    "convert_element_type": lambda x, *, new_dtype, **_: x.to(torch_dtype(new_dtype)),
    **{name: _plain(lambda x: x) for name in ("copy", "device_put", "name", "sharding_constraint")},
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda x, *, dimensions, **_: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation, **_: x.permute(permutation),
    "rev": lambda x, *, dimensions, **_: x.flip(dimensions),
    "concatenate": lambda *parts, dimension, **_: torch.cat(parts, dimension),
    "stack": lambda *parts, axis, **_: torch.stack(parts, axis),
    "unstack": lambda x, *, axis, result, **_: x.select(axis, result),
    "tile": lambda x, *, reps, **_: x.repeat(reps),
    "split": _split,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "iota": _iota,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "reduce_window_max": _pool(largest=True),
    "reduce_window_sum": _pool(largest=False),
    "reduce_sum": _reduction(torch.sum),
    "reduce_max": _reduction(torch.amax),
    "reduce_min": _reduction(torch.amin),
    "cumsum": lambda x, *, axis, reverse, **_: (
        x.flip(axis).cumsum(axis, dtype=x.dtype).flip(axis)
        if reverse
        else x.cumsum(axis, dtype=x.dtype)
    ),
}
#: They change the derivative alone, so without them it is that of the arithmetic.
_ALTERING = ("stop_gradient", "custom_jvp", "custom_vjp")
_STEPS = ("floor", "ceil", "sign", "gt", "ge", "lt", "le", "eq", "ne")
RULES: dict[str, Rule] = {
    **_CONTINUOUS,
    **{name: _plain(lambda x: x) for name in _ALTERING},
    **{name: _plain(getattr(torch, name)) for name in _STEPS},
    **{name: _plain(getattr(torch, f"bitwise_{name}")) for name in ("and", "or", "not", "xor")},
    "round": _round,
    "rem": _plain(torch.fmod),
    "argmax": _position(torch.argmax),
    "argmin": _position(torch.argmin),
    "reduce_and": _reduction(torch.all),
    "reduce_or": _reduction(torch.any),
}
#: The primitives that hide no gradient, with a rule or without. Any other may.
FOLLOWED = _CONTINUOUS.keys() | set(
    """scan cond fft real imag conj complex dynamic_update_slice scatter scatter-add reduce_prod
    cumprod cummax cummin cumlogsumexp reduce_window_min cbrt atanh acosh erf_inv lgamma
    triangular_solve cholesky""".split()  # noqa: SIM905
)
