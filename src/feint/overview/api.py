"""`feint.review`, which is `feint report`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feint.errors import FeintError
from feint.options import OutputOptions, PathLike
from feint.overview.answers import QUESTIONS, Answer, answers_of
from feint.overview.gaps import gaps_in
from feint.overview.result import Review
from feint.overview.runs import matched_by_name, read_run, reading
from feint.report.output import write_report
from feint.report.repeat import repeat_text
from feint.runs.folder import RunFolder


def review(
    runs: PathLike | Sequence[PathLike], *, out: PathLike | None = None, overwrite: bool = False
) -> Review:
    """Put several stored runs of one model on one page, with what they did not test.

    It needs neither the model nor its data, and so does not verify the runs. Their folders may
    come from a stranger: no code or path that they name is opened.

    Args:
        runs: Folders that `out` wrote, of any command but the demo.
        out: Where to write `report.html` and `report.json`.
        overwrite: Replace Feint's own files there.
    """
    output, folders = OutputOptions.of(locals()), _folders(runs)
    stored = [read_run(folder) for folder in folders]
    by_name = matched_by_name(stored)
    answers: list[Answer] = []
    for run in stored:
        with reading(run.path):
            answers += answers_of(run)
    answers = _without_repeats(sorted(answers, key=lambda one: [*QUESTIONS].index(one.question)))
    found = Review(stored, answers, gaps_in(answers), by_name)
    if output.out is not None:
        reads = [folder / "report.json" for folder in folders]
        call = repeat_text(review, {"runs": runs, "out": out, "overwrite": overwrite})
        with RunFolder(output.out, output.overwrite, inputs=reads) as folder:
            write_report(folder, "Feint report", found.sections(), found.record(), call)
    return found


def _folders(runs: PathLike | Sequence[PathLike]) -> list[Path]:
    """Each folder once, in the order given."""
    named: list[Any] = [*runs] if isinstance(runs, list | tuple) else [runs]
    if not named or not all(isinstance(one, str | os.PathLike) for one in named):
        raise FeintError("A review is made from run folders; give one or more that --out wrote.")
    return [*{path.resolve(): path for path in (Path(one).expanduser() for one in named)}.values()]


def _without_repeats(answers: Sequence[Answer]) -> list[Answer]:
    """Every audit may hold a scan. Of the clean ones one is enough, and a scan's own run first."""
    scans = [one for one in answers if one.question == "scan" and one.verdict == "pass"]
    own = [one for one in scans if one.run.command == "stealth scan"]
    spare = {id(one) for one in scans} - {id(one) for one in own or scans[:1]}
    return [one for one in answers if id(one) not in spare]
