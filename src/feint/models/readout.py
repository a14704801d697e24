"""From what a model returns to scores that a search can follow.

A softmax or a sigmoid keeps the model's decisions but flattens its margins, down to nothing when it
saturates, and a mask hides all scores but the top ones. The search therefore reads the values that
went into them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.graph.intercept import Intercept

Forward = Callable[[Tensor], Tensor]
_SQUASHES = {"softmax", "sigmoid", "exp", "tanh", "softplus", "relu", "argmax", "round", "clamp"}
_SQUASHES |= {"log_softmax"}
_LAYERS = {"linear", "addmm", "matmul"}


def _taps(rows: int, layers: bool, visit: Callable[[int, Tensor], Tensor]) -> Intercept:
    """Passes what may be scores, counted from 1, through `visit`.

    Those are the inputs of squashing functions, or else the outputs of `layers` of weights.
    """
    numbers = itertools.count(1)

    def tap(z: Tensor) -> Tensor:
        return visit(next(numbers), z) if z.ndim in (1, 2) and len(z) == rows else z

    if layers:
        return Intercept(_LAYERS, lambda call: tap(call.run()))
    return Intercept(_SQUASHES, lambda call: call.run(tap(call.input)))


@dataclass(frozen=True)
class Readout:
    """How to get the search's scores."""

    #: Which squashing function's input they are, counting from 1; or 0 for the model's output.
    squash: int = 0
    #: Whether to take logarithms: for probabilities from an ensemble, or from TorchScript.
    log: bool = False
    #: For one output that stands for two classes, the value above which it means the second.
    threshold: float | None = None
    #: If true, `squash` counts layers of weights, and the scores are that layer's output.
    layers: bool = False

    def replacing(self, call: Forward, x: Tensor, scores: Tensor) -> Tensor:
        """The model's output when `scores` are put in place of its own."""

        def replace(number: int, own: Tensor) -> Tensor:
            if number != self.squash:
                return own
            return scores.detach().requires_grad_(own.requires_grad).clone()

        with _taps(len(x), self.layers, replace):
            return call(x)

    def __call__(self, call: Forward, x: Tensor) -> tuple[Tensor, Tensor]:
        """Values whose largest is the model's answer, and the scores."""
        out, inputs = _record(call, x, self.layers) if self.squash else (call(x), [])
        if self.threshold is not None:
            out = torch.cat([2 * self.threshold - out, out], 1)
        if self.squash:
            z = inputs[self.squash - 1].reshape(len(x), -1).to(out.dtype)
            return out, z if self.threshold is None else torch.cat([-z, z], 1)
        return out, out.clamp(min=torch.finfo(out.dtype).tiny).log() if self.log else out


def _record(call: Forward, x: Tensor, layers: bool = False) -> tuple[Tensor, list[Tensor]]:
    inputs: list[Tensor] = []

    def keep(_: int, z: Tensor) -> Tensor:
        inputs.append(z.clone())
        return z

    with _taps(len(x), layers, keep):
        return call(x), inputs


def are_shares(out: Tensor) -> bool:
    """Whether these outputs are probabilities."""
    return bool(out.min() >= 0 and ((out.sum(1) - 1).abs() < 0.02).all())


def find_readout(call: Forward, x: Tensor, inside: bool = True) -> Readout:
    """The readout for a model, from a few inputs. A single output is left as it is."""
    out, inputs = _record(call, x) if inside else (call(x), [])
    if out.shape[1] == 1:
        return Readout()
    return _deciding(call, x, out, inputs, False) or Readout(log=are_shares(out))


def layer_readout(call: Forward, x: Tensor) -> Readout | None:
    """The readout from a layer whose largest output is the model's answer, if there is one."""
    return _deciding(call, x, *_record(call, x, True), True)


def _deciding(
    call: Forward, x: Tensor, out: Tensor, tapped: list[Tensor], layers: bool
) -> Readout | None:
    for number, z in enumerate(tapped, 1):
        readout = Readout(squash=number, layers=layers)
        if z.shape == out.shape and z.is_floating_point() and _decides(call, x, readout, z):
            return readout
    return None


def two_class_readout(call: Forward, x: Tensor, seen: Tensor, inside: bool = True) -> Readout:
    """The readout for one logit or one probability, of which `seen` are many examples."""
    out, inputs = _record(call, x) if inside else (seen, [])
    for number, z in enumerate(inputs, 1):
        if z.numel() == len(x) and torch.allclose(z.reshape_as(out).sigmoid().to(out), out):
            return Readout(squash=number, threshold=0.5)
    shares = bool(((seen >= 0) & (seen <= 1)).all())
    return Readout(log=shares, threshold=0.5 if shares else 0.0)


def _decides(call: Forward, x: Tensor, readout: Readout, z: Tensor) -> bool:
    """Whether the model picks the largest of these values, whatever is put in their place."""
    generator = torch.Generator().manual_seed(0)
    for spread in (1.0, 0.1, 0.02, 0.02, 0.02, 0.02):
        winners = torch.randint(z.shape[1], (len(z),), generator=generator)
        fake = (0.3 + spread * F.one_hot(winners, z.shape[1])).to(z)
        out = readout.replacing(call, x, fake).cpu()
        top = out.gather(1, winners[:, None])
        if (out > top).any() or (spread == 1 and (out == top).all(1).any()):
            return False
    return True
