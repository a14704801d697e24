"""What the bounds accept, and how they are inverted."""

from __future__ import annotations

import math
from collections.abc import Callable

from feint.errors import FeintError

_LARGEST = 2**1000


def require(name: str, value: float, holds: bool, wanted: str) -> None:
    """Refuse a value outside a theorem's assumptions."""
    if not (holds and math.isfinite(value)):
        raise FeintError(f"--{name} {value:g} cannot be used; it must be {wanted}.")


def require_open_share(name: str, value: float) -> None:
    require(name, value, 0 < value < 1, "between 0 and 1, and neither of them")


def first(holds: Callable[[int], bool]) -> int | None:
    """The smallest positive integer from which `holds` is true, if a float can hold it."""
    low, high = 0, 1
    while not holds(high):
        low, high = high, 2 * high
        if high > _LARGEST:
            return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
