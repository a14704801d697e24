"""Quantisation: the values that a file of integers, such as an 8-bit picture, can hold."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

#: A value within this many levels of the grid is off it only by rounding.
_ROUNDING = 1e-4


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
        """Values as float64 levels, which are whole for values that lie on the grid."""
        levels = (values.double() - self.low) / self.step
        nearest = levels.round()
        return nearest.where((levels - nearest).abs() < _ROUNDING, levels)

    def values(self, levels: Tensor, dtype: torch.dtype) -> Tensor:
        """Levels as values, exactly as reading them from a file gives them."""
        values = levels.to(dtype, copy=True).div_(self.top / (self.high - self.low))
        return values.add_(self.low).clamp_(max=self.high)
