"""More models of synthetic traces, on which the search was not mended."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.unseen.attack import DEPLOYED, Choices, attacked, blurred
from benchmarks.unseen.signals import _LENGTH, _TRACES, _between, _heartbeats, _vibrations
from benchmarks.unseen.subject import COUNT, Subject, train


class _Markov(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.means = nn.Parameter(0.1 * torch.randn(4 * 5, 8))
        self.moves = nn.Parameter(torch.randn(4, 5, 5))

    def forward(self, x: Tensor) -> Tensor:
        frames = x.unflatten(1, (-1, 8))
        emissions = 16 * frames @ self.means.T - 8 * self.means.square().sum(1)
        moves, belief = self.moves.softmax(2), x.new_zeros(len(x), 4, 5)
        for emission in emissions.unflatten(2, (4, 5)).unbind(1):
            moved = torch.einsum("ncs,cst->nct", belief.softmax(2), moves).log()
            belief = belief.logsumexp(2, keepdim=True) + moved + emission
        return belief.logsumexp(2)


def hidden_markov() -> Subject:
    """A hidden Markov model for each class, scored by the forward algorithm."""
    x, y = _heartbeats()
    net = train(_Markov(), x, y, 6, 3e-2)
    return attacked(net, x, y, 0.018, low=-1, steps=40, restarts=2, random_steps=200)


class _Alarm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rebuild = nn.Sequential(
            nn.Linear(_LENGTH, 32), nn.ELU(), nn.Linear(32, 5), nn.Linear(5, 48), nn.ELU(),
            nn.Linear(48, _LENGTH),
        )  # fmt: skip
        self.register_buffer("limit", torch.ones(()))

    def error(self, x: Tensor) -> Tensor:
        return (self.rebuild(x) - x).square().mean(1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([self.limit.expand(len(x)), self.error(x)], 1)


def autoencoder_alarm() -> Subject:
    """A beat is abnormal if an autoencoder of normal ones rebuilds it badly."""
    (x, y), net = _heartbeats(), _Alarm()
    normal = x[COUNT:][y[COUNT:] == 0]
    train(net, x, y, 25, 1e-2, lambda v, labels: net.error(v[labels == 0]).mean())
    net.limit = 1.2 * net.error(normal).quantile(0.97)
    return attacked(net, x, (y > 0).long(), 0.022, low=-1, restarts=4)


def linear_prediction() -> Subject:
    """A closed function in NumPy: each trace's autoregressive coefficients, then a perceptron."""
    x, y = _vibrations()
    gaps = abs(np.arange(8)[:, None] - np.arange(8))

    def coefficients(v: Any, library: ModuleType) -> Any:
        """N × 8, from the Yule-Walker equations. `library` is NumPy or PyTorch."""
        lags = library.stack([(v[:, k:] * v[:, : _LENGTH - k]).sum(1) for k in range(9)], 1)
        return 4 * library.linalg.solve(lags[:, gaps], lags[:, 1:, None])[:, :, 0]

    net = nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 4))
    train(net, coefficients(x, torch), y, 30, 1e-2)
    first, shift, second, bias = (one.numpy() for one in net.parameters())

    def classify(traces: np.ndarray) -> np.ndarray:
        return np.tanh(coefficients(np.asarray(traces), np) @ first.T + shift) @ second.T + bias

    guides = [lambda v, _: net(coefficients(v, torch))]
    return attacked(classify, x, y, 0.016, guides, low=-1, restarts=3, random_steps=500)


def seasonal_forecast() -> Subject:
    """A regressor in NumPy: Holt-Winters smoothing of the logarithm of sales, three steps ahead.

    Each forecast only rises or only falls with each value, so its extremes are at known corners.
    """
    time, eps, tolerance = torch.arange(_LENGTH + 3), 0.01, 4.5
    season = _between(0.1, 0.4) * (2 * math.pi * (time / 12 + _between(0, 1))).sin()
    logs = _between(-1.8, -0.9) + _between(-0.003, 0.003) * time + season
    sales = (logs + 0.05 * torch.randn_like(logs)).exp().clamp(0, 1)[:COUNT]
    x, y = sales[:, :_LENGTH].contiguous(), 100 * sales[:, _LENGTH:]

    def smooth(series: np.ndarray) -> np.ndarray:
        level = series[:, :12].mean(1)
        trend, seasons = np.zeros_like(level), series[:, :12].T - level
        for step in range(12, _LENGTH):
            error = series[:, step] - level - trend - seasons[step % 12]
            level, trend = level + trend + 0.3 * error, trend + 0.02 * error
            seasons[step % 12] += 0.25 * error
        return np.stack([level + (k + 1) * trend + seasons[k] for k in range(3)], 1)

    def forecast(traces: np.ndarray) -> np.ndarray:
        return np.expm1(smooth(np.log1p(100 * np.asarray(traces))))

    def truth() -> np.ndarray:
        corners = eps * np.sign(smooth(np.eye(_LENGTH))).T
        ends = [forecast((x.numpy() + change).clip(0, 1)) for change in (*corners, *-corners)]
        return abs(np.stack(ends) - forecast(x)).max((0, 2)) <= tolerance

    options = {"eps": eps, "tolerance": tolerance, "input_range": (0.0, 1.0)}
    return Subject(forecast, (x, y), options, truth, "exact")


