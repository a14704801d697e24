"""Soft versions of a model's discrete choices.

A comparison, an `argmax` or a `topk` has no gradient, so a descent never learns that the choice
could go the other way. Here each result gets the gradient that it would have if the choice were a
sigmoid of how close it was, and either keeps its exact value or takes that soft one too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feint.graph import ops
from feint.graph.intercept import Call

#: Calls that hand on positions or a mask with their values unchanged.
_CARRIERS = ops.LAYOUTS - {"copy", "to_copy"} | {"getitem", "long", "to"}
#: The soft form of each logical operator.
_LOGIC: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("and", "logical_and", "bitwise_and"), torch.mul),
    **dict.fromkeys(("or", "logical_or", "bitwise_or"), lambda a, b: a + b - a * b),
    **dict.fromkeys(("invert", "logical_not", "bitwise_not"), lambda a: 1 - a),
}
_ARITHMETIC = ops.SUMS | ops.JOINS | {"mul", "rmul", "imul"}
#: A squashing function is stretched if its arguments are typically larger than this.
_STEEP = 4.0


def key(tensor: Tensor) -> tuple[Any, ...]:
    """The same for a tensor and for any detached alias of it."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def slope_of(source: Tensor) -> Tensor:
    """Zeros, with the gradient of `source`."""
    return source - source.detach()


class _Pick(NamedTuple):
    """Positions that were chosen by rank."""

    #: For each of them, the position that would take its place, and a slope towards that.
    other: Tensor
    towards: Tensor
    #: In the shape of the ranked values, a slope towards being among the chosen.
    membership: Tensor | None


