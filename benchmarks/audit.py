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
from typing import Any

import numpy as np
import torch

import feint
from benchmarks import networks, reference, versus
from benchmarks.cases import Outcome, main
from tests import truth

SMOOTH = ["mnist_wong_kolter", "cifar_cnn_a_adv", "cifar_oval_base_kw"]
SMOOTH += ["cifar_eran_convsmall_pgd", "cifar_resnet2b"]
ROUGH = ["mnist_fast_fgsm", "mnist_madry_tiny", "mnist_cnn_a_adv"]
L2_RADII = {
    "cifar_cnn_a_adv": 0.25,
    "cifar_oval_base_kw": 0.5,
    "mnist_cnn_a_adv": 1.25,
    "mnist_madry_tiny": 1.0,
}
#: Published lower bounds: the model, its data, and how many of those inputs are proven robust.
CERTIFIED = [
    ("mnist_wong_kolter", "mnist_test.npz", 9420),
    ("mnist_cnn_a_adv", "mnist_sdp_200.npz", 152),
    ("cifar_cnn_a_adv", "cifar10_sdp_200.npz", 97),
]


def _audit(*args: Any, **options: Any) -> feint.Result:
    return feint.audit(*args, **options, skip=["tampering"])


def _judge(match: versus.Match, fewer_passes: float, less_time: float) -> Outcome:
    ours, peer = match.feint, match.peer
    passes, seconds = peer.passes / ours.passes, peer.seconds / ours.seconds
    met = ours.robust <= peer.robust and passes >= fewer_passes and not seconds < less_time
    return met and match.miscount <= 0.05, (
        f"clean {match.clean}; robust {ours.robust} vs {peer.robust}; "
        f"passes {ours.passes:,} vs {peer.passes:,} = {passes:.0f}x; "
        f"seconds {ours.seconds:.2f} (first {match.first_seconds:.2f}) vs {peer.seconds:.0f} = "
        f"{seconds:.0f}x; {'rough' if match.rough else 'smooth'}; miscount {match.miscount:.1%}"
    )


def reference_model(name: str, norm: str, ratio: float) -> Outcome:
    zoo = reference.zoo()
    count, eps = (1000, zoo.EPS[name]) if norm == "linf" else (500, L2_RADII[name])
    data = reference.arrays(zoo.DATASET[name], count)
    return _judge(versus.play(name, zoo.load(name), data, eps, norm), ratio, ratio)


def held_out(name: str) -> Outcome:
    recipe = networks.RECIPES[name]
    match = versus.play(name, networks.trained(name), recipe.data("t10k", 1000), recipe.eps, "linf")
    ratio = 20 if match.rough else 150
    return _judge(match, ratio, ratio)


def gpu() -> Outcome:
    if not torch.cuda.is_available():
        raise reference.MissingError("no GPU")
    name, context = "cifar_resnet18", multiprocessing.get_context("spawn")
    x, y = networks.RECIPES[name].data("test", 1000)
    # Trained in another process, so that nothing here is warm when the clock starts.
    trainer = context.Process(target=networks.trained, args=(name, "cuda"))
    trainer.start()
    trainer.join()
    match = versus.play(name, networks.trained(name, "cuda"), (x.cuda(), y.cuda()), 8 / 255, "linf")
    return _judge(match, 0, 200)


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
    **{f"smooth {name}": partial(reference_model, name, "linf", 300) for name in SMOOTH},
    **{f"rough {name}": partial(reference_model, name, "linf", 50) for name in ROUGH},
    **{f"held-out {name}": partial(held_out, name) for name in networks.HELD_OUT},
    **{
        f"l2 {name} {eps}": partial(reference_model, name, "l2", 20)
        for name, eps in L2_RADII.items()
    },
    **{f"linear {norm}": partial(linear, norm) for norm in ("linf", "l2")},
    **{f"certified {case[0]}": partial(certified, *case) for case in CERTIFIED},
    "undefended resnet18": undefended,
    "memory": memory,
}


if __name__ == "__main__":
    sys.exit(main(CASES))
