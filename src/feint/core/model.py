"""The Model: inputs in the user's own units to one score for each class."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from feint.core.errors import FeintError, brief, explained, out_of_memory, shape_text
from feint.core.readout import Readout

Prepare = Callable[[Tensor], Tensor]


@dataclass
class Cost:
    """Work done. A pass is one input through the model, forward or backward."""

    forward: int = 0
    backward: int = 0
    seconds: float = 0.0

    @property
    def passes(self) -> int:
        return self.forward + self.backward


@dataclass
class Model:
    """A module, with what it takes to call it and the count of the calls."""

    module: nn.Module
    device: torch.device
    #: The precision that the module computes in.
    dtype: torch.dtype
    readout: Readout = field(default_factory=Readout)
    #: Steps before the module: another order of axes, then `(x - mean) / std`.
    layout: Prepare | None = None
    #: What an input passes through before those, such as a room.
    medium: Prepare | None = field(default=None, kw_only=True)
    normalise: Prepare | None = None
    #: Which of several tensors in the module's output holds the scores, and of how many.
    pick: int = 0
    choices: int = 1
    #: The fewest and the most inputs that it takes at once.
    least: int = 1
    most: int | None = None
    #: For a random module, the number of calls that scores are averaged over.
    draws: int = 1
    #: False for a module that fails when gradients are asked for, as one that calls NumPy does.
    differentiable: bool = True
    #: False if only its outputs may be read, as by an attacker outside it.
    inside: bool = True
    #: For a module that returns class numbers, how many there are; and whether it is one.
    label_count: Callable[[], int] | None = None
    gives_labels: bool = False
    cost: Cost = field(default_factory=Cost)

    @property
    def point_dtype(self) -> torch.dtype:
        """The precision of inputs and scores outside the module: float32 at the least."""
        return torch.promote_types(self.dtype, torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        """The scores that a search follows, from one call."""
        return self.read(x)[1]

    def output(self, x: Tensor) -> Tensor:
        """What the module returns, which alone decides whether it is fooled."""
        return self.read(x)[0]

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Both, for a batch of any size."""
        if self.most is not None and len(x) > self.most:
            outputs, scores = zip(*map(self.read, x.split(self.most)), strict=True)
            return torch.cat(outputs), torch.cat(scores)
        if len(x) >= self.least:
            return self.readout(self.raw, x)
        padded = torch.cat([x, x[:1].detach().expand(self.least - len(x), *x.shape[1:])])
        output, score = self.readout(self.raw, padded)
        return output[: len(x)], score[: len(x)]

    def prepared(self, x: Tensor) -> Tensor:
        """Inputs as the module gets them: a copy, since some models write to theirs."""
        for step in filter(None, (self.medium, self.layout, self.normalise)):
            x = step(x)
        return x.to(self.dtype, copy=True)

    def returned(self, x: Tensor) -> Any:
        """Whatever the module returns."""
        try:
            out = self.module(self.prepared(x))
        except (Exception, SystemExit) as error:
            if out_of_memory(error) or isinstance(error, FeintError):
                raise
            raise FeintError(
                f"The model failed on inputs of shape {shape_text(x.shape[1:])} ({brief(error)}); "
                "give it data of the size and channel order that it was trained on."
            ) from error
        self.cost.forward += len(x)
        return out

    def raw(self, x: Tensor) -> Tensor:
        """The module's scores as they are, a row for each input."""
        out = self.returned(x)
        if not (found := score_tensors(out, len(x))):
            what = (
                f"shape {tuple(out.shape)}"
                if isinstance(out, Tensor)
                else f"a {type(out).__name__}"
            )
            raise FeintError(
                f"The model returned {what} for {len(x)} inputs; it must return one row for each "
                "input, with a score for each class. For other models, give --task."
            )
        scores, self.choices = found[self.pick].reshape(len(x), -1), len(found)
        if self.label_count and scores.shape[1] == 1 and not scores.is_floating_point():
            count, self.gives_labels = self.label_count(), True
            if (odd := (scores < 0) | (scores >= count)).any():
                raise unknown_label(int(scores[odd][0]))
            scores = torch.zeros(len(x), count, device=x.device).scatter_(
                1, scores.long().to(x.device), 1
            )
        self.gives_labels |= getattr(self.module, "gives_labels", False)
        return scores.to(self.point_dtype)


def unknown_label(label: object) -> FeintError:
    return FeintError(
        f"The model gave the label {label}, which is not in the data; list all of its classes "
        "with --classes."
    )


def score_tensors(out: Any, rows: int) -> list[Tensor]:
    """The tensors in a module's output that could be its scores."""
    if isinstance(out, Tensor):
        out = out[None] if rows == 1 and (not out.ndim or len(out) > 1 == out.ndim) else out
        fits = out.ndim and len(out) == rows and out[0].numel() in (1, *out.shape[1:2])
        return [out] if fits else []
    logits = out.get("logits") if isinstance(out, Mapping) else getattr(out, "logits", None)
    if logits is not None:
        return score_tensors(logits, rows)
    parts = (
        out.values() if isinstance(out, Mapping) else out if isinstance(out, tuple | list) else []
    )
    found = [tensor for part in parts for tensor in score_tensors(part, rows)]
    return [tensor for tensor in found if tensor.is_floating_point()]


def pick_device(name: str | torch.device | None, module: nn.Module) -> torch.device:
    """The named device; by default the module's own, and for "auto" a GPU if there is one."""
    if name is None:
        return next((t.device for t in _tensors(module)), torch.device("cpu"))
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    with explained(f"--device {name} cannot be used", "choose cpu, or cuda with a GPU"):
        return torch.zeros(1, device=name).device


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


@contextmanager
def borrow(
    module: nn.Module, device: torch.device, normalise: Prepare | None = None
) -> Iterator[Model]:
    """The user's module in evaluation mode, with its modes and buffers put back afterwards."""
    parts = list(module.modules())
    weights = [t for part in parts for t in part._parameters.values() if t is not None]
    held = [
        (part, *item) for part in parts for item in part._buffers.items() if item[1] is not None
    ]
    tensors: list[Any] = [*weights, *(buffer for _, _, buffer in held)]
    if any(t.device != device for t in tensors):
        with explained(f"The model could not be copied to {device}", "move it there yourself"):
            module = copy.deepcopy(module).to(device)
        parts, held = [], []
    modes = [(part, part.training) for part in parts]
    buffers: list[Any] = [(*item, cast(Tensor, item[2]).detach().clone()) for item in held]
    # Where precisions are mixed, the first weights are the ones that the input meets.
    dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)
    try:
        if not parts or any(training for _, training in modes):
            module.eval()
        yield Model(module, device, dtype, normalise=normalise)
    finally:
        for part, training in modes:
            if part.training != training:
                part.training = training
        for part, name, buffer, value in buffers:
            if getattr(part, name) is not buffer:
                setattr(part, name, buffer)
            if not torch.equal(buffer, value):
                buffer.data = value
