"""One stress test in progress: its parts in turn, here or on workers, and what they add up to."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from feint.corruptions.evaluator import PartResult, StressEvaluator
from feint.corruptions.result import COLUMNS, StressResult
from feint.data.shards import Shard
from feint.evaluation.dispatch import ShardStore, shard_results
from feint.evaluation.result import task_columns_in
from feint.evaluation.sanity import one_answer
from feint.models.model import Cost
from feint.options import Progress
from feint.report.section import Card, Panel

if TYPE_CHECKING:
    from feint.evaluation.workers import Workers


class PartStore(ShardStore[PartResult]):
    """The finished parts of a run that has a folder."""

    def load(self, number: int, digest: str) -> PartResult | None:
        if (kept := self._kept(f"shards/{number}", digest)) is None:
            return None
        strips = [(title, [Panel(*one) for one in panels]) for title, panels in kept["strips"]]
        return PartResult(kept["columns"], strips, Cost(**kept["cost"]))

    def save(self, number: int, digest: str, found: PartResult) -> None:
        strips = [(title, list(map(tuple, panels))) for title, panels in found.strips]
        kept = {"columns": found.columns, "strips": strips, "cost": asdict(found.cost)}
        self._keep(f"shards/{number}", kept | {"digest": digest})


@dataclass
class StressLoop:
    """Hands out the parts, and keeps a few numbers for each picture."""

    evaluator: StressEvaluator
    store: PartStore | None = None
    workers: Workers | None = None
    progress: Callable[[Progress], None] | None = None
    #: The digest of each part's inputs, if the run is kept.
    digests: list[str] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    #: The seconds that earlier runs had spent on the parts that this one took over.
    inherited: float = 0.0
    interrupted: bool = False
    #: Why only the first part was tested, if so.
    setup_fault: str | None = None
    inputs: int = 0
    _strips: list[Card] = field(default_factory=list)
    #: Each column as bytes, since small tensors from every part would fragment the heap; and its
    #: first row.
    _columns: dict[str, tuple[bytearray, Tensor]] = field(default_factory=dict)

    def run(self, stream: Iterable[Shard]) -> None:
        """Score each part in order. Ctrl-C keeps those that were finished."""
        self.evaluator.tune()
        self.setup_fault = self.evaluator.setup_fault()
        self.cost.forward = self.evaluator.model.cost.forward
        self.cost.backward = self.evaluator.model.cost.backward
        stream = islice(stream, 1) if self.setup_fault else stream
        evaluate = partial(self.evaluator, on_change=self._show_progress)
        try:
            for digest, found, resumed in shard_results(stream, evaluate, self.store, self.workers):
                self._add(digest, found)
                self.inherited += found.cost.seconds * resumed
                self._show_progress(0)
        except KeyboardInterrupt:
            if not self.inputs:
                raise
            self.interrupted = True

    def _add(self, digest: str, found: PartResult) -> None:
        for name, column in found.columns.items():
            held, _ = self._columns.setdefault(name, (bytearray(), column[0].clone()))
            held += column.numpy().tobytes()
        self._strips += found.strips
        self.cost.forward += found.cost.forward
        self.digests.append(digest)
        self.inputs += len(found.columns["indices"])

    def _show_progress(self, more: float) -> None:
        if self.progress is not None:
            self.progress(Progress(self.inputs + more, self.evaluator.total))

    def _column(self, name: str) -> Tensor:
        held, row = self._columns[name]
        return torch.frombuffer(held, dtype=row.dtype).view(-1, *row.shape)[: self.inputs].clone()

    def _doubt(self, columns: dict[str, Tensor]) -> str | None:
        """Why the figures say nothing about the model that was meant, if they do not."""
        evaluator, task = self.evaluator, self.evaluator.task
        answers = columns["labels"], columns["predictions"]
        doubt = self.setup_fault or evaluator.near_chance(*answers)
        doubt = doubt or task.useless(task_columns_in(columns))
        if not doubt and task.doubts_constant:
            doubt = one_answer(*answers, task.source.labelled)
        if not doubt and not columns["clean"].any():
            doubt = (
                f"The model gets no {task.scored} right even unchanged; check its weights, its "
                "normalisation and the labels."
            )
        return doubt

    def result(self, settings: dict[str, Any], **more: Any) -> StressResult:
        """What was found so far, with `more` fields."""
        evaluator, task = self.evaluator, self.evaluator.task
        columns: dict[str, Any] = {name: self._column(name) for name in self._columns}
        stopped = f"The run was cut short after {self.inputs:,} inputs."
        files = task.source.files
        return StressResult(
            evaluator.strengths(evaluator.first.x),
            **{name: columns[name] for name in COLUMNS},
            goal=task.goal_record() | {"text": task.describe_score()},
            settings=settings | {"ran_on": evaluator.ran_on, "random": evaluator.runtime.random},
            doubts=[*[stopped] * self.interrupted, *filter(None, [self._doubt(columns)])],
            cut_short=self.interrupted or self.setup_fault is not None,
            interrupted=self.interrupted,
            labelled=evaluator.labelled,
            files=files and [files[index] for index in columns["indices"].tolist()],
            strips=self._strips,
            **{"cost": self.cost, **more},
        )
