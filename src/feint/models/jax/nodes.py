"""A jaxpr as a flat list of nodes, with its calls inlined and its activations recognised."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from jax.extend import core

from feint.graph.replay import CONSTANT, INPUT, Node
from feint.models.jax.primitives import ACTIVATIONS, CALLS, RULES, torch_dtype

_LIBRARY = str(Path(jax.__file__).parent)


def read(program: Any) -> list[Node]:
    """The results of a closed jaxpr of one argument."""
    return _inline(program, [Node(INPUT, varies=True)])


def peak_of(node: Node) -> Node | None:
    """The node whose largest values this one holds, as a softmax subtracts them; or None."""
    while node.name in ("stop_gradient", "broadcast_in_dim", "max", "select_n"):
        varying = [one for one in node.inputs if one.varies and one.real]
        if len(varying) != 1 or (node.name == "max" and not _has_operand(node, -np.inf)):
            return None
        (node,) = varying
    return node if node.name == "reduce_max" else None


def _step(name: str, inputs: list[Node], real: bool = True, /, **params: Any) -> Node:
    varies = any(one.varies for one in inputs)
    return Node(name, inputs, params, RULES.get(name), real=real, varies=varies)


def _constant(value: Any, aval: Any) -> Node:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
        aval = value
    real = is_real(aval)
    array = np.asarray(value)
    array = array.astype(np.float32) if real and array.itemsize < 4 else array  # NumPy's bfloat16
    return Node(CONSTANT, real=real, value=torch.tensor(array).to(torch_dtype(aval.dtype)))


def is_real(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, np.inexact))


def _programs(params: dict[str, Any]) -> Iterator[Any]:
    for value in params.values():
        for one in value if isinstance(value, tuple) else [value]:
            if isinstance(one, core.ClosedJaxpr | core.Jaxpr):
                yield one if isinstance(one, core.ClosedJaxpr) else core.ClosedJaxpr(one, ())


def _inline(program: Any, arguments: Sequence[Node]) -> list[Node]:
    jaxpr = program.jaxpr
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, value in zip(jaxpr.constvars, program.consts, strict=True):
        known[var] = _constant(value, var.aval)

    def node(var: Any) -> Node:
        return _constant(var.val, var.aval) if isinstance(var, core.Literal) else known[var]

    for equation in jaxpr.eqns:
        results = _results(equation, [node(var) for var in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [node(var) for var in jaxpr.outvars]


def _results(equation: Any, inputs: list[Node]) -> list[Node]:
    name, programs = equation.primitive.name, list(_programs(equation.params))
    if name in CALLS:
        function, _, place = (programs[0].jaxpr.debug_info.func_src_info or "").partition(" at ")
        is_jax = place.startswith(_LIBRARY)
        if is_jax and function in ACTIVATIONS and len(equation.outvars) == 1:
            return [_step(function, inputs)]
        results = _inline(programs[0], inputs)
        if is_jax or not name.startswith("custom"):
            return results
        return [_step(name.removesuffix("_call"), [one], one.real) for one in results]
    bodies, varies, results = [], any(one.varies for one in inputs), []
    for body in programs:
        bodies += _inline(body, [Node(INPUT, varies=varies) for _ in body.jaxpr.invars])
    for at, var in enumerate(equation.outvars):
        node = _step(name, inputs, is_real(var.aval), **equation.params, result=at)
        node.bodies = bodies
        results.append(_recognised(node))
    return results


def _has_operand(node: Node, number: float) -> bool:
    """Whether one of the node's inputs is this single number."""
    for one in node.inputs:
        while one.name == "convert_element_type":
            (one,) = one.inputs
        if one.value is not None and not one.value.ndim and one.value == number:
            return True
    return False


def _recognised(node: Node) -> Node:
    """The node as the search knows it, if it ends a ReLU, a test for NaN or a softmax."""
    if not node.varies:
        return node
    varying = [one for one in node.inputs if one.varies]
    if node.name == "max" and node.real and len(varying) == 1 and _has_operand(node, 0):
        return _step("relu", varying)
    if node.name == "ne" and node.inputs[0] is node.inputs[1]:
        return _step("is_nan", node.inputs[:1], False)
    if node.name != "div" or node.inputs[0].name != "exp":
        return node
    powers, spread = node.inputs
    total = spread.inputs[0] if spread.name == "broadcast_in_dim" else spread
    if total.name != "reduce_sum" or total.inputs[0] is not powers or total is spread:
        return node
    (logits,), axes = powers.inputs, total.params["axes"]
    kept = tuple(axis for axis in range(len(spread.params["shape"])) if axis not in axes)
    if len(axes) != 1 or tuple(spread.params["broadcast_dimensions"]) != kept:
        return node
    peak = peak_of(logits.inputs[1]) if logits.name == "sub" else None
    if peak is not None and peak.inputs[0] is logits.inputs[0] and peak.params["axes"] == axes:
        logits = logits.inputs[0]
    return _step("softmax", [logits], axis=axes[0])
