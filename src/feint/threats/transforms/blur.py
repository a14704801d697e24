"""Blur from a lens that is out of focus, and from a camera that moves.

Each kernel is the average of the bilinear weights over a shape. So it grows smoothly from no blur,
and sizes below a pixel, which small pictures need, have their effect.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from feint.threats.transforms.change import FINEST_MOVE, Appearance, Parameter, Setting, tidied

#: The least radius in pixels with which to compute, since a disc of none has no weight.
_LEAST_RADIUS = 1e-3
#: The fewest chords that make up a disc, and points that make up a streak.
_FEWEST_PARTS = 16


def _parts(x: Tensor) -> Tensor:
    """Evenly spread places from -1 to 1: for the largest blur, two or more to a pixel."""
    count = max(_FEWEST_PARTS, min(x.shape[2:]))
    return (2 * torch.arange(count, dtype=x.dtype, device=x.device) + 1) / count - 1


def _offsets(reach: Tensor) -> Tensor:
    """The whole offsets that a kernel needs, for shapes that reach this far from their centre."""
    most = max(1, math.ceil(float(reach.detach().abs().max())))
    return torch.arange(-most, most + 1, dtype=reach.dtype, device=reach.device)


def _weights(places: Tensor) -> Tensor:
    """The linear weight of each offset for each place: batch × places × offsets."""
    return (1 - (places[..., None] - _offsets(places)).abs()).relu()


def _weight_up_to(distance: Tensor) -> Tensor:
    """The integral of a linear weight, from its peak up to a signed distance."""
    distance = distance.clamp(-1, 1)
    return distance * (1 - distance.abs() / 2)


def _filtered(x: Tensor, kernels: Tensor) -> Tensor:
    """Each picture blurred with its own kernel (batch × h × w), mirrored at the borders."""
    from kornia.filters import filter2d

    return tidied(filter2d(x, kernels / kernels.sum((1, 2), keepdim=True), "reflect"))


class Defocus(Appearance):
    """The limit is the radius of the disc into which a point spreads."""

    name, title, unit = "defocus", "Defocus blur", "pixels"
    aliases = ("blur", "focus", "out of focus")
    wording = "defocus blur with a radius of up to {}"
    levels = (3.0, 4.0, 6.0, 8.0, 10.0)
    most = 0.25

    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        return (FINEST_MOVE,)

    def apply(self, x: Tensor, values: Tensor, setting: Setting) -> Tensor:
        radius, heights = values.clamp(min=_LEAST_RADIUS), _parts(x)
        half = (radius * (1 - heights**2).sqrt())[..., None]
        offsets = _offsets(half)
        chords = _weight_up_to(offsets + half) - _weight_up_to(offsets - half)
        return _filtered(x, _weights(radius * heights).mT @ chords)


class Motion(Appearance):
    """The limit is the length of the streak into which a point spreads, evenly to both sides."""

    name, title, unit = "motion", "Motion blur", "pixels"
    aliases = ("shake",)
    wording = "motion blur over up to {}"
    #: ImageNet-C's streaks fade as half a Gaussian. An even one of 1.4 σ costs as much accuracy.
    levels = (4.2, 7.0, 11.0, 17.0, 21.0)
    most = 0.5

    def parameters(self, limit: float) -> tuple[Parameter, ...]:
        return Parameter("motion", 0.0, limit), Parameter("motion_angle", -90.0, 90.0)

    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        return FINEST_MOVE, math.degrees(FINEST_MOVE / max(1.0, limit / 2))

    def at_limit(self, limit: float, draws: Tensor) -> Tensor:
        """Within 45° of horizontal, as in ImageNet-C."""
        return torch.cat([super().at_limit(limit, draws), 90 * draws[:, :1] - 45], 1)

    def values_text(self, values: Sequence[float]) -> str:
        return f"{super().values_text(values)} at {round(values[1])}°"

    def apply(self, x: Tensor, values: Tensor, setting: Setting) -> Tensor:
        along, angle = values[:, :1] / 2 * _parts(x), values[:, 1:].deg2rad()
        return _filtered(x, _weights(-along * angle.sin()).mT @ _weights(along * angle.cos()))
