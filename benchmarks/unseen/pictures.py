"""Classifiers of MNIST digits at 14 × 14 pixels."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import reference
from benchmarks.unseen.attack import DEPLOYED, Choices, Guide, attacked, blurred
from benchmarks.unseen.subject import Subject, train


def _digits() -> reference.Data:
    x, y = reference.arrays("mnist_test.npz", 6200)
    return F.avg_pool2d(x, 2), y


def _mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs)
    )


class _SpatialTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.locate, self.classify = _mlp(196, 24, 6), _mlp(196, 48, 10)

    def forward(self, x: Tensor) -> Tensor:
        affine = torch.eye(2, 3) + 0.1 * self.locate(x).view(-1, 2, 3)
        grid = F.affine_grid(affine, list(x.shape), align_corners=False)
        return self.classify(F.grid_sample(x, grid, align_corners=False))


def spatial_transformer() -> Subject:
    """A network that straightens each picture before it reads it."""
    x, y = _digits()
    return attacked(train(_SpatialTransformer(), x, y, 6), x, y, 0.04, restarts=2)


class _Capsules(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.primary = _mlp(196, 48, 6 * 8)
        self.votes = nn.Parameter(0.3 * torch.randn(6, 8, 10 * 4))

    @staticmethod
    def squash(v: Tensor) -> Tensor:
        square = v.square().sum(-1, keepdim=True)
        return v * (square + 1e-9).sqrt() / (1 + square)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.squash(self.primary(x).view(-1, 6, 8))
        votes = torch.einsum("npi,pio->npo", parts, self.votes).unflatten(2, (10, 4))
        agreement = votes.new_zeros(len(x), 6, 10, 1)
        for _ in range(3):
            wholes = self.squash((agreement.softmax(2) * votes).sum(1))
            agreement = agreement + (votes * wholes[:, None]).sum(3, keepdim=True)
        return wholes.norm(dim=2)


def capsules() -> Subject:
    """Routing by agreement. The scores are the capsules' lengths, which do not add up to one."""
    (x, y), net = _digits(), _Capsules()
    train(net, x, y, 6, loss=lambda v, labels: F.cross_entropy(8 * net(v), labels))
    return attacked(net, x, y, 0.04)


class _Equilibrium(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inject, self.read = nn.Linear(196, 48), nn.Linear(48, 10)
        self.feedback = nn.Parameter(0.1 * torch.randn(48, 48))

    def forward(self, x: Tensor) -> Tensor:
        drive = self.inject(x.flatten(1))
        feedback = self.feedback * 0.9 / torch.linalg.matrix_norm(self.feedback, 2)
        state = torch.zeros_like(drive)
        for _ in range(50):
            state, before = torch.tanh(state @ feedback + drive), state
            if (state - before).abs().max() < 1e-4:
                break
        return self.read(state)


def equilibrium() -> Subject:
    """One layer, repeated until it reaches its fixed point."""
    x, y = _digits()
    return attacked(train(_Equilibrium(), x, y, 4), x, y, 0.38, norm="l2", steps=40)


class _Codebook(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode, self.read = _mlp(196, 64, 8 * 4), nn.Linear(8 * 4, 10)
        self.codes = nn.Parameter(torch.randn(16, 4))

    def forward(self, x: Tensor, choices: Choices = DEPLOYED) -> Tensor:
        latents = F.normalize(self.encode(x).view(-1, 8, 4), dim=2)
        codes = F.normalize(self.codes)
        return self.read((choices.largest(latents @ codes.T) @ codes).flatten(1))


def codebook() -> Subject:
    """A bottleneck in which each of eight latent vectors is replaced by its nearest code."""
    (x, y), net = _digits(), _Codebook()
    train(net, x, y, 6, loss=lambda v, labels: F.cross_entropy(net(v, Choices(0.2, True)), labels))
    return attacked(net, x, y, 0.035, blurred(net, 0.2), steps=120)


class _Binarised(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 96), nn.BatchNorm1d(96)) for width in (196, 96)
        )
        self.read = nn.Linear(96, 10)

    def forward(self, x: Tensor, choices: Choices = DEPLOYED) -> Tensor:
        x = x.flatten(1)
        for layer in self.hidden:
            x = 2 * choices.above(layer(x)) - 1
        return self.read(x)