class Relaxation:
    """The choices of one forward pass. A sigmoid's width is `width` times the usual distance."""

    def __init__(self, width: float, exact: bool) -> None:
        self._width, self._exact = width, exact
        #: For each choice in turn, values whose signs are its outcome.
        self.gates: list[Tensor] = []
        # Both hold the tensor itself too, so that no other gets its address.
        self._soft: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        self._picks: dict[tuple[Any, ...], tuple[Tensor, _Pick]] = {}

    def __call__(self, call: Call) -> Any:
        """Make the call. A floating-point result gets the gradient of the choices behind it."""
        before = call.input.clone() if call.plain and call.writes else None
        out = call.run()
        given = call if before is None else call._replace(args=[before, *call.args[1:]])
        if not call.plain:
            return out
        if (extra := self._slope(given, out)) is None or not extra.requires_grad:
            return out
        if not out.is_floating_point():
            self._soft[key(out)] = out, out.to(extra.dtype) + extra
            return out
        return out.add_(extra) if call.writes else out + extra.to(out.dtype)

    def _sigmoid(self, gate: Tensor, hard: Tensor | float) -> Tensor:
        """What to add to the outcome `hard`, which is 1 where `gate` is positive, to soften it."""
        gate = gate.nan_to_num(0, 1e30, -1e30)
        usual = gate.detach().flatten()[:: 1 + gate.numel() // 4099].float().abs().quantile(0.6)
        soft = torch.sigmoid(gate / (self._width * usual.detach()).clamp(min=1e-30))
        return slope_of(soft) if self._exact else soft - 1.0 * hard

    def _softened(self, value: Any) -> Any:
        """A mask, or whole numbers, as floats with a gradient, where there are such."""
        if isinstance(value, list | tuple):
            return type(value)(map(self._softened, value))
        return self._soft.get(key(value), (None, value))[1] if isinstance(value, Tensor) else value

    def _slope(self, call: Call, out: Any) -> Tensor | None:
        """What to add to `out` to soften it. That is zero if values stay exact."""
        name, z = call.name, call.input
        if any(key(tensor) in self._picks for tensor in call.tensors):
            return self._after_pick(call, out)
        if any(key(tensor) in self._soft for tensor in call.tensors):
            return self._after_mask(call, out)
        if not any(tensor.requires_grad for tensor in call.tensors):
            return None
        if name in ops.COMPARISONS and len(call.args) == 2:
            self.gates.append(gate := ops.COMPARISONS[name] * (z - call.args[1]))
            return self._sigmoid(gate, out)
        if name == "sign":
            self.gates.append(z)
            return 2 * self._sigmoid(z, (out.detach() + 1) / 2)
        if name in ops.RANKINGS:
            self._rank(call, out)
        elif name in ops.SATURATING and not call.writes:
            centred = z - z.detach().mean(-1, keepdim=True) * (name in ops.SOFTMAXES)
            if (usual := centred.detach().abs().median()) > _STEEP and usual.isfinite():
                self.gates.append(centred)
                soft = call.run(z / (self._width * usual).clamp(min=1)) - out
                return slope_of(soft) if self._exact else soft
        return None

    def _rank(self, call: Call, out: Any) -> None:
        """Remember, for positions that were chosen by rank, which ones came next."""
        name, z, given = call.name, call.input, [*call.args[1:], None, None, None]
        positions = out[1] if isinstance(out, tuple) else out
        if positions.is_floating_point():
            return
        options = given[1:] if name == "topk" else given
        axis = call.kwargs.get("dim", -1 if options[0] is None else options[0])
        largest = name in ("argmax", "max")
        if name in ("topk", "sort", "argsort"):
            option = "largest" if name == "topk" else "descending"
            largest = call.kwargs.get(option, name == "topk" if options[1] is None else options[1])
        kept = positions if positions.ndim == z.ndim else positions.unsqueeze(axis)
        if kept.ndim != z.ndim or z.shape[axis] < 2:
            return
        z, count = z if largest else -z, kept.shape[axis]
        ranked, order = z.sort(dim=axis, descending=True, stable=True)
        if count == z.shape[axis]:  # a full sort, in which each may swap with the next
            other, membership = order.roll(-1, axis), None
        else:
            other = order.narrow(axis, count, 1).expand_as(kept)
            last, first_out = ranked.narrow(axis, count - 1, 1), ranked.narrow(axis, count, 1)
            self.gates.append(gate := z - torch.where(z >= last, first_out, last))
            membership = self._sigmoid(gate, z >= last)
        towards = self._sigmoid(z.gather(axis, other) - z.gather(axis, kept), 0.0)
        pick = _Pick(other.reshape_as(positions), towards.reshape_as(positions), membership)
        self._picks[key(positions)] = positions, pick

    def _after_pick(self, call: Call, out: Any) -> Tensor | None:
        """The slope from what was picked towards what would be picked next."""
        chosen = next(tensor for tensor in call.tensors if key(tensor) in self._picks)
        pick, name = self._picks[key(chosen)][1], call.name

        def instead(value: Tensor) -> Tensor:
            return call.func(*_replaced(call.args, chosen, value), **call.kwargs)

        if not isinstance(out, Tensor):
            return None
        if name in _CARRIERS and call.input is chosen and not out.is_floating_point():
            towards = pick.towards if name in ("long", "to") else instead(pick.towards)
            self._picks[key(out)] = out, _Pick(instead(pick.other), towards, pick.membership)
        elif name == "scatter" and pick.membership is not None:
            if pick.membership.shape == out.shape:
                entering = (out - call.input.to(out)).detach().float()
                usual = entering.sum(call.args[1], keepdim=True) / chosen.shape[call.args[1]]
                return pick.membership * usual
        elif name in ops.LOOKUPS | {"one_hot", "eq"} and out.shape[: chosen.ndim] == chosen.shape:
            towards = pick.towards.view(*chosen.shape, *[1] * (out.ndim - chosen.ndim))
            return towards * (instead(pick.other).float() - out.float())
        return None

    def _after_mask(self, call: Call, out: Any) -> Tensor | None:
        """The slope from what a mask selects towards what it does not."""
        name, args = call.name, self._softened(call.args)
        if not isinstance(out, Tensor):
            return None
        if name in ops.CASTS | ops.INTEGER_CASTS:
            return args[0] - call.input.float()
        if name in ("where", "masked_fill") and len(args) == 3:
            first = call.input.dtype == torch.bool and name == "where"
            mask, held, other = args if first else (args[1], args[0], args[2])
            apart = (torch.as_tensor(held - other) * (1 if name == "where" else -1)).detach()
            scale = torch.as_tensor(held if name == "masked_fill" else apart).detach()
            limit = 4 * scale.nan_to_num(0, 0, 0).abs().max()  # a fill may be infinite
            softening = mask.float() - call.args[0 if first else 1].float()
            return softening * apart.nan_to_num(0.0).clamp(-limit, limit)
        if name in _LOGIC:
            return _LOGIC[name](*(torch.as_tensor(arg).float() for arg in args)) - out.float()
        if name in _ARITHMETIC or (name in _CARRIERS and args[0] is not call.input):
            # The floats among the arguments have passed their own gradient on already.
            floats = {id(t): t.detach() for t in call.tensors if t.requires_grad}
            args = [floats.get(id(arg), arg) for arg in args]
            args[0] = args[0].clone() if call.writes else args[0]
            return call.func(*args, **call.kwargs) - out.detach().float()
        return None


def _replaced(args: Any, old: Tensor, new: Tensor) -> Any:
    if isinstance(args, list | tuple):
        return type(args)(_replaced(arg, old, new) for arg in args)
    return new if args is old else args
