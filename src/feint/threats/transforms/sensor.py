"""A sensor's noise: Gaussian from its electronics, and shot noise from counting photons."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from feint.threats.threat import per_row
from feint.threats.transforms.change import (
    GREY_LEVEL,
    Appearance,
    Parameter,
    Setting,
    with_gradient_of,
)
from feint.threats.transforms.patterns import normal

#: The least standard deviation of shot noise with which to compute, and the least mean count.
_LEAST_SPREAD = 1e-4
_LEAST_MEAN = 1e-12
#: The normal distribution function is the sigmoid of z (a + b z²), to within 0.0002.
_LOGIT = 1.5976, 0.070566
#: Above this mean, a count of zero is too rare for float32.
_NEVER_ZERO = 30.0
#: A CPU counts photons for this many values at a time, which stay in its cache between the steps.
_CACHED_VALUES = 2**16


class Noise(Appearance):
    """The limit is the standard deviation, as a share of the range."""

    name, title = "noise", "Gaussian noise"
    aliases = ("gaussian", "sensor noise")
    wording = "Gaussian noise with a standard deviation of up to {}"
    random = True
    levels = (0.08, 0.12, 0.18, 0.26, 0.38)

    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        return (GREY_LEVEL,)

    def values_text(self, values: Sequence[float]) -> str:
        return f"{self.title} {self.text(values[0])}"

    def apply(self, x: Tensor, values: Tensor, setting: Setting) -> Tensor:
        noise = normal(setting.keys, self.name, x.shape[1:], x)
        return noise.mul_(per_row(values, x)).add_(x).clamp_(0, 1)


def poisson(means: Tensor, z: Tensor) -> Tensor:
    """The Poisson counts at the quantiles of the standard normal numbers `z`.

    Zero has its exact chance. Other counts come from the Cornish-Fisher expansion,
    mean + z √mean + (z² + 2) / 6 × (1 − z / (12 √mean)), rounded down.
    """
    root = means.clamp(min=_LEAST_MEAN).rsqrt_()
    square = z * z
    quantile = (square * _LOGIT[1]).add_(_LOGIT[0]).mul_(z).sigmoid_()
    none = means.clamp(max=_NEVER_ZERO).mul_(-1 / math.log(2)).exp2_()
    counts = root.mul_(z).mul(means).add_(means)
    counts.addcmul_(square.add_(2), root.sub_(12), value=-1 / 72)
    return counts.floor_().clamp_(min=1).mul_(quantile.gt_(none))


class Shot(Appearance):
    """The limit is the fewest photons that a white pixel gets.

    The parameter is the noise's standard deviation there, 1 / √photons, which is 0 for no change.
    """

    name, title, unit = "shot", "Shot noise", "photons"
    aliases = ("poisson", "poisson noise")
    wording = "shot noise down to {} for white"
    random = True
    levels = (60.0, 25.0, 12.0, 5.0, 3.0)
    most = math.inf

    def _allows(self, limit: float) -> bool:
        return limit >= 1

    def _range_text(self) -> str:
        return "the fewest photons that a white pixel gets, 1 or more"

    def parameters(self, limit: float) -> tuple[Parameter, ...]:
        return super().parameters(limit**-0.5)

    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        return (GREY_LEVEL,)

    def at_limit(self, limit: float, draws: Tensor) -> Tensor:
        return super().at_limit(limit**-0.5, draws)

    def values_text(self, values: Sequence[float]) -> str:
        return f"shot noise at {self.text(values[0] ** -2)}"

    def apply(self, x: Tensor, values: Tensor, setting: Setting) -> Tensor:
        photons = per_row(values.detach(), x).clamp(min=_LEAST_SPREAD) ** -2
        counts = normal(setting.keys, self.name, x.shape[1:], x)
        planes = (
            counts.flatten(0, 1),
            x.detach().flatten(0, 1),
            photons.repeat_interleave(x.shape[1], 0)[:, 0],
        )
        step = max(1, _CACHED_VALUES // x[0, 0].numel()) if x.is_cpu else len(planes[0])
        for z, light, white in zip(*(part.split(step) for part in planes), strict=True):
            torch.div(poisson(light * white, z), white, out=z).clamp_(max=1)
        return with_gradient_of(counts, x)
