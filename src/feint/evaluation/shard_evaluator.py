"""Searches one shard at a time. Each depends on the first, which calibrates, and on no other."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.certify.trees.decider import Misread
from feint.data.shards import Shard, shards, shuffled
from feint.data.source import Indices, Source
from feint.engine.journal import Journal
from feint.errors import BadDataError, FeintError
from feint.evaluation.accumulator import ShardResult, shard_result
from feint.evaluation.change_search import ChangeSearch
from feint.evaluation.label_search import LabelSearch
from feint.evaluation.missing_values import completed, require_taken
from feint.evaluation.result import LABEL_PARAMETERS, PARAMETERS, TASK_COLUMN
from feint.evaluation.sanity import near_chance
from feint.evaluation.strategies import FullSearch, Search
from feint.evaluation.table_changes import Edits, Header
from feint.evaluation.task_setup import PROBED, probe_outputs
from feint.goals import Targeted
from feint.models.consistency import inconsistency
from feint.models.model import Cost, Model
from feint.models.several_inputs import RowTags, Tags
from feint.models.trees import Unreadable
from feint.randomness import derive, seeded
from feint.runs.example_files import Format
from feint.search.changed_state import ChangedState
from feint.search.closed_form import ClosedForm
from feint.search.diagnosis import closed_form, look
from feint.search.exact_trees import ExactTrees
from feint.search.half_size import sampled_sizes
from feint.search.proofs import Proofs
from feint.search.schedule import EFFORTS
from feint.search.scheduler import SearchStats
from feint.search.simplify import simplify
from feint.search.state import AttackState
from feint.stealth.audit_check import Check, scanned
from feint.stealth.result import Scan, Tampering
from feint.stealth.subject import FEWEST_INPUTS, Subject
from feint.tasks import Task
from feint.tasks.multilabel import WrongLabel
from feint.threats.threat import Threat

_TAMPERING_INPUTS = 2000
#: Another machine may round its way into a larger tree, so a proof is checked with more work.
_CHECKING = 4
#: The column from which `Result.half_size` follows.
SAMPLED_SIZES = "sampled_sizes"
#: Rows of a shard, a point to try first for each, and by name the parameters of any changes.
WarmPoints = tuple[Tensor, Tensor, dict[str, Tensor]]


@dataclass
class ShardEvaluator:
    """A model that is set up for a task and a threat. Calling it searches one shard."""

    model: Model
    threat: Threat
    task: Task
    search: Search
    #: The positions to audit, or None for all.
    rows: Indices | None
    seed: int
    #: The shard on which the model is set up, and the search is tuned.
    first: Shard
    #: How each example gets a file of its own, if it does.
    saving: Format | None = None
    batch_size: int | None = None
    #: The work that each input's proof may take; zero if none is asked for.
    proof_work: float = 0
    #: For a table, whose examples are simplified and put in words.
    header: Header | None = None
    #: What ties each row to its held inputs. The shards and `threat` have these tags, and results
    #: and `plain_threat`, if it is another, lack them.
    tags: Tags = field(default_factory=Tags)
    plain_threat: Threat | None = None

    def __post_init__(self) -> None:
        self.model.inside = self.search.knowledge == "white"
        self.model.holds_inputs = isinstance(self.tags, RowTags)
        with seeded(derive(self.seed, 0), self.model.device):
            first = self.first._replace(x=completed(self.first.x))
            self.runtime = self.task.setup(self.model, first, self.batch_size)
            require_taken(self.runtime, self.source, self.first)
        self.tune, self._proofs = cache(self._tune), dict[torch.Size, Proofs]()
        #: The model as the task set it up, before the search wraps it for other gradients.
        self._unwrapped = self.runtime.model

    @property
    def source(self) -> Source:
        return self.task.source

    @property
    def total(self) -> int | None:
        return self.source.size if self.rows is None else len(self.rows)

    @property
    def _simplifies(self) -> bool:
        """One method's examples stay its own, and a random model cannot judge a small step."""
        full = isinstance(self.search, FullSearch)
        return self.header is not None and full and not self.runtime.random

    @property
    def _scales_down(self) -> bool:
        """Whether a search at one radius leaves examples whose changes can be made fainter."""
        search, threat = self.search, self.threat
        at_one_radius = isinstance(search, FullSearch) and len(search.radii) == 1
        return at_one_radius and not (threat.whole or self.runtime.random or self.task.goal.graded)

    @property
    def trees(self) -> ExactTrees | None:
        """What decides a tree ensemble, once the search is prepared."""
        return self.search.trees if isinstance(self.search, FullSearch) else None

    @property
    def change_search(self) -> ChangeSearch | None:
        """The search, if it is one over everyday changes."""
        return self.search if isinstance(self.search, ChangeSearch) else None

    def shards(self) -> Iterator[Shard]:
        plain = shards(self.source, self.rows, self.threat.bounds, self.model.input_dtype)
        return map(self.tags.on, plain)

    def probe(self) -> dict[str, Any]:
        """Some of the model's outputs, which tell a change in anything that it depends on."""
        model = self.runtime.exact.model
        parts = [x := self.first.x[:PROBED].to(model.device)]
        with seeded(0, model.device), torch.no_grad():
            if not self.source.ragged:
                moved = self.threat.sample(x.cpu(), torch.default_generator).to(x)
                parts.append(moved.clamp(*self.threat.bounds))
            return probe_outputs(model, parts)

    def check_labels(self) -> None:
        """Where it is cheap, find a bad label now rather than in an hour."""
        if self.source.cheap and self.source.labelled:
            for shard in self.shards():
                require_taken(self.runtime, self.source, shard)
                self.task.ground_truth(self.runtime, shard)

    def _tune(self) -> str | None:
        """Prepare the search, which takes many passes and is not needed to replay a run.

        Returns why the model cannot be searched, if its answers depend on more than the input.
        """
        first, unstable = self.first, None
        with seeded(derive(self.seed, 4), self.model.device):
            x, y = first.x, self.task.ground_truth(self.runtime, first)[1]
            if isinstance(self.task.goal, Targeted):
                if (off_target := y[:, 0] != y[:, 1]).any():
                    x, y = x[off_target], y[off_target]
                elif len(y) == self.total:
                    raise FeintError("Every input is of the target class; choose another --target.")
            if self.task.checks_consistency and len(x) > 1:
                check = partial(inconsistency, self.runtime.exact.model, x[[0, -1]])
                unstable = self.runtime.batches.first(x[[0, -1]], check)[1]
            self.search.prepare(self.runtime, self.threat, x, y)
        return unstable

    def proofs(self, x: Tensor | None = None, y: Tensor | None = None) -> Proofs:
        """The model set up for proofs on inputs of this shape; by default the first shard's."""
        x = self.first.x if x is None else x
        if (shape := x.shape[1:]) not in self._proofs:
            y = self.task.ground_truth(self.runtime, self.first)[1] if y is None else y
            given = self._unwrapped, self.runtime.goal, self.threat, x, y, self.proof_work
            # Whichever shard comes first sets it up, so that must not move its random numbers.
            with seeded(0, self.model.device):
                self._proofs[shape] = Proofs.of(*given, min(self.search.radii, default=0))
        return self._proofs[shape]

    def proves(self, shard: Shard, radii: Tensor, y: Tensor | None = None) -> Tensor:
        """Whether each of the shard's inputs is proved robust at its radius, with no search.

        `y` takes the place of the goal's own for the shard.
        """
        runtime, device, claimed = self.runtime, self.model.device, radii > 0
        y = self.task.ground_truth(runtime, shard)[1] if y is None else y
        x, y = shard.x[claimed].to(device), y[claimed].to(device)
        own = radii[claimed].to(device) * self.threat.scales(x)
        state = AttackState(runtime, self.threat, x, y, 0, radii=own)
        model = closed_form(runtime, self.threat, x, y, *look(runtime.exact.model, x[:2]))
        if model is not None and len(state.survivors()):
            (exact := ClosedForm(state, model)).decide()
            exact.solve()
        state.prove((~state.open).nonzero()[:, 0])
        with suppress(Unreadable, Misread):
            nodes, rows = EFFORTS["thorough"].nodes, state.survivors()
            if trees := ExactTrees.of(runtime, self.threat, x, y, nodes):
                state.prove(rows[trees.decide(state, rows, own[rows])])
        if self.proof_work and len(state.survivors()):
            patient = replace(self.proofs(x, y), work=_CHECKING * self.proof_work, checking=True)
            patient.prove(state, state.survivors(), lambda _: None)
        return (~claimed).masked_scatter(claimed, state.proved.cpu())

    def near_chance(self, labels: Tensor, predictions: Tensor) -> str | None:
        """Why the clean accuracy is near chance, if it is."""
        judged = self.source.labelled and self.task.goal.votes
        return near_chance(labels, predictions, self.runtime.outputs) if judged else None

    def __call__(
        self,
        number: int,
        shard: Shard,
        calibration: SearchStats,
        warm: WarmPoints | None = None,
        journal: Journal | None = None,
        on_batch: Callable[[AttackState], None] = lambda _: None,
        check: Check | None = None,
    ) -> ShardResult:
        """Search a shard. It stays unfinished after Ctrl-C, or if the model's set-up is faulty."""
        unstable = self.tune()
        cost, device, started = self.model.cost, self.model.device, time.perf_counter()
        before, findings, self.runtime.journal = replace(cost), None, journal or Journal()
        with seeded(derive(self.seed, 1, number), device):
            require_taken(self.runtime, self.source, shard)
            shard, truth = self.task.ground_truth(self.runtime, shard)
            given = shard.x.to(device), truth.to(device), derive(self.seed, 2, number), on_batch
            if self.change_search:
                state: AttackState = self.change_search.state(self.runtime, self.threat, *given)
            else:
                judged = check.clean_pass(self.runtime.model, shard) if check else None
                state = AttackState(self.runtime, self.threat, *given, judged=judged)
            if state.undefined.any():
                at = int(shard.indices[state.undefined.cpu()][0])
                raise BadDataError(
                    f"The model returns NaN for input {at}; check its weights and its "
                    "preprocessing."
                )
            # Sorted data may begin with one hard class, so a shard of one class decides nothing.
            telling = number == 0 and (len(shard.y.unique()) > 1 or len(shard.y) == self.total)
            chance = self.near_chance(shard.y, state.predictions.cpu()) if telling else None
            setup_fault, labels = unstable or chance, None
            try:
                if setup_fault is None:
                    if self.search.noisy:
                        state.try_noise()
                    if warm is not None:
                        state.try_earlier(warm[0].to(device), warm[1].to(device), warm[2])
                    searched = self.search(state, calibration)
                    if self.proof_work and not self.trees:
                        radii = searched.radii or [self.threat.eps]
                        self.proofs(state.x, state.y).prove_curve(state, radii)
                    if self._simplifies:
                        simplify(
                            state, self.search.radii, searched.radii, self.trees, self.batch_size
                        )
                    labels = self._search_labels(
                        state, searched if searched.chances else calibration
                    )
                    findings = searched
            except KeyboardInterrupt:
                self.runtime.journal.flush()
            white = self.search.knowledge == "white"
            found = shard_result(shard, state, findings, self.saving, white, self.tags.plain)
            own = vars(labels.outcomes) if labels else self.task.columns(state)
            found.columns |= {TASK_COLUMN + name: column.cpu() for name, column in own.items()}
            if findings is not None and self._scales_down:
                found.columns[SAMPLED_SIZES] = sampled_sizes(state, number, self.total).cpu()
            if isinstance(state, ChangedState):
                found.columns |= self._parameters(state, labels)
            for (row, label), point in labels.examples.items() if labels else ():
                found.label_examples[int(shard.indices[row]), label] = self.tags.plain(point)
        if self.header is not None:
            fooled = state.correct & ~state.alive
            found.edits = Edits.between(
                shard.indices[fooled.cpu()], state.x[fooled], state.points[fooled]
            )
        seconds = time.perf_counter() - started
        found.cost = Cost(cost.forward - before.forward, cost.backward - before.backward, seconds)
        found.setup_fault = setup_fault
        return found

    def _parameters(self, state: ChangedState, labels: LabelSearch | None) -> dict[str, Tensor]:
        """The columns that say how the examples' pictures were changed."""
        columns = {PARAMETERS: state.parameters.cpu()}
        if self.task.several_labels:
            each = state.changes.identity.repeat(*state.y.shape, 1)
            for place, parameters in labels.parameters.items() if labels else ():
                each[place] = parameters
            columns[LABEL_PARAMETERS] = each
        return columns

    def _search_labels(self, state: AttackState, calibration: SearchStats) -> LabelSearch | None:
        """For a multi-label model and a given radius, search each label by itself."""
        if not isinstance(goal := self.task.goal, WrongLabel) or not self.search.radii:
            return None

        def prove(part: AttackState) -> None:
            if self.proof_work:
                self.proofs(state.x, state.y).prove_curve(part, [self.threat.eps])

        (labels := LabelSearch(state, goal)).run(self.search, calibration, prove)
        return labels

    def _sampled(self, count: int) -> tuple[Model, Callable[[], Subject]]:
        """The model with a cost of its own, and with a sample of the `count` audited inputs."""
        rows = np.arange(count) if self.rows is None else self.rows
        order = np.random.default_rng(self.seed).permutation(rows)[:_TAMPERING_INPUTS]
        if self.rows is not None and len(order) < FEWEST_INPUTS:  # too few would blind the scan
            order = shuffled(self.source, FEWEST_INPUTS, self.seed)
        given = self.source, order, self.threat.bounds, self.runtime.batches.size
        model = replace(self.runtime.exact.model, cost=Cost(), medium=None)
        return model, cache(lambda: Subject(model, *given))

    def _scanning(self) -> AbstractContextManager[None]:
        return seeded(derive(self.seed, 3), self.model.device)

    def scan(self, count: int) -> Scan:
        with self._scanning():
            return scanned(*self._sampled(count))

    def check(self, count: int) -> Check:
        """The section on tampering for `count` audited inputs, ready to watch their clean pass."""
        with self._scanning():
            return Check(*self._sampled(count), replace(self.runtime.batches))

    def tampering(self, check: Check) -> Tampering:
        """The scan, and the exposure."""
        with self._scanning():
            return check.finish(self.threat)
