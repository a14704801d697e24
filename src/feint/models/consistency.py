"""Notices a model whose answer to an input depends on something else."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from feint.models.model import Model
from feint.randomness import seeded

#: A random model is called this often for each mean, which must then differ by so many errors.
_CALLS, _ERRORS = 16, 8.0
_STATE = (
    "The model's answer depends on earlier calls, so no example would repeat. Reset its state at "
    "the start of each call."
)
_BATCH = (
    "The model's answer depends on the rest of the batch, so no example would repeat. Give its "
    "batch norm running statistics, or give --batch-size 1 if it is deployed one input at a time."
)


def inconsistency(model: Model, pair: Tensor, batch: Tensor) -> str | None:
    """A sentence on what else the scores of the first of a `pair` of inputs depend on, if any.

    `batch` is the pair, or its first input alone where only one goes through the model at once.
    """
    calls, x = 1 if model.draws == 1 else _CALLS, batch.to(model.device)
    first, other = (one.to(x).expand_as(x) for one in pair)

    def call(batch: Tensor) -> Tensor:
        with torch.no_grad():
            return model(batch)[0].double().nan_to_num(0, 0, 0)

    def after(earlier: Tensor | None, batch: Tensor) -> Callable[[], Tensor]:
        return lambda: [call(one) for one in (earlier, batch) if one is not None][-1]

    with seeded(0, model.device):
        call(other if calls > 1 else first)
        alone, among, later = (
            torch.stack([work() for _ in range(calls)])
            for work in (after(None, first), after(None, x), after(other, first))
        )
    size = alone.abs().max()
    span = (alone[0].max() - alone[0].min()) if alone.shape[1] > 1 else size
    rounding = 1e-3 * span + 8 * torch.finfo(model.dtype).eps * size

    def differs(outputs: Tensor) -> bool:
        spread = (outputs.var(0, correction=0) + alone.var(0, correction=0)) / calls
        return bool(((outputs - alone).mean(0).abs() > rounding + _ERRORS * spread.sqrt()).any())

    # Fresh noise differs as much between neighbouring calls as between any two. A drift does not.
    spread = alone.var(0, correction=0).sum()
    drifts = calls > 1 and alone.diff(dim=0).square().mean(0).sum() < 0.3 * spread
    return _STATE if drifts or differs(later) else _BATCH if differs(among) else None
