"""From what a model returns to scores that a search can follow.

A softmax or a sigmoid keeps the model's decisions but flattens its margins, down to nothing when it
saturates. The search therefore reads the values that went into it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Call = Callable[[Tensor], Tensor]
_NAMES = ("softmax", "sigmoid", "exp", "tanh", "softplus", "relu", "argmax", "round", "clamp")
_SQUASHES = {
    getattr(home, name) for name in _NAMES for home in (torch, Tensor, F) if hasattr(home, name)
}


class _Squashes(TorchFunctionMode):
    """Passes the input of each squashing function that has `count` rows through `visit`."""

    def __init__(self, count: int, visit: Callable[[int, Tensor], Tensor]) -> None:
        super().__init__()
        self.count, self.visit, self.seen = count, visit, 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _SQUASHES and args and args[0].ndim == 2 and len(args[0]) == self.count:
            self.seen += 1
            args = (self.visit(self.seen, args[0]), *args[1:])
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class Readout:
    """How to get the search's scores."""

    #: Which squashing function's input they are, counting from 1; or 0 for the model's output.
    squash: int = 0
    #: Whether to take logarithms: for probabilities from an ensemble, or from TorchScript.
    log: bool = False

    def __call__(self, call: Call, x: Tensor) -> tuple[Tensor, Tensor]:
        """The model's output, and the scores."""
        if self.squash:
            out, inputs = _record(call, x)
            return out, inputs[self.squash - 1].to(out.dtype)
        out = call(x)
        return out, out.clamp(min=torch.finfo(out.dtype).tiny).log() if self.log else out


def _record(call: Call, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    inputs: list[Tensor] = []

    def keep(_: int, z: Tensor) -> Tensor:
        inputs.append(z.clone())
        return z

    with _Squashes(len(x), keep):
        return call(x), inputs


def find_readout(call: Call, x: Tensor) -> Readout:
    """The readout for a model, from a few inputs."""
    out, inputs = _record(call, x)
    for number, z in enumerate(inputs, 1):
        if z.shape == out.shape and z.is_floating_point() and _decides(call, x, number, z):
            return Readout(squash=number)
    return Readout(log=bool((out >= 0).all() and ((out.sum(1) - 1).abs() < 0.02).all()))


def _decides(call: Call, x: Tensor, number: int, z: Tensor) -> bool:
    """Whether the model picks the largest of these values, whatever is put in their place."""
    generator = torch.Generator().manual_seed(0)
    for spread in (1.0, 0.1, 0.02, 0.02, 0.02, 0.02):
        winners = torch.randint(z.shape[1], (len(z),), generator=generator)
        fake = (0.3 + spread * F.one_hot(winners, z.shape[1])).to(z)
        with _Squashes(len(x), lambda n, real, fake=fake: fake if n == number else real):  # type: ignore[misc]
            out = call(x).cpu()
        top = out.gather(1, winners[:, None])
        if (out > top).any() or (spread == 1 and (out == top).all(1).any()):
            return False
    return True
