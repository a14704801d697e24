"""Finds the worst case of each label of a multi-label model.

The search of a shard leaves an input once any label is wrong, which says nothing of its other
labels. So each label is searched again by itself, on the inputs where it is still right.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.evaluation.strategies import FullSearch, Search
from feint.goals import Losses, straight_through
from feint.report.by_label import LabelOutcomes
from feint.search.batch import Batch
from feint.search.causes import Cause
from feint.search.changed_state import ChangedState
from feint.search.scheduler import SearchStats
from feint.search.state import AttackState
from feint.search.steps.pgd import Descent, StepPlan
from feint.tasks.multilabel import WrongLabel, only

#: One change often makes most labels wrong, which saves a search and an example for each.
_TOGETHER = Descent("descent on all labels", 8, (StepPlan((0.3, 0.03)),))


@dataclass
class LabelSearch:
    """Settles every label of a shard whose inputs have been searched."""

    state: AttackState
    goal: WrongLabel
    #: The examples besides the inputs' own, by row and the first label that each makes wrong.
    examples: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    #: Under everyday changes, the parameters (P) of each of those.
    parameters: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    #: Why a label is unsettled on some rows.
    _doubts: list[tuple[Cause, int, Tensor]] = field(default_factory=list)

    def __post_init__(self) -> None:
        state = self.state
        clean = ~self.goal.wrong(state.outputs, state.y)
        # An input that stands vouches for all of its labels, since each was one of its targets.
        flags = (state.alive, state.proved & state.alive, state.unsettled)
        fooled = clean & self.goal.wrong(state.after, state.y) & ~state.alive[:, None]
        self.outcomes = LabelOutcomes(clean, fooled, *(clean & one[:, None] for one in flags))

    @property
    def _open(self) -> Tensor:
        return self.outcomes.clean & ~self.outcomes.fooled & ~self.outcomes.robust

    def run(
        self, search: Search, calibration: SearchStats, prove: Callable[[AttackState], None]
    ) -> None:
        """Search at the largest radius, and `prove` what is left of each label."""
        state, search = self.state, replace(search, radii=search.radii[-1:])
        descends = isinstance(search, FullSearch) and state.runtime.exact.backpropagates
        if descends and state.runtime.linear is None and state.threat.eps:
            self._descend_together()
        for label in range(state.y.shape[1]):
            if not len(rows := self._open[:, label].nonzero()[:, 0]):
                continue
            part = state.among(rows, state.radii[rows], len(state.x), only(state.y[rows], label))
            findings = search(part, calibration)
            calibration = calibration if calibration.chances else findings
            prove(part)
            self._record(label, rows, part)
        self._conclude()

    def _record(self, label: int, rows: Tensor, part: AttackState) -> None:
        fell, found = part.correct & ~part.alive, self.outcomes
        kept = self._keep(rows[fell], part.points[fell], part.after[fell])
        if isinstance(part, ChangedState):
            self.parameters |= {key: part.parameters[fell][at].cpu() for at, key in kept.items()}
        # A label within rounding of its threshold may be wrong in another batch. That counts.
        self._keep(rows[~part.correct], part.x[~part.correct], part.outputs[~part.correct])
        found.robust[rows, label], found.proved[rows, label] = part.alive, part.proved
        found.unsettled[rows, label] = part.unsettled
        for cause, flags in part.causes.items():
            self._doubts.append((cause, label, rows[flags]))

    def _conclude(self) -> None:
        """A later label's example may have broken an earlier one. The rest keep their doubts."""
        found = self.outcomes
        for flags in (found.robust, found.proved, found.unsettled):
            flags &= ~found.fooled
        for cause, label, rows in self._doubts:
            doubted = torch.zeros_like(self.state.alive)
            doubted[rows] = found.unsettled[rows, label]
            self.state.doubt(cause, doubted)

    def _keep(self, rows: Tensor, points: Tensor, outputs: Tensor) -> dict[int, tuple[int, int]]:
        """Count every label that is wrong at these points, which lie in the threat.

        Returns, by position among the points, the key of each that is kept as an example.
        """
        found, kept = self.outcomes, {}
        new = self.goal.wrong(outputs, self.state.y[rows]) & found.clean[rows] & ~found.fooled[rows]
        found.fooled[rows] |= new
        for at in new.any(1).nonzero()[:, 0].tolist():
            key = kept[at] = int(rows[at]), int(new[at].nonzero()[0])
            self.examples[key] = points[at].to("cpu", copy=True)
        return kept

    def _descend_together(self) -> None:
        """A short descent on all of an input's open labels at once."""
        state, threat, goal = self.state, self.state.threat, self.goal
        y = state.y * self._open

        def farthest(scores: Tensor, y: Tensor) -> Tensor:
            margins = goal.margins(scores, y).masked_fill(y == 0, -torch.inf)
            # It is lower for each label that is wrong, and below zero once all are.
            left = margins.relu().sum(1) + margins.amax(1).clamp(max=0)
            return straight_through(left, F.softplus(margins).sum(1))

        engine = state.runtime.fast.pursuing(Losses(farthest))

        def descend(rows: Tensor) -> Tensor:
            x, radii = state.x[rows], state.radii[rows]
            batch = Batch(threat, x, y[rows], radii, targets=torch.zeros_like(rows))
            points = threat.round_inside(x, _TOGETHER(engine, batch, state.generator).points, radii)
            inside = threat.contains(x, points, radii)
            self._keep(rows[inside], points[inside], state.runtime.judge(points)[0][inside])
            state.on_batch(state)
            return rows

        if len(rows := (self._open.sum(1) > 1).nonzero()[:, 0]):
            state.runtime.batches.map(rows, descend)
