"""Batches that shrink when memory runs out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from feint.errors import FeintError, out_of_memory

T = TypeVar("T")


@dataclass
class Batches:
    """The number of inputs that go through the model at once."""

    size: int

    def first(self, rows: Tensor, work: Callable[[Tensor], T]) -> tuple[Tensor, T]:
        """Do `work` on as many of the first `rows` as fit. Returns those rows and the result."""
        while True:
            batch = rows[: self.size]
            try:
                return batch, work(batch)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            if len(batch) == 1:
                raise FeintError(
                    "Memory ran out on a single input; free some, or choose another --device."
                )
            self.size = len(batch) // 2

    def map(self, rows: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        """Do `work` on all `rows`, of which there is at least one, and join the results."""
        results = []
        while len(rows):
            batch, result = self.first(rows, work)
            results.append(result)
            rows = rows[len(batch) :]
        return torch.cat(results)
