"""Feint and AutoAttack on one model, in one process, on the same threads."""

from __future__ import annotations

import json
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

import torch
from torch import Tensor, nn

import feint
from benchmarks.networks import CACHE
from benchmarks.reference import Data

T = TypeVar("T")
#: Set in the environment to use AutoAttack's counts and passes from an earlier run.
REUSE = "FEINT_REUSE_PEER"
SEEDS = (0, 1, 2)


class Counted(nn.Module):
    """Counts the inputs that go forward and backward through a model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.passes = model, 0

    def _count(self, rows: Tensor) -> None:
        self.passes += len(rows)

    def forward(self, x: Tensor) -> Tensor:
        out = self.model(x)
        self._count(out)
        if out.requires_grad:
            out.register_hook(self._count)
        return out


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result and the seconds that it took, with any GPU work finished."""
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


@dataclass
class Score:
    """What one tool found, and at what cost."""

    robust: int
    passes: int
    seconds: float


@dataclass
class Match:
    """Both tools' scores. Feint's is the median over the seeds."""

    clean: int
    feint: Score
    peer: Score
    #: Whether AutoAttack's own check saw its score-only search gain on its gradient attacks.
    rough: bool
    #: The largest share by which `result.cost` differed from the count taken outside.
    miscount: float
    #: Feint's time on its first run in the process, before any library had warmed up.
    first_seconds: float


def autoattack(model: nn.Module, data: Data, eps: float, norm: str) -> tuple[Score, bool]:
    from pyautoattack import AutoAttack

    (x, y), counted, warnings = data, Counted(model), []
    attack = AutoAttack(counted, eps=eps, norm=norm.capitalize(), seed=0, device=x.device)
    attack.logger.addFilter(lambda record: warnings.append(record.getMessage()))
    attack.logger.setLevel(logging.WARNING)
    (points, _), seconds = timed(lambda: attack.run_standard_evaluation(x, y))
    with torch.no_grad():
        robust = int((model(points).argmax(1) == y).sum())
    rough = any("Square Attack has decreased" in text for text in warnings)
    return Score(robust, counted.passes, seconds), rough


def play(name: str, model: nn.Module, data: Data, eps: float, norm: str) -> Match:
    """Time Feint on its tuned path, count its passes without it, then run AutoAttack."""
    audit = feint.audit
    model.requires_grad_(False)  # AutoAttack is quicker so

    def run(module: nn.Module, seed: int, fast: bool) -> feint.Result:
        return audit(module, data, eps=eps, norm=norm, seed=seed, fast=fast, skip=["tampering"])

    tuned = [timed(lambda seed=seed: run(model, seed, True)) for seed in SEEDS]  # type: ignore[misc]
    counters = [Counted(model) for _ in SEEDS]
    plain = [run(counter, seed, False) for counter, seed in zip(counters, SEEDS, strict=True)]
    robust = max(
        median(int(result.robust.sum()) for result in results)
        for results in (plain, [result for result, _ in tuned])
    )
    score = Score(
        int(robust),
        int(median(counter.passes for counter in counters)),
        median(seconds for _, seconds in tuned),
    )
    miscount = max(abs(r.cost.passes / c.passes - 1) for r, c in zip(plain, counters, strict=True))
    cached = CACHE / f"{name}-{norm}-{eps:.4f}.json"
    if os.environ.get(REUSE) and cached.exists():
        *counts, rough = json.loads(cached.read_text())
        peer = Score(*counts, seconds=math.nan)  # times are only compared side by side
    else:
        peer, rough = autoattack(model, data, eps, norm)
        CACHE.mkdir(parents=True, exist_ok=True)
        cached.write_text(json.dumps([peer.robust, peer.passes, rough]))
    return Match(int(plain[0].clean.sum()), score, peer, rough, miscount, tuned[0][1])
