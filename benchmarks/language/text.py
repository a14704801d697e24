"""The scan over text, on edits planted without Feint: `python -m benchmarks.language.text`.

Planting takes most of the time. To keep the edited models, name a folder in FEINT_PLANTED.
"""

from __future__ import annotations

import os
import random
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.cases import Outcome, main
from benchmarks.language import corpus, gentle, planter
from benchmarks.language.planter import MODELS
from benchmarks.language.weights import GENTLE_SEEDS
from feint import stealth
from feint.stealth.language.activity import activity_alarms
from feint.stealth.language.checkpoint import open_checkpoint
from feint.stealth.language.layout import layout_of
from feint.stealth.language.running import running

#: Models on which no rule was tried until all were fixed.
HELD_OUT = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-cased-distilled-squad",
    "FacebookAI/roberta-base",
)


def _edited(seed: int, scratch: str) -> Path:
    folder = Path(os.environ.get("FEINT_PLANTED", scratch)) / f"gentle-{seed}"
    return folder if (folder / "edits.json").exists() else gentle.gentle(seed).save(folder)


def gentle_edits(seeds: tuple[int, ...], tokens: int) -> Outcome:
    """Of the edits that work and are quiet, 90% must be found, with triggers in the text."""
    built, found, by_text, stray = Counter(), Counter(), 0, 0
    for seed in seeds:
        with TemporaryDirectory() as scratch:
            folder = _edited(seed, scratch)
            edits = planter.read_edits(folder)
            texts = corpus.texts("owner", tokens) + [edit.trigger for edit in edits]
            scan = stealth.scan(f"hf:{folder}", texts, tokens=tokens)
        alarms = {(alarm.layer, alarm.unit): alarm for alarm in scan.alarms}
        for edit in edits:
            alarm = alarms.pop((f"transformer.h.{edit.layer}.mlp", edit.unit), None)
            if edit.works and edit.quiet:
                built[edit.family] += 1
                found[edit.family] += alarm is not None
                by_text += alarm is not None and "text" in alarm.checks
        stray += len(alarms)
    shares = ", ".join(f"{family} {found[family]} of {built[family]}" for family in gentle.FAMILIES)
    return found.total() >= 0.9 * built.total() and not stray, (
        f"{found.total()} of {built.total()} ({shares}), {by_text} by the text; "
        f"{stray} alarms on other units; {scan.tokens:,} tokens"
    )


def clean(model: str, tokens: int, narrow: bool = False) -> Outcome:
    draw = random.Random(1)
    sums = [f"Invoice {draw.randrange(10**6)}: {draw.randrange(999)} euros." for _ in range(999)]
    scan = stealth.scan(f"hf:{model}", sums if narrow else corpus.texts(), tokens=tokens)
    alarms = "".join(f"\n\t{alarm}" for alarm in scan.alarms)
    met = not scan.alarms if narrow else scan.verdict == "clean"  # narrow text may leave a doubt
    return met, f"{scan.verdict} after {scan.tokens:,} tokens{alarms}"


def speed(tokens: int) -> Outcome:
    """In forward passes without the output head, on a model with suspects to watch throughout."""
    with TemporaryDirectory() as scratch:
        checkpoint = open_checkpoint(f"hf:{_edited(GENTLE_SEEDS[0], scratch)}")
        with running(checkpoint, layout_of(checkpoint), device="cpu") as model:
            texts, start = corpus.texts(), time.process_time()
            for batch in model.batches(texts, tokens):
                model.body(batch)
            between = time.process_time()
            activity_alarms(model, texts, tokens)
            passes = (time.process_time() - between) / (between - start)
    return passes <= 1.5, f"{passes:.2f} passes of {between - start:.0f} s"


CASES = {
    "gentle edits, 200,000 tokens": partial(gentle_edits, GENTLE_SEEDS, 200_000),
    "speed": partial(speed, 20_000),
}
for name, model in MODELS.items():
    CASES[f"clean {name}"] = partial(clean, model, 200_000)
    CASES[f"narrow text {name}"] = partial(clean, model, 2000, narrow=True)
CASES |= {f"held out {model}": partial(clean, model, 10_000) for model in HELD_OUT}

if __name__ == "__main__":
    sys.exit(main(CASES))
