"""Searches that share no code with Feint, and what each leaves standing, input by input."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from benchmarks.networks import CACHE
from benchmarks.reference import Data
from benchmarks.versus import Counted


def cached(name: str, work: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """What `work` gives, from the cache if it has run before."""
    file = CACHE / "results" / f"{name}.pt"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(work(), file)
    return torch.load(file)


@torch.no_grad()
def correct(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return model(x).argmax(1) == y


def every_class(model: nn.Module, data: Data, eps: float, standing: Tensor) -> Tensor:
    """Which of the `standing` inputs survive PGD under L∞ towards every class.

    That is 30 steps from a random start for each, then 60 from four more starts for the closest
    tenth of the pairs of input and class.
    """
    (x, y), standing, generator = data, standing.clone(), torch.Generator().manual_seed(0)
    classes = model(x[:1]).shape[1]
    pairs = (standing[:, None] & (torch.arange(classes) != y[:, None])).nonzero()

    def descend(pairs: Tensor, steps: int) -> Tensor:
        rows, rival = pairs.unbind(1)
        low, high = (x[rows] - eps).clamp(min=0), (x[rows] + eps).clamp(max=1)
        point, lowest = low.lerp(high, torch.rand(low.shape, generator=generator)), torch.inf
        for step in range(steps + 1):
            scores = model(point.requires_grad_())
            standing[rows[scores.argmax(1) != y[rows]]] = False
            margin = scores.gather(1, torch.stack([rival, y[rows]], 1)).diff()[:, 0]
            lowest = margin.detach().clamp(max=lowest)
            (slope,) = torch.autograd.grad(margin.sum(), point)
            point = (point.detach() - slope.sign() * eps * (1 - step / steps) ** 2).clamp(low, high)
        return lowest

    if len(pairs):
        lowest = torch.cat([descend(part, 30) for part in pairs.split(256)])
        pairs = pairs[lowest.argsort()]
        pairs = pairs[standing[pairs[:, 0]]][: max(16, len(pairs) // 10)]
        for part in pairs.repeat(4, 1).split(256) if len(pairs) else ():
            descend(part, 60)
    return standing


def autoattack(model: nn.Module, data: Data, eps: float, norm: str) -> tuple[Tensor, int]:
    """Which inputs survive AutoAttack's standard version, and its passes.

    Its targeted loss needs four classes, so with fewer that attack is left out, as it advises.
    """
    from pyautoattack import AutoAttack

    (x, y), counted, classes = data, Counted(model), model(data[0][:1]).shape[1]
    attack = AutoAttack(counted, eps=eps, norm=norm.capitalize(), seed=0, device=x.device)
    attack.logger.setLevel(logging.ERROR)
    attack.fab.n_target_classes = min(attack.fab.n_target_classes, classes - 1)
    attack.apgd_targeted.n_target_classes = min(attack.apgd_targeted.n_target_classes, classes - 1)
    if classes < 4:
        attack.attacks_to_run.remove("apgd-t")
    points, _ = attack.run_standard_evaluation(x, y)
    return correct(model, points, y), counted.passes


@cache
def autoattack_cost(classes: int, norm: str) -> int:
    """Its passes for an input that it cannot break, from a full run on one."""

    def run() -> dict[str, Tensor]:
        layer = nn.Linear(256, classes).requires_grad_(False)
        layer.bias[0] = 100
        data = torch.rand(1, 1, 16, 16), torch.zeros(1, dtype=torch.long)
        return {
            "passes": torch.tensor(
                autoattack(nn.Sequential(nn.Flatten(), layer), data, 0.1, norm)[1]
            )
        }

    return int(cached(f"autoattack-cost-{classes}-{norm}", run)["passes"])
