"""The worst rotation and shift, beside the grid of Engstrom et al. (2019) and Foolbox's own.

The grid is made with torchvision, and shares no code with Feint. The target is no more robust
inputs than it leaves, at a fifth of its passes and of Foolbox's time.
"""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable
from functools import partial

import foolbox
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as pictures

import feint
from benchmarks import cases, networks, reference
from benchmarks.reference import Data

DEGREES, PIXELS, INPUTS = 30, 3, 200
_BILINEAR = pictures.InterpolationMode.BILINEAR


def moved(x: Tensor, angle: float, across: float, down: float) -> Tensor:
    return pictures.affine(x, angle, [across, down], 1.0, [0.0, 0.0], _BILINEAR)


@torch.no_grad()
def grid(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Whether each input is right at all 31 × 5 × 5 points."""
    right, shifts = (
        torch.ones_like(y, dtype=torch.bool),
        torch.linspace(-PIXELS, PIXELS, 5).tolist(),
    )
    for point in itertools.product(torch.linspace(-DEGREES, DEGREES, 31).tolist(), shifts, shifts):
        if right.any():
            right[right.clone()] = net(moved(x[right], *point)).argmax(1) == y[right]
    return right


def _worst_of(draws: int) -> networks.Loss:
    """Training on the worst of some random changes. Parts of a batch share one."""

    def one(x: Tensor) -> Tensor:
        limits = torch.tensor([DEGREES, PIXELS, PIXELS])
        parts = (moved(part, *(limits * (2 * torch.rand(3) - 1)).tolist()) for part in x.chunk(4))
        return torch.cat(list(parts))

    def loss(net: nn.Module, x: Tensor, y: Tensor, _: float) -> Tensor:
        tried = torch.stack([one(x) for _ in range(draws)])
        with torch.no_grad():
            losses = torch.stack(
                [F.cross_entropy(net(part), y, reduction="none") for part in tried]
            )
        return F.cross_entropy(net(tried[losses.argmax(0), torch.arange(len(x))]), y)

    return loss


def _network(channels: int, side: int, pooled: bool, width: int) -> nn.Module:
    def block(before: int, after: int) -> list[nn.Module]:
        if pooled:
            return [nn.Conv2d(before, after, 3, 1, 1), nn.MaxPool2d(2), nn.GELU()]
        return [nn.Conv2d(before, after, 4, 2, 1), nn.ReLU()]

    head = nn.Linear(2 * width * (side // 4) ** 2, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*block(channels, width), *block(width, 2 * width), nn.Flatten(), *head)


def _fashion(split: str, count: int | None) -> Data:
    return reference.fashion("train" if split == "train" else "t10k", count)


#: Data, its channels and side, whether the network pools, its width, and the draws in training.
#: The search's constants were chosen on those that are named "tuning".
TRAINED = {
    "tuning mnist": (networks.mnist, 1, 28, False, 16, 3),
    "tuning fashion": (_fashion, 1, 28, True, 8, 1),
    "mnist pooled": (networks.mnist, 1, 28, True, 12, 2),
    "mnist strided": (networks.mnist, 1, 28, False, 24, 1),
    "fashion strided": (_fashion, 1, 28, False, 16, 2),
    "cifar pooled": (networks.cifar, 3, 32, True, 12, 1),
}


def trained(name: str) -> tuple[nn.Module, Data]:
    data, *shape, draws = TRAINED[name]
    build = partial(_network, *shape)
    recipe = networks.Recipe(build, data, 0, _worst_of(draws), 3000, batch=64, rate=5e-3)
    return networks.trained(f"moved {name}", recipe=recipe), data("test", INPUTS)


def public(name: str) -> tuple[nn.Module, Data]:
    data = networks.mnist if name.startswith("mnist") else networks.cifar
    return reference.zoo().load(name), data("test", INPUTS)


def beside_grid(subject: Callable[[], tuple[nn.Module, Data]]) -> cases.Outcome:
    net, (x, y) = subject()
    audit = partial(
        feint.audit, net, change={"rotate": DEGREES, "shift": PIXELS}, skip=["tampering"]
    )
    peer = foolbox.attacks.SpatialAttack(PIXELS, DEGREES, 5, 31)
    audit((x[:4], y[:4]))  # neither side's imports are timed
    start = time.process_time()
    result = audit((x, y))
    middle = time.process_time()
    with torch.no_grad():
        peer(foolbox.PyTorchModel(net.eval(), (0, 1)), x, y)
    quicker = (time.process_time() - middle) / (middle - start)
    left, ours = grid(net, x, y), torch.as_tensor(result.robust)
    fewer = 31 * 5 * 5 * len(x) / (result.cost.forward + result.cost.backward)
    text = (
        f"{int(ours.sum())} robust against {int(left.sum())}; {int((ours & ~left).sum())} that "
        f"only the grid breaks; {fewer:.1f}× fewer passes; {quicker:.1f}× as quick; "
        f"{result.verdict}"
    )
    return bool(ours.sum() <= left.sum()) and min(fewer, quicker) >= 5, text


CASES = {name: partial(beside_grid, partial(trained, name)) for name in TRAINED}
for _name in ("mnist_cnn_a_adv", "cifar_resnet2b"):
    CASES[_name] = partial(beside_grid, partial(public, _name))

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
