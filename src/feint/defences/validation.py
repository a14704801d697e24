"""Quick measurements of a model that is being trained."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from feint.data.in_memory import InMemoryData
from feint.defences.losses import evaluating
from feint.engine.batching import Batches
from feint.engine.engine import Engine
from feint.engine.runtime import fit_smoothing
from feint.goals import Losses, Untargeted
from feint.models.model import Model
from feint.search.batch import Batch
from feint.search.steps.pgd import Descent, StepPlan
from feint.threats.threat import Threat

#: Training never meets the smoothed gradient, and so cannot learn to mislead it.
_ATTACKS = (
    Descent("smoothed", 5, (StepPlan((0.3, 0.02), stride=0.7, power=1),)),
    Descent("plain", 5, (StepPlan(stride=0.25, power=1),)),
)
_SMOOTHING_SAMPLE = 16


def accuracy(
    model: Model,
    data: InMemoryData,
    batches: Batches,
    change: Callable[[Tensor], Tensor] = lambda x: x,
) -> float:
    def right(rows: Tensor) -> Tensor:
        x, y = data.batch(rows, model.device)
        return ~Untargeted().fooled(model(change(x)), y)

    with torch.no_grad(), evaluating(model.module):
        return float(batches.map(torch.arange(len(data)), right).double().mean())


def robust_accuracy(model: Model, data: InMemoryData, batches: Batches, threat: Threat) -> float:
    """The accuracy under two 5-step PGD attacks, from the same random starts each time."""
    if not threat.eps:
        return accuracy(model, data, batches)
    engine = Engine(model, Losses(Untargeted().nearest))
    generator = torch.Generator(model.device).manual_seed(0)

    def count_robust(at: Tensor) -> Tensor:
        x, y = data.batch(at, model.device)
        rows = Batch(threat, x, y, points=threat.sample(x, generator))
        if not engine.smoothing:
            fit_smoothing(engine, threat, *(t[:_SMOOTHING_SAMPLE] for t in (x, y, rows.targets)))
        for attack in _ATTACKS:
            tally = attack(engine, rows)
            if not (left := tally.values >= 0).any():
                return at.new_zeros(1)
            x, y = x[left], y[left]
            rows = Batch(threat, x, y, points=tally.points[left])
        return at.new_full((1,), len(rows))

    with evaluating(model.module):
        return int(batches.map(torch.arange(len(data)), count_robust).sum()) / len(data)
