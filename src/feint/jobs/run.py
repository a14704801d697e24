"""One audit in progress: its shards, raced in turn."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from feint.core.errors import FeintError
from feint.core.goal import Targeted
from feint.core.model import Cost, Model
from feint.core.randomness import derive, seeded
from feint.core.result import Result
from feint.core.tampering import Tampering
from feint.core.threat import Threat
from feint.io.masks import with_mask
from feint.io.saving import Format, png_format, wav_format
from feint.io.shards import Shard, shards
from feint.io.source import Rows, Source
from feint.jobs.ledger import Ledger, Progress, entry
from feint.jobs.sanity import near_chance, one_answer
from feint.jobs.searches import Search
from feint.search.curve import round_radii
from feint.search.field import Field
from feint.search.race import Findings
from feint.search.runtime import VOTES, Runtime
from feint.stealth.checking import check
from feint.stealth.subject import Subject
from feint.tasks import Task

#: The passes for each input that the progress bar expects until the first shard has been measured.
_USUAL_PASSES = 50
_TAMPERING_INPUTS = 2000


@dataclass(frozen=True)
class Brief:
    """What a run is asked to do, besides its model and data."""

    task: Task
    search: Search
    seed: int
    mask: Any = None
    #: Whether each example gets a file of its own.
    singly: bool = False
    batch_size: int | None = None


@dataclass
class Run:
    """One audit in progress."""

    model: Model
    threat: Threat
    rows: Rows | None
    brief: Brief
    ledger: Ledger
    progress: Callable[[Progress], None] | None
    cut_short: bool = False
    tampering: Tampering | None = None
    #: One for each finished shard. The first is the pilot.
    findings: list[Findings] = field(default_factory=list)
    runtime: Runtime = field(init=False)
    #: Why the clean accuracy is near chance, if it is.
    _misfit: str | None = None
    _saving: Format | None = None
    _passes_per_input: float = _USUAL_PASSES

    @property
    def source(self) -> Source:
        return self.brief.task.source

    def _shards(self) -> Iterator[Shard]:
        return shards(self.source, self.rows, self.threat.bounds, self.model.point_dtype)

    def search(self) -> None:
        """Check what can be checked in advance, then search each shard in turn."""
        stream, seed, device = self._shards(), self.brief.seed, self.model.device
        first = next(stream)
        with seeded(derive(seed, 0), device):
            aimed = self._prepare(first)
        for number, shard in enumerate(chain(iter([first]), stream)):
            with seeded(derive(seed, 1, number), device):
                self._race(number, *(self._aimed(shard) if number else aimed))
            if self.cut_short:
                return

    def _prepare(self, first: Shard) -> tuple[Shard, Tensor]:
        brief, source, shape = self.brief, self.source, first.x.shape[1:]
        self.threat = with_mask(self.threat, brief.mask, shape)
        if brief.search.radii:
            self.threat.check_radius(shape)
        else:
            self.threat = replace(self.threat, eps=self.threat.widest(shape))
        if brief.singly:
            as_sound = source.rate is not None and self.threat.bounds == (-1, 1)
            self._saving = (
                wav_format(source.rate or 0)
                if as_sound
                else png_format(first.x[0], *self.threat.bounds)
            )
        self.model.inside = brief.search.knowledge == "white"
        self.runtime = brief.task.meet(self.model, first, brief.batch_size)
        if source.cheap and source.labelled and len(first.x) != self._total():
            for shard in self._shards():
                self._aimed(shard)
        first, aims = self._aimed(first)
        x, y = first.x, aims
        if isinstance(brief.task.goal, Targeted):
            if (aimed := y[:, 0] != y[:, 1]).any():
                x, y = x[aimed], y[aimed]
            elif len(y) == self._total():
                raise FeintError("Every input is of the target class; choose another --target.")
        brief.search.prepare(self.runtime, self.threat, x, y)
        return first, aims

    def _aimed(self, shard: Shard) -> tuple[Shard, Tensor]:
        return self.brief.task.aimed(self.runtime, shard)

    def _total(self) -> int | None:
        return self.source.size if self.rows is None else len(self.rows)

    def _race(self, number: int, shard: Shard, aims: Tensor) -> None:
        cost, ledger = self.model.cost, self.ledger
        x, y = shard.x.to(self.model.device), aims.to(self.model.device)
        before, expected = cost.passes, self._passes_per_input * len(x)

        def report(field: Field, finished: bool = False) -> None:
            if self.progress is not None:
                spent = cost.passes - before
                part = 1.0 if finished else spent / max(expected, 1.25 * spent)
                standing = (ledger.robust + int(field.alive.sum())) / (ledger.inputs + len(x))
                self.progress(Progress(ledger.inputs + part * len(x), self._total(), standing))

        field = Field(self.runtime, self.threat, x, y, derive(self.brief.seed, 2, number), report)
        if field.undefined.any():
            raise FeintError(
                f"The model returns NaN for input {int(shard.indices[field.undefined.cpu()][0])}; "
                "check its weights and its preprocessing."
            )
        pilot = self.findings[0] if self.findings else Findings()
        try:
            # Sorted data may begin with one hard class, so a pilot of one class decides nothing.
            if number == 0 and (len(shard.y.unique()) > 1 or len(x) == self._total()):
                self._misfit = self._near_chance(shard.y, field.predictions.cpu())
                if self._misfit:
                    self.cut_short = True
                    return
            self.findings.append(self.brief.search(field, pilot))
            report(field, finished=True)
        finally:
            white = self.brief.search.knowledge == "white"
            ledger.add(
                number, entry(shard, field, len(self.findings) > number, self._saving, white)
            )
        self._passes_per_input = cost.passes / ledger.inputs

    def check_tampering(self) -> None:
        """Scan and measure exposure on a sample of the audited inputs, at a cost of their own."""
        rows = np.arange(self.ledger.inputs) if self.rows is None else self.rows
        order = np.random.default_rng(self.brief.seed).permutation(rows)[:_TAMPERING_INPUTS]
        started, cost = time.perf_counter(), Cost()
        with seeded(derive(self.brief.seed, 3), self.model.device):
            given = self.source, order, self.threat.bounds, self.runtime.batches.size
            model = replace(self.runtime.exact.model, cost=cost, medium=None)
            self.tampering = check(model, lambda model: Subject(model, *given), self.threat)
        cost.seconds = time.perf_counter() - started

    def _near_chance(self, labels: Tensor, predictions: Tensor) -> str | None:
        return (
            near_chance(labels, predictions, self.runtime.outputs)
            if self.source.labelled and self.brief.task.goal.votes
            else None
        )

    def _doubts(self, labels: Tensor, predictions: Tensor) -> list[str]:
        if misfit := self._misfit or self._near_chance(labels, predictions):
            self.cut_short = True  # whatever was measured, it was not the model that was meant
            return [misfit]
        doubts = []
        if self.cut_short:
            doubts.append(f"The run was cut short after reaching {self.ledger.inputs:,} inputs.")
        if not self.ledger.robust:
            return doubts
        if self.brief.task.raced and (one := one_answer(labels, predictions, self.source.labelled)):
            doubts.append(one)
        if flat := sum(found.flat for found in self.findings):
            doubts.append(
                f"For {flat:,} surviving inputs no change moved the model's scores, so the search "
                "had nothing to follow; audit a model that returns unrounded scores, or give "
                "--knowledge labels."
            )
        if any(found.unbounded_failed for found in self.findings):
            doubts.append(
                "Even an attack with no bound on the change failed, so the search does not work "
                "on this model; audit it without the step that hides its gradients."
            )
        if any(found.still_falling for found in self.findings):
            doubts.append(
                "Inputs were still falling when the search ran out, so the true figure is probably "
                "lower; try --effort thorough, or a model with true gradients."
            )
        return doubts

    def result(self, settings: dict[str, Any], fail_under: float | None) -> Result:
        """What has been found so far."""
        ledger, files = self.ledger, self.source.files
        columns = ledger.columns()
        search = {
            "ran_on": self.runtime.path,
            "gradients": self.runtime.gradients,
            "draws": VOTES if self.runtime.random else 1,
            "batch_size": self.runtime.batches.size,
            "pilot": asdict(self.findings[0]) if self.findings else None,
            "shards_rerun_without_copy": sum(found.copy_strayed for found in self.findings),
            "fooled_by": dict(ledger.falls),
        }
        interrupted = self.cut_short and not self._misfit
        doubts = self._doubts(columns["labels"], columns["predictions"])
        given = self.brief.search.radii
        chosen = self.findings[0].radii if self.findings else []
        task, settings = self.brief.task, {**settings, "noise": self.brief.search.noisy}
        return Result(
            self.threat,
            {"task": task.name, "text": task.describe(), **task.record()},
            **columns,
            examples=ledger.examples,
            cost=self.model.cost,
            settings=settings,
            search=search,
            doubts=doubts,
            labelled=self.source.labelled or self.source.objects is not None,
            rate=self.source.rate,
            texts=ledger.texts,
            cut_short=self.cut_short,
            interrupted=interrupted,
            fail_under=fail_under,
            class_names=task.names,
            files=files and [files[index] for index in columns["indices"].tolist()],
            gallery=ledger.gallery,
            tampering=self.tampering,
            radii=given or chosen or round_radii(columns["sizes"], self.threat),
            radii_given=bool(given),
            saved=ledger.saved,
        )
