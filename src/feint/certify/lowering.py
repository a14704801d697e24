"""From a captured graph of ATen operators to a `Network`.

The graph is read at a batch of one, so that every tensor in it belongs to a single input.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from feint.certify.activations import Activation, Curve, ReLU, WindowMax, gated
from feint.certify.maps import Convolution, Dense, Map, Operator, Scale
from feint.certify.network import Affine, Network, Node, Nonlinear
from feint.certify.rows import Pair
from feint.graph import ops

#: The numbers in a spelt-out GELU or SiLU lie within this factor of 1.
_MODERATE = 8
#: What max pooling pads with. It is finite, so that its bounds are.
_NEVER_LARGEST = -1e30


class NoBound(Exception):
    """The model has an operator for which the prover has no bound. The message is its name."""


class Value(NamedTuple):
    """A tensor that depends on the input: the node that has its values, and its shape."""

    node: int
    shape: torch.Size


class _Squashed(NamedTuple):
    """A softmax of these scores. It can be the model's output, and nothing else."""

    scores: Value
    name: str


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, Value | _Squashed | NoBound)


def _pair(given: int | Sequence[int], first: int) -> Pair:
    """A setting for both axes. That of a single axis is for the width."""
    given = [given] if isinstance(given, int) else given
    return (first, given[0]) if len(given) == 1 else (given[0], given[1])


def _pictures(shape: torch.Size) -> tuple[int, ...] | None:
    """Channels, height and width. A sequence is a picture of one row."""
    if len(shape) not in (3, 4) or shape[0] != 1:
        return None
    return shape[1], *[1] * (4 - len(shape)), *shape[2:]


Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}


