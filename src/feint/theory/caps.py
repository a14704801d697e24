"""The exact chance that one validation input x blocks a random trigger x′: γ|x′|² ≤ (x′, x).

Both results are base-10 logarithms, which stay finite where the chance itself underflows.
"""

from __future__ import annotations

import math

import numpy as np

from feint.theory.domain import require, require_open_share

_LN10 = math.log(10)


def _log_cap(a: float, t: float) -> float:
    """ln of I(1 − t²; a, ½) / 2: the share of a ball or a sphere beyond the plane at height t."""
    from scipy import special  # slow to import

    if t < 0:
        return math.log1p(-math.exp(_log_cap(a, -t)))
    if t >= 1:
        return -math.inf
    if (direct := float(special.betaincc(0.5, a, t * t)) / 2) > 1e-200:
        return math.log(direct)
    # SciPy underflows here. The series is DLMF 8.17.8, whose terms fall faster than xᵏ.
    log_x = math.log1p(-t) + math.log1p(t)
    k = np.arange(min(10**7, math.ceil(-40 / log_x)))
    series = 1 + np.cumprod(math.exp(log_x) * (a + 0.5 + k) / (a + 1 + k)).sum()
    return a * log_x + math.log(t * series * special.poch(a, 0.5) / (2 * a * math.sqrt(math.pi)))


def _check(n: float, least: int, gamma: float, norm: float) -> None:
    require("n", n, n >= least, f"at least {least}")
    require_open_share("gamma", gamma)
    require("norm", norm, 0 < norm <= 1, "above 0 and at most 1")


def log10_ball_overlap(n: float, gamma: float, norm: float = 1.0) -> float:
    """For x′ uniform in the unit ball and |x| = `norm`.

    The blocked triggers fill a ball of radius R = norm / 2γ through the origin. Theorem 2 counts
    all of that ball, Rⁿ; this counts only its part inside the unit ball.
    """
    _check(n, 1, gamma, norm)
    radius, a = norm / (2 * gamma), (n + 1) / 2
    whole = n * math.log(radius)
    if radius <= 0.5:
        return whole / _LN10
    height = gamma / norm
    return (
        float(np.logaddexp(_log_cap(a, height), whole + _log_cap(a, 1 - height / radius))) / _LN10
    )


def log10_sphere_overlap(n: float, gamma: float, norm: float = 1.0) -> float:
    """For x′ uniform on the unit sphere and |x| = `norm`."""
    _check(n, 2, gamma, norm)
    return _log_cap((n - 1) / 2, gamma / norm) / _LN10
