"""Trains a small network from a seed, which also chooses its data, shape, recipe and radius.

Nothing here uses Feint. The search is tuned on the networks of `TUNING` only. Those of `REPORTED`
are run once that is done; whoever tunes again moves `REPORTED` on to new seeds.
"""

from __future__ import annotations

import random
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import networks, reference
from benchmarks.reference import Data

TUNING, REPORTED = range(70), range(200, 300)
INPUTS = 400
#: For each data set, the radii that its networks are trained for and audited at.
_RADII = {
    "mnist": (0.1, 0.15, 0.2, 0.25, 0.3),
    "fashion": (0.05, 0.1, 0.15, 0.2),
    "both": (0.1, 0.15),
    "cifar": (2 / 255, 4 / 255, 8 / 255),
}
_ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
    "hardswish": nn.Hardswish,
}
_RECIPES = {
    "fast": networks.madry(1),
    "pgd": networks.madry(3),
    "trades": networks.trades,
    "smoothing": networks.madry(2, label_smoothing=0.2),
    "none": lambda net, x, y, _: F.cross_entropy(net(x), y),
}


@cache
def _source(name: str, split: str) -> Data:
    """A data set at half its size, so that a whole benchmark fits on one core."""
    if name == "both":
        (x, y), (more, labels) = _source("mnist", split), _source("fashion", split)
        return torch.cat([x, more]), torch.cat([y, labels + 10])
    if name == "fashion":
        x, y = reference.fashion("train" if split == "train" else "t10k", 20_000)
    else:
        x, y = getattr(networks, name)(split, 20_000)
    return F.adaptive_avg_pool2d(x, 16), y


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _Attention(nn.Module):
    """One block over sixteen patches."""

    def __init__(self, channels: int, width: int, activation: type[nn.Module], classes: int):
        super().__init__()
        self.embed = nn.Conv2d(channels, width, 4, 4)
        self.places = nn.Parameter(torch.randn(16, width) / 2)
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        layers = nn.Linear(width, 2 * width), activation(), nn.Linear(2 * width, width)
        self.mlp = _Residual(nn.LayerNorm(width), *layers)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Flatten(), nn.Linear(16 * width, classes))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(x).flatten(2).mT + self.places
        query, key, value = self.mix(tokens).chunk(3, 2)
        weights = (query @ key.mT / query.shape[2] ** 0.5).softmax(2)
        return self.head(self.mlp(tokens + weights @ value))


@dataclass(frozen=True)
class Design:
    """All that a seed chooses."""

    seed: int
    source: str
    classes: tuple[int, ...]
    shape: str
    activation: str
    normalisation: str
    recipe: str
    eps: float

    def __str__(self) -> str:
        parts = self.shape, self.activation, self.normalisation, self.recipe
        return f"{self.source} {len(self.classes)} {' '.join(parts)} {self.eps:.3g}"

    def data(self, split: str, count: int | None = None) -> Data:
        x, y = _source(self.source, split)
        places = (y[:, None] == torch.tensor(self.classes)).nonzero()
        order = torch.randperm(len(places), generator=torch.Generator().manual_seed(self.seed))
        rows, labels = places[order[:count]].unbind(1)
        return x[rows], labels.contiguous()

    def build(self) -> nn.Module:
        act, classes = _ACTIVATIONS[self.activation], len(self.classes)
        channels = 3 if self.source == "cifar" else 1

        def norm(width: int, batch: type[nn.Module]) -> nn.Module:
            kinds = {"batch": batch(width), "group": nn.GroupNorm(2, width), "bare": nn.Identity()}
            return kinds[self.normalisation]

        def conv(before: int, after: int, kernel: int, stride: int) -> list[nn.Module]:
            layer = nn.Conv2d(before, after, kernel, stride, (kernel - 1) // 2)
            return [layer, norm(after, nn.BatchNorm2d), act()]

        def dense(before: int, after: int) -> list[nn.Module]:
            return [nn.Linear(before, after), norm(after, nn.BatchNorm1d), act()]

        if self.shape == "attention":
            return _Attention(channels, 16, act, classes)
        if self.shape == "dense":
            layers = [nn.Flatten(), *dense(256 * channels, 128), *dense(128, 96), *dense(96, 64)]
        elif self.shape == "plain":
            layers = [*conv(channels, 12, 4, 2), *conv(12, 24, 4, 2), nn.Flatten(), *dense(384, 64)]
        elif self.shape == "pooled":
            layers = [*conv(channels, 8, 3, 1), nn.MaxPool2d(2), *conv(8, 16, 3, 1)]
            layers += [nn.MaxPool2d(2), nn.Flatten(), *dense(256, 64)]
        else:
            layers = [*conv(channels, 8, 4, 2), _Residual(*conv(8, 8, 3, 1)), *conv(8, 16, 3, 2)]
            layers += [_Residual(*conv(16, 16, 3, 1)), nn.Flatten(), *dense(256, 64)]
        return nn.Sequential(*layers, nn.Linear(64, classes))


def design(seed: int) -> Design:
    """The choices of one seed. ReLU, ten classes and the larger radii are the likeliest."""
    draw = random.Random(seed)
    source = draw.choices(list(_RADII), (4, 4, 1, 2))[0]
    total = 20 if source == "both" else 10
    count = (
        total
        if source == "both"
        else draw.choice((5, 10) if source == "cifar" else (2, 4, 10, 10, 10))
    )
    recipe = draw.choices(list(_RECIPES), (3, 3, 2, 2, 1))[0]
    eps = draw.choices(_RADII[source], range(2, 2 + len(_RADII[source])))[0]
    return Design(
        seed,
        source,
        tuple(sorted(draw.sample(range(total), count))),
        draw.choice(("plain", "pooled", "residual", "dense", "attention")),
        draw.choices(list(_ACTIVATIONS), (6, 1, 1, 1, 1, 1, 1))[0],
        draw.choice(("bare", "bare", "batch", "group")),
        recipe,
        eps / 5 if recipe == "none" else eps,
    )


def network(seed: int) -> tuple[nn.Module, Data, float]:
    """The seed's trained network, its test inputs and its radius under L∞."""
    chosen = design(seed)
    steps = {"trades": 250, "pgd": 400}.get(chosen.recipe, 500)
    recipe = networks.Recipe(
        chosen.build, chosen.data, chosen.eps, _RECIPES[chosen.recipe], steps, batch=64, rate=6e-3
    )
    net = networks.trained(f"generated-{seed}", recipe=recipe).requires_grad_(False)
    return net, chosen.data("test", INPUTS), chosen.eps
