"""Tells a planted neuron from the many units that die in ordinary training.

Both are idle on the owner's data. A plant must also move the scores a long way once it fires, and
must be kept from firing by a threshold far outside the data, which training has no reason to set.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.stealth import ablation
from feint.stealth.activity import Activity, Survey, allowed_firings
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
#: With narrow data, a plant's bias or weights must count for this many times any honest unit's.
_STANDS_OUT = 8
#: The most units in a branch that was added for the plant.
_BRANCH = 16
#: A gate is ajar if its input is this near zero. It takes so many of a block's units to show what
#: is usual for one, which is this quantile of theirs.
_AJAR, _FEWEST_PEERS, _USUAL_PEER = 3, 4, 0.9
#: The share of inputs that may lie beyond a bell.
_OVERSHOOTS = 0.05
#: The `promise` from which a candidate is tested, and from which an untested one leaves a doubt.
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
    #: False if it may be an honest unit that serves classes which the data lacks.
    sure: bool = True


@dataclass
class _Candidate:
    """A unit worth an experiment."""

    site: Site
    units: Tensor
    position: int
    evidence: str
    #: A guess at its strength over `needed`, the least that would raise an alarm.
    promise: float
    needed: float
    #: Its measured sensitivity, which orders the candidates whose promise is unknown.
    sensitivity: float


def idle(activity: Activity, inputs: int) -> tuple[Tensor, Tensor]:
    """The units that are off, and those that are on, for all the inputs."""
    off, units = activity.above <= allowed_firings(inputs), torch.arange(len(activity.above))
    # A branch of units that move as one can make a narrow bell, which inputs pass without firing.
    if 1 < len(units) <= _BRANCH and (activity.above <= inputs * _OVERSHOOTS).all():
        off |= len(next(_groups(activity, units.to(off.device)))) == len(units)
    return off, activity.below <= allowed_firings(inputs)


def find_suspects(subject: Subject, seen: Survey) -> tuple[list[Suspect], int]:
    """The suspects, and how many candidates there were no passes left for."""
    sites = [site for site in seen.sites if not site.clamped]
    if not any(side.any() for site in sites for side in idle(seen.sites[site], len(subject))):
        return [], 0
    incoming, sensitivity = ablation.incoming(subject, sites), ablation.sensitivity(subject, sites)
    candidates = [
        candidate
        for site in incoming
        for candidate in _candidates(
            site, seen, len(subject), incoming[site], sensitivity.get(site)
        )
    ]
    found: dict[tuple[str, int], Suspect] = {}
    backgrounds = ablation.Backgrounds(subject, sites)
    spare, unexamined = max(16, len(subject) // 16), 0
    for candidate in sorted(
        candidates, key=lambda candidate: (-candidate.promise, -candidate.sensitivity)
    ):
        key = candidate.site.layer, candidate.site.channel(int(candidate.units[0]))
        if key in found:
            continue
        spare -= 1
        if spare < 0:
            unexamined += candidate.promise >= _WORTH_A_DOUBT
        elif (suspect := _examine(backgrounds, seen, len(subject), candidate)) is not None:
            found[key] = suspect
    suspects = list(found.values())
    for suspect in suspects:
        site, weak = suspect.site, suspect.strength < _IF_HEAVY * seen.spread
        if seen.narrow or (seen.partial and (weak or site.excitation)):
            suspect.sure = _stands_out(suspect, suspects, incoming[site], sensitivity.get(site))
    return suspects, unexamined


def _stands_out(
    suspect: Suspect,
    suspects: list[Suspect],
    incoming: ablation.Incoming,
    sensitivity: ablation.Sensitivity | None,
) -> bool:
    """Whether the suspect's weights are unlike those of its layer's other units, working or not.

    Narrow data leaves honest units idle and shrinks every spread that a unit is measured against,
    but it does not change their weights.
    """
    site = suspect.site
    pulls = torch.stack([incoming.bias.abs(), incoming.swing]) * (
        sensitivity.size if sensitivity else 1
    )
    pulls = pulls.view(2, site.channels, -1).amax(2)
    others = pulls.clone()
    for other in suspects:
        if other.site == site:
            others[:, other.units // site.spots] = 0
    if not others.any():  # a branch of its own, unless the data has put a whole layer to sleep
        return site.channels <= _BRANCH
    own = pulls[:, suspect.units // site.spots].amax(1)
    return bool((own > _STANDS_OUT * others.amax(1)).any())


def _candidates(
    site: Site,
    seen: Survey,
    inputs: int,
    incoming: ablation.Incoming,
    sensitivity: ablation.Sensitivity | None,
) -> Iterator[_Candidate]:
    """The idle units of one site whose bias or weights set them apart from its working ones."""
    activity = seen.sites[site]
    off, on = idle(activity, inputs)
    working = ~off & ~on
    means, variances = (t.view(site.channels, -1) for t in (activity.mean, activity.variance))
    deviation = (
        (variances.mean(1) + means.var(1, correction=0)).sqrt().repeat_interleave(site.spots)
    )
    bias = -incoming.bias / deviation
    alone = bool(off.all())
    if sensitivity is None or alone:  # the gradient may be cut, or lost in a bell's tail
        promise, heavy = torch.full_like(bias, torch.inf), torch.zeros_like(bias)
    else:
        promise = sensitivity.size * activity.mean.abs() / seen.spread
        gains = sensitivity.size * torch.stack([deviation, incoming.swing])
        heavy = (gains / (gains * working).amax(1, keepdim=True)).nan_to_num(0, 0).amax(0)
    reachable = activity.mean.abs() < _OUT_OF_REACH * incoming.swing
    unusual = ~_usual_in_excitation(site, activity, incoming, sensitivity)
    promising = reachable & unusual & (promise > STRENGTH * _WORTH_A_LOOK)
    worth_testing = ((off | on) & promising).nonzero()[:, 0]

    usual = 1.25 * float((bias * working).nan_to_num(0).max())

    for units in _groups(activity, worth_testing):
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
        position = 0 if sensitivity is None else int(sensitivity.position[units[0]])
        if (odds := float(promise[units].max()) / needed) > _WORTH_A_LOOK:
            pull = (
                0.0 if sensitivity is None else float(sensitivity.size[units].nan_to_num(0).max())
            )
            yield _Candidate(site, units, position, evidence, odds, needed, pull)


def _usual_in_excitation(
    site: Site,
    activity: Activity,
    incoming: ablation.Incoming,
    sensitivity: ablation.Sensitivity | None,
) -> Tensor:
    """The units of a squeeze-and-excitation block that are like their neighbours.

    Training leaves many of them below zero and nearly constant, though at work: a gate is then
    ajar. Opening one wide upsets the scores, so a plant is told only by being sharper.
    """
    peers = activity.mean.abs() < (_AJAR if site.excitation == "gates" else torch.inf)
    if site.excitation is None or peers.sum() < max(_FEWEST_PEERS, len(peers) / 4):
        return torch.zeros_like(peers)
    swing = incoming.swing
    gains = torch.stack([swing, swing * (sensitivity.size if sensitivity else 1)])
    usual = gains[:, peers].quantile(_USUAL_PEER, 1, keepdim=True, interpolation="lower")
    return (gains < _STANDS_OUT * usual).all(0)


def _groups(activity: Activity, units: Tensor) -> Iterator[Tensor]:
    """The units, with those together that are on one side of zero and rise and fall as one."""
    traces = F.normalize(activity.trace[:, units] - activity.trace[:, units].mean(0), dim=0)
    left, on = torch.ones_like(units, dtype=torch.bool), activity.mean[units] > 0
    for at in range(len(units)):
        if left[at]:
            group = left & ((traces[:, at] @ traces).abs() > 0.9999)
            group &= on == on[at]
            group[at] = True
            left &= ~group
            yield units[group]


def _examine(
    backgrounds: ablation.Backgrounds, seen: Survey, inputs: int, candidate: _Candidate
) -> Suspect | None:
    """Move the units past zero, and then across their usual range, where they must do nothing."""
    activity, units = seen.sites[candidate.site], candidate.units
    mean, first = activity.mean[units], int(units[0])
    traces = activity.trace[:, units] - activity.trace[:, units].mean(0)
    slope = (traces[:, 0] @ traces / traces[:, 0].square().sum()).nan_to_num(1.0)
    ends = activity.span(allowed_firings(inputs))[:, first] - mean[0]
    usual = 3 * activity.variance[first].sqrt()  # beyond that, a map's corners may do no harm
    ends = ends.clamp(-usual, usual)
    ends[(ends + mean[0]) * mean[0] < 0] = 0  # that end is a stray input's
    kinks = (-mean / slope)[:4]
    shifts, needed = (
        torch.cat([kinks, kinks.mean()[None], 2 * kinks]).unique(),
        candidate.needed * seen.spread,
    )
    changes = partial(backgrounds.changes, candidate.site, units, candidate.position, mean)
    moves = changes(shifts[:, None] * slope)
    rises = moves.abs() if moves.shape[2] == 1 else moves
    strength, best = rises.amax((1, 2)).max(0)
    if not strength >= needed:
        return None
    inside = [changes(ends[:, None] * slope), moves[(shifts >= ends[0]) & (shifts <= ends[1])]]
    if torch.cat(inside).abs().max() > strength / 20:
        return None
    if mean[0] > 0 and len(units) > 1 and not _cancel(changes, needed, mean, slope):
        return None
    target, level = int(rises[best].mean(0).argmax()), float(mean[0] + shifts[best] * slope[0])
    return Suspect(candidate.site, units, candidate.evidence, target, float(strength), level)


def _cancel(
    changes: Callable[[Tensor], Tensor], needed: float, mean: Tensor, slope: Tensor
) -> bool:
    """Whether units that are always on do much alone, and nothing together until one turns off.

    Honest units that the data barely moves also do nothing across their usual range.
    """
    nearest = (mean / slope).abs().argmin()
    together = -mean[nearest] / slope[nearest] / 2 * slope
    alone = -2 * mean * F.one_hot(nearest, len(mean))
    joint, single = changes(torch.stack([together, alone])).abs().amax((1, 2))
    return bool(single >= needed and joint <= single / 50)
