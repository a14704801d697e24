"""The rules for linear operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from feint.certify.lowering.builder import (
    Builder,
    NoBound,
    Value,
    both,
    is_value,
    pair,
    picture_shape,
    rule,
)
from feint.certify.maps import Dense, Map, Operator
from feint.certify.network import Affine
from feint.graph import ops


@rule(ops.NONNEGATIVE)
def _nonnegative(build: Builder, *args: Any, **kwargs: Any) -> Any:
    """An operator that is linear in all of its floating-point arguments at once."""
    target, (leaves, spec) = build.target, pytree.tree_flatten((args, kwargs), is_value)
    zeros = [
        build.like.new_zeros(leaf.shape) if isinstance(leaf, Value) else leaf for leaf in leaves
    ]
    real = [isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in zeros]
    blank = [torch.zeros_like(leaf) if r else leaf for leaf, r in zip(zeros, real, strict=True)]

    def call(given: list[Any], pick: int | None) -> Tensor:
        args, kwargs = pytree.tree_unflatten(given, spec)
        out = target(*args, **kwargs)
        return (out if pick is None else out[pick]).to(build.like.dtype)

    def lowered(pick: int | None) -> Value:
        def term(at: int) -> Map:
            def function(z: Tensor) -> Tensor:
                return call([*blank[:at], z, *blank[at + 1 :]], pick)

            return Operator(function, leaves[at].shape)

        offset = call(zeros, pick)
        terms = [(leaf, term(at)) for at, leaf in enumerate(leaves) if isinstance(leaf, Value)]
        return build.affine(terms, offset if sum(real) > len(terms) else None, offset.shape)

    several = isinstance(build.example, tuple | list)
    return [lowered(pick) for pick in range(len(build.example))] if several else lowered(None)


@rule("slice_scatter")
def _write_slice(
    build: Builder,
    x: Any,
    source: Any,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    *step: int,
) -> Value:
    """An open end is traced as the largest integer, which overflows in PyTorch 2.6's `vmap`."""
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return _nonnegative(build, x, source, dim, start, end, *step)


@rule(ops.COPIES - {"copy"})
def _copy(build: Builder, x: Value, *_: Any, **__: Any) -> Value:
    if build.example.numel() != x.shape.numel():
        raise build.refuse()
    return Value(x.node, build.example.shape)


@rule("as_strided")
def _restride(build: Builder, x: Value, *_: Any) -> Value:
    """Only where each value keeps its place, as after pooling with channels last."""
    before, after = build.operands[0].squeeze(), build.example.squeeze()
    if len({(one.shape, one.stride(), one.storage_offset()) for one in (before, after)}) > 1:
        raise build.refuse()
    return _copy(build, x)


@rule("copy fill zero")
def _overwrite(build: Builder, _: Any, source: Any = 0, non_blocking: bool = False) -> Any:
    if isinstance(source, Value):
        return build.sum((source, 1))
    return torch.as_tensor(source).to(build.example).expand_as(build.example)


@rule("add sub rsub")
def _add(build: Builder, a: Any, b: Any, alpha: float = 1) -> Value:
    signs = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[ops.name_of(build.target)]
    return build.sum((a, signs[0]), (b, signs[1]))


@rule("neg")
def _negate(build: Builder, x: Value) -> Value:
    return build.sum((x, -1))


