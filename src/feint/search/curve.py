"""Accuracy against radius, for little more than the cost of one radius."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from feint.search import schedule
from feint.search.scheduler import Findings, Scheduler
from feint.search.smallest_change import Record
from feint.search.state import AttackState
from feint.threats.threat import Threat

_POINTS = 8
#: Survivors whose gap is under this, times the effort's caution, are worth shrinking.
_NEAR = 0.25


def round_radii(sizes: Tensor, threat: Threat) -> list[float]:
    """Evenly spaced round radii that cover most of these sizes."""
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    if not len(sizes):
        return [threat.eps]
    top = float(sizes.kthvalue(math.ceil(0.9 * len(sizes))).values)
    levels = 255 if threat.name == "linf" and threat.bounds == (0, 1) and top < 0.1 else 1
    rough = top * levels / _POINTS
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= rough * 0.8)
    step = max(1, step) if threat.whole else step
    radii = [
        float(f"{step * at:.6g}") / levels for at in range(1, math.ceil(top * levels / step) + 1)
    ]
    return [radius for radius in radii if radius < threat.eps] or [threat.eps]


def _erratic(state: AttackState) -> bool:
    """Whether one descent says little about the next."""
    return bool(state.threat.memory) or state.runtime.exact.goal.ridged


def search_radius(state: AttackState, effort: schedule.Effort, calibration: Findings) -> Findings:
    """Race at the field's radius. A sparse change is often found only by shrinking a larger one."""
    threat = state.threat
    findings = Scheduler(state, effort.widened() if _erratic(state) else effort, calibration).run()
    if threat.memory and threat.eps and len(inputs := state.survivors()):
        near = inputs[state.nearest_gaps(inputs) < _NEAR * effort.caution]
        wide = replace(threat, eps=min(3 * threat.eps, threat.widest(state.x.shape[1:])))
        record = Record(state.runtime, wide, state.x, state.y, state.generator)
        record.search(near, 1.3 * threat.eps, effort.stages)
        small = (record.sizes <= state.radii).nonzero()[:, 0]
        state.points[small] = record.points[small]
        state.confirm(small, "shrinking descent")
        state.causes = {cause: flags & state.alive for cause, flags in state.causes.items()}
    return findings


def trace(
    state: AttackState,
    radii: Sequence[float],
    guess: float,
    effort: schedule.Effort,
    calibration: Findings,
) -> Findings:
    """Leave each input's smallest example in the field, and race it at the next radius down.

    The field's own radius is the largest. With no `radii`, the calibration shard chooses them.
    """
    record = Record(state.runtime, state.threat, state.x, state.y, state.generator)
    stages = effort.stages if state.threat.memory else effort.curve  # sparse ones need longer

    def adopt(raced: AttackState, inputs: Tensor) -> Tensor:
        fell = raced.correct & ~raced.alive
        record.adopt(inputs[fell], raced.points[fell], raced.after[fell])
        return inputs[fell]

    if not radii:  # at a radius that allows everything, a search would find only huge examples
        record.search(state.survivors(), guess, stages)
        state.fall(record.found(), record.points, record.outputs, "shrinking descent")
    known = record.sizes.isfinite()
    findings = search_radius(state, effort, calibration)
    fallen = adopt(state, torch.arange(len(state.x), device=state.x.device))
    record.search(fallen[~known[fallen]], guess, stages)

    findings.radii = list(radii or calibration.radii or round_radii(record.sizes, state.threat))
    steps = record.sizes.new_tensor(findings.radii)
    erratic = _erratic(state)
    # The descent has done some of the work, unless it is erratic.
    effort = effort.widened() if erratic else replace(effort, budget=effort.budget // 2)
    while len(fallen := fallen[record.sizes[fallen] > steps[0]]):
        below = steps[torch.searchsorted(steps, record.sizes[fallen]) - 1]
        raced = state.among(fallen, below)
        more = Scheduler(raced, effort, findings if findings.chances else calibration).run()
        findings = replace(
            findings,
            flat=findings.flat + more.flat,
            still_falling=findings.still_falling or (more.still_falling and len(fallen) > 64),
            unbounded_failed=findings.unbounded_failed or more.unbounded_failed,
        )
        for cause, flags in raced.causes.items():
            state.doubt(cause, torch.zeros_like(state.alive).index_put_((fallen,), flags))
        fallen = adopt(raced, fallen)
        record.search(fallen, guess, schedule.FOLLOW_UP)
        effort = replace(effort, budget=effort.budget // (2 if erratic else 4))
    found = record.found()
    state.points[found], state.after[found] = record.points[found], record.outputs[found]
    return findings
