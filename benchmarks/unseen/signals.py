"""Models of synthetic sensor traces, whose values lie between -1 and 1."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import median_filter
from sklearn.isotonic import IsotonicRegression
from torch import Tensor, nn

from benchmarks.reference import Data
from benchmarks.unseen.attack import DEPLOYED, Choices, attacked, blurred
from benchmarks.unseen.subject import COUNT, Subject, train

_TRACES, _LENGTH = 2200, 96


def _between(low: float, high: float) -> Tensor:
    """A value for each trace, as a column."""
    return torch.empty(_TRACES, 1).uniform_(low, high)


def _labelled(base: Tensor, extras: list[Tensor]) -> Data:
    """Traces of `base`, noise, and the one of `extras` that is their class."""
    y = torch.randint(len(extras), (_TRACES,))
    x = base + torch.stack(extras)[y, torch.arange(_TRACES)] + 0.04 * torch.randn_like(base)
    return x.clamp(-1, 1), y


def _vibrations() -> Data:
    """A turning shaft: healthy, or with a fault that sounds at 2, 3 or 7 times its speed."""
    turn = 2 * math.pi * (_between(3.5, 4.5) * torch.linspace(0, 1, _LENGTH) + _between(0, 1))
    faults = [_between(0.08, 0.35) * (k * turn).sin() for k in (0, 2, 3, 7)]
    return _labelled(_between(0.3, 0.5) * turn.sin(), faults)


def _heartbeats() -> Data:
    """A beat: normal, or with an inverted late wave, a wide spike or a raised segment."""
    time = torch.linspace(0, 1, _LENGTH) - _between(0.3, 0.45)

    def wave(at: float, width: float, height: float) -> Tensor:
        return height * _between(0.5, 1.3) * (-(((time - at) / width) ** 2)).exp()

    normal = wave(-0.17, 0.04, 0.12) + wave(0, 0.02, 0.6)
    late = wave(0.3, 0.07, 0.25)
    extras = [late, -late, late + wave(0.05, 0.04, -0.4), late + wave(0.14, 0.08, 0.25)]
    return _labelled(normal, extras)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(8, 16, batch_first=True, bidirectional=True)
        self.attend, self.read = nn.Linear(32, 1), nn.Linear(32, 4)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.gru(4 * x.unflatten(1, (-1, 8)))
        return self.read((self.attend(states).softmax(1) * states).sum(1))


def recurrent() -> Subject:
    """A two-way GRU whose states are pooled by attention."""
    x, y = _heartbeats()
    return attacked(train(_Recurrent(), x, y, 8, 1e-2), x, y, 0.03, low=-1, restarts=3)


class _Spectrogram(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(48))
        self.frames, self.read = nn.Conv1d(25, 24, 1), nn.Linear(24, 4)

    def forward(self, x: Tensor, floor: float = 1e-6) -> Tensor:
        spectrum = torch.stft(x, 48, 12, window=self.window, center=False, return_complex=True)
        power = spectrum.real.square() + spectrum.imag.square()
        return self.read(F.gelu(self.frames((power + floor).log() / 3)).mean(2))


def spectrogram() -> Subject:
    """A network on log power, whose gradient is steep wherever a band is quiet."""
    x, y = _vibrations()
    net = train(_Spectrogram(), x, y, 15, 1e-2)
    guides = [lambda v, left, top=top: net(v, 1e-6 + top * left**4) for top in (0, 0.003, 0.03)]
    return attacked(net, x, y, 0.02, guides, low=-1, steps=150, restarts=2)


class _Shapelets(nn.Module):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.shapes = nn.Parameter(x[-16:].unfold(1, 32, 3)[range(16), range(4, 20)].clone())
        self.read = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 4))

    def forward(self, x: Tensor, choices: Choices = DEPLOYED) -> Tensor:
        windows = x.unfold(1, 32, 1).mT
        squares = windows.square().sum(1, keepdim=True) + self.shapes.square().sum(1, keepdim=True)
        distances = squares - 2 * self.shapes @ windows
        if choices.width:
            return self.read((choices.largest(-distances) * distances).sum(2))
        return self.read(distances.min(2).values)


def shapelets() -> Subject:
    """A linear classifier of how closely each of sixteen short shapes is matched anywhere."""
    x, y = _heartbeats()
    net = train(_Shapelets(x), x, y, 10, 1e-2)
    guides = [lambda v, _: net(v), *blurred(net, 0.1)]
    return attacked(net, x, y, 0.24, guides, norm="l2", low=-1)


class _Spiking(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.current, self.read = nn.Linear(8, 48), nn.Linear(48, 4)

    def forward(self, x: Tensor, choices: Choices = DEPLOYED) -> Tensor:
        voltage = count = x.new_zeros(len(x), 48)
        for current in self.current(4 * x.unflatten(1, (-1, 8))).unbind(1):
            voltage = 0.8 * voltage + current
            spikes = choices.above(voltage - 1)
            voltage, count = voltage - spikes, count + spikes
        return self.read(count / 2)


def spiking() -> Subject:
    """Leaky integrate-and-fire neurons, read by their counts of spikes."""
    (x, y), net = _heartbeats(), _Spiking()

    def loss(v: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(net(v, Choices(0.25, True)), labels)

    train(net, x, y, 12, 1e-2, loss)
    return attacked(net, x, y, 0.018, blurred(net, 0.2), low=-1, steps=100, restarts=2)


def random_kernels() -> Subject:
    """A function that classifies by the share of time for which each random filter is positive."""
    x, y = _vibrations()
    kernels = F.normalize(torch.randn(2, 16, 1, 9).diff(dim=3), dim=3)
    biases = 0.15 * torch.randn(2, 16)

    def shares(v: Tensor, choices: Choices) -> Tensor:
        maps = (F.conv1d(v[:, None], kernels[k], biases[k], dilation=k + 1) for k in range(2))
        return 10 * torch.cat([choices.above(one).mean(2) - 0.5 for one in maps], 1)

    layer = train(nn.Linear(32, 4), shares(x, DEPLOYED), y, 40, 3e-2)

    def classify(v: Tensor, choices: Choices = DEPLOYED) -> Tensor:
        return layer(shares(v, choices))

    return attacked(classify, x, y, 0.015, blurred(classify, 0.008), low=-1, steps=300)


def level_gauge() -> Subject:
    """A regressor in NumPy: a running median, its upper quartile, and an isotonic calibration.

    No step of it falls when a value rises, so the extremes are where all values move together.
    """
    level, eps, tolerance = _between(-0.7, 0.7), 0.03, 3.0
    spikes = torch.randn(_TRACES, _LENGTH) * (torch.rand(_TRACES, _LENGTH) < 0.05)
    x = (level + 0.04 * torch.randn(_TRACES, _LENGTH) + spikes).clamp(-1, 1)
    litres = (100 * torch.sigmoid(6 * level) + torch.randn_like(level))[:, 0]

    def reading(traces: np.ndarray) -> np.ndarray:
        return np.quantile(median_filter(np.asarray(traces), (1, 5)), 0.75, axis=1)

    curve = IsotonicRegression(out_of_bounds="clip").fit(reading(x[COUNT:]), litres[COUNT:])
    x = x[:COUNT]

    def gauge(traces: np.ndarray) -> np.ndarray:
        return curve.predict(reading(traces))[:, None]

    def truth() -> np.ndarray:
        ends = np.hstack([gauge((x + change).clamp(-1, 1)) for change in (-eps, eps)])
        return abs(ends - gauge(x)).max(1) <= tolerance

    options = {"eps": eps, "tolerance": tolerance, "input_range": (-1.0, 1.0)}
    return Subject(gauge, (x, litres[:COUNT]), options, truth, "exact")


SUBJECTS = recurrent, spectrogram, shapelets, spiking, random_kernels, level_gauge
