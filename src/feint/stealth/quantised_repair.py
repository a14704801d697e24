"""Carries a repair from a float twin over to the quantised model, which stays quantised."""

from __future__ import annotations

import copy
import io
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from feint.errors import explained
from feint.graph.intercept import Call, Intercept
from feint.models.quantised import is_numbered, packed_weights
from feint.stealth.clamps import Clamped, Limits
from feint.stealth.units import LAYER, Site, at_sites

#: The functions that stand for a quantised operator's saturation, and for its fused ReLU.
SATURATION = ("hardtanh", "relu")


def placed(
    repaired: Clamped, x: Tensor, place: Callable[[Site], tuple[Any, bool]]
) -> tuple[dict[Any, Limits], dict[Any, Limits]]:
    """The limits on the inputs of a model's operators, and those on their outputs.

    While the model runs on `x`, `place` names the operator that a site belongs to, and says whether
    the site's input is out of reach inside it. Its function must then be a rising one.
    """
    before, after = dict[Any, Limits](), dict[Any, Limits]()

    def note(site: Site, call: Call) -> Any:
        (name, inside), (low, high) = place(site), repaired.limits(site, call.input)
        if inside:
            low, high = (
                call.func(end.clone(), *call.args[1:], **call.kwargs) for end in (low, high)
            )
        side = after if inside or site.function == LAYER else before
        if name in side:
            low, high = (end.clamp(low, high) for end in side[name])
        side[name] = low, high
        return call.run()

    with torch.no_grad(), at_sites(repaired.sites, note):
        repaired.model(x)
    return before, after


def _held(x: Tensor, limits: Limits | None) -> Tensor:
    if limits is None:
        return x
    if not x.is_quantized:
        return x.clamp(*limits).to(x.dtype)
    held = x.dequantize().clamp(*limits)
    return torch.quantize_per_tensor(held, x.q_scale(), x.q_zero_point(), x.dtype)


class QuantisedClamped(nn.Module):
    """A quantised module with clamps `before` and `after` some of its calls, by their numbers."""

    def __init__(
        self, model: nn.Module, before: Mapping[int, Limits], after: Mapping[int, Limits]
    ) -> None:
        super().__init__()
        self.model, self.before, self.after = copy.deepcopy(model), before, after

    def forward(self, x: Tensor) -> Any:
        numbers = itertools.count()

        def clamp(call: Call) -> Any:
            if not is_numbered(call):
                return call.run()
            if (number := next(numbers)) in self.before:
                return _held(
                    call.run(_held(call.input, self.before[number])), self.after.get(number)
                )
            return _held(call.run(), self.after.get(number))

        with Intercept(None, clamp):
            return self.model(x)


def scripted(module: nn.Module, x: Tensor) -> bytes:
    """The module as TorchScript, since `torch.export` cannot hold packed weights."""
    held = [one for part in module.modules() for one in packed_weights(part)]
    module = nn.Sequential(module)
    for at, packed in enumerate(held):  # a trace may use only those that are attributes
        setattr(module, f"packed{at}", packed)
    out, fix = io.BytesIO(), "use Feint from Python, which returns a module"
    with explained("The model cannot be traced", fix), warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(module, x.new_zeros(x.shape), check_trace=False), out)
    return out.getvalue()
