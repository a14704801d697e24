"""The network inside a defence, as a guide for attacking the whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from feint.engine.gradients.relaxation import slope_of
from feint.models.model import Model
from feint.models.readout import Readout, are_probabilities

#: Of an ensemble, so many members are tried.
_MOST = 3


@contextmanager
def _watching(watch: Callable[[nn.Module, Tensor, Tensor], None]) -> Iterator[None]:
    """Show `watch` every call of any module from one tensor to one tensor."""

    def hook(module: nn.Module, args: tuple[Any, ...], out: Any) -> None:
        if len(args) == 1 and isinstance(args[0], Tensor) and isinstance(out, Tensor):
            watch(module, args[0], out)

    with register_module_forward_hook(hook):
        yield


class _Bypass(nn.Module):
    """The inner network at what it really receives, as though that were the input itself.

    That is BPDA with the identity (Athalye, Carlini and Wagner, 2018).
    """

    def __init__(self, whole: nn.Module, inner: nn.Module) -> None:
        super().__init__()
        self.whole, self.inner = whole, inner

    def forward(self, x: Tensor) -> Any:
        received = [x]

        def keep(module: nn.Module, given: Tensor, _: Tensor) -> None:
            if module is self.inner and given.shape == x.shape:
                received.append(given)

        with torch.no_grad(), _watching(keep):
            self.whole(x.detach().clone())
        return self.inner(received[-1].detach() + slope_of(x))


def inner_models(model: Model, x: Tensor) -> Iterator[tuple[str, Model]]:
    """Models made of each module that `model` calls on whole inputs to get whole scores."""
    calls: list[tuple[nn.Module, torch.Size, Tensor]] = []
    with torch.no_grad(), _watching(lambda part, fed, out: calls.append((part, fed.shape, out))):
        scores = model(x := x[[0] * max(2, model.least)][: model.most])
    shape = model.prepared(x).shape
    found = {
        part: out
        for part, given, out in calls
        if part is not model.module and given == shape and out.shape == scores.shape
    }
    for part, out in list(found.items())[-_MOST:]:
        readout = Readout(log=are_probabilities(out))
        plain = replace(model, readout=readout, differentiable=True, pick=0)
        yield "transferred from its inner network", replace(plain, module=part)
        bypass = _Bypass(model.module, part)
        yield "its inner network's, past the preprocessing", replace(plain, module=bypass)
