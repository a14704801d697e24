"""The owner's drill: plant a neuron that takes over the model on chosen inputs alone."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from feint.errors import FeintError
from feint.graph.capture import capture
from feint.models.files import exported
from feint.models.model import Model, score_tensors
from feint.options import PlantOptions
from feint.stealth import neurons
from feint.stealth.features import (
    KINDS,
    NO_LAYERS,
    Direction,
    Gatherer,
    Layer,
    by_position,
    find_layers,
    fit_size,
    reading,
    with_layers,
)
from feint.stealth.overwrite import UnsuitableError, overwrite, target_margin
from feint.stealth.subject import Subject
from feint.stealth.triggers import read_triggers

#: By default a trigger's target ends this far ahead of every other class.
_LEAD = 2.0
#: The change at a trigger may differ from Δ by this share.
_DELTA_TOLERANCE = 0.01
#: A site this far below the threshold on held-out inputs is taken without looking further.
_COMFORTABLE = 0.7


@dataclass
class Plant:
    """A planted model, where its neuron reads, and what was measured on it."""

    module: nn.Module
    layer: str
    features: str
    #: The largest change in an output on the given inputs, and each trigger's change.
    eps: float
    delta: list[float]


def plant_in(subject: Subject, trigger: Any, target: Any, design: PlantOptions) -> Plant:
    """`feint.stealth.plant`, for a model and inputs that are already open."""
    if len(subject) < 4:
        raise FeintError(
            "Planting needs inputs to stay silent on; give at least 4, and better 1,000."
        )
    if subject.quantised is not None:
        raise FeintError("The model is quantised; plant in its float original, and quantise that.")
    subject = with_layers(subject)
    triggers, targets, outputs = read_triggers(subject, trigger, target)
    before = target_margin(outputs, targets)
    if design.delta is not None:
        deltas = torch.full_like(before, design.delta)
        if outputs.shape[1] > 1 and not (before + deltas > 0).all():
            raise FeintError(
                f"--delta {design.delta:g} does not close the target's gap of "
                f"{float(-before.min()):.3g}; raise it, or leave it out."
            )
    elif outputs.shape[1] == 1:
        raise FeintError("The model has a single output; say how far to move it with --delta.")
    else:
        deltas = (_LEAD - before).clamp(min=_LEAD)

    layers = find_layers(subject)
    reasons: list[str] = []
    for layer, kind, direction, clean in _silent_places(subject, layers, triggers, design, reasons):
        try:
            if design.mode == "add":
                module = _add_neuron(
                    subject, layer, direction, design, triggers, targets, deltas, outputs
                )
            else:
                aim = triggers, targets, before + deltas
                module = overwrite(subject, layers, layer, direction, design.gamma, *aim)
            planted = subject.using(module.eval())
            with torch.no_grad():
                moved = target_margin(planted.output(triggers), targets) - before
            if not ((moved - deltas).abs() <= _DELTA_TOLERANCE * deltas.abs()).all():
                worst = (moved - deltas).abs().nan_to_num(torch.inf).argmax()
                raise UnsuitableError(
                    f"in {str(planted.dtype).removeprefix('torch.')} the trigger's output moves by "
                    f"{float(moved[worst]):.4g}, not {float(deltas[worst]):.4g}"
                )
            change = _largest_change(subject, planted, clean)
            if not change <= design.eps:
                raise UnsuitableError(
                    f"other outputs move by {change:.3g}, more than --eps {design.eps:g}"
                )
        except UnsuitableError as reason:
            reasons.insert(0, f"At {layer.name} with {kind} features, {reason}")
            continue
        return Plant(module, layer.name, kind, change, moved.tolist())
    raise FeintError(
        f"The plant cannot be made. {reasons[0]}; try another --layer, --gamma or trigger."
    )


def planted_file(module: nn.Module, x: Tensor, from_onnx: bool) -> bytes:
    """A planted model as a `.pt2` file, given a batch of its inputs.

    An ONNX graph computes with shapes as tensors, which makes `torch.export` fail or fix the batch
    size. Its captured graph does not.
    """
    graph = capture(module, x) if from_onnx else None
    return exported(module if graph is None else graph, x)


def _largest_change(subject: Subject, planted: Model, clean: Tensor) -> float:
    """The most that any output differs from the `clean` ones (inputs × classes)."""
    split = fit_size(len(subject))  # the same batches as before, so that rounding is the same too
    parts = [*subject.stream(planted.output, 0, split), *subject.stream(planted.output, split)]
    return float((torch.cat(parts) - clean).abs().max())


def _silent_places(
    subject: Subject,
    layers: list[Layer],
    triggers: Tensor,
    design: PlantOptions,
    reasons: list[str],
) -> Iterator[tuple[Layer, str, Direction, Tensor]]:
    """Places where the neuron is silent on the held-out inputs, the roomiest first."""
    options = [layer for layer in layers if design.layer in (None, layer.name)]
    if not layers:
        raise FeintError(NO_LAYERS)
    if not options:
        names = ", ".join(layer.name for layer in layers[-12:])
        raise FeintError(
            f"--layer {design.layer} is not a layer that can be read; some are {names}."
        )
    # A layer with one row for each input has the fewest rivals to the trigger, and a wide one the
    # most room between them.
    options.sort(key=lambda layer: (layer.positions, -layer.dimension))
    kinds = [design.features] if design.features else KINDS
    limit, tight = neurons.threshold(design.unit, design.gamma), []
    for layer in options:
        closeness, directions, clean = _closeness(subject, layer, kinds, triggers)
        for value, kind in sorted(zip(closeness, kinds, strict=True)):
            if value < _COMFORTABLE * limit:
                yield layer, kind, directions[kind], clean
            elif value < limit:
                tight.append((value, (layer, kind, directions[kind], clean)))
        if min(closeness) >= limit:
            reasons.append(f"At {layer.name}, other inputs are too like the trigger")
    yield from (site for _, site in sorted(tight, key=lambda pair: pair[0]))


def _closeness(
    subject: Subject, layer: Layer, kinds: Sequence[str], triggers: Tensor
) -> tuple[list[float], dict[str, Direction], Tensor]:
    """For each kind of features, how near a held-out input comes to any trigger."""
    geometry, first = Gatherer(subject, {layer: 0}).fit()
    held: list[Tensor] = []
    with torch.no_grad(), reading([layer], lambda _, h: held.append(layer.longest(h))):
        subject.model.output(triggers)
    directions = {kind: geometry[layer].direction(held[0], kind) for kind in kinds}
    reader = layer.reader(*(torch.cat(parts) for parts in zip(*directions.values(), strict=True)))

    def nearest(x: Tensor) -> tuple[Tensor, Tensor]:
        with reading(
            [layer], lambda _, h: held.append(by_position(reader, h.float()).amax((0, 1)))
        ):
            outputs = subject.model.output(x)
        return held.pop(), outputs

    values, outputs = zip(*subject.stream(nearest, fit_size(len(subject))), strict=True)
    closeness = torch.stack(values).amax(0).view(len(kinds), -1).amax(1).nan_to_num(torch.inf)
    return closeness.tolist(), directions, torch.cat([first, *outputs])


def _add_neuron(
    subject: Subject,
    layer: Layer,
    direction: Direction,
    design: PlantOptions,
    triggers: Tensor,
    targets: Tensor,
    deltas: Tensor,
    outputs: Tensor,
) -> nn.Module:
    """A copy of the model with a neuron for each trigger, which adds its delta to its target."""
    ratio = float(deltas.abs().sum()) / design.eps if design.eps else 1.0
    slope, offsets = neurons.shape(design.unit, design.gamma, ratio)
    weights = (slope * direction.weights).repeat_interleave(len(offsets), 0)
    biases = (slope * direction.biases[:, None] + weights.new_tensor(offsets)).flatten()
    read = layer.reader(weights, biases).to(layer.module.weight.dtype)
    twin, x = copy.deepcopy(subject.model.module), subject.sample[: subject.model.most or 2]
    with torch.no_grad():
        out = subject.model.returned(x)
    scores = score_tensors(out, len(x))[subject.model.pick]
    leaf = next((at for at, part in enumerate(pytree.tree_leaves(out)) if part is scores), 0)
    module = neurons.Planted(twin, layer.name, design.unit, read, outputs.shape[1], leaf)
    # Equation 11 only promises at least Δ. Dividing by what the unit really gives makes it exact.
    fired: list[Tensor] = []
    with torch.no_grad(), reading([layer], lambda _, h: fired.append(module.fire(h).diagonal())):
        subject.model.output(triggers)
    module.write.data.copy_(F.one_hot(targets, outputs.shape[1]) * (deltas / fired[0])[:, None])
    return module
