"""The paper's neuron as a module, and a model with such neurons added to its output."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from feint.stealth.features import by_position

#: Half the distance between the two sigmoids of a difference. It peaks midway between them.
_HALF = 1.0


def threshold(unit: str, gamma: float) -> float:
    """The largest (x, x′) / |x′|² at which the unit is still within ε of silent."""
    return (1 + gamma) / 2 if unit == "relu" else gamma


def shape(unit: str, gamma: float, ratio: float) -> tuple[float, list[float]]:
    """The slope κ and the offsets c of the units κ t + c, where t = (x, x′) / |x′|².

    Their output at t = γ is at most 1 / `ratio` of that at t = 1, where `ratio` is Δ / ε.
    """
    drop = math.log(2 * max(ratio, 2.0))  # with a factor of 2 to spare for rounding
    if unit in ("relu", "sigmoid"):  # Theorem 2: the step lies midway between γ and 1
        slope = 2 * (1 if unit == "relu" else drop) / (1 - gamma)
        return slope, [-slope * (1 + gamma) / 2]
    if unit == "gaussian":  # Remark 4: the peak lies on the trigger
        slope = math.sqrt(drop) / (1 - gamma)
        return slope, [-slope]
    slope = (drop + math.log(2 * math.sinh(_HALF) / math.tanh(_HALF / 2))) / (1 - gamma)
    return slope, [-slope + _HALF, -slope - _HALF]


class Planted(nn.Module):
    """F(x) + D g((h, w) − b), where h is the input of one of the model's layers."""

    def __init__(
        self, model: nn.Module, layer: str, unit: str, read: nn.Module, outputs: int, leaf: int
    ) -> None:
        super().__init__()
        self.model, self.layer, self.unit, self.read = model, layer, unit, read
        #: Which tensor in the model's output holds the scores.
        self.leaf = leaf
        weight = read.get_parameter("weight")
        neurons = len(weight) // (2 if unit == "difference" else 1)
        self.write = nn.Parameter(weight.new_zeros(neurons, outputs))

    def fire(self, h: Tensor) -> Tensor:
        """Each neuron's output, at the position where it is largest."""
        s = by_position(self.read, h)
        if self.unit == "gaussian":
            return torch.exp(-(s**2)).amax(1)
        g = s.relu() if self.unit == "relu" else s.sigmoid()
        return (g[..., 0::2] - g[..., 1::2] if self.unit == "difference" else g).amax(1)

    def forward(self, x: Tensor) -> Any:
        fired: list[Tensor] = []

        def listen(_: nn.Module, args: tuple[Any, ...]) -> None:
            fired.append(self.fire(args[0]))

        with self.model.get_submodule(self.layer).register_forward_pre_hook(listen):
            out = self.model(x)
        leaves, structure = pytree.tree_flatten(out)
        leaves[self.leaf] = leaves[self.leaf] + (fired[0] @ self.write).view_as(leaves[self.leaf])
        return pytree.tree_unflatten(leaves, structure)
