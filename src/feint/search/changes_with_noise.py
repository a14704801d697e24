"""The search for crafted noise on top of everyday changes.

The change that leaves the lowest margin is often not the one from which noise gets furthest. So
many changes are ranked by a short descent from each, and the best get the whole search for noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.search import schedule
from feint.search.causes import UNSETTLED_SHARE, Cause
from feint.search.changed_state import ChangedState
from feint.search.scheduler import SearchStats
from feint.search.state import AttackState

NoiseSearch = Callable[[AttackState, SearchStats], SearchStats]

#: At standard effort: the changes that are spread over the whole range, and those that are tried
#: near the best one at each of these distances, as shares of a parameter's range.
_SPREAD, _NEARBY, _DISTANCES = 16, 4, (0.2, 0.1, 0.04)
#: The spread is this much wider than the limits and is clipped to them, where worst cases gather.
_OVERSHOOT = 1.6
#: The changed pictures that get the whole search at standard effort. While they still fool
#: inputs, up to so many times as many do.
_CENTRES, _OVERTIME = 3, 3
#: Two of those differ by at least this share of some parameter's range, if any others do.
_APART = 0.05
_ON_TOP = "noise on a changed picture"


def _scaled(count: int, effort: schedule.Effort) -> int:
    return math.ceil(count * math.sqrt(effort.breadth))


def coverage(effort: schedule.Effort) -> str:
    """How the noise is searched, in a sentence for the report."""
    ranked = _scaled(_SPREAD, effort) + len(_DISTANCES) * _scaled(_NEARBY, effort)
    return (
        f"Noise got the whole search on the unchanged picture and on at least "
        f"{_scaled(_CENTRES, effort)} changed ones, the weakest of over {ranked} that got a short "
        "descent."
    )


@dataclass
class NoiseOnTop:
    """One shard's search for noise, around its pictures as they are and as they may be changed."""

    state: ChangedState
    search: NoiseSearch
    effort: schedule.Effort
    #: Why inputs are unsettled, as flags for all of the shard's.
    doubts: dict[Cause | None, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        state, changes = self.state, self.state.changes
        self._low, self._high = changes.low.to(state.parameters), changes.high.to(state.parameters)
        #: The changes that were ranked (inputs × trials × P), and the margin that each one's
        #: descent reached (inputs × trials).
        self._trials = state.parameters[:, None][:, :0]
        self._margins = state.clean[:, :0]
        #: Each input's smallest gap after a whole search.
        self._gaps = torch.full_like(state.best, torch.inf)

    def run(self, closest: Tensor, calibration: SearchStats, noisy: bool) -> SearchStats:
        """Search, starting from the `closest` parameters (inputs × K × P).

        The unchanged pictures are searched just as an audit of the noise alone does, with random
        noise first if that is `noisy`, so that no input counts as robust which it would fool.
        """
        state, effort, plain = self.state, self.effort, self.state.unchanged()
        if noisy:
            plain.try_noise()
        findings = self.search(plain, calibration)
        everyone = torch.arange(len(state.x), device=state.x.device)
        self._take(everyone, state.changes.identity.to(self._low), plain, "noise alone")
        calibration = calibration if calibration.chances else findings

        for parameters in closest.to(self._low).unbind(1):
            self._rank(parameters)
        for _ in range(_scaled(_SPREAD, effort)):
            self._rank((self._low + self._high) / 2 + self._steps(_OVERSHOOT / 2))
        for distance in _DISTANCES:
            for _ in range(_scaled(_NEARBY, effort)):
                self._rank(self._best() + self._steps(distance))

        least, fell = _scaled(_CENTRES, effort), 0
        for number in range(_OVERTIME * least):
            if number < least or fell > UNSETTLED_SHARE * state.outcomes:
                fell = self._search_next(calibration)
        if fell > UNSETTLED_SHARE * state.outcomes:
            nearest = self._gaps.masked_fill(~state.alive, torch.inf).argsort(stable=True)[:fell]
            self._doubt("gaining", nearest)
            findings.still_falling = True
        return findings

    def _steps(self, share: float) -> Tensor:
        """For each input, uniform steps of up to this share of each parameter's range."""
        steps = torch.empty_like(self.state.parameters)
        return steps.uniform_(-share, share, generator=self.state.generator) * self._range

    @property
    def _range(self) -> Tensor:
        return self._high - self._low

    def _best(self) -> Tensor:
        """Each input's trial with the lowest margin (inputs × P)."""
        return self._trials[torch.arange(len(self._trials)), self._margins.argmin(1)]

    def _rank(self, parameters: Tensor) -> None:
        """Add a trial for each input (inputs × P), by a short descent from its changed picture."""
        state, parameters = self.state, parameters.clamp(self._low, self._high)
        margins = torch.full_like(state.best, torch.inf)
        # Clipping gives the same corner again and again.
        new = ~(self._trials == parameters[:, None]).all(2).any(1)
        if len(inputs := state.survivors()[new[state.survivors()]]):
            part = state.around(inputs, parameters[inputs])
            part.run(schedule.OPENING, part.closest(part.survivors()))
            state.adopt(inputs, parameters[inputs], part, _ON_TOP)
            margins[inputs] = part.best.nan_to_num(torch.inf, torch.finfo(margins.dtype).max)
        self._trials = torch.cat([self._trials, parameters[:, None]], 1)
        self._margins = torch.cat([self._margins, margins[:, None]], 1)

    def _search_next(self, calibration: SearchStats) -> int:
        """Give each survivor's best trial that is left the whole search. Returns how many fell."""
        state, best = self.state, self._best()
        inputs = state.survivors()
        if not len(inputs := inputs[self._margins[inputs].isfinite().any(1)]):
            return 0
        part = state.around(inputs, best[inputs])
        self.search(part, calibration)
        self._take(inputs, best[inputs], part, _ON_TOP)
        near = ((self._trials - best[:, None]).abs() <= _APART * self._range).all(2)
        self._margins = self._margins.masked_fill(near, torch.inf)
        return int((~state.alive[inputs]).sum())

    def _take(self, inputs: Tensor, parameters: Tensor, part: AttackState, name: str) -> None:
        """Keep a whole search's examples and doubts. Its proofs hold for one picture, and go."""
        self.state.adopt(inputs, parameters.expand(len(inputs), -1), part, name)
        gaps = part.gaps().view_as(part.clean).amin(1)
        self._gaps[inputs] = torch.minimum(self._gaps[inputs], gaps)
        for cause, flags in part.causes.items():
            self._doubt(cause, inputs[flags & part.unsettled])

    def _doubt(self, cause: Cause, inputs: Tensor) -> None:
        self.doubts.setdefault(cause, torch.zeros_like(self.state.alive))[inputs] = True
