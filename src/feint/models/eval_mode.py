"""Puts the user's modules in evaluation mode, and afterwards back as they were."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy


def allow_modes(module: nn.Module) -> dict[str, Any]:
    """Remove and return the `train` and `eval` of an exported graph, which only raise."""
    names = ("train", "eval") if isinstance(module, torch.fx.GraphModule) else ()
    return {name: vars(module).pop(name) for name in names if name in vars(module)}


class _State:
    """One module's mode and buffers, without those of its children."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.training = module, getattr(module, "training", False)
        self.stubs = allow_modes(module)
        self.buffers: list[tuple[str, Any, Tensor | None]] = [
            (name, buffer, None if buffer is None or is_lazy(buffer) else buffer.detach().clone())
            for name, buffer in module._buffers.items()
        ]

    def restore(self) -> None:
        module = self.module
        vars(module).update(self.stubs)
        if getattr(module, "training", False) != self.training:
            module.training = self.training
        for name, buffer, value in self.buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if value is not None and (value.is_sparse or not torch.equal(buffer, value)):
                buffer.data = value


class EvalMode:
    """The modules that Feint has put in evaluation mode, and how to restore them."""

    def __init__(self) -> None:
        self._states: dict[int, _State] = {}
        #: Whether a call has still to be watched for modules that were not known beforehand.
        self.needs_watching = False

    def __reduce__(self) -> tuple[Any, ...]:
        return EvalMode, ()  # a copy of a model has nothing to restore

    @property
    def modules(self) -> list[nn.Module]:
        return [state.module for state in self._states.values()]

    def add(self, modules: Iterable[nn.Module]) -> None:
        """Note the state of these modules, which include all their children, and call `eval`.

        It is called on the outermost alone, whose own `train` may keep some dropout on.
        """
        new = [module for module in modules if id(module) not in self._states]
        self._states.update((id(module), _State(module)) for module in new)
        if any(getattr(module, "training", False) for module in new):
            inner = {id(child) for module in new for child in module.children()}
            for module in new:
                if id(module) not in inner:
                    module.eval()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Add any other module that this thread calls, such as one that is loaded on first use.

        The hook slows every module down, so it serves only until one call has succeeded.
        """
        thread = threading.get_ident()

        def hook(module: nn.Module, _: Any) -> None:
            if torch.compiler.is_compiling() or threading.get_ident() != thread:
                return
            if id(module) not in self._states:
                self.add(module.modules())

        with warnings.catch_warnings(), register_module_forward_pre_hook(hook):
            warnings.filterwarnings("ignore", ".*when there are global hooks")  # of torch.compile
            yield
        self.needs_watching = False

    def restore(self) -> None:
        self.needs_watching = False
        while self._states:
            self._states.popitem()[1].restore()
