"""The audit's targets: `python -m benchmarks.audit [WORD ...]`."""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import feint
from benchmarks import networks, reference, rivals, versus
from benchmarks.cases import Outcome, main
from tests import truth

#: Published lower bounds: the model, its data, and how many of those inputs are proven robust.
CERTIFIED = [
    ("mnist_wong_kolter", "mnist_test.npz", 9420),
    ("mnist_cnn_a_adv", "mnist_sdp_200.npz", 152),
    ("cifar_cnn_a_adv", "cifar10_sdp_200.npz", 97),
]


def _audit(*args: Any, **options: Any) -> feint.Result:
    return feint.audit(*args, **options, skip=["tampering"])


def gpu() -> Outcome:
    if not torch.cuda.is_available():
        raise reference.MissingError("no GPU")
    name, context = "cifar_resnet18", multiprocessing.get_context("spawn")
    x, y = networks.RECIPES[name].data("test", 1000)
    # Trained in another process, so that nothing here is warm when the clock starts.
    trainer = context.Process(target=networks.trained, args=(name, "cuda"))
    trainer.start()
    trainer.join()
    model, data = networks.trained(name, "cuda").requires_grad_(False), (x.cuda(), y.cuda())
    runs = [versus.timed(partial(_audit, model, data, eps=8 / 255, seed=s)) for s in versus.SEEDS]
    robust, ours = median(int(r.robust.sum()) for r, _ in runs), median(s for _, s in runs)
    (peer, _), seconds = versus.timed(partial(rivals.autoattack, model, data, 8 / 255, "linf"))
    text = f"robust {robust} vs {int(peer.sum())}; {ours:.2f} s vs {seconds:.0f} s"
    return robust <= peer.sum() and seconds >= 100 * ours, text


def counted() -> Outcome:
    """`result.cost` beside a count that is taken outside Feint."""
    zoo, name = reference.zoo(), "mnist_cnn_a_adv"
    model, data = versus.Counted(zoo.load(name)), reference.arrays(zoo.DATASET[name], 400)
    passes = _audit(model, data, eps=zoo.EPS[name], fast=False).cost.passes
    return abs(passes / model.passes - 1) <= 0.01, f"{passes:,} against {model.passes:,}"


def linear(norm: str) -> Outcome:
    found, exact = [], []
    for classes, shape, eps in [(2, (30,), 0.1), (10, (3, 16, 16), 0.003), (1000, (64,), 0.005)]:
        model, x, y = truth.linear_problem(classes, shape, 300, seed=classes)
        eps *= x[0].numel() ** 0.5 if norm == "l2" else 1
        found.append(int(_audit(model, (x, y), eps=eps, norm=norm).robust.sum()))
        exact.append(int((truth.worst_margins(model, x, y, eps, norm) > 0).sum()))
    return found == exact, f"2, 10 and 1,000 classes: robust {found}, closed form {exact}"


def undefended() -> Outcome:
    result = _audit("timm:resnet18.a1_in1k", reference.path("imagenet"), eps=4 / 255)
    robust, passes = int(result.robust.sum()), result.cost.passes / len(result)
    text = f"clean {int(result.clean.sum())} of {len(result)}; robust {robust}"
    return robust == 0 and passes <= 40, f"{text}; {passes:.1f} passes an input"


def certified(name: str, data: str, proven: int) -> Outcome:
    zoo = reference.zoo()
    result = _audit(zoo.load(name), reference.path(data), eps=zoo.EPS[name])
    robust = int(result.robust.sum())
    return robust >= proven, f"robust {robust} of {len(result)}; certified {proven}"


def memory() -> Outcome:
    """Peak memory of the command, on an undefended model so that every input has an example."""
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        for count in (10_000, 100_000):
            file = Path(scratch, f"{count}.npz")
            # Written by another process, since a child's peak starts from its parent's.
            writer = multiprocessing.get_context("spawn").Process(target=_tile, args=(file, count))
            writer.start()
            writer.join()
            model = f"{reference.path('zoo.py')}:cifar_cnn_a_adv"
            command = [sys.executable, "-m", "feint", "audit", model, str(file), "--eps", "32/255"]
            command += [
                "--skip",
                "tampering",
                "--device",
                "cpu",
                "--out",
                str(file.with_suffix("")),
            ]
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            peaks.append(usage.ru_maxrss / 1024 if status == 0 else float("nan"))
    ratio = peaks[1] / peaks[0]
    return (
        ratio <= 1.2,
        f"10,000 and 100,000 inputs: {peaks[0]:.0f} and {peaks[1]:.0f} MB = {ratio:.2f}x",
    )


def _tile(file: Path, count: int) -> None:
    with np.load(reference.path("cifar10_test_1000.npz")) as data:
        np.savez(file, **{key: np.concatenate([data[key]] * (count // 1000)) for key in "xy"})


CASES: dict[str, Callable[[], Outcome]] = {
    "gpu cifar_resnet18": gpu,
    "counted passes": counted,
    **{f"linear {norm}": partial(linear, norm) for norm in ("linf", "l2")},
    **{f"certified {case[0]}": partial(certified, *case) for case in CERTIFIED},
    "undefended resnet18": undefended,
    "memory": memory,
}


if __name__ == "__main__":
    sys.exit(main(CASES))
