"""The race's checks on itself."""

from __future__ import annotations

from itertools import islice

import torch

from feint.core.norms import Linf
from feint.search.field import Field
from feint.search.method import Method, Rows

_TRIED = 4


def unbounded_attack_fails(field: Field, method: Method) -> bool:
    """Whether `method`, free to change anything, fools none of a few survivors.

    Only survivors count for which another input shows that the goal can be met.
    """
    goal, outputs = field.engine.goal, field.outputs

    def possible(at: int) -> bool:
        return bool(goal.fooled(outputs, field.y[[at] * len(outputs)]).any())

    candidates = field.survivors()[: 16 * _TRIED].tolist()
    inputs = torch.tensor(list(islice(filter(possible, candidates), _TRIED)), device=outputs.device)
    if not len(inputs):
        return False
    low, high = field.threat.bounds
    threat = Linf(high - low, low, high)

    def attack(part: torch.Tensor) -> torch.Tensor:
        rows = Rows(threat, field.x[part], field.y[part], routes=field.lowest[part].argmin(1))
        return method(field.engine, rows, field.generator).margins.amin(1)

    return bool((field.runtime.batches.map(inputs, attack) > 0).all())


def saturated(field: Field) -> int:
    """How many survivors have scores that sit at their limit and never moved.

    Such scores say nothing of how near a mistake is. Scores that are constant around an input but
    short of their limit, as a forest's can be, do.
    """
    inputs = field.survivors()
    margins = field.clean.amin(1)
    stuck = (field.lowest == field.clean).all(1) & (
        margins == margins[field.correct & field.open].max()
    )
    still = inputs[stuck[inputs]]
    if not len(still):
        return 0
    return int((field.margins_at(still, "random") == field.clean[still]).all(1).sum())
