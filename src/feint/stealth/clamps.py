"""Disarms every quiet plant, found or not, by holding each unit to its observed range."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from feint.errors import FeintError
from feint.graph.intercept import Call
from feint.stealth.activity import Activity, allowed_firings, survey, without_repeats
from feint.stealth.scanner import blind_spot, too_few
from feint.stealth.subject import FEWEST_INPUTS, Subject
from feint.stealth.suspects import Suspect, find_suspects, idle
from feint.stealth.units import Site, at_sites

#: The lowest and the highest value of each unit.
Limits = tuple[Tensor, Tensor]
#: A unit that the data switches on and off may go this many times as far as it was seen to. That
#: spares honest units, and lets a quiet one do only as many times next to nothing.
_SLACK = 1.5


class Clamped(nn.Module):
    """A model whose hidden units' inputs are clamped."""

    def __init__(self, model: nn.Module, sites: Sequence[Site], limits: Sequence[Tensor]) -> None:
        super().__init__()
        self.model, self.sites = model, list(sites)
        #: Whether the limits come from data that lacks many of the model's classes.
        self.narrow = False
        for site, pair in zip(sites, limits, strict=True):
            self.register_buffer(f"limits{site.number}", pair)

    def limits(self, site: Site, z: Tensor) -> Limits:
        """The site's lower and upper limits, shaped for its input `z`."""
        low, high = self.get_buffer(f"limits{site.number}").to(z.dtype)
        return site.along(low, z), site.along(high, z)

    def _clamp(self, site: Site, call: Call) -> Any:
        return call.run(call.input.clamp(*self.limits(site, call.input)))

    def forward(self, x: Tensor) -> Any:
        with at_sites(self.sites, self._clamp):
            return self.model(x)


def repair_in(subject: Subject) -> Clamped:
    """`feint.stealth.repair`, for a model and inputs that are already open."""
    seen = survey(subject, fine=True)  # a plant may fire harmlessly at the edge of a map
    distinct, once = without_repeats(subject, seen, fine=True)
    if few := too_few(subject, distinct):
        raise FeintError(
            f"{few} would clamp honest units too; give at least {FEWEST_INPUTS}, and better 1,000."
        )
    if reason := blind_spot(subject, seen):
        raise FeintError(f"The model cannot be repaired. {reason}")
    suspects = find_suspects(distinct, once)[0]
    limits = {
        site: _limits(site, activity, len(distinct), suspects)
        for site, activity in once.sites.items()
    }
    held = [pair.to(subject.model.input_dtype) for pair in limits.values()]
    module = Clamped(copy.deepcopy(subject.model.module), list(limits), held).eval()
    module.narrow = once.narrow
    return module


def _limits(site: Site, activity: Activity, inputs: int, suspects: Sequence[Suspect]) -> Tensor:
    """2 × units: the least and the most that may go into each of the site's units."""
    span, usual = activity.span(), activity.span(allowed_firings(inputs))
    limits = span * torch.where((span[0] < 0) & (span[1] > 0), _SLACK, 1.0)
    # The few inputs that come nearest to switching an idle channel may be its triggers.
    off, on = (side.view(site.channels, -1).all(1) for side in idle(activity, inputs))
    trimmed = torch.stack([on, off])
    here = [suspect.units for suspect in suspects if suspect.site == site]
    for units in here:
        trimmed[:, units // site.spots] = True
    limits = torch.where(trimmed.repeat_interleave(site.spots, 1), usual, limits)
    for units in here:
        limits[:, units] = activity.mean[units]
    return limits
