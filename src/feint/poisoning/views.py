"""Two representations of each training input: its own values, and the model's last features."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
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
#: Rows that are worked on at once, so that they stay in the processor's cache.
_BLOCK = 2048
#: A product with a triangular matrix is made in bands of so many columns, which skips its zeros.
_BAND = 192
#: PCA follows this many more axes than it returns, for so many rounds.
_SPARE_AXES, _POWER_ROUNDS = 16, 4


class Representations(NamedTuple):
    #: The inputs' own values, and what the last layer reads.
    inputs: Space
    features: Space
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
            torch.nan_to_num(part, 0, 0, 0, out=column[done : done + len(part)])
        done += len(parts[0])
    inputs, features, answers, belief = columns
    return Representations(Space(inputs, y), Space(features, y), answers, belief)


class Space:
    """One representation, `values` (N × D), with its spread within and between the classes `y`."""

    def __init__(self, values: Tensor, y: Tensor) -> None:
        self.values, self._member = values, y.unique(return_inverse=True)[1]
        self._counts = self._member.bincount()[:, None]
        sums = values.new_zeros(len(self._counts), values.shape[1])
        self._means = sums.index_add_(0, self._member, values) / self._counts
        some = torch.randperm(len(values))[:_COVARIANCE_SAMPLE]
        # NumPy computes only half of a symmetric product.
        parts = (self._centred(rows).numpy() for rows in some.split(_BLOCK))
        self._within = torch.as_tensor(sum(part.T @ part for part in parts)) / len(some)

    def _centred(self, rows: Tensor) -> Tensor:
        return self.values.index_select(0, rows).sub_(self._means[self._member[rows]])

    def leading(self, count: int) -> Tensor:
        """All the values, centred and projected on their first principal axes: N × `count`."""
        shares = self._counts / len(self.values)
        mean = (shares * self._means).sum(0)
        between = (self._means - mean) * shares.sqrt()
        covariance = self._within.addmm(between.T, between)
        axes = top_axes(covariance, count, _SPARE_AXES).T
        return torch.cat([(part - mean) @ axes for part in self.values.split(_BLOCK)])

    @cached_property
    def _whitener(self) -> np.ndarray:
        """D × D and upper triangular: the inverse Cholesky factor of the covariance and a ridge."""
        (inputs, width), covariance = self.values.shape, self._within.double()
        covariance.diagonal().add_(covariance.diagonal().mean() * (0.01 + width / inputs) + 1e-20)
        factor = torch.linalg.cholesky(covariance).float()
        return torch.linalg.solve_triangular(factor, torch.eye(width), upper=False).T.numpy()

    def whitened(self, rows: Tensor) -> Tensor:
        """These rows less their class means, whitened by the within-class covariance: rows × D."""
        z = self._centred(rows).numpy()
        # From the right, a band of columns is needed no more once its own product is made.
        for start in reversed(range(0, z.shape[1], _BAND)):
            end = start + _BAND
            z[:, start:end] = z[:, :end] @ self._whitener[:end, start:end]
        return torch.from_numpy(z)


def top_axes(values: Tensor, count: int, spare: int) -> Tensor:
    """The first right singular vectors of `values` (N × D), as `count` × D.

    By subspace iteration (Halko, Martinsson and Tropp, 2011) on `spare` more. The thin factor is
    always on the left, which makes it three times as quick as `torch.svd_lowrank`.
    """
    basis = torch.randn(min(count + spare, *values.shape), len(values)) @ values
    for _ in range(_POWER_ROUNDS):
        basis = torch.linalg.qr(basis.T).Q.T @ values.T
        basis = torch.linalg.qr(basis.T).Q.T @ values
    return torch.linalg.svd(basis, full_matrices=False).Vh[:count]


def nearest(queries: Tensor, among: Tensor, count: int, own: Tensor | None = None) -> Tensor:
    """The k nearest neighbours in `among` (N × D) of `queries` (Q × D), as Q × `count` indices.

    `own` (Q) is each query's own place in `among`, which is passed over, or -1. The neighbours are
    exact, and in no order. `among` is dealt into bins, and only the `count` bins with the nearest
    members are opened, since no other can hold one of the `count` nearest.
    """
    count = min(count, len(among))
    depth = math.isqrt(len(among) // count)
    bins = len(among) // depth + 1  # so the last place, -1, is always padding
    # With a 1 after each query, one product gives |a|² / 2 - q·a, which ranks as distance does.
    table = among.new_zeros(among.shape[1] + 1, depth * bins)
    table[:-1, : len(among)], table[-1] = -among.T, torch.finfo(among.dtype).max
    table[-1, : len(among)] = among.square().sum(1) / 2
    found, rows, queries = [], max(32, 2**19 // len(among)), F.pad(queries, (0, 1), value=1)
    for start in range(0, len(queries), rows):
        distances = queries[start : start + rows] @ table
        if own is not None:
            distances[torch.arange(len(distances)), own[start : start + rows]] = torch.inf
        distances = distances.view(-1, depth, bins)
        opened = _lowest(distances.amin(1), count)
        at = _lowest(distances.gather(2, opened[:, None].expand(-1, depth, -1)).flatten(1), count)
        found.append(at // count * bins + opened.gather(1, at % count))
    return torch.cat(found)


def _lowest(values: Tensor, count: int) -> Tensor:
    """Where the `count` lowest of each row are. NumPy's selection is quicker than `topk`."""
    return torch.from_numpy(values.numpy().argpartition(count - 1)[:, :count])
