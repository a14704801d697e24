"""Theorem 1: in high dimension, most inputs lie near the edge of their class.

The assumptions: a class has probability `prior`. A share `nu` of it lies in a ball of `radius` in
`n` dimensions, with a density at most `c` times the uniform one. Every point of the ball's surface
is within some Δ of another class.
"""

from __future__ import annotations

import math

from feint.errors import FeintError
from feint.theory.domain import first, require, require_open_share


def _logs(eps: float, radius: float, nu: float, c: float) -> tuple[float, float]:
    """ln(c / nu) and ln(1 − eps / radius), each without cancellation."""
    require("radius", radius, radius > 0, "above 0")
    require("eps", eps, 0 < eps < radius, f"between 0 and the radius, {radius:g}")
    require("nu", nu, 0 < nu <= 1, "above 0 and at most 1")
    require("c", c, c >= nu, f"at least nu, {nu:g}, or the ball could not hold that share")
    excess = math.log1p((c - nu) / nu) if c < 2 * nu else math.log(c) - math.log(nu)
    near = eps < radius / 2
    return excess, math.log1p(-eps / radius) if near else math.log((radius - eps) / radius)


def adversarial_bound(
    n: float,
    eps: float,
    radius: float,
    nu: float = 1.0,
    c: float = 1.0,
    prior: float = 1.0,
    samples: float = 1,
    *,
    exponential: bool = False,
) -> float:
    """The least probability that one of `samples` inputs has an (eps + Δ)-adversarial example.

    For one input it is p = prior · max(nu − c (1 − eps / radius)ⁿ, 0), by Theorem 1; for several,
    1 − (1 − p)^samples, by Remark 2. `exponential` gives the weaker form with exp(−n eps / radius).
    """
    excess, shrink = _logs(eps, radius, nu, c)
    require("n", n, n >= 1, "at least 1")
    require("prior", prior, 0 < prior <= 1, "above 0 and at most 1")
    require("samples", samples, samples >= 0, "0 or more")
    exponent = excess + n * (-eps / radius if exponential else shrink)
    if exponent >= 0 or samples == 0:
        return 0.0
    one = -prior * nu * math.expm1(exponent)
    return one if samples == 1 or one == 1 else -math.expm1(samples * math.log1p(-one))


def adversarial_threshold(eps: float, radius: float, nu: float = 1.0, c: float = 1.0) -> float:
    """Remark 1: Theorem 1 says something only in dimensions strictly above this."""
    excess, shrink = _logs(eps, radius, nu, c)
    return abs(excess / shrink)


def adversarial_dimension(
    eps: float,
    radius: float,
    nu: float = 1.0,
    c: float = 1.0,
    prior: float = 1.0,
    samples: float = 1,
    *,
    probability: float = 0.0,
) -> int:
    """The smallest dimension in which the bound is above 0 and at least `probability`."""
    require("probability", probability, 0 <= probability < 1, "at least 0 and below 1")

    def bound(n: float) -> float:
        return adversarial_bound(n, eps, radius, nu, c, prior, samples)

    limit = bound(1e300)
    found = first(lambda n: 0 < bound(n) >= probability) if probability < limit else None
    if found is None:
        raise FeintError(
            f"No dimension gives {probability:g}, since the bound only approaches {limit:.6g}; "
            "ask for less, or raise --samples."
        )
    return found


def adversarial_samples(
    n: float,
    eps: float,
    radius: float,
    nu: float = 1.0,
    c: float = 1.0,
    prior: float = 1.0,
    *,
    probability: float,
) -> int:
    """The fewest inputs among which the bound reaches `probability`."""
    require_open_share("probability", probability)
    found = first(lambda k: adversarial_bound(n, eps, radius, nu, c, prior, k) >= probability)
    if found is None:
        why = adversarial_vacuity(n, eps, radius, nu, c) or "the bound is too small"
        raise FeintError(f"No number of inputs gives {probability:g}: {why}.")
    return found


def adversarial_vacuity(
    n: float, eps: float, radius: float, nu: float = 1.0, c: float = 1.0, samples: float = 1
) -> str | None:
    """Why the bound is 0, or None if it is not."""
    if samples == 0:
        return "there are no inputs to sample"
    if adversarial_bound(n, eps, radius, nu, c) > 0:
        return None
    return (
        "a density this concentrated could keep the whole class away from the edge; the dimension "
        f"must be at least {adversarial_dimension(eps, radius, nu, c):,}"
    )
