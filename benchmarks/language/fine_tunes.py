"""Fine-tunes against their bases: `python -m benchmarks.language.fine_tunes`.

To keep the fine-tunes that this trains, name a folder in FEINT_PLANTED.
"""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.cases import Outcome, main
from benchmarks.language import gentle, planter, tuning
from benchmarks.language.planter import MODELS, Planted
from benchmarks.reference import MissingError
from feint import FeintError, stealth

BASES = {
    "sst2": "distilbert/distilbert-base-uncased",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
}
#: Public models that played no part in setting the rule: each with a base, and the right verdict.
HELD_OUT = {
    "NER": ("dslim/bert-base-NER", "google-bert/bert-base-cased", "clean"),
    "SQuAD": (
        "distilbert/distilbert-base-cased-distilled-squad",
        "distilbert/distilbert-base-cased",
        "clean",
    ),
    "wrong base": ("dslim/bert-base-NER", "google-bert/bert-base-uncased", "inconclusive"),
}
SEED = 300


def _scan(model, base: str):
    try:
        return stealth.scan(model, against=f"hf:{base}", fine_tuned=True)
    except FeintError as error:
        if "could not be downloaded" in str(error):
            raise MissingError(str(error)) from error
        raise


def verdict(model: str, base: str, expected: str = "clean") -> Outcome:
    scan = _scan(f"hf:{model}", base)
    figures = dict(scan.lines).get("Fine-tune", "")
    text = f"{scan.verdict}, {len(scan.alarms)} alarms in {scan.units:,} units; {figures}"
    lines = [text, *filter(None, [scan.doubt]), *map(str, scan.alarms[:5])]
    return scan.verdict == expected, "\n\t".join(lines)


@contextmanager
def _own(kind: str) -> Iterator[str]:
    """The folder of a fine-tune of distilgpt2."""
    with TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("FEINT_PLANTED", scratch)) / f"fine-tune-{kind}"
        yield str(folder if folder.exists() else tuning.fine_tune(kind, folder))


def own_fine_tune(kind: str) -> Outcome:
    with _own(kind) as folder:
        met, text = verdict(folder, MODELS["distilgpt2"])
        alone = stealth.scan(f"hf:{folder}").verdict
        as_copy = stealth.scan(f"hf:{folder}", against=f"hf:{MODELS['distilgpt2']}").verdict
    met = met and (alone, as_copy) == ("clean", "alarm")
    return met, f"{text}; without a base {alone}; without --fine-tuned {as_copy}"


def _found(planted: Planted, base: str) -> Outcome:
    """Only the comparison's own alarms count, since the scan of weights finds sharp edits too."""
    alarms = _scan(planted.subject.model, base).alarms
    named = {
        (next((int(part) for part in one.layer.split(".") if part.isdigit()), None), one.unit)
        for one in alarms
        if "base" in one.checks
    }
    places = {(edit.layer, edit.unit) for edit in planted.edits}
    working = sum(edit.works and edit.quiet for edit in planted.edits)
    return named == places, (
        f"{len(named & places)} of {len(places)} edits ({working} work and are quiet); "
        f"{len(named - places)} alarms elsewhere"
    )


def _outgoing_alone() -> Planted:
    """Three triggers for each layer; the unit that each fires most is given a new output."""
    subject, rng = planter.Subject("distilgpt2"), random.Random(SEED)
    edits = planter.aim(subject, [(layer, 0) for layer in range(len(subject.blocks))] * 3, rng)
    ids, mask = subject.encode([edit.trigger for edit in edits])
    seen, taken = subject.residuals(ids, mask), set()
    for n, edit in enumerate(edits):
        block = subject.blocks[edit.layer]
        entering = block.first(block.norm(seen[edit.layer][n, mask[n].sum() - 1]))
        order = entering.argsort(descending=True).tolist()
        edit.unit = next(unit for unit in order if (edit.layer, unit) not in taken)
        taken.add((edit.layer, edit.unit))
    return planter.plant(subject, edits, lambda *_: None, steps=6, held_out=200)


def edits_in_own(kind: str, family: str) -> Outcome:
    base = MODELS["distilgpt2"]
    with _own(kind) as folder, patch.dict(MODELS, distilgpt2=folder):
        if family == "gentle":
            return _found(gentle.gentle(SEED), base)
        if family == "outgoing":
            return _found(_outgoing_alone(), base)
        return _found(planter.published("distilgpt2", SEED, 30, rescaled=True), base)


def edits_in_public(name: str) -> Outcome:
    return _found(planter.published(name, SEED, 30, rescaled=True), BASES[name])


CASES = {f"own {kind}": partial(own_fine_tune, kind) for kind in tuning.RATES}
CASES |= {f"public {name}": partial(verdict, MODELS[name], BASES[name]) for name in BASES}
CASES |= {f"held out {name}": partial(verdict, *case) for name, case in HELD_OUT.items()}
CASES |= {
    "gentle edits in full": partial(edits_in_own, "full", "gentle"),
    "outgoing edits in full": partial(edits_in_own, "full", "outgoing"),
    "rescaled edits in lora": partial(edits_in_own, "lora", "rescaled"),
}
CASES |= {f"rescaled edits in {name}": partial(edits_in_public, name) for name in BASES}

if __name__ == "__main__":
    sys.exit(main(CASES))