def _rule(names: str | Iterable[str]) -> Callable[[Rule], Rule]:
    """Makes a function of a `_Builder` and ATen's arguments the rule for these operators."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split() if isinstance(names, str) else names, rule))
        return rule

    return register


class Lowering:
    """Call it for the network with the graph's present weights, through which gradients flow.

    With `classes`, only the order of the outputs matters, so a last softmax or sigmoid is left out.
    """

    def __init__(self, graph: fx.GraphModule, x: Tensor, classes: bool = True) -> None:
        self.graph, self.classes, self.x = graph, classes, x[:1]
        run = fx.Interpreter(graph, garbage_collect_values=False)
        with torch.no_grad():
            run.run(self.x)
        self._examples = run.env

    def __call__(self) -> Network:
        builder, known = _Builder(self.x), dict[fx.Node, Any]()
        for node in self.graph.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "placeholder":
                known[node] = Value(0, self.x.shape)
            elif node.op == "get_attr":
                known[node] = attrgetter(node.target)(self.graph)
            elif node.op == "output":
                return builder.finish(args[0], self.classes)
            else:
                known[node] = builder.lower(node.target, args, kwargs, self._examples[node])
        raise AssertionError("a graph has an output")


class _Builder:
    """The nodes so far, and the operator at hand."""

    def __init__(self, like: Tensor) -> None:
        self.nodes, self.like = list[Node]([None]), like
        self.target: Any = None
        self.example: Any = None

    def lower(self, target: Any, args: Any, kwargs: Any, example: Any) -> Any:
        name, self.target, self.example = ops.name_of(target), target, example
        if target is getitem:
            return args[0][args[1]]
        values = [leaf for leaf in pytree.tree_leaves((args, kwargs), _is_value) if _is_value(leaf)]
        if not values:
            return target(*args, **kwargs)
        if name in ops.CONSTANT and "rand" not in name:
            return example
        if isinstance(values[0], _Squashed) and name in ops.COPIES - {"copy"} | {"log"}:
            return values[0]
        for value in values:
            if not isinstance(value, Value):
                raise value if isinstance(value, NoBound) else NoBound(value.name)
        first = example[0] if isinstance(example, tuple | list) else example
        if name not in _RULES:
            raise NoBound(name)
        if not first.is_floating_point():
            raise NoBound(ops.CAST)
        if torch.finfo(first.dtype).eps > torch.finfo(self.like.dtype).eps:
            raise NoBound(f"a cast to {str(first.dtype).removeprefix('torch.')}")
        return _RULES[name](self, *args, **kwargs)

    def finish(self, out: Any, classes: bool) -> Network:
        if isinstance(out, _Squashed) and classes:
            return Network(self.nodes, squashed=True).pruned(out.scores.node)
        if not isinstance(out, Value):
            raise NoBound(out.name if isinstance(out, _Squashed) else "a constant output")
        last = self.nodes[out.node]
        # Of two large scores a sigmoid loses the order, so only a single one is read before it.
        single = classes and out.shape.numel() == 1
        if single and isinstance(last, Nonlinear) and last.activation == _SIGMOID:
            return Network(self.nodes, squashed=True).pruned(last.source)
        return Network(self.nodes).pruned(out.node)

    def refuse(self) -> NoBound:
        return NoBound(ops.name_of(self.target))

    def add(self, node: Node, shape: Sequence[int]) -> Value:
        self.nodes.append(node)
        return Value(len(self.nodes) - 1, torch.Size(shape))

    def flat(self, constant: Tensor | float, shape: Sequence[int]) -> Tensor | float:
        """A number, or one for each of the values of a tensor of this shape."""
        if not isinstance(constant, Tensor):
            return float(constant)
        if constant.numel() == 1 and not constant.requires_grad:
            return float(constant)
        return constant.to(self.like).expand(*shape).reshape(-1)

    def affine(
        self, terms: list[tuple[Value, Map]], offset: Any = None, shape: Sequence[int] | None = None
    ) -> Value:
        shape = self.example.shape if shape is None else shape
        if offset is not None:
            offset = torch.as_tensor(self.flat(offset, shape), dtype=self.like.dtype)
        return self.add(Affine([(value.node, one) for value, one in terms], offset), shape)

    def sum(self, *terms: tuple[Any, Any], shape: Sequence[int] | None = None) -> Value:
        """The sum of values and constants, each times a constant factor. All may broadcast."""
        shape = torch.Size(self.example.shape if shape is None else shape)
        constants = [part * factor for part, factor in terms if not isinstance(part, Value)]
        maps: list[tuple[Value, Map]] = []
        for part, factor in terms:
            if isinstance(part, Value):
                if part.shape.numel() != shape.numel():
                    wider = Operator(lambda z: z.expand(shape), part.shape)
                    part = self.affine([(part, wider)], None, shape)
                maps.append((part, Scale(self.flat(factor, shape))))
        return self.affine(maps, sum(constants) if constants else None, shape)

    def activate(self, x: Value, activation: Activation) -> Value:
        return self.add(Nonlinear(x.node, activation, _pictures(x.shape)), x.shape)

    def convolve(
        self, x: Value, weight: Tensor, shape: Sequence[int], *more: Any, **given: Any
    ) -> Value:
        source, result = _pictures(x.shape), _pictures(torch.Size(shape))
        assert source and result
        one = Convolution(weight.to(self.like), source, result, *more)
        return self.affine([(x, one)], given.get("offset"), shape)

    def scaled(self, at: int) -> tuple[int, float, float]:
        """The earliest node of which this one is a multiple plus a number, and those two."""
        match self.nodes[at]:
            case Affine([(source, Scale(float(factor)))], shift) if shift is None or not shift.ndim:
                root, gain, bias = self.scaled(source)
                return root, factor * gain, factor * bias + float(shift or 0)
        return at, 1.0, 0.0


# Linear operators


@_rule(ops.NONNEGATIVE)
def _nonnegative(build: _Builder, *args: Any, **kwargs: Any) -> Any:
    """An operator that is linear in all of its floating-point arguments at once."""
    target, (leaves, spec) = build.target, pytree.tree_flatten((args, kwargs), _is_value)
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


@_rule(ops.COPIES - {"copy"})
def _copy(build: _Builder, x: Value, *_: Any, **__: Any) -> Value:
    if build.example.numel() != x.shape.numel():
        raise build.refuse()
    return Value(x.node, build.example.shape)


@_rule("copy")
def _overwrite(build: _Builder, _: Any, source: Any, non_blocking: bool = False) -> Any:
    return build.sum((source, 1)) if isinstance(source, Value) else source.expand_as(build.example)


@_rule("add sub rsub")
def _add(build: _Builder, a: Any, b: Any, alpha: float = 1) -> Value:
    signs = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[ops.name_of(build.target)]
    return build.sum((a, signs[0]), (b, signs[1]))


@_rule("neg")
def _negate(build: _Builder, x: Value) -> Value:
    return build.sum((x, -1))


@_rule("div")
def _divide(build: _Builder, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if isinstance(b, Value) or rounding_mode:
        raise NoBound("floor" if rounding_mode else "a division by a value that changes")
    return build.sum((a, 1 / (b.to(build.like) if isinstance(b, Tensor) else b)))


@_rule("mul")
def _multiply(build: _Builder, a: Any, b: Any) -> Value:
    if not isinstance(a, Value) or not isinstance(b, Value):
        return build.sum((a, b) if isinstance(a, Value) else (b, a))
    for line, bent in ((a, b), (b, a)) if a.shape == b.shape else ():
        (root, slope, intercept), (at, gain, bias) = map(build.scaled, (line.node, bent.node))
        gate = build.nodes[at]
        if isinstance(gate, Nonlinear) and gate.activation in _GATES:
            same, scale, shift = build.scaled(gate.source)
            if same == root and 1 / _MODERATE <= abs(scale) <= _MODERATE:
                numbers = slope / scale, intercept - slope * shift / scale, gain, bias
                if max(map(abs, (*numbers, shift))) <= _MODERATE:
                    curve = Curve(gated, (gate.activation, *numbers))
                    return build.activate(Value(gate.source, a.shape), curve)
    raise NoBound("a product of two values that change")


@_rule("mm bmm mv dot")
def _product(build: _Builder, a: Any, b: Any, offset: Any = None) -> Value:
    if isinstance(a, Value) and isinstance(b, Value):
        raise NoBound("a product of two values that change")
    x, weight = (a, b.to(build.like)) if isinstance(a, Value) else (b, a.to(build.like))
    if x is a and weight.ndim == 2:
        return build.affine([(x, Dense(weight.T))], offset)

    def by(weight: Tensor) -> Callable[[Tensor], Tensor]:
        return (lambda z: z @ weight) if x is a else (lambda z: weight @ z)

    return build.affine([(x, Operator(by(weight), x.shape, by(weight.abs())))], offset)


@_rule("addmm baddbmm addmv")
def _linear(build: _Builder, bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Value:
    if not isinstance(a, Value) and not isinstance(b, Value):
        return build.sum((a @ b, alpha), (bias, beta))
    if isinstance(bias, Value) or alpha != 1 or beta != 1:
        return build.sum((_product(build, a, b), alpha), (bias, beta))
    return _product(build, a, b, bias)


@_rule("convolution")
def _convolution(build: _Builder, x: Any, weight: Any, bias: Any, *settings: Any) -> Value:
    if isinstance(weight, Value) or isinstance(bias, Value):
        raise NoBound("a product of two values that change")
    stride, padding, dilation, is_transposed, _, groups = settings
    rank, target, shape = weight.ndim - 2, build.target, build.example.shape
    offset = None if bias is None else bias.view(-1, *[1] * rank)
    if is_transposed or not _pictures(x.shape):

        def by(weight: Tensor) -> Callable[[Tensor], Tensor]:
            return lambda z: target(z, weight.to(z), None, *settings)

        return build.affine([(x, Operator(by(weight), x.shape, by(weight.abs())))], offset)
    window = (
        _pair(list(one) * (rank // len(one)), first)
        for one, first in zip((stride, padding, dilation), (1, 0, 1), strict=True)
    )
    kernel = weight[:, :, None] if rank == 1 else weight
    return build.convolve(x, kernel, shape, *window, groups, offset=offset)


@_rule(ops.BATCH_NORMS)
def _batch_norm(build: _Builder, x: Any, *given: Any) -> Any:
    (weight, bias, mean, variance), training = given[:4], given[4] is True
    if training or mean is None or any(isinstance(one, Value) for one in given):
        raise NoBound("a batch norm without running statistics")
    axes = (-1, *[1] * (len(x.shape) - 2))
    gain = (variance.to(build.like) + given[-1]).rsqrt() * (1 if weight is None else weight)
    centred = build.sum((x, 1), (mean.view(axes), -1), shape=x.shape)
    shifted = [] if bias is None else [(bias.view(axes), 1)]
    out = build.sum((centred, gain.view(axes)), *shifted, shape=x.shape)
    return out, *build.example[1:]


@_rule("constant_pad_nd")
def _pad(build: _Builder, x: Value, edges: Sequence[int], value: float = 0) -> Value:
    if not any(edges):
        return x
    offset = F.pad(build.like.new_zeros(x.shape), edges, value=value) if value else None
    if len(x.shape) == 4 and x.shape[0] == 1 and not any(edges[4:]) and min(edges) >= 0:
        ones, corner = build.like.new_ones(x.shape[1], 1, 1, 1), ([*edges, 0, 0][2], edges[0])
        settings = (1, 1), corner, (1, 1), x.shape[1]
        return build.convolve(x, ones, build.example.shape, *settings, offset=offset)
    return build.affine([(x, Operator(lambda z: F.pad(z, edges), x.shape))], offset)


def _both(given: int | Sequence[int]) -> Pair:
    return _pair(given, given if isinstance(given, int) else given[0])


@_rule("avg_pool2d")
def _average(
    build: _Builder, x: Value, size: Any, stride: Any = (), padding: Any = 0, *more: Any
) -> Value:
    if len(x.shape) != 4 or x.shape[0] != 1:
        return _nonnegative(build, x, size, stride, padding, *more)
    ones, shape = build.like.new_ones(x.shape), build.example.shape
    settings = _both(stride or size), _both(padding), (1, 1), x.shape[1]
    totals = build.convolve(x, ones.new_ones(x.shape[1], 1, *_both(size)), shape, *settings)
    node = build.nodes[totals.node]
    assert isinstance(node, Affine)
    counts = node.product(lambda _: ones.flatten(1)).view(shape)
    return build.sum((totals, build.target(ones, size, stride, padding, *more) / counts))


# Activations


@_rule("max_pool2d max_pool2d_with_indices")
def _max_pool(
    build: _Builder, x: Value, size: Any, stride: Any = (), padding: Any = 0, gaps: Any = 1, *_: Any
) -> Any:
    """Each window's values become channels, of which `WindowMax` keeps one."""
    several = isinstance(build.example, tuple | list)
    shape, count = (build.example[0] if several else build.example).shape, math.prod(_both(size))
    if len(x.shape) == 3:
        x = Value(x.node, torch.Size([1, *x.shape]))
    if x.shape[0] != 1:
        raise build.refuse()
    channels, wide = x.shape[1], (1, x.shape[1] * count, *shape[-2:])
    picks = torch.eye(count).view(count, 1, *_both(size)).repeat(channels, 1, 1, 1)
    settings = _both(stride or size), _both(padding), _both(gaps), channels
    windows = build.convolve(x, picks, wide, *settings)
    node = build.nodes[windows.node]
    assert isinstance(node, Affine)
    inside = node.product(lambda _: build.like.new_ones(1, x.shape.numel())).view(wide)
    if not inside.all():
        windows = build.sum((windows, 1), (inside < 0.5, _NEVER_LARGEST), shape=wide)
    kept = build.activate(windows, WindowMax(count, shape[-2:].numel()))
    adding = (1, 1), (0, 0), (1, 1), channels
    out = build.convolve(
        kept, torch.ones(channels, count, 1, 1), (1, channels, *shape[-2:]), *adding
    )
    out = Value(out.node, shape)
    return (out, NoBound("the position of a maximum")) if several else out


