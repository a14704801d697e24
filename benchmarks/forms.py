"""The same answer for any form of a model: `python -m benchmarks.forms [WORD ...]`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from statistics import median

from torch import nn

import feint
from benchmarks import networks, reference, subjects
from benchmarks.cases import Outcome, main
from benchmarks.versus import SEEDS, timed
from tests.disguises import DEFENCES, DISGUISES, PRECISIONS, Around


def _audit(model: object, data: reference.Data, eps: float, seed: int = 0) -> feint.Result:
    return feint.audit(model, data, eps=eps, seed=seed, skip=["tampering"], device="cpu")


def _reference(name: str, count: int) -> tuple[nn.Module, reference.Data, float]:
    zoo = reference.zoo()
    return zoo.load(name), reference.arrays(zoo.DATASET[name], count), zoo.EPS[name]


def disguises(name: str) -> Outcome:
    model, data, eps = _reference(name, 400)
    plain, shifts = _audit(model, data, eps).robust_accuracy, {}
    for kind, disguise in (DISGUISES | PRECISIONS).items():
        result = _audit(disguise(model), data, eps)
        settled = result.verdict == "measured"
        shifts[kind] = 100 * (result.robust_accuracy - plain) if settled else float("inf")
    odd = {kind: round(shift, 2) for kind, shift in shifts.items() if abs(shift) > 0.5 + 1e-9}
    return (
        not odd,
        f"{len(shifts)} disguises; shifts {min(shifts.values()):+.2f} to "
        f"{max(shifts.values()):+.2f} points {odd or ''}",
    )


def _undefended() -> nn.Module:
    layers = [
        (nn.Conv2d(a, b, 4, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 32), (32, 64))
    ]
    return nn.Sequential(*layers[0], *layers[1], nn.Flatten(), nn.Linear(64 * 64, 10))


def defences() -> Outcome:
    recipe = networks.Recipe(_undefended, networks.cifar, 0, subjects.plain, 600, augment=True)
    model, data = networks.trained("cifar_undefended", recipe=recipe), networks.cifar("test", 500)
    results = {name: _audit(Around(model, call), data, 8 / 255) for name, call in DEFENCES.items()}
    text = (
        f"{n} {r.clean_accuracy:.1%} clean, {r.robust_accuracy:.1%} robust"
        for n, r in results.items()
    )
    return all(result.robust_accuracy <= 0.01 for result in results.values()), "; ".join(text)


def onnx(name: str) -> Outcome:
    """Loading and checking the file count towards its time."""
    model, data, eps = _reference(name, 1000)
    runs = [
        [timed(partial(_audit, form, data, eps, seed)) for seed in SEEDS]
        for form in (model, reference.path(f"models/{name}.onnx"))
    ]
    twin, file = (median(int(result.robust.sum()) for result, _ in run) for run in runs)
    ratio = median(seconds for _, seconds in runs[1]) / median(seconds for _, seconds in runs[0])
    return abs(twin - file) <= 1 and ratio <= 1.5, f"robust {file} vs {twin}; {ratio:.2f}x the time"


CASES: dict[str, Callable[[], Outcome]] = {
    "defences": defences,
    **{
        f"{case.__name__} {name}": partial(case, name)
        for case in (onnx, disguises)
        for name in reference.MODELS
    },
}

if __name__ == "__main__":
    sys.exit(main(CASES))
