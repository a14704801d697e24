"""The race's checks on itself."""

from __future__ import annotations

import torch

from feint.core.threat import Linf
from feint.search.field import Field
from feint.search.method import Contenders, Method

_TRIED = 4


def unbounded_attack_fails(field: Field, method: Method) -> bool:
    """Whether `method`, free to change anything, fools none of a few survivors.

    Only survivors count for which another input shows that a different answer is possible.
    """
    inputs = field.survivors()
    inputs = inputs[(field.predictions[inputs, None] != field.predictions).any(1)][:_TRIED]
    if not len(inputs):
        return False
    low, high = field.threat.bounds
    threat = Linf(high - low, low, high)

    def attack(part: torch.Tensor) -> torch.Tensor:
        x, routes = field.x[part], field.lowest[part].argmin(1)
        rows = Contenders(x, field.y[part], routes, torch.zeros_like(part))
        return method(field.engine, threat, rows, x, field.generator).margins.amin(1)

    return bool((field.runtime.batches.map(inputs, attack) > 0).all())


def saturated(field: Field) -> int:
    """How many survivors have scores that sit at their limit and never moved.

    Such scores say nothing of how near a mistake is. Scores that are constant around an input but
    short of their limit, as a forest's can be, do.
    """
    inputs = field.survivors()
    margins = field.clean.amin(1)
    stuck = (field.lowest == field.clean).all(1) & (margins == margins[field.correct].max())
    still = inputs[stuck[inputs]]
    if not len(still) or field.threat.eps == 0:
        return 0
    return int((field.margins_at(still, "random") == field.clean[still]).all(1).sum())
