"""PyTorch's fused AdamW step, without the optimiser class around it.

That class imports PyTorch's compiler when it is made, which takes longer than a small training run.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

#: A weight's count of steps, and the running means of its gradient and of its square.
_MOMENTS = "step", "exp_avg", "exp_avg_sq"


def cosine(done: float) -> float:
    """The share of the first learning rate, by cosine annealing, when `done` of a run is over."""
    return (1 + math.cos(math.pi * done)) / 2


class Adam:
    """As `torch.optim.AdamW`, with the same groups and state, but by default no weight decay."""

    def __init__(
        self,
        weights: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        given: list[Any] = list(weights)
        groups = given if isinstance(given[0], dict) else [{"params": given}]
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        self.param_groups: list[dict[str, Any]] = [defaults | group for group in groups]
        self._weights: list[Tensor] = [p for group in groups for p in group["params"]]
        self._state: dict[Tensor, dict[str, Tensor]] = {}

    def _moments(self, weight: Tensor) -> dict[str, Tensor]:
        if weight not in self._state:
            count = torch.zeros((), dtype=torch.float32, device=weight.device)
            zeros = count, torch.zeros_like(weight), torch.zeros_like(weight)
            self._state[weight] = dict(zip(_MOMENTS, zeros, strict=True))
        return self._state[weight]

    @torch.no_grad()
    def step(self, share: float = 1.0) -> None:
        """Move each weight that has a gradient, at this `share` of its group's learning rate."""
        for group in self.param_groups:
            moved = [weight for weight in group["params"] if weight.grad is not None]
            counts, means, squares = ([self._moments(p)[name] for p in moved] for name in _MOMENTS)
            real = not any(weight.is_complex() for weight in moved)
            adamw(
                moved, [weight.grad for weight in moved], means, squares, [], counts,
                fused=real, has_complex=not real, amsgrad=False, maximize=False, eps=1e-8,
                lr=share * group["lr"], weight_decay=group["weight_decay"],
                beta1=group["betas"][0], beta2=group["betas"][1],
            )  # fmt: skip

    def zero_grad(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def state_dict(self) -> dict[str, Any]:
        """The moments, by each weight's position."""
        return {"state": {at: self._moments(weight) for at, weight in enumerate(self._weights)}}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self._state.clear()
        for at, moments in stored["state"].items():
            for name, kept in self._moments(self._weights[at]).items():
                kept.copy_(moments[name])
