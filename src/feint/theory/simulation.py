"""The experiments that the theorems describe, by Monte Carlo.

Only lengths and angles matter, so those are drawn from their exact laws in place of whole vectors,
and a trial costs the same in any dimension.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feint.theory.adversarial import adversarial_bound
from feint.theory.domain import require
from feint.theory.stealth import stealth_bound


class Mistakes(NamedTuple):
    """How often an input of the class is pushed out of its ball by a change of size eps."""

    crafted: float
    noise: float


def _largest_cosine(
    n: float, count: float, rng: np.random.Generator, trials: int
) -> NDArray[np.float64]:
    """Between a fixed direction and the nearest of `count` random ones."""
    from scipy import special  # slow to import

    tail = -np.expm1(np.log1p(-rng.random(trials)) / count)
    if n == 1:
        return np.where(tail < 0.5, 1.0, -1.0)
    squared = special.betainccinv(0.5, (n - 1) / 2, 2 * np.minimum(tail, 1 - tail))
    return np.sign(0.5 - tail) * np.sqrt(squared)


def simulate_adversarial(
    n: float,
    eps: float,
    radius: float,
    nu: float = 1.0,
    c: float = 1.0,
    prior: float = 1.0,
    samples: float = 1,
    *,
    trials: int = 100_000,
    seed: int = 0,
) -> Mistakes:
    """Theorem 1 on the safest data that it allows: packed at density `c` round the ball's centre.

    The bound is tight for that data. `noise` is the same experiment with a random direction.
    """
    adversarial_bound(n, eps, radius, nu, c, prior, samples)  # checks the arguments
    require("trials", trials, 1 <= trials <= 10**7, "from 1 to 10,000,000")
    rng = np.random.default_rng(seed)
    inside = rng.random(trials) < prior * nu
    length = radius * np.exp((np.log(nu) - np.log(c) + np.log1p(-rng.random(trials))) / n)
    noisy = length**2 + eps**2 + 2 * length * eps * _largest_cosine(n, 1, rng, trials)
    shares = (np.mean(inside & out) for out in (length + eps > radius, noisy > radius**2))
    return Mistakes(*(float(1 - (1 - share) ** samples) for share in shares))


def simulate_stealth(
    n: float, m: float, gamma: float, *, relu: bool = False, trials: int = 100_000, seed: int = 0
) -> float:
    """Theorem 2 with a trigger drawn from the unit ball and validation inputs from its surface."""
    stealth_bound(n, m, gamma)  # checks the arguments
    require("trials", trials, 1 <= trials <= 10**7, "from 1 to 10,000,000")
    if m == 0:
        return 1.0
    rng = np.random.default_rng(seed)
    length = rng.random(trials) ** (1 / n)
    threshold = (1 + gamma) / 2 if relu else gamma
    return float(np.mean(_largest_cosine(n, m, rng, trials) < threshold * length))
