"""The nodes of a network in the making, and the table of rules that add to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from feint.certify.activations import Activation, Curve
from feint.certify.maps import Convolution, Map, Operator, Scale
from feint.certify.network import Affine, Network, Node, Nonlinear
from feint.certify.rows import Pair
from feint.graph import ops

#: The numbers in a spelt-out GELU or SiLU lie within this factor of 1.
MODERATE = 8


class NoBound(Exception):
    """The model has an operator for which the prover has no bound. The message is its name."""


class Value(NamedTuple):
    """A tensor that depends on the input: the node that has its values, and its shape."""

    node: int
    shape: torch.Size


class Squashed(NamedTuple):
    """A softmax of these scores. It can be the model's output, and nothing else."""

    scores: Value
    name: str


def is_value(leaf: Any) -> bool:
    return isinstance(leaf, Value | Squashed | NoBound)


def pair(given: int | Sequence[int], first: int) -> Pair:
    """A setting for both axes. That of a single axis is for the width."""
    given = [given] if isinstance(given, int) else given
    return (first, given[0]) if len(given) == 1 else (given[0], given[1])


def both(given: int | Sequence[int]) -> Pair:
    """A pooling's setting, where one number stands for both axes."""
    return pair(given, given if isinstance(given, int) else given[0])


def picture_shape(shape: torch.Size) -> tuple[int, ...] | None:
    """Channels, height and width. A sequence is a picture of one row."""
    if len(shape) not in (3, 4) or shape[0] != 1:
        return None
    return shape[1], *[1] * (4 - len(shape)), *shape[2:]


Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}


def rule(names: str | Iterable[str]) -> Callable[[Rule], Rule]:
    """Makes a function of a `Builder` and ATen's arguments the rule for these operators."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split() if isinstance(names, str) else names, rule))
        return rule

    return register


class Builder:
    """The nodes so far, and the operator at hand."""

    def __init__(self, like: Tensor) -> None:
        self.nodes, self.like = list[Node]([None]), like
        self.target: Any = None
        #: Its result and its arguments, as tensors from one real pass.
        self.example: Any = None
        self.operands: Any = ()

    def lower(self, target: Any, args: Any, kwargs: Any, example: Any) -> Any:
        """The operator's result: a `Value` if it depends on the input, and otherwise a constant."""
        name, self.target, self.example = ops.name_of(target), target, example
        if target is getitem:
            return args[0][args[1]]
        if getattr(target, "namespace", "aten") != "aten":  # it may do anything, whatever its name
            raise NoBound(f"{target.namespace}::{name}")
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            raise NoBound(name)
        values = [leaf for leaf in pytree.tree_leaves((args, kwargs), is_value) if is_value(leaf)]
        if not values:
            return target(*args, **kwargs)
        if name in ops.CONSTANT - ops.NUMBER_TESTS or example is None:
            return example
        keeps_order = isinstance(values[0], Squashed) and name in ops.COPIES - {"copy"} | {"log"}
        for value in values[keeps_order:]:
            if not isinstance(value, Value):
                raise value if isinstance(value, NoBound) else NoBound(value.name)
        first = example[0] if isinstance(example, tuple | list) else example
        if name not in _RULES and not keeps_order:
            raise NoBound(name)
        if not first.is_floating_point():
            raise NoBound(ops.CAST)
        if torch.finfo(first.dtype).eps > torch.finfo(self.like.dtype).eps:
            raise NoBound(f"a cast to {str(first.dtype).removeprefix('torch.')}")
        return values[0] if keeps_order else _RULES[name](self, *args, **kwargs)

    def finish(self, out: Any, classes: bool) -> Network:
        """The network that ends in `out`; with `classes`, before a last softmax or sigmoid."""
        if isinstance(out, Squashed) and classes:
            return Network(self.nodes, squashed=True).pruned(out.scores.node)
        if not isinstance(out, Value):
            raise NoBound(out.name if isinstance(out, Squashed) else "a constant output")
        last = self.nodes[out.node]
        # Of two large scores a sigmoid loses the order, so only a single one is read before it.
        single = classes and out.shape.numel() == 1
        if single and isinstance(last, Nonlinear) and last.activation == Curve(torch.sigmoid):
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
        """A new node: the sum of maps of values, plus an offset that may broadcast."""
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
        if not maps:
            raise self.refuse()
        return self.affine(maps, sum(constants) if constants else None, shape)

    def activate(self, x: Value, activation: Activation) -> Value:
        return self.add(Nonlinear(x.node, activation, picture_shape(x.shape)), x.shape)

    def convolve(
        self, x: Value, weight: Tensor, shape: Sequence[int], *more: Any, **given: Any
    ) -> Value:
        source, result = picture_shape(x.shape), picture_shape(torch.Size(shape))
        assert source and result
        one = Convolution(weight.to(self.like), source, result, *more)
        return self.affine([(x, one)], given.get("offset"), shape)

    def scaled(self, at: int) -> tuple[int, float, float]:
        """The earliest node of which this one is a multiple plus a number, and those two.

        It stops at numbers that are not moderate, since their rounding would be lost from sight.
        """
        match self.nodes[at]:
            case Affine([(source, Scale(float(factor)))], shift) if shift is None or not shift.ndim:
                root, gain, bias = self.scaled(source)
                gain, bias = factor * gain, factor * bias + float(shift or 0)
                if 1 / MODERATE <= abs(gain) <= MODERATE and abs(bias) <= MODERATE:
                    return root, gain, bias
        return at, 1.0, 0.0
