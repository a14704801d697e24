"""The race: one shard's search, from the first step on every contender to the last check."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from feint.core.columns import Columns
from feint.search import checks, plan
from feint.search.causes import Cause
from feint.search.climbing import climb
from feint.search.closed_form import ClosedForm
from feint.search.estimates import Softened
from feint.search.field import Field
from feint.search.gates import GateDescent
from feint.search.ladder import Ladder
from feint.search.linear import BOXES
from feint.search.linearised import Balancing, EveryRoute
from feint.search.method import Start
from feint.search.targets import NEAREST, Targets
from feint.search.trying import Trying, screen

#: The most sweeps of finite differences after the first, where each takes thousands of passes.
_LINEARISATIONS = 4
#: The most moves of one random search, for each of an input's values.
_MOVES_FOR_A_VALUE = 500
#: The gap up to which a thorough search goes on climbing.
_CLIMBED = 0.06
#: A last stage that brings down more than this share of the inputs has not settled them.
_SETTLED = 0.005
#: The share of the survivors on which balancing is tried, and the most that then get it.
_BALANCED = 0.02, 0.5


@dataclass
class Findings:
    """What one shard's race learned about the model. The pilot's is handed to the other shards."""

    #: The ladder's chances. Empty if there was no ladder.
    chances: list[list[float]] = field(default_factory=list)
    #: How many more inputs a far longer search is expected to break. None if unknown.
    remaining: float | None = None
    #: Whether random search gained on descent, so that gradients cannot be relied on.
    masked: bool = False
    #: How many surviving inputs had margins that were infinite or never moved.
    flat: int = 0
    #: Whether inputs were still falling when the longest search ended.
    still_falling: bool = False
    #: Whether an attack with no bound on the change failed.
    unbounded_failed: bool = False
    #: Whether the fast copy strayed from the model, so that the race was run again without it.
    copy_strayed: bool = False
    #: The radii of a curve.
    radii: list[float] = field(default_factory=list)
    #: With many routes, how far one step moves each, beside the usual. Zero if none has tried it.
    mobility: list[float] = field(default_factory=list)
    #: How many inputs are unsettled, by cause. That includes any at a curve's smaller radii.
    causes: dict[Cause, int] = field(default_factory=dict)


class Race:
    """One shard's search, from the first step to the last check."""

    def __init__(self, field: Field, effort: plan.Effort, pilot: Findings) -> None:
        self.field, self.effort, self.pilot = field, effort, pilot
        self.findings = Findings(masked=pilot.masked)
        self._drops: dict[int, Tensor] = {}
        self._began = field.engine.model.cost.passes

    def run(self) -> Findings:
        """Search while that is worth its passes, and settle the survivors that it can."""
        field, findings, runtime = self.field, self.findings, self.field.runtime
        if field.threat.eps == 0:
            field.conclude({})
            return replace(findings, remaining=0.0)
        exact = None
        if (linear := runtime.linear) and linear.shape == field.x.shape[1:] and self._count():
            (exact := ClosedForm(field, linear)).decide()
        if not len(field.survivors()):
            return replace(findings, remaining=0.0)
        self._try_values(NEAREST, 1, "clean")
        field.run(plan.OPENING, field.closest(field.survivors()))
        targets = Targets(field, self.effort, self.pilot.mobility)
        targets.step()
        self._follow_choices()
        ladder = Ladder(targets, self.effort, self.pilot.chances)
        # Where finite differences or single calls have the last word, its gains say little.
        estimated = runtime.sight.differences is None and not runtime.by_single_calls
        ladder.climb(persist=estimated and runtime.sight.cause is None)
        findings.chances = ladder.chances().tolist()
        if targets.mobility.any():
            findings.mobility = [float(f"{value:.3g}") for value in targets.mobility.tolist()]
        self._try_values(1, 2, "best")
        self._balance()
        near = self._linearise()
        if exact is not None:
            exact.solve()
        if not self.pilot.chances and checks.unbounded_attack_fails(field, plan.UNBOUNDED):
            findings.masked = True
            search = replace(plan.PROBE, queries=self.effort.queries // 5)
            findings.unbounded_failed = checks.unbounded_attack_fails(field, search)
        self._search_blind()
        self._climb()
        if not self._finish():
            field.lowest, field.best = field.clean.clone(), field.clean.amin(1)
            return replace(Race(field, self.effort, self.pilot).run(), copy_strayed=True)
        flat = checks.flat(field)
        doubtful = torch.zeros_like(flat)
        if estimated:
            findings.remaining, doubtful[ladder.doubtful()] = float(ladder.risks().sum()), True
        findings.flat = int(flat.sum())
        field.conclude(
            {
                "unbounded": findings.unbounded_failed or self.pilot.unbounded_failed,
                runtime.sight.cause: True,
                "flat": flat,
                "masked": findings.masked,
                "gaining": doubtful | near | findings.still_falling,
            }
        )
        findings.still_falling |= bool(doubtful.any())
        return findings

    def _count(self) -> int:
        return len(self.field.survivors())

    def _nearest(self, routes: int) -> Tensor:
        """The survivors' contenders along so many of their closest routes, the closest first."""
        field, inputs = self.field, self.field.survivors()
        margins, closest = field.lowest[inputs].topk(min(routes, field.routes), largest=False)
        return (inputs[:, None] * field.routes + closest).T[margins.isfinite().T]

    def _try_values(self, routes: int, rounds: int, start: Start) -> None:
        """If a table has categories, try each value along the survivors' closest routes."""
        field, threat = self.field, self.field.threat
        if isinstance(threat, Columns) and threat.free_categories:
            self._drops = screen(field, threat) if start == "clean" else self._drops
            trying = Trying(threat, field.runtime.batches, self._drops, rounds, (start,))
            field.run(trying, self._nearest(routes))

    def _follow_choices(self) -> None:
        """For a model with blind operators: its gates, every route at length, and other guides."""
        field, sight, main = self.field, self.field.runtime.sight, self.field.engine
        if sight.gated is not None and sight.gates:
            field.run(GateDescent(sight.gated, sight.gates), field.closest(field.survivors()))
        if sight.gated is not None:  # across a choice, a margin says little of the next one
            field.run(plan.MIDDLE, self._nearest(NEAREST))
        for field.engine in sight.guides:
            field.run(plan.MIDDLE, self._nearest(3 if sight.gated else 1))
        if sight.gated is not None and sight.cause is not None:
            for field.engine in [one for one in (main, *sight.guides) if type(one) is Softened]:
                field.run(plan.LONG, self._nearest(2))
        field.engine = main

    def _linearise(self) -> Tensor | bool:
        """Steps by finite differences, while they gain. Returns the inputs that are still near."""
        field, differences = self.field, self.field.runtime.sight.differences
        if differences is None:
            return False
        inputs, reach = field.survivors(), 0.0
        field.run(EveryRoute(differences, ("clean",)), field.closest(inputs))
        again = EveryRoute(differences, ("best",))
        chosen = torch.cat([self._within(inputs, math.inf, 4), self._sample(4)]).unique()
        for _ in range(_LINEARISATIONS):
            if not len(gains := field.run(again, field.closest(chosen))):
                return False
            reach = 2 * self.effort.caution * float(gains.max())
            chosen = self._within(field.survivors(), reach, len(inputs))
        return field.gaps().view_as(field.clean).amin(1) < reach

    def _balance(self) -> None:
        """Where several rivals must be beaten at once, solve for the nearest survivors."""
        field, runtime = self.field, self.field.runtime
        if field.engine.goal.ridged and type(field.threat) in BOXES and runtime.linear is None:
            field.engine, searched = runtime.exact, field.engine
            method, inputs = Balancing(runtime.outputs), field.survivors()
            few, most = (max(4, int(s * self.effort.breadth * len(inputs))) for s in _BALANCED)
            tried = self._within(inputs, math.inf, few)
            if len(gains := field.run(method, field.closest(tried))):
                rest = inputs[~torch.isin(inputs, tried)]
                near = self._within(rest, self.effort.caution * float(gains.max()), most)
                field.run(method, field.closest(near))
            field.engine = searched

    def _sample(self, count: int) -> Tensor:
        """Random survivors."""
        inputs = self.field.survivors()
        return inputs[self.field.places(len(inputs), count)]

    def _within(self, inputs: Tensor, gap: float, most: int) -> Tensor:
        """Those of the inputs whose gap is under this, closest first."""
        gaps, order = self.field.nearest_gaps(inputs).sort(stable=True)
        return inputs[order[gaps < gap]][:most]

    def _climb(self) -> None:
        """Spend what is left of the effort's passes on the closest contenders."""
        field = self.field
        spent = field.engine.model.cost.passes - self._began
        climb(field, _CLIMBED, self.effort.climb * len(field.x) - spent)

    def _search_blind(self) -> None:
        """Random search on a sample, and at length wherever it does what descent could not."""
        field, findings, inputs = self.field, self.findings, self.field.survivors()
        if not len(inputs):
            return
        sample = self._sample(max(4, math.ceil(0.01 * self.effort.breadth * len(inputs))))
        if self._random_search_gains(sample):  # perhaps only on a descent that was too short
            field.run(plan.RESTARTS, field.closest(sample))
            findings.masked |= self._random_search_gains(sample)
        moved = self._moved()
        # Without true gradients, what descent could not do says little.
        findings.masked |= field.runtime.sight.cause in ("blind", "jumps", "closed", "labels")

        stalled = moved[inputs] <= 0.05 * moved[inputs].median()
        self._query(inputs if findings.masked else inputs[stalled])

    def _moved(self) -> Tensor:
        """For each input, the most gap that any of its routes has lost."""
        field = self.field
        return ((field.clean - field.lowest) / field.scale).nan_to_num(0.0).amax(1)

    def _random_search_gains(self, sample: Tensor) -> bool:
        """Whether a short one adds a tenth to what descent did, for half of these inputs."""
        field, sample = self.field, sample[self.field.alive[sample]]
        enough = 0.1 * self._moved()[sample] + 3 * field.engine.noise / field.scale[sample].amin(1)
        gains = field.run(plan.PROBE, field.closest(sample))
        return float((gains > enough).float().mean()) >= 0.5

    def _query(self, inputs: Tensor) -> None:
        """Ever longer random searches, while they bring inputs down or nothing else can."""
        field, inside = self.field, bool(self.field.runtime.sight.blind)
        longest = min(self.effort.queries, _MOVES_FOR_A_VALUE * field.x[0].numel())
        # With few values, what is hard to hit is a thin slice. Runs side by side find it sooner.
        starts = plan.PROBE.starts * (self.effort.queries // longest if inside else 1)
        search = replace(plan.PROBE, shares=(0.4, 0.002), starts=starts, inside=inside)
        for queries in (longest // 25, longest // 5, longest):
            before = self._count()
            field.run(replace(search, queries=max(1, queries)), field.closest(inputs))
            if self._count() == before and not self.findings.masked:
                return
        if self.findings.masked:
            self.findings.still_falling = before - self._count() > _SETTLED * len(self.field.x)

    def _finish(self) -> bool:
        """Check the survivors' best points on the user's own model. False if the copy misled."""
        field, noise = self.field, self.field.engine.noise
        inputs, searched_copy = field.survivors(), field.engine is not field.runtime.exact
        field.engine = field.runtime.exact
        if not len(inputs):
            return True
        goal, y = field.engine.goal, field.y[inputs]
        outputs, scores = field.runtime.judge(field.points[inputs])
        field.confirm(inputs[goal.fooled(outputs, y)], "last check")
        if not searched_copy:
            return True
        best, routes = goal.margins(scores, y).min(1)
        error = (best - field.best[inputs]).abs()
        field.best[inputs] = best
        if not (error <= 4 * noise + 0.03 * field.scale[inputs, routes]).all():
            return False
        field.run(plan.POLISH, (inputs * field.routes + routes)[best < noise])
        return True
