"""How many inputs one silent neuron could single out, layer by layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from feint import parsing, theory
from feint.errors import FeintError
from feint.stealth import neurons
from feint.stealth.concentration import concentration, lipschitz
from feint.stealth.features import (
    KINDS,
    NO_LAYERS,
    Geometry,
    Layer,
    by_position,
    find_layers,
    fit,
    fit_size,
    reading,
    with_layers,
)
from feint.stealth.result import Exposure, LayerExposure
from feint.stealth.subject import FEWEST_INPUTS, Subject
from feint.threats.threat import Threat

#: The fewest and the most inputs tried as a layer's trigger. In between, a layer gets as many as
#: cost what it costs itself, or this many multiplications for each input if that is more.
_FEWEST_TRIGGERS, _MOST_TRIGGERS, _MULTIPLICATIONS = 16, 4000, 30_000_000
#: With many inputs, each gets fewer, so that a layer's multiplications stay under this.
_IN_ALL = 1000 * _MULTIPLICATIONS


def exposure_of(
    subject: Subject,
    m: int | None,
    gamma: float,
    threat: Threat | None,
    budget: int = _MULTIPLICATIONS,
) -> Exposure:
    """`feint.stealth.exposure`, for a model and inputs that are already open."""
    subject, split = with_layers(subject), fit_size(len(subject))
    others = len(subject) - split - 1
    size = max(0, min(1000, others)) if m is None else parsing.whole("--m", m, 1)
    theory.stealth_bound(1, size, gamma)  # checks gamma
    with subject.costed() as cost:
        result, layers = Exposure([], len(subject), size, gamma, cost), find_layers(subject)
        if len(subject) < FEWEST_INPUTS:
            result.doubt = f"{len(subject)} inputs are too few; give at least {FEWEST_INPUTS}."
        elif not layers:
            result.doubt = NO_LAYERS
        elif size > others:
            raise FeintError(
                f"--m {size} is more than the {others} inputs left to count on, which would "
                "overstate the exposure; lower it, or give more inputs."
            )
        else:
            geometry, outputs = fit(subject, layers)
            slopes = lipschitz(subject, layers)
            rivals = _count_rivals(subject, geometry, gamma, min(budget, _IN_ALL // len(subject)))
            for layer in layers:
                shares = _silence(rivals[layer], others, size)
                effective = geometry[layer].effective_dimension
                result.layers.append(
                    LayerExposure(
                        layer.name,
                        dict(zip(KINDS, shares.mean(1).tolist(), strict=True)),
                        float(shares[rivals[layer].argmin(0), range(shares.shape[1])].mean()),
                        shares.shape[1],
                        layer.dimension,
                        effective,
                        theory.stealth_bound(layer.dimension, size, gamma),
                        theory.stealth_bound(effective, size, gamma),
                        slopes[layer],
                    )
                )
            result.concentration = concentration(
                subject, layers[-1], geometry[layers[-1]], outputs, threat
            )
    return result


def _silence(rivals: Tensor, others: int, m: int) -> Tensor:
    """The chance that `m` of the other inputs, drawn without replacement, include no rival."""
    k = torch.arange(others, dtype=torch.float64)
    none = torch.cat([k.new_ones(1), ((others - m - k).clamp(min=0) / (others - k)).cumprod(0)])
    return none[rivals.cpu().clamp(0, others)]


def _trigger_count(layer: Layer, most: int, budget: int) -> int:
    own = len(layer.module.weight)
    affordable = max(own, budget // (layer.positions * max(layer.dimension, 64)))
    return min(most, _MOST_TRIGGERS, max(_FEWEST_TRIGGERS, affordable // len(KINDS)))


def _count_rivals(
    subject: Subject, geometry: dict[Layer, Geometry], gamma: float, budget: int
) -> dict[Layer, Tensor]:
    """Per layer, kind of features and trigger: how many other held-out inputs fire the neuron."""
    split, layers = fit_size(len(subject)), list(geometry)
    wanted = {layer: _trigger_count(layer, len(subject) - split, budget) for layer in layers}
    rows: dict[Layer, list[Tensor]] = {layer: [] for layer in layers}

    def longest(x: Tensor) -> dict[Layer, Tensor]:
        found: dict[Layer, Tensor] = {}
        with reading(open_layers, lambda layer, h: found.update({layer: layer.longest(h)})):
            subject.model.output(x)
        return found

    # In runs between the layers' counts, so that each layer's triggers are a random sample.
    done, readers = 0, {}
    for stop in sorted(set(wanted.values())):
        open_layers = [layer for layer in layers if wanted[layer] >= stop]
        for found in subject.stream(longest, split + done, split + stop):
            for layer, choices in found.items():
                parts = (geometry[layer].direction(choices, kind) for kind in KINDS)
                rows[layer].append(torch.stack([torch.cat([w, b[:, None]], 1) for w, b in parts]))
        done = stop
    for layer in layers:
        table = torch.cat(rows.pop(layer), 1).flatten(0, 1)
        readers[layer] = layer.reader(table[:, :-1], table[:, -1])
    limit = neurons.threshold("relu", gamma)

    def firing(x: Tensor) -> dict[Layer, Tensor]:
        found = {}

        def count(layer: Layer, h: Tensor) -> None:
            found[layer] = (~(by_position(readers[layer], h.float()).amax(1) <= limit)).sum(0)

        with reading(layers, count):
            subject.model.output(x)
        return found

    totals: dict[Layer, Any] = dict.fromkeys(layers, -1)  # every trigger fires its own neuron
    for found in subject.stream(firing, split):
        totals = {layer: totals[layer] + found[layer] for layer in layers}
    return {layer: total.view(len(KINDS), -1).cpu() for layer, total in totals.items()}
