"""One audit in progress: its shards in turn, here or on workers, and what they add up to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from feint.data.shards import Shard
from feint.engine.runtime import VOTES
from feint.errors import FeintError
from feint.evaluation.accumulator import Accumulator, ShardResult
from feint.evaluation.checkpoint import Checkpoint
from feint.evaluation.dispatch import shard_results
from feint.evaluation.report.record_types import SearchRecord, Settings
from feint.evaluation.result import COLUMNS, Result, parameter_columns_in, task_columns_in
from feint.evaluation.sanity import one_answer
from feint.evaluation.shard_evaluator import SAMPLED_SIZES, ShardEvaluator, WarmPoints
from feint.evaluation.table_changes import Edits, TableChanges
from feint.models.model import Cost
from feint.options import Progress
from feint.search.causes import SENTENCES, Cause
from feint.search.curve import round_radii
from feint.search.scheduler import SearchStats
from feint.search.state import AttackState
from feint.stats import at_most
from feint.stealth.audit_check import Check

if TYPE_CHECKING:
    from feint.evaluation.workers import Workers

#: The passes for each input that the progress bar expects until the first shard has been measured.
_USUAL_PASSES = 50
#: The share of the bar that proofs get.
_PROVING = 0.8
#: The size at which half fall is given from a sample of so many, and under this share of `eps`.
_FEWEST_SAMPLED, _SMALLER = 5, 0.99


@dataclass
class ShardLoop:
    """Hands out the shards, and adds up their results in order."""

    evaluator: ShardEvaluator
    checkpoint: Checkpoint | None = None
    workers: Workers | None = None
    #: An earlier run, whose examples are tried first.
    warm: Result | None = None
    progress: Callable[[Progress], None] | None = None
    #: The section on tampering, which watches the clean passes that are made here.
    check: Check | None = None
    accumulator: Accumulator = field(default_factory=Accumulator)
    #: One for each finished shard. The first is the calibration shard's.
    findings: list[SearchStats] = field(default_factory=list)
    #: The digest of each shard's inputs, if the run is kept.
    digests: list[str] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    #: The seconds that earlier runs had spent on the shards that this one took over.
    inherited: float = 0.0
    interrupted: bool = False
    #: Why the model was not searched, if it was not.
    setup_fault: str | None = None
    #: How many inputs have lost their proofs.
    _withdrawn: int = 0

    def search(self, stream: Iterable[Shard]) -> None:
        """Search each shard in order, until all are finished or one is not."""
        self.evaluator.tune()
        if self.progress and (obstacle := self._obstacle()):
            note = f"Nothing can be proved, because {obstacle}. The audit goes on."
            self.progress(Progress(0, self.evaluator.total, note=note))
        setup = self.evaluator.model.cost
        self.cost = Cost(setup.forward, setup.backward)
        for digest, found in self._shard_results(stream):
            self.accumulator.trim(found)
            self.cost.forward += found.cost.forward
            self.cost.backward += found.cost.backward
            self.digests.append(digest)
            self.accumulator.add(found)
            if found.findings is None:
                self.setup_fault, self.interrupted = found.setup_fault, found.setup_fault is None
                return
            self.findings.append(found.findings)
            self._show_progress(0, 0, 0)

    def _obstacle(self) -> str | None:
        """What stands in the way of the proofs that were asked for."""
        evaluator = self.evaluator
        wanted = evaluator.proof_work and evaluator.runtime.linear is None and not evaluator.trees
        return evaluator.proofs().obstacle if wanted else None

    def _shard_results(self, stream: Iterable[Shard]) -> Iterator[tuple[str, ShardResult]]:
        """Each shard's digest and result, in order. Work is kept as soon as it is done."""

        def more(number: int, shard: Shard) -> tuple[SearchStats, WarmPoints | None]:
            return self.findings[0] if number else SearchStats(), self._warm_points(shard)

        def evaluate(*given: Any) -> ShardResult:
            watch = self._progress_callback(given[1])
            return self.evaluator(*given, on_batch=watch, check=self.check)  # type: ignore[misc]

        given = self.checkpoint, self.workers, more, self.accumulator.trim
        for digest, found, resumed in shard_results(stream, evaluate, *given):
            self.inherited += found.cost.seconds * resumed
            yield digest, found

    def _warm_points(self, shard: Shard) -> WarmPoints | None:
        old = {} if self.warm is None else self.warm.examples
        found = {row: old[at] for row, at in enumerate(shard.indices.tolist()) if at in old}
        tags = self.evaluator.tags
        if any(point.shape != tags.plain(shard.x[0]).shape for point in found.values()):
            raise FeintError("--warm-start has examples of another shape; give a run on this data.")
        if self.warm is None or not found:
            return None
        rows = torch.tensor(list(found))
        points = tags.tagged(torch.stack(list(found.values())), shard.indices[rows])
        return rows, points, self.warm.parameters_of(shard.indices[rows])

    def _progress_callback(self, shard: Shard) -> Callable[[AttackState], None]:
        cost, inputs = self.evaluator.model.cost, self.accumulator.inputs
        before = cost.passes
        expected = (self.cost.passes / inputs if inputs else _USUAL_PASSES) * len(shard.x)

        def watch(state: AttackState) -> None:
            spent = cost.passes - before
            share = spent / max(expected, 1.25 * spent)
            if self.evaluator.trees:
                share = state.proof_share
            elif self.evaluator.proof_work and not self._obstacle():
                share += _PROVING * (state.proof_share - share)
            self._show_progress(share, len(shard.x), int(state.alive.sum()))

        return watch if self.progress else lambda _: None

    def _show_progress(self, share: float, inputs: int, standing: int) -> None:
        if self.progress is not None:
            done, robust = self.accumulator.inputs, self.accumulator.robust + standing
            total = self.evaluator.total
            self.progress(Progress(done + share * inputs, total, robust / (done + inputs)))

    def _unsettled(self) -> Counter[Cause]:
        """How many inputs are unsettled at any radius, by cause."""
        counts = sum((Counter(found.causes) for found in self.findings), Counter[Cause]())
        counts["misread"] += self._withdrawn
        return +counts

    def _withdraw_proofs(self, columns: dict[str, Tensor]) -> None:
        """Once a model has gone against its trees in any shard, no proof on them counts."""
        if any("misread" in found.causes for found in self.findings):
            doubted = (columns["proved_radii"] > 0) & ~columns["exempt"]
            self._withdrawn = int(doubted.sum())
            columns["unsettled"] |= columns["proved"] & doubted
            columns["proved"][doubted], columns["proved_radii"][doubted] = False, 0

    def _search_doubts(self) -> list[str]:
        """Why the search cannot vouch for some inputs, and what would settle them."""
        diagnosis = self.evaluator.runtime.diagnosis
        details = {"blind": ", ".join(sorted(diagnosis.blind)[:6]), "trees": diagnosis.trees}
        return [
            f"For {count:,} input{'s' * (count > 1)}, {SENTENCES[cause].format(**details)}"
            for cause, count in self._unsettled().most_common()
        ]

    def _calibration(self) -> dict[str, Any] | None:
        """What the first shard found, without its tables."""
        if not self.findings:
            return None
        return {key: value for key, value in asdict(self.findings[0]).items() if key != "chances"}

    def _remaining(self) -> int | None:
        """How many robust inputs a far longer search may break. None if gradients say little."""
        expected = [found.remaining for found in self.findings]
        if not expected or None in expected or set(self._unsettled()) - {"gaining"}:
            return None
        return min(at_most(sum(filter(None, expected))), self.accumulator.robust)

    def result(self, settings: Mapping[str, Any], opaque: str | None = None, **more: Any) -> Result:
        """What was found so far, with `more` fields. `opaque` is why there are no gradients."""
        evaluator, accumulator = self.evaluator, self.accumulator
        source, task, runtime = evaluator.source, evaluator.task, evaluator.runtime
        columns, given = accumulator.columns(), evaluator.search.radii
        self._withdraw_proofs(columns)
        search: SearchRecord = {
            "ran_on": runtime.path,
            "gradients": runtime.gradients,
            "draws": VOTES if runtime.random else 1,
            "batch_size": runtime.batches.size,
            "pilot": self._calibration(),
            "remaining": self._remaining(),
            "checks": {
                name: sum(bool(getattr(found, name)) for found in self.findings)
                for name in ("masked", "flat", "still_falling", "unbounded_failed", "copy_strayed")
            },
            "blind": sorted(runtime.diagnosis.blind),
            "unsettled_by": {str(cause): count for cause, count in self._unsettled().items()},
            "shards": len(self.digests),
            "fooled_by": dict(accumulator.fooled_by),
            "no_gradients_because": opaque,
            "no_proofs_because": None
            if columns["proved"][~columns["exempt"]].any()
            else self._obstacle(),
        }
        if changing := evaluator.change_search:
            search["fineness"] = changing.fineness(evaluator.first.x.shape[1:], task.goal.graded)
        # Near chance, whatever was measured was not the model that was meant.
        labels, predictions = columns["labels"], columns["predictions"]
        fault = self.setup_fault or evaluator.near_chance(labels, predictions)
        chosen = self.findings[0].radii if self.findings else []
        constant = task.useless(task_columns_in(columns))
        if accumulator.robust and task.doubts_constant:
            constant = one_answer(labels, predictions, source.labelled)
        stopped = f"The run was cut short after reaching {accumulator.inputs:,} inputs."
        doubts = [*[stopped] * self.interrupted, *filter(None, [constant]), *self._search_doubts()]
        header, groups = evaluator.header, evaluator.threat.discrete.groups
        edited = TableChanges(header, groups, Edits.joined(accumulator.edits)) if header else None
        result = Result(
            evaluator.plain_threat or evaluator.threat,
            task.goal_record(),
            **{name: columns[name] for name in COLUMNS},
            task_columns=task_columns_in(columns),
            transforms=changing.changes if changing else None,
            parameter_columns=parameter_columns_in(columns),
            settings=cast(Settings, {**settings, "noise": evaluator.search.noisy}),
            search=search,
            doubts=[fault] if fault else doubts,
            labelled=source.labelled or source.objects is not None,
            rate=source.rate,
            texts=accumulator.texts,
            changes=edited,
            cut_short=self.interrupted or fault is not None,
            interrupted=self.interrupted,
            constant=constant is not None,
            class_names=task.names,
            files=source.files and [source.files[index] for index in columns["indices"].tolist()],
            gallery=accumulator.gallery,
            radii=given or chosen or round_radii(columns["sizes"], evaluator.threat),
            radii_given=bool(given),
            **{"examples": accumulator.examples, "cost": self.cost, **more},
        )
        if result.nearly_all_fell and SAMPLED_SIZES in columns:
            sizes = columns[SAMPLED_SIZES]
            count, median = int((~sizes.isnan()).sum()), float(sizes.nanmedian())
            if count >= _FEWEST_SAMPLED and 0 < median < _SMALLER * result.threat.eps:
                result.half_size, result.half_sample = median, count
        return result
