"""Tree ensembles: against an independent integer program, beside Veritas, and ten times larger.

`python -m benchmarks.trees [WORD ...]`. Times are processor seconds.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from sklearn import datasets
from sklearn.ensemble import RandomForestClassifier

import feint
from benchmarks import cases, reference, tree_programs
from benchmarks.cases import Outcome

T = TypeVar("T")
#: The rows that are audited, those that the integer program gets, and Veritas's seconds for each.
_ROWS, _SAMPLE, _PATIENCE = 300, 40, 2.0
#: Sums of votes that differ by less are a tie.
_TIE = 1e-6


def _package(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise reference.MissingError(f"it needs the module {name}") from None


def _xgboost(rounds: int, depth: int) -> Any:
    make = _package("xgboost").XGBClassifier
    return make(n_estimators=rounds, max_depth=depth, learning_rate=0.1, n_jobs=1)


def _lightgbm(rounds: int) -> Any:
    return _package("lightgbm").LGBMClassifier(n_estimators=rounds, n_jobs=1, verbose=-1)


def _generated(count: int = 6000, columns: int = 30, classes: int = 2, seed: int = 0) -> Any:
    options = {"n_informative": columns // 2, "flip_y": 0.02, "random_state": seed}
    return datasets.make_classification(count, columns, n_classes=classes, **options)


def _threes_and_eights() -> Any:
    x, y = reference.arrays("mnist_test.npz")
    kept = (y == 3) | (y == 8)
    return x[kept].flatten(1).numpy(), (y[kept] == 8).long().numpy()


#: Each has a model, data of which the last rows are audited, and a radius in standard deviations.
SUBJECTS: dict[str, tuple[Callable[[], Any], Callable[[], Any], float]] = {
    "xgboost": (partial(_xgboost, 300, 6), _generated, 0.15),
    "forest": (partial(RandomForestClassifier, random_state=0), _generated, 0.15),
    "cancer": (partial(_lightgbm, 200), partial(datasets.load_breast_cancer, return_X_y=True), 0.3),
    "digits": (partial(_xgboost, 50, 4), partial(datasets.load_digits, return_X_y=True), 0.2),
    "mnist": (partial(_lightgbm, 200), _threes_and_eights, 0.05),
    "three classes": (
        partial(RandomForestClassifier, 50, max_depth=8, random_state=0),
        partial(_generated, 4000, 20, 3, seed=2),
        0.1,
    ),
}


class Subject(NamedTuple):
    model: Any
    x: np.ndarray
    y: np.ndarray
    radii: np.ndarray

    @classmethod
    def named(cls, name: str) -> Subject:
        make, load, radius = SUBJECTS[name]
        x, y = load()
        x = x.astype(np.float32)
        model, rows = make().fit(x[:-_ROWS], y[:-_ROWS]), x[-_ROWS:].astype(float)
        return cls(model, rows, y[-_ROWS:], radius * rows.std(0))

    def audit(self, **options: Any) -> feint.Result:
        table = pd.DataFrame(self.x).add_prefix("f")
        eps = dict(zip(table, self.radii.tolist(), strict=True))
        return feint.audit(self.model, (table, self.y), eps=eps, **options)

    def box(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        return self.x[row] - self.radii, self.x[row] + self.radii

    def rivals(self, row: int) -> list[int]:
        return [one for one in range(len(self.model.classes_)) if one != self.y[row]]


def _spent(work: Callable[[], T]) -> tuple[T, float]:
    started = time.process_time()
    return work(), time.process_time() - started


def integer_program(name: str) -> Outcome:
    """Half of the sample is from the rows that are proved, and half from those that are fooled."""
    subject, random = Subject.named(name), np.random.default_rng(0)
    result, trees = subject.audit(), tree_programs.dumped(subject.model, subject.x[0])
    kinds = (random.permutation(np.flatnonzero(one)) for one in (result.proved, result.fooled))
    rows = np.concatenate([one[: _SAMPLE // 2] for one in kinds])
    lost = [
        any(
            tree_programs.can_lose(trees, *subject.box(row), subject.y[row], rival)
            for rival in subject.rivals(row)
        )
        for row in rows
    ]
    same = int((result.fooled.numpy()[rows] == lost).sum())
    return same == len(rows), f"{same} of {len(rows)} rows agree, of which {sum(lost)} are fooled"


def _veritas_row(subject: Subject, sums: dict[tuple[int, int], Any], row: int) -> str:
    """With the settings of its own robustness search, at one radius."""
    veritas, own, (low, high) = _package("veritas"), subject.y[row], subject.box(row)
    box = [veritas.Interval(a, b) for a, b in zip(low, np.nextafter(high, np.inf), strict=True)]
    deadline, verdict = time.process_time() + _PATIENCE, "proved"
    for rival in subject.rivals(row):
        config = veritas.Config(veritas.HeuristicType.MAX_OUTPUT)
        config.ignore_state_when_worse_than = level = -_TIE if rival < own else _TIE
        config.stop_when_optimal, config.stop_when_num_solutions_exceeds = True, 1
        config.max_focal_size, config.focal_eps = 1000, 0.2
        search = config.get_search(sums[rival, own].prune(box), box)
        reason = search.steps(100)
        while reason == veritas.StopReason.NONE and time.process_time() < deadline:
            reason = search.steps(100)
        if search.num_solutions() and search.get_solution(0).output > level:
            return "fooled"
        if reason in (veritas.StopReason.NONE, veritas.StopReason.OUT_OF_MEMORY):
            verdict = "undecided"
    return verdict


def _veritas_sums(model: Any) -> dict[tuple[int, int], Any]:
    """For each two classes, the trees of the first's lead over the second."""
    with contextlib.redirect_stdout(io.StringIO()):
        trees, count = _package("veritas").get_addtree(model), len(model.classes_)
    if count == 2:
        return {(1, 0): trees, (0, 1): trees.negate_leaf_values()}
    pairs = [(a, b) for a in range(count) for b in range(count) if a != b]
    return {pair: trees.contrast_classes(*pair) for pair in pairs}


