"""The stress test: how accurate is a model under everyday changes to its pictures?"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from feint import parsing
from feint.corruptions.request import StressRequest
from feint.corruptions.result import StressResult
from feint.corruptions.runner import run_stress
from feint.options import Fill, PathLike, Progress, Range, TaskName, Thresholds
from feint.report.repeat import repeat_text
from feint.tasks.regression import Regression


def stress(
    model: Any,
    data: Any,
    *,
    change: str | Sequence[str] | None = None,
    fill: Fill | None = None,
    fail_under: float | str | None = None,
    task: TaskName | None = None,
    threshold: Thresholds | None = None,
    fmr: float | str | None = None,
    ignore: int | Literal["none"] | None = None,
    top_k: int = 1,
    tolerance: float | str | None = None,
    logit: bool = False,
    limit: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    weights: PathLike | None = None,
    classes: PathLike | Sequence[str] | None = None,
    size: int | None = None,
    input_range: Range | None = None,
    mean: parsing.Numbers | None = None,
    std: parsing.Numbers | None = None,
    normalised: Any = None,
    label: str | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    fast: bool = True,
    workers: int | None = None,
    ray: str | None = None,
    trust: bool = False,
    name: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> StressResult:
    """Measure accuracy under blur, fog, noise, rotation and other changes, each at five strengths.

    The arguments that are not listed here are those of `feint.audit`.

    Args:
        model: Any model of pictures that `feint.audit` takes. It needs no gradients, and may give
            only labels.
        data: Pictures, in any form that `feint.audit` takes. Without labels, the test measures
            stability: how often the model keeps its own answer.
        change: The names of the changes to try, such as `["fog", "rotate"]`. By default all.
        fill: What comes in at the borders of a picture that is moved; black by default.
        fail_under: The least accuracy that passes, in percent, for every change at its middle
            strength.
        seed: Fixes the sample, and each picture's noise, direction and covered place.
        out: A folder for the report. A run that was cut short goes on from there.
        fast: Run on a checked, quicker copy, and leave only close calls to the model itself.

    Returns:
        The result. After Ctrl-C it holds the pictures that were finished, and its verdict is
        "inconclusive".

    Raises:
        FeintError: For bad input, with the cause and the fix.
    """
    given = dict(locals(), task=task or (None if tolerance is None else Regression.name))
    repeat = repeat_text(stress, {**given, "task": task})
    return run_stress(model, data, StressRequest.of(given), repeat)
