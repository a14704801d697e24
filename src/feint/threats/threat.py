"""Threats: which changes to an input are allowed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from feint.errors import FeintError

Projection = Callable[[Tensor], Tensor]


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value for each input, shaped to broadcast against the batch `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def unit_length(gradient: Tensor) -> Tensor:
    """Each row scaled, in place, to a Euclidean length of 1. A row of zeros stays so."""
    tiny = torch.finfo(gradient.dtype).tiny
    # Two divisions, because squaring a very small or very large gradient leaves the format.
    gradient /= per_row(gradient.flatten(1).abs().amax(1).clamp_(min=tiny), gradient)
    length = torch.linalg.vector_norm(gradient.flatten(1), dim=1)
    return gradient.div_(per_row(length.clamp_(min=1), gradient))


@dataclass(frozen=True)
class Threat(ABC):
    """Changes of size at most `eps` that keep every value between `low` and `high`.

    Where a method takes `radii`, they give each input a radius of its own in place of `eps`.
    """

    eps: float
    low: float = 0.0
    high: float = 1.0
    #: Which of an input's values may change, if not all.
    mask: Tensor | None = field(default=None, kw_only=True, compare=False)

    name: ClassVar[str]
    #: The first step of a descent, in radii: long enough to reach a linear model's worst case.
    stride: ClassVar[float]
    #: One move of a random search, in radii.
    hop: ClassVar[float] = 1.0
    #: The share of what the projection cut off that a descent carries into its next step.
    memory: ClassVar[float] = 0.0
    #: Whether sizes are counts.
    whole: ClassVar[bool] = False

    @abstractmethod
    def norm(self, change: Tensor) -> Tensor:
        """The size of each change in a batch."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The unit step along `gradient`, which it may overwrite."""

    @abstractmethod
    def _nearest(self, x: Tensor, radii: Tensor) -> Projection:
        """The projection, for points that differ from `x` only inside the mask."""

    @abstractmethod
    def _limit(self) -> str:
        """The limit on a change, in words."""

    def scales(self, x: Tensor) -> Tensor:
        """For each input, in float64, what `eps` is a multiple of."""
        return torch.ones(len(x), dtype=torch.float64, device=x.device)

    def radii(self, x: Tensor) -> Tensor:
        """Each input's radius."""
        return self.scales(x).mul_(self.eps)

    def measured(self, x: Tensor, points: Tensor) -> Tensor:
        """The size of each change, in the units of `eps`."""
        return (self.norm(points.double() - x.double()) / self.scales(x)).nan_to_num_(
            0.0, torch.inf
        )

    def shaped(self, x: Tensor, points: Tensor) -> Tensor | bool:
        """Whether each change keeps to any limit that its size does not show."""
        return True

    def apply_mask(self, change: Tensor) -> Tensor:
        """The change, with zeros outside the mask. It may be overwritten."""
        return change if self.mask is None else change.mul_(self.mask.to(change.device))

    def clipped(self, points: Tensor) -> Tensor:
        """The points, with each value inside its range."""
        return points.clamp(self.low, self.high)

    def projection(self, x: Tensor, radii: Tensor | None = None) -> Projection:
        """A function that moves points into the threat around `x`, and may overwrite them."""
        nearest = self._nearest(x, (self.radii(x) if radii is None else radii).to(x.dtype))
        if self.mask is None:
            return nearest
        mask = self.mask.to(x.device)
        return lambda points: nearest(torch.where(mask, points, x))

    def strides(self, radii: Tensor, shares: Tensor | float) -> Tensor:
        """The length of steps that are these shares of the first step of a descent."""
        return radii * (shares * self.stride)

    def unprojected_step(self, points: Tensor, direction: Tensor, lengths: Tensor) -> Tensor:
        """Points after a step, not yet projected. `direction` may be overwritten."""
        lengths = per_row(lengths.to(points.dtype), points)
        return points.addcmul(self.steepest(self.apply_mask(direction)), lengths)

    def step(
        self,
        x: Tensor,
        points: Tensor,
        direction: Tensor,
        share: float = 1.0,
        radii: Tensor | None = None,
    ) -> Tensor:
        """Allowed points after a step that is this share of the first step of a descent."""
        radii = self.radii(x) if radii is None else radii
        return self.projection(x, radii)(
            self.unprojected_step(points, direction, self.strides(radii, share))
        )

    def sample(self, x: Tensor, generator: torch.Generator, radii: Tensor | None = None) -> Tensor:
        """A random allowed point around each input."""
        radii = self.radii(x) if radii is None else radii
        noise = self.apply_mask(torch.empty_like(x).uniform_(-1, 1, generator=generator))
        return self.projection(x, radii)(
            x + noise * per_row(radii.to(x.dtype) / self.norm(noise), x)
        )

    def jumped(
        self, x: Tensor, points: Tensor, signs: Tensor, radii: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Points after one move of a random search, in the places and directions of `signs`."""
        return self.unprojected_step(points, signs, radii * self.hop)

    def contains(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        """Whether each point is allowed, in float64 and with no tolerance."""
        points = points.double()
        allowed = (points >= self.low) & (points <= self.high)
        if self.mask is not None:
            allowed &= self.mask.to(x.device) | (points == x)
        small = self.norm(points - x.double()) <= (self.radii(x) if radii is None else radii)
        return allowed.flatten(1).all(1) & small & self.shaped(x, points)

    def round_inside(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        """Undo the rounding that leaves a projected point just outside the threat."""
        wide = x.double()
        change = self.projection(wide, radii)(points.to(torch.float64, copy=True)) - wide
        change *= 1 - 1e-12
        rounded = (wide + change).to(x.dtype)
        overshot = (rounded.double() - wide).abs() > change.abs()
        settled = torch.where(overshot, torch.nextafter(rounded, x), rounded)
        inside = self.contains(x, points, (self.radii(x) if radii is None else radii) * (1 - 1e-12))
        return torch.where(per_row(inside, x), points, settled)

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high

    def interior(self) -> tuple[float, float]:
        """The range without its two ends."""
        return self.low + max(1e-12, 2e-7 * abs(self.low)), self.high - max(
            1e-12, 2e-7 * abs(self.high)
        )

    def widest(self, shape: tuple[int, ...]) -> float:
        """The radius that lets any input of this shape become any other."""
        return float(self.norm(torch.full((1, *shape), self.high - self.low, dtype=torch.float64)))

    def check_radius(self, shape: tuple[int, ...]) -> None:
        """Refuse a radius that would let any input of this shape become any other."""
        if self.eps >= self.widest(shape) and self.mask is None:
            fix = f"if you meant {self.eps:g} levels out of 255, write --eps {self.eps:g}/255"
            raise FeintError(
                f"--eps {self.eps:g} lets any input become any other, since values run from "
                f"{self.low:g} to {self.high:g}; {'give a smaller one' if self.whole else fix}."
            )

    def describe(self) -> str:
        """The threat in words."""
        where = "" if self.mask is None else f", in {float(self.mask.double().mean()):.1%} of it"
        return f"{self._limit()}{where}; {self._range()}"

    def size_text(self, size: float) -> str:
        """A radius or a size, in the units that suit this threat."""
        text = radius_text(size)
        return text if len(text) < 8 or "/" in text else f"{size:.4g}"

    def _range(self) -> str:
        return f"values stay between {self.low:g} and {self.high:g}"


def radius_text(radius: float) -> str:
    """A radius as it was probably typed."""
    decimal, levels = f"{radius:.6g}", round(radius * 255, 2)
    typed = float(decimal) != radius and abs(radius - levels / 255) < 1e-12 * radius
    return f"{levels:g}/255" if typed and abs(float(decimal) - radius) > 1e-12 else decimal
