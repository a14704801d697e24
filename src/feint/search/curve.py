"""Accuracy against radius, for little more than the cost of one radius."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from feint.search.one_radius import is_erratic, search_radius
from feint.search.schedule import FOLLOW_UP, Effort
from feint.search.scheduler import Scheduler, SearchStats
from feint.search.smallest_change import SmallestExamples
from feint.search.state import AttackState
from feint.threats.threat import Threat

#: A curve has about so many radii, which cover this share of the examples.
_POINTS, _COVERED = 8, 0.9
#: Gaps are stretched by at most the inverse of this, which keeps them within the ladder's table.
_LEAST_SCALE = 0.25


def round_radii(sizes: Tensor, threat: Threat) -> list[float]:
    """Evenly spaced round radii that cover most of these sizes."""
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    if not len(sizes):
        return [threat.eps]
    top = float(sizes.kthvalue(math.ceil(_COVERED * len(sizes))).values)
    levels = threat.levels(top)
    rough = top * levels / _POINTS
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= rough * 0.8)
    step = max(1, step) if threat.whole else step
    count = math.ceil(top * levels / step)
    radii = [float(f"{step * at:.6g}") / levels for at in range(1, count + 1)]
    return [radius for radius in radii if radius < threat.eps] or [threat.eps]


def search_curve(
    state: AttackState,
    radii: Sequence[float],
    guess: float,
    effort: Effort,
    calibration: SearchStats,
) -> SearchStats:
    """Put each input's smallest example in the state, and search again at the next radius down.

    The state's own radius is the largest. With no `radii`, the calibration shard chooses them.
    """
    smallest = SmallestExamples(state.runtime, state.threat, state.x, state.y, state.generator)
    erratic = is_erratic(state)
    stages = (effort.widened() if erratic else effort).curve
    stages = effort.stages if state.threat.memory else stages  # sparse ones need longer

    def adopt(smaller: AttackState, inputs: Tensor) -> Tensor:
        new = smaller.correct & ~smaller.alive
        smallest.adopt(inputs[new], smaller.points[new], smaller.after[new])
        return inputs[new]

    def hand_over() -> None:
        rows = smallest.found()
        state.mark_fooled(rows, smallest.points[rows], smallest.outputs[rows], "shrinking descent")

    if not radii:  # at a radius that allows everything, a search would find only huge examples
        smallest.search(state.survivors(), guess, stages)
        hand_over()
    known = smallest.sizes.isfinite()
    findings = search_radius(state, effort, calibration)
    fooled = adopt(state, torch.arange(len(state.x), device=state.x.device))
    smallest.search(fooled[~known[fooled]], guess, stages)

    findings.radii = list(radii or calibration.radii or round_radii(smallest.sizes, state.threat))
    steps = smallest.sizes.new_tensor(findings.radii)
    # The descent has done some of the work, unless it is erratic.
    effort = effort.widened() if erratic else replace(effort, price=effort.price / 4)
    while len(fooled := fooled[smallest.sizes[fooled] > steps[0]]):
        below = steps[torch.searchsorted(steps, smallest.sizes[fooled]) - 1]
        smaller = state.among(fooled, below, len(state.x) * len(below.unique()))
        if not erratic:  # a run gains less at a smaller radius, so there the same margin is further
            smaller.scale *= (below / steps[-1]).clamp(min=_LEAST_SCALE)[:, None]
        more = Scheduler(smaller, effort, findings if findings.chances else calibration).run()
        findings = replace(
            findings,
            flat=findings.flat + more.flat,
            still_falling=findings.still_falling or (more.still_falling and len(fooled) > 64),
            unbounded_failed=findings.unbounded_failed or more.unbounded_failed,
        )
        for cause, flags in smaller.causes.items():
            state.doubt(cause, torch.zeros_like(state.alive).index_put_((fooled,), flags))
        state.proved_radii[fooled[smaller.proved]] = below[smaller.proved]
        fooled = adopt(smaller, fooled)
        smallest.search(fooled, guess, FOLLOW_UP)
        effort = replace(effort, budget=effort.budget // (2 if erratic else 4))
    hand_over()
    return findings
