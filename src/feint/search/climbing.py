"""The last stage of a thorough search: long evolutions for the closest candidates."""

from __future__ import annotations

import torch

from feint.search.state import AttackState
from feint.search.steps.evolution import Evolution
from feint.search.steps.pgd import Descent, StepPlan

_NAME = "climbing"
#: A candidate's distance is its gap plus the first, times the second for each turn it has had.
_LEAST_GAP, _PENALTY = 0.002, 1.5
_POLISH = Descent(_NAME, 100, (StepPlan((0.001, 0.00001), 0.04, power=1.5, momentum=0.7),))
_WIDE = Descent(_NAME, 30, (StepPlan((0.3, 0.01), 0.6, power=1, momentum=0.6),))
_COARSE = Descent(_NAME, 8, (StepPlan((0.02, 0.001), 0.2, power=1, momentum=0.6),))
_FINE = Descent(_NAME, 32, (StepPlan(stride=0.2, power=3, momentum=0.5),))
#: A candidate's turns alternate between a small population around its input's best point, and a
#: large one from new starts.
_TURNS = (
    Evolution(("best", "nudged", "nudged", "nudged"), 8, _FINE, _FINE, _POLISH, _NAME),
    Evolution(("patchy",) * 16, 12, _WIDE, _COARSE, _POLISH, _NAME),
)


def climb(state: AttackState, max_gap: float, passes: int) -> None:
    """Spend at most about `passes` on candidates whose gap is under `max_gap`, closest first.

    Each turn is a new population. One that fails makes its candidate count as further off, so the
    closest get the most turns, and all are too far in the end.
    """
    model, turns = state.engine.model, torch.zeros_like(state.gaps(), dtype=torch.long)
    limit, costliest = model.cost.passes + passes, model.draws * max(one.passes for one in _TURNS)
    while True:
        distances = (state.gaps().clamp(min=0) + _LEAST_GAP) * _PENALTY**turns
        closer_half = (int((distances < max_gap).sum()) + 1) // 2
        count = min(closer_half, (limit - model.cost.passes) // costliest)
        if count <= 0:
            return
        chosen = distances.argsort(stable=True)[:count]
        for turn, evolution in enumerate(_TURNS):
            state.run(evolution, chosen[turns[chosen] % len(_TURNS) == turn])
        turns[chosen] += 1
