"""When nearly every input falls: how far the examples can be scaled down and still fool half.

A robust accuracy of zero says nothing of how close the model came. So the changes of a sample are
multiplied by one factor, which is found by bisection. That takes forward passes alone.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from feint.search.state import AttackState

#: A shard's examples are scaled down if at least this share of its searched inputs fell.
_FALLEN = 0.8
#: One input in so many is sampled, within these bounds for the whole run.
_STRIDE, _FEWEST, _MOST = 7, 12, 200
#: The factor is sought from 2 to the minus this, up to 1, in so many steps: to within a fifth.
_OCTAVES, _STEPS = 8, 5
#: Its multiples spread evenly between 0 and 1, so shards that are due part of an input take turns.
_GOLDEN = (math.sqrt(5) - 1) / 2


def sampled_sizes(state: AttackState, number: int, total: int | None) -> Tensor:
    """For shard `number` of a run on `total` inputs, the smallest sizes known for a sample (batch).

    A sampled input that has no example gets infinity, and an input outside the sample NaN. Every
    shard is sampled alike, so the median over all shards is an upper bound for the whole sample.
    """
    share = min(max(1 / _STRIDE, _FEWEST / total), _MOST / total, 1) if total else 1 / _STRIDE
    searched = (state.correct & state.open).nonzero()[:, 0]
    count = min(len(searched), int(share * len(searched) + (0.5 + number * _GOLDEN) % 1))
    # The clean margin says much about the size, so one input is taken from each of its quantiles.
    ranked = searched[state.clean[searched].amin(1).argsort(stable=True)]
    rows = ranked[[(2 * at + 1) * len(ranked) // (2 * count) for at in range(count)]]
    sizes = torch.full_like(state.alive, torch.nan, dtype=torch.float64)
    sizes[rows] = state.threat.measured(state.x[rows], state.points[rows])
    sizes[rows[state.alive[rows]]] = torch.inf
    if count and int((~state.alive[searched]).sum()) >= _FALLEN * len(searched):
        _bisect(state, rows[~state.alive[rows]], math.ceil(count / 2), sizes)
    return sizes


def _bisect(state: AttackState, rows: Tensor, needed: int, sizes: Tensor) -> None:
    """Seek the least factor at which `needed` of these examples fool, and lower their `sizes`."""
    low, high = -float(_OCTAVES), 0.0
    for _ in range(_STEPS):
        if not len(rows):
            return
        middle, x, radii = (low + high) / 2, state.x[rows], state.radii[rows]
        # The projection keeps a table's rows valid: no model is shown half of a category.
        points = state.threat.projection(x, radii)(x.lerp(state.points[rows], 2**middle))
        fooled = state.runtime.goal.fooled(state.runtime.judge(points)[0], state.y[rows])
        fooled &= state.threat.contains(x, points, radii)
        sizes[rows[fooled]] = state.threat.measured(x, points)[fooled]
        # Either way, only the inputs that could still decide the answer are tried again.
        if (fallen := int(fooled.sum())) >= needed:
            high, rows = middle, rows[fooled]
        else:
            low, rows, needed = middle, rows[~fooled], needed - fallen
