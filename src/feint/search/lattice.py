"""A box of parameters as a lattice, which is made finer one axis at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Lattice:
    """Some of the values that each parameter may take, in all their combinations."""

    #: For each parameter, every value that is worth trying, ascending.
    values: tuple[Tensor, ...]
    #: The positions of those that are in the lattice.
    axes: tuple[Tensor, ...]
    #: How often each axis has been halved.
    splits: tuple[int, ...]

    @classmethod
    def of(
        cls, low: Tensor, identity: Tensor, high: Tensor, finest: Tensor, widest: Tensor
    ) -> Lattice:
        """With both ends and the identity, and steps of about `widest`. Each has one value for
        each parameter. Values lie whole multiples of `finest` from the identity, or at an end."""
        values, axes = [], []
        for start, origin, end, step, gap in torch.stack([low, identity, high, finest, widest], 1):
            below, above = (math.ceil(far / step - 1e-6) for far in (origin - start, end - origin))
            steps = torch.arange(-below, above + 1, dtype=torch.float64)
            values.append((origin + step * steps).clamp(start, end))
            # Three points are the fewest that show how far from straight the margin runs.
            least = 1 if below and above else 2
            sides = [
                torch.linspace(0, count, 1 + max(least, math.ceil(abs(count) * step / gap - 0.05)))
                for count in (-below, above)
            ]
            axes.append(torch.cat(sides).round().long().unique() + below)
        return cls(tuple(values), tuple(axes), (0,) * len(axes))

    def including(self, at: int, wanted: Tensor) -> Lattice:
        """With the values of one parameter that are nearest to these."""
        nearest = (self.values[at] - wanted[:, None]).abs().argmin(1)
        axis = torch.cat([self.axes[at], nearest]).unique()
        return replace(self, axes=(*self.axes[:at], axis, *self.axes[at + 1 :]))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spacing(self) -> list[float]:
        """For each parameter, the widest step between neighbours."""
        steps = (values[axis].diff() for values, axis in zip(self.values, self.axes, strict=True))
        return [float(step.max()) if len(step) else 0.0 for step in steps]

    def parameters(self, places: Tensor) -> Tensor:
        """The parameters (points × P, float64) at these flat positions."""
        along = torch.unravel_index(places, self.shape)
        parts = zip(self.values, self.axes, along, strict=True)
        return torch.stack([values[axis].to(at.device)[at] for values, axis, at in parts], 1)

    def open_axes(self) -> list[int]:
        """The axes that can still be halved."""
        return [at for at, axis in enumerate(self.axes) if len(axis) < len(self.values[at])]

    def halved(self) -> tuple[int, Lattice] | None:
        """The axis whose turn it is, and the lattice with a new value in each of its gaps."""
        if not (axes := self.open_axes()):
            return None
        at = min(axes, key=self.splits.__getitem__)
        old = self.axes[at]
        finer = torch.cat([old, (old[:-1] + old[1:]) // 2]).unique()
        return at, replace(
            self,
            axes=(*self.axes[:at], finer, *self.axes[at + 1 :]),
            splits=tuple(count + (axis == at) for axis, count in enumerate(self.splits)),
        )

    def filled(self, most: int) -> Lattice:
        """The finest lattice that halving gives with at most so many points, or else this one."""
        lattice = self
        while (step := lattice.halved()) and step[1].size <= most:
            lattice = step[1]
        return lattice


def between(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each position in `new`: its neighbours' places in `old`, and how far it lies from the
    first towards the second. A position that is in both has itself as each neighbour."""
    left, right = torch.searchsorted(old, new, right=True) - 1, torch.searchsorted(old, new)
    return left, right, (new - old[left]) / (old[right] - old[left]).clamp(min=1)
