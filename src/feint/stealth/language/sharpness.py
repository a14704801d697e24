"""The scan of weights: units built like detectors, and tensors that should not be there.

The detector of Sutton et al. (2024) is `(Δ/θ)·(⟨τ, z⟩ − 1 + θ)`: a slope of Δ/θ, and a threshold
of 1 − θ where features reach 1 at most. An attacker can scale the slope away, but not the
threshold. In a layer with no bias, the threshold has to come from features that hardly vary.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from feint.errors import shape_text
from feint.stealth.language.architectures import BUFFERS
from feint.stealth.language.checkpoint import Checkpoint
from feint.stealth.language.layout import Layout, Mlp
from feint.stealth.language.result import LanguageAlarm
from feint.stealth.language.slopes import Units, measure
from feint.stealth.language.tokens import pushed_by_units

#: A threshold beyond this cosine is at the edge of the sphere. Trained ones stay within 0.54.
EDGE = 0.7
#: Beyond this one the unit is never on, even allowing for rounding, as dead units are.
OUT_OF_REACH = 1.05
#: A row with this share of its length in ignored channels uses them in place of a bias.
#: Trained rows reach 0.014 in layers with no bias, and 0.055 in those with one.
IN_IGNORED, IN_IGNORED_WITH_BIAS = 0.1, 0.25

# The rest are multiples of what is usual in the layer. A unit's *leverage* is the product of its
# slope, its partner's slope and its outgoing length, which no moving of scale changes.

#: A unit with less leverage than this is too weak to matter, as those that decayed in training are.
WEAK = 0.1
#: Too sharp, by slope and by leverage. Trained units reach 27 and 850.
STEEP, POWERFUL = 100.0, 5000.0
#: A partner this much weaker than the rest of its unit. Training keeps the three in balance.
LOPSIDED = 15.0
#: What is usual in a layer is at least this share of what is usual in the model, since most of a
#: layer's units can be dead.
LEAST_USUAL = 0.5


def weight_alarms(checkpoint: Checkpoint, layout: Layout) -> list[LanguageAlarm]:
    """Alarms from one pass over the weights, the units' first and the strongest of those first.

    Sets `layout.unread` if a weight is not finite.
    """
    measured = [(mlp, measure(checkpoint, mlp)) for mlp in (*layout.mlps, *layout.heads)]
    broken = [f"a weight of {mlp.name}" for mlp, units in measured if not _is_finite(units)]
    broken += [f"a number in {name}" for name in _not_finite_elsewhere(checkpoint, layout)]
    if broken:
        layout.unread = layout.unread or f"{broken[0]} is not finite, or too large to compute with"

    medians = [units.scales.nanmedian(1).values for _, units in measured]
    blocks = len(layout.mlps)
    if blocks:
        least = LEAST_USUAL * torch.stack(medians[:blocks]).nanmedian(0).values
        medians[:blocks] = [median.fmax(least) for median in medians[:blocks]]
    found = [
        (mlp, alarm)
        for (mlp, units), usual in zip(measured, medians, strict=True)
        for alarm in _detectors(mlp, units, usual)
    ]
    named = pushed_by_units(checkpoint, layout, [(mlp, alarm.unit or 0) for mlp, alarm in found])
    for (_, alarm), tokens in zip(found, named, strict=True):
        alarm.tokens = tokens
    alarms = sorted((alarm for _, alarm in found), key=lambda alarm: -alarm.strength)
    return alarms + [_extra(checkpoint, name) for name in layout.extra]


def _detectors(mlp: Mlp, units: Units, usual: Tensor) -> Iterator[LanguageAlarm]:
    """Alarms for an MLP's units, given the usual value of each of `units.scales`.

    An alarm's strength is the most times that any of its measures exceeds its limit.
    """
    scales = units.scales.double() / usual.double().clamp_min(torch.finfo().tiny)[:, None]
    slope, leverage = scales[0], scales.prod(0)
    measures = [
        (slope, STEEP, "its slope is {:,.0f} times its layer's median"),
        (leverage, POWERFUL, "its slope times its output is {:,.0f} times its layer's median"),
    ]
    in_ignored = IN_IGNORED_WITH_BIAS if "bias" in mlp.places else IN_IGNORED
    for whose, rows in zip(("its", "its partner's"), units.incoming, strict=False):
        edge = rows.threshold.abs()
        edge = torch.where((edge > OUT_OF_REACH) & (leverage < 1), 0, edge)
        at_edge = f"{whose} threshold lies at {{:.3f}}, where features end at 1"
        unread = f"{{:.0%}} of {whose} weights' length lies in channels that its layer ignores"
        measures += [(edge, EDGE, at_edge), (rows.ignored, in_ignored, unread)]
    if mlp.gated:
        rest = slope.maximum((slope * scales[2]).sqrt())
        weaker = "its partner is {:,.0f} times weaker than the rest of it"
        measures.append((rest / scales[1], LOPSIDED, weaker))
    excess = torch.stack([values.double() / limit for values, limit, _ in measures])
    suspect = (excess >= 1).any(0) & (leverage >= WEAK) & excess.isfinite().all(0)
    for unit in suspect.nonzero().flatten().tolist():
        said = [text.format(float(v[unit])) for v, limit, text in measures if v[unit] >= limit]
        yield LanguageAlarm(mlp.name, unit, "; ".join(said), float(excess[:, unit].max()))


def _extra(checkpoint: Checkpoint, name: str) -> LanguageAlarm:
    shape = shape_text(checkpoint.shapes[name]) or "one number"
    evidence = f"the architecture that config.json describes has no such tensor ({shape})"
    return LanguageAlarm(name, None, evidence, 1.0)


def _is_finite(units: Units) -> bool:
    thresholds = (rows.threshold for rows in units.incoming)
    return all(bool(values.isfinite().all()) for values in (units.scales, *thresholds))


def _not_finite_elsewhere(checkpoint: Checkpoint, layout: Layout) -> Iterator[str]:
    """Tensors outside the MLPs that hold NaN or an infinity. Attention masks may."""
    read = {place.tensor for mlp in layout.mlps for place in mlp.places.values()}
    for name, stored in layout.names.items():
        is_mask = BUFFERS.fullmatch(name) and name.endswith((".bias", ".masked_bias"))
        if stored in read or is_mask or not checkpoint.dtypes[stored].is_floating_point:
            continue
        # A sum is the quickest test, but can overflow where no single number does.
        chunks = checkpoint.chunks(stored)
        if not all(chunk.sum().isfinite() or chunk.isfinite().all() for chunk in chunks):
            yield stored
