"""Which of several paired measures fell by more than chance, with one error rate for them all."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

#: Two equally good models show a loss, on any measure at all, less often than this.
CHANCE = 0.025
_SWAPS = 10_000


def mcnemar(lost: ArrayLike, gained: ArrayLike) -> NDArray[np.float64]:
    """McNemar's exact one-sided p-value: the chance of so many losses if flips were random."""
    from scipy.special import bdtr  # slow to import

    return np.where(np.greater(lost, 0), bdtr(gained, np.add(lost, gained), 0.5), 1.0)


def real_losses(flips: NDArray[np.int8]) -> list[bool]:
    """For each measure, whether it fell. `flips` is inputs × measures: -1 lost, 1 gained, else 0.

    This is the min-P test of Westfall and Young (1993). If the models are equally good, swapping
    their outcomes on any input changes nothing. So each measure's McNemar chance is held against
    the smallest chance of all the measures under random swaps. Measures that move together, as
    neighbouring radii do, then count for little more than one.
    """
    chances = mcnemar((flips < 0).sum(0), (flips > 0).sum(0))
    if (chances >= CHANCE).all():
        return [False] * len(chances)
    patterns, counts = np.unique(flips[flips.any(1)], axis=0, return_counts=True)
    # Bonferroni's bound needs no swaps, and is exact for one measure.
    sure = chances * np.unique(patterns[:, patterns.any(0)], axis=1).shape[1] < CHANCE
    if (sure | (chances >= CHANCE)).all():
        return sure.tolist()
    swapped = np.random.default_rng(0).binomial(counts, 0.5, (_SWAPS, len(counts)))
    totals = counts @ (patterns != 0)
    losses = counts @ (patterns < 0) + (swapped @ patterns.astype(float)).astype(int)
    tables = (mcnemar(np.arange(total + 1), np.arange(total, -1, -1)) for total in totals)
    least = np.min([table[lost] for table, lost in zip(tables, losses.T, strict=True)], 0)
    overall = (1 + (least[:, None] <= chances).sum(0)) / (1 + _SWAPS)
    return (sure | (np.maximum(overall, chances) < CHANCE)).tolist()
