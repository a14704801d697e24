"""Backward pass differentiable approximation (BPDA), for models that mask their gradients.

A forward pass is followed call by call, and a differentiable twin of every tensor is kept out of
the model's sight. So `detach`, `no_grad`, hooks and custom backward passes have no effect, and
steps such as rounding pass gradients straight through (Athalye, Carlini and Wagner, 2018).
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from feint.engine.gradients.relaxation import Relaxation, key, slope_of
from feint.graph import ops
from feint.graph.intercept import Call, Intercept
from feint.models.several_inputs import tags_of

#: Calls that get the model's own tensor, not its twin. "get" and "set" are attribute access.
_NOT_FOLLOWED = {"detach", "get", "set", "requires_grad", "register_hook", "retain_grad"}
_NOT_FOLLOWED |= {"backward", "item", "data_ptr", "untyped_storage", *ops.EXITS}
#: Attributes that are views, and so are followed after all.
_VIEWS = {"T", "mT", "H", "mH", "real", "imag"}
_CASTS = ops.CASTS | ops.INTEGER_CASTS
#: The side of the convolution that is fitted to a model's preprocessing.
_FILTER = 5


class BPDA(nn.Module):
    """A module's exact outputs, with the gradient of the arithmetic that produced them."""

    filter: Tensor | None

    def __init__(self, module: nn.Module, bridge: bool, width: float = 0.0) -> None:
        """With `bridge`, all before the first layer of weights counts as the identity.

        With a `width`, discrete choices are relaxed by that much.
        """
        super().__init__()
        self.module, self.bridge, self.width = module, bridge, width
        self.tags = tags_of(module)
        #: If false, a pass that needs gradients takes the soft values of its choices too.
        self.exact = True
        #: For the last pass with relaxed choices, the values whose signs were their outcomes.
        self.gates: list[Tensor] = []
        #: If set, that preprocessing counts as this convolution instead.
        self.register_buffer("filter", None)

    def fit_filter(self, x: Tensor, moved: Tensor) -> None:
        """Fit how a picture's change reaches the first layer: JPEG, for one, drops fine detail."""
        seen: list[Tensor] = []
        given = x, moved
        x, moved = map(self.tags.plain, given)

        def note(call: Call) -> Any:
            if (features := call.args[call.features_at]).shape == x.shape and len(seen) == at:
                seen.append(features.clone())
            return call.run()

        for at, points in enumerate(given):  # noqa: B007
            with torch.no_grad(), Intercept(ops.LAYERS, note):
                self.module(points.clone())
        if len(seen) == 2:
            step = 1 + x.numel() // 2**16
            patches = F.unfold((moved - x).float(), _FILTER, padding=_FILTER // 2)
            rows = patches.mT.flatten(0, 1)[::step]
            wanted = (seen[1] - seen[0]).float().flatten(2).mT.flatten(0, 1)[::step]
            weights = torch.linalg.pinv(rows.T @ rows, hermitian=True) @ rows.T @ wanted
            self.filter = weights.T.reshape(x.shape[1], x.shape[1], _FILTER, _FILTER).to(x.dtype)

    def forward(self, x: Tensor) -> Any:
        if not x.requires_grad:
            return self.module(x)
        source, x = self.tags.plain(x), x.clone()
        if self.filter is not None:
            source = F.conv2d(source, self.filter, padding=_FILTER // 2)
        twins, unbridged = {key(x): x}, [source] * self.bridge
        relaxation = Relaxation(self.width, self.exact)
        self.gates = relaxation.gates
        steps = ops.STEPS if self.width else ops.STEPS | ops.THRESHOLDS

        def twin(value: Any, any_type: bool = False) -> Any:
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                return value
            real = value.is_floating_point() or value.is_complex()
            return twins.get(key(value), value) if any_type or real else value

        def follow(call: Call) -> Any:
            view = call.name == "get" and call.func.__self__.__name__ in _VIEWS  # type: ignore[attr-defined]
            if (call.name in _NOT_FOLLOWED and not view) or not call.tensors:
                return call.run()
            args, kwargs = pytree.tree_map(twin, (list(call.args), call.kwargs))
            with torch.enable_grad():
                at, layer = call.features_at, call.name in ops.LAYERS and call.plain
                if unbridged and layer and args[at].numel() == source.numel():
                    args[at] = _straight_through(args[at], _laid_out(unbridged.pop(), args[at]))
                target = call.args[0] if call.plain else None
                if target is not None and args[0] is target and call.writes:
                    args[0] = target.detach()  # so that the model's own tensor stays plain
                before = args[0].clone() if call.name in steps else None
                twinned = call._replace(args=args, kwargs=kwargs)
                out = relaxation(twinned) if self.width else twinned.run()
                if call.name in _CASTS and target is not None and isinstance(out, Tensor):
                    before = twin(target, any_type=True) if not target.is_floating_point() else None
                    if not out.is_floating_point():  # to integers, which is rounding
                        before = args[0]
                if before is not None and before.requires_grad and isinstance(out, Tensor):
                    falls = call.name in ("lt", "le")
                    twins[key(out)] = _straight_through(
                        out.to(before.dtype), -before if falls else before
                    )
                    plain.append(out)
                else:
                    for part in pytree.tree_leaves([out, args[0] if call.writes else None]):
                        if isinstance(part, Tensor) and part.requires_grad:
                            twins[key(part)] = part
            return pytree.tree_map_only(Tensor, Tensor.detach, out)

        plain: list[Tensor] = []  # kept alive, so that no other tensor gets their address
        plain_input = x.detach()
        with Intercept(None, follow):
            out = self.module(plain_input)
        return pytree.tree_map(twin, out)


def _straight_through(value: Tensor, source: Tensor) -> Tensor:
    """`value`, with the gradient of `source`."""
    return value.detach() + slope_of(source).to(value.dtype)


def _laid_out(x: Tensor, like: Tensor) -> Tensor:
    """`x` in the shape of `like`, with a picture's channels moved first if they are so there."""
    if x.ndim == like.ndim == 4 and x.shape != like.shape and x.shape[3] == like.shape[1]:
        x = x.permute(0, 3, 1, 2)
    return x.reshape_as(like)
