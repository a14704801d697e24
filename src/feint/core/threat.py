"""Threats: which changes to an input are allowed."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from feint.core.errors import FeintError, explained

Projection = Callable[[Tensor], Tensor]


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value for each input, shaped to broadcast against the batch `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


@dataclass(frozen=True)
class Threat(ABC):
    """Changes of size at most `eps` that keep every value between `low` and `high`."""

    eps: float
    low: float = 0.0
    high: float = 1.0

    name: ClassVar[str]
    #: The first step of a descent, in radii: long enough to reach a linear model's worst case.
    stride: ClassVar[float]
    #: One move of a random search, in radii.
    hop: ClassVar[float]

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """The size of each change in a batch."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of size 1 that gains most along `gradient`, which it may overwrite."""

    @abstractmethod
    def around(self, x: Tensor) -> Projection:
        """A function that moves points into the threat around `x`, and may overwrite them."""

    @abstractmethod
    def describe(self) -> str:
        """The threat in words."""

    def draw(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """A random allowed point around each input."""
        noise = torch.empty_like(x).uniform_(-1, 1, generator=generator)
        return self.around(x)(x + noise * per_row(self.eps / self.size(noise), x))

    def jump(self, signs: Tensor, generator: torch.Generator) -> Tensor:
        """One move of a random search, in the places and directions that `signs` gives."""
        return self.steepest(signs).mul_(self.eps * self.hop)

    def contains(self, x: Tensor, points: Tensor) -> Tensor:
        """Whether each point is allowed, in float64 and with no tolerance."""
        points = points.double()
        in_range = ((points >= self.low) & (points <= self.high)).flatten(1).all(1)
        return in_range & (self.size(points - x.double()) <= self.eps)

    def settle(self, x: Tensor, points: Tensor) -> Tensor:
        """Undo the rounding that leaves a projected point just outside the threat."""
        wide = x.double()
        change = self.around(wide)(points.to(torch.float64, copy=True)) - wide
        change *= 1 - 1e-12
        rounded = (wide + change).to(x.dtype)
        overshot = (rounded.double() - wide).abs() > change.abs()
        return torch.where(overshot, torch.nextafter(rounded, x), rounded)

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high

    def interior(self) -> tuple[float, float]:
        """The range without its two ends."""
        return self.low + max(1e-12, 2e-7 * abs(self.low)), self.high - max(
            1e-12, 2e-7 * abs(self.high)
        )

    def check_radius(self, shape: tuple[int, ...]) -> None:
        """Refuse a radius that would let any input of this shape become any other."""
        widest = float(self.size(torch.full((1, *shape), self.high - self.low)))
        if self.eps >= widest:
            raise FeintError(
                f"--eps {self.eps:g} lets any input become any other, since values run from "
                f"{self.low:g} to {self.high:g}; if you meant {self.eps:g} levels out of 255, "
                f"write --eps {self.eps:g}/255."
            )

    def _radius(self) -> str:
        decimal, levels = f"{self.eps:.6g}", round(self.eps * 255)
        return f"{levels}/255" if float(decimal) != self.eps == levels / 255 else decimal

    def _range(self) -> str:
        return f"values stay between {self.low:g} and {self.high:g}"


class Linf(Threat):
    """Every value moves by at most `eps`."""

    name = "linf"
    stride = 2.0
    hop = 2.0

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().amax(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign_()

    def around(self, x: Tensor) -> Projection:
        low, high = (x - self.eps).clamp_(min=self.low), (x + self.eps).clamp_(max=self.high)
        return lambda points: points.clamp_(low, high)

    def describe(self) -> str:
        return f"each value may change by up to {self._radius()} (L∞); {self._range()}"


class L2(Threat):
    """The change has Euclidean length at most `eps`."""

    name = "l2"
    stride = 4.0
    hop = 0.25

    def size(self, change: Tensor) -> Tensor:
        return torch.linalg.vector_norm(change.flatten(1), dim=1)

    def steepest(self, gradient: Tensor) -> Tensor:
        tiny = torch.finfo(gradient.dtype).tiny
        # Two divisions, because squaring a very small or very large gradient leaves the format.
        gradient /= per_row(gradient.flatten(1).abs().amax(1).clamp_(min=tiny), gradient)
        return gradient.div_(per_row(self.size(gradient).clamp_(min=1), gradient))

    def around(self, x: Tensor) -> Projection:
        """The nearest allowed point is `x + clip(t * change)` for the largest `t` ≤ 1 that fits.

        Its squared length is concave in t², so Newton's method from 0 never leaves the ball.
        """
        flat = x.flatten(1)
        down, up = self.low - flat, self.high - flat
        tiny = torch.finfo(x.dtype).tiny

        def project(points: Tensor) -> Tensor:
            change = points.flatten(1).sub_(flat)
            wanted, room = change.square(), change.clamp(down, up).square_()
            t2 = torch.zeros_like(flat[:, :1])
            for _ in range(3):
                used = torch.minimum(wanted * t2, room)
                spare = (self.eps**2 - used.sum(1, keepdim=True)).clamp_(min=0)
                free = used.sub_(room).sign_().mul_(wanted).sum(1, keepdim=True).neg_()
                t2 = (t2 + spare / free.clamp_(min=tiny)).clamp_(0, 1)
            return change.mul_(t2.sqrt()).add_(flat).clamp_(self.low, self.high).view_as(x)

        return project

    def describe(self) -> str:
        return f"a change of Euclidean length up to {self._radius()} (L2); {self._range()}"


THREATS: dict[str, type[Threat]] = {kind.name: kind for kind in (Linf, L2)}


def make_threat(norm: str, eps: float, input_range: tuple[float, float] = (0.0, 1.0)) -> Threat:
    """The threat that the options `norm`, `eps` and `input_range` name."""
    kind = THREATS.get(str(norm).lower())
    if kind is None:
        raise FeintError(f"--norm {norm} is unknown; choose {' or '.join(THREATS)}.")
    with explained(f"--range {input_range} is no range", "give two numbers, lowest first"):
        low, high = map(float, input_range)
    if not (math.isfinite(high - low) and low < high):
        raise FeintError(f"--range {low:g} {high:g} is no range; give two numbers, lowest first.")
    # Data that lies on a bound must still lie inside it after rounding to float32.
    rounded = torch.tensor([low, high], dtype=torch.float32).tolist()
    return kind(eps, min(low, rounded[0]), max(high, rounded[1]))
