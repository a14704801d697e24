"""The methods that the search draws on, and how much of them each effort buys."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from feint.errors import FeintError
from feint.search.batch import Method, Start
from feint.search.steps.evolution import Evolution
from feint.search.steps.min_norm import MinNorm
from feint.search.steps.pgd import Descent, FirstStep, Opening, StepPlan
from feint.search.steps.random_search import RandomSearch


@dataclass(frozen=True)
class Stage:
    """One stage of the search for the smallest change."""

    method: MinNorm
    #: It is run along this many of each input's targets, if within this factor of its best one.
    targets: int
    within: float
    #: A target is left out if it could be the best only by being this many times as steep as any
    #: of the input's nearer ones. That is for a first stage, before anything is known of them.
    steeper: float = math.inf


def _stage(
    steps: int, targets: int, within: float, trust: tuple[float, float], plan: StepPlan
) -> Stage:
    return Stage(MinNorm(Descent("shrinking descent", steps, (plan,)), trust), targets, within)


_SURVEY = _stage(2, 9, math.inf, (1, 1), StepPlan((0.3, 0.2)))
_APPROACH = _stage(8, 5, 3, (0.5, 0.05), StepPlan((0.4, 0.02)))
_CLOSE = _stage(40, 3, 1.3, (0.2, 0.002), StepPlan((0.5, 0.003), stride=0.4, power=1))
_AGAIN = _stage(50, 2, 1.15, (0.1, 0.001), StepPlan((1.0, 0.003), start="patchy"))
_AFRESH = _stage(50, 2, 1.1, (0.1, 0.001), StepPlan((0.2, 0.003), 0.4, 1, start="random"))
_REFINE = _stage(30, 1, 1, (0.03, 0.0005), StepPlan((0.05, 0.001), stride=0.15, start="best"))
_SEARCH = (_SURVEY, _APPROACH, _CLOSE, _AGAIN, _REFINE)
_REPEATED = (*_SEARCH, *[_AFRESH, _AGAIN] * 5, _REFINE)
_GLANCE = _stage(1, 9, math.inf, (1, 1), StepPlan((0.25, 0.25)))
_SKETCH = (
    _GLANCE,
    _stage(5, 2, 1.25, (0.6, 0.1), StepPlan((0.4, 0.05), stride=0.7)),
    _stage(12, 1, 1, (0.3, 0.01), StepPlan((0.3, 0.01), stride=0.5)),
)
#: Enough to place an input between the radii of a curve, where a search then settles it.
_PLACING = (
    replace(_GLANCE, steeper=1.8),
    _stage(4, 2, 1.2, (0.6, 0.1), StepPlan((0.4, 0.05), stride=0.7)),
    _stage(8, 1, 1, (0.2, 0.01), StepPlan((0.15, 0.01), stride=0.35, start="best")),
)
#: For an input that a search has just fooled.
FOLLOW_UP = (_stage(12, 1, 1, (0.1, 0.005), StepPlan((0.1, 0.005), stride=0.25, start="best")),)


@dataclass(frozen=True)
class Effort:
    """How hard to look."""

    #: Multiplies the share of candidates that each method is checked on.
    breadth: float
    #: Multiplies the gains seen, to give those that are expected.
    caution: float
    #: The passes that one more broken input is worth.
    price: float
    #: The ladder's passes for each survivor, after which it goes on only while much is left.
    budget: int
    #: Queries for each surviving input where gradients are of no use.
    queries: int
    #: The search for the smallest change.
    stages: tuple[Stage, ...]
    #: The same for a curve, where searches at each radius finish the work.
    curve: tuple[Stage, ...] = _PLACING
    #: How many ever longer descents a goal gets if it is searched with Adam.
    runs: int = 4
    #: The passes for each input up to which the closest survivors then go on climbing.
    climb: int = 0
    #: The work of one input's proof, in multiplications. A core does about 4e10 in a second.
    proof: float = 8e10
    #: The most branches of the integer program for one row of a tree ensemble.
    nodes: int = 2000
    #: For everyday changes: a coarse step, in the finest ones; and each input's further trials.
    spacing: int = 12
    trials: int = 1500

    def widened(self) -> Effort:
        """For a sparse threat or several rivals, where one run says less about the next."""
        breadth = min(4 * self.breadth, EFFORTS["thorough"].breadth)
        curve = _SKETCH if self.curve == _PLACING else self.curve
        return replace(self, breadth=breadth, curve=curve)


EffortName = Literal["quick", "standard", "thorough"]
EFFORTS = {
    "quick": Effort(
        0.25, 1.0, 1500, 40, 500, _SKETCH, runs=2, proof=8e9, nodes=100, spacing=20, trials=400
    ),
    "standard": Effort(1, 1.3, 12_000, 230, 5000, _SEARCH),
    "thorough": Effort(
        6, 2, 100_000, 400, 8000, _REPEATED, _SEARCH,
        runs=5, climb=9600, proof=8e11, nodes=50_000, spacing=6, trials=12_000,
    ),
}  # fmt: skip


def effort(name: str) -> Effort:
    if name not in EFFORTS:
        raise FeintError(f"--effort {name} is unknown; choose one of {', '.join(EFFORTS)}.")
    return EFFORTS[name]


@dataclass(frozen=True)
class Rung:
    """A method of the ladder."""

    method: Method
    #: So many candidates for each survivor take it whatever their chances, to show what it gains.
    trial: float = 0.0


def _descent(name: str, steps: int, *plans: StepPlan) -> Descent:
    return Descent(name, steps, plans)


def _adaptive(width: float, start: Start, stride: float = 1.0) -> StepPlan:
    return StepPlan((width, 0.003), stride, start=start, adaptive=True)


OPENING = Opening("first descent", 2, (StepPlan((0.3, 0.05)),))
ONE_STEP = FirstStep("one step", 1, (StepPlan((0.5, 0.5)),))
#: Every restart has a run on the true gradient, in case smoothing misleads.
_TRUE = StepPlan(start="patchy")
MIDDLE = _descent("descent", 10, _adaptive(0.5, "patchy"))
_FROM_BEST = StepPlan((0.06, 0.003), stride=0.4, power=1, start="best")
RESTARTS = _descent("restarts", 24, _adaptive(0.7, "random"), _FROM_BEST, _TRUE)
_LADDER = (
    Rung(_descent("short descent", 4, StepPlan((0.5, 0.02), adaptive=True)), 0.3),
    Rung(MIDDLE, 0.08),
    Rung(RESTARTS, 0.02),
)
_FINE = _descent("fine descent", 14, StepPlan((0.005, 0.0005), 0.2, power=3, momentum=0.5))
_FINEST = _descent("polish", 24, StepPlan((0.001, 0.0001), 0.06, power=1.5, momentum=0.6))
_EVOLUTION = Evolution(("best", "nudged", "nudged"), 4, _FINE, _FINE, _FINEST)
#: These take turns above the others, without end.
_TOP: tuple[Method, ...] = (
    _descent("restarts", 30, _adaptive(0.15, "patchy"), _TRUE, _adaptive(0.05, "shaken", 0.5)),
    RandomSearch("random search", 400, shares=(0.4, 0.002)),
    _EVOLUTION,
    _descent("restarts", 30, _adaptive(0.5, "random"), _TRUE, _adaptive(0.03, "patchy")),
    _EVOLUTION,
)


def rung(level: int) -> Rung:
    """The ladder's rung at this height, counted from 0."""
    above = level - len(_LADDER)
    return _LADDER[level] if above < 0 else Rung(_TOP[above % len(_TOP)])


#: For a model whose gradients zigzag: across discrete choices, or where they are steep.
LONG = _descent("long descent", 100, StepPlan((0.3, 0.003), 0.3, start="random", momentum=0.7))
UNBOUNDED = _descent("unbounded descent", 16, StepPlan((1.0, 0.1), stride=0.15, power=1))
PROBE = RandomSearch("random search", 24, shares=(0.5, 0.01))
FROM_BRANCH = _descent("branch and bound", 24, _FROM_BEST)
POLISH = _descent("polish", 6, StepPlan(stride=0.2, start="best"))
#: For a quantised model's near misses, in order; the last two then take turns.
_LUCK = RandomSearch("search of the rounding", 32, shares=(0.02, 0.0005), inside=True)
NEAR_MISSES: tuple[Method, ...] = (_descent("polish", 8, _FROM_BEST), _LUCK, RESTARTS)
NEAREST_MISSES: tuple[Method, ...] = (_EVOLUTION, replace(_LUCK, queries=400, shares=(0.1, 0.0005)))
EARLY_LUCK = replace(_LUCK, queries=128)
