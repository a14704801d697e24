"""The values that a file of whole numbers can hold."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    """Levels from 0 to `top`, spread evenly from `low` to `high`."""

    low: float
    high: float
    top: int

    @property
    def step(self) -> float:
        return (self.high - self.low) / self.top

    def levels(self, values: Tensor) -> Tensor:
        """In float64, and whole wherever only rounding keeps a value off the grid."""
        levels = (values.double() - self.low) / self.step
        nearest = levels.round()
        return nearest.where((levels - nearest).abs() < 1e-4, levels)

    def values(self, levels: Tensor, dtype: torch.dtype) -> Tensor:
        """What reading a file of these levels gives."""
        values = levels.to(dtype, copy=True).div_(self.top / (self.high - self.low))
        return values.add_(self.low).clamp_(max=self.high)
