"""The race: short runs for every contender, and longer ones for those within reach.

Every method is first checked on the closest contenders and on a random sample of the others. What
it gained there sets its *reach*, and it is then run on all contenders whose gap is within that. So
a smooth model, where nothing gains on a short descent, is soon finished, and a rough one gets more
work for as long as the work pays.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from feint.core.columns import Columns
from feint.search import checks, plan
from feint.search.estimates import Differences, Transfer
from feint.search.field import Field
from feint.search.method import Start
from feint.search.trying import Trying

_ROUTES_AT_ONCE = 9
#: The inputs on which every route gets its one step.
_OPENED = 32
#: A route gets its step after all if its gap may be within this many times the short reach.
_REOPENED = 2.5
_CLIMBS = 600
#: A last stage that brings down more than this share of the inputs has not settled them.
_SETTLED = 0.005
#: Each such amount of roughness adds a lap to those that are run whatever they find.
_ROUGHNESS_PER_LAP = 0.01


@dataclass
class Findings:
    """What one shard's race learned about the model. The pilot's is handed to the other shards."""

    #: The reach of each method, as a gap.
    reach: dict[str, float] = field(default_factory=dict)
    #: How far from the smoothed runs an unsmoothed one from a random start ended, as a gap.
    roughness: float = 0.0
    #: Whether random search gained on descent, so that gradients cannot be relied on.
    masked: bool = False
    #: How many surviving inputs had scores that sat at their limit and never moved.
    flat: int = 0
    #: Whether inputs were still falling when the longest search ended.
    still_falling: bool = False
    #: Whether an attack with no bound on the change failed.
    unbounded_failed: bool = False
    #: Whether the fast copy strayed from the model, so that the race was run again without it.
    copy_strayed: bool = False
    #: The radii of a curve.
    radii: list[float] = field(default_factory=list)


class Race:
    """One shard's search, from the first step to the last check."""

    def __init__(self, field: Field, effort: plan.Effort, pilot: Findings) -> None:
        self.field, self.effort, self.pilot = field, effort, pilot
        self.findings = Findings(roughness=pilot.roughness, masked=pilot.masked)
        #: The contenders that got no step, and the gap that one might have left them.
        self._passed = field.survivors()[:0], field.best[:0]
        self._spent, self._began = 0, field.engine.model.cost.passes

    def run(self) -> Findings:
        """Search until the survivors are out of every method's reach."""
        if self.field.threat.eps == 0:
            return self.findings
        self._try_values(_ROUTES_AT_ONCE, 1, "clean")
        self._open()
        self._sweep(plan.SHORT)
        self._reopen()
        self._sweep(plan.MIDDLE)
        gains, _ = self._sweep(plan.UNSMOOTHED)
        if len(gains):
            self.findings.roughness = max(self.findings.roughness, float(gains.abs().mean()))
        self._sweep(plan.WIDE)
        self._restart()
        self._try_values(1, 2, "best")
        if not self.pilot.reach and checks.unbounded_attack_fails(self.field, plan.UNBOUNDED):
            self.findings.masked = True
            search = replace(plan.PROBE, queries=self.effort.queries // 5)
            self.findings.unbounded_failed = checks.unbounded_attack_fails(self.field, search)
        self._search_blind()
        self._climb()
        if not self._finish():
            self.field.lowest, self.field.best = self.field.clean.clone(), self.field.clean.amin(1)
            return replace(Race(self.field, self.effort, self.pilot).run(), copy_strayed=True)
        return self.findings

    def _count(self) -> int:
        return len(self.field.survivors())

    def _try_values(self, routes: int, rounds: int, start: Start) -> None:
        """If a table has categories, try each value along the survivors' closest routes."""
        field, threat, inputs = self.field, self.field.threat, self.field.survivors()
        if isinstance(threat, Columns) and threat.free_categories and len(inputs):
            margins, closest = field.lowest[inputs].topk(min(routes, field.routes), largest=False)
            contenders = (inputs[:, None] * field.routes + closest).T[margins.isfinite().T]
            field.run(Trying(threat, rounds, (start,)), contenders)

    def _open(self) -> None:
        """A few steps along the nearest route, then one step along each of the others."""
        field = self.field
        field.run(plan.OPENING, field.closest(field.survivors()))
        inputs = field.survivors()
        if not len(inputs):
            return
        order, begin, end = self._rank_routes(inputs), 1, _ROUTES_AT_ONCE
        while len(inputs) and begin < order.shape[1]:
            routes = order[:, begin:end]
            self._step_once(inputs, routes)
            left = (field.lowest[inputs] / field.clean[inputs]).gather(1, routes)
            # An input goes on to twice as many routes while some of the last lot came close.
            close = (left < 0.2 * self.effort.caution).any(1) & field.alive[inputs]
            inputs, order, begin, end = inputs[close], order[close], end, 2 * end

    def _step_once(self, inputs: Tensor, routes: Tensor) -> None:
        """One step along each route, but for those far beyond what it gains on any of a sample."""
        field, tried = self.field, math.ceil(_OPENED * self.effort.breadth)
        contenders = inputs[:, None] * field.routes + routes
        if len(inputs) < 3 * tried or field.routes > _ROUTES_AT_ONCE + 1:
            field.run(plan.ONE_STEP, contenders.T.flatten())
            return
        own = (field.clean - field.lowest)[inputs].nan_to_num(0.0).amax(1)
        sample = self._places(inputs, tried)
        field.run(plan.ONE_STEP, contenders[sample].T.flatten())
        gains = (field.clean - field.lowest)[inputs[sample]].nan_to_num(0.0).amax(0)
        # An input that gave way more than most along its nearest route may do so along others too.
        reach = (
            self.effort.caution * gains * (own / own.median()).nan_to_num(1.0).clamp(min=1)[:, None]
        )
        near = (field.clean[inputs] <= reach).gather(1, routes).index_fill_(0, sample, False)
        field.run(plan.ONE_STEP, contenders.T[near.T])
        passed = (~near).index_fill_(0, sample, False)
        gaps = (field.clean[inputs] - reach / self.effort.caution) / field.scale[inputs]
        self._passed = contenders[passed], gaps.gather(1, routes)[passed]

    def _reopen(self) -> None:
        """Where a descent gains much on one step, routes that were passed over may be in reach."""
        field, (contenders, gaps) = self.field, self._passed
        reach = self.findings.reach[plan.SHORT.method.name]
        field.run(plan.ONE_STEP, again := contenders[gaps <= _REOPENED * reach])
        field.run(plan.SHORT.method, again[field.gaps()[again] <= reach])

    def _rank_routes(self, inputs: Tensor) -> Tensor:
        """Each input's routes, likeliest first: near to begin with, or quick to move."""
        field = self.field
        clean = field.clean[inputs]
        rank = clean.argsort(dim=1, stable=True).argsort(1)
        if field.routes > _ROUTES_AT_ONCE + 1:
            spread = torch.zeros_like(clean)
            for _ in range(8):
                spread += (field.margins_at(inputs, "random") - clean).square()
            by_speed = (clean / spread.sqrt()).nan_to_num(torch.inf).argsort(dim=1, stable=True)
            rank = torch.minimum(rank, 2 * by_speed.argsort(1) + 1)
        return rank.argsort(dim=1, stable=True)[:, : int(clean.isfinite().sum(1).max())]

    def _places(self, inputs: Tensor, count: int) -> Tensor:
        """Random positions among these inputs."""
        order = torch.randperm(len(inputs), generator=self.field.generator, device=inputs.device)
        return order[:count]

    def _sample(self, count: int) -> Tensor:
        """Random survivors."""
        inputs = self.field.survivors()
        return inputs[self._places(inputs, count)]

    def _within(self, inputs: Tensor, gap: float, most: int) -> Tensor:
        """Those of the inputs whose gap is under this, closest first."""
        gaps, order = self.field.nearest_gaps(inputs).sort(stable=True)
        return inputs[order[gaps < gap]][:most]

    def _sweep(self, heat: plan.Heat) -> tuple[Tensor, Tensor]:
        """Check a method on a few contenders, then run it on all that it might bring down.

        Returns its gains, and the gaps that it left.
        """
        field, effort, method = self.field, self.effort, heat.method
        gaps, width = field.gaps(), effort.breadth * self._count()
        done = max(4, math.ceil(heat.least * width))
        most = max(2 * done, int(heat.most * width))
        gaps, queue = gaps.topk(min(int(gaps.isfinite().sum()), 16 * most), largest=False)
        chosen, gains = queue[:done], gaps[:0]
        reach = heat.depth * self.findings.roughness
        if heat.sampled:
            sample = field.closest(self._sample(max(2, done // 8)))
            chosen = torch.cat([chosen, sample]).unique()
            reach = max(reach, self.pilot.reach.get(method.name, 0.0))
        while len(chosen):
            before = self._count()
            gains = torch.cat([gains, field.run(method, chosen)])
            self._spent += len(chosen) * method.passes
            if len(gains):
                reach = max(reach, effort.caution * float(gains.quantile(0.95)))
            if done >= most and self._count() < before:  # even the far ones fall
                most *= 2
            within = min(most, int((gaps <= reach).sum()))
            chosen, done = queue[done:within], max(done, within)
        if heat.sampled:
            self.findings.reach[method.name] = reach
        return gains, field.gaps()[queue[:done]]

    def _restart(self) -> None:
        """Laps of longer runs from new starts, while they bring inputs down or promise to."""
        fewest, most = self.effort.laps
        fewest += min(6, int(self.findings.roughness / _ROUGHNESS_PER_LAP))
        for lap in range(1, most + 1):
            before = self._count()
            gains, left = self._sweep(plan.LAP)
            # The falls to expect from another lap, were these gains dealt out at random.
            # A gap below zero is the copy's rounding, which only the last check can settle.
            left = left[left > 0]
            short = torch.searchsorted((self.effort.caution * gains).sort().values, left)
            expected = float((len(gains) - short).sum()) / max(len(left), 1)
            after = self._count()
            spent = self._spent > self.effort.budget * max(after, 64)
            if not after or (after == before and (spent or (lap >= fewest and expected < 1))):
                return
            self.findings.still_falling = lap == most and before - after > _SETTLED * len(
                self.field.x
            )

    def _climb(self) -> None:
        """Push a small region of each close survivor's best point, descend, and keep any gain.

        Regions matter nearly apart from each other, so gains that no one restart has can add up.
        """
        field, cost = self.field, self.field.engine.model.cost
        allowed = self._began + self.effort.climb * len(field.x)
        for _ in range(_CLIMBS):
            inputs = field.survivors()
            if not len(inputs) or cost.passes + len(inputs) * plan.CLIMB.passes > allowed:
                return
            near = self._within(inputs, 0.03 + self.findings.roughness, max(20, len(inputs) // 16))
            field.run(plan.CLIMB, field.closest(near))

    def _search_blind(self) -> None:
        """Random search on a sample, and at length wherever it does what descent could not."""
        field, findings, inputs = self.field, self.findings, self.field.survivors()
        if not len(inputs):
            return
        moved = ((field.clean - field.lowest) / field.scale).nan_to_num(0.0).amax(1)
        sample = self._sample(max(4, math.ceil(0.01 * self.effort.breadth * len(inputs))))
        gains = field.run(plan.PROBE, field.closest(sample))
        chance = 3 * field.engine.noise / field.scale[sample].amin(1)
        findings.masked |= float((gains > 0.1 * moved[sample] + chance).float().mean()) >= 0.5
        # Without true gradients, what descent could not do says little.
        findings.masked |= type(field.engine) in (Differences, Transfer)

        queries = min(self.effort.queries, 100 * field.x[0].numel())  # few values allow few moves
        stalled = moved[inputs] <= 0.05 * moved[inputs].median()
        self._query(
            inputs if findings.masked else inputs[stalled], queries // 25, queries // 5, queries
        )
        if findings.roughness > 2 * _ROUGHNESS_PER_LAP and not findings.masked:
            near = self._within(inputs, findings.roughness / 2, max(4, len(inputs) // 25))
            self._query(near, queries // 12, queries // 5)

        if self._count():
            findings.flat = checks.saturated(field)

    def _query(self, inputs: Tensor, *lengths: int) -> None:
        """Ever longer random searches, while they bring inputs down or nothing else can."""
        for queries in lengths:
            before = self._count()
            search = replace(plan.PROBE, queries=max(1, queries), shares=(0.4, 0.002))
            self.field.run(search, self.field.closest(inputs))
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
