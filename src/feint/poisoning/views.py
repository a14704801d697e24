"""Two representations of each training input: its own values, and the model's last features."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.stealth.features import find_layers, reading
from feint.stealth.subject import Subject
from feint.threats.lp import channel_axis

#: Wider views are averaged down to these many values.
_INPUT_VALUES, _FEATURES = 1024, 512
#: Covariances are taken from this many inputs.
_COVARIANCE_SAMPLE = 20_000


class Representations(NamedTuple):
    #: N × values, and what the last layer reads as N × features.
    inputs: Tensor
    features: Tensor
    #: The model's class for each input, and its probability for the input's own label.
    answers: Tensor
    belief: Tensor


def _pooled(values: Tensor, most: int) -> Tensor:
    values = values.float()
    if values[0].numel() <= most:
        return values.flatten(1)
    if values.ndim == 4 and min(values.shape[1:]) <= 4:
        values = values.movedim(channel_axis(values.shape[1:]) + 1, 1)
        return F.adaptive_avg_pool2d(values, math.isqrt(most // values.shape[1])).flatten(1)
    return F.adaptive_avg_pool1d(values.flatten(1), most)


def representations_of(subject: Subject, y: Tensor) -> Representations:
    """Both representations and the predictions, from one pass over the data."""
    last, done = find_layers(subject)[-1:], 0

    def represent(x: Tensor) -> list[Tensor]:
        seen: list[Tensor] = []
        with reading(last, lambda _, h: seen.append(h)):
            scores = subject.model(x)
        if scores.shape[1] == 1:
            scores = F.pad(scores, (1, 0))
        belief = scores.softmax(1).gather(1, y[done : done + len(x), None].to(x.device))[:, 0]
        parts = _pooled(x, _INPUT_VALUES), _pooled(seen[0] if seen else scores, _FEATURES)
        return [part.cpu() for part in (*parts, scores.argmax(1), belief)]

    columns: list[Tensor] = []
    for parts in subject.stream(represent):
        columns = columns or [part.new_empty(len(y), *part.shape[1:]) for part in parts]
        for column, part in zip(columns, parts, strict=True):
            column[done : done + len(part)] = part.nan_to_num(0, 0, 0)
        done += len(parts[0])
    return Representations(*columns)


def axes(values: Tensor) -> tuple[Tensor, Tensor]:
    """PCA of centred `values` (N × D): variances (D), largest first, and axes as columns."""
    some = values[torch.randperm(len(values))[:_COVARIANCE_SAMPLE]]
    variances, directions = torch.linalg.eigh((some.T @ some / len(some)).double())
    return variances.flip(0).clamp(min=0).float(), directions.flip(1).float()


def leading(values: Tensor, count: int) -> Tensor:
    """`values` (N × D) projected on their first principal axes: N × `count`."""
    centred = values - values.mean(0)
    return centred @ axes(centred)[1][:, :count]


def nearest(queries: Tensor, among: Tensor, count: int) -> Tensor:
    """The k nearest neighbours in `among` (N × D) of `queries` (Q × D), as Q × `count` indices."""
    lengths, rows = among.square().sum(1) / 2, max(32, 2**18 // len(among))
    blocks = (torch.addmm(lengths, block, among.T, alpha=-1) for block in queries.split(rows))
    count = min(count, len(among))
    return torch.cat([block.topk(count, largest=False).indices for block in blocks])
