"""Two views of each training input: as it is, and as the model sees it."""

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
_FITTED_ON = 20_000


class Views(NamedTuple):
    inputs: Tensor
    #: What the last layer reads.
    features: Tensor
    #: The model's class for each input, and its probability for the input's own label.
    answers: Tensor
    belief: Tensor


def _narrowed(values: Tensor, most: int) -> Tensor:
    values = values.float()
    if values[0].numel() <= most:
        return values.flatten(1)
    if values.ndim == 4 and min(values.shape[1:]) <= 4:
        values = values.movedim(channel_axis(values.shape[1:]) + 1, 1)
        return F.adaptive_avg_pool2d(values, math.isqrt(most // values.shape[1])).flatten(1)
    return F.adaptive_avg_pool1d(values.flatten(1), most)


def views_of(subject: Subject, y: Tensor) -> Views:
    """One pass over the data."""
    last, done = find_layers(subject)[-1:], 0

    def look(x: Tensor) -> list[Tensor]:
        seen: list[Tensor] = []
        with reading(last, lambda _, h: seen.append(h)):
            scores = subject.model(x)
        scores = (
            torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores
        )
        belief = scores.softmax(1).gather(1, y[done : done + len(x), None].to(x.device))[:, 0]
        parts = _narrowed(x, _INPUT_VALUES), _narrowed(seen[0] if seen else scores, _FEATURES)
        return [part.cpu() for part in (*parts, scores.argmax(1), belief)]

    columns: list[Tensor] = []
    for parts in subject.stream(look):
        columns = columns or [part.new_empty(len(y), *part.shape[1:]) for part in parts]
        for column, part in zip(columns, parts, strict=True):
            column[done : done + len(part)] = part.nan_to_num(0, 0, 0)
        done += len(parts[0])
    return Views(*columns)


def axes(values: Tensor) -> tuple[Tensor, Tensor]:
    """The variances along the principal axes of centred values, largest first, and those axes."""
    some = values[torch.randperm(len(values))[:_FITTED_ON]]
    variances, directions = torch.linalg.eigh((some.T @ some / len(some)).double())
    return variances.flip(0).clamp(min=0).float(), directions.flip(1).float()


def leading(values: Tensor, count: int) -> Tensor:
    """The values along their first principal axes."""
    centred = values - values.mean(0)
    return centred @ axes(centred)[1][:, :count]


def nearest(queries: Tensor, among: Tensor, count: int) -> Tensor:
    """For each query, the positions of its nearest. It works in blocks, never on all pairs."""
    lengths, rows = among.square().sum(1) / 2, max(32, 2**18 // len(among))
    blocks = (torch.addmm(lengths, block, among.T, alpha=-1) for block in queries.split(rows))
    return torch.cat(
        [block.topk(min(count, len(among)), largest=False).indices for block in blocks]
    )
