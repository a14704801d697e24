"""The search for crafted noise on top of everyday changes.

The change that leaves the lowest margin is often not the one from which noise gets furthest. So
many changes are ranked by a short descent from each, and the best get the whole search for noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.search import schedule
from feint.search.causes import UNSETTLED_SHARE, Cause
from feint.search.changed_state import ChangedState
from feint.search.scheduler import SearchStats
from feint.search.spreads import spreads
from feint.search.state import AttackState
from feint.threats.transforms import Changes

NoiseSearch = Callable[[AttackState, SearchStats], SearchStats]

#: For each round at standard effort: the share of the survivors that take it, the closest first;
#: and the settings, spread over the limits, that they have tried by its end.
_SHARES, _SETTINGS = (1, 0.25, 0.1, 0.1, 0.1), (27, 125, 250, 450, 750)
#: There are at least so many rounds, and more while they fool inputs.
_LEAST_ROUNDS = 2
#: A round then tries so many near the best, at each of these shares of a parameter's range.
_NEARBY, _DISTANCES = 2, (0.2, 0.1, 0.04)
#: The changed pictures that get the whole search in each round, at standard effort. They differ by
#: at least this share of some parameter's range.
_CENTRES, _APART = 2, 0.05
#: A round takes at least so many inputs, and so many for each that the last one fooled.
_FEWEST, _PER_FALL = 8, 4
_ON_TOP = "noise on a changed picture"


def _scaled(count: int, effort: schedule.Effort) -> int:
    return math.ceil(count * math.sqrt(effort.breadth))


def _spreads(changes: Changes, shape: Sequence[int], effort: schedule.Effort) -> Iterator[Tensor]:
    return spreads(changes, shape, [_scaled(total, effort) for total in _SETTINGS])


def coverage(changes: Changes, shape: Sequence[int], effort: schedule.Effort) -> str:
    """How the noise is searched on pictures of this shape, in a sentence for the report."""
    first, *others = map(len, _spreads(changes, shape, effort))
    more = f" (at up to {first + sum(others):,} for the closest)" * any(others)
    return (
        f"That was without noise. With it, each got a short descent at {first:,} settings{more}, "
        "and the whole search on the weakest few and on the unchanged picture."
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
        self._identity = changes.identity.to(state.parameters)
        #: The changes that were ranked (inputs × trials × P), and the margin that each one's
        #: descent reached (inputs × trials).
        self._trials = state.parameters[:, None][:, :0]
        self._margins = state.clean[:, :0]
        #: For each whole search, its parameters (inputs × P) and the inputs that took it.
        self._centres: list[tuple[Tensor, Tensor]] = []
        #: Each input's smallest gap after a whole search.
        self._gaps = torch.full_like(state.best, torch.inf)

    def run(self, closest: Tensor, calibration: SearchStats, noisy: bool) -> SearchStats:
        """Search, starting from the `closest` parameters (inputs × K × P).

        The unchanged pictures are searched just as an audit of the noise alone does, with random
        noise first if that is `noisy`, so that no input counts as robust which it would fool.
        """
        state, plain = self.state, self.state.unchanged()
        if noisy:
            plain.try_noise()
        findings = self.search(plain, calibration)
        everyone = torch.arange(len(state.x), device=state.x.device)
        self._take(everyone, self._identity, plain, "noise alone")
        calibration = calibration if calibration.chances else findings

        for parameters in closest.to(self._low).unbind(1):
            self._rank(everyone, parameters)
        fell = 0
        rounds = zip(_SHARES, _spreads(state.changes, state.x.shape[1:], self.effort), strict=True)
        for number, (share, spread) in enumerate(rounds):
            if number >= _LEAST_ROUNDS and not fell:
                break
            standing = len(state.survivors())
            count = max(math.ceil(share * standing), _FEWEST, _PER_FALL * fell * (number > 1))
            self._round(self._nearest(count), spread.to(self._low), calibration)
            fell = standing - len(state.survivors())
        if fell > UNSETTLED_SHARE * state.outcomes:
            self._doubt("gaining", self._nearest(_PER_FALL * fell))
        return findings

    def _nearest(self, count: int) -> Tensor:
        """So many of the survivors, those that noise has brought closest to being fooled."""
        inputs = self.state.survivors()
        return inputs[self._gaps[inputs].argsort(stable=True)[:count]]

    def _round(self, inputs: Tensor, spread: Tensor, calibration: SearchStats) -> None:
        """Rank more changes for these inputs, and give the best that are left the whole search."""
        effort = self.effort
        for parameters in spread:
            self._rank(inputs, parameters.expand_as(self.state.parameters))
        for distance in _DISTANCES:
            for _ in range(_scaled(_NEARBY, effort)):
                self._rank(inputs, self._best(self._margins) + self._steps(distance))
        for _ in range(_scaled(_CENTRES, effort)):
            self._search_next(inputs, calibration)

    def _steps(self, share: float) -> Tensor:
        """For each input, uniform steps of up to this share of each parameter's range."""
        steps = torch.empty_like(self.state.parameters)
        return steps.uniform_(-share, share, generator=self.state.generator) * self._range

    @property
    def _range(self) -> Tensor:
        return self._high - self._low

    def _best(self, margins: Tensor) -> Tensor:
        """Each input's trial (inputs × P) with the lowest of these margins (inputs × trials)."""
        return self._trials[torch.arange(len(margins)).to(margins.device), margins.argmin(1)]

    def _rank(self, inputs: Tensor, parameters: Tensor) -> None:
        """Add a trial, by a short descent from each of these inputs' changed pictures.

        `parameters` has a row for all of the shard's inputs.
        """
        state, parameters = self.state, parameters.clamp(self._low, self._high)
        margins = torch.full_like(state.best, torch.inf)
        known = ((self._trials == parameters[:, None]).all(2) & self._margins.isfinite()).any(1)
        if len(inputs := inputs[(state.alive & state.open & ~known)[inputs]]):
            part = state.around(inputs, parameters[inputs])
            part.run(schedule.OPENING, part.closest(part.survivors()))
            state.adopt(inputs, parameters[inputs], part, _ON_TOP)
            largest = torch.finfo(margins.dtype).max
            margins[inputs] = part.best.nan_to_num(largest, largest)
        self._trials = torch.cat([self._trials, parameters[:, None]], 1)
        self._margins = torch.cat([self._margins, margins[:, None]], 1)

    def _search_next(self, inputs: Tensor, calibration: SearchStats) -> None:
        """Give the whole search to each input's best trial that is apart from earlier ones."""
        state, left = self.state, self._margins.clone()
        for centre, searched in self._centres:
            near = ((self._trials - centre[:, None]).abs() <= _APART * self._range).all(2)
            left.masked_fill_(near & searched[:, None], torch.inf)
        if len(inputs := inputs[(state.alive & left.isfinite().any(1))[inputs]]):
            part = state.around(inputs, (best := self._best(left))[inputs])
            self.search(part, calibration)
            self._take(inputs, best[inputs], part, _ON_TOP)
            self._centres.append((best, torch.zeros_like(state.alive).index_fill_(0, inputs, True)))

    def _take(self, inputs: Tensor, parameters: Tensor, part: AttackState, name: str) -> None:
        """Keep a whole search's examples and doubts. Its proofs hold for one picture, and go."""
        self.state.adopt(inputs, parameters.expand(len(inputs), -1), part, name)
        gaps = (part.best / self.state.scale[inputs].amin(1)).nan_to_num(torch.inf, torch.inf)
        self._gaps[inputs] = torch.minimum(self._gaps[inputs], gaps)
        for cause, flags in part.causes.items():
            self._doubt(cause, inputs[flags & part.unsettled])

    def _doubt(self, cause: Cause, inputs: Tensor) -> None:
        self.doubts.setdefault(cause, torch.zeros_like(self.state.alive))[inputs] = True
