"""Boxes whose values each have a radius, and a range, of their own."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.errors import FeintError, shape_text
from feint.threats.lp import Linf
from feint.threats.threat import Projection, furthest, per_row, radius_text, within

#: So many radii are listed in a description.
_LISTED = 12


@dataclass(frozen=True)
class ScaledBox(Linf):
    """Each value moves by at most `eps` times its own limit."""

    #: What the limits are, if they are all one of something.
    unit: str = field(default="", kw_only=True)

    @abstractmethod
    def _limits(self, like: Tensor) -> Tensor:
        """How far each value may move at a radius of 1. It broadcasts against the batch `like`."""

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign_() * self._limits(gradient)

    def _reach(self, like: Tensor, radii: Tensor) -> Tensor:
        """How far each value of the batch `like` may move."""
        return self._limits(like) * per_row(radii.to(like), like)

    def _scaled(self, noise: Tensor, radii: Tensor) -> Tensor:
        return noise * self._reach(noise, radii)

    def contains(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        return within(points, *self.ends(x.double(), radii))

    def round_inside(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        return points.clamp(*(end.view_as(x) for end in self.ends(x, radii)))

    def probe_steps(self, x: Tensor) -> Tensor:
        # Another input may have room where this one has none.
        return (self._limits(x) * self.eps).expand_as(x).flatten().clone()

    def size_text(self, size: float) -> str:
        return f"{size:.4g}{self.unit}"


@dataclass(frozen=True)
class Values(ScaledBox):
    """A radius or a range for each channel, sensor or value.

    Its tensors have as many axes as an input, each of that length or of length 1.
    """

    #: None stands for limits of 1, so that `eps` is the radius of every value.
    limits: Tensor | None = field(default=None, kw_only=True, compare=False)
    #: Each value's own lowest and highest.
    spans: tuple[Tensor, Tensor] | None = field(default=None, kw_only=True, compare=False)
    #: False if `low` and `high` are only so far out that no change reaches them.
    bounded: bool = field(default=True, kw_only=True)

    kind, listed = "values", False
    closed_form = box = True

    def _limits(self, like: Tensor) -> Tensor:
        return like.new_ones(()) if self.limits is None else self.limits.to(like)

    def norm(self, change: Tensor) -> Tensor:
        return (change.abs() / self._limits(change)).nan_to_num(0.0, torch.inf).flatten(1).amax(1)

    def clipped(self, points: Tensor) -> Tensor:
        if self.spans is None:
            return super().clipped(points)
        return points.clamp(*(end.to(points) for end in self.spans))

    def _nearest(self, x: Tensor, radii: Tensor) -> Projection:
        low, high = (self.clipped(x + side * self._reach(x, radii)) for side in (-1, 1))
        return lambda points: points.clamp_(low, high)

    def _ends(self, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        low, high = (self.clipped(furthest(x, self._reach(x, radii), side)) for side in (-1, 1))
        return low, high

    def dual_bound(self, slopes: Tensor) -> Tensor:
        return super().dual_bound(slopes) * self._limits(slopes).max()

    def widest(self, shape: tuple[int, ...]) -> float:
        if self.limits is None or not self.limits.any():
            return self.high - self.low
        return (self.high - self.low) / float(self.limits[self.limits > 0].min())

    def check_radius(self, shape: tuple[int, ...]) -> None:
        if self.limits is None:
            super().check_radius(shape)
        elif self.mask is None and self.eps * self.limits.min() >= self.high - self.low:
            raise FeintError(
                f"--eps lets any input become any other, since values run from {self.low:g} to "
                f"{self.high:g}; give smaller radii, such as 8/255 for 8 levels out of 255."
            )

    def size_text(self, size: float) -> str:
        return Linf.size_text(self, size) if self.limits is None else super().size_text(size)

    def levels(self, size: float) -> int:
        return super().levels(size) if self.limits is None else 1

    def _limit_text(self) -> str:
        if self.limits is None:
            return super()._limit_text()
        radii = (self.limits * self.eps).flatten().tolist()
        if len(radii) > _LISTED:
            listed = f"from {min(radii):.4g} to {max(radii):.4g}"
        else:
            listed = ", ".join(map(radius_text, radii))
        shape = f"{shape_text(self.limits.shape)}: " * (self.limits.ndim > 1)
        return self.wording.format(f"its own radius ({shape}{listed})")

    def _range_text(self) -> str:
        if self.spans is not None:
            return f"each stays in its own range ({shape_text(self.spans[0].shape)})"
        return super()._range_text() if self.bounded else "values have no range"
