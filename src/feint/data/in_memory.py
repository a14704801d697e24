"""Labelled inputs that are held in memory, for training."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint import limits
from feint.data.grid import Grid
from feint.data.shards import Shard
from feint.errors import FeintError


@dataclass(frozen=True)
class InMemoryData:
    """A training set in memory. Inputs that lie on the 8-bit `grid` are stored as uint8."""

    x: Tensor
    y: Tensor
    grid: Grid
    dtype: torch.dtype
    #: The rows of `x` and `y` that this set is made of.
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, at: Tensor, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
        """The inputs (batch × ...) and labels (batch) at these positions."""
        rows = self.rows[at]
        x, y = self.x[rows].to(device), self.y[rows].to(device)
        return self.grid.values(x, self.dtype) if x.dtype == torch.uint8 else x, y

    def whole(self) -> tuple[Tensor, Tensor]:
        return self.batch(torch.arange(len(self)))

    def only(self, at: Tensor | slice) -> InMemoryData:
        return replace(self, rows=self.rows[at])

    def first(self, count: int) -> InMemoryData:
        return self.only(slice(count))


def load_in_memory(shards: Iterable[Shard], bounds: tuple[float, float]) -> InMemoryData:
    """Load all shards into memory."""
    inputs: list[Tensor] = []
    grid, labels, size = Grid(*bounds, 255), [], 0
    for _, x, y in shards:
        if inputs and x.shape[1:] != inputs[0].shape[1:]:
            raise FeintError("The inputs differ in shape; for clips, give --seconds.")
        levels, dtype = ((x - grid.low) / grid.step).round_().byte(), x.dtype
        inputs.append(levels if torch.equal(grid.values(levels, dtype), x) else x)
        labels.append(y)
        limits.require(
            "The training data", size := size + inputs[-1].nbytes, limits.IN_MEMORY_BYTES
        )
    if any(x.dtype != torch.uint8 for x in inputs):
        inputs = [grid.values(x, dtype) if x.dtype == torch.uint8 else x for x in inputs]
    y = torch.cat(labels)
    return InMemoryData(torch.cat(inputs), y, grid, dtype, torch.arange(len(y)))
