"""Numbers and classes as the reports write them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from feint.models.model import Cost
from feint.stats import interval, pooled_interval

#: A class or a label with fewer inputs than this is never ranked.
FEWEST_RANKED = 10
#: The most classes that are named in a tie.
_NAMED = 3


def percent(count: int, total: int) -> str:
    """A share that is never rounded to all or to nothing."""
    value = 100 * count / max(total, 1)
    return f"{min(max(value, 0.1), 99.9) if 0 < count < total else value:.1f}%"


def share(counts: Tensor, totals: Tensor | None = None) -> tuple[str, str]:
    """A share of the inputs, or of their `totals` of pixels, and its count and interval."""
    count, total = int(counts.sum()), len(counts) if totals is None else int(totals.sum())
    if totals is None:
        low, high = interval(count, total)
    else:
        low, high = pooled_interval(counts.tolist(), totals.tolist())
    return percent(count, total), f"{count:,} of {total:,}; 95% interval {low:.1%} to {high:.1%}"


def class_name(names: Sequence[str] | None, label: int) -> str:
    """A class's name, or its number if it has none."""
    return names[label] if names and label < len(names) else str(label)


def weakest(names: Sequence[str]) -> str:
    """The start of a sentence on the one class, or the several, with the lowest figure."""
    if len(names) == 1:
        return f"The weakest class is {names[0]}"
    return f"{len(names):,} classes tie as the weakest" + f" ({'; '.join(names)})" * (
        len(names) <= _NAMED
    )


def cost_text(cost: Cost) -> str:
    return f"{cost.seconds:.1f} s, {cost.passes:,} passes"
