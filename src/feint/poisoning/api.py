"""The poisoning commands, from files to a report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from feint.evaluation.accumulator import Progress
from feint.models.load import named_function
from feint.poisoning import report
from feint.poisoning.ranking import rows_of, screen_of
from feint.poisoning.simulation import DrillOptions, drill_on
from feint.report.output import Outcome
from feint.stealth.job import Request, start
from feint.training_data import prepared

_SHOWN = 48


def drill(
    request: Request, design: DrillOptions, train: str | None, progress: Callable[[Progress], None]
) -> Outcome:
    """Could bad training data hijack the model?"""
    with start(request) as job:
        design = replace(design, train=named_function(train) if train else None)
        opened, limit = job.opened, request.limit
        given = prepared(
            job.subject.model, opened.source, opened.loaded.classes, None, limit, request.seed
        )
        found = drill_on(given, design, lambda done, total: progress(Progress(done, total)))
        return job.finish("poison drill", found.sections()[0], found.record())


def screen(request: Request) -> Outcome:
    """Is there any?"""
    with start(request, ["suspects.csv", "keep.txt"]) as job:
        found, files = screen_of(job.subject, job.opened.loaded.classes), job.opened.source.files
        found.files = files
        if job.folder is not None:
            job.folder.write("suspects.csv", report.suspects(found))
            kept = (files[at] if files else str(at) for at in found.keep.tolist())
            job.folder.write("keep.txt", "".join(f"{line}\n" for line in kept))
        found.most_suspect = rows_of(job.subject, found.ranking[:_SHOWN])
        return job.finish("poison screen", found.sections()[0], found.record())