def control_chart() -> Subject:
    """In control, high or low, by a cumulative sum and the longest run on one side, in NumPy.

    Raising a value never weakens "high" or strengthens "low", so two corners decide.
    """
    y, eps = torch.randint(3, (_TRACES,)), 0.05
    shift = torch.tensor([0, 1, -1])[y, None] * _between(0.07, 0.2)
    x = shift * (torch.arange(_LENGTH) > _between(30, 70)) + 0.1 * torch.randn(_TRACES, _LENGTH)
    x, y = x[:COUNT].clamp(-1, 1), y[:COUNT]

    def chart(traces: np.ndarray) -> np.ndarray:
        sides = np.asarray(traces).T[:, :, None] * [1, -1]
        total = run = alarm = np.zeros_like(sides[0])
        for values in sides:
            total, run = np.maximum(total + values - 0.08, 0), (run + 1) * (values > 0)
            alarm = np.maximum(alarm, np.maximum(total / 0.9, run / 11.5))
        return np.column_stack([np.ones(len(alarm)), alarm])

    def truth() -> np.ndarray:
        ends = [chart((x + change).clamp(-1, 1)).argmax(1) for change in (-eps, eps)]
        return (np.stack(ends) == y.numpy()).all(0)

    return Subject(chart, (x, y), {"eps": eps, "input_range": (-1.0, 1.0)}, truth, "exact")


class _Words(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("cuts", torch.tensor([-0.15, -0.05, 0.05, 0.15, 0.3]))
        self.words = nn.Embedding(15 * 6 * 6, 4, _weight=torch.zeros(15 * 6 * 6, 4))

    def letters(self, x: Tensor) -> Tensor:
        return torch.bucketize(x.unflatten(1, (16, -1)).mean(2), self.cuts)

    def forward(self, x: Tensor) -> Tensor:
        letters = self.letters(x)
        return self.words(36 * torch.arange(15) + 6 * letters[:, :-1] + letters[:, 1:]).sum(1)


def symbolic_words() -> Subject:
    """Each stretch's mean becomes a letter, and each pair of neighbouring letters earns points.

    The worst spelling within reach is found by dynamic programming.
    """
    (x, y), eps = _heartbeats(), 0.04
    net = train(_Words(), x, y, 10, 3e-2)
    x, y = x[:COUNT], y[:COUNT]

    def truth() -> Tensor:
        low, high = (net.letters((x + change).clamp(-1, 1))[..., None] for change in (-eps, eps))
        barred = torch.where((low <= torch.arange(6)) & (torch.arange(6) <= high), 0, -torch.inf)
        points = net.words.weight.T.reshape(4, 15, 6, 6)
        leads = barred[:, None, 0]  # inputs × rivals × the last letter
        for place in range(15):
            gains = points[:, place] - points[y, None, place]
            leads = (leads[..., None] + gains).amax(2) + barred[:, None, place + 1]
        return leads.amax((1, 2)) <= 0

    return Subject(net, (x, y), {"eps": eps, "input_range": (-1.0, 1.0)}, truth, "exact")


class _Gestures(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.read = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(3 * 4), nn.Linear(3 * 4, 4))

    def forward(self, x: Tensor, choices: Choices = DEPLOYED) -> Tensor:
        slopes = x.diff()
        signs = [2 * choices.above(one) - 1 for one in (x, slopes / 2)]
        turns = [(1 - one[..., 1:] * one[..., :-1]).sum(2) / 2 for one in signs]
        return self.read(torch.stack([x.abs().mean(2), slopes.abs().mean(2), *turns], 2))


def muscle_gestures() -> Subject:
    """Three electrodes, each read by its level, length, zero crossings and changes of slope."""
    y, noise = torch.randint(4, (_TRACES,)), torch.randn(_TRACES, 3, 41)
    strength, colour = 0.1 + 0.12 * torch.rand(4, 3, 1), 1.6 * torch.rand(4, 3, 1) - 0.8
    x = _between(0.7, 1.3)[..., None] * strength[y] * (noise[..., 1:] + colour[y] * noise[..., :-1])
    x = x.clamp(-1, 1)
    net = train(_Gestures(), x, y, 10, 2e-2)
    return attacked(net, x, y, 0.013, blurred(net, 0.01), low=-1, steps=120, random_steps=6000)


SUBJECTS = (
    *(hidden_markov, autoencoder_alarm, linear_prediction, seasonal_forecast),
    *(control_chart, symbolic_words, muscle_gestures),
)