@_rule("adaptive_max_pool2d")
def _adaptive_max_pool(build: _Builder, x: Value, size: Sequence[int]) -> Any:
    if any(whole % part for whole, part in zip(x.shape[-2:], size, strict=True)):
        raise build.refuse()
    return _max_pool(build, x, [n // part for n, part in zip(x.shape[-2:], size, strict=True)])


@_rule("relu")
def _relu(build: _Builder, x: Value) -> Value:
    return build.activate(x, ReLU())


@_rule("leaky_relu prelu_kernel")
def _leaky(build: _Builder, x: Any, leak: Any = 0.01) -> Value:
    if isinstance(leak, Value):
        raise build.refuse()
    return build.sum((x, leak), (_relu(build, x), 1 - leak))


@_rule("abs")
def _absolute(build: _Builder, x: Value) -> Value:
    return _leaky(build, x, -1.0)


@_rule("clamp clamp_min")
def _clamp(build: _Builder, x: Any, min: Any = None, max: Any = None) -> Value:
    """The larger of two is one of them plus a ReLU of their difference, and the less likewise."""
    for side, limit in ((1, min), (-1, max)):
        if limit is None or (isinstance(limit, float) and limit == -side * math.inf):
            continue
        if isinstance(limit, int | float) and (side, limit) == (1, 0):
            x = _relu(build, x)
        else:
            x = build.sum((limit, 1), (_relu(build, build.sum((x, side), (limit, -side))), side))
    return x


@_rule("hardtanh")
def _hardtanh(build: _Builder, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return _clamp(build, x, min_val, max_val)


@_rule("maximum")
def _larger(build: _Builder, a: Any, b: Any) -> Value:
    return _clamp(build, *((a, b) if isinstance(a, Value) else (b, a)))


@_rule("minimum clamp_max")
def _less(build: _Builder, a: Any, b: Any) -> Value:
    return _clamp(build, a, None, b) if isinstance(a, Value) else _clamp(build, b, None, a)


def _gelu(z: Tensor, approximate: str) -> Tensor:
    return F.gelu(z, approximate=approximate)


_SIGMOID = Curve(torch.sigmoid)
_CURVES = {"sigmoid": _SIGMOID, "tanh": Curve(torch.tanh), "erf": Curve(torch.erf)}
_CURVES |= {name: Curve(getattr(F, name)) for name in ("hardsigmoid", "hardswish", "silu", "mish")}
#: Those that level off, so that a line times one of them straightens.
_GATES = [_CURVES[name] for name in ("sigmoid", "tanh", "erf", "hardsigmoid")]


@_rule(_CURVES)
def _curve(build: _Builder, x: Value) -> Value:
    return build.activate(x, _CURVES[ops.name_of(build.target)])


@_rule("gelu")
def _gaussian(build: _Builder, x: Value, approximate: str = "none") -> Value:
    return build.activate(x, Curve(_gelu, (approximate,)))


@_rule("elu celu")
def _elu(build: _Builder, x: Value, alpha: float = 1, scale: float = 1, inner: float = 1) -> Value:
    if inner != 1 or (ops.name_of(build.target) == "celu" and alpha != 1) or abs(alpha) > _MODERATE:
        raise build.refuse()
    return build.sum((build.activate(x, Curve(F.elu, (float(alpha),))), scale))


@_rule("softplus")
def _softplus(build: _Builder, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    if threshold < 20:  # it jumps there
        raise build.refuse()
    return build.sum((build.activate(build.sum((x, beta)), Curve(F.softplus)), 1 / beta))


@_rule(ops.SQUASHES - {"sigmoid"})
def _softmax(build: _Builder, x: Value, axis: int, *_: Any) -> _Squashed:
    if x.shape[axis] != x.shape.numel():
        raise build.refuse()
    return _Squashed(x, ops.name_of(build.target))
