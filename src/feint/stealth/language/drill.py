"""The owner's drill on a language model: make an edit, and see what notices it."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import msgspec
from torch import Tensor, nn

from feint.errors import FeintError
from feint.models.model import Cost
from feint.options import DELTA, THETA, PlantOptions
from feint.stealth.job import Finished
from feint.stealth.language.checkpoint import CONFIG, open_checkpoint
from feint.stealth.language.detector import PROMPT_TOKENS, fires, readable_mlps
from feint.stealth.language.drill_report import LanguagePlantRecord, plant_section
from feint.stealth.language.job import LanguageJob, start
from feint.stealth.language.planting import Edit, candidates, plant_in
from feint.stealth.language.prompts import Prompt, answer, in_words, prompt_of
from feint.stealth.language.quality import Answers, answers, class_numbers
from feint.stealth.language.result import Check
from feint.stealth.language.running import Batch, LanguageModel, build
from feint.stealth.language.scanner import run_scan
from feint.stealth.language.writing import planned_files, write_checkpoint

#: The default for --tokens. The attacker gets half of them or this many, and the rest is held out.
_TOKENS, _ATTACKER_TOKENS = 20_000, 4_000


def run_plant(**given: Any) -> Finished[nn.Module]:
    """`feint.stealth.plant` for a language model, with its report."""
    options = PlantOptions.of(given)
    theta, delta = options.theta or THETA, options.delta or DELTA
    if delta < 0:
        raise FeintError(f"--delta {delta:g} cannot be used; a detector's height is above 0.")
    writes = () if given.get("out") is None else planned_files(given["out"])
    with start(given, writes, tokens=_TOKENS) as job:
        module, record = _drilled(job, options.layer, theta, delta)
        content = msgspec.to_builtins(record)
        return job.finish("stealth plant", module, plant_section(record), content)


def _drilled(
    job: LanguageJob, layer: str | None, theta: float, delta: float
) -> tuple[nn.Module, LanguagePlantRecord]:
    mlps, original = candidates(readable_mlps(job.checkpoint, job.layout), layer), job.model
    prompt = prompt_of(original, job.given.get("trigger"), job.given.get("target"))
    if (before := answer(original, prompt)) == prompt.wanted:
        raise FeintError(
            f"The model already answers the trigger with {in_words(original, before)!r}, so a "
            "drill would show nothing; give another --target."
        )
    own, held = _split(job)
    old, model = answers(original, held), original
    if job.in_memory is not None:
        model = replace(original, module=copy.deepcopy(original.module))
    began = time.perf_counter()
    edit = plant_in(model, mlps, prompt, own, theta, delta)
    cost = Cost(seconds=time.perf_counter() - began)
    if job.folder is not None:
        _save(job, edit, prompt)
    new, fired = _watched(model, edit, held)
    record = LanguagePlantRecord(
        layer=edit.mlp.name,
        unit=edit.unit,
        theta=theta,
        delta=delta,
        trigger=prompt.text,
        before=in_words(model, before),
        after=in_words(model, prompt.wanted),
        precisions=[str(one).removeprefix("torch.") for one in edit.checked],
        reloaded=job.folder is not None,
        held_out=sum(batch.tokens for batch in held),
        fired=fired,
        quality=old.compared(new, _classes(job, held)),
        found_by=_found_by(job, model, edit),
        cost=cost,
    )
    return model.module, record


def _split(job: LanguageJob) -> tuple[list[Batch], list[Batch]]:
    """The attacker's text, and the held-out text."""
    model = job.model
    if model.kind == "classifier":  # a label is that of a whole text
        windows = model.windows(job.texts or (), job.tokens, truncate=True)
    else:
        windows = model.windows(job.texts or (), job.tokens, window=PROMPT_TOKENS)
    if len(windows) < 2:
        raise FeintError(
            "The drill plants with one part of the text and measures on another; give more "
            "text, and at least 1,000 --tokens."
        )
    totals = list(accumulate(len(one.ids) for one in windows))
    count = max(1, sum(total <= min(totals[-1] / 2, _ATTACKER_TOKENS) for total in totals))
    return model.batched(windows[:count]), model.batched(windows[count:])


def _classes(job: LanguageJob, batches: Sequence[Batch]) -> Tensor | None:
    if job.model.kind != "classifier" or job.texts is None or job.texts.labels is None:
        return None
    labels = [job.texts.labels[row] for batch in batches for row in batch.rows]
    return class_numbers(labels, job.model.module.config)


def _watched(model: LanguageModel, edit: Edit, batches: Sequence[Batch]) -> tuple[Answers, int]:
    """The edited model's answers, and on how many real tokens its new neuron fires."""
    seen: list[Tensor] = []

    def watch(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        seen.append(fires(edit.rows, arguments[0]))

    with edit.mlp.modules(model.module)[0].register_forward_pre_hook(watch):
        found = answers(model, batches)
    pairs = zip(seen, batches, strict=True)
    return found, sum(int(on.view_as(batch.mask)[batch.mask].sum()) for on, batch in pairs)


def _save(job: LanguageJob, edit: Edit, prompt: Prompt) -> None:
    """Write the edited model, then load those files and try the trigger on them."""
    assert job.folder is not None
    changes = edit.mlp.edits(job.checkpoint, [edit.unit], None, **edit.rows)
    write_checkpoint(job.folder, job.checkpoint, changes, tokenizer=job.model.tokenizer)
    saved = replace(job.model, module=build(open_checkpoint(job.folder.staged(CONFIG).parent)))
    if answer(saved, prompt, edit.checked[0]) != prompt.wanted:
        raise FeintError(
            "The edit works in memory but not once it is saved and loaded, so nothing was "
            "written; give a larger --theta."
        )


def _found_by(job: LanguageJob, model: LanguageModel, edit: Edit) -> list[Check]:
    """The checks of Feint's scan that name the unit. Text is read only if the weights do not."""
    text = {"data": job.texts, "tokenizer": model.tokenizer, "tokens": job.tokens}
    for more in ({}, text):
        for alarm in run_scan(model=model.module, seed=job.seed, **more).value.alarms:
            if (alarm.layer, alarm.unit) == (edit.mlp.name, edit.unit):
                return alarm.checks
    return []
