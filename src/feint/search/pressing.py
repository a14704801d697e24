"""Ever longer descents, for goals whose passes are too dear or too uneven for the race."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from feint.core.goal import Losses
from feint.core.threat import per_row
from feint.search.descent import descend
from feint.search.engine import Engine
from feint.search.field import Field
from feint.search.method import Rows, Tally
from feint.search.plan import Effort
from feint.search.race import Findings

#: The steps of each run, and its first step in radii, under L∞ and under other norms.
_RUNS = ((12, 0.3, 0.3), (60, 0.15, 0.15), (150, 0.08, 0.1), (500, 0.05, 0.06), (1500, 0.03, 0.04))


def _run(engine: Engine, rows: Rows, steps: int, length: float) -> tuple[Tensor, Tensor]:
    """Descent with Adam's running means, which even out a gradient that is peaked in few places."""

    def move(rows: Rows, step: int) -> Tensor:
        usual = rows.gradient.flatten(1).abs().mean(1).clamp(min=1e-30)
        slope = rows.gradient / per_row(usual, rows.x)
        rows.mean = rows.mean.lerp(slope, 0.25) if step else slope
        rows.spread = rows.spread.lerp(slope.square(), 0.05) if step else slope.square()
        lengths = rows.threat.strides(
            rows.radii, length * (1 - 0.9 * step / steps) / rows.threat.stride
        )
        return rows.descended(rows.mean / (rows.spread.sqrt() + 0.1), lengths)

    tally = Tally(rows, 0.0)
    descend(engine, rows, steps, move, tally)
    return tally.points, tally.values


def press(field: Field, effort: Effort) -> Findings:
    """Lower the goal's loss, which is below zero once there is nothing left to gain."""
    runtime, goal, threat = field.runtime, field.runtime.exact.goal, field.threat
    todo, misled = field.survivors(), torch.zeros_like(field.alive)
    clean, backward = goal.loss(field.outputs, field.y), runtime.exact.model.cost.backward
    lowest, before = clean.clone(), clean

    def attack(steps: int, length: float, inputs: Tensor) -> Tensor:
        x, y = field.x[inputs], field.y[inputs]
        rows = Rows(threat, x, y, points=field.points[inputs])
        engine = runtime.exact if misled[inputs].any() else runtime.fast
        descent = partial(_run, engine.pursuing(Losses(goal.loss)), rows, steps, length)
        points, reached = runtime.once(inputs, field.generator, descent)
        points = threat.settle(x, points)
        outputs = runtime.judge(points)[0]
        loss = goal.loss(outputs, y).nan_to_num(-torch.inf)
        misled[inputs] |= (reached < 0) & (loss >= 0)  # by the rounding of a copy
        better = (loss < lowest[inputs]) & threat.contains(x, points)
        kept = inputs[better]
        field.points[kept], field.after[kept], lowest[kept] = (
            points[better],
            outputs[better],
            loss[better],
        )
        fell = inputs[goal.fooled(outputs, y) & better & field.alive[inputs]]
        field.fall(fell, field.points, field.after, "descent")
        field.on_batch(field)
        return inputs[lowest[inputs] >= 0]

    for steps, *lengths in _RUNS[: effort.runs]:
        if len(todo):
            before = lowest.clone()
            todo = runtime.batches.map(todo, partial(attack, steps, lengths[threat.name != "linf"]))
    left, gaining = field.survivors(), before - lowest > 0.25 * lowest
    flat = ((lowest == clean) | (runtime.exact.model.cost.backward == backward)) & (threat.eps > 0)
    field.conclude({"flat": flat, runtime.sight.cause: True, "gaining": gaining})
    return Findings(flat=int(flat[left].sum()), still_falling=bool(gaining[left].any()))
