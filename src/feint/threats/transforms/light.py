"""What happens to the light: something covers a part, fog veils it, or the exposure is off."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.threats.threat import per_row
from feint.threats.transforms.change import (
    FINEST_MOVE,
    GREY_LEVEL,
    Appearance,
    Parameter,
    Setting,
    tidied,
)
from feint.threats.transforms.patterns import normal

#: The side of the finest map of fog. Detail beyond it would be about a grey level strong.
_FOG_SIDE = 128
#: The share of a map's side that a picture shows: ImageNet-C cuts 224 pixels out of 256.
_FOG_SEEN = 7 / 8
#: How much weaker each octave of fog is than the one before, in thin fog and in thick fog, and the
#: densities between which it passes from one to the other. Thick fog is rougher in ImageNet-C.
_FOG_DECAY = 2.0**2, 1.4**2
_FOG_ROUGHENS = 0.67, 0.73
#: The light that black is given, so that a colour's share of it is never 0/0.
_BLACK = 1e-6


class Occlusion(Appearance):
    """A square anywhere inside the picture. The limit is its side, as a share of the shorter."""

    name, title = "occlusion", "Covered region"
    aliases = ("occlude", "cover", "covered", "cutout", "erase")
    wording = "a covered square of up to {} of the side, anywhere"
    levels = (0.2, 0.3, 0.4, 0.5, 0.6)
    reaches_most = False

    def parameters(self, limit: float) -> tuple[Parameter, ...]:
        places = (Parameter(f"occlusion_{axis}", 0.0, 1.0, 0.5) for axis in "xy")
        return Parameter("occlusion", 0.0, limit), *places

    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        return FINEST_MOVE / min(height, width), FINEST_MOVE / width, FINEST_MOVE / height

    def at_limit(self, limit: float, draws: Tensor) -> Tensor:
        return torch.cat([super().at_limit(limit, draws), draws], 1)

    def values_text(self, values: Sequence[float]) -> str:
        side, across, down = values
        return f"a covered square of {self.text(side)} at {across:.0%} across and {down:.0%} down"

    def apply(self, x: Tensor, values: Tensor, setting: Setting) -> Tensor:
        side = values[:, :1] * min(x.shape[2:])

        def covered(length: int, place: Tensor) -> Tensor:
            start = place * (length - side) - torch.arange(length, device=x.device)
            return (start + side).clamp(0, 1) - start.clamp(0, 1)

        across, down = covered(x.shape[3], values[:, 1:2]), covered(x.shape[2], values[:, 2:])
        return x.lerp(x.new_full((), setting.shade), down[:, None, :, None] * across[:, None, None])


def _plasma(bumps: Tensor, decay: Tensor) -> Tensor:
    """Clouds from 0 to 1 by the diamond-square method, on a map that wraps round.

    `bumps` is batch × side × side random numbers, and `decay` is batch × 1 × 1.
    """
    field, size = torch.zeros_like(bumps[:, :1, :1]), torch.ones_like(decay)
    while (n := field.shape[1]) < bumps.shape[1]:
        tops, lefts = field + field.roll(-1, 2), field + field.roll(-1, 1)
        centres = (tops + tops.roll(-1, 1)) / 4 + size * bumps[:, n : 2 * n, n : 2 * n]
        tops = (tops + centres + centres.roll(1, 1)) / 4 + size * bumps[:, :n, n : 2 * n]
        lefts = (lefts + centres + centres.roll(1, 2)) / 4 + size * bumps[:, n : 2 * n, :n]
        field = F.pixel_shuffle(torch.stack([field, tops, lefts, centres], 1), 2)[:, 0]
        size = size / decay
    field = field - field.amin((1, 2), keepdim=True)
    return field / field.amax((1, 2), keepdim=True)


class Fog(Appearance):
    """Uneven clouds. The limit is the share of a white-topped picture that they replace."""

    name, title = "fog", "Fog"
    aliases = ("haze", "mist")
    wording = "fog up to {} dense"
    random = True
    levels = (0.6, 0.67, 0.7, 0.72, 0.75)
    reaches_most = False

    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        return (GREY_LEVEL,)

    def apply(self, x: Tensor, values: Tensor, setting: Setting) -> Tensor:
        (height, width), density = x.shape[2:], per_row(values, x)
        longer = max(height, width)
        side = min(_FOG_SIDE, 1 << (longer - 1).bit_length())
        (thin, thick), (start, end) = _FOG_DECAY, _FOG_ROUGHENS
        decay = thin + (thick - thin) * ((density[:, 0] - start) / (end - start)).clamp(0, 1)
        clouds = _plasma(
            normal(setting.keys, self.name, (side, side), x).mul_(0.5**0.5).erf_(), decay
        )
        # As in ImageNet-C, no part gets brighter than the picture's brightest value.
        top = x.amax((1, 2, 3), keepdim=True).clamp(min=_BLACK)
        veil = density / (density + top * (1 - density))
        whole = round(longer / _FOG_SEEN)
        clouds = F.interpolate(clouds[:, None] * (veil * top), whole, mode="bilinear")
        return tidied((x * (1 - veil)).add_(clouds[..., :height, :width]))


class _Exposure(Appearance):
    def parameters(self, limit: float) -> tuple[Parameter, ...]:
        return (Parameter(self.name, -limit, limit),)

    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        return (GREY_LEVEL,)

    def values_text(self, values: Sequence[float]) -> str:
        return f"{self.name} {'up' if values[0] > 0 else 'down'} {self.text(abs(values[0]))}"


class Brightness(_Exposure):
    """A share of the range is added to each pixel's value in HSV. Hue and saturation stay."""

    name, title = "brightness", "Brightness"
    aliases = ("bright", "exposure", "light")
    wording = "brightness changed by up to {}"
    levels = (0.1, 0.2, 0.3, 0.4, 0.5)

    def apply(self, x: Tensor, values: Tensor, setting: Setting) -> Tensor:
        lit = x + _BLACK
        value = lit.amax(1, keepdim=True)
        gain = (value + per_row(values, x)).clamp_(0, 1).div_(value)
        return tidied(lit * gain if lit.requires_grad else lit.mul_(gain))


class Contrast(_Exposure):
    """Each value's distance from its channel's mean grows or shrinks by a share."""

    name, title = "contrast", "Contrast"
    aliases = ("low contrast",)
    wording = "contrast changed by up to {}"
    levels = (0.6, 0.7, 0.8, 0.9, 0.95)
    reaches_most = False

    def at_limit(self, limit: float, draws: Tensor) -> Tensor:
        return -super().at_limit(limit, draws)

    def apply(self, x: Tensor, values: Tensor, setting: Setting) -> Tensor:
        gain = per_row(values, x)
        return (x * (1 + gain)).sub_(x.mean((2, 3), keepdim=True) * gain).clamp_(0, 1)
