"""Activation functions, and lines that lie below and above them on an interval.

All tensors have one shape, with a value for each neuron; `low` and `high` bound its input.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

#: A curve is tabulated at so many points for each unit, out to where it has become straight.
_POINTS, _REACH = 1024, 32
#: The halvings in the search for the slope that leaves the least area beside a curve.
_HALVINGS = 7
#: What a split gains on the side where a line can touch the function, beside the other side.
_LOWER_COST = 0.02
#: What max pooling pads with. It is finite, so that its bounds are.
POOL_PADDING = -1e30


class Lines(NamedTuple):
    """`lower * z + below <= f(z) <= upper * z + above`."""

    lower: Tensor
    below: Tensor
    upper: Tensor
    above: Tensor


class Line(NamedTuple):
    """The line that bounds `coefficient * f(z)` from below, and how that moves with its slope."""

    slope: Tensor
    intercept: Tensor
    #: The bound's derivative by the slope is `weight * (z - touch)`.
    weight: Tensor
    touch: Tensor | None = None


class Family(NamedTuple):
    """Lines with a free slope, as neurons × branches."""

    least: Tensor
    most: Tensor
    #: From the slopes and the coefficients.
    line: Callable[[Tensor, Tensor], Line]
    #: From the coefficients, about how much a split of each neuron could raise the bound.
    cost: Callable[[Tensor], Tensor]


class Activation(ABC):
    """A nonlinear function of each of a layer's values."""

    #: What a neuron takes in one step of the optimiser, beside a multiplication.
    work: ClassVar[int] = 150

    @abstractmethod
    def __call__(self, z: Tensor) -> Tensor: ...

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Its least and greatest output. This default holds for a function that never falls."""
        return self(low), self(high)

    def unstable(self, low: Tensor, high: Tensor) -> Tensor:
        """Where it may not be linear."""
        return torch.ones_like(low, dtype=torch.bool)

    @abstractmethod
    def lines(self, low: Tensor, high: Tensor) -> Lines:
        """The two lines that leave the least area between them and the function."""

    def family(self, low: Tensor, high: Tensor) -> Family:
        """The lines among which an optimiser may choose."""
        raise NotImplementedError

    def split_points(self, low: Tensor, high: Tensor) -> Tensor:
        """Where to cut each interval in two."""
        return (low + high) / 2

    def only(self, lines: Lines) -> Activation:
        """The activation of some of its neurons, which have these lines, without the others."""
        return self


class ReLU(Activation):
    """With the lines of CROWN (Zhang et al., 2018)."""

    def __call__(self, z: Tensor) -> Tensor:
        return z.relu()

    def unstable(self, low: Tensor, high: Tensor) -> Tensor:
        return ~((low >= 0) | (high <= 0))

    def lines(self, low: Tensor, high: Tensor) -> Lines:
        chord, above = self._chord(low, high)
        return Lines(chord.round(), torch.zeros_like(low), chord, above)

    def _chord(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        under, over = low.clamp(max=0).neg_(), high.clamp(min=0)
        chord = over.div_((over + under).clamp_(min=torch.finfo(low.dtype).tiny))
        return chord, under.mul_(chord)

    def family(self, low: Tensor, high: Tensor) -> Family:
        chord, above = self._chord(low, high)

        def line(slopes: Tensor, coefficients: Tensor) -> Line:
            weight = coefficients.relu()
            positive = weight.sign()  # arithmetic is several times quicker than `where`
            intercept = above.addcmul(above, positive, value=-1)
            return Line(chord.lerp(slopes, positive), intercept, weight)

        def cost(coefficients: Tensor) -> Tensor:
            # The best lower line loses nothing, but the other side of its neuron still matters.
            return F.leaky_relu(-coefficients, -_LOWER_COST).mul_(above)

        return Family(chord.floor(), chord.ceil(), line, cost)

    def split_points(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.zeros_like(low)


class _Table(NamedTuple):
    """A curve as a chain of chords."""

    #: For each stretch that bends one way: +1 if it is convex, its points, and the slopes between
    #: them times that sign, which ascend.
    stretches: list[tuple[int, Tensor, Tensor]]
    #: The most that the choice of a point from the chain can cost.
    error: float


@lru_cache(64)
def _tabulated(curve: Curve, dtype: torch.dtype, device: torch.device) -> _Table:
    z = torch.linspace(-_REACH, _REACH, 2 * _REACH * _POINTS + 1, dtype=torch.float64)
    values = curve(z)
    slopes = values.diff() * _POINTS
    error = (curve(z[1:] - 0.5 / _POINTS) - (values[1:] + values[:-1]) / 2).abs().max()
    bends = slopes.diff()
    bent = (bends.abs() > 1e-9).nonzero()[:, 0]  # less is rounding
    signs = bends[bent].sign()
    turns = (signs.diff() != 0).nonzero()[:, 0] + 1
    starts = [0, *bent[turns].tolist(), len(bends)]
    stretches = []
    for at, (start, stop) in enumerate(pairwise(starts)):
        sign = int(signs[0]) * (-1) ** at
        ascending = (sign * slopes[start + 1 : stop]).cummax(0).values
        stretches.append(
            (sign, z[start + 1 : stop + 1].to(device, dtype), ascending.to(device, dtype))
        )
    return _Table(stretches, 4 * float(error) + 4 * torch.finfo(dtype).eps)


@dataclass(frozen=True)
class Curve(Activation):
    """A function that bends only near zero, and not finely, such as a sigmoid or GELU."""

    function: Callable[..., Tensor]
    arguments: tuple[object, ...] = ()
    work = 4000

    def __call__(self, z: Tensor) -> Tensor:
        return self.function(z, *self.arguments)

    def _support(
        self, low: Tensor, high: Tensor, slopes: Tensor, side: Tensor | int
    ) -> tuple[Tensor, Tensor]:
        """The intercept of the nearest line below (`side` 1) or above (-1), and where it touches.

        That is at an end, or where a stretch has this slope.
        """
        table, slopes = _tabulated(self, low.dtype, low.device), slopes.contiguous()
        touch, least = low, side * (self(low) - slopes * low)
        inner = [
            points[torch.searchsorted(steepness, sign * slopes)].clamp(low, high)
            for sign, points, steepness in table.stretches
            if isinstance(side, Tensor) or sign == side
        ]
        for z in (high, *inner):
            found = side * (self(z) - slopes * z)
            touch, least = z.where(found < least, touch), least.minimum(found)
        return side * (least - table.error), touch

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        level = torch.zeros_like(low)
        return self._support(low, high, level, 1)[0], self._support(low, high, level, -1)[0]

    def _slopes(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """About its least and its greatest slope. Any slope gives a true line."""
        table = _tabulated(self, low.dtype, low.device)
        turns = [points[0].clamp(low, high) for _, points, _ in table.stretches[1:]]
        z = torch.stack([low, high, *turns])
        slopes = (self(z + 2**-7) - self(z - 2**-7)) * 2**6
        return slopes.amin(0), slopes.amax(0)

    def lines(self, low: Tensor, high: Tensor) -> Lines:
        found, middle = list[Tensor](), (low + high) / 2
        flattest, steepest = self._slopes(low, high)
        for side in (1, -1):
            # The best line is the nearest at the middle, so it touches there or on both sides.
            slopes, step = (flattest + steepest) / 2, (steepest - flattest) / 2
            for _ in range(_HALVINGS):
                step = step / 2
                slopes = (
                    slopes
                    + side * step * (middle - self._support(low, high, slopes, side)[1]).sign()
                )
            found += [slopes, self._support(low, high, slopes, side)[0]]
        return Lines(*found)

    def family(self, low: Tensor, high: Tensor) -> Family:
        def line(slopes: Tensor, coefficients: Tensor) -> Line:
            side = torch.ones_like(slopes).copysign_(coefficients)
            intercept, touch = self._support(low, high, slopes, side)
            return Line(slopes, intercept, coefficients, touch)

        def cost(coefficients: Tensor) -> Tensor:
            shares = low.new_tensor([0.25, 0.5, 0.75]).view(-1, 1, 1)
            over_chord = self(low.lerp(high, shares)) - self(low).lerp(self(high), shares)
            return F.leaky_relu(over_chord * coefficients, -_LOWER_COST).amax(0)

        return Family(*self._slopes(low, high), line, cost)


def gated(z: Tensor, gate: Curve, *numbers: float) -> Tensor:
    """A line times a curve, as an export spells out GELU or SiLU."""
    slope, intercept, gain, bias = numbers
    return (slope * z + intercept) * (gain * gate(z) + bias)


@dataclass(frozen=True)
class Fixed(Activation):
    """Neurons of which nothing is known but two lines each, as neurons × 1."""

    given: Lines

    def __call__(self, z: Tensor) -> Tensor:
        return self.given.lower * z + self.given.below

    def lines(self, low: Tensor, high: Tensor) -> Lines:
        return self.given

    def family(self, low: Tensor, high: Tensor) -> Family:
        lower, below, upper, above = self.given

        def line(slopes: Tensor, coefficients: Tensor) -> Line:
            up = coefficients > 0
            return Line(lower.where(up, upper), below.where(up, above), torch.zeros_like(slopes))

        return Family(lower.expand_as(low), lower.expand_as(low), line, torch.zeros_like)


@dataclass(frozen=True)
class WindowMax(Activation):
    """Max pooling, on values as batch × (channels · `size` · `places`), a window along `size`.

    One value of each window becomes its maximum and the others zero. Only their sum is used, so it
    does not matter which.
    """

    size: int
    places: int

    def _windows(self, z: Tensor) -> Tensor:
        return z.reshape(len(z), -1, self.size, self.places)

    def __call__(self, z: Tensor) -> Tensor:
        return F.pad(self._windows(z).amax(2, keepdim=True), (0, 0, 0, self.size - 1)).flatten(1)

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        least = self(low)  # nothing is known of a window in which the padding may be the largest
        return least.masked_fill(least < POOL_PADDING / 2, -torch.inf), self(high)

    def unstable(self, low: Tensor, high: Tensor) -> Tensor:
        may_lead = self._windows(high) > self._windows(low).amax(2, keepdim=True)
        return (may_lead & (may_lead.sum(2, keepdim=True) > 1)).flatten(1)

    def lines(self, low: Tensor, high: Tensor) -> Lines:
        """In the value with the highest lower bound, which the others can top only so far."""
        low, high = self._windows(low), self._windows(high)
        least, leader = low.max(2, keepdim=True)
        rest = high.scatter(2, leader, -torch.inf).amax(2, keepdim=True).maximum(least)
        _, below, chord, above = ReLU().lines(least - rest, high.gather(2, leader) - rest)
        parts = torch.ones_like(least), below, chord, above + rest * (1 - chord)
        return Lines(*(torch.zeros_like(low).scatter_(2, leader, p).flatten(1) for p in parts))

    def only(self, lines: Lines) -> Activation:
        return Fixed(lines)
