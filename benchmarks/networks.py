"""Networks that the search was not tuned on, trained here with no help from Feint."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import reference
from benchmarks.reference import Data

#: Trained weights and peers' results, which stay out of the repository.
CACHE = Path(os.environ.get("FEINT_CACHE", "~/.cache/feint-benchmarks")).expanduser()
Loss = Callable[[nn.Module, Tensor, Tensor, float], Tensor]


def _ascend(loss: Callable[[Tensor], Tensor], x: Tensor, eps: float, steps: int) -> Tensor:
    point = (x + torch.empty_like(x).uniform_(-eps, eps)).clamp(0, 1)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(loss(point.requires_grad_()), point)
        moved = point.detach() + min(1.25, 2.5 / steps) * eps * gradient.sign()
        point = moved.clamp(x - eps, x + eps).clamp(0, 1)
    return point


def madry(steps: int, label_smoothing: float = 0.0) -> Loss:
    """Madry et al. (2018); with one step, Wong, Rice and Kolter (2020)."""

    def loss(net: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        worst = _ascend(lambda point: F.cross_entropy(net(point), y), x, eps, steps)
        return F.cross_entropy(net(worst), y, label_smoothing=label_smoothing)

    return loss


def trades(net: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Zhang et al. (2019)."""

    def drift(point: Tensor, clean: Tensor) -> Tensor:
        return F.kl_div(net(point).log_softmax(1), clean, reduction="batchmean", log_target=True)

    clean = net(x).log_softmax(1)
    worst = _ascend(lambda point: drift(point, clean.detach()), x, eps, 5)
    return F.nll_loss(clean, y) + 5 * drift(worst, clean)


def hinge(net: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """A multi-class hinge on PGD examples."""
    worst = _ascend(lambda point: F.cross_entropy(net(point), y), x, eps, 5)
    return F.multi_margin_loss(net(worst), y)


class Block(nn.Module):
    """ResNet's basic block."""

    def __init__(self, before: int, after: int, stride: int, act: type[nn.Module]) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_conv(before, after, 3, stride), act(), *_conv(after, after, 3, 1)
        )
        self.skip = nn.Sequential(*_conv(before, after, 1, stride) if stride > 1 else [])
        self.act = act()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.body(x) + self.skip(x))


def _conv(before: int, after: int, kernel: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(after),
    ]


def resnet18() -> nn.Module:
    layers, before = [*_conv(3, 64, 3, 1), nn.ReLU()], 64
    for width in (64, 128, 256, 512):
        layers += [Block(before, width, width // before, nn.ReLU), Block(width, width, 1, nn.ReLU)]
        before = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def _residual() -> nn.Module:
    return nn.Sequential(
        *(*_conv(1, 12, 5, 2), nn.SiLU(), Block(12, 24, 2, nn.SiLU)),
        *(nn.AvgPool2d(2, ceil_mode=True), nn.Flatten(), nn.Linear(24 * 16, 10)),
    )


def _strided() -> nn.Module:
    return nn.Sequential(
        *(*_conv(1, 12, 5, 2), nn.PReLU(12), *_conv(12, 24, 3, 2), nn.PReLU(24), nn.Flatten()),
        *(nn.Linear(24 * 49, 80), nn.BatchNorm1d(80), nn.Softplus(), nn.Linear(80, 10)),
    )


def _pooled() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 12, 5, 2, 2), nn.Hardswish(), *_conv(12, 20, 3, 1), nn.ReLU6()),
        *(nn.MaxPool2d(3, 2), nn.Flatten(), nn.Linear(20 * 36, 96), nn.Mish(), nn.Linear(96, 10)),
    )


def mnist(split: str, count: int | None = None) -> Data:
    return reference.arrays(f"mnist_{'train' if split == 'train' else 'test'}.npz", count)


def cifar(split: str, count: int | None = None) -> Data:
    return reference.arrays(f"cifar10_{'train' if split == 'train' else 'test_1000'}.npz", count)


@dataclass(frozen=True)
class Recipe:
    """A network, and how it is trained."""

    build: Callable[[], nn.Module]
    data: Callable[[str, int | None], Data]
    eps: float
    loss: Loss
    steps: int = 1500
    augment: bool = False
    batch: int = 128
    rate: float = 3e-3


HELD_OUT = {
    "fashion_lenet_pgd": Recipe(lenet, reference.fashion, 0.1, madry(5)),
    "fashion_residual_trades": Recipe(_residual, reference.fashion, 0.08, trades, 1000),
    "fashion_prelu_fgsm": Recipe(_strided, reference.fashion, 0.1, madry(1, label_smoothing=0.1)),
    "mnist_pooled_hinge": Recipe(_pooled, mnist, 0.3, hinge),
}
RECIPES = {**HELD_OUT, "cifar_resnet18": Recipe(resnet18, cifar, 8 / 255, madry(3), 900, True)}


def trained(name: str, device: str = "cpu", recipe: Recipe | None = None) -> nn.Module:
    """The named network, from the cache if it has been trained before."""
    recipe, file = recipe or RECIPES[name], CACHE / f"{name}.pt"
    torch.manual_seed(2027)
    net = recipe.build().to(device)
    if not file.exists():
        _train(net, recipe, device)
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(net.state_dict(), file)
    net.load_state_dict(torch.load(file, map_location=device))
    return net.eval()


def _train(net: nn.Module, recipe: Recipe, device: str) -> None:
    x, y = (part.to(device) for part in recipe.data("train", None))
    optimiser = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, recipe.rate, total_steps=recipe.steps)
    for step in range(recipe.steps):
        batch = torch.randint(len(x), (recipe.batch,), device=device)
        inputs = x[batch]
        if recipe.augment:
            inputs = inputs.roll(torch.randint(-3, 4, (2,)).tolist(), (2, 3))
            inputs = inputs.flip(3) if step % 2 else inputs
        eps = recipe.eps * min(1, (step + 1) / (recipe.steps / 3))
        optimiser.zero_grad()
        recipe.loss(net, inputs, y[batch], eps).backward()
        optimiser.step()
        schedule.step()
