"""The Model: inputs in the user's own units to one score for each class."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from feint.core.errors import FeintError, brief, explained, out_of_memory, shape_text
from feint.core.readout import Readout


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
    #: False for a module that fails when gradients are asked for, as one that calls NumPy does.
    differentiable: bool = True
    cost: Cost = field(default_factory=Cost)

    @property
    def point_dtype(self) -> torch.dtype:
        """The precision of inputs and scores outside the module: float32 at the least."""
        return torch.promote_types(self.dtype, torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        """The scores that a search follows."""
        return self.readout(self.output, x)[1]

    def output(self, x: Tensor) -> Tensor:
        """What the module returns, which alone decides whether it is fooled."""
        try:
            out = self.module(x.to(self.dtype, copy=True))  # some models write to their input
        except (Exception, SystemExit) as error:
            if out_of_memory(error):
                raise
            raise FeintError(
                f"The model failed on inputs of shape {shape_text(x.shape[1:])} ({brief(error)}); "
                "give it data of the size and channel order that it was trained on."
            ) from error
        self.cost.forward += len(x)
        if not isinstance(out, Tensor):
            raise FeintError(
                f"The model returned a {type(out).__name__}; wrap it so that it returns one "
                "tensor of class scores."
            )
        if not out.ndim or len(out) != len(x) or out[0].numel() not in (1, *out.shape[1:2]):
            raise FeintError(
                f"The model returned shape {tuple(out.shape)} for {len(x)} inputs; it must return "
                "one row for each input, with a score for each class."
            )
        return out.reshape(len(x), -1).to(self.point_dtype)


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
def borrow(module: nn.Module, device: torch.device) -> Iterator[Model]:
    """The user's module in evaluation mode, with its modes and buffers put back afterwards."""
    if any(t.device != device for t in _tensors(module)):
        with explained(f"The model could not be copied to {device}", "move it there yourself"):
            module = copy.deepcopy(module).to(device)
    modes = [(part, part.training) for part in module.modules()]
    buffers = [
        (part, name, buffer, buffer.detach().clone())
        for part in module.modules()
        for name, buffer in part.named_buffers(recurse=False)
    ]
    # Where precisions are mixed, the first weights are the ones that the input meets.
    dtype = next((t.dtype for t in _tensors(module) if t.is_floating_point()), torch.float32)
    try:
        module.eval()
        yield Model(module, device, dtype)
    finally:
        for part, training in modes:
            part.training = training
        for part, name, buffer, value in buffers:
            if getattr(part, name) is not buffer:
                setattr(part, name, buffer)
            if not torch.equal(buffer, value):
                buffer.data = value
