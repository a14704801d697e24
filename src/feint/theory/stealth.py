"""Theorem 2: one neuron can single out a random input, unseen by `m` validation inputs.

The trigger is a random point of the unit ball of features, which no real input may reach, and the
bound covers the validation set, not future data.
"""

from __future__ import annotations

import math

from feint.errors import FeintError
from feint.theory.caps import log10_ball_overlap
from feint.theory.domain import first, require, require_open_share

_LN10 = math.log(10)


def log10_stealth_failure(
    n: float, m: float, gamma: float, *, relu: bool = False, exact: bool = False
) -> float:
    """The logarithm of the bound on failure, m (2γ)⁻ⁿ. At 0 or above, the bound is vacuous."""
    require("n", n, n >= 1, "at least 1")
    require("m", m, m >= 0, "0 or more")
    require_open_share("gamma", gamma)
    if exact:
        each = log10_ball_overlap(n, (1 + gamma) / 2 if relu else gamma)
    else:
        each = -n * (math.log1p(gamma) if relu else math.log(2 * gamma)) / _LN10
    return math.log10(m) + each if m else -math.inf


def stealth_bound(
    n: float, m: float, gamma: float, *, relu: bool = False, exact: bool = False
) -> float:
    """The least probability that the planted neuron stays silent: max(1 − m (2γ)⁻ⁿ, 0).

    `relu` uses that a ReLU fires only above (1 + γ) / 2, which gives 1 − m (1 + γ)⁻ⁿ. `exact`
    replaces the bound for each validation input by its exact worst case. Both are sharper.
    """
    failure = log10_stealth_failure(n, m, gamma, relu=relu, exact=exact)
    return -math.expm1(failure * _LN10) if failure < 0 else 0.0


def stealth_dimension(
    m: float, gamma: float, probability: float, *, relu: bool = False, exact: bool = False
) -> int:
    """The smallest dimension in which the attack succeeds with at least `probability`."""
    require_open_share("probability", probability)
    found = first(lambda n: stealth_bound(n, m, gamma, relu=relu, exact=exact) >= probability)
    if found is None:
        raise FeintError(f"No dimension gives {probability:g}: {stealth_vacuity(1, m, gamma)}.")
    return found


def stealth_validation_size(
    n: float, gamma: float, probability: float, *, relu: bool = False, exact: bool = False
) -> float:
    """The most validation inputs against which the attack succeeds with at least `probability`.

    A whole number, or infinity if it is past 10³⁰⁰.
    """
    require_open_share("probability", probability)
    found = first(lambda m: stealth_bound(n, m, gamma, relu=relu, exact=exact) < probability)
    return math.inf if found is None else found - 1


def stealth_vacuity(n: float, m: float, gamma: float) -> str | None:
    """Why the paper's bound is 0, or None if it is not."""
    if stealth_bound(n, m, gamma) > 0:
        return None
    if gamma <= 0.5:
        return "with gamma at most 1/2, the theorem lets one validation input block every trigger"
    return f"{m:,.0f} validation inputs are at least (2 gamma)^n = {(2 * gamma) ** n:,.4g}"
