"""A random model is deployed one call at a time, so that is how its inputs are counted.

The search itself goes by a vote. Afterwards each input has a chance of being answered wrongly, as
it is and at its worst point, and gets one outcome by those chances.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from feint.search.batch import Batch
from feint.search.state import AttackState
from feint.search.steps.pgd import Descent, StepPlan

_DEEPER = Descent("descent past the vote", 16, (StepPlan((0.2, 0.01), stride=0.5),))


def _deepened(state: AttackState, radius: float, inputs: Tensor) -> Tensor:
    """Each input's worst point within this radius, by a descent that no vote stops."""
    engine, threat = state.runtime.fast.pursuing(state.runtime.fast.goal), state.threat
    x, y, engine.noise = state.x[inputs], state.y[inputs], torch.inf
    batch = Batch(threat, x, y, threat.scales(x) * radius)
    batch.points = batch.project(state.points[inputs])
    batch.targets = engine.margins(batch.points, y).argmin(1)
    return threat.round_inside(x, _DEEPER(engine, batch).points, threat.scales(x) * radius)


def count_single_calls(state: AttackState, radii: Sequence[float], deepen: bool) -> None:
    """Replace the votes' outcomes in a finished search by those of single calls.

    As many inputs go wrong at each radius as the chances add up to, so the totals have none of
    the noise of a draw for each input. Without `deepen`, the search's points are taken as they are.
    """
    runtime, goal, x, y = state.runtime, state.runtime.goal, state.x, state.y
    luck = torch.rand(len(x), generator=state.generator, device=x.device).logit(1e-9)
    standing = torch.ones_like(state.alive)

    def lose(rates: Tensor) -> Tensor:
        """The inputs that go wrong next, where these are the chances of being wrong by now."""
        count = round(float(rates.sum())) - int((~standing).sum())
        odds = (rates.logit() - luck).masked_fill(~standing, -torch.inf)
        lost = odds.topk(max(0, min(count, int((odds > -torch.inf).sum())))).indices
        standing[lost] = False
        return lost

    rates, right, wrong = runtime.single_calls(x, y, lambda *given: ~goal.right(*given))
    lose(rates)
    correct, outputs, points = standing.clone(), right.where(standing[:, None], wrong), x.clone()
    after = outputs.clone()
    for radius in radii:
        inputs, worst = ((rates < 1) & state.open).nonzero()[:, 0], state.points.clone()
        if len(inputs):
            if deepen:
                worst[inputs] = runtime.batches.map(inputs, partial(_deepened, state, radius))
            found, _, wrong[inputs] = runtime.single_calls(worst[inputs], y[inputs], goal.fooled)
            rates[inputs] = torch.maximum(found, rates[inputs])
        lost = lose(rates)
        points[lost], after[lost] = worst[lost], wrong[lost]
    state.noisy = correct & (state.noisy | ~state.correct | standing)
    state.correct, state.alive, state.points, state.after = correct, standing, points, after
    state.outputs, state.predictions = outputs, goal.answers(outputs, y)
    state.causes = {cause: flags & standing for cause, flags in state.causes.items()}
