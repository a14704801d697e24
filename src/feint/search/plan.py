"""The methods that the race draws on, and how much of them each effort buys."""

from __future__ import annotations

from dataclasses import dataclass

from feint.search.descent import Descent, Style
from feint.search.random_search import RandomSearch


@dataclass(frozen=True)
class Effort:
    """How hard to look."""

    #: Multiplies the share of contenders that each method is checked on.
    breadth: float
    #: Multiplies the gains seen, to give a method's reach.
    caution: float
    #: The fewest and the most laps of restarts.
    laps: tuple[int, int]
    #: Passes for each surviving input, after which laps go on only while inputs fall.
    budget: int
    #: Queries for each surviving input where gradients are of no use.
    queries: int


EFFORTS = {
    "quick": Effort(breadth=0.25, caution=0.75, laps=(0, 0), budget=0, queries=500),
    "standard": Effort(breadth=1, caution=1.5, laps=(1, 16), budget=240, queries=5000),
    "thorough": Effort(breadth=6, caution=4, laps=(12, 64), budget=6000, queries=8000),
}


@dataclass(frozen=True)
class Heat:
    """A method, and how widely it is tried, in contenders for each surviving input."""

    method: Descent
    #: The closest ones, on which it is always checked.
    least: float
    #: The most, unless the last of them still fall.
    most: float
    #: Its reach is at least this many times the model's roughness.
    depth: float = 0.0
    #: Whether the check takes in a random sample of the survivors too.
    sampled: bool = True


def _descent(name: str, steps: int, *styles: Style) -> Descent:
    return Descent(name, steps, styles)


OPENING = _descent("first descent", 2, Style((0.3, 0.05)))
ONE_STEP = _descent("one step", 1, Style((0.25, 0.25)))
SHORT = Heat(_descent("short descent", 4, Style((0.4, 0.02))), 0.4, 4)
MIDDLE = Heat(_descent("descent", 12, Style((0.3, 0.003))), 0.08, 1.5)
#: How far this one ends from the smoothed runs is the model's roughness.
UNSMOOTHED = Heat(_descent("unsmoothed descent", 12, Style(start="random")), 0.02, 1.5)
WIDE = Heat(_descent("wide descent", 12, Style((1.2, 0.01), start="patchy")), 0.05, 1.5, depth=4)
_RESTARTS = _descent(
    "restarts",
    36,
    Style((0.15, 0.002), start="random"),
    Style((0.7, 0.002), power=1, start="patchy"),
    Style((0.06, 0.002), stride=0.4, power=1, start="patchy"),
    Style((0.12, 0.002), stride=0.3, power=1, start="shaken"),
    Style((0.01, 0.002), stride=0.4, power=1, start="best"),
)
LAP = Heat(_RESTARTS, 0.008, 0.1, depth=1.25, sampled=False)
UNBOUNDED = _descent("unbounded descent", 16, Style((1.0, 0.1), stride=0.15, power=1))
PROBE = RandomSearch("random search", 24, shares=(0.5, 0.01))
POLISH = _descent("polish", 6, Style(stride=0.2, start="best"))
