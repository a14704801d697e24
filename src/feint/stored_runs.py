"""`load_run`, `verify` and `compare`, which hand each kind of run to the feature that made it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from feint.corruptions.compare import compare_stress
from feint.corruptions.result import StressResult
from feint.corruptions.storage import load_stress
from feint.corruptions.verify import verify_stress
from feint.errors import FeintError
from feint.evaluation import storage
from feint.evaluation.compare import compare as compare_audits
from feint.evaluation.evidence import Comparison, Verification
from feint.evaluation.result import Result
from feint.evaluation.storage import StoredRun
from feint.evaluation.verify import verify_run
from feint.options import PathLike


def _is_stress(run: Result | StressResult | PathLike) -> bool:
    if isinstance(run, Result | StressResult):
        return isinstance(run, StressResult)
    return storage.read_report(Path(run).expanduser())["command"] == "stress"


def load_run(path: PathLike) -> Result | StressResult | StoredRun:
    """Open a run folder.

    An audit or an attack gives a `Result`, a stress test a `StressResult`, and any other
    run its report.
    """
    return load_stress(path) if _is_stress(path) else storage.load_run(path)


def verify(
    run: PathLike,
    model: Any,
    data: Any = None,
    *,
    tokenizer: Any = None,
    weights: PathLike | None = None,
    label: str | None = None,
    device: str | torch.device | None = None,
    trust: bool = False,
) -> Verification:
    """Check that a run was made with this model and data, and that its verdict and page follow.

    The answer is true if all that was checked holds. Its `unchecked` lists what could not be.
    The folder may come from a stranger: no code or path that it names is ever opened.
    A language model's scan takes the same text, if it read any, and the same `tokenizer`.
    """
    given = {"model": model, "data": data, "weights": weights, "label": label}
    given |= {"device": device, "trust": trust}
    if storage.read_report(Path(run).expanduser()).get("language"):
        given["tokenizer"] = tokenizer
    elif data is None:
        raise FeintError(f"The run in {run} was made with data; give the same after the model.")
    elif tokenizer is not None:
        raise FeintError("--tokenizer is for language models alone; leave it out.")
    return (verify_stress if _is_stress(run) else verify_run)(Path(run).expanduser(), given)


def compare(
    old: Result | StressResult | PathLike, new: Result | StressResult | PathLike
) -> Comparison:
    """The paired change between two audits, or two stress tests, of the same inputs.

    Each is a result or a run folder.
    """
    runs: Any = old, new
    if _is_stress(old) != _is_stress(new):
        raise FeintError("Only one of the runs is a stress test; give two of the same kind.")
    return compare_stress(*map(load_stress, runs)) if _is_stress(old) else compare_audits(*runs)
