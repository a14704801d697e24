"""Finds the logits behind a model's output, for attacks to follow.

A softmax or a sigmoid keeps the model's decisions but flattens its margins, down to nothing when it
saturates, and a top-k mask hides the other scores. Attacks read the values that went into them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.graph import ops
from feint.graph.intercept import Intercept
from feint.graph.tracing import Form, trace

Forward = Callable[[Tensor], Tensor]
_ACTIVATIONS = {"softmax", "sigmoid", "exp", "tanh", "softplus", "relu", "argmax", "round", "clamp"}
_ACTIVATIONS |= {"log_softmax"}
_LAYERS = {"linear", "addmm", "matmul"}
#: Probabilities add up to 1 within this, even in half precision.
_SUM_TOLERANCE = 0.02
#: Trial logits all equal this, but for one that leads by each of these margins in turn.
_TRIAL_LOGIT, _TRIAL_MARGINS = 0.3, (1.0, 0.1, 0.02, 0.02, 0.02, 0.02)


def _tap_logits(rows: int, layers: bool, visit: Callable[[int, Tensor], Tensor]) -> Intercept:
    """Passes each tensor that may be the logits through `visit`, with its number from 1.

    Those are the inputs of activation functions or, with `layers`, the outputs of linear layers.
    """
    numbers = itertools.count(1)

    def tap(z: Tensor) -> Tensor:
        return visit(next(numbers), z) if z.ndim in (1, 2) and len(z) == rows else z

    if layers:
        return Intercept(_LAYERS, lambda call: tap(call.run()))
    return Intercept(_ACTIVATIONS, lambda call: call.run(tap(call.input)))


@dataclass(frozen=True)
class Readout:
    """Where in a forward pass to read the scores (batch × classes) that attacks follow."""

    #: Which activation function's input they are, counting from 1; or 0 for the model's output.
    squash: int = 0
    #: Whether to take logarithms: for probabilities from an ensemble, or from TorchScript.
    log: bool = False
    #: For one output that stands for two classes, the value above which it means the second.
    threshold: float | None = None
    #: If true, `squash` counts layers of weights, and the scores are that layer's output.
    layers: bool = False
    #: Whether each output is a probability of its own, so that the scores are their logits.
    sigmoid: bool = False

    def replacing(self, call: Forward, x: Tensor, scores: Tensor) -> Tensor:
        """The model's output when `scores` are put in place of its own."""

        def replace(number: int, own: Tensor) -> Tensor:
            if number != self.squash:
                return own
            return scores.detach().requires_grad_(own.requires_grad).clone()

        with _tap_logits(len(x), self.layers, replace):
            return call(x)

    def __call__(self, call: Forward, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, whose argmax is the prediction, and the scores: each batch × classes."""
        out, inputs = _record(call, x, self.layers) if self.squash else (call(x), [])
        if self.threshold is not None:
            out = torch.cat([2 * self.threshold - out, out], 1)
        if self.squash:
            z = inputs[self.squash - 1].reshape(len(x), -1).to(out.dtype)
            return out, z if self.threshold is None else torch.cat([-z, z], 1)
        if self.sigmoid and self.log:
            tiny = torch.finfo(out.dtype).tiny
            return out, out.clamp(min=tiny).log() - (1 - out).clamp(min=tiny).log()
        return out, out.clamp(min=torch.finfo(out.dtype).tiny).log() if self.log else out


def _record(call: Forward, x: Tensor, layers: bool = False) -> tuple[Tensor, list[Tensor]]:
    inputs: list[Tensor] = []

    def keep(_: int, z: Tensor) -> Tensor:
        inputs.append(z.clone())
        return z

    with _tap_logits(len(x), layers, keep):
        return call(x), inputs


def are_probabilities(out: Tensor) -> bool:
    """Whether each row of `out` (batch × classes) is a probability distribution."""
    return bool(out.min() >= 0 and ((out.sum(1) - 1).abs() < _SUM_TOLERANCE).all())


def find_readout(call: Forward, x: Tensor, inside: bool = True) -> Readout:
    """The readout for a model, from a few inputs. A single output is left as it is."""
    out, inputs = _record(call, x) if inside else (call(x), [])
    if out.shape[1] == 1:
        return Readout()
    return _first_deciding(call, x, out, inputs, False) or Readout(log=are_probabilities(out))


def matching_readout(readout: Readout, call: Forward, similar: Forward, x: Tensor) -> Readout:
    """The readout that takes from a `similar` model what `readout` takes from `call`."""
    if not readout.squash:
        return readout
    own = _record(call, x, readout.layers)[1][readout.squash - 1]
    tapped = enumerate(_record(similar, x, readout.layers)[1], 1)
    apart = {number: float((z - own).norm()) for number, z in tapped if z.shape == own.shape}
    return replace(readout, squash=min(apart, key=apart.__getitem__, default=0))


def layer_readout(call: Forward, x: Tensor) -> Readout | None:
    """The readout from a layer whose largest output is the model's answer, if there is one."""
    return _first_deciding(call, x, *_record(call, x, True), True)


def _first_deciding(
    call: Forward, x: Tensor, out: Tensor, tapped: list[Tensor], layers: bool
) -> Readout | None:
    for number, z in enumerate(tapped, 1):
        readout = Readout(squash=number, layers=layers)
        if z.shape == out.shape and z.is_floating_point() and _decides(call, x, readout, z):
            return readout
    return None


def two_class_readout(call: Forward, x: Tensor, seen: Tensor, inside: bool = True) -> Readout:
    """The readout for a single logit or probability. `seen` (N × 1) are outputs on the data."""
    out, inputs = _record(call, x) if inside else (seen, [])
    for number, z in enumerate(inputs, 1):
        if z.numel() == len(x) and torch.allclose(z.reshape_as(out).sigmoid().to(out), out):
            return Readout(squash=number, threshold=0.5)
    shares = bool(((seen >= 0) & (seen <= 1)).all())
    return Readout(log=shares, threshold=0.5 if shares else 0.0)


def multilabel_readout(call: Forward, x: Tensor, seen: Tensor, inside: bool = True) -> Readout:
    """The readout for a logit or a probability for each label. `seen` are outputs on the data."""
    if not ((seen >= 0) & (seen <= 1)).all():
        return Readout()
    if inside:
        out, inputs = _record(call, x)
        for number, z in enumerate(inputs, 1):
            readout = Readout(squash=number, sigmoid=True)
            if (
                z.numel() == out.numel()
                and z.is_floating_point()
                and _squashes(call, x, readout, z)
            ):
                return readout
        # A layer's outputs may lie between 0 and 1 by chance.
        if any(z.shape == out.shape and z.to(out).equal(out) for z in _record(call, x, True)[1]):
            return Readout()
    return Readout(log=True, sigmoid=True)


def _squashes(call: Forward, x: Tensor, readout: Readout, z: Tensor) -> bool:
    """Whether the output is the sigmoid of `z`, and the model does nothing more to it."""
    fake = torch.randn(z.shape, generator=torch.Generator().manual_seed(0)).to(z)

    def in_place_of_sigmoid(values: Tensor) -> list[Tensor]:
        with Intercept({"sigmoid"}, lambda one: values if one.input.equal(z) else one.run()):
            return [call(x)]

    (out,) = in_place_of_sigmoid(fake.clone())
    if not out.equal(fake.reshape_as(out).to(out)):
        return False
    (after,) = trace(in_place_of_sigmoid, fake)
    (beside,) = trace(lambda batch: [readout.replacing(call, batch, z)], x)
    # The trace calls half precision not linear, and cannot follow values that leave PyTorch.
    copied = after.form == Form.AFFINE or (z.element_size() < 4 and not after.blind)
    return copied and (not beside.form or beside.blind == {ops.ESCAPE})


def _decides(call: Forward, x: Tensor, readout: Readout, z: Tensor) -> bool:
    """Whether the model picks the largest of these values, whatever is put in their place."""
    generator = torch.Generator().manual_seed(0)
    for margin in _TRIAL_MARGINS:
        winners = torch.randint(z.shape[1], (len(z),), generator=generator)
        fake = (_TRIAL_LOGIT + margin * F.one_hot(winners, z.shape[1])).to(z)
        out = readout.replacing(call, x, fake).cpu()
        top = out.gather(1, winners[:, None])
        if (out > top).any() or (margin == 1 and (out == top).all(1).any()):
            return False
    return True
