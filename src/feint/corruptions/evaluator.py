"""Scores one part of the data under every change at every strength. No part depends on another."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from feint.corruptions.judge import Judge
from feint.corruptions.pictures import channels_first, laid_out_like, picture_size
from feint.corruptions.strips import Scored, strip
from feint.data.shards import Shard, shards
from feint.data.source import Indices
from feint.errors import BadDataError
from feint.evaluation.result import TASK_COLUMN
from feint.evaluation.sanity import near_chance
from feint.evaluation.task_setup import PROBED, probe_outputs
from feint.models.consistency import inconsistency
from feint.models.model import Cost, Model
from feint.randomness import derive, seeded
from feint.report.section import Card
from feint.tasks import Task
from feint.tasks.movement import Movement
from feint.threats.transforms import CHANGES, Changes

#: A part holds no more values than this, unless it is a single picture. It is what a run that is
#: stopped can lose, and it is held at five strengths at once.
_PART_VALUES = 2_500_000
#: Keeps the pictures' keys apart from other uses of the seed.
_KEYS = 5


def parts(stream: Iterable[Shard]) -> Iterator[Shard]:
    """The shards in smaller parts, whose size depends on shapes alone."""
    for shard in stream:
        size = max(1, _PART_VALUES // shard.x[0].numel())
        yield from map(Shard, *(column.split(size) for column in shard))


@dataclass
class PartResult:
    """What became of one part's pictures, on the CPU."""

    #: Each has a row for each picture. See `StressResult`, which has most of them as fields.
    columns: dict[str, Tensor]
    #: For the first part, one picture at every strength of each change.
    strips: list[Card] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)


