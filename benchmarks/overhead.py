"""Each job's time beside that of the bare passes which it made, and how quickly help comes.

Jobs with a peer are set beside it in the other benchmarks. Here loading and the report count too.
"""

from __future__ import annotations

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
from torch import Tensor, nn

import feint
from benchmarks import cases, networks, reference
from benchmarks.cases import Outcome
from benchmarks.versus import timed

#: A small job and a large one, on networks that nothing here was tuned to.
SIZES = {"small": ("fashion_prelu_fgsm", 200), "large": ("fashion_residual_trades", 4000)}


def _per_pass(model: nn.Module, x: Tensor) -> tuple[float, float]:
    """The seconds of a forward and of a backward pass of the plain model, in a batch of 128."""

    def both() -> None:
        points = x[:128].clone().requires_grad_()
        torch.autograd.grad(model(points).sum(), points)

    with torch.no_grad():
        forward = min(timed(lambda: model(x[:128]))[1] for _ in range(5))
    return forward / 128, (min(timed(both)[1] for _ in range(5)) - forward) / 128


#: Settings that give each named method a like amount of work.
_METHODS: dict[str, dict[str, Any]] = {
    **{name: {"eps": 0.08} for name in ("fgsm", "bim", "pgd", "mifgsm")},
    "apgd": {"eps": 0.08, "steps": 30},
    **{name: {"steps": 30} for name in ("deepfool", "ddn", "fmn", "sigma_zero")},
    "carlini_wagner": {"steps": 20, "searches": 2},
    "jsma": {"eps": 20},
    "smallest": {"effort": "quick"},
    **{name: {"eps": 0.08, "queries": 100} for name in ("square", "rays", "hop_skip_jump")},
    "surrogate": {"eps": 0.08},
}


