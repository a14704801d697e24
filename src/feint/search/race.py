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
from feint.search.causes import Cause
from feint.search.climbing import climb
from feint.search.closed_form import ClosedForm
from feint.search.estimates import Softened
from feint.search.field import Field
from feint.search.gates import GateDescent
from feint.search.linear import BOXES
from feint.search.linearised import Balancing, EveryRoute
from feint.search.method import Start
from feint.search.targets import NEAREST, Targets
from feint.search.trying import Trying, screen

#: The most sweeps of finite differences after the first, where each takes thousands of passes.
_LINEARISATIONS = 4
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
        self.findings = Findings(roughness=pilot.roughness, masked=pilot.masked)
        self._drops: dict[int, Tensor] = {}
        self._spent, self._began = 0, field.engine.model.cost.passes

    def run(self) -> Findings:
        """Search until the survivors are out of every method's reach, and settle those it can."""
        field, findings, runtime = self.field, self.findings, self.field.runtime
        if field.threat.eps == 0:
            field.conclude({})
            return findings
        exact = None
        if (linear := runtime.linear) and linear.shape == field.x.shape[1:] and self._count():
            (exact := ClosedForm(field, linear)).decide()
        if not len(field.survivors()):
            return findings
        self._try_values(NEAREST, 1, "clean")
        field.run(plan.OPENING, field.closest(field.survivors()))
        targets = Targets(field, self.effort, self.pilot.mobility)
        targets.step()
        self._sweep(plan.SHORT)
        targets.reopen(findings.reach[plan.SHORT.method.name])
        if targets.mobility.any():
            findings.mobility = [float(f"{value:.3g}") for value in targets.mobility.tolist()]
        self._sweep(plan.MIDDLE)
        gains, _ = self._sweep(plan.UNSMOOTHED)
        if len(gains):
            findings.roughness = max(findings.roughness, float(gains.abs().mean()))
        self._sweep(plan.WIDE)
        self._follow_choices()
        self._restart()
        self._try_values(1, 2, "best")
        self._balance()
        near = self._linearise()
        if exact is not None:
            exact.solve()
        if not self.pilot.reach and checks.unbounded_attack_fails(field, plan.UNBOUNDED):
            findings.masked = True
            search = replace(plan.PROBE, queries=self.effort.queries // 5)
            findings.unbounded_failed = checks.unbounded_attack_fails(field, search)
        self._search_blind()
        self._climb()
        if not self._finish():
            field.lowest, field.best = field.clean.clone(), field.clean.amin(1)
            return replace(Race(field, self.effort, self.pilot).run(), copy_strayed=True)
        flat = checks.flat(field)
        findings.flat = int(flat.sum())
        field.conclude(
            {
                "unbounded": findings.unbounded_failed or self.pilot.unbounded_failed,
                runtime.sight.cause: True,
                "flat": flat,
                "masked": findings.masked,
                "gaining": near | findings.still_falling,
            }
        )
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
            field.run(plan.MIDDLE.method, self._nearest(NEAREST))
        for field.engine in sight.guides:
            field.run(plan.MIDDLE.method, self._nearest(3 if sight.gated else 1))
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
            self._sweep(plan.Heat(Balancing(runtime.outputs), 0.02, 0.5))
            field.engine = searched

    def _sample(self, count: int) -> Tensor:
        """Random survivors."""
        inputs = self.field.survivors()
        return inputs[self.field.places(len(inputs), count)]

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
        """Spend what is left of the effort's passes on the closest contenders."""
        field = self.field
        spent = field.engine.model.cost.passes - self._began
        climb(field, 0.03 + self.findings.roughness, self.effort.climb * len(field.x) - spent)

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
        findings.masked |= field.runtime.sight.cause in ("blind", "jumps", "closed", "labels")

        queries = min(self.effort.queries, 500 * field.x[0].numel())  # few values allow few moves
        stalled = moved[inputs] <= 0.05 * moved[inputs].median()
        self._query(
            inputs if findings.masked else inputs[stalled], queries // 25, queries // 5, queries
        )
        if findings.roughness > 2 * _ROUGHNESS_PER_LAP and not findings.masked:
            near = self._within(inputs, findings.roughness / 2, max(4, len(inputs) // 25))
            self._query(near, queries // 12, queries // 5)

    def _query(self, inputs: Tensor, *lengths: int) -> None:
        """Ever longer random searches, while they bring inputs down or nothing else can."""
        for queries in lengths:
            before = self._count()
            search = replace(plan.PROBE, queries=max(1, queries), shares=(0.4, 0.002))
            search = replace(search, inside=bool(self.field.runtime.sight.blind))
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
