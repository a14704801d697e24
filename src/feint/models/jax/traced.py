"""What is known of a JAX function once it has been traced for one shape of input."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from feint.graph import ops
from feint.graph.replay import TRACED_SIZES, Node, Replay, in_order, is_steady
from feint.models.jax import nodes
from feint.models.jax.compiled import Compiled
from feint.models.jax.primitives import ACTIVATIONS, FOLLOWED, torch_dtype


class Traced:
    """Gives the function's output for a batch of any size, as tensors that have gradients."""

    def __init__(self, function: Callable[[Any], Any], x: Tensor, out: Any) -> None:
        """`out` is what the function returned for the batch `x`. Raises if it cannot be traced."""
        dtype = jax.dtypes.canonicalize_dtype(np.float64 if x.dtype == torch.float64 else "float32")
        leaves, self._structure = jax.tree.flatten(out)
        self._dtype, self._real = torch_dtype(dtype), [nodes.is_real(leaf) for leaf in leaves]

        def reals(batch: Any) -> list[Any]:
            found = jax.tree.leaves(function(batch))
            return [leaf.astype(dtype) for leaf in found if nodes.is_real(leaf)]

        shapes = (jax.ShapeDtypeStruct((size, *x.shape[1:]), dtype) for size in TRACED_SIZES)
        small, large = (nodes.read(jax.make_jaxpr(reals)(shape)) for shape in shapes)
        x = x.detach().to(self._dtype)
        self._nodes, self._compiled = in_order(small), Compiled(reals, x)
        #: The function rebuilt in PyTorch, with the gradient of its arithmetic whatever
        #: `stop_gradient` or a custom derivative says. Without one, its gradients are JAX's own.
        self.replay: Replay | None = None
        with suppress(Exception):  # whatever stops it from being rebuilt, JAX still runs it
            replay = Replay(small, large, _channels_last(self._nodes))
            if replay.agrees(self._compiled, x):
                self.replay = replay

    def __call__(self, x: Tensor, original: bool = False) -> Any:
        """The output for `x` (batch × ...); from JAX itself if the `original` is asked for."""
        run = self._compiled if original or self.replay is None else self.replay
        found = iter(run(x.to(self._dtype)))
        return self._structure.unflatten([next(found) if real else None for real in self._real])

    def hidden_steps(self) -> frozenset[str]:
        """The steps that may hide a gradient, and that only JAX runs, out of the search's sight."""
        return frozenset(() if self.replay else _blind(self._nodes))

    def weights(self) -> list[Tensor]:
        """Every constant of the function."""
        return [node.value for node in self._nodes if node.value is not None]

    def code(self) -> Iterator[str]:
        """Its steps as text, which is the same in every process."""
        at = {node: index for index, node in enumerate(self._nodes)}
        for node in self._nodes:
            params = {name: value for name, value in node.params.items() if _is_plain(value)}
            yield f"{node.name} {[at[one] for one in node.inputs]} {sorted(params.items())}"


def trace(
    function: Callable[[Any], Any], x: Tensor, out: Any, again: Callable[[], Any]
) -> Traced | None:
    """The function as `Traced`; or None if it is no JAX function, is random or cannot be traced.

    `out` is what it returned for the batch `x`, and `again` repeats that call.
    """
    leaves = jax.tree.leaves(out)
    if not all(isinstance(leaf, jax.Array) for leaf in leaves) or not any(
        map(nodes.is_real, leaves)
    ):
        return None
    if not is_steady(lambda: [np.asarray(leaf) for leaf in jax.tree.leaves(again())]):
        return None  # tracing it would also leave a tracer in the key that it stores
    with suppress(Exception):  # the user's code may raise anything on a tracer
        return Traced(function, x, out)
    return None


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | np.integer | np.dtype)


def _blind(order: Sequence[Node]) -> Iterator[str]:
    """The names of the steps that read real numbers from the input, and may hide a gradient."""
    for node in order:
        if not any(one.varies and one.real for one in node.inputs):
            continue
        if node.name == "convert_element_type" and not node.real:
            yield ops.CAST
        elif node.name not in FOLLOWED and nodes.peak_of(node) is None:
            yield node.name


def _channels_last(order: Sequence[Node]) -> set[str]:
    """The activations, unless a convolution puts its channels first."""
    layouts = (node.params.get("dimension_numbers") for node in order)
    first = any(getattr(layout, "out_spec", (0, -1))[1] == 1 for layout in layouts)
    return set() if first else ACTIVATIONS.keys() - {"logaddexp"}
