"""A quantised model's float twin as a `Model`, and how near it is to the model itself."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from feint.errors import FeintError
from feint.models.model import Model
from feint.models.readout import matching_readout

#: A twin follows its model if their scores differ by at most this share of the scores' spread.
_APART = 0.5


@torch.no_grad()
def float_twin(model: Model, x: Tensor) -> Model | None:
    """The twin, called and read like `model`. None if it has none that runs on the batch `x`."""
    if model.quantisation is None or model.quantisation.twin is None or not model.inside:
        return None
    module, x = model.quantisation.twin, x[torch.arange(model.least) % len(x)]
    twin = replace(model, module=module, quantisation=None, differentiable=True)
    try:
        twin.readout = matching_readout(model.readout, model.raw, twin.raw, x)
        return twin if twin(x).shape == model(x).shape else None
    except FeintError:
        return None


def follows(twin_scores: Tensor, scores: Tensor) -> bool:
    """Whether a twin's scores (batch × outputs) are a model's, but for a little rounding."""
    error = twin_scores - scores
    if scores.shape[1] > 1:  # adding to all of an input's scores changes no answer
        error, scores = (each - each.mean(1, keepdim=True) for each in (error, scores))
    return bool(error.norm() <= _APART * (scores - scores.mean()).norm())
