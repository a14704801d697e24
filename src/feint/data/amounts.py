"""Radii and ranges of single columns or values, as people write them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from feint import parsing
from feint.errors import FeintError

Range = tuple[float | None, float | None]


def split_list(given: str | Sequence[str]) -> list[str]:
    parts = given.split(",") if isinstance(given, str) else given
    return [part.strip() for part in parts if part.strip()]


def radius(given: Any, deviation: float) -> float:
    """A radius in the data's units. The suffix `sd` counts this standard deviation."""
    if isinstance(given, str) and given.strip().endswith("sd"):
        return parsing.radius(given.strip().removesuffix("sd")) * deviation
    return parsing.radius(given)


def _pair(given: Any) -> list[Any] | None:
    """The two ends of `low..high`, or of a pair."""
    if isinstance(given, str):
        return [end.strip() for end in given.split("..")] if ".." in given else None
    return list(given) if isinstance(given, list | tuple) else None


def reach(name: str, given: Any, deviation: float) -> tuple[float, float]:
    """How far a column may fall and rise: from `5`, `+5`, `-0.5sd`, `-2..+5` or `(-2, 5)`."""
    given = given.replace("\u2212", "-").strip() if isinstance(given, str) else given
    if (ends := _pair(given)) is None:
        sign = given[:1] if isinstance(given, str) and given[:1] in ("+", "-") else ""
        size = radius(given[1:] if sign else given, deviation)
        return size * (sign != "+"), size * (sign != "-")
    texts = [str(end) for end in ends]
    if len(texts) == 2 and all(texts):
        down, up = (radius(text.lstrip("+-"), deviation) for text in texts)
        if (texts[0].startswith("-") or not down) and not (texts[1].startswith("-") and up):
            return down, up
    raise FeintError(
        f"--eps {name}={given} is no fall and rise; write it like -2..+5. For the values that a "
        "column may take, give --range."
    )


def bounds(name: str, given: Any) -> tuple[Range, str]:
    """A range and a direction: from `18..100`, `0..`, `(0, None)`, `up` or `18..100 down`."""
    way, rest = "", given
    if isinstance(given, str):
        rest = given.replace("\u2212", "-").strip()
        if found := re.search(r"(?i)(?:^|\s)(up|down)$", rest):
            way, rest = found[1].lower(), rest[: found.start()] or ".."
    try:
        first, last = _pair(rest) or []
        low = -math.inf if first in ("", None) else float(first)
        high = math.inf if last in ("", None) else float(last)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low <= high or low == math.inf or high == -math.inf:
        raise FeintError(
            f"--range {name}={given} is no range; write it like 18..100, 0.., up or down."
        )
    return (low if low > -math.inf else None, high if high < math.inf else None), way
