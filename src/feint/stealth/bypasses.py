"""Layers whose values go on without passing through a nonlinear function's first argument.

A ReLU can be written as `(z + |z|) / 2`, or as `maximum(scores, z)`. Holding the function's input
does not hold such a unit; holding the layer's output does.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from feint.graph.intercept import Call


class Bypasses:
    """Follows each layer's output, by the layer's number, through one forward pass."""

    def __init__(self) -> None:
        #: For each tensor, the layers that reach it with no activation on the way.
        self._sources = WeakTensorKeyDictionary()
        #: The layers that reach a nonlinear function, and those that get past all of them.
        self.activated: set[int] = set()
        self.bypassing: set[int] = set()

    def _layers(self, tensors: Iterable[Tensor]) -> set[int]:
        return {layer for tensor in tensors for layer in self._sources.get(tensor, ())}

    def see(self, call: Call, out: Any, activation: bool, layer: int | None) -> None:
        """Note a call, which may be a nonlinear function or a layer."""
        layers = self._layers(call.tensors)
        if activation:
            self.activated |= layers
            layers = self._layers(tensor for tensor in call.tensors if tensor is not call.input)
        elif layer is not None:
            self.bypassing |= layers
            layers = {layer}
        for part in out if isinstance(out, tuple | list) else [out]:
            if isinstance(part, Tensor):
                self._sources[part] = layers

    def end(self, output: Tensor) -> None:
        """Note the model's output."""
        self.bypassing |= self._layers([output])
