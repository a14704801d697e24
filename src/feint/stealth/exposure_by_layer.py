"""How many inputs one silent neuron could single out, layer by layer."""

from __future__ import annotations

import torch
from torch import Tensor

from feint import parsing, theory
from feint.errors import FeintError
from feint.stealth import neurons
from feint.stealth.concentration import concentration, lipschitz
from feint.stealth.features import (
    KINDS,
    NO_LAYERS,
    Gatherer,
    Geometry,
    Layer,
    by_position,
    find_layers,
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
#: An audit runs on every commit, so it is *hasty*, and tries fewer triggers in convolutions.
_HASTY_MULTIPLICATIONS = 2_000_000
#: With many inputs, each gets fewer, so that a layer's multiplications stay under this.
_IN_ALL = 1000 * _MULTIPLICATIONS
#: The most numbers that are held of triggers' rows, and that the neurons give out at once.
HELD, _AT_ONCE = 2**26, 2**20
#: A neuron's rivals are no longer counted once its chance of going unseen is below this.
_HOPELESS = 0.002
#: Such neurons are taken out of a layer when no more than this share would be left.
_WORTH_NARROWING = 0.8


def gatherer_for(subject: Subject, hasty: bool) -> Gatherer:
    """A gatherer of as many triggers for each layer as it can afford."""
    budget = min(_HASTY_MULTIPLICATIONS if hasty else _MULTIPLICATIONS, _IN_ALL // len(subject))
    held_out = len(subject) - fit_size(len(subject))
    counts = {layer: _trigger_count(layer, held_out, budget) for layer in find_layers(subject)}
    return Gatherer(subject, counts, hasty)


def exposure_of(
    subject: Subject,
    m: int | None,
    gamma: float,
    threat: Threat | None,
    hasty: bool = False,
    gathered: Gatherer | None = None,
) -> Exposure:
    """`feint.stealth.exposure`, for a model and inputs that are open, and perhaps `gathered`."""
    subject, split = with_layers(subject), fit_size(len(subject))
    others = len(subject) - split - 1
    size = max(0, min(1000, others)) if m is None else parsing.whole("--m", m, 1)
    theory.stealth_bound(1, size, gamma)  # checks gamma
    with subject.costed() as cost:
        result = Exposure([], len(subject), size, gamma, cost)
        if len(subject) < FEWEST_INPUTS:
            result.doubt = f"{len(subject)} inputs are too few; give at least {FEWEST_INPUTS}."
        elif not (gatherer := gathered or gatherer_for(subject, hasty)).triggers:
            result.doubt = NO_LAYERS
        elif size > others:
            raise FeintError(
                f"--m {size} is more than the {others} inputs left to count on, which would "
                "overstate the exposure; lower it, or give more inputs."
            )
        else:
            (geometry, outputs), layers = gatherer.fit(), list(gatherer.triggers)
            slopes = lipschitz(subject, layers)
            aimed = _aim(gatherer, geometry, gathered is not None)
            rivals = _count_rivals(subject, aimed, neurons.threshold("relu", gamma), others, size)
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


def _aim(
    gatherer: Gatherer, geometry: dict[Layer, Geometry], gathered: bool
) -> dict[Layer, Tensor]:
    """Per layer, a neuron for each kind of features and trigger: its weights, then its bias."""
    aimed: dict[Layer, list[Tensor]] = {layer: [] for layer in geometry}

    def aim_held() -> None:
        for layer, held in gatherer.longest.items():
            if held:
                choices = torch.cat(held)
                parts = (geometry[layer].direction(choices, kind) for kind in KINDS)
                aimed[layer].append(torch.stack([torch.cat([w, b[:, None]], 1) for w, b in parts]))
                held.clear()

    if not gathered:
        for _ in gatherer.gather(gatherer.split, gatherer.split + max(gatherer.triggers.values())):
            if sum(rows.numel() for held in gatherer.longest.values() for rows in held) > HELD // 4:
                aim_held()
    aim_held()
    return {layer: torch.cat(aimed.pop(layer), 1).flatten(0, 1) for layer in geometry}


class _Neurons:
    """Counts the inputs that fire each of some neurons in one layer, up to `enough` for each."""

    def __init__(self, layer: Layer, table: Tensor, limit: float, enough: int) -> None:
        self._layer, self._table, self._limit, self._enough = layer, table, limit, enough
        # Every trigger fires its own neuron.
        self.rivals = table.new_full((len(table),), -1, dtype=torch.long)
        self._live = self.rivals[:0]
        self._reader: torch.nn.Module | None = None

    def _narrow(self, rivals: Tensor, again: bool = False) -> None:
        """Read only the neurons that still need counting, if that saves a good deal.

        A batch that ran out of memory is counted `again`, with neurons that it had dropped.
        """
        wanted = rivals < self._enough
        count = int(wanted.sum())
        if count < _WORTH_NARROWING * len(self._live) or (
            again and wanted[self._live].sum() < count
        ):
            self._live, table = wanted.nonzero()[:, 0], self._table[wanted]
            self._reader = self._layer.reader(table[:, :-1], table[:, -1]) if count else None

    def counted(self, h: Tensor) -> Tensor:
        """`rivals` with those in `h`, the layer's input for a batch."""
        rivals = self.rivals.clone()
        self._narrow(rivals, again=True)
        if h.ndim == 4 and not isinstance(self._layer.module, torch.nn.Linear):
            h = h.to(torch.float32, memory_format=torch.channels_last)
        while len(h) and self._reader is not None:
            fits = _AT_ONCE // (len(self._live) * self._layer.positions) if h.is_cpu else len(h)
            part, h = h[: max(4, fits)], h[max(4, fits) :]
            peaks = by_position(self._reader, part.float()).amax(1)
            rivals[self._live] += (~(peaks <= self._limit)).sum(0, dtype=torch.int32)
            self._narrow(rivals)
        return rivals


def _count_rivals(
    subject: Subject, aimed: dict[Layer, Tensor], limit: float, others: int, m: int
) -> dict[Layer, Tensor]:
    """Per layer, kind of features and trigger: how many other held-out inputs fire the neuron."""
    enough = int((_silence(torch.arange(others + 1), others, m) >= _HOPELESS).sum())
    counters = {layer: _Neurons(layer, table, limit, enough) for layer, table in aimed.items()}

    def firing(x: Tensor) -> dict[Layer, Tensor]:
        found: dict[Layer, Tensor] = {}

        def count(layer: Layer, h: Tensor) -> None:
            found[layer] = counters[layer].counted(h[: len(x)])

        with reading(list(aimed), count):
            subject.model.output(x)
        return found

    for found in subject.stream(firing, fit_size(len(subject))):
        for layer, rivals in found.items():
            counters[layer].rivals = rivals
    # A neuron that was given up counts as fired by every input.
    totals = {
        layer: one.rivals.where(one.rivals < enough, others) for layer, one in counters.items()
    }
    return {layer: total.view(len(KINDS), -1).cpu() for layer, total in totals.items()}
