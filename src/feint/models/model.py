"""`Model`: calls a module on inputs in the user's units, and gives scores (batch × classes)."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.deadline import check_deadline
from feint.errors import FeintError, explained, out_of_memory
from feint.graph.replay import Replay
from feint.models import refusals
from feint.models.discovery import reachable
from feint.models.eval_mode import EvalMode
from feint.models.quantised import Quantisation, quantisation_of
from feint.models.readout import Readout
from feint.threats.threat import ThreatModel

Prepare = Callable[[Tensor], Tensor]
#: Devices on which only the module runs, since Feint's own arithmetic needs float64.
NO_FLOAT64 = {"mps"}


@dataclass
class Cost:
    """Work done. A pass is one input through the model, forward or backward."""

    forward: int = 0
    backward: int = 0
    seconds: float = 0.0

    @property
    def passes(self) -> int:
        return self.forward + self.backward


class Rebuildable(nn.Module):
    """A module around a model of another framework, which it may run rebuilt in PyTorch."""

    def replays(self) -> list[Replay]:
        """What runs in the model's place."""
        raise NotImplementedError

    def original(self) -> Callable[[Tensor], Any] | None:
        """The model as its own framework runs it, if `forward` does not."""
        return partial(self, original=True) if self.replays() else None


@dataclass
class Model:
    """A module with its preprocessing, its calling convention and a count of its passes."""

    module: nn.Module
    #: Where inputs, scores and the search's own tensors are.
    device: torch.device
    #: The precision that the module computes in.
    dtype: torch.dtype
    _: KW_ONLY
    # Preprocessing, in this order.
    #: A random threat, such as a room, whose parameters are the inputs as the search changed them.
    medium: ThreatModel | None = None
    #: Another order of axes.
    layout: Prepare | None = None
    #: `(x - mean) / std`.
    normalise: Prepare | None = None

    # How to call the module and read its output, as found by probing it.
    readout: Readout = field(default_factory=Readout)
    #: Which of several tensors in the module's output holds the scores, and of how many.
    pick: int = 0
    choices: int = 1
    #: The smallest and the largest batch that it takes.
    least: int = 1
    most: int | None = None
    #: For a random module, the number of calls that scores are averaged over (EOT).
    draws: int = 1
    #: False for a module that fails when gradients are asked for, as one that calls NumPy does.
    differentiable: bool = True
    #: For a module that returns class numbers, how many there are; and whether it is one.
    label_count: Callable[[], int] | None = None
    returns_labels: bool = False

    #: Whether each row meets other inputs of its own, so that no two rows share a function.
    holds_inputs: bool = False
    #: None unless the module is quantised.
    quantisation: Quantisation | None = None

    #: White-box access. If false, only the module's outputs may be read.
    inside: bool = True
    cost: Cost = field(default_factory=Cost)
    #: Where the module is, if that is not `device`.
    module_device: torch.device | None = None
    eval_mode: EvalMode = field(default_factory=EvalMode)
    #: Gives the user's own model, if `module` turns out to run it rebuilt in PyTorch.
    original: Callable[[], Any] | None = None

    @property
    def input_dtype(self) -> torch.dtype:
        """The precision of inputs and scores outside the module: float32 at the least."""
        return torch.promote_types(self.dtype, torch.float32)

    def on_one_device(self) -> Model:
        """The model with its module on `device`, for work that reads weights or activations."""
        if self.module_device is None:
            return self
        return replace(self, module=_moved(self.module, self.device), module_device=None)

    def __call__(self, x: Tensor) -> Tensor:
        """The scores that attacks follow, such as logits: batch × classes."""
        return self.read(x)[1]

    def output(self, x: Tensor) -> Tensor:
        """The module's output (batch × classes), which alone decides whether it is fooled."""
        return self.read(x)[0]

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the scores, each batch × classes. The batch is split or padded to fit."""
        most = self.least if self.quantisation and self.quantisation.dynamic else self.most
        if most is not None and len(x) > most:
            outputs, scores = zip(*map(self.read, x.split(most)), strict=True)
            return torch.cat(outputs), torch.cat(scores)
        if len(x) >= self.least:
            output, score = self.readout(self.raw, x)
            return output, score.to(x.device)
        padded = torch.cat([x, x[:1].detach().expand(self.least - len(x), *x.shape[1:])])
        output, score = self.read(padded)
        return output[: len(x)], score[: len(x)]

    def judge(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """As `read`, but the output of a rebuilt model is that of its original."""
        output, scores = self.read(x)
        original = self.as_original()
        return output if original is self else original.output(x), scores

    def as_original(self) -> Model:
        """The model as its own framework runs it, for its output alone; itself if not rebuilt."""
        if (original := self.original and self.original()) is None:
            return self
        readout = Readout(threshold=self.readout.threshold)
        return replace(self, module=original, readout=readout, original=None)

    def prepared(self, x: Tensor) -> Tensor:
        """Inputs as the module gets them: a copy, since some models write to theirs."""
        x = x if self.medium is None else self.medium.apply(x, x)
        for step in filter(None, (self.layout, self.normalise)):
            x = step(x)
        x = x.to(self.dtype, copy=True)
        return x if self.module_device is None else x.to(self.module_device)

    def returned(self, x: Tensor) -> Any:
        """Whatever the module returns for `x` (batch × ...), of any type."""
        check_deadline()
        try:
            with self.eval_mode.watching() if self.eval_mode.needs_watching else nullcontext():
                out = self.module(self.prepared(x))
        except (Exception, SystemExit) as error:
            if out_of_memory(error) or isinstance(error, FeintError):
                raise
            raise refusals.failed_call(error, x) from error
        self.cost.forward += len(x)
        return out

    def raw(self, x: Tensor) -> Tensor:
        """The module's output as batch × classes, before the readout. Labels become one-hot."""
        out = self.returned(x)
        if refusals.lists_boxes(out):
            raise refusals.detector()
        if not (found := score_tensors(out, len(x))):
            raise refusals.no_scores(out, x)
        scores, self.choices = found[self.pick], len(found)
        scores = scores if scores.ndim == 2 else scores.reshape(len(x), -1)
        if self.label_count and scores.shape[1] == 1 and not scores.is_floating_point():
            count, self.returns_labels = self.label_count(), True
            if (odd := (scores < 0) | (scores >= count)).any():
                raise unknown_label(int(scores[odd][0]))
            scores = F.one_hot(scores[:, 0].long(), count)
        self.returns_labels |= getattr(self.module, "returns_labels", False)
        return scores.to(x.device).to(self.input_dtype)


