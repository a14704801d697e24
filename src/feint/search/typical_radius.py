"""Sets a model up for a search that has no one radius."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from torch import Tensor

from feint.engine.engine import Engine
from feint.engine.runtime import Runtime, fit_smoothing, tune
from feint.search.batch import Batch
from feint.search.diagnosis import examine
from feint.search.steps.pgd import Descent, StepPlan
from feint.threats.threat import Threat

_TRIAL = Descent("trial", 5, (StepPlan((0.5, 0.05), stride=0.7),))


def _at(threat: Threat, radius: float) -> Threat:
    return replace(threat, eps=max(1, round(radius)) if threat.whole else radius)


def _typical(engine: Engine, threat: Threat, x: Tensor, y: Tensor) -> float:
    """Roughly the radius at which a short descent fools half of these inputs."""
    clean = engine.margins(x, y)
    right = (clean.amin(1) >= 0) & clean.amin(1).isfinite()
    if not right.any():
        return threat.eps / 16
    x, y, targets = x[right], y[right], clean[right].argmin(1)
    low, high = -16.0, 0.0
    for _ in range(5):
        middle = (low + high) / 2
        trial = _at(threat, threat.eps * 2**middle)
        fit_smoothing(engine, trial, x, y, targets)
        fooled = _TRIAL(engine, Batch(trial, x, y, targets=targets)).values < 0
        low, high = (low, middle) if 2 * int(fooled.sum()) >= len(x) else (middle, high)
    return threat.eps * 2 ** ((low + high) / 2)


def prepare(runtime: Runtime, threat: Threat, x: Tensor, y: Tensor, fast: bool) -> float:
    """Choose gradients and tune at the typical size of an example, and return that size.

    `threat.eps` is the largest change to look at.
    """
    examine(runtime, _at(threat, threat.eps / 16), x, y)
    engine = (runtime.twin or runtime).exact
    typical = _at(threat, runtime.on_sample(x, y, partial(_typical, engine, threat), 8))
    tune(runtime, typical, x, y, fast, any_radius=True)
    return typical.eps
