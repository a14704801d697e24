"""Finds out how a model wants to be called: its layout, its batch size and where its scores are."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from feint import parsing
from feint.errors import FeintError, out_of_memory
from feint.graph.intercept import Call, Intercept
from feint.models import refusals
from feint.models.model import Cost, Model, Prepare
from feint.models.readout import are_probabilities, find_readout

#: Batch sizes to try on a model that takes only one, after those that its error names.
_FIXED_SIZES, _MAX_FIXED_SIZE = (1, 2, 4, 8, 10, 16, 32, 50, 64, 100, 128, 256), 1024
_PROBE_INPUTS = 32
#: Channels are moved to the other end if that raises the accuracy by this much.
_LAYOUT_GAIN = 0.3
#: The last call of a sigmoid, be it PyTorch's or `1 / (1 + exp(-z))`.
_SIGMOIDS = {"sigmoid", "hardsigmoid", "special_expit", "reciprocal", "rdiv", "rtruediv"}


def normaliser(mean: parsing.Numbers | None, std: parsing.Numbers | None) -> Prepare:
    """`(x - mean) / std`, along whichever of the first and last axes holds the channels."""
    shift = torch.tensor(parsing.numbers("--mean", 0 if mean is None else mean))
    scale = torch.tensor(parsing.numbers("--std", 1 if std is None else std))
    count = max(len(shift), len(scale))
    if not (scale > 0).all() or {len(shift), len(scale)} - {1, count}:
        raise FeintError("--std must be above 0, and have as many values as --mean or just one.")

    def normalise(x: Tensor) -> Tensor:
        nonlocal shift, scale
        shift, scale = shift.to(x.device), scale.to(x.device)
        if count not in (1, x.shape[1], x.shape[-1]):
            raise FeintError(f"--mean and --std have {count} values; give one for each channel.")
        shape = (-1, *[1] * (x.ndim - 2)) if x.shape[1] == count else (-1,)
        return (x - shift.view(shape)) / scale.view(shape)

    return normalise


def _layouts(shape: torch.Size) -> Iterator[Prepare]:
    """Other axis orders and shapes for a batch of inputs that each have this `shape`."""
    if len(shape) == 3 and shape[2] in (1, 3, 4):
        yield lambda x: x.permute(0, 3, 1, 2).contiguous()
    if len(shape) == 3 and shape[0] in (1, 3, 4):
        yield lambda x: x.permute(0, 2, 3, 1).contiguous()
    flat, side = shape.numel(), math.isqrt(shape.numel())
    shapes = [(1, *shape), (*shape, 1), [n for n in shape if n > 1], (flat,), (flat, 1)]
    if len(shape) == 1 and side * side == flat:
        shapes += [(1, side, side), (side, side, 1)]
    for other in shapes:
        yield partial(torch.reshape, shape=(-1, *other))


def _call_error(model: Model, x: Tensor, count: int) -> FeintError | None:
    try:
        model.raw(x[torch.arange(count) % len(x)])
    except FeintError as error:
        return error
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
    return None


def _find_convention(model: Model, x: Tensor) -> Model:
    """The model with the first layout and batch size at which a call succeeds."""
    if fixed := getattr(model.module, "fixed_batch", None):  # an ONNX graph that works in parts
        model = replace(model, least=fixed, most=fixed)
    ways = [model, *(replace(model, layout=layout) for layout in _layouts(x.shape[1:]))]
    errors = []
    for option in ways:
        if (error := _call_error(option, x, 2) or _call_error(option, x, 3)) is None:
            return option if fixed else replace(option, least=2 if _call_error(option, x, 1) else 1)
        if isinstance(error, refusals.WrongTask):
            raise error
        errors.append(error)
    numbers = map(int, re.findall(r"\d+", str(errors[0].__cause__)))
    named = [number for number in numbers if 0 < number <= _MAX_FIXED_SIZE]
    for option in ways[:3]:
        for size in dict.fromkeys([1, *named[:6], *_FIXED_SIZES]):
            if _call_error(option, x, size) is None:
                return replace(option, least=size, most=size)
    raise errors[0]


def _probe_sample(values: Tensor) -> Tensor:
    return values[:: max(1, len(values) // _PROBE_INPUTS)][:_PROBE_INPUTS]


def _accuracy(model: Model, x: Tensor, y: Tensor) -> float:
    answers = torch.cat([model.output(part).argmax(1) for part in x.split(2)]).cpu()
    return float((answers == y).double().mean())


@torch.no_grad()
def probe_model(
    model: Model, x: Tensor, y: Tensor | None = None, quantities: bool = False
) -> Model:
    """The model with its layout, batch size and readout found by probing on `x` (batch × ...).

    Labels `y` choose between outputs and layouts. If the outputs are `quantities`, as in
    regression, they are read as they are.
    """
    x = _probe_sample(x).to(model.device)
    model = _find_convention(model, x)
    few = x[torch.arange(max(model.least, min(2, model.most or 2))) % len(x)]
    try:
        model.raw(few)
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        return model
    if y is not None:
        y = _probe_sample(y).cpu()
        if model.choices > 1:
            picks = (replace(model, pick=pick) for pick in range(model.choices))
            model = max(picks, key=lambda option: _accuracy(option, x, y))
        # A model that flattens its input takes channels in the wrong order without complaint.
        if model.layout is None and x.ndim == 4 and 3 in (x.shape[1], x.shape[3]):
            other = replace(model, layout=next(_layouts(x.shape[1:])))
            works = _call_error(other, x, len(few)) is None
            chance = 1 / max(2, int(y.max()) + 1)
            if (
                works
                and _accuracy(other, x, y) > max(chance, _accuracy(model, x, y)) + _LAYOUT_GAIN
            ):
                model = other
    if quantities:
        return model
    # What follows an inner tensor may depend on held inputs, in ways that a few rows do not show.
    inside = model.inside and not model.holds_inputs
    return replace(model, readout=find_readout(model.raw, few, inside))


def require_one_output(model: Model, labelled: bool) -> None:
    """Refuse to guess which of several outputs is meant, when no labels can tell."""
    if model.choices > 1 and not labelled:
        raise FeintError(
            f"The model returns {model.choices} tensors that could be its scores; give labels, or "
            "make it return just one."
        )


@torch.no_grad()
def require_one_class(model: Model, x: Tensor) -> None:
    """Ask about a multi-label model, for inputs `x` (batch × ...) that have no labels to show it.

    Its outputs lie from 0 to 1 and do not add up to 1. So do cosine similarities, so they must also
    be seen to come from a sigmoid, or range widely.
    """
    x = _probe_sample(x).to(model.device)
    widths: set[int] = set()

    def note(call: Call) -> Any:
        widths.add(call.input.shape[1:].numel())
        return call.run()

    with Intercept(_SIGMOIDS if model.inside else (), note):
        first = model.output(x[:1])
    if first.shape[1] == 1 or first.min() < 0 or first.max() > 1:
        return
    out = torch.cat([first, *(model.output(part) for part in x[1:].split(2) if len(part))])
    if out.min() < 0 or out.max() > 1 or are_probabilities(out):
        return
    # The logits of a few inputs may lie between 0 and 1 by chance.
    spread = len(out) >= 8 and out.min() < 0.1 and out.sum(1).max() > 1.02
    if out.shape[1] in widths or spread:
        raise refusals.several_labels()


def has_embedding(model: Model) -> bool:
    modules = model.eval_mode.modules
    return any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in modules)


def refuse_token_ids(model: Model, x: Tensor) -> None:
    """Refuse integer inputs (batch × length) that the model looks up in an embedding."""
    if x.is_floating_point() or x.dtype in (torch.uint8, torch.bool) or x.ndim != 2:
        return
    found: list[Tensor] = []
    x = x[:2].to(model.device)

    def note(call: Call) -> Any:
        found.extend(t for t in call.tensors if t.shape == x.shape and (t.cpu() == x.cpu()).all())
        return call.run()

    with suppress(FeintError), torch.no_grad(), Intercept({"embedding", "embedding_bag"}, note):
        replace(model, dtype=x.dtype, cost=Cost()).returned(x)
    if found:
        raise refusals.token_ids()
