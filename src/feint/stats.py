"""Intervals for the shares and counts that reports give."""

from __future__ import annotations

import math

Z95 = 1.959963984540054


def interval(count: int, total: int) -> tuple[float, float]:
    """Wilson's 95% score interval for a share."""
    centre = count + Z95**2 / 2
    half = Z95 * math.sqrt(count * (total - count) / max(total, 1) + Z95**2 / 4)
    return max(0.0, (centre - half) / (total + Z95**2)), min(
        1.0, (centre + half) / (total + Z95**2)
    )


def at_most(expected: float) -> int:
    """The count that a Poisson variable with this mean stays within, nine times in ten."""
    count, total = 0, math.exp(-expected)
    while total < 0.9 and expected > 0:
        count += 1
        total += math.exp(count * math.log(expected) - expected - math.lgamma(count + 1))
    return count
