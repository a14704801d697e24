"""One audit in progress: its shards, raced in turn."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from feint.core.errors import FeintError
from feint.core.fitting import fitted, require_one_output
from feint.core.goal import Untargeted
from feint.core.model import Cost, Model
from feint.core.randomness import derive, seeded
from feint.core.result import Result
from feint.core.tampering import Tampering
from feint.core.threat import Threat
from feint.io.classes import Classes, name_classes
from feint.io.shards import Shard, labelled, shards
from feint.io.source import Rows, Source
from feint.jobs.ledger import Ledger, Progress
from feint.jobs.sanity import near_chance, one_answer
from feint.search import gradients
from feint.search.field import Field
from feint.search.plan import Effort
from feint.search.race import Findings, Race
from feint.search.runtime import VOTES, Runtime, meet, tune
from feint.stealth.checking import check
from feint.stealth.subject import Subject

#: The passes for each input that the progress bar expects until the first shard has been measured.
_USUAL_PASSES = 50
_TAMPERING_INPUTS = 2000


@dataclass
class Run:
    """One audit in progress."""

    model: Model
    threat: Threat
    source: Source
    rows: Rows | None
    classes: Classes
    effort: Effort
    seed: int
    ledger: Ledger
    progress: Callable[[Progress], None] | None
    cut_short: bool = False
    tampering: Tampering | None = None
    #: One for each finished shard. The first is the pilot.
    findings: list[Findings] = field(default_factory=list)
    runtime: Runtime = field(init=False)
    class_names: Sequence[str] | None = None
    #: Why the clean accuracy is near chance, if it is.
    _misfit: str | None = None
    _count: int = 0
    _folders: list[int] | None = None
    _passes_per_input: float = _USUAL_PASSES

    def _shards(self) -> Iterator[Shard]:
        return shards(self.source, self.rows, self.threat.bounds, self.model.point_dtype)

    def search(self, batch_size: int | None, fast: bool) -> None:
        """Check what can be checked in advance, then race each shard in turn."""
        stream, device = self._shards(), self.model.device
        first = next(stream)
        self.threat.check_radius(first.x.shape[1:])
        with seeded(derive(self.seed, 0), device):
            self.model = fitted(self.model, first.x, first.y if self.source.labelled else None)
            require_one_output(self.model, self.source.labelled)
            self.runtime, self._count, footprint = meet(
                self.model, Untargeted(), first.x, batch_size
            )
            self.class_names, self._folders = name_classes(self.classes, self.source, self._count)
            if self.source.cheap and self.source.labelled and len(first.x) != self._total():
                for shard in self._shards():
                    self._labelled(shard)
            _, x, y = self._labelled(first)
            gradients.choose(self.runtime, self.threat, x, y)
            tune(self.runtime, self.threat, x, y, footprint, fast)
        stream = chain(iter([first]), stream)
        del first, x
        for number, shard in enumerate(stream):
            with seeded(derive(self.seed, 1, number), device):
                self._race(number, self._labelled(shard))
            if self.cut_short:
                return

    def _labelled(self, shard: Shard) -> Shard:
        if not self.source.labelled:
            outputs, _ = self.runtime.judge(shard.x.to(self.model.device))
            return shard._replace(y=outputs.argmax(1).cpu())
        values = self.classes.names if self.classes.by_value else ()
        return labelled(shard, self._folders, self._count, values)

    def _total(self) -> int | None:
        return self.source.size if self.rows is None else len(self.rows)

    def _race(self, number: int, shard: Shard) -> None:
        cost, ledger = self.model.cost, self.ledger
        x, y = shard.x.to(self.model.device), shard.y.to(self.model.device)
        before, expected = cost.passes, self._passes_per_input * len(x)

        def report(field: Field, finished: bool = False) -> None:
            if self.progress is not None:
                spent = cost.passes - before
                part = 1.0 if finished else spent / max(expected, 1.25 * spent)
                standing = (ledger.robust + int(field.alive.sum())) / (ledger.inputs + len(x))
                self.progress(Progress(ledger.inputs + part * len(x), self._total(), standing))

        field = Field(self.runtime, self.threat, x, y, derive(self.seed, 2, number), report)
        if field.undefined.any():
            raise FeintError(
                f"The model returns NaN for input {int(shard.indices[field.undefined.cpu()][0])}; "
                "check its weights and its preprocessing."
            )
        pilot = self.findings[0] if self.findings else Findings()
        try:
            # Sorted data may begin with one hard class, so a pilot of one class decides nothing.
            if number == 0 and (len(y.unique()) > 1 or len(x) == self._total()):
                self._misfit = near_chance(y.cpu(), field.predictions.cpu(), self._count)
                if self._misfit:
                    self.cut_short = True
                    return
            field.try_noise()
            self.findings.append(Race(field, self.effort, pilot).run())
            report(field, finished=True)
        finally:
            ledger.add(number, shard.indices, field, finished=len(self.findings) > number)
        self._passes_per_input = cost.passes / ledger.inputs

    def check_tampering(self) -> None:
        """Scan and measure exposure on a sample of the audited inputs, at a cost of their own."""
        rows = np.arange(self.ledger.inputs) if self.rows is None else self.rows
        order = np.random.default_rng(self.seed).permutation(rows)[:_TAMPERING_INPUTS]
        started, cost = time.perf_counter(), Cost()
        with seeded(derive(self.seed, 3), self.model.device):
            given = self.source, order, self.threat.bounds, self.runtime.batches.size
            model = replace(self.model, cost=cost)
            self.tampering = check(model, lambda model: Subject(model, *given), self.threat)
        cost.seconds = time.perf_counter() - started

    def _doubts(self, labels: Tensor, predictions: Tensor) -> list[str]:
        if misfit := self._misfit or near_chance(labels, predictions, self._count):
            self.cut_short = True  # whatever was measured, it was not the model that was meant
            return [misfit]
        doubts = []
        if self.cut_short:
            doubts.append(f"The run was cut short after reaching {self.ledger.inputs:,} inputs.")
        if not self.ledger.robust:
            return doubts
        if one := one_answer(labels, predictions, self.source.labelled):
            doubts.append(one)
        if flat := sum(found.flat for found in self.findings):
            doubts.append(
                f"For {flat:,} surviving inputs no change moved the model's scores, so the search "
                "had nothing to follow; audit a model that returns unrounded scores."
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
        doubts = self._doubts(columns["labels"], columns["predictions"])
        return Result(
            self.threat,
            **columns,
            examples=ledger.examples,
            cost=self.model.cost,
            settings=settings,
            search=search,
            doubts=doubts,
            labelled=self.source.labelled,
            cut_short=self.cut_short,
            fail_under=fail_under,
            class_names=self.class_names,
            files=files and [files[index] for index in columns["indices"].tolist()],
            gallery=ledger.gallery,
            tampering=self.tampering,
        )
