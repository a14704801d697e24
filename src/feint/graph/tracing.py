"""Traces one forward pass, to learn which operators lie between the input and the scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from feint.graph import ops
from feint.graph.intercept import Call, Intercept

#: Past this, the slope of a sigmoid or a softmax is lost to float32's rounding.
_SATURATED = 17.0


class Form(IntEnum):
    """How a tensor depends on the input."""

    CONSTANT = 0
    AFFINE = 1
    #: One softmax or sigmoid of an affine function.
    SQUASHED = 2
    NONLINEAR = 3


@dataclass(frozen=True)
class Dependence:
    """What lies between the input and one tensor."""

    form: Form = Form.CONSTANT
    #: The operators on the way that the search does not follow by itself.
    blind: frozenset[str] = frozenset()
    #: Whether the input's values have been combined with one another on the way.
    mixed: bool = False
    #: Whether that happened before a blind operator.
    deep: bool = False


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def _aligned(tensors: list[Tensor]) -> bool:
    """Whether an operator meets each value in its own place, unlike in `x[1:] - x[:-1]`."""
    whole = all(one.nbytes == one.untyped_storage().nbytes() for one in tensors)
    return whole and len({(one.shape, one.stride()) for one in tensors}) == 1


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _saturated(name: str, args: Sequence[Any]) -> bool:
    """Whether this is a squashing function, and flat at most of its arguments."""
    if name not in ops.SATURATING:
        return False
    if name not in ops.SOFTMAXES:
        distance = args[0].abs()
    elif args[0].shape[args[1]] > 1:
        distance = -args[0].topk(2, args[1]).values.diff(dim=args[1])
    else:
        return False
    return float((distance > _SATURATED).float().mean()) > 0.5


class _Tracer(TorchDispatchMode):
    """Hands each tensor's `Dependence` on to the results of every operator that reads it."""

    def __init__(self) -> None:
        super().__init__()
        #: By storage, so that views share it. Holding the storage keeps its address unique.
        self._known: dict[int, tuple[Any, Dependence]] = {}
        #: What happened to values that left PyTorch. Anything later may depend on them.
        self.escaped: set[str] = set()
        #: Whether they have decided a tensor's shape, as in `x[x > 0]`.
        self.shaped = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch spends seconds on importing its compiler

    def __getitem__(self, tensor: Tensor) -> Dependence:
        if tensor.layout != torch.strided:
            return Dependence()
        return self._known.get(tensor.untyped_storage()._cdata, (None, Dependence()))[1]

    def __setitem__(self, tensor: Tensor, dependence: Dependence) -> None:
        if tensor.layout != torch.strided:
            self.escaped.add("a sparse tensor")
        else:
            self._known[tensor.untyped_storage()._cdata] = tensor.untyped_storage(), dependence

    def note_escape(self, tensor: Tensor) -> None:
        """Note that Python has read this tensor's values."""
        if (known := self[tensor]).form:
            kind = ops.BRANCH if tensor.dtype == torch.bool else ops.ESCAPE
            self.escaped |= {kind, *known.blind}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = ops.name_of(func), kwargs or {}
        read = [(tensor, self[tensor]) for tensor in _tensors((args, kwargs))]
        sources = [(tensor, known) for tensor, known in read if known.form]
        steep = bool(sources) and _saturated(name, args)
        out = func(*args, **kwargs)
        if name == "lift_fresh" and ops.ESCAPE in self.escaped:  # values may be coming back
            self[out] = Dependence(Form.NONLINEAR)
        if not sources or name in ops.CONSTANT or func.is_view:  # a view shares its storage
            return out
        if not (results := _tensors(out)) and out is not None:  # as `item` and `equal` give
            for tensor, _ in sources:
                self.note_escape(tensor)
        if torch.Tag.dynamic_output_shape in func.tags:
            self.shaped |= name != "index" or any(t.dtype == torch.bool for t, _ in sources)
        blind = frozenset([ops.SATURATION] * steep).union(*(k.blind for _, k in sources))
        named = kwargs.get("rounding_mode") or ops.spelling(func).removesuffix("_")
        if name == "grid_sampler_2d" and args[2] == 1 and self[args[1]].form:
            named = "nearest sampling"  # at places that the input chooses
        name = named.strip("_")
        # What is done with positions and truth values adds nothing to the choice that made them.
        real = [tensor for tensor, _ in sources if _is_real(tensor)]
        cropped = name == "constant_pad_nd" and not any(args[1][::2]) and max(args[1]) <= 0
        mixed = any(known.mixed for _, known in sources) or not (
            cropped or name in ops.COPIES or name in ops.STEPS or torch.Tag.pointwise in func.tags
        )
        mixed |= not _aligned([tensor for tensor, _ in sources])
        deep = (steep and mixed) or any(known.deep for _, known in sources)
        for result in results:
            if not real or (name in ops.FOLLOWED and _is_real(result)):
                form = self._form(name, args, sources, result)
                self[result] = Dependence(form, blind, mixed, deep)
            else:
                cause = ops.CAST if name in ops.COPIES else named
                self[result] = Dependence(Form.NONLINEAR, blind | {cause}, mixed, mixed)
        return out

    @staticmethod
    def _form(
        name: str, args: Sequence[Any], sources: list[tuple[Tensor, Dependence]], result: Tensor
    ) -> Form:
        form = max(known.form for _, known in sources)
        if result.dtype not in (torch.float32, torch.float64):  # coarse rounding is not linear
            return Form.NONLINEAR
        if name in ops.COPIES:
            return form
        alone = len(sources) == 1
        first = alone and sources[0][0] is args[0]
        training = name.endswith("batch_norm") and args[5]
        if form == Form.AFFINE and (
            name in ops.LINEAR
            or (name in ops.PRODUCTS and alone)
            or (name in ops.SCALINGS and first and not training)
        ):
            return form
        if form != Form.AFFINE or name not in ops.SQUASHES or result.ndim > 2:
            return Form.NONLINEAR
        # Several sigmoids lose the order of their scores once two of them round to 1.
        ordered = result.numel() == len(result) if name == "sigmoid" else args[1] in (1, -1)
        return Form.SQUASHED if ordered else Form.NONLINEAR


def _run(forward: Callable[[Tensor], Any], x: Tensor) -> tuple[_Tracer, Any]:
    tracer, x = _Tracer(), x.clone()
    tracer[x] = Dependence(Form.AFFINE)

    def on_exit(call: Call) -> Any:
        escaped = set(tracer.escaped)
        out = call.run()
        if call.name == "one_hot":  # it reads its positions only to check their range
            tracer.escaped = escaped
        else:
            tracer.note_escape(call.input)
        return out

    with torch.no_grad(), Intercept({*ops.EXITS, "one_hot"}, on_exit), tracer:
        return tracer, forward(x)


def reads_values(forward: Callable[[Tensor], Any], x: Tensor) -> bool:
    """Whether the values of the batch `x` reach Python or decide a shape, which no graph shows."""
    tracer, _ = _run(forward, x)
    return bool(tracer.escaped) or tracer.shaped


def trace(forward: Callable[[Tensor], Sequence[Tensor]], x: Tensor) -> list[Dependence]:
    """How each tensor that `forward` returns depends on the batch `x`."""
    tracer, results = _run(forward, x)
    found = [tracer[result] for result in results]
    if not tracer.escaped:
        return found
    return [Dependence(Form.NONLINEAR, known.blind | tracer.escaped, True, True) for known in found]
