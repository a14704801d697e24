"""Gradients for a model that has none, from a small network trained to copy it.

This is the transfer attack of Papernot et al. (2017), with the real scores still judging each step.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.adam import Adam, cosine
from feint.threats.threat import Threat

_QUERIES, _STEPS, _BATCH, _WIDTH = 4096, 400, 128, 128
#: Larger inputs are copied at a coarser grain.
_MOST_VALUES = 4096


class Surrogate(nn.Module):
    """A linear map plus one hidden layer, on standardised inputs."""

    mean: Tensor
    scale: Tensor

    def __init__(self, points: Tensor, outputs: int) -> None:
        super().__init__()
        rows = self._coarse(points)
        self.register_buffer("mean", rows.nanmean(0).nan_to_num(0.0))
        rows = torch.where(rows.isnan(), self.mean, rows)
        self.register_buffer("scale", rows.std(0, correction=0).clamp(min=1e-6))
        self.direct = nn.Linear(rows.shape[1], outputs)
        self.hidden, self.out = nn.Linear(rows.shape[1], _WIDTH), nn.Linear(_WIDTH, outputs)
        for layer in (self.direct, self.out):
            nn.init.zeros_(layer.weight)

    @staticmethod
    def _coarse(x: Tensor) -> Tensor:
        if x.ndim == 4 and x[0].numel() > _MOST_VALUES:
            x = F.adaptive_avg_pool2d(x, (min(32, x.shape[2]), min(32, x.shape[3])))
        return x.flatten(1).float()

    def forward(self, x: Tensor) -> Tensor:
        rows = ((self._coarse(x) - self.mean) / self.scale).nan_to_num(0.0)
        return self.direct(rows) + self.out(F.relu(self.hidden(rows)))


def train(scores: Callable[[Tensor], Tensor], threat: Threat, x: Tensor) -> nn.Module:
    """A surrogate for `scores` around the inputs `x`. Draws from the global generator."""
    generator = torch.Generator(x.device).manual_seed(0)
    count = min(_QUERIES, max(len(x), 2**25 // x[0].numel()))
    points = threat.sample(x[torch.arange(count) % len(x)], generator)
    wanted = scores(points).float().nan_to_num(0.0)
    floor = -30 * float(wanted.abs().median() + 1)
    wanted = (wanted - wanted.amax(1, keepdim=True)).clamp(min=floor)
    wanted = wanted - wanted.mean(1, keepdim=True)
    wanted /= wanted.std().clamp(min=1e-30)
    network = Surrogate(points, wanted.shape[1]).to(x.device)
    optimiser = Adam(network.parameters(), 0.1 / network.direct.in_features**0.75)
    with torch.enable_grad():
        for step in range(_STEPS):
            batch = torch.randint(count, (_BATCH,))
            F.mse_loss(network(points[batch]), wanted[batch]).backward()
            optimiser.step(cosine(step / _STEPS))
            optimiser.zero_grad()
    return network.requires_grad_(False)
