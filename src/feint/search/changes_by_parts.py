"""The search for the one everyday change that costs a picture most of its objects or pixels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from feint.search.causes import UNSETTLED_SHARE, Cause
from feint.search.changed_state import ChangedState
from feint.search.changes import MOST_PARAMETERS
from feint.search.schedule import Effort
from feint.search.spreads import spreads
from feint.threats.transforms import Changes

#: The shares of an effort's trials that each round brings a picture's up to. Every picture takes
#: the first two rounds, and the others while it gains.
_ROUNDS = (0.015, 0.06, 0.25, 1.0)
_LEAST_ROUNDS = 2


def _rounds(changes: Changes, shape: Sequence[int], effort: Effort) -> Iterator[Tensor]:
    return spreads(changes, shape, [int(share * effort.trials) for share in _ROUNDS])


def lose_most(state: ChangedState, effort: Effort) -> dict[Cause | None, Tensor | bool]:
    """Keep for each picture the change that leaves the fewest of its parts. Returns the doubts.

    Where a margin shows how near a picture is to losing its first part, as a detector's does, that
    has been searched for already, and only the pictures that lost one are left.
    """
    goal = state.runtime.goal
    slack = float(UNSETTLED_SHARE) * goal.answers(state.outputs, state.y)
    gaining = state.correct & (~state.alive | goal.graded)
    for number, trials in enumerate(_rounds(state.changes, state.x.shape[1:], effort), 1):
        before = goal.answers(state.after, state.y)
        for parameters in trials.to(state.parameters):
            inputs = (gaining & (goal.answers(state.after, state.y) > 0)).nonzero()[:, 0]
            if len(inputs):
                each = parameters.expand(len(inputs), -1)
                state.adopt(inputs, each, state.around(inputs, each), "trials", by_parts=True)
                state.on_batch(state)
        if number >= _LEAST_ROUNDS:
            gaining &= before - goal.answers(state.after, state.y) > slack
    return {"parameters": len(state.changes.names) > MOST_PARAMETERS, "gaining": gaining}


def fineness(changes: Changes, shape: Sequence[int], effort: Effort) -> str:
    """How fine the search is, for pictures of this shape."""
    counts = [len(trials) for trials in _rounds(changes, shape, effort)]
    least, most = sum(counts[:_LEAST_ROUNDS]), sum(counts)
    more = f", and at up to {most:,} while that cost it more pixels" * (most > least)
    return f"Every picture was tried at {least:,} settings spread over the limits{more}."
