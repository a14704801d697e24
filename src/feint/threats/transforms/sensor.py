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
#: Above this mean, a count of zero is too rare for float32. The exponential is slow far beyond it.
_NEVER_ZERO = 30.0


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
        return x.addcmul(noise, per_row(values, x)).clamp_(0, 1)


def poisson(means: Tensor, z: Tensor) -> Tensor:
    """The Poisson counts at the quantiles of the standard normal numbers `z`.

    Zero has its exact chance. Other counts come from the Cornish-Fisher expansion,
    mean + z √mean + (z² + 2) / 6 × (1 − z / (12 √mean)), rounded down.
    """
    root = means.clamp(min=_LEAST_MEAN).sqrt_()
    square = (z * z).add_(2)
    counts = means.addcmul(root, z).add_(square, alpha=1 / 6)
    counts.addcdiv_(square.mul_(z), root, value=-1 / 72).floor_().clamp_(min=1)
    none = torch.clamp(means, max=_NEVER_ZERO, out=root).neg_().exp_()
    twice_quantile = torch.mul(z, -(0.5**0.5), out=square).erfc_()
    return counts.mul_(twice_quantile.sub_(none, alpha=2).gt_(0))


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
        counts = poisson(x.detach() * photons, normal(setting.keys, self.name, x.shape[1:], x))
        return with_gradient_of(counts.div_(photons).clamp_(max=1), x)
