"""ONNX operators in PyTorch, after the ONNX operator specification.

Each takes the node's inputs, with None for one that is left out, and then its attributes. One that
meets an attribute it does not know raises, and the graph is then run by ONNX Runtime instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Ints = Tensor | Sequence[int]
#: By `TensorProto.DataType`.
DTYPES = {1: torch.float32, 2: torch.uint8, 3: torch.int8, 6: torch.int32, 7: torch.int64}
DTYPES |= {5: torch.int16, 9: torch.bool, 10: torch.float16, 11: torch.float64}


def ints(values: Ints) -> list[int]:
    """Sizes or axes as a list, be they an input or an attribute."""
    return values.flatten().tolist() if isinstance(values, Tensor) else list(values)


def _flipped(pads: Sequence[int]) -> list[int]:
    """From ONNX's starts and then ends, to PyTorch's pairs from the last axis."""
    half = len(pads) // 2
    return [pads[at + side] for at in reversed(range(half)) for side in (0, half)]


def padding(
    x: Tensor, kernel: Sequence[int], auto_pad: bytes, pads: Any, strides: Any, dilations: Any
) -> list[int]:
    """A window's padding, in PyTorch's order."""
    if not auto_pad.startswith(b"SAME"):
        return _flipped(pads or [0] * 2 * len(kernel))
    ones, starts, ends = [1] * len(kernel), [], []
    for n, k, s, d in zip(x.shape[2:], kernel, strides or ones, dilations or ones, strict=True):
        total = max(0, (math.ceil(n / s) - 1) * s + d * (k - 1) + 1 - n)
        starts.append((total + (auto_pad == b"SAME_LOWER")) // 2)
        ends.append(total - starts[-1])
    return _flipped(starts + ends)


def _conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: bytes = b"",
    pads: Any = None,
    strides: Any = None,
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
) -> Tensor:
    x = F.pad(x, padding(x, w.shape[2:], auto_pad, pads, strides, dilations))
    return getattr(F, f"conv{w.ndim - 2}d")(x, w, b, strides or 1, 0, dilations or 1, group)


def _conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: bytes = b"",
    pads: Any = None,
    strides: Any = None,
    dilations: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
) -> Tensor:
    rank = w.ndim - 2
    function = getattr(F, f"conv_transpose{rank}d")
    full = function(x, w, None, strides or 1, 0, 0, group, dilations or 1)
    extra, pads = np.array(output_padding or [0] * rank), pads or [0] * 2 * rank
    starts, ends = np.array(pads[:rank]), np.array(pads[rank:])
    if output_shape or auto_pad.startswith(b"SAME"):
        wanted = output_shape[-rank:] if output_shape else np.multiply(x.shape[2:], strides or 1)
        total = extra + full.shape[2:] - wanted
        starts = (total.clip(0) + (auto_pad != b"SAME_UPPER")) // 2
        ends = total - starts
    edges = _flipped([*(-starts).tolist(), *(extra - ends).tolist()])  # below zero, they crop
    out = F.pad(full, edges) if any(edges) else full
    return out if b is None else out + b.view(-1, *[1] * rank)


def _pool(kind: str) -> Callable[..., Tensor]:
    def pool(
        x: Tensor,
        *,
        kernel_shape: Sequence[int],
        auto_pad: bytes = b"",
        pads: Any = None,
        strides: Any = None,
        dilations: Any = None,
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        storage_order: int = 0,
    ) -> Tensor:
        edges = padding(x, kernel_shape, auto_pad, pads, strides, dilations)
        function = getattr(F, f"{kind}_pool{len(kernel_shape)}d")

        def run(values: Tensor, fill: float) -> Tensor:
            values = F.pad(values, edges, value=fill) if any(edges) else values
            more = {"dilation": dilations} if dilations and max(dilations) > 1 else {}
            out = function(values, kernel_shape, strides or 1, ceil_mode=bool(ceil_mode), **more)
            if ceil_mode and any(edges):  # no window starts in the padding at the end
                for axis, start in enumerate(edges[-2::-2], 2):
                    most = math.ceil(
                        (x.shape[axis] + start) / (strides[axis - 2] if strides else 1)
                    )
                    out = out.narrow(axis, 0, min(most, out.shape[axis]))
            return out

        if kind == "max":
            return run(x, -math.inf)
        return (
            run(x, 0) / run(torch.ones_like(x[:1, :1]), 0)
            if any(edges) and not count_include_pad
            else run(x, 0)
        )

    return pool


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    # In one call, so that a repair's clamp on that call is a clamp on the node.
    a, b = a.T if transA else a, b.T if transB else b
    return torch.addmm(a.new_zeros(()) if c is None else c, a, b, beta=beta, alpha=alpha)


def _reduce(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(
        x: Tensor,
        given: Ints | None = None,
        *,
        axes: Ints = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        over = ints(axes if given is None else given)
        if not over and noop_with_empty_axes:
            return function(x[None], dim=0).to(x.dtype)
        return function(x, dim=over or list(range(x.ndim)), keepdim=bool(keepdims)).to(x.dtype)

    return run


def _product(x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    for axis in sorted(np.atleast_1d(dim) % max(x.ndim, 1), reverse=True):
        x = x.prod(int(axis), keepdim)
    return x


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": lambda x, **over: x.abs().sum(**over),
    "ReduceL2": torch.linalg.vector_norm,
    "ReduceLogSum": lambda x, **over: x.sum(**over).log(),
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceProd": _product,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, **over: x.square().sum(**over),
}


def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape(
        [x.shape[at] if not (n or allowzero) else n for at, n in enumerate(ints(shape))]
    )


def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    first = ints(starts)
    along = range(len(first)) if axes is None else ints(axes)
    by = [1] * len(first) if steps is None else ints(steps)
    for start, end, axis, step in zip(first, ints(ends), along, by, strict=True):
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if step == 1:
            x = x.narrow(axis, kept.start, len(kept))
        else:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.long, device=x.device))
    return x


def _split(
    x: Tensor, sizes: Ints | None = None, *, axis: int = 0, split: Any = None, num_outputs: int = 1
) -> Any:
    sizes = split if sizes is None else sizes
    return x.chunk(num_outputs, axis) if sizes is None else x.split(ints(sizes), axis)


def _pad(
    x: Tensor,
    given: Ints | None = None,
    fill: Any = None,
    axes: Ints | None = None,
    *,
    pads: Ints = (),
    value: float = 0,
    mode: bytes = b"constant",
) -> Tensor:
    amounts, starts, ends = ints(pads if given is None else given), [0] * x.ndim, [0] * x.ndim
    for at, axis in enumerate(range(x.ndim) if axes is None else ints(axes)):
        starts[axis], ends[axis] = amounts[at], amounts[at + len(amounts) // 2]
    if mode == b"constant":
        return F.pad(x, _flipped(starts + ends), value=value if fill is None else float(fill))
    kind = {b"reflect": "reflect", b"edge": "replicate", b"wrap": "circular"}[mode]
    for axis, edges in enumerate(zip(starts, ends, strict=True)):
        if any(edges):  # PyTorch pads only the last axes in these ways
            x = x.movedim(axis, -1)
            x = F.pad(x.reshape(-1, 1, x.shape[-1]), edges, kind).view(*x.shape[:-1], -1)
            x = x.movedim(-1, axis)
    return x


def _clip(
    x: Tensor, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    low, high = min if low is None else low, max if high is None else high
    if not x.is_floating_point():
        limits = (None if limit is None else int(limit) for limit in (low, high))
        return x if low is None and high is None else x.clamp(*limits)
    return F.hardtanh(
        x, -math.inf if low is None else float(low), math.inf if high is None else float(high)
    )


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    rank = x.ndim + len(ints(axes))
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in ints(axes)), x)


def _softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, *, axis: int = -1, flat: bool = False) -> Tensor:
        """If `flat`, as before opset 13, all the axes from this one on count as one."""
        if flat and axis % x.ndim < x.ndim - 1:
            return function(x.flatten(axis), -1).view(x.shape)
        return function(x, axis)

    return run


def _batch_norm(
    x: Tensor,
    w: Tensor,
    b: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    **more: Any,
) -> Tensor:
    if more.get("training_mode"):  # which is how timm standardises a convolution's weights
        return F.batch_norm(x, None, None, w, b, training=True, eps=epsilon)
    return F.batch_norm(x, mean, var, w, b, eps=epsilon)


def _group_norm(
    x: Tensor, w: Tensor, b: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    w, b = (t.repeat_interleave(x.shape[1] // len(t)) for t in (w, b))  # by group before opset 21
    return F.group_norm(x, num_groups, w, b, epsilon)


def _rms_norm(
    x: Tensor, w: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.rms_norm(x, x.shape[axis:], eps=epsilon) * w


def _local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = F.pad(x.square(), [0, 0] * (x.ndim - 2) + [(size - 1) // 2, size // 2])
    near = reduce(torch.add, (squares.narrow(1, at, x.shape[1]) for at in range(size)))
    return x / (bias + alpha / size * near) ** beta


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    softcap: float = 0,
) -> Tensor:
    """On batch × heads × tokens × features, or batch × tokens × all the heads' features."""
    if softcap:
        raise NotImplementedError("softcap")
    if flat := q.ndim == 3:
        heads = zip((q, k, v), (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
        q, k, v = (t.unflatten(2, (n, -1)).transpose(1, 2) for t, n in heads)
    if is_causal:
        past = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        hidden = -math.inf if mask is not None and mask.is_floating_point() else False
        mask = past if mask is None else torch.where(past, mask, hidden)
    shared = q.shape[1] != k.shape[1]
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=shared)
    return out.transpose(1, 2).flatten(2) if flat else out


def _is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isneginf() & bool(detect_negative) | x.isposinf() & bool(detect_positive)


def _dropout(x: Tensor, share: Any = None, training: Any = False, **_: Any) -> Tensor:
    if training:
        raise NotImplementedError("its dropout is in training mode")
    return x


def _selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * F.elu(x, alpha)


def _power(a: Tensor, b: Tensor) -> Tensor:
    return torch.pow(a, b).to(a.dtype)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    where: Any = (*[slice(None)] * (axis % x.ndim), indices.long())
    return x[where]


#: Operators that read every input but the first as plain numbers, wherever those are.
TAKE_NUMBERS = {"Clip", "Dropout", "Expand", "Pad", "Reshape", "Slice", "Split", "Squeeze"}
TAKE_NUMBERS |= {"CastLike", "CumSum", "Resize", "SequenceAt", "SplitToSequence", "Tile", "TopK"}
TAKE_NUMBERS |= {"Trilu", "Unsqueeze", "Upsample", *_REDUCTIONS}
_SAME = "Abs Add Ceil Cos Erf Exp Floor Log MatMul Mul Neg Reciprocal Relu Round Sigmoid"
_SAME += " Sign Sin Sqrt Sub Tanh Where Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan IsNaN"
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME.split()},
    **{name: _reduce(function) for name, function in _REDUCTIONS.items()},
    "And": torch.logical_and,
    "Attention": _attention,
    "AveragePool": _pool("avg"),
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, *, to, saturate=1: x.to(DTYPES[to]),
    "CastLike": lambda x, like, *, saturate=1: x.to(like.dtype),
    "Celu": lambda x, *, alpha=1.0: F.celu(x, alpha),
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConstantOfShape": lambda shape, *, value=None: (
        (torch.zeros(1) if value is None else value).reshape(()).expand(ints(shape))
    ),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Div": _divide,
    "Dropout": _dropout,
    "Einsum": lambda *parts, equation: torch.einsum(equation.decode(), *parts),
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, tuple(ints(shape)))),
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Gelu": lambda x, *, approximate=b"none": F.gelu(x, approximate=approximate.decode()),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "GroupNormalization": _group_norm,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (
        F.hardtanh(x, -beta / alpha, (1 - beta) / alpha) * alpha + beta
    ),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, w, b, *, epsilon=1e-5: F.instance_norm(
        x, weight=w, bias=b, eps=epsilon
    ),
    "IsInf": _is_infinite,
    "LRN": _local_response_norm,
    "LayerNormalization": lambda x, w, b=None, *, axis=-1, epsilon=1e-5, stash_type=1: F.layer_norm(
        x, x.shape[axis:], w, b, epsilon
    ),
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "LogSoftmax": _softmax(torch.log_softmax),
    "LpNormalization": lambda x, *, axis=-1, p=2: F.normalize(x, p, axis),
    "Max": lambda *parts: reduce(torch.clamp, parts),
    "MaxPool": _pool("max"),
    "Mean": lambda *parts: reduce(torch.add, parts) / len(parts),
    "Min": lambda *parts: reduce(lambda a, b: a.clamp(max=b), parts),
    "Mish": F.mish,
    "Mod": lambda a, b, *, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: (positive := x.relu()) + slope * (x - positive),
    "Pad": _pad,
    "Pow": _power,
    "RMSNormalization": _rms_norm,
    "Reshape": _reshape,
    "Selu": _selu,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long),
    "Size": lambda x: torch.tensor(x.numel()),
    "Slice": _slice,
    "Softmax": _softmax(torch.softmax),
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(ints(axes)),
    "Sum": lambda *parts: reduce(torch.add, parts),
    "Swish": lambda x, *, alpha=1.0: F.silu(alpha * x) / alpha,
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
    "Xor": torch.logical_xor,
}
