"""Looks for a planted neuron, with nothing but the model and its owner's inputs."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from feint.models.functions import Function
from feint.stealth import ablation, weight_diff
from feint.stealth.activity import Survey, survey, without_repeats
from feint.stealth.result import Alarm, Scan
from feint.stealth.subject import FEWEST_INPUTS, Subject
from feint.stealth.suspects import STRENGTH, Suspect, find_suspects, idle

#: Ascent is run for this many alarms, the strongest first.
_ASCENTS = 8


def blind_spot(subject: Subject, seen: Survey) -> str | None:
    """Why a plant could be where no unit can be read, if it could."""
    if subject.model.quantisation is not None:
        return "The model is quantised, and no float twin follows it, so its units cannot be read."
    if isinstance(subject.model.module, Function):
        return "The model is a function, an estimator or an unknown graph, with no units to read."
    for name, part in subject.model.module.named_modules():
        if isinstance(part, torch.jit.ScriptModule | nn.RNNBase | nn.RNNCellBase) and any(
            True for _ in part.parameters()
        ):
            what = "TorchScript" if isinstance(part, torch.jit.ScriptModule) else "recurrent"
            return f"{name or 'The model'} is {what}, so its units cannot be read."
    if subject.model.least > 1 and subject.model.most:
        return "The model takes one batch size only, so its units cannot be read."
    return None if seen.sites else "The model has no hidden unit that can be read."


def too_few(subject: Subject, distinct: Subject) -> str | None:
    """The number of inputs in words, if there are too few of them, or too few that differ."""
    if len(subject) < FEWEST_INPUTS:
        return f"{len(subject)} inputs"
    return f"{len(distinct)} different inputs" if len(distinct) < FEWEST_INPUTS // 2 else None


def scan_of(
    subject: Subject,
    against: nn.Module | weight_diff.Weights | None = None,
    fingerprint: Callable[[nn.Module], str] = weight_diff.fingerprint,
    seen: Survey | None = None,
) -> Scan:
    """`feint.stealth.scan`, for a model and inputs that are open, and perhaps `seen` already."""
    module, alarms = subject.shipped.module, list[Alarm]()
    with subject.costed() as cost:
        seen = seen or survey(subject)
        doubt = blind_spot(subject, seen)
        distinct, seen = without_repeats(subject, seen) if seen.sites else (subject, seen)
        if seen.sites and (few := too_few(subject, distinct)):
            doubt = (
                f"{few} are too few to tell a silent unit from a rare one; give at least "
                f"{FEWEST_INPUTS}."
            )
        elif subject.model.draws > 1:
            doubt = "The model is random, so what one unit does cannot be told."
        elif not seen.spread > 0:
            doubt = "The model's scores are the same for every input, or are not numbers."
        else:
            alarms, unsure, unexamined = _alarms(distinct, seen)
            if unsure:
                doubt = (
                    "The inputs cover too few of the model's classes to tell a planted unit from "
                    "one that serves the others; give inputs of every class."
                )
            elif unexamined:
                doubt = f"{unexamined:,} more odd units could not be examined; give more inputs."
    sites = {(site.layer, site.offset): site for site in reversed(seen.sites)}.values()
    off = (idle(seen.sites[s], len(distinct))[0].view(s.channels, -1).all(1) for s in sites)
    return Scan(
        alarms,
        len(subject),
        units=sum(site.channels for site in sites),
        idle=sum(int(flags.sum()) for flags in off),
        fingerprint=fingerprint(module),
        cost=cost,
        doubt=doubt,
        differences=None if against is None else weight_diff.differences(module, against),
    )


def _alarms(subject: Subject, first: Survey) -> tuple[list[Alarm], bool, int]:
    """The alarms on all outputs, whether any suspect is in doubt, and how many went untested."""
    alarms: dict[tuple[str, int], Alarm] = {}
    unsure, unexamined = False, 0
    for view in subject.each_output():
        seen = first if view is subject else survey(view)
        suspects, more = find_suspects(view, seen) if seen.spread > 0 else ([], 0)
        unexamined += more
        unsure |= not all(suspect.sure for suspect in suspects)
        for found in sorted(suspects, key=lambda suspect: -suspect.strength):
            where = found.site.layer, found.site.channel(int(found.units[0]))
            if found.sure and where not in alarms:
                trigger = _trigger(view, seen, found) if len(alarms) < _ASCENTS else None
                alarms[where] = Alarm(*where, found.target, found.strength, found.evidence, trigger)
    return list(alarms.values()), unsure, unexamined


def _trigger(subject: Subject, seen: Survey, suspect: Suspect) -> Tensor | None:
    """An input on which the suspect really moves the scores, if ascent finds one."""
    site, units = suspect.site, suspect.units
    rest = seen.sites[site].mean[units]
    points = ablation.ascend(
        subject, site, int(units[0]), float(rest[0]), suspect.level, seen.bounds
    )
    held = rest.expand(len(points), -1)
    fired = ablation.scores_with(subject, site, points, units[:0], held[:, :0], slice(None))
    silenced = ablation.scores_with(subject, site, points, units, held, slice(None))
    effect, best = (fired - silenced).abs().amax(1).nan_to_num(0).max(0)
    return (
        points[best].cpu() if effect >= min(STRENGTH * seen.spread, suspect.strength / 2) else None
    )
