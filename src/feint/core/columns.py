"""The threat for tables: a radius for each column, and columns that must stay valid."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.core.threat import Linf, Projection


@dataclass(frozen=True)
class Columns(Linf):
    """Each column moves by at most its own radius. Sizes are in radii, so `eps` is 1."""

    #: By column name, in the order of the inputs. A fixed column has 0.
    radii: Mapping[str, float] = field(default_factory=dict)
    integers: tuple[int, ...] = ()
    #: For each categorical column, the values that it may take, in ascending order.
    categories: Mapping[int, tuple[float, ...]] = field(default_factory=dict)

    def _radii(self, like: Tensor) -> Tensor:
        return like.new_tensor(list(self.radii.values()))

    def size(self, change: Tensor) -> Tensor:
        return (change.abs() / self._radii(change)).nan_to_num(0.0, torch.inf).amax(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign_() * self._radii(gradient)

    def around(self, x: Tensor) -> Projection:
        radii, whole = self._radii(x), list(self.integers)
        low, high = (x - radii).clamp_(min=self.low), (x + radii).clamp_(max=self.high)
        low[:, whole], high[:, whole] = low[:, whole].ceil(), high[:, whole].floor()
        return lambda points: self._valid(points.clamp_(low, high))

    def _valid(self, points: Tensor) -> Tensor:
        points[:, list(self.integers)] = points[:, list(self.integers)].round()
        for column, allowed in self.categories.items():
            values = points.new_tensor(allowed)
            nearest = torch.bucketize(
                points[:, column].contiguous(), (values[1:] + values[:-1]) / 2
            )
            points[:, column] = values[nearest]
        return points

    def draw(self, x: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.empty_like(x).uniform_(-1, 1, generator=generator)
        return self.around(x)(x + noise * self._radii(x))

    def jump(self, signs: Tensor, generator: torch.Generator) -> Tensor:
        # Half of the moves stop short: a category, or a tree's leaf, may lie between the ends.
        length = torch.empty_like(signs).uniform_(0, 2, generator=generator)
        return self.steepest(signs) * torch.where(length > 1, 2, length)

    def contains(self, x: Tensor, points: Tensor) -> Tensor:
        return super().contains(x, points) & (self._valid(points.clone()) == points).all(1)

    def settle(self, x: Tensor, points: Tensor) -> Tensor:
        return self._valid(super().settle(x, points))

    def check_radius(self, shape: tuple[int, ...]) -> None:
        """Each column's radius was checked against that column."""

    def describe(self) -> str:
        def words(at: int, name: str, radius: float) -> str:
            if not radius:
                return f"{name} is fixed"
            if at in self.categories:
                return f"{name} may take any of its {len(self.categories[at])} values"
            return f"{name} ± {radius:.4g}" + " in whole numbers" * (at in self.integers)

        parts = [words(at, *pair) for at, pair in enumerate(self.radii.items())]
        more = f"; and {len(parts) - 12} more columns" if len(parts) > 12 else ""
        return "; ".join(parts[:12]) + more
