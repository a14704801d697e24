"""Intervals for the shares and counts that reports give."""

from __future__ import annotations

import math
from collections.abc import Sequence

Z95 = 1.959963984540054


def interval(count: float, total: float) -> tuple[float, float]:
    """Wilson's 95% score interval for a share."""
    centre = count + Z95**2 / 2
    half = Z95 * math.sqrt(count * (total - count) / max(total, 1) + Z95**2 / 4)
    return max(0.0, (centre - half) / (total + Z95**2)), min(
        1.0, (centre + half) / (total + Z95**2)
    )


def pooled_interval(counts: Sequence[int], totals: Sequence[int]) -> tuple[float, float]:
    """The same for a share that is pooled over groups, such as the pixels of pictures.

    A group's members go together, so the spread between groups sets an effective sample size.
    """
    count, total = sum(counts), sum(totals)
    if max(totals, default=1) == 1:
        return interval(count, total)
    share, groups = count / max(total, 1), sum(map(bool, totals))
    squares = sum((own - share * size) ** 2 for own, size in zip(counts, totals, strict=True))
    size = share * (1 - share) * total**2 * (1 - 1 / groups) / squares if squares else groups
    size = min(max(size, groups), total) or 1
    return interval(share * size, size)


def at_most(expected: float) -> int:
    """The count that a Poisson variable with this mean stays within, nine times in ten."""
    count, total = 0, math.exp(-expected)
    while total < 0.9 and expected > 0:
        count += 1
        total += math.exp(count * math.log(expected) - expected - math.lgamma(count + 1))
    return count
