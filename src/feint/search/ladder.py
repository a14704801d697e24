"""Ever longer runs, each given to the candidates that it has a fair chance of fooling.

Every candidate climbs the same ladder of methods, one rung at a time. For each rung, the ladder
records how much of their gap its candidates have lost since they took it. That gives the chance
that a candidate which has yet to take the rung can be fooled. The one rule is that it takes
the rung if that chance is worth the rung's passes. The chances that are left at the end add up to
an estimate of what a far longer search would find.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from feint.search import schedule
from feint.search.causes import UNSETTLED_SHARE
from feint.search.first_steps import FirstSteps
from feint.stats import at_most

#: The gaps at which chances are tabulated: `_OCTAVE` to each doubling, up to 4.
_OCTAVE = 4
_GAPS = 2 ** (torch.arange(-14 * _OCTAVE, 2 * _OCTAVE + 1) / _OCTAVE)
#: How many candidates' worth of evidence the calibration shard, or else the rung below, counts for.
_PRIOR = 64
#: Until it has shown otherwise, a rung is expected to gain less than the one below, by this many
#: places in `_GAPS`: half as much, and 0.6 times as much once rungs are no longer growing longer.
_FADING, _FADING_AT_THE_TOP = 4, 3
#: A run that ends above an earlier one counts as a gain of this share of the difference: where
#: runs disagree, the next one may end lower. That earns runs, but is no part of the estimate.
_DISAGREEMENT = 0.3
#: A run on fewer candidates than this takes as long as one on this many.
_NARROWEST = 8
#: A far longer search breaks this many times as many inputs as the rungs ahead are expected to.
_FAR_LONGER = 2.0
#: The budget is for at least this many survivors, and this many times larger while much is left.
_FEWEST_SURVIVORS, _OVERTIME = 64, 5


class _Taken(NamedTuple):
    """The candidates that took a rung, their margins before it, and the gap that it closed."""

    candidates: Tensor
    margins: Tensor
    gains: Tensor


class Ladder:
    """The rung that each of a shard's candidates is to take next, and what each rung has gained."""

    def __init__(
        self, first_steps: FirstSteps, effort: schedule.Effort, calibration: list[list[float]]
    ) -> None:
        self.state = state = first_steps.state
        self.first_steps, self.effort = first_steps, effort
        self._next = torch.zeros_like(state.gaps(), dtype=torch.long)
        self._taken: list[_Taken] = []
        self._gaps = _GAPS.to(state.clean)
        self._calibration = [state.clean.new_tensor(row) for row in calibration]
        self._spent = 0

    def climb(self, persist: bool) -> None:
        """Run rungs while they are worth it; and to `persist`, while much may be left."""
        price, overtime = self.effort.price, _OVERTIME * self._budget()
        while self._round(price, self._budget):
            pass
        while persist and len(self.doubtful()) and self._spent < overtime and price < math.inf:
            if not self._round(price, lambda: overtime):
                price *= 2

    def chances(self, disagreement: float = _DISAGREEMENT) -> Tensor:
        """Rungs × `_GAPS`: the chance that a candidate which is about to take that rung succeeds.

        Each gain that was seen stands for a bell of gains of that width, so one large gain among
        hundreds is enough to send the search after far candidates.
        """
        lowest, scale = self.state.lowest.flatten(), self.state.scale.flatten()
        rows = [torch.zeros_like(self._gaps)]
        for level in range(len(self._taken) + 1):
            fading = _FADING if schedule.rung(level).trial else _FADING_AT_THE_TOP
            chance = torch.cat([rows[-1][fading:], rows[0][:fading]])
            weight = _PRIOR if level or self._calibration else 0
            chance = self._calibration[level] if level < len(self._calibration) else chance
            if level < len(self._taken):
                taken, before, own = self._taken[level]
                gains = (before - lowest[taken] - 2 * self.state.noise) / scale[taken]
                gains = torch.maximum(gains, -disagreement * own)
                widths = gains.nan_to_num(0.0).clamp(1e-9, 1)[:, None] * self.effort.caution
                seen = (self._gaps / widths).square().clamp(max=60).neg().exp().sum(0)
                chance = (seen + weight * chance) / (len(taken) + weight)
            rows.append(chance)
        return torch.stack(rows[:0:-1]).cummax(0).values.flip(0)  # later rungs are still ahead

    def risks(self) -> Tensor:
        """For each input, the chance that a far longer search would fool it."""
        each = self._chance_of_each(self.chances(0.0), self._gaps_now()).view_as(self.state.clean)
        return 1 - (1 - each).prod(1) ** _FAR_LONGER

    def doubtful(self) -> Tensor:
        """The inputs likeliest to be fooled yet, if so many may be that the figure is in doubt."""
        risks = self.risks()
        count = min(at_most(float(risks.sum())), len(self.state.survivors()))
        return risks.topk(count * (count > UNSETTLED_SHARE * self.state.outcomes)).indices

    def _gaps_now(self) -> Tensor:
        """Each candidate's gap, or infinity if it has yet to take its first step."""
        return self.state.gaps().index_fill_(0, self.first_steps.waiting(), torch.inf)

    def _chance_of_each(self, chances: Tensor, gaps: Tensor) -> Tensor:
        places = torch.bucketize(gaps, self._gaps).clamp_(max=len(self._gaps) - 1)
        return chances[self._next, places].masked_fill_(gaps > self._gaps[-1], 0)

    def _budget(self) -> int:
        return self.effort.budget * max(len(self.state.survivors()), _FEWEST_SURVIVORS)

    def _round(self, price: float, budget: Callable[[], int]) -> bool:
        """Go up the ladder once. Returns whether any rung was worth running."""
        before, level = self._spent, 0
        while level <= len(self._taken):
            while self._spent < budget() and len(chosen := self._choose(level, price)):
                self._run(level, chosen)
                if level == 0:
                    worth = self.chances()[0] * price >= schedule.rung(0).method.passes
                    self.first_steps.reopen(float((self._gaps * worth).max()))
            level += 1
        return self._spent > before

    def _choose(self, level: int, price: float) -> Tensor:
        """The candidates that are to take a rung now, closest first."""
        state, rung, gaps = self.state, schedule.rung(level), self._gaps_now()
        waiting = ((self._next == level) & (gaps <= self._gaps[-1])).nonzero()[:, 0]
        waiting = waiting[gaps[waiting].argsort(stable=True)]
        if not len(waiting):
            return waiting
        if level == len(self._taken) and rung.trial:
            survivors = len(state.survivors())
            closest = max(4, math.ceil(rung.trial * self.effort.breadth * survivors))
            rest = waiting[closest:][:survivors]
            return torch.cat(
                [waiting[:closest], rest[state.sample_positions(len(rest), closest // 4)]]
            )
        chances = self._chance_of_each(self.chances(), gaps)[waiting]
        if level == 0:  # a first step that should have won, and did not, has overshot
            chances.masked_fill_(state.predicted.view(-1)[waiting] < 0, 1)
        worth = chances * price >= rung.method.passes
        if chances[worth].sum() * price < _NARROWEST * rung.method.passes:
            return waiting[:0]
        # What a few candidates gained does not send thousands up at once.
        known = len(self._taken[level].candidates) if level < len(self._taken) else 0
        return waiting[worth][: max(2 * _NARROWEST, 4 * known)]

    def _run(self, level: int, chosen: Tensor) -> None:
        state, method = self.state, schedule.rung(level).method
        taken = _Taken(chosen, state.lowest.flatten()[chosen], state.run(method, chosen))
        self._next[chosen] += 1
        self._spent += len(chosen) * method.passes
        if level == len(self._taken):
            self._taken.append(taken)
        else:
            both = zip(self._taken[level], taken, strict=True)
            self._taken[level] = _Taken(*map(torch.cat, both))
