"""Accuracy against radius, for little more than the cost of one radius."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from feint.core.threat import Threat
from feint.search import plan
from feint.search.field import Field
from feint.search.race import Findings, Race
from feint.search.smallest import Record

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


def _erratic(field: Field) -> bool:
    """Whether one descent says little about the next."""
    return bool(field.threat.memory) or field.runtime.exact.goal.ridged


def settle(field: Field, effort: plan.Effort, pilot: Findings) -> Findings:
    """Race at the field's radius. A sparse change is often found only by shrinking a larger one."""
    threat = field.threat
    findings = Race(field, effort.widened() if _erratic(field) else effort, pilot).run()
    if threat.memory and threat.eps and len(inputs := field.survivors()):
        near = inputs[field.nearest_gaps(inputs) < _NEAR * effort.caution]
        wide = replace(threat, eps=min(3 * threat.eps, threat.widest(field.x.shape[1:])))
        record = Record(field.runtime, wide, field.x, field.y, field.generator)
        record.search(near, 1.3 * threat.eps, effort.stages)
        small = (record.sizes <= field.radii).nonzero()[:, 0]
        field.points[small] = record.points[small]
        field.confirm(small, "shrinking descent")
        field.causes = {cause: flags & field.alive for cause, flags in field.causes.items()}
    return findings


def trace(
    field: Field, radii: Sequence[float], guess: float, effort: plan.Effort, pilot: Findings
) -> Findings:
    """Leave each input's smallest example in the field, and race it at the next radius down.

    The field's own radius is the largest. With no `radii`, the pilot chooses them.
    """
    record = Record(field.runtime, field.threat, field.x, field.y, field.generator)
    stages = effort.stages if field.threat.memory else effort.curve  # sparse ones need longer

    def adopt(raced: Field, inputs: Tensor) -> Tensor:
        fell = raced.correct & ~raced.alive
        record.adopt(inputs[fell], raced.points[fell], raced.after[fell])
        return inputs[fell]

    if not radii:  # at a radius that allows everything, a race would find only huge examples
        record.search(field.survivors(), guess, stages)
        field.fall(record.found(), record.points, record.outputs, "shrinking descent")
    known = record.sizes.isfinite()
    findings = settle(field, effort, pilot)
    fallen = adopt(field, torch.arange(len(field.x), device=field.x.device))
    record.search(fallen[~known[fallen]], guess, stages)

    findings.radii = list(radii or pilot.radii or round_radii(record.sizes, field.threat))
    steps = record.sizes.new_tensor(findings.radii)
    erratic = _erratic(field)
    # The descent has done some of the work, unless it is erratic.
    effort = effort.widened() if erratic else replace(effort, budget=effort.budget // 2)
    while len(fallen := fallen[record.sizes[fallen] > steps[0]]):
        below = steps[torch.searchsorted(steps, record.sizes[fallen]) - 1]
        raced = field.among(fallen, below)
        more = Race(raced, effort, findings if findings.chances else pilot).run()
        findings = replace(
            findings,
            flat=findings.flat + more.flat,
            still_falling=findings.still_falling or (more.still_falling and len(fallen) > 64),
            unbounded_failed=findings.unbounded_failed or more.unbounded_failed,
        )
        for cause, flags in raced.causes.items():
            field.doubt(cause, torch.zeros_like(field.alive).index_put_((fallen,), flags))
        fallen = adopt(raced, fallen)
        record.search(fallen, guess, plan.FOLLOW_UP)
        effort = replace(effort, budget=effort.budget // (2 if erratic else 4))
    found = record.found()
    field.points[found], field.after[found] = record.points[found], record.outputs[found]
    return findings