def _jobs(
    model: nn.Module, file: Path, data: reference.Data, out: Path
) -> dict[str, tuple[Callable[[], object], str | None]]:
    """Each job in Python, and as a command if it has one."""
    (x, y), stealth, steps = data, feint.stealth, len(data[0]) // 10
    audit, given, bare = (
        partial(feint.audit, model, file),
        f"net.py:build {file}",
        "--skip tampering",
    )
    half, methods = len(x) // 2, _METHODS | {"transfer": {"eps": 0.08, "surrogates": model}}
    return {
        "audit": (
            partial(audit, eps=0.08, out=out, overwrite=True),
            f"audit {given} --eps 0.08 --out run --overwrite",
        ),
        "verify": (partial(feint.verify, out, model, file), f"verify run {given}"),
        "compare": (partial(feint.compare, out, out), "compare run run"),
        "load_run": (partial(feint.load_run, out), None),
        "curve": (partial(audit, skip=["tampering"]), f"audit {given} {bare}"),
        "attack": (
            partial(audit, eps=0.08, method="pgd", skip=["tampering"]),
            f"attack {given} --eps 0.08 --method pgd",
        ),
        "patch": (
            partial(feint.patch, model, file, target=0, area=0.1, steps=steps),
            f"patch {given} --target 0 --area 0.1 --steps {steps}",
        ),
        "harden": (
            partial(feint.hardening, model, file, eps=0.08, epochs=2),
            f"harden {given} --eps 0.08 --epochs 2",
        ),
        "loss": (
            lambda: [
                feint.defences.adversarial_loss(model, *part, eps=0.08)
                for part in zip(x.split(128), y.split(128), strict=True)
            ],
            None,
        ),
        "plant": (
            partial(stealth.plant, model, x[1:half], trigger=x[0], target=3),
            f"stealth plant {given} --trigger 0 --target 3",
        ),
        "scan": (partial(stealth.scan, model, x), f"stealth scan {given}"),
        "exposure": (partial(stealth.exposure, model, x), f"stealth exposure {given}"),
        "repair": (partial(stealth.repair, model, x), f"stealth repair {given} --out repaired"),
        "drill": (
            partial(feint.poisoning.drill, model, data, attacks="patch", shares=0.05, epochs=2),
            f"poison drill {given} --attack patch --share 5% --epochs 2",
        ),
        "screen": (partial(feint.poisoning.screen, model, data), f"poison screen {given}"),
        **{
            name: (
                partial(method, model, x[: len(x) // 4], y[: len(x) // 4], **methods[name]),
                None,
            )
            for name, method in feint.attacks.METHODS.items()
        },
    }


def _seconds(*words: str, home: str | None = None) -> float:
    """The time of a Python process, which must not end in an error."""
    paths = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    run = partial(subprocess.run, capture_output=True, cwd=home, env=paths | threads)
    done, seconds = timed(lambda: run([sys.executable, *words]))
    assert b"Traceback" not in done.stderr and (home is None or done.returncode != 2), done.stderr
    return seconds


class _Count:
    """Shared by all copies of the model, since a function is not copied."""

    def __init__(self, model: nn.Module) -> None:
        self.forward = self.backward = 0.0

        def hook(module: nn.Module, _: object, out: Tensor) -> None:
            self.forward += len(out)
            if out.requires_grad:  # training also needs the weights' gradients, as dear again
                weight = 2 if module.training else 1
                out.register_hook(lambda slope: self._back(weight * len(slope)))

        model.register_forward_hook(hook)

    def _back(self, rows: int) -> None:
        self.backward += rows


def jobs(size: str) -> Outcome:
    """A command's time is given beyond that of importing PyTorch and building the model."""
    name, count = SIZES[size]
    model, data = networks.trained(name), reference.fashion("t10k", count)
    (forward, backward), counted, lines, met = _per_pass(model, data[0]), _Count(model), [], True
    with tempfile.TemporaryDirectory() as home:
        factory = f"from benchmarks import networks\nbuild = lambda: networks.trained({name!r})"
        Path(home, "net.py").write_text(factory)
        start = min(_seconds("-c", "import net; net.build()", home=home) for _ in range(3))
        np.savez(file := Path(home, "data.npz"), x=(data[0] * 255).round().byte(), y=data[1])
        warm = data[0][:120], data[1][:120]
        np.savez(few := Path(home, "few.npz"), x=warm[0], y=warm[1])
        for job, _ in _jobs(model, few, warm, Path(home, "warm")).values():  # imports are not timed
            job()
        for key, (job, command) in _jobs(model, file, data, Path(home, "own")).items():
            counted.forward = counted.backward = 0
            seconds = timed(job)[1]
            bare = counted.forward * forward + counted.backward * backward
            met &= not bare or seconds <= 1.3 * bare
            line = f"{key:15}{seconds:7.3f} s" + (f"{seconds / bare:6.1f}×" if bare else " " * 7)
            if command:
                spent = _seconds("-m", "feint", *command.split(), home=home) - start
                line += f"   as a command {spent:.2f} s"
            lines.append(line)
    return met, "\n".join([f"starting takes {start:.2f} s", *lines])


def answers() -> Outcome:
    calls = [
        "--help",
        "bounds --help",
        "audit --help",
        "audit",
        "audit m d --eps 0,3",
        "harden m d",
    ]
    slowest = max(min(_seconds("-m", "feint", *call.split()) for _ in range(3)) for call in calls)
    with tempfile.TemporaryDirectory() as home:
        bounds, demo = (
            _seconds("-m", "feint", *call.split(), home=home)
            for call in ("bounds stealth --n 200 --m 1000 --gamma 0.9", "demo")
        )
    return slowest <= 0.5, (
        f"help and usage errors take at most {slowest:.2f} s, a bound {bounds:.2f} s and the demo "
        f"{demo:.1f} s"
    )


CASES = {"help": answers, **{f"{size} jobs": partial(jobs, size) for size in SIZES}}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
