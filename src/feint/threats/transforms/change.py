"""What every change has: a unit, a limit, parameters and five strengths."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from feint.errors import FeintError

#: The side of ImageNet-C's pictures, for which lengths are stated.
REFERENCE_SIDE = 224
#: The smallest movement, in pixels, and change of a value that are worth trying.
FINEST_MOVE = 0.25
GREY_LEVEL = 1 / 255

#: What may be typed after a number in each unit, longest first.
_SUFFIXES = {
    "degrees": ("degrees", "degree", "deg", "°"),
    "pixels": ("pixels", "pixel", "px"),
    "photons": ("photons", "photon"),
    "quality": ("%",),
    "share": (),
}


class Parameter(NamedTuple):
    """One number that a search may choose, and the value at which it changes nothing."""

    name: str
    low: float
    high: float
    identity: float = 0.0


class Setting(NamedTuple):
    """What a change needs besides pictures and parameters."""

    #: For each picture, the integer that fixes its pattern, on the CPU.
    keys: Tensor
    #: The grey of whatever covers a part of the picture, from 0 to 1.
    shade: float


@dataclass(frozen=True)
class Change(ABC):
    """One kind of change. Unless it is geometric, its first parameter says how strong it is."""

    name: ClassVar[str]
    title: ClassVar[str]
    unit: ClassVar[str] = "share"
    aliases: ClassVar[tuple[str, ...]] = ()
    #: The limit in words, with {} for the amount.
    wording: ClassVar[str]
    #: Whether it moves things, so that masks and boxes must move too.
    geometric: ClassVar[bool] = False
    #: Whether it has a pattern, which a key fixes.
    random: ClassVar[bool] = False
    #: The five strengths for a picture whose shorter side is `REFERENCE_SIDE`.
    levels: ClassVar[tuple[float, ...]]
    #: A limit lies between 0 and `most`. One in pixels is at most this share of the shorter side.
    most: ClassVar[float] = 1.0
    #: Whether `most` itself is a limit that makes sense.
    reaches_most: ClassVar[bool] = True

    def strengths(self, height: int, width: int) -> tuple[float, ...]:
        """Five amounts in `unit`, mildest first. Each is also a limit."""
        if self.unit != "pixels":
            return self.levels
        ratio = min(height, width) / REFERENCE_SIDE
        return tuple(float(f"{level * ratio:.2g}") for level in self.levels)

    def text(self, amount: float) -> str:
        """An amount with its unit."""
        number = f"{(100 * amount if self.unit == 'share' else amount) + 0.0:.4g}"
        if self.unit in ("pixels", "photons"):
            return f"{number} {self.unit[:-1] if number in ('1', '-1') else self.unit}"
        return {"degrees": "{}°", "share": "{}%", "quality": "quality {}"}[self.unit].format(number)

    def limit(self, given: float | str) -> float:
        """A limit from a number, or from text such as `10deg`, `2px`, `10%` or `8/255`."""
        text = str(given).strip().lower().removeprefix("±").removeprefix("+-")
        text, whole = text.removeprefix(self.unit), 1.0
        for suffix in _SUFFIXES[self.unit]:
            text = text.removesuffix(suffix)
        if self.unit == "share" and text.endswith("%"):
            text, whole = text[:-1], 100.0
        top, slash, bottom = text.partition("/")
        try:
            limit = float(top if isinstance(given, str | bool) else given)
            limit /= whole * (float(bottom) if slash else 1)
        except (TypeError, ValueError, ZeroDivisionError):
            limit = math.nan
        if not (0 < limit < math.inf and self._allows(limit)):
            example = self.text(self.levels[1]).split(" ")[self.unit == "quality"].rstrip("°")
            raise FeintError(
                f"--change {self.name}={given} cannot be used; give {self._range_text()}, "
                f"such as {self.name}={example}."
            )
        return limit

    def _allows(self, limit: float) -> bool:
        within = limit < self.most or (limit == self.most and self.reaches_most)
        return within or self.unit == "pixels"

    def _range_text(self) -> str:
        kind = "a share" if self.unit == "share" else f"a number of {self.unit}"
        if self.unit == "pixels" or self.most == math.inf:
            return f"{kind} above 0"
        end = "up to" if self.reaches_most else "below"
        return f"{kind} above 0 and {end} {self.text(self.most)}"

    def check(self, limit: float, height: int, width: int) -> None:
        """Refuse a limit that is too large for pictures of this size."""
        if self.unit == "pixels" and limit > (most := self.most * min(height, width)):
            raise FeintError(
                f"--change {self.name}={limit:g} is too much for pictures of {height} × {width} "
                f"pixels; give at most {most:g}."
            )

    def parameters(self, limit: float) -> tuple[Parameter, ...]:
        """The parameters, with the ranges that this limit gives them."""
        return (Parameter(self.name, 0.0, limit),)

    @abstractmethod
    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        """For each parameter, the smallest step that is worth trying."""

    def at_limit(self, limit: float, draws: Tensor) -> Tensor:
        """Parameters (batch × own) at the limit, given two uniform draws each (batch × 2)."""
        return torch.full_like(draws[:, :1], limit)

    def values_text(self, values: Sequence[float]) -> str:
        """One picture's parameters in words."""
        return f"{self.title.lower()} {self.text(values[0])}"


class Appearance(Change):
    """A change that leaves everything in its place."""

    @abstractmethod
    def apply(self, x: Tensor, values: Tensor, setting: Setting) -> Tensor:
        """Changed pictures. `x` is batch × C × H × W from 0 to 1, and so is the result.

        `values` is batch × own parameters, with the dtype and device of `x`.
        """


def signs(draws: Tensor) -> Tensor:
    """-1 or 1 for each uniform draw."""
    return (draws >= 0.5).to(draws.dtype) * 2 - 1


def with_gradient_of(values: Tensor, smooth: Tensor) -> Tensor:
    """Exactly `values`, through which gradients flow as they would through `smooth`."""
    return values.detach() + (smooth - smooth.detach()) if smooth.requires_grad else values


def tidied(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Values that only rounding took out of their range, back in it. `x` may be overwritten.

    `clamp` alone would cut off the gradient of every black and every white pixel.
    """
    if x.requires_grad:
        return with_gradient_of(x.detach().clamp(low, high), x)
    return x.clamp_(low, high)
