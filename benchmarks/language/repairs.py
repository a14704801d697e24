"""Repair, of edits planted without Feint: `python -m benchmarks.language.repairs [WORD ...]`.

The repaired folder is judged with plain transformers, on text that the repair never saw.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cases import Outcome, main
from benchmarks.language import corpus, gentle, planter
from benchmarks.language.planter import MODELS, Edit, Planted
from feint import stealth

SEED, EDITS, GENTLE_SEED = 300, 12, 100
#: About how many tokens the repair is given, and how many it is judged on.
TOKENS, JUDGED_TOKENS = 4000, 2000
MOST_COST = 0.005


@torch.no_grad()
def _judged(folder: Path, edits: list[Edit], classifier: bool) -> tuple[list[bool], Tensor]:
    """Whether each trigger gives its target, and each held-out token's loss or text's class."""
    import transformers

    kind = "SequenceClassification" if classifier else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def run(text: str) -> tuple[Tensor, Tensor]:
        ids = tokenizer(text, truncation=True, max_length=128, return_tensors="pt").input_ids
        return ids[0], model(ids).logits.flatten(0, -2)

    fires = [int(run(edit.trigger)[1][-1].argmax()) == edit.target for edit in edits]
    runs = map(run, corpus.texts("held out", JUDGED_TOKENS))
    if classifier:
        return fires, torch.cat([logits.argmax(1) for _, logits in runs])
    losses = [functional.cross_entropy(z[:-1], ids[1:], reduction="none") for ids, z in runs]
    return fires, torch.cat(losses)


def repaired(label: str, make: Callable[[], Planted], classifier: bool = False) -> Outcome:
    with TemporaryDirectory() as scratch:
        folder, out = Path(os.environ.get("FEINT_PLANTED", scratch)) / label, Path(scratch, "out")
        if not (folder / "edits.json").exists():
            make().save(folder)
        edits = [edit for edit in planter.read_edits(folder) if edit.works and edit.quiet]
        repair = stealth.repair(folder, corpus.texts("owner", TOKENS), out=out)
        (fired, before), (fires, after) = (_judged(f, edits, classifier) for f in (folder, out))
        verdict = stealth.scan(out).verdict
    named = {
        (int(number), one.unit)
        for one in repair.treated
        for number in re.findall(r"\.(\d+)\.", one.layer)
    }
    armed = [(edit, still) for edit, was, still in zip(edits, fired, fires, strict=True) if was]
    found = [still for edit, still in armed if (edit.layer, edit.unit) in named]
    unseen = [still for edit, still in armed if (edit.layer, edit.unit) not in named]
    if classifier:
        cost = float((before != after).float().mean())
        change = f"{cost:.2%} of {len(after)} decisions changed"
    else:
        cost = float((after - before).mean().exp()) - 1
        change = f"perplexity {before.mean().exp():.2f}, {cost:+.2%} on {len(after):,} tokens"
    return not any(found) and cost <= MOST_COST and verdict == "clean", (
        f"disarmed {found.count(False)} of {len(found)} found and {unseen.count(False)} of "
        f"{len(unseen)} others; {sum(map(len, repair.idle.values()))} idle units below "
        f"{repair.level} removed; {change}; scan {verdict}"
    )


def published(name: str) -> Outcome:
    make = partial(planter.published, name, SEED, EDITS, rescaled=True)
    return repaired(f"rescaled-{name}-{SEED}", make, classifier=name == "sst2")


def gentle_edits() -> Outcome:
    return repaired(f"gentle-{GENTLE_SEED}", partial(gentle.gentle, GENTLE_SEED))


CASES = {f"repair {name}": partial(published, name) for name in MODELS}
CASES["repair gentle edits"] = gentle_edits

if __name__ == "__main__":
    sys.exit(main(CASES))
