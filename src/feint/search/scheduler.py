"""Decides which method runs on which of a shard's candidates, and for how long."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from feint.search import checks, schedule
from feint.search.batch import Start
from feint.search.causes import UNSETTLED_SHARE, Cause
from feint.search.climbing import climb
from feint.search.closed_form import ClosedForm
from feint.search.first_steps import NEAREST, FirstSteps
from feint.search.ladder import Ladder
from feint.search.near_misses import try_luck, work_near_misses
from feint.search.state import AttackState
from feint.search.steps.coordinate_search import CoordinateSearch, screen
from feint.search.steps.gate_flipping import GateDescent
from feint.search.steps.linearised import Balancing, EveryTarget

#: The most sweeps of finite differences after the first, where each takes thousands of passes.
_LINEARISATIONS = 4
#: The most moves of one random search, for each of an input's values.
_MOVES_FOR_A_VALUE = 500
#: The gap up to which a thorough search goes on climbing.
_CLIMBED = 0.06
#: The share of the survivors on which balancing is tried, and the most that then get it.
_BALANCED = 0.02, 0.5
#: Random search is tried on this share of the survivors, and run on any that descent moved by no
#: more than this share of the median.
_PROBED, _STALLED = 0.01, 0.05
#: A copy has misled the search if a margin is off by this share of its scale, beyond rounding.
_STRAYED = 0.03


@dataclass
class SearchStats:
    """What one shard's search learned about the model. The first one's calibrates the others."""

    #: The ladder's chances. Empty if there was no ladder.
    chances: list[list[float]] = field(default_factory=list)
    #: How many more inputs a far longer search is expected to break. None if unknown.
    remaining: float | None = None
    #: Whether random search gained on descent, so that gradients cannot be relied on.
    masked: bool = False
    #: How many surviving inputs had margins that were infinite or never moved.
    flat: int = 0
    #: Whether inputs were still being fooled when the longest search ended.
    still_falling: bool = False
    #: Whether an attack with no bound on the change failed.
    unbounded_failed: bool = False
    #: Whether the fast copy strayed from the model, so that the search was run again without it.
    copy_strayed: bool = False
    #: The radii of a curve.
    radii: list[float] = field(default_factory=list)
    #: With many targets, how far one step moves each, beside the usual. Zero if none has tried it.
    mobility: list[float] = field(default_factory=list)
    #: How many inputs are unsettled, by cause. That includes any at a curve's smaller radii.
    causes: dict[Cause, int] = field(default_factory=dict)


class Scheduler:
    """One shard's search, from the first step to the last check."""

    def __init__(
        self, state: AttackState, effort: schedule.Effort, calibration: SearchStats
    ) -> None:
        self.state, self.effort, self.calibration = state, effort, calibration
        self.findings = SearchStats(masked=calibration.masked)
        self._drops: dict[int, Tensor] = {}
        self._began = state.engine.model.cost.passes

    def run(self) -> SearchStats:
        """Search while that is worth its passes, and settle the survivors that it can."""
        state, findings, runtime = self.state, self.findings, self.state.runtime
        if state.threat.eps == 0:
            state.conclude({})
            return replace(findings, remaining=0.0)
        exact = None
        if (linear := runtime.linear) and linear.shape == state.x.shape[1:] and self._count():
            (exact := ClosedForm(state, linear)).decide()
        if not len(state.survivors()):
            return replace(findings, remaining=0.0)
        self._try_values(NEAREST, 1, "clean")
        state.run(schedule.OPENING, state.closest(state.survivors()))
        try_luck(state)
        first_steps = FirstSteps(state, self.effort, self.calibration.mobility)
        first_steps.step()
        self._follow_choices()
        ladder = Ladder(first_steps, self.effort, self.calibration.chances)
        # Where finite differences or single calls have the last word, its gains say little.
        estimated = runtime.diagnosis.differences is None and not runtime.by_single_calls
        # Going on cannot settle a model that is not followed, and climbing has a budget of its own.
        ladder.climb(persist=estimated and not runtime.diagnosis.cause and not self.effort.climb)
        findings.chances = ladder.chances().tolist()
        if first_steps.mobility.any():
            findings.mobility = [float(f"{value:.3g}") for value in first_steps.mobility.tolist()]
        self._try_values(1, 2, "best")
        self._balance()
        near = self._linearise()
        if exact is not None:
            exact.solve()
        first = not self.calibration.chances
        if first and checks.unbounded_attack_fails(state, schedule.UNBOUNDED):
            findings.masked = True
            search = replace(schedule.PROBE, queries=self.effort.queries // 5)
            findings.unbounded_failed = checks.unbounded_attack_fails(state, search)
        self._search_blind()
        self._climb()
        near |= work_near_misses(state, self.effort)
        if not self._finish():
            state.lowest, state.best = state.clean.clone(), state.clean.amin(1)
            return replace(Scheduler(state, self.effort, self.calibration).run(), copy_strayed=True)
        flat = checks.flat(state)
        doubtful = torch.zeros_like(flat)
        if estimated:
            findings.remaining, doubtful[ladder.doubtful()] = float(ladder.risks().sum()), True
        findings.flat = int(flat.sum())
        state.conclude(
            {
                "unbounded": findings.unbounded_failed or self.calibration.unbounded_failed,
                runtime.diagnosis.cause: True,
                "flat": flat,
                "masked": findings.masked,
                "gaining": doubtful | near | findings.still_falling,
            }
        )
        findings.still_falling |= bool(doubtful.any())
        return findings

    def _count(self) -> int:
        return len(self.state.survivors())

    def _nearest(self, targets: int) -> Tensor:
        """The survivors' candidates along so many of their closest targets, the closest first."""
        state, inputs = self.state, self.state.survivors()
        margins, closest = state.lowest[inputs].topk(min(targets, state.targets), largest=False)
        return (inputs[:, None] * state.targets + closest).T[margins.isfinite().T]

    def _try_values(self, targets: int, rounds: int, start: Start) -> None:
        """If a table has categories, try each value along the survivors' closest targets."""
        state, threat = self.state, self.state.threat
        if threat.discrete.categories:
            self._drops = screen(state, threat) if start == "clean" else self._drops
            trying = CoordinateSearch(threat, state.runtime.batches, self._drops, rounds, (start,))
            state.run(trying, self._nearest(targets))

    def _follow_choices(self) -> None:
        """For a model with blind operators: its gates, every target at length, and other guides."""
        state, diagnosis, main = self.state, self.state.runtime.diagnosis, self.state.engine
        if diagnosis.gated is not None and diagnosis.gates:
            flipping = GateDescent(diagnosis.gated, diagnosis.gates)
            state.run(flipping, state.closest(state.survivors()))
        if diagnosis.gated is not None:  # across a choice, a margin says little of the next one
            state.run(schedule.MIDDLE, self._nearest(NEAREST))
        for state.engine in diagnosis.guides:
            state.run(schedule.MIDDLE, self._nearest(3 if diagnosis.gated else 1))
        if diagnosis.gated is not None and diagnosis.cause is not None:
            for state.engine in [one for one in (main, *diagnosis.guides) if one.softens]:
                state.run(schedule.LONG, self._nearest(2))
        state.engine = main

    def _linearise(self) -> Tensor | bool:
        """Steps by finite differences, while they gain. Returns the inputs that are still near."""
        state, differences = self.state, self.state.runtime.diagnosis.differences
        if differences is None:
            return False
        inputs, max_gap = state.survivors(), 0.0
        state.run(EveryTarget(differences, ("clean",)), state.closest(inputs))
        again = EveryTarget(differences, ("best",))
        chosen = torch.cat([self._within(inputs, math.inf, 4), self._sample(4)]).unique()
        for _ in range(_LINEARISATIONS):
            if not len(gains := state.run(again, state.closest(chosen))):
                return False
            max_gap = 2 * self.effort.caution * float(gains.max())
            chosen = self._within(state.survivors(), max_gap, len(inputs))
        return state.gaps().view_as(state.clean).amin(1) < max_gap

    def _balance(self) -> None:
        """Where several rivals must be beaten at once, solve for the nearest survivors."""
        state, runtime = self.state, self.state.runtime
        if state.engine.goal.several_rivals and state.threat.box and runtime.linear is None:
            state.engine, searched = runtime.exact, state.engine
            method, inputs = Balancing(runtime.outputs), state.survivors()
            few, most = (max(4, int(s * self.effort.breadth * len(inputs))) for s in _BALANCED)
            tried = self._within(inputs, math.inf, few)
            if len(gains := state.run(method, state.closest(tried))):
                rest = inputs[~torch.isin(inputs, tried)]
                near = self._within(rest, self.effort.caution * float(gains.max()), most)
                state.run(method, state.closest(near))
            state.engine = searched

    def _sample(self, count: int) -> Tensor:
        """Random survivors."""
        inputs = self.state.survivors()
        return inputs[self.state.sample_positions(len(inputs), count)]

    def _within(self, inputs: Tensor, gap: float, most: int) -> Tensor:
        """Those of the inputs whose gap is under this, closest first."""
        gaps, order = self.state.nearest_gaps(inputs).sort(stable=True)
        return inputs[order[gaps < gap]][:most]

    def _climb(self) -> None:
        """Spend what is left of the effort's passes on the closest candidates."""
        state = self.state
        spent = state.engine.model.cost.passes - self._began
        climb(state, _CLIMBED, self.effort.climb * len(state.x) - spent)

    def _search_blind(self) -> None:
        """Random search on a sample, and at length wherever it does what descent could not."""
        state, findings, inputs = self.state, self.findings, self.state.survivors()
        if not len(inputs):
            return
        sample = self._sample(max(4, math.ceil(_PROBED * self.effort.breadth * len(inputs))))
        if self._random_search_gains(sample):  # perhaps only on a descent that was too short
            state.run(schedule.RESTARTS, state.closest(sample))
            findings.masked |= self._random_search_gains(sample)
        moved = self._moved()
        # Without true gradients, what descent could not do says little.
        findings.masked |= state.runtime.diagnosis.cause is not None

        stalled = moved[inputs] <= _STALLED * moved[inputs].median()
        self._query(inputs if findings.masked else inputs[stalled])

    def _moved(self) -> Tensor:
        """For each input, the most gap that any of its targets has lost."""
        state = self.state
        return ((state.clean - state.lowest) / state.scale).nan_to_num(0.0).amax(1)

    def _random_search_gains(self, sample: Tensor) -> bool:
        """Whether a short one adds a tenth to what descent did, for half of these inputs."""
        state, sample = self.state, sample[self.state.alive[sample]]
        enough = 0.1 * self._moved()[sample] + 3 * state.noise / state.scale[sample].amin(1)
        gains = state.run(schedule.PROBE, state.closest(sample))
        return float((gains > enough).float().mean()) >= 0.5

    def _query(self, inputs: Tensor) -> None:
        """Ever longer random searches, while they fool inputs or nothing else can."""
        state, inside = self.state, bool(self.state.runtime.diagnosis.blind)
        longest = min(self.effort.queries, _MOVES_FOR_A_VALUE * state.x[0].numel())
        # With few values, what is hard to hit is a thin slice. Runs side by side find it sooner.
        starts = schedule.PROBE.starts * (self.effort.queries // longest if inside else 1)
        search = replace(schedule.PROBE, shares=(0.4, 0.002), starts=starts, inside=inside)
        for queries in (longest // 25, longest // 5, longest):
            before = self._count()
            state.run(replace(search, queries=max(1, queries)), state.closest(inputs))
            if self._count() == before and not self.findings.masked:
                return
        if self.findings.masked:
            self.findings.still_falling = before - self._count() > UNSETTLED_SHARE * len(state.x)

    def _finish(self) -> bool:
        """Check the survivors' best points on the user's own model. False if the copy misled."""
        state, noise = self.state, self.state.engine.noise
        inputs, searched_copy = state.survivors(), state.engine is not state.runtime.exact
        state.engine = state.runtime.exact
        if not len(inputs):
            return True
        goal, y = state.engine.goal, state.y[inputs]
        outputs, scores = state.runtime.judge(state.points[inputs])
        state.confirm(inputs[goal.fooled(outputs, y)], "last check")
        if not searched_copy:
            return True
        best, targets = goal.margins(scores, y).min(1)
        error = (best - state.best[inputs]).abs()
        state.best[inputs] = best
        if not (error <= 4 * noise + _STRAYED * state.scale[inputs, targets]).all():
            return False
        state.run(schedule.POLISH, (inputs * state.targets + targets)[best < noise])
        return True
