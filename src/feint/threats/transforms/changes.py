"""The threat of one or several everyday changes, each within its limit."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feint.errors import FeintError, shape_text
from feint.precision import full_float32
from feint.threats.threat import Projection, ThreatModel, per_row
from feint.threats.transforms import geometry
from feint.threats.transforms.catalogue import CHANGES, find_change
from feint.threats.transforms.change import (
    Appearance,
    Change,
    Parameter,
    Setting,
    tidied,
    with_gradient_of,
)
from feint.threats.transforms.patterns import draws

#: A picture has at most this many channels, and at least this many pixels on each side.
_MOST_CHANNELS = 4
_LEAST_SIDE = 5


def takes_changes(shape: Sequence[int]) -> bool:
    """Whether inputs of this shape are pictures (C × H × W) that everyday changes apply to."""
    return len(shape) == 3 and shape[0] <= _MOST_CHANNELS and min(shape[1:]) >= _LEAST_SIDE


class _Part(NamedTuple):
    """One change of several, with its limit and its columns among the parameters."""

    change: Change
    limit: float
    columns: slice


@dataclass(frozen=True)
class Changes(ThreatModel):
    """Everyday changes to pictures. Their P parameters lie in a box. Build one with `of`."""

    #: Each change's name and limit, in the order in which they are applied.
    limits: tuple[tuple[str, float], ...]
    #: The values of black and of white.
    bounds: tuple[float, float] = (0.0, 1.0)
    fill: str = "black"

    @classmethod
    def of(
        cls,
        limits: Mapping[str, float | str],
        bounds: Sequence[float] = (0.0, 1.0),
        fill: str | None = None,
    ) -> Changes:
        """From limits as people type them, such as `{"rotate": 10, "scale": "5%"}`."""
        found: dict[str, float] = {}
        for name, given in limits.items():
            if (change := find_change(name)).name in found:
                raise FeintError(f"--change gives {change.name} twice; give it one limit.")
            found[change.name] = change.limit(given)
        if not found:
            raise FeintError(f"--change names no change; choose from {', '.join(CHANGES)}.")
        word = "black" if fill is None else str(fill).strip().lower().replace("gray", "grey")
        if word not in geometry.FILLS:
            raise FeintError(f"There is no --fill {fill}; choose from {', '.join(geometry.FILLS)}.")
        black, white = map(float, bounds)
        if not 0 < white - black < math.inf:
            raise FeintError(
                "Everyday changes need the values of black and white; give them like --range 0 1."
            )
        ordered = tuple((name, found[name]) for name in CHANGES if name in found)
        return cls(ordered, (black, white), word)

    def record(self) -> dict[str, Any]:
        """Plain values from which `Changes.of(**record)` builds the same threat."""
        return {"limits": dict(self.limits), "bounds": list(self.bounds), "fill": self.fill}

    def check(self, shape: Sequence[int]) -> None:
        """Refuse inputs of this shape (C × H × W) if they are no pictures, or too small."""
        if not takes_changes(shape):
            raise FeintError(
                f"Everyday changes are for pictures, but each input is {shape_text(shape)}; give "
                f"channels × height × width, with up to {_MOST_CHANNELS} channels and at least "
                f"{_LEAST_SIDE} pixels a side, or audit other data with --eps."
            )
        for change, limit, _ in self._parts:
            change.check(limit, *shape[1:])

    @cached_property
    def _parts(self) -> list[_Part]:
        parts, end = [], 0
        for name, limit in self.limits:
            start, end = end, end + len(CHANGES[name].parameters(limit))
            parts.append(_Part(CHANGES[name], limit, slice(start, end)))
        return parts

    @cached_property
    def _parameters(self) -> list[Parameter]:
        return [one for change, limit, _ in self._parts for one in change.parameters(limit)]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(one.name for one in self._parameters)

    @property
    def low(self) -> Tensor:
        return torch.tensor([one.low for one in self._parameters], dtype=torch.float64)

    @property
    def high(self) -> Tensor:
        return torch.tensor([one.high for one in self._parameters], dtype=torch.float64)

    @property
    def identity(self) -> Tensor:
        """The parameters (P) that give every picture back exactly."""
        return torch.tensor([one.identity for one in self._parameters], dtype=torch.float64)

    @property
    def geometric(self) -> bool:
        """Whether it moves things, so that masks and boxes must move too."""
        return any(part.change.geometric for part in self._parts)

    @property
    def random(self) -> bool:
        """Whether it has a pattern, of noise or fog, which `keys` fix."""
        return any(part.change.random for part in self._parts)

    @property
    def stepped(self) -> bool:
        """Whether another machine's rounding may turn into a visible step in some pixels.

        Shot noise rounds to whole photons, and JPEG rounds whatever an earlier change gives it.
        """
        names = [name for name, _ in self.limits]
        return "shot" in names or "jpeg" in names[1:]

    def finest(self, shape: Sequence[int]) -> Tensor:
        """For each parameter (P), the smallest step that is worth trying on such pictures."""
        steps = [s for change, limit, _ in self._parts for s in change.finest(limit, *shape[-2:])]
        return torch.tensor(steps, dtype=torch.float64)

    def projection(self, x: Tensor) -> Projection:
        return lambda values: values.clamp(self.low.to(values), self.high.to(values))

    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Uniform parameters in the box: count × P, float64 on the CPU."""
        device = None if generator is None else generator.device
        shares = torch.rand(count, len(self.names), generator=generator, device=device)
        return self.low.lerp(self.high, shares.cpu().double())

    def at_limit(self, keys: Tensor) -> Tensor:
        """Parameters (batch × P) at full strength, each key choosing a sign, direction or place.

        As in ImageNet-C, brightness goes up and contrast goes down.
        """
        return torch.cat(
            [c.at_limit(limit, draws(keys, c.name, 2)) for c, limit, _ in self._parts], 1
        )

    def apply(
        self,
        x: Tensor,
        parameters: Tensor,
        y: Tensor | None = None,
        generator: torch.Generator | None = None,
        *,
        keys: Tensor | None = None,
    ) -> Tensor:
        """The pictures (batch × C × H × W, within `bounds`) changed by parameters (batch × P).

        A row's result depends only on its picture, its parameters and its key (batch, int64).
        Without keys, patterns are drawn from `generator`.
        """
        if not len(x):
            return x.clone()
        if keys is None and self.random:
            device = None if generator is None else generator.device
            keys = torch.randint(2**62, (len(x),), generator=generator, device=device)
        keys = torch.zeros(len(x), dtype=torch.int64) if keys is None else keys.cpu()
        wide = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
        values = parameters.to(wide.dtype).to(x.device).expand(len(x), -1)
        with full_float32():
            changed = self._changed(wide, values, keys)
        return (changed if x.is_floating_point() else changed.round()).to(x.dtype)

    def _changed(self, x: Tensor, values: Tensor, keys: Tensor) -> Tensor:
        (black, white), (shade, padding) = self.bounds, geometry.FILLS[self.fill]
        span = white - black
        if self.geometric:
            x = geometry.warp(x, self._pose(values), black + shade * span, padding)
            x = tidied(x, black, white)
        for change, _, columns in self._parts:
            if not isinstance(change, Appearance):
                continue
            own, setting = values[:, columns], Setting(keys, shade)
            if self.bounds == (0, 1):
                changed = change.apply(x, own, setting)
            else:
                changed = change.apply(tidied((x - black).div_(span)), own, setting)
                changed = tidied((changed * span).add_(black), black, white)
            if (idle := own[:, 0] == self._parameters[columns.start].identity).any():
                changed = with_gradient_of(x.detach().where(per_row(idle, x), changed), changed)
            x = changed
        return x

    def _pose(self, parameters: Tensor) -> Tensor:
        """The geometric parameters, with zeros for those that this threat lacks: batch × 4."""
        given = dict(zip(self.names, parameters.unbind(1), strict=True))
        still = parameters.new_zeros(len(parameters))
        return torch.stack([given.get(name, still) for name in geometry.POSE], 1)

    def matrices(self, parameters: Tensor, height: int, width: int) -> Tensor:
        """Where a point (x, y, 1) goes: batch × 2 × 3. The top left corner is (0, 0)."""
        return geometry.matrices(self._pose(parameters), height, width)

    def moved(self, masks: Tensor, parameters: Tensor, fill: int) -> Tensor:
        """Labels (batch × H × W) that follow their pictures, with `fill` where none lands."""
        if not self.geometric or not len(masks):
            return masks
        return geometry.warp_labels(masks, self._pose(parameters), fill)

    def describe(self) -> str:
        *others, last = (c.wording.format(c.text(limit)) for c, limit, _ in self._parts)
        text = f"{', '.join(others)} and {last}" if others else last
        return f"{text} ({self.fill} fill)" if self.fill != "black" else text

    def text(self, parameters: Tensor | Sequence[float]) -> str:
        """One picture's parameters (P) in words, without the changes that they leave out."""
        values, same = [float(value) for value in parameters], self.identity.tolist()
        said = []
        for change, _, columns in self._parts:
            deciding = columns if change.geometric else slice(columns.start, columns.start + 1)
            if values[deciding] != same[deciding]:
                said.append(change.values_text(values[columns]))
        return ", ".join(said) or "no change"

    def steps_text(self, steps: Sequence[float]) -> str:
        """A step in each parameter (P) in words: for each change, its longest."""
        said = []
        for change, _, columns in self._parts:
            if step := float(f"{max(steps[columns]):.2g}"):
                linear = change.unit in ("degrees", "pixels", "share")
                said.append(f"{change.text(step) if linear else f'{step:g}'} ({change.name})")
        return " and ".join(said)
