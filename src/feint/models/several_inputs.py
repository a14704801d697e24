"""A model of several inputs, as a model of one.

The search picks, repeats and reorders rows as it likes, so each row carries a *tag*: its number in
binary, in a few more values that the threat's mask keeps still. The model's wrapper cuts the tag
off, and looks that row's held inputs up.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from feint.data.grid import Grid
from feint.data.readers.batches import Wanted
from feint.data.several_inputs import Layout, separate
from feint.data.shards import Shard
from feint.errors import FeintError, brief, out_of_memory
from feint.models.functions import Function, as_array
from feint.models.model import Model, Prepare
from feint.models.torchscript import InterpretedScript
from feint.threats.lp import channel_axis
from feint.threats.threat import Threat


def parameters_of(module: nn.Module) -> Wanted:
    """The inputs that a module, or the function in it, takes."""
    while isinstance(module, nn.DataParallel) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    if isinstance(module, InterpretedScript):
        listed = module.script.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        return Wanted([one.name for one in listed], sum(not a.has_default_value() for a in listed))
    call = module.function if isinstance(module, Function) else module.forward
    if names := getattr(module, "input_names", None) or getattr(call, "input_names", None):
        return Wanted(names, len(names))
    try:
        found = inspect.signature(call).parameters.values()
    except (TypeError, ValueError):
        return Wanted((), 0, any=True)
    named = [one for one in found if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    required = [one.name for one in named if one.default is one.empty]
    others = [one.name for one in named if one.name not in required]
    by_name = frozenset(one.name for one in named if one.kind is one.KEYWORD_ONLY)
    return Wanted([*required, *others], len(required), not named, by_name)


class Tags:
    """Marks rows by their positions in the data. This base is for a model that holds nothing."""

    def tagged(self, x: Tensor, indices: Tensor) -> Tensor:
        """The inputs `x` (batch × ...) at these positions in the data, as the search sees them."""
        return x

    def plain(self, x: Tensor) -> Tensor:
        """A batch, or one input, without its tag."""
        return x

    def covering(self, threat: Threat) -> Threat:
        """The threat for tagged inputs."""
        return threat

    def on(self, shard: Shard) -> Shard:
        return shard._replace(x=self.tagged(shard.x, shard.indices))


@dataclass
class RowTags(Tags):
    """Tags that lengthen one axis of an input, so that a picture stays a picture."""

    #: The ascending positions that can be tagged, and the shape of an input.
    rows: Tensor
    shape: tuple[int, ...]
    #: The values of a file of examples. Two of them stand for 0 and 1.
    grid: Grid

    def __post_init__(self) -> None:
        shape = self.shape
        axes = [at for at in range(len(shape)) if len(shape) != 3 or at != channel_axis(shape)]
        axis = max(axes, key=shape.__getitem__)
        self.bits = max(1, (len(self.rows) - 1).bit_length())
        more = -(-self.bits * shape[axis] // math.prod(shape))
        #: Counted from the end, so that it serves one input and a batch.
        self.axis, self.length = axis - len(shape), shape[axis]
        self.extra = (*shape[:axis], more, *shape[axis + 1 :])
        self.whole = (*shape[:axis], self.length + more, *shape[axis + 1 :])

    def tagged(self, x: Tensor, indices: Tensor) -> Tensor:
        numbers, top = torch.searchsorted(self.rows, indices.cpu().contiguous()), self.grid.top
        levels = torch.full((len(x), math.prod(self.extra)), top // 8)
        levels[:, : self.bits] += (numbers[:, None] >> torch.arange(self.bits) & 1) * (top * 3 // 4)
        tag = self.grid.values(levels, x.dtype).view(len(x), *self.extra)
        return torch.cat([x, tag.to(x.device)], self.axis)

    def numbers(self, x: Tensor) -> Tensor:
        """Which of the `rows` each tagged input is (batch)."""
        tag = x.narrow(self.axis, self.length, self.extra[self.axis]).flatten(1)[:, : self.bits]
        ones = (tag > (self.grid.low + self.grid.high) / 2).long()
        numbers = (ones << torch.arange(self.bits, device=x.device)).sum(1)
        return numbers.clamp_(max=len(self.rows) - 1)  # a probe of the model may be any noise

    def plain(self, x: Tensor) -> Tensor:
        # Unlike a slice, this shows a trace of the pass that every value keeps its place.
        return F.pad(x, (*[0, 0] * (-1 - self.axis), 0, -self.extra[self.axis]))

    def covering(self, threat: Threat) -> Threat:
        def padded(values: Tensor, fill: float) -> Tensor:
            return torch.cat(
                [values.expand(self.shape), values.new_full(self.extra, fill)], self.axis
            )

        mask = torch.tensor(True) if threat.mask is None else threat.mask
        fields: dict[str, Any] = {"mask": padded(mask, False)}
        if (limits := getattr(threat, "limits", None)) is not None:
            fields["limits"] = padded(limits, 0)
        if (spans := getattr(threat, "spans", None)) is not None:
            fields["spans"] = tuple(map(padded, spans, threat.bounds))
        return replace(threat, **fields)


@dataclass
class Held:
    """The held inputs of every row that is audited."""

    tags: RowTags
    table: Mapping[str, Tensor]

    def __deepcopy__(self, _: Any) -> Held:
        return self  # a quicker copy of the model shares them

    def of(self, x: Tensor) -> dict[str, Tensor]:
        """Those of a tagged batch, with floats in its precision.

        To whatever watches the forward pass they are constants, since no allowed change moves them.
        """
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            self.table = {name: column.to(x.device) for name, column in self.table.items()}
            numbers = self.tags.numbers(x.detach())
            found = {name: column[numbers] for name, column in self.table.items()}
            return {k: v.to(x.dtype) if v.is_floating_point() else v for k, v in found.items()}


class OneInput(nn.Module):
    """Calls a model of several inputs, given the free ones as one tensor with any tags."""

    def __init__(
        self,
        model: Callable[..., Any],
        layout: Layout,
        held: Held | None,
        normalise: Prepare | None,
    ) -> None:
        super().__init__()
        self.model, self.layout, self.held, self.normalise = model, layout, held, normalise

    def forward(self, given: Any) -> Any:
        """`given` is an array for a function that takes no tensors, which then gets arrays."""
        x = given if isinstance(given, Tensor) else torch.from_numpy(given)
        layout, found = self.layout, {}
        joined = (sum(map(math.prod, layout.free.values())),)
        own = next(iter(layout.free.values())) if len(layout.free) == 1 else ()
        if x.shape[1:] != (own or joined if self.held is None else self.held.tags.whole):
            raise ValueError(f"it takes {layout}")
        if self.held is not None:
            found, x = self.held.of(x), self.held.tags.plain(x)
        x = x if self.normalise is None else layout.on_pictures(self.normalise, x).to(x.dtype)
        found |= {name: part.contiguous() for name, part in separate(x, layout.free).items()}
        convert = (lambda part: part) if isinstance(given, Tensor) else as_array
        try:
            return self._call({name: convert(found[name]) for name in layout.shapes})
        except Exception as error:
            if out_of_memory(error) or isinstance(error, FeintError):
                raise
            raise FeintError(
                f"The model failed on the inputs {layout} ({brief(error)}); give each the shape "
                "and the type that it was trained on."
            ) from error

    def _call(self, named: dict[str, Any]) -> Any:
        if self.layout.style == "keyword":
            return self.model(**named)
        if self.layout.style == "positional":
            return self.model(*named.values())
        return self.model(named if self.layout.style == "dict" else tuple(named.values()))


def tags_of(module: nn.Module) -> Tags:
    """The tags that a module expects on its inputs."""
    inner = module.function if isinstance(module, Function) else module
    return inner.held.tags if isinstance(inner, OneInput) and inner.held else Tags()


def with_one_input(model: Model, layout: Layout, held: Held | None) -> Model:
    """The model behind `OneInput`, which also takes over its normalisation."""
    inner = model.module
    if isinstance(inner, Function):
        module: Any = Function(OneInput(inner.function, layout, held, model.normalise), model.dtype)
        module.labels, module.convert = inner.labels, inner.convert
    else:
        call = inner.script if isinstance(inner, InterpretedScript) else inner
        module = OneInput(call, layout, held, model.normalise)
    return replace(model, module=module, normalise=None)
