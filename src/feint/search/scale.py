"""Sets a model up for a search that has no one radius."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from feint.core.threat import Threat
from feint.search import gradients
from feint.search.descent import Descent
from feint.search.engine import Engine
from feint.search.method import Rows
from feint.search.runtime import Runtime, tune

_TRIAL = Descent("trial", 2)


def _at(threat: Threat, radius: float) -> Threat:
    return replace(threat, eps=max(1, round(radius)) if threat.whole else radius)


def _typical(engine: Engine, threat: Threat, x: Tensor, y: Tensor) -> float:
    """Roughly the radius at which a short descent fools half of these inputs."""
    clean = engine.margins(x, y)
    right = (clean.amin(1) >= 0) & clean.amin(1).isfinite()
    if not right.any():
        return threat.eps / 16
    x, y, routes = x[right], y[right], clean[right].argmin(1)
    low, high = (torch.full_like(threat.radii(x), end) for end in (-16, 0))
    for _ in range(5):
        middle = (low + high) / 2
        radii = threat.eps * 2**middle
        rows = Rows(threat, x, y, radii.ceil() if threat.whole else radii, routes=routes)
        fell = _TRIAL(engine, rows).values < 0
        low, high = low.where(fell, middle), middle.where(fell, high)
    return threat.eps * 2 ** float(low.median())


def prepare(runtime: Runtime, threat: Threat, x: Tensor, y: Tensor, fast: bool) -> float:
    """Choose gradients and tune at the typical size of an example, and return that size.

    `threat.eps` is the largest change to look at.
    """
    gradients.choose(runtime, _at(threat, threat.eps / 16), x, y)
    typical = _at(threat, runtime.on_sample(x, y, partial(_typical, runtime.exact, threat), 8))
    tune(runtime, typical, x, y, fast)
    runtime.exact.smoothing.radius = None if threat.whole else typical.eps
    return typical.eps
