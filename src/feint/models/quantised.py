"""The float twin of a quantised PyTorch model, be it eager, an FX graph or TorchScript.

The twin runs the model's own code, with a float operator in place of each quantised one. It has the
dequantised weights, and saturates where the model does, but rounds nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.graph import layers, ops
from feint.graph.intercept import Call, Intercept
from feint.models.discovery import reachable
from feint.models.torchscript import InterpretedScript

#: Quantised operators without weights. Each takes these arguments, then a scale and a zero point.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "matmul": torch.matmul,
    "cat": torch.cat,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "leaky_relu": lambda x, slope, _: F.leaky_relu(x, slope),
    "layer_norm": F.layer_norm,
    "group_norm": F.group_norm,
    **dict.fromkeys(
        ("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"),
        lambda x, gain, bias, mean, variance, eps: F.batch_norm(
            x, mean, variance, gain, bias, eps=eps
        ),
    ),
}
#: These choose their own scale, so that they never saturate.
_UNSATURATED: dict[str, Callable[..., Tensor]] = {"add_scalar": torch.add, "mul_scalar": torch.mul}
_PACKED = ("Conv2dPackedParamsBase", "Conv3dPackedParamsBase", "LinearPackedParamsBase")
_LEVELS = {torch.quint8: (0, 255), torch.qint8: (-128, 127), torch.qint32: (-(2**31), 2**31 - 1)}
_UNITS = ops.UNIT_FUNCTIONS | ops.LAYERS | {"mul"}
#: TorchScript names a type by its number.
_TYPES = {12: torch.qint8, 13: torch.quint8, 14: torch.qint32}


@dataclass(frozen=True)
class Quantisation:
    """What a quantised model needs besides itself."""

    #: Its float twin, if one could be made.
    twin: nn.Module | None
    #: Whether its scales come from the batch, so that it must be given one input at a time.
    dynamic: bool


def quantisation_of(module: nn.Module, parts: Sequence[nn.Module]) -> Quantisation | None:
    """None unless the module, which may call these `parts`, is quantised."""
    if isinstance(known := getattr(module, "quantisation", None), Quantisation):
        return known
    if not any_quantised(parts):
        return None
    return Quantisation(FloatTwin(module), any(map(_is_dynamic, parts)))


def any_quantised(parts: Iterable[nn.Module]) -> bool:
    return any(_is_dynamic(part) or packed_weights(part) for part in parts)


def _is_dynamic(part: nn.Module) -> bool:
    if isinstance(part, InterpretedScript):
        return "_dynamic(" in str(getattr(part.script, "inlined_graph", ""))
    return ".quantized.dynamic" in type(part).__module__


def packed_weights(part: nn.Module) -> list[Any]:
    """The weights of quantised linear layers and convolutions that this part itself holds."""
    held = part.constants if isinstance(part, InterpretedScript) else vars(part)
    objects: list[Any] = [one for one in held.values() if isinstance(one, torch.ScriptObject)]
    return [one for one in objects if one._type().name() in _PACKED]


def _unpacked(packed: Any) -> tuple[nn.Module, Tensor | None]:
    """The float layer, and the step of its weights, shaped to broadcast on them."""
    linear = packed._type().name().startswith("Linear")
    weight, bias = torch.ops.quantized.linear_unpack(packed) if linear else packed.unpack()
    values, more = weight.dequantize(), [] if bias is None else [bias.detach()]
    if not weight.is_quantized:  # float16
        step = None
    elif weight.qscheme() == torch.per_tensor_affine:
        step = torch.tensor(weight.q_scale())
    else:
        step = weight.q_per_channel_scales().float().view(-1, *[1] * (weight.ndim - 1))
    if linear:
        return layers.linear(values, *more), step
    window = {name: getattr(packed, name)() for name in ("stride", "padding", "dilation", "groups")}
    return layers.convolution(values, *more, **window), step


def limits(
    scale: float, zero: int, levels: tuple[int, int], rectifies: bool
) -> tuple[float, float]:
    """Where a twin saturates: half a step past the last levels, so that those have gradients.

    Where it `rectifies`, a lowest level of 0 may stand for a fused ReLU, and is kept exactly.
    """
    low, high = (level - zero for level in levels)
    return 0.0 if rectifies and not low else scale * (low - 0.5), scale * (high + 0.5)


def _saturated(x: Tensor, scale: Any, zero: Any, dtype: Any, rectifies: bool = False) -> Tensor:
    levels = _LEVELS[_TYPES.get(dtype, dtype)]
    return F.hardtanh(x, *limits(float(scale), int(zero), levels, rectifies))


def is_quantised(call: Call) -> bool:
    return call.name == "quantize_per_tensor" or str(call.func).startswith("quantized.")


def is_numbered(call: Call) -> bool:
    """Whether a call can hold units. A model and its twin make such calls in the same order."""
    return call.name in _UNITS or is_quantised(call)


class FloatTwin(nn.Module):
    """Calls the quantised `module` on floats. Raises on an operator that it does not know."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        #: The number of the call that is running (see `is_numbered`), and whether it is quantised.
        self.current = -1, False
        #: For each dequantised weight, its step, shaped to broadcast on it, and its bits.
        self.steps: dict[str, tuple[Tensor, int]] = {}
        for name, packed in self._find_layers().items():
            layer, step = _unpacked(packed)
            self.add_module(name, layer)
            if step is not None:
                self.steps[f"{name}.weight"] = step, 8

    def _find_layers(self) -> dict[str, Any]:
        """The module's packed weights, by the names of the float layers that stand for them."""
        names, found = {part: name for name, part in self.module.named_modules()}, dict[str, Any]()
        parts = reachable(self.module)
        # A script that is interpreted runs on copies of its weights.
        for part in [one for one in parts if isinstance(one, InterpretedScript)] or parts:
            for packed in packed_weights(part):
                name = names.get(part, "").removesuffix("._packed_params").replace(".", "_")
                taken = name in found or name in ("", "module") or hasattr(nn.Module, name)
                found[f"{name}layer{len(found)}" if taken else name] = packed
        self._names = {hash(packed): name for name, packed in found.items()}
        return found

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._find_layers()  # a copy has packed its weights anew

    def forward(self, x: Tensor) -> Any:
        self.current = -1, False
        with Intercept(None, self._in_floats):
            return self.module(x)

    def _in_floats(self, call: Call) -> Any:
        args = [*call.args, *call.kwargs.values()]
        self.current = self.current[0] + is_numbered(call), is_quantised(call)
        if call.name == "quantize_per_tensor":
            return _saturated(*args)
        if call.name == "dequantize" and not call.input.is_quantized:
            return call.input
        if not self.current[1]:
            return call.run()
        if call.name == "relu6":
            return F.relu6(call.input)
        name, relu = call.name.replace("_relu", ""), "_relu" in call.name
        if call.name == "leaky_relu":
            name, relu = call.name, False
        if name in (
            "conv1d",
            "conv2d",
            "conv3d",
            "linear",
            "linear_dynamic",
            "linear_dynamic_fp16",
        ):
            layer, flat = getattr(self, self._names[hash(args[1])]), name == "conv1d"
            out = layer(args[0][:, :, None])[:, :, 0] if flat else layer(args[0])
        elif name in _UNSATURATED or (name in ("add", "mul") and len(args) == 2):
            name = name if name in _UNSATURATED else f"{name}_scalar"
            out = _UNSATURATED[name](*args)
        elif name in _FUNCTIONS:
            out = _FUNCTIONS[name](*args[:-2])
        else:
            raise NotImplementedError(f"it uses the quantised operator {call.name}")
        if "dynamic" in name or name in _UNSATURATED:
            return out.relu() if relu else out
        scale, zero = args[-2:]
        return _saturated(
            out.relu() if relu and int(zero) else out, scale, zero, torch.quint8, True
        )
