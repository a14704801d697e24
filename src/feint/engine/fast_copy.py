"""Copies of a model that are quicker to attack."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from feint.engine.conv_backward import FastBackwardConv, suits
from feint.graph.layers import FrozenBatchNorm, with_layer_modules
from feint.models.model import Model

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, FrozenBatchNorm)
#: Below this many bytes of activations an input, bfloat16 saves a CPU too little for its noise.
_WORTH_BFLOAT16 = 2**19
#: With fewer channels than this in every layer, a CPU is quicker with them first.
_WORTH_CHANNELS_LAST = 64


@dataclass(frozen=True)
class Recipe:
    """One way to make a copy. Not every model survives every one."""

    dtype: torch.dtype
    #: Fold batch norm, and on a CPU speed up convolutions with few input channels.
    rewrite: bool
    channels_last: bool

    def __str__(self) -> str:
        parts = [str(self.dtype).removeprefix("torch.")]
        parts += ["rewritten layers"] * self.rewrite + ["channels-last"] * self.channels_last
        return ", ".join(parts)


def recipes(model: Model, activation_bytes: int) -> list[Recipe]:
    """The recipes to try, quickest first. No timing is involved, so that results repeat.

    With no `activation_bytes`, they all keep the model's precision.
    """
    dtypes = [model.dtype]
    if model.dtype == torch.float32 and activation_bytes:
        if model.device.type == "cuda":
            dtypes.insert(0, torch.float16)
        elif activation_bytes >= _WORTH_BFLOAT16 and torch.cpu._is_avx512_bf16_supported():
            dtypes.insert(0, torch.bfloat16)
    layouts = [(True, True), (True, False), (False, False)]
    widths = [part.out_channels for part in model.module.modules() if isinstance(part, nn.Conv2d)]
    if model.device.type == "cpu" and max(widths, default=0) < _WORTH_CHANNELS_LAST:
        del layouts[0]
    return [Recipe(dtype, *layout) for dtype in dtypes for layout in layouts]


def make(model: Model, recipe: Recipe, sample: Tensor) -> Model:
    """A frozen copy of `model`, which shares its count of passes."""
    # The weights' values are shared until a recipe replaces them.
    frozen = {id(p): nn.Parameter(p.detach(), False) for p in model.module.parameters()}
    module = copy.deepcopy(model.module, frozen)
    if recipe.rewrite:
        module = with_layer_modules(module)
        _fold_batch_norm(replace(model, module=module), sample)
        if model.device.type == "cpu":
            _swap(module, lambda part: FastBackwardConv(part) if suits(part) else part)
    if recipe.dtype != model.dtype:
        module.to(recipe.dtype)
    if recipe.channels_last:
        for part in module.modules():
            if isinstance(part, nn.Conv2d):
                part.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return replace(model, module=module, dtype=recipe.dtype)


def _swap(module: nn.Module, substitute: Callable[[Any], nn.Module]) -> None:
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            setattr(parent, name, substitute(child))


def _fold_batch_norm(model: Model, sample: Tensor) -> None:
    """Merge each batch norm into the convolution that feeds it, as seen in one forward pass.

    Watching a pass works on models that cannot be traced. It does not see a second reader of the
    convolution's output, but then the copy disagrees with the model and is not used.
    """
    parts = [part for part in model.module.modules() if type(part) in _CONVOLUTIONS + _BATCH_NORMS]
    if not any(type(part) in _BATCH_NORMS for part in parts):
        return
    calls: Counter[nn.Module] = Counter()
    made: dict[int, tuple[nn.Module, Tensor]] = {}
    pairs: dict[Any, Any] = {}

    def watch(part: Any, args: tuple[Tensor, ...], out: Tensor) -> None:
        calls[part] += 1
        if type(part) in _CONVOLUTIONS:
            made[id(out)] = part, out  # holding the tensor keeps its id unique
        elif id(args[0]) in made and not args[0]._version and part.running_mean is not None:
            pairs[part] = made.pop(id(args[0]))[0]

    hooks = [part.register_forward_hook(watch) for part in parts]
    with torch.no_grad():
        model(sample)
    for hook in hooks:
        hook.remove()
    pairs = {norm: conv for norm, conv in pairs.items() if calls[norm] == calls[conv] == 1}
    for norm, conv in pairs.items():
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight,
            norm.bias,
        )  # fmt: skip
        conv.requires_grad_(False)
    _swap(model.module, lambda part: nn.Identity() if part in pairs else part)
