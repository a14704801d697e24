"""Counts passes and seconds from outside a tool."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
SEEDS = (0, 1, 2)


class Counted(nn.Module):
    """Counts the inputs that go forward and backward through a model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.passes = model, 0

    def _count(self, rows: Tensor) -> None:
        self.passes += len(rows)

    def forward(self, x: Tensor) -> Tensor:
        out = self.model(x)
        self._count(out)
        if out.requires_grad:
            out.register_hook(self._count)
        return out


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result and the seconds that it took, with any GPU work finished."""
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start