@rule("div")
def _divide(build: Builder, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if isinstance(b, Value) or rounding_mode:
        raise NoBound("floor" if rounding_mode else "a division by a value that changes")
    return build.sum((a, 1 / torch.as_tensor(b, dtype=build.like.dtype, device=build.like.device)))


@rule("mm bmm mv dot")
def _product(build: Builder, a: Any, b: Any, offset: Any = None) -> Value:
    if isinstance(a, Value) and isinstance(b, Value):
        raise NoBound("a product of two values that change")
    x, weight = (a, b.to(build.like)) if isinstance(a, Value) else (b, a.to(build.like))
    if x is a and weight.ndim == 2:
        return build.affine([(x, Dense(weight.T))], offset)

    def by(weight: Tensor) -> Callable[[Tensor], Tensor]:
        return (lambda z: z @ weight) if x is a else (lambda z: weight @ z)

    return build.affine([(x, Operator(by(weight), x.shape, by(weight.abs())))], offset)


@rule("addmm baddbmm addmv")
def _linear(build: Builder, bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Value:
    if not isinstance(a, Value) and not isinstance(b, Value):
        return build.sum((a @ b, alpha), (bias, beta))
    if isinstance(bias, Value) or alpha != 1 or beta != 1:
        return build.sum((_product(build, a, b), alpha), (bias, beta))
    return _product(build, a, b, bias)


@rule("convolution")
def _convolution(build: Builder, x: Any, weight: Any, bias: Any, *settings: Any) -> Value:
    if isinstance(weight, Value) or isinstance(bias, Value):
        raise NoBound("a product of two values that change")
    stride, padding, dilation, is_transposed, _, groups = settings
    rank, target, shape = weight.ndim - 2, build.target, build.example.shape
    offset = None if bias is None else bias.view(-1, *[1] * rank)
    if is_transposed or not picture_shape(x.shape):

        def by(weight: Tensor) -> Callable[[Tensor], Tensor]:
            return lambda z: target(z, weight.to(z), None, *settings)

        return build.affine([(x, Operator(by(weight), x.shape, by(weight.abs())))], offset)
    window = (
        pair(list(one) * (rank // len(one)), first)
        for one, first in zip((stride, padding, dilation), (1, 0, 1), strict=True)
    )
    kernel = weight[:, :, None] if rank == 1 else weight
    return build.convolve(x, kernel, shape, *window, groups, offset=offset)


@rule(ops.BATCH_NORMS)
def _batch_norm(build: Builder, x: Any, *given: Any) -> Any:
    (weight, bias, mean, variance), training = given[:4], given[4] is True
    if training or mean is None or any(isinstance(one, Value) for one in given):
        raise NoBound("a batch norm without running statistics")
    axes = (-1, *[1] * (len(x.shape) - 2))
    gain = (variance.to(build.like) + given[-1]).rsqrt() * (1 if weight is None else weight)
    centred = build.sum((x, 1), (mean.view(axes), -1), shape=x.shape)
    shifted = [] if bias is None else [(bias.view(axes), 1)]
    out = build.sum((centred, gain.view(axes)), *shifted, shape=x.shape)
    return out, *build.example[1:]


@rule("constant_pad_nd")
def _pad(build: Builder, x: Value, edges: Sequence[int], value: float = 0) -> Value:
    if not any(edges):
        return x
    offset = F.pad(build.like.new_zeros(x.shape), edges, value=value) if value else None
    if len(x.shape) == 4 and x.shape[0] == 1 and not any(edges[4:]) and min(edges) >= 0:
        ones, corner = build.like.new_ones(x.shape[1], 1, 1, 1), ([*edges, 0, 0][2], edges[0])
        settings = (1, 1), corner, (1, 1), x.shape[1]
        return build.convolve(x, ones, build.example.shape, *settings, offset=offset)
    return build.affine([(x, Operator(lambda z: F.pad(z, edges), x.shape))], offset)


@rule("avg_pool3d")
def _any_average(build: Builder, *args: Any) -> Value:
    if len(args) < 7 or (args[6] or 1) > 0:  # the divisor, which may be given
        return _nonnegative(build, *args)
    return build.sum((_nonnegative(build, *args[:6], -args[6]), -1))


@rule("avg_pool2d")
def _average(
    build: Builder, x: Value, size: Any, stride: Any = (), padding: Any = 0, *more: Any
) -> Value:
    if len(x.shape) != 4 or x.shape[0] != 1:
        return _any_average(build, x, size, stride, padding, *more)
    ones, shape = build.like.new_ones(x.shape), build.example.shape
    settings = both(stride or size), both(padding), (1, 1), x.shape[1]
    totals = build.convolve(x, ones.new_ones(x.shape[1], 1, *both(size)), shape, *settings)
    node = build.nodes[totals.node]
    assert isinstance(node, Affine)
    counts = node.product(lambda _: ones.flatten(1)).view(shape)
    return build.sum((totals, build.target(ones, size, stride, padding, *more) / counts))