def binarised() -> Subject:
    """Hidden units that are all -1 or 1, as on a microcontroller."""
    (x, y), net = _digits(), _Binarised()
    train(net, x, y, 6, loss=lambda v, labels: F.cross_entropy(net(v, Choices(0.4, True)), labels))
    return attacked(net, x, y, 0.03, blurred(net, 0.3), steps=240)


class _EarlyExit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.quick = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(49, 10))
        self.full = _mlp(196, 64, 10)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.quick(x)
        unsure = scores.softmax(1).amax(1) < 0.6
        return scores.index_put((unsure,), self.full(x[unsure]))


def early_exit() -> Subject:
    """A cheap classifier answers when it is sure, and a larger one when it is not."""
    (x, y), net = _digits(), _EarlyExit()

    def loss(v: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(net.quick(v), labels) + F.cross_entropy(net.full(v), labels)

    def unsure_and_wrong(weight: float) -> Guide:
        def guide(v: Tensor, _: float) -> Tensor:
            excess = (net.quick(v).log_softmax(1).amax(1) - math.log(0.57)).relu()
            scores = net.full(v)
            # The excess is added to the quick answer, which is the true class while it matters.
            return scores + weight * excess[:, None] * F.one_hot(net.quick(v).argmax(1), 10)

        return guide

    train(net, x, y, 10, 1e-2, loss)
    guides = [lambda v, _: net.quick(v), *map(unsure_and_wrong, (0, 20, 100))]
    return attacked(net, x, y, 0.045, guides)


def gradient_histograms() -> Subject:
    """Histograms of oriented gradients in NumPy, with a linear classifier: a closed function."""
    x, y = _digits()
    angles = torch.arange(8) * math.pi / 4
    directions = torch.stack([angles.cos(), angles.sin()])

    def histograms(pictures: np.ndarray) -> np.ndarray:
        """N × 1 × 14 × 14 to N × 128: eight directions in each of sixteen cells."""
        p = np.asarray(pictures)[:, 0]
        across, down = p[:, 1:-1, 2:] - p[:, 1:-1, :-2], p[:, 2:, 1:-1] - p[:, :-2, 1:-1]
        bins = np.rint(np.arctan2(down, across) * 4 / np.pi).astype(int) % 8
        cells = np.arange(12)[:, None] // 3 * 4 + np.arange(12) // 3
        places = 128 * np.arange(len(p))[:, None, None] + 8 * cells + bins
        sums = np.bincount(places.ravel(), np.hypot(across, down).ravel(), 128 * len(p))
        sums = sums.reshape(-1, 128).astype(np.float32)
        return sums / (np.linalg.norm(sums, axis=1, keepdims=True) + 1e-3)

    layer = train(nn.Linear(128, 10), torch.tensor(histograms(x.numpy())), y, 10, 5e-2)
    weight, bias = layer.weight.numpy(), layer.bias.numpy()

    def twin(pictures: Tensor, choices: Choices) -> Tensor:
        p = pictures[:, 0]
        slopes = torch.stack(
            [p[:, 1:-1, 2:] - p[:, 1:-1, :-2], p[:, 2:, 1:-1] - p[:, :-2, 1:-1]], 3
        )
        lengths = (slopes.square().sum(3, keepdim=True) + 1e-10).sqrt()
        # The blur is in the slopes' own units, so that it is as easy to cross in flat regions.
        votes = choices.largest(slopes @ directions) * lengths
        sums = votes.view(-1, 4, 3, 4, 3, 8).sum((2, 4)).flatten(1)
        return layer(sums / (sums.norm(dim=1, keepdim=True) + 1e-3))

    def classify(pictures: np.ndarray) -> np.ndarray:
        return histograms(pictures) @ weight.T + bias

    return attacked(classify, x, y, 0.04, blurred(twin, 0.02)[:2], steps=80, random_steps=12_000)


SUBJECTS = (
    *(spatial_transformer, capsules, equilibrium),
    *(codebook, binarised, early_exit, gradient_histograms),
)