def beside_veritas(name: str) -> Outcome:
    """Both have their imports done, and both read the model within their time."""
    subject = Subject.named(name)
    _package("veritas"), _package("highspy"), subject.audit(limit=2)
    result, ours = _spent(subject.audit)
    sums, reading = _spent(partial(_veritas_sums, subject.model))
    rows = np.flatnonzero(result.clean)
    said, searching = _spent(lambda: np.array([_veritas_row(subject, sums, row) for row in rows]))
    proved, fooled = result.proved.numpy()[rows], result.fooled.numpy()[rows]
    against = int((proved & (said == "fooled") | fooled & (said == "proved")).sum())
    left, their_left = int(result.unsettled.sum()), int((said == "undecided").sum())
    text = (
        f"{proved.sum()} proved, {left} undecided, {ours:.2f} s; Veritas {(said == 'proved').sum()}"
        f", {their_left}, {reading:.2f} s to read and {searching:.2f} s; {against} contradictions"
    )
    return 2 * ours <= reading + searching and left <= their_left and not against, text


class Run(NamedTuple):
    seconds: float
    #: The peak memory in MB after an audit of two of the file's rows, and after that of all.
    reading: float
    memory: float
    reports: int
    proved: list[bool]
    undecided: int


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def _sized(model: Any, file: str, out: str, stop: float) -> Run:
    """An audit that is interrupted after so many rows."""
    torch.set_num_threads(1)
    shown = list[float]()

    def progress(now: Any) -> None:
        shown.append(now.done)
        if now.done > stop:
            raise KeyboardInterrupt

    audit = partial(feint.audit, model, file, eps="0.15sd", progress=progress)
    audit(limit=2)
    reading, (result, seconds) = _peak(), _spent(partial(audit, out=out))
    flags = result.proved.tolist(), int(result.unsettled.sum())
    return Run(seconds, reading, _peak(), len(shown), *flags)


def growth() -> Outcome:
    x, y = _generated(106_000)
    model = _xgboost(300, 6).fit(x[-6000:].astype(np.float32), y[-6000:])
    table = pd.DataFrame(x).add_prefix("f").assign(label=y)
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as home, context.Pool(1, maxtasksperchild=1) as pool:
        for count in (10_000, 100_000):
            table[:count].to_csv(f"{home}/{count}.csv", index=False, float_format="%.7g")
        runs = (10_000, "a", np.inf), (100_000, "b", np.inf), (10_000, "c", 5000)
        small, large, _, rest = (
            pool.apply(_sized, (model, f"{home}/{count}.csv", f"{home}/{out}", stop))
            for count, out, stop in (*runs, (10_000, "c", np.inf))
        )
    times, memory = large.seconds / small.seconds, large.memory / small.memory
    resumed = rest.proved == small.proved and rest.seconds < small.seconds
    text = (
        f"{small.seconds:.1f} s and {large.seconds:.1f} s ({times:.1f}×); {small.memory:.0f} and "
        f"{large.memory:.0f} MB, or {large.reading:.0f} just to read the file; {large.undecided} "
        f"undecided; {large.reports} reports of progress; stopped half-way, it ends in "
        f"{rest.seconds:.1f} s with {'the same' if rest.proved == small.proved else 'other'} proofs"
    )
    return times <= 11 and memory <= 1.5 and resumed, text


CASES = {
    **{f"integer program, {name}": partial(integer_program, name) for name in SUBJECTS},
    **{f"veritas, {name}": partial(beside_veritas, name) for name in SUBJECTS},
    "growth": growth,
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
