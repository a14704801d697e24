"""No wrong answer on unfamiliar models: `python -m benchmarks.unseen [--truths] [WORD ...]`.

`--tuned` runs twenty others instead. Those are the ones that the search was mended on, so they
guard against regressions and are no fair test of it.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import feint
from benchmarks.networks import CACHE
from benchmarks.reference import MissingError
from benchmarks.unseen import fresh_pictures, fresh_signals, fresh_tables, pictures, signals, tables
from benchmarks.unseen.subject import Subject

Build = Callable[[], Subject]
FRESH: tuple[Build, ...] = (
    *fresh_pictures.SUBJECTS,
    *fresh_signals.SUBJECTS,
    *fresh_tables.SUBJECTS,
)
TUNED: tuple[Build, ...] = (*pictures.SUBJECTS, *signals.SUBJECTS, *tables.SUBJECTS)
#: How far above the truth a robust accuracy may lie, and the share of models on which it must.
SLACK, SHARE = 0.02 + 1e-9, 16 / 20


def prepare(build: Build) -> tuple[Subject, float]:
    """The trained subject, and its true robust accuracy.

    That is cached for as long as the subject's code, the attack's, and the model's answers hold.
    """
    torch.manual_seed(0)
    subject = build()
    inputs = subject.data[0]
    if isinstance(subject.model, torch.nn.Module):  # which cannot read a DataFrame
        inputs = torch.tensor(np.asarray(inputs), dtype=torch.float32)
    answers = getattr(subject.model, "predict", subject.model)(inputs)
    digest = hashlib.sha256(np.asarray(answers).tobytes())
    for name in (build.__module__, "benchmarks.unseen.attack"):
        digest.update(Path(sys.modules[name].__file__).read_bytes())
    file = CACHE / "unseen" / f"{digest.hexdigest()[:16]}.json"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(subject.truth().tolist()))
    return subject, float(np.mean(json.loads(file.read_text())))


def judge(build: Build) -> tuple[str, str]:
    """Audit one subject. It is "close", or too robust: "doubted" if Feint says so, else "WRONG"."""
    subject, truth = prepare(build)
    started = time.perf_counter()
    result = feint.audit(subject.model, subject.data, skip=["tampering"], **subject.options)
    seconds = time.perf_counter() - started
    above = "doubted" if result.verdict == "inconclusive" else "WRONG"
    return (
        "close" if result.robust_accuracy <= truth + SLACK else above,
        f"truth {truth:5.1%} {f'({subject.basis})':8}  robust {result.robust_accuracy:6.1%}  "
        f"unsettled {result.unsettled.float().mean():6.1%}  {result.verdict:12}  "
        f"{result.cost.passes:11,} passes {seconds:6.1f} s",
    )


def main() -> int:
    """Returns 1 if the target is missed."""
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*", help="run only models whose names hold one of these")
    parser.add_argument("--truths", action="store_true", help="cache the truths, and audit nothing")
    parser.add_argument("--tuned", action="store_true", help="the models the search was mended on")
    args = parser.parse_args()
    torch.set_num_threads(1)
    subjects = TUNED if args.tuned else FRESH
    chosen = [one for one in subjects if any(word in one.__name__ for word in args.words or [""])]
    if not chosen:
        parser.error("no model's name holds one of those words")
    statuses = []
    for build in chosen:
        try:
            status, text = ("truth", f"{prepare(build)[1]:.1%}") if args.truths else judge(build)
        except MissingError as missing:
            status, text = "skipped", str(missing)
        except Exception:  # one broken model must not cost the others their results
            status, text = "BROKEN", traceback.format_exc()
        statuses.append(status)
        print(f"{status:8}{build.__name__:24}{text}", flush=True)
    if args.truths:
        return int("BROKEN" in statuses)
    close, wrong, broken = map(statuses.count, ("close", "WRONG", "BROKEN"))
    met = not wrong and close >= SHARE * len(chosen)
    print(
        f"{'met' if met else 'MISSED':8}{close} of {len(chosen)} at most 2 points above the truth; "
        f'{wrong} further above it without "inconclusive"; {broken} broken'
    )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
