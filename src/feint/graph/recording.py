"""Records the PyTorch functions that a model calls, to replay them without the Python between."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from feint.graph import ops
from feint.graph.intercept import Call, Intercept
from feint.graph.replay import CONSTANT, INPUT, TRACED_SIZES, Node, Replay, is_steady
from feint.graph.tracing import reads_values

Forward = Callable[[Tensor], Any]
#: Stands for a tensor among the arguments of a call.
_TENSOR = object()


@torch.no_grad()
def record(forward: Forward, x: Tensor, channels_last: bool) -> Replay | None:
    """A checked replay of a model that returns one tensor, for inputs like the batch `x`.

    Returns None if the model is random, reads its input's values in Python, changes a tensor in
    place, or differs from the replay.
    """
    activations = ops.ACTIVATIONS - {"prelu"} if channels_last else ()
    with suppress(Exception):  # the user's code may raise anything
        if is_steady(lambda: [forward(x).double().cpu().numpy()]) and not reads_values(forward, x):
            small, large = (_nodes(forward, x[torch.arange(n) % len(x)]) for n in TRACED_SIZES)
            replay = Replay(small, large, activations)
            return replay if replay.agrees(lambda batch: [forward(batch)], x) else None
    return None


def _call_again(
    function: Any, structure: Any, result: int | None, *tensors: Tensor, leaves: tuple[Any, ...]
) -> Tensor:
    given = iter(tensors)
    args, kwargs = structure.unflatten([next(given) if one is _TENSOR else one for one in leaves])
    out = function(*args, **kwargs)
    return out if result is None else pytree.tree_leaves(out)[result]


def _nodes(forward: Forward, x: Tensor) -> list[Node]:
    """The result of one pass, as a node."""
    known = {id(x): (x, Node(INPUT))}  # holding a tensor keeps its id unique

    def node(tensor: Tensor) -> Node:
        if id(tensor) not in known:
            known[id(tensor)] = tensor, Node(CONSTANT, value=tensor.detach())
        return known[id(tensor)][1]

    def note(call: Call) -> Any:
        if call.writes or "out" in call.kwargs:
            raise ValueError("the model changes a tensor in place")
        out = call.run()
        given, structure = pytree.tree_flatten((tuple(call.args), call.kwargs))
        if not call.tensors and any(isinstance(one, np.ndarray) for one in given):
            return out  # a constant
        for at, result in enumerate(pytree.tree_leaves(out)):
            if isinstance(result, Tensor) and id(result) not in known:
                inputs = [node(one) for one in given if isinstance(one, Tensor)]
                if id(result) in known:  # as from a conversion that had nothing to do
                    continue
                leaves = tuple(_TENSOR if isinstance(one, Tensor) else one for one in given)
                rule = partial(_call_again, call.func, structure, None if result is out else at)
                known[id(result)] = result, Node(call.name, inputs, {"leaves": leaves}, rule)
        return out

    with Intercept(None, note):
        out = forward(x)
    return [node(out)]
