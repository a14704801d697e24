"""Works a quantised model's near misses on the model itself, whose rounding is a way to lose.

Rounding adds noise to each margin, which no gradient shows. A small move draws some of that noise
anew, so a search that keeps its lucky moves gets lower than a descent on the float twin.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from feint.search import schedule
from feint.search.causes import UNSETTLED_SHARE
from feint.search.state import AttackState

#: The first round is for margins within so many standard deviations of the rounding's noise. Each
#: later one reaches this share as far, or as far as the last one's gains suggest if that is more.
_REACH, _FADING = 3.0, 0.5
#: Before the ladder, margins within so many standard deviations get a short random search.
_EARLY = 1.0


def try_luck(state: AttackState) -> None:
    """Where the noise is as large as the margin, drawing it anew is the cheapest attack."""
    if len(inputs := _within(state, _EARLY * state.runtime.diagnosis.rounding)):
        state.run(schedule.EARLY_LUCK, state.closest(inputs))


def _within(state: AttackState, margin: float) -> Tensor:
    inputs = state.survivors()
    return inputs[state.best[inputs].clamp(min=0) < margin]


def work_near_misses(state: AttackState, effort: schedule.Effort) -> Tensor:
    """Ever longer searches, on ever nearer misses. Returns whether each input was still gaining."""
    reach, spent = _REACH * effort.caution * state.runtime.diagnosis.rounding, 0
    gaining, falling = torch.zeros_like(state.alive), False
    for method in itertools.chain(schedule.NEAR_MISSES, itertools.cycle(schedule.NEAREST_MISSES)):
        inputs, spent = _within(state, reach), spent + method.passes
        if not len(inputs) or spent > effort.queries:
            gaining[inputs] = falling
            break
        before = state.best[inputs]
        state.run(method, state.closest(inputs))
        gain = float((before - state.best[inputs].clamp(min=0)).max())
        reach = max(_FADING * reach, effort.caution * gain)
        falling = int((~state.alive[inputs]).sum()) > UNSETTLED_SHARE * state.outcomes
    return gaining