def unknown_label(label: object) -> FeintError:
    return FeintError(
        f"The model gave the label {label}, which is not in the data; list all of its classes "
        "with --classes."
    )


def score_tensors(out: Any, rows: int) -> list[Tensor]:
    """The tensors in a module's output that could be its scores for a batch of `rows` inputs."""
    if isinstance(out, Tensor):
        out = out[None] if rows == 1 and (not out.ndim or len(out) > 1 == out.ndim) else out
        fits = out.ndim and len(out) == rows and out.shape[1:].numel() in (1, *out.shape[1:2])
        return [out] if fits else []
    logits = out.get("logits") if isinstance(out, Mapping) else getattr(out, "logits", None)
    if logits is not None:
        return score_tensors(logits, rows)
    out = list(out.values()) if isinstance(out, Mapping) else out
    parts = out if isinstance(out, tuple | list) else []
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


def _moved(module: nn.Module, device: torch.device) -> nn.Module:
    with explained(f"The model could not be copied to {device}", "move it there yourself"):
        return copy.deepcopy(module).to(device)


@contextmanager
def wrap_module(
    module: nn.Module, device: torch.device, normalise: Prepare | None = None
) -> Iterator[Model]:
    """The user's module in evaluation mode, with its modes and buffers put back afterwards.

    That holds for every module that it calls, be it behind a function or in a plain list.
    """
    tensors, eval_mode = list(_tensors(module)), EvalMode()
    # Where precisions are mixed, the first weights are the ones that the input meets.
    dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)
    try:
        eval_mode.add(parts := reachable(module))
        eval_mode.needs_watching = True
        if any(t.device != device for t in tensors):
            module = _moved(module, device)
        model = Model(module, device, dtype, normalise=normalise, eval_mode=eval_mode)
        model.quantisation = quantisation_of(module, parts)
        model.original = module.original if isinstance(module, Rebuildable) else None
        if device.type in NO_FLOAT64:
            model.device, model.module_device = torch.device("cpu"), device
        yield model
    finally:
        eval_mode.restore()
