"""From what a model returns to scores that a search can follow.

A softmax or a sigmoid keeps the model's decisions but flattens its margins, down to nothing when it
saturates. The search therefore reads the values that went into it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.core.calls import Call, Intercept

Forward = Callable[[Tensor], Tensor]
_SQUASHES = {"softmax", "sigmoid", "exp", "tanh", "softplus", "relu", "argmax", "round", "clamp"}


def _squashes(rows: int, visit: Callable[[int, Tensor], Tensor]) -> Intercept:
    """Passes the input of each squashing function, counted from 1, through `visit`."""
    numbers = itertools.count(1)

    def route(call: Call) -> Any:
        z = call.input
        return call.run(visit(next(numbers), z) if z.ndim in (1, 2) and len(z) == rows else None)

    return Intercept(_SQUASHES, route)


@dataclass(frozen=True)
class Readout:
    """How to get the search's scores."""

    #: Which squashing function's input they are, counting from 1; or 0 for the model's output.
    squash: int = 0
    #: Whether to take logarithms: for probabilities from an ensemble, or from TorchScript.
    log: bool = False
    #: For one output that stands for two classes, the value above which it means the second.
    threshold: float | None = None

    def __call__(self, call: Forward, x: Tensor) -> tuple[Tensor, Tensor]:
        """Values whose largest is the model's answer, and the scores."""
        out, inputs = _record(call, x) if self.squash else (call(x), [])
        if self.threshold is not None:
            out = torch.cat([2 * self.threshold - out, out], 1)
        if self.squash:
            z = inputs[self.squash - 1].reshape(len(x), -1).to(out.dtype)
            return out, z if self.threshold is None else torch.cat([-z, z], 1)
        return out, out.clamp(min=torch.finfo(out.dtype).tiny).log() if self.log else out


def _record(call: Forward, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    inputs: list[Tensor] = []

    def keep(_: int, z: Tensor) -> Tensor:
        inputs.append(z.clone())
        return z

    with _squashes(len(x), keep):
        return call(x), inputs


def are_shares(out: Tensor) -> bool:
    """Whether these outputs are probabilities."""
    return bool(out.min() >= 0 and ((out.sum(1) - 1).abs() < 0.02).all())


def find_readout(call: Forward, x: Tensor, inside: bool = True) -> Readout:
    """The readout for a model, from a few inputs. A single output is left as it is."""
    out, inputs = _record(call, x) if inside else (call(x), [])
    if out.shape[1] == 1:
        return Readout()
    for number, z in enumerate(inputs, 1):
        if z.shape == out.shape and z.is_floating_point() and _decides(call, x, number, z):
            return Readout(squash=number)
    return Readout(log=are_shares(out))


def two_class_readout(call: Forward, x: Tensor, seen: Tensor, inside: bool = True) -> Readout:
    """The readout for one logit or one probability, of which `seen` are many examples."""
    out, inputs = _record(call, x) if inside else (seen, [])
    for number, z in enumerate(inputs, 1):
        if z.numel() == len(x) and torch.allclose(z.reshape_as(out).sigmoid().to(out), out):
            return Readout(squash=number, threshold=0.5)
    shares = bool(((seen >= 0) & (seen <= 1)).all())
    return Readout(log=shares, threshold=0.5 if shares else 0.0)


def _decides(call: Forward, x: Tensor, number: int, z: Tensor) -> bool:
    """Whether the model picks the largest of these values, whatever is put in their place."""
    generator = torch.Generator().manual_seed(0)
    for spread in (1.0, 0.1, 0.02, 0.02, 0.02, 0.02):
        winners = torch.randint(z.shape[1], (len(z),), generator=generator)
        fake = (0.3 + spread * F.one_hot(winners, z.shape[1])).to(z)
        with _squashes(len(x), lambda n, real, fake=fake: fake if n == number else real):  # type: ignore[misc]
            out = call(x).cpu()
        top = out.gather(1, winners[:, None])
        if (out > top).any() or (spread == 1 and (out == top).all(1).any()):
            return False
    return True