@dataclass
class StressEvaluator:
    """A model that is set up for a task. Calling it scores one part of the data."""

    model: Model
    task: Task
    #: The positions to test, or None for all.
    rows: Indices | None
    seed: int
    #: The shard on which the model is set up.
    first: Shard
    changes: tuple[str, ...]
    fill: str
    bounds: tuple[float, float]
    batch_size: int | None = None
    fast: bool = True

    def __post_init__(self) -> None:
        with seeded(derive(self.seed, 0), self.model.device):
            self.runtime = self.task.setup(self.model, self.first, self.batch_size)

    @property
    def total(self) -> int | None:
        return self.task.source.size if self.rows is None else len(self.rows)

    @property
    def labelled(self) -> bool:
        return self.task.source.labelled or self.task.source.objects is not None

    def strengths(self, x: Tensor) -> dict[str, tuple[float, ...]]:
        """Each change's strengths, for pictures like these."""
        return {name: CHANGES[name].strengths(*picture_size(x)) for name in self.changes}

    def probe(self) -> dict[str, Any]:
        """Some of the model's outputs, for its fingerprint."""
        with seeded(0, self.model.device):
            return probe_outputs(self.runtime.model, [self.first.x[:PROBED].to(self.model.device)])

    def check_labels(self) -> None:
        """Where it is cheap, find a bad label now rather than in an hour."""
        if (source := self.task.source).cheap and source.labelled:
            for shard in shards(source, self.rows, self.bounds, self.model.input_dtype):
                self.task.whole_truth(self.runtime, shard)

    def tune(self) -> None:
        """Choose how the model is called. This comes before any part is scored."""
        few = Shard(*(column[:PROBED] for column in self.first))
        with seeded(derive(self.seed, 4), self.model.device):
            y = self.task.whole_truth(self.runtime, few)[1]
            self._judge = Judge.of(self.runtime, self.task, few.x, y, self.fast)

    @property
    def ran_on(self) -> str:
        """What gave the answers, in words."""
        if self._judge.copy is None:
            return "the model itself"
        return "a checked copy, with close calls left to the model itself"

    def near_chance(self, labels: Tensor, predictions: Tensor) -> str | None:
        """Why the clean accuracy is near chance, if it is."""
        judged = self.task.source.labelled and self.task.goal.votes
        return near_chance(labels, predictions, self.runtime.outputs) if judged else None

    def setup_fault(self) -> str | None:
        """Why testing would be a waste, if the first shard shows that."""
        runtime, first = self.runtime, self.first
        with seeded(derive(self.seed, 3), self.model.device):
            if self.task.checks_consistency and len(first.x) > 1:
                check = partial(inconsistency, runtime.model, first.x[[0, -1]])
                if unstable := runtime.batches.first(first.x[[0, -1]], check)[1]:
                    return unstable
            # Sorted data may begin with one hard class, so a shard of one class decides nothing.
            if len(first.x) == self.total or not self.task.goal.votes or len(first.y.unique()) < 2:
                return None
            shard, y = self.task.whole_truth(runtime, first)
            outputs = self._judge(first.x.to(self.model.device), y.to(self.model.device))
            return self.near_chance(shard.y, outputs.argmax(1).cpu())

    def __call__(
        self,
        number: int,
        shard: Shard,
        journal: None = None,
        on_change: Callable[[float], None] = lambda _: None,
    ) -> PartResult:
        """Score a part. `on_change` is told how many of its pictures' worth of work is done."""
        task, device, started = self.task, self.model.device, time.perf_counter()
        before, found = self.model.cost.forward, PartResult({})
        keys = torch.tensor([derive(self.seed, _KEYS, at) for at in shard.indices.tolist()])
        with seeded(derive(self.seed, 1, number), device):
            shard, y = task.whole_truth(self.runtime, shard)
            clean = self._scored(shard.x.to(device), y.to(device))
            if (undefined := clean.outputs.isnan().any(1).cpu()).any():
                raise BadDataError(
                    f"The model returns NaN for input {int(shard.indices[undefined][0])}; check "
                    "its weights and its preprocessing."
                )
            right, total = [], []
            for name, amounts in self.strengths(shard.x).items():
                made = (self._changed(name, amount, clean, keys) for amount in amounts)
                changed = self._scored(*map(torch.cat, zip(*made, strict=True)))
                right.append(changed.right.view(len(amounts), -1).T)
                total.append(changed.total.view(len(amounts), -1).T)
                if number == 0:
                    given = CHANGES[name], amounts, shard.indices, self.bounds
                    found.strips.append(strip(task, clean, changed, *given))
                on_change(len(keys) * len(right) / len(self.changes))
        own = task.clean_columns(self.runtime, clean.outputs, clean.y)
        columns = {
            "indices": shard.indices,
            "sizes": torch.tensor([picture_size(shard.x)] * len(keys)),
            "labels": shard.y,
            "predictions": task.goal.answers(clean.outputs, clean.y),
            "clean": clean.right,
            "clean_total": clean.total,
            "right": torch.stack(right, 1).int(),
            "total": torch.stack(total, 1).int(),
            **{TASK_COLUMN + name: column for name, column in own.items()},
        }
        found.columns = {name: column.to("cpu", copy=True) for name, column in columns.items()}
        found.cost = Cost(self.model.cost.forward - before, 0, time.perf_counter() - started)
        return found

    def _scored(self, x: Tensor, y: Tensor) -> Scored:
        outputs = self._judge(x, y)
        return Scored(x, y, outputs, *self.task.score(outputs, y))

    @torch.no_grad()
    def _changed(
        self, name: str, amount: float, clean: Scored, keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The pictures under one change at one strength, and the goal's `y` for them."""
        changes = Changes.of({name: amount}, self.bounds, self.fill)
        parameters, y = changes.at_limit(keys), clean.y
        pictures = changes.apply(channels_first(clean.x), parameters, keys=keys)
        if changes.geometric:
            y = self.task.moved_truth(y, Movement(changes, parameters, *picture_size(clean.x)))
        return laid_out_like(clean.x, pictures).contiguous(), y
