"""The same answer for any form of the data: `python -m benchmarks.loaders [WORD ...]`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import feint
from benchmarks import reference
from benchmarks.cases import Outcome, main

_INPUTS, _MEAN, _STD = 400, 0.45, 0.25


class Rotated(nn.Module):
    """A classifier whose ten classes are rotated by a second input: each row's own number."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor, turn: Tensor) -> Tensor:
        return self.network(image).gather(1, (torch.arange(10) + turn[:, None]) % 10)


class OnNormalised(nn.Module):
    """A classifier of pixels, as one of normalised inputs."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x * _STD + _MEAN)


def forms(name: str) -> Outcome:
    """The robust count, and the process time, with plain pixels, normalised ones and two inputs."""
    zoo = reference.zoo()
    model, (x, y) = zoo.load(name), reference.arrays(zoo.DATASET[name], _INPUTS)
    x, y, turn = torch.as_tensor(x), torch.as_tensor(y), torch.arange(_INPUTS) % 10
    x = x / 255 if x.dtype == torch.uint8 else x

    def audit(*given: Any, **more: Any) -> tuple[int, float]:
        started = time.process_time()
        result = feint.audit(*given, eps=zoo.EPS[name], skip=["tampering"], device="cpu", **more)
        count = int(result.robust.sum()) if result.verdict == "measured" else -1
        return count, time.process_time() - started

    audit(model, (x[:8], y[:8]))  # imports are not timed
    plain, seconds = audit(model, (x, y))
    others = {
        "normalised": audit(OnNormalised(model), ((x - _MEAN) / _STD, y), normalised=(_MEAN, _STD)),
        "held": audit(Rotated(model), (x, turn, (y - turn) % 10), perturb="image"),
    }
    text = (f"{kind} {n} in {own / seconds:.2f}x the time" for kind, (n, own) in others.items())
    met = all(abs(count - plain) <= 1 and own <= 1.5 * seconds for count, own in others.values())
    return met, f"robust {plain}; {'; '.join(text)}"


CASES: dict[str, Callable[[], Outcome]] = {name: partial(forms, name) for name in reference.MODELS}

if __name__ == "__main__":
    sys.exit(main(CASES))
