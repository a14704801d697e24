"""Weights that a module holds as neither parameters nor buffers, such as packed int8 ones."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def unlisted_weights(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Weights that no state dict lists: those in ONNX Runtime, and some of TorchScript's."""
    for prefix, part in model.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            held = torch._C._jit_debug_module_iterators(part._c)["named_attributes"]  # type: ignore[attr-defined]
            packed = [entry for entry in held if isinstance(entry[1], torch.ScriptObject)]
            packed += _frozen(part) if part._c._has_method("forward") else ()
            yield from ((f"{prefix}.{name}".lstrip("."), value) for name, value in packed)
        elif hasattr(part, "stored_weights"):
            yield from part.stored_weights().items()  # type: ignore[operator]


def _frozen(script: torch.jit.ScriptModule) -> Iterator[tuple[str, Any]]:
    """The weights that freezing has turned into constants of the graph."""
    for node in script.graph.findAllNodes("prim::Constant"):  # type: ignore[attr-defined]
        value = node.output().toIValue()
        if isinstance(value, torch.ScriptObject) or (isinstance(value, Tensor) and value.ndim):
            yield node.output().debugName(), value


def tensors_in(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensors in an entry of a state dict. A quantised layer packs several into one."""
    if isinstance(value, Tensor):
        yield name, value.detach().cpu()
    elif isinstance(value, torch.ScriptObject) and value._has_method("__getstate__"):  # type: ignore[attr-defined]
        yield from tensors_in(name, value.__getstate__())
    elif isinstance(value, tuple | list):
        for at, part in enumerate(value):
            yield from tensors_in(f"{name}.{at}", part)


def packed_tensors(model: nn.Module) -> Iterator[Tensor]:
    """All that the model's quantised layers have packed, in eager mode or in TorchScript."""
    held = [entry for part in model.modules() for entry in vars(part).items()]
    for name, value in (*held, *unlisted_weights(model)):
        if isinstance(value, torch.ScriptObject):
            yield from (tensor for _, tensor in tensors_in(name, value))
