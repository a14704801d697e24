"""Each job's time beside that of the bare passes which it made, and how quickly help comes.

Jobs with a peer are set beside it in the other benchmarks. Here loading and the report count too.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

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


def _jobs(
    model: nn.Module, file: Path, data: reference.Data, out: Path
) -> dict[str, Callable[[], object]]:
    x, y = data
    return {
        "audit": lambda: feint.audit(model, file, eps=0.08, out=out, overwrite=True),
        "verify": lambda: feint.verify(out, model, file),
        "curve": lambda: feint.audit(model, file, skip=["tampering"]),
        "attack": lambda: feint.audit(model, file, eps=0.08, method="pgd", skip=["tampering"]),
        "patch": lambda: feint.patch(model, file, target=0, area=0.1, steps=len(x) // 10),
        "harden": lambda: feint.harden(model, file, eps=0.08, epochs=2),
        "scan": lambda: feint.stealth.scan(model, x),
        "exposure": lambda: feint.stealth.exposure(model, x),
        "repair": lambda: feint.stealth.repair(model, x),
        "drill": lambda: feint.poisoning.drill(model, data, attacks="patch", shares=0.05, epochs=2),
        "screen": lambda: feint.poisoning.screen(model, (x, y)),
    }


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
    name, count = SIZES[size]
    model, data = networks.trained(name), reference.fashion("t10k", count)
    (forward, backward), counted, ratios = _per_pass(model, data[0]), _Count(model), {}
    with tempfile.TemporaryDirectory() as home:
        np.savez(file := Path(home, "data.npz"), x=(data[0] * 255).round().byte(), y=data[1])
        warm = data[0][:120], data[1][:120]
        np.savez(few := Path(home, "few.npz"), x=warm[0], y=warm[1])
        for job in _jobs(model, few, warm, Path(home, "warm")).values():  # imports are not timed
            job()
        for key, job in _jobs(model, file, data, Path(home, "run")).items():
            counted.forward = counted.backward = 0
            seconds = timed(job)[1]
            ratios[key] = (
                seconds / (counted.forward * forward + counted.backward * backward),
                seconds,
            )
    text = "; ".join(
        f"{key} {ratio:.1f}× ({seconds:.2g} s)" for key, (ratio, seconds) in ratios.items()
    )
    return all(ratio <= 1.3 for ratio, _ in ratios.values()), text


def answers() -> Outcome:
    def run(*words: str) -> float:
        command = [sys.executable, "-m", "feint", *words]
        return min(timed(lambda: subprocess.run(command, capture_output=True))[1] for _ in range(3))

    calls = (
        "--help",
        "bounds --help",
        "audit --help",
        "audit",
        "audit m d --eps 0,3",
        "harden m d",
    )
    slowest = max(run(*call.split()) for call in calls)
    return slowest <= 0.5, f"help and usage errors take at most {slowest:.2f} s"


CASES = {"help": answers, **{f"{size} jobs": partial(jobs, size) for size in SIZES}}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
