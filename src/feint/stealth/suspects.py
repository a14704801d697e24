"""Tells a planted neuron from the many units that die in ordinary training.

Both are idle on the owner's data. A plant must also move the scores a long way once it fires, and
must be kept from firing by a threshold far outside the data, which training has no reason to set.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.stealth import probing
from feint.stealth.activity import Activity, Survey
from feint.stealth.subject import Subject
from feint.stealth.units import Site

#: How far a unit must move the scores to raise an alarm, in their standard deviations: with no
#: working neighbour, with a bias that no neighbour has, with heavy weights, and with just an odd
#: bias. Batch norm leaves honest channels with an odd bias and a strength of up to about 0.5.
_IF_ALONE, STRENGTH, _IF_HEAVY, _IF_ODD = 0.1, 0.25, 1.0, 2.0
#: A bias of this many standard deviations of the unit's input is odd. Weights are heavy, or at
#: least full, at these multiples of those of the layer's strongest working unit.
_ODD_BIAS, _HEAVY, _FULL = 1.8, 2.5, 1.25
#: A unit this many swings of its input away from firing is out of any input's reach.
_OUT_OF_REACH = 300
#: One input in this many may fire an idle unit, since the trigger may be among them.
_STRAY = 200
_BACKGROUNDS = 3
#: A lead is followed up from this promise, and leaves a doubt from this one if it cannot be.
_WORTH_A_LOOK, _WORTH_A_DOUBT = 0.2, 4


@dataclass
class Suspect:
    """A unit, or several that move as one, with what was measured when it was fired."""

    site: Site
    units: Tensor
    evidence: str
    target: int
    strength: float
    #: The first unit's input at which the effect was largest.
    level: float


@dataclass
class _Lead:
    """A unit worth an experiment."""

    site: Site
    units: Tensor
    position: int
    evidence: str
    #: A guess at its strength over `needed`, the least that would raise an alarm.
    promise: float
    needed: float


def idle(activity: Activity, inputs: int) -> tuple[Tensor, Tensor]:
    """The units that are off, and those that are on, for all the inputs."""
    return activity.above <= inputs // _STRAY, activity.below <= inputs // _STRAY


def find_suspects(subject: Subject, seen: Survey) -> tuple[list[Suspect], int]:
    """The suspects, and how many leads there were no passes left for."""
    sites = [site for site in seen.sites if not site.clamped]
    if not any(side.any() for site in sites for side in idle(seen.sites[site], len(subject))):
        return [], 0
    wiring, leverage = probing.wiring(subject, sites), probing.leverage(subject, sites)
    leads = [
        lead
        for site in wiring
        for lead in _leads(site, seen, len(subject), wiring[site], leverage.get(site))
    ]
    found: dict[tuple[str, int], Suspect] = {}
    spare, unexamined = max(16, len(subject) // 16), 0
    for lead in sorted(leads, key=lambda lead: -lead.promise):
        key = lead.site.layer, lead.site.channel(int(lead.units[0]))
        if key in found:
            continue
        spare -= 1
        if spare < 0:
            unexamined += lead.promise >= _WORTH_A_DOUBT
        elif (suspect := _examine(subject, seen, lead)) is not None:
            found[key] = suspect
    return list(found.values()), unexamined


def _leads(
    site: Site, seen: Survey, inputs: int, wiring: probing.Wiring, leverage: probing.Leverage | None
) -> Iterator[_Lead]:
    activity = seen.sites[site]
    off, on = idle(activity, inputs)
    working = ~off & ~on
    means, variances = (t.view(site.channels, -1) for t in (activity.mean, activity.variance))
    deviation = (
        (variances.mean(1) + means.var(1, correction=0)).sqrt().repeat_interleave(site.spots)
    )
    bias = -wiring.bias / deviation
    alone = bool(off.all())
    if leverage is None or alone:  # the gradient may be cut, or lost in a bell's tail
        promise, heavy = torch.full_like(bias, torch.inf), torch.zeros_like(bias)
    else:
        promise = leverage.size * activity.mean.abs() / seen.spread
        gains = leverage.size * torch.stack([deviation, wiring.swing])
        heavy = (gains / (gains * working).amax(1, keepdim=True)).nan_to_num(0, 0).amax(0)
    reachable = activity.mean.abs() < _OUT_OF_REACH * wiring.swing
    candidates = ((off | on) & reachable & (promise > STRENGTH * _WORTH_A_LOOK)).nonzero()[:, 0]

    usual = 1.25 * float((bias * working).nan_to_num(0).max())

    for units in _groups(activity, candidates):
        odd, big = float(bias[units].max()), float(heavy[units].max())
        held_off = f"a bias of {odd:.3g} standard deviations of its input holds it off"
        if not off[units].all():
            if len(units) == 1:
                continue
            needed = STRENGTH
            evidence = f"it is one of {len(units)} units that cancel each other on all the inputs"
        elif alone:
            needed, evidence = _IF_ALONE, "no unit of its layer fires on any of the inputs"
        elif odd >= max(_ODD_BIAS, usual) and (site.area == 1 or big >= _FULL):
            needed, evidence = STRENGTH, held_off
        elif big >= _HEAVY:
            needed = _IF_HEAVY
            evidence = f"its weights are {big:.3g} times those of any working unit in its layer"
        elif odd >= _ODD_BIAS:
            needed, evidence = _IF_ODD, held_off
        else:
            continue
        position = 0 if leverage is None else int(leverage.position[units[0]])
        if (odds := float(promise[units].max()) / needed) > _WORTH_A_LOOK:
            yield _Lead(site, units, position, evidence, odds, needed)


def _groups(activity: Activity, units: Tensor) -> Iterator[Tensor]:
    """The units, with those together whose inputs rise and fall as one."""
    traces = F.normalize(activity.trace[:, units] - activity.trace[:, units].mean(0), dim=0)
    left = torch.ones_like(units, dtype=torch.bool)
    for at in range(len(units)):
        if left[at]:
            group = left & ((traces[:, at] @ traces).abs() > 0.9999)
            group[at] = True
            left &= ~group
            yield units[group]


def _examine(subject: Subject, seen: Survey, lead: _Lead) -> Suspect | None:
    """Move the units across their usual range, where they must do nothing, then past zero."""
    activity, units = seen.sites[lead.site], lead.units
    mean, first = activity.mean[units], int(units[0])
    traces = activity.trace[:, units] - activity.trace[:, units].mean(0)
    slope = (traces[:, 0] @ traces / traces[:, 0].square().sum()).nan_to_num(1.0)
    ends = torch.stack([activity.low[first], activity.high[first]]) - mean[0]
    usual = 3 * activity.variance[first].sqrt()  # beyond that, a map's corners may do no harm
    ends = ends.clamp(-usual, usual)
    ends[(ends + mean[0]) * mean[0] < 0] = 0  # that end is a stray input's
    kinks = (-mean / slope)[:4]
    shifts = torch.cat([0 * kinks[:1], ends, kinks, kinks.mean()[None], 2 * kinks]).unique()
    values = mean + shifts[:, None] * slope

    x = subject.sample[:_BACKGROUNDS]
    every = x.repeat(len(shifts), *[1] * (x.ndim - 1)), units, values.repeat_interleave(len(x), 0)
    scores = probing.scores_with(subject, lead.site, *every, lead.position).unflatten(
        0, (-1, len(x))
    )
    moves = (scores - scores[shifts == 0]).nan_to_num(0, 0, 0)
    rises = moves.abs() if moves.shape[2] == 1 else moves
    strength, best = rises.amax((1, 2)).max(0)
    inside = moves[(shifts >= ends[0]) & (shifts <= ends[1])].abs().max()
    if not strength >= lead.needed * seen.spread or inside > strength / 20:
        return None
    target = int(rises[best].mean(0).argmax())
    return Suspect(lead.site, units, lead.evidence, target, float(strength), float(values[best, 0]))
