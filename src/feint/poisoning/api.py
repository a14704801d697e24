"""The poisoning functions: could bad training data hijack the model, and is there any?"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from feint.models.load import named_function
from feint.options import DrillOptions, OutputOptions, PathLike, Poison, Progress
from feint.parsing import Numbers
from feint.poisoning import report
from feint.poisoning.ranking import rows_of, screen_of
from feint.poisoning.result import Drill, Screen
from feint.poisoning.simulation import Train, drill_on
from feint.report.repeat import with_repeat
from feint.stealth.job import Finished, start
from feint.training_data import prepared

#: The most suspect inputs that the screen's report shows.
_SHOWN = 48


def drill(
    model: Any,
    data: Any,
    *,
    attacks: str | Sequence[Poison] = DrillOptions.attacks,  # type: ignore[assignment]
    shares: str | float | Sequence[float | str] = DrillOptions.shares,
    target: int | str | None = None,
    train: Train | str | None = None,
    epochs: float | None = None,
    limit: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    weights: PathLike | None = None,
    classes: PathLike | Sequence[str] | None = None,
    size: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    normalised: Any = None,
    perturb: str | Sequence[str] | None = None,
    label: str | None = None,
    device: str | torch.device | None = None,
    trust: bool = False,
    progress: Callable[[Progress], None] | None = None,
) -> Drill:
    """Train copies of the model on poisoned copies of the data, beside a clean control.

    Args:
        attacks: Any of `"flip"`, `"patch"`, `"blend"` and `"clean-label"`; by default all.
        shares: The shares of the training inputs to poison; by default 1% and 5%.
        target: The backdoors' class; by default the first.
        train: Your own `train(model, x, y)`, which gets a fresh copy of the model; or its name.
        epochs: For Feint's own training.
        seed: Fixes the split, the poison and the training.

    The other arguments are those of `feint.audit`.
    """
    return run_drill(**with_repeat(drill, locals())).value


def run_drill(**given: Any) -> Finished[Drill]:
    """`drill`, with its report."""
    options, progress = DrillOptions.of(given), OutputOptions.of(given).progress
    with start(given) as job:
        if isinstance(options.train, str):
            options = replace(options, train=named_function(options.train))
        inputs, limit, seed = job.inputs, job.sample.limit, job.sample.seed
        data = prepared(job.subject.model, inputs.source, inputs.loaded.classes, None, limit, seed)
        found = drill_on(data, options, seed, progress or (lambda _: None))
        return job.finish("poison drill", found, found.sections()[0], found.record())


def screen(
    model: Any,
    data: Any,
    *,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    weights: PathLike | None = None,
    classes: PathLike | Sequence[str] | None = None,
    size: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    normalised: Any = None,
    perturb: str | Sequence[str] | None = None,
    label: str | None = None,
    device: str | torch.device | None = None,
    trust: bool = False,
) -> Screen:
    """Look for backdoors and flipped labels in the data that the model was trained on.

    It knows nothing of the poison, and changes nothing. `.keep` lists the inputs to train on.

    The other arguments are those of `feint.audit`.
    """
    return run_screen(**with_repeat(screen, locals())).value


def run_screen(**given: Any) -> Finished[Screen]:
    """`screen`, with its report."""
    with start(given, ["suspects.csv", "keep.txt"]) as job:
        found, files = screen_of(job.subject, job.inputs.loaded.classes), job.inputs.source.files
        found = replace(
            found, files=files, most_suspect=rows_of(job.subject, found.ranking[:_SHOWN])
        )
        if job.folder is not None:
            job.folder.write("suspects.csv", report.suspects(found))
            kept = (files[at] if files else str(at) for at in found.keep.tolist())
            job.folder.write("keep.txt", "".join(f"{line}\n" for line in kept))
        return job.finish("poison screen", found, found.sections()[0], found.record())
