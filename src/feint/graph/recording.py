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

    Returns None if the model is random, reads its input's values in Python, changes its own state,
    or differs from the replay, as it may if it writes to a view.
    """
    activations = ops.ACTIVATIONS - {"prelu"} if channels_last else ()
    with suppress(Exception):  # the user's code may raise anything
        if is_steady(lambda: [forward(x.clone()).double().cpu().numpy()]) and not reads_values(
            forward, x
        ):
            small, large = (_nodes(forward, x[torch.arange(n) % len(x)]) for n in TRACED_SIZES)
            replay = Replay(small, large, activations)
            return replay if replay.agrees(lambda batch: [forward(batch.clone())], x) else None
    return None


def _call_again(
    function: Any, structure: Any, result: int, *tensors: Tensor, leaves: tuple[Any, ...]
) -> Tensor:
    given = iter(tensors)
    args, kwargs = structure.unflatten([next(given) if one is _TENSOR else one for one in leaves])
    out = function(*args, **kwargs)
    return out if isinstance(out, Tensor) else pytree.tree_leaves(out)[result]


def _on_copy(function: Any, first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The result of a call that writes to its first argument, which is left as it was."""
    function(first := first.clone(), *args, **kwargs)
    return first


def _nodes(forward: Forward, x: Tensor) -> list[Node]:
    """The result of one pass, as a node."""
    known = {id(x): (x, Node(INPUT))}  # holding a tensor keeps its id unique

    def node(tensor: Tensor) -> Node:
        if id(tensor) not in known:
            known[id(tensor)] = tensor, Node(CONSTANT, value=tensor.detach())
        return known[id(tensor)][1]

    def is_held(tensor: Tensor) -> bool:
        """Whether it is, or is a view of, a tensor that this pass did not make."""
        return node(tensor if tensor._base is None else tensor._base).name == CONSTANT

    def note(call: Call) -> Any:
        if "out" in call.kwargs or (call.writes and is_held(call.input)):
            raise ValueError("the model may change its own state")
        out = call.run()
        given, structure = pytree.tree_flatten((tuple(call.args), call.kwargs))
        if not call.tensors and any(isinstance(one, np.ndarray) for one in given):
            return out  # a constant
        inputs = [node(one) for one in given if isinstance(one, Tensor)]
        params = {"leaves": tuple(_TENSOR if isinstance(one, Tensor) else one for one in given)}
        function = partial(_on_copy, call.func) if call.writes else call.func
        for at, result in enumerate([call.input] if call.writes else pytree.tree_leaves(out)):
            # A conversion that has nothing to do returns a tensor that is known.
            if isinstance(result, Tensor) and (call.writes or id(result) not in known):
                rule = partial(_call_again, function, structure, at)
                known[id(result)] = result, Node(call.name, inputs, params, rule)
        return out

    with Intercept(None, note):
        out = forward(x)
    return [node(out)]
