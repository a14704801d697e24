"""Detects a model whose output depends on earlier calls or on the rest of the batch."""

from __future__ import annotations

import torch
from torch import Tensor

from feint.models.model import Model
from feint.randomness import seeded

#: A random model's scores are means of so many calls, which must differ by so many standard errors.
_CALLS, _STANDARD_ERRORS = 16, 8.0
#: Rounding may move a score by this share of the scores' span, plus so many machine epsilons.
_SPAN_TOLERANCE, _EPSILONS = 1e-3, 8
#: Scores drift if the mean square step between calls is under this share of their variance.
_DRIFT = 0.3
_STATE = (
    "The model's answer depends on earlier calls, so no example would repeat. Reset its state at "
    "the start of each call."
)
_BATCH = (
    "The model's answer depends on the rest of the batch, so no example would repeat. Give its "
    "batch norm running statistics, or give --batch-size 1 if it is deployed one input at a time."
)


def inconsistency(model: Model, pair: Tensor, batch: Tensor) -> str | None:
    """A message if the scores of `pair[0]` depend on anything but that input; otherwise None.

    `pair` is 2 × ..., and `batch` is the pair, or its first input if batches hold only one.
    """
    calls, x = 1 if model.draws == 1 else _CALLS, batch.to(model.device)
    first, other = (one.to(x).expand_as(x) for one in pair)

    def call(batch: Tensor) -> Tensor:
        with torch.no_grad():
            return model(batch)[0].double().nan_to_num(0, 0, 0)

    def repeat(*batches: Tensor) -> Tensor:
        """Calls × classes: the scores from the last batch, each time after the others."""
        return torch.stack([[call(one) for one in batches][-1] for _ in range(calls)])

    with seeded(0, model.device):
        call(other if calls > 1 else first)
        alone, among, later = repeat(first), repeat(x), repeat(other, first)
    size = alone.abs().max()
    span = (alone[0].max() - alone[0].min()) if alone.shape[1] > 1 else size
    rounding = _SPAN_TOLERANCE * span + _EPSILONS * torch.finfo(model.dtype).eps * size

    def differs(outputs: Tensor) -> bool:
        spread = (outputs.var(0, correction=0) + alone.var(0, correction=0)) / calls
        noise = rounding + _STANDARD_ERRORS * spread.sqrt()
        return bool(((outputs - alone).mean(0).abs() > noise).any())

    # Fresh noise differs as much between neighbouring calls as between any two. A drift does not.
    spread = alone.var(0, correction=0).sum()
    drifts = calls > 1 and alone.diff(dim=0).square().mean(0).sum() < _DRIFT * spread
    return _STATE if drifts or differs(later) else _BATCH if differs(among) else None
