"""Ever longer descents, for goals whose passes are too costly or uneven for the full search."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.goals import Losses
from feint.search.batch import Batch, MarginTracker
from feint.search.loop import descend
from feint.search.schedule import Effort
from feint.search.scheduler import SearchStats
from feint.search.state import AttackState
from feint.threats.threat import per_row

#: The steps of each run, and its first step in radii, under L∞ and under other norms.
_RUNS = ((12, 0.3, 0.3), (60, 0.15, 0.15), (150, 0.08, 0.1), (500, 0.05, 0.06), (1500, 0.03, 0.04))


@dataclass(init=False)
class _State:
    """Running means of the gradient and of its square, shaped like the inputs."""

    mean: Tensor
    square: Tensor


def _run(engine: Engine, batch: Batch, steps: int, length: float) -> tuple[Tensor, Tensor]:
    """Descent with Adam's running means, which even out a gradient that is peaked in few places."""
    state, threat = batch.attach(_State()), batch.threat

    def move(step: int) -> Tensor:
        usual = batch.gradient.flatten(1).abs().mean(1).clamp(min=1e-30)
        slope = batch.gradient / per_row(usual, batch.x)
        state.mean = state.mean.lerp(slope, 0.25) if step else slope
        state.square = state.square.lerp(slope.square(), 0.05) if step else slope.square()
        lengths = threat.strides(batch.radii, length * (1 - 0.9 * step / steps) / threat.stride)
        return batch.descended(state.mean / (state.square.sqrt() + 0.1), lengths)

    tracker = MarginTracker(batch, 0.0)
    descend(engine, batch, steps, move, tracker)
    return tracker.points, tracker.values


def adam_search(state: AttackState, effort: Effort) -> SearchStats:
    """Lower the goal's loss, which is below zero once there is nothing left to gain."""
    runtime, goal, threat = state.runtime, state.runtime.goal, state.threat
    todo, misled = state.survivors(), torch.zeros_like(state.alive)
    clean, backward = goal.loss(state.outputs, state.y), runtime.model.cost.backward
    lowest, before = clean.clone(), clean

    def attack(steps: int, length: float, inputs: Tensor) -> Tensor:
        x, y = state.x[inputs], state.y[inputs]
        batch = Batch(threat, x, y, points=state.points[inputs])
        engine = runtime.exact if misled[inputs].any() else runtime.fast
        descent = partial(_run, engine.pursuing(Losses(goal.loss)), batch, steps, length)
        points, reached = runtime.once(inputs, state.generator, descent)
        points = threat.round_inside(x, points)
        outputs = runtime.judge(points)[0]
        loss = goal.loss(outputs, y).nan_to_num(-torch.inf)
        misled[inputs] |= (reached < 0) & (loss >= 0)  # by the rounding of a copy
        better = (loss < lowest[inputs]) & threat.contains(x, points)
        kept = inputs[better]
        state.points[kept], state.after[kept] = points[better], outputs[better]
        lowest[kept] = loss[better]
        fooled = inputs[goal.fooled(outputs, y) & better & state.alive[inputs]]
        state.mark_fooled(fooled, state.points[fooled], state.after[fooled], "descent")
        state.on_batch(state)
        return inputs[lowest[inputs] >= 0]

    for steps, *lengths in _RUNS[: effort.runs]:
        if len(todo):
            before = lowest.clone()
            todo = runtime.batches.map(todo, partial(attack, steps, lengths[not threat.separable]))
    left, gaining = state.survivors(), before - lowest > 0.25 * lowest
    flat = ((lowest == clean) | (runtime.model.cost.backward == backward)) & (threat.eps > 0)
    state.conclude({"flat": flat, runtime.diagnosis.cause: True, "gaining": gaining})
    return SearchStats(flat=int(flat[left].sum()), still_falling=bool(gaining[left].any()))
