"""The repair of a language model: scan it, disarm what is found or idle, and measure the cost."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from feint.errors import FeintError
from feint.runs.folder import TOKENIZER_FILES
from feint.stealth.job import Finished
from feint.stealth.language.checkpoint import CONFIG, Checkpoint, open_checkpoint
from feint.stealth.language.disarming import Plan
from feint.stealth.language.idle import idle_units
from feint.stealth.language.job import LanguageJob, refuse_without_text, start
from feint.stealth.language.layout import Layout, Mlp, layout_of
from feint.stealth.language.quality import Quality, answers, class_numbers
from feint.stealth.language.repair_result import Action, LanguageRepair, Treated
from feint.stealth.language.result import LanguageAlarm
from feint.stealth.language.running import Window, running
from feint.stealth.language.scanner import refuse_without_base, scan_of
from feint.stealth.language.writing import planned_files, write_checkpoint

REPAIR = "stealth repair"
#: Of each five windows of text one is for the report, one for choosing how many idle units to
#: remove, and three for finding them. Each of the first two parts has at most so many tokens.
_PARTS, _HELD_OUT_TOKENS = 5, 20_000
#: Units are not called idle on fewer tokens than this.
_FEWEST_WATCHED = 1000
#: A perplexity over fewer tokens than this says little.
_FEWEST_SCORED = 300
#: Zeroing the sharpest units can leave others standing out. The folder is written so often at most.
_ROUNDS = 3


class _Base(NamedTuple):
    checkpoint: Checkpoint
    layout: Layout


def run_repair(**given: Any) -> Finished[LanguageRepair]:
    """`feint.stealth.repair` for a language model, with its report."""
    if given.get("out") is None:
        raise FeintError("A language model is repaired into a folder; name one with out=.")
    refuse_without_text({**given, "tokenizer": None})
    refuse_without_base(given)
    with start(given, planned_files(given["out"]), [given.get("against")]) as job:
        assert job.folder is not None
        job.checkpoint = job.checkpoint.without_code()
        job.layout = layout_of(job.checkpoint)
        _refuse_unreadable(job.checkpoint, job.layout)
        scan, base = scan_of(job), _base(job)
        _refuse_unreadable(job.checkpoint, job.layout)  # the scan has now seen the values too
        repair = LanguageRepair(job.folder.path, doubts=[scan.doubt] if scan.doubt else [])
        if base is not None and scan.differences:
            repair.reverted, plan = True, _reverted(job, base)
        else:
            plan = Plan(job.checkpoint, job.layout)
            repair.treated = _treat(plan, scan.alarms, base)
        held_out = _remove_idle(job, plan, repair)
        written = _write_until_clean(job, plan, repair)
        if held_out:
            repair.quality = _quality(job, written, held_out, repair)
            repair.doubts += _too_few(repair.quality)
        finished = job.finish(REPAIR, repair, repair.section(), repair.record())
        return replace(finished, section=job.completed(REPAIR, repair.section(brief=True)))


def _refuse_unreadable(checkpoint: Checkpoint, layout: Layout) -> None:
    why = layout.unread or (None if layout.mlps else "it has no MLP")
    if why is None and layout.misshapen:
        why = f"the shape of {layout.misshapen[0]} contradicts its config.json"
    if why is not None:
        raise FeintError(f"Feint cannot read {checkpoint.name} well enough for a repair: {why}.")


def _base(job: LanguageJob) -> _Base | None:
    if job.given.get("against") is None:
        return None
    checkpoint = open_checkpoint(job.given["against"]).without_code()
    base = _Base(checkpoint, layout_of(checkpoint))
    _refuse_unreadable(*base)
    return base


def _reverted(job: LanguageJob, base: _Base) -> Plan:
    """The plan that writes the trusted copy, which the model should have been the same as."""
    ours, theirs = (
        [one.config.get(key) for key in ("model_type", "vocab_size", "id2label")]
        for one in (job.checkpoint, base.checkpoint)
    )
    if str(ours) != str(theirs):
        raise FeintError(
            f"{job.checkpoint.name} is no copy of {base.checkpoint.name}, since its architecture, "
            "vocabulary or classes differ; if it was trained from that, add --fine-tuned."
        )
    if any(map(base.checkpoint.fetch, TOKENIZER_FILES)):
        return Plan(*base)
    return Plan(replace(base.checkpoint, fetch=job.checkpoint.fetch), base.layout)


def _mlps(layout: Layout) -> dict[str, Mlp]:
    return {mlp.name: mlp for mlp in (*layout.mlps, *layout.heads)}


def _treat(plan: Plan, alarms: Iterable[LanguageAlarm], base: _Base | None) -> list[Treated]:
    """Plan what is done about each alarm. The base's part is restored wherever it has one."""
    ours, theirs = _mlps(plan.layout), _mlps(base.layout) if base else {}
    restored, zeroed = defaultdict[Mlp, list[int]](list), defaultdict[Mlp, list[int]](list)
    treated, tensors = [], set()
    for alarm in alarms:
        action: Action = "left"
        if mlp := ours.get(alarm.layer):
            twin = theirs.get(mlp.name)
            if twin and twin.units == mlp.units and (alarm.unit is None or "base" in alarm.checks):
                action = "restored"
                restored[mlp] += range(mlp.units) if alarm.unit is None else [alarm.unit]
            elif alarm.unit is not None:
                action = "zeroed"
                zeroed[mlp].append(alarm.unit)
        elif _is_extra(alarm.layer, plan.layout):
            action = "dropped"
        elif base and _twin_tensor(alarm.layer, plan, base):
            action = "restored"
            tensors.add(alarm.layer)
        treated.append(Treated(alarm.layer, alarm.unit, action, alarm.evidence))
    if base is not None:
        for mlp, units in restored.items():
            plan.restore(mlp, units, base.checkpoint, theirs[mlp.name])
        _restore_tensors(plan, tensors, base)
    for mlp, units in zeroed.items():
        plan.zero(mlp, units)
    return treated


def _restore_tensors(plan: Plan, names: set[str], base: _Base) -> None:
    """An MLP comes with its normalisation, since its weights may make up for a change there."""
    for mlp in plan.layout.mlps:
        if names & {mlp.norm.gain, mlp.norm.shift}:
            names = names | {place.tensor for place in mlp.places.values()}
            names |= {mlp.norm.gain, mlp.norm.shift or mlp.norm.gain}
    for name in names:
        if twin := _twin_tensor(name, plan, base):
            plan.restore_tensor(name, base.checkpoint, twin)


def _twin_tensor(name: str, plan: Plan, base: _Base) -> str | None:
    """The stored name of the base's tensor that has this one's place and shape."""
    plain = next((key for key, stored in plan.layout.names.items() if stored == name), "")
    twin = base.layout.names.get(plain)
    return twin if twin and base.checkpoint.shapes[twin] == plan.checkpoint.shapes[name] else None


def _is_extra(name: str, layout: Layout) -> bool:
    """Whether this is a tensor that the architecture lacks, or a block of such."""
    return any(f"{tensor}.".startswith(f"{name}.") for tensor in layout.extra)


def _remove_idle(job: LanguageJob, plan: Plan, repair: LanguageRepair) -> list[Window]:
    """Plan the removal of idle units, if that is wanted. Returns text that had no part in it."""
    compared = job.given.get("against") is not None
    if not repair.reverted:
        unseen = "An edit that the scan did not find"
        outside = "An edit outside the MLPs, such as one in attention or the embeddings."
        repair.doubts.append(outside)
    if job.texts is None:
        repair.doubts += [] if repair.reverted else [f"{unseen}. No text was given."]
        return []
    model = job.model
    windows = model.windows(job.texts, job.tokens, truncate=model.kind == "classifier")
    windows = list({tuple(window.ids): window for window in windows}.values())  # no copies
    held_out, trial = _first(windows[::_PARTS]), _first(windows[1::_PARTS])
    apart = {*map(id, held_out), *map(id, trial)}
    watched = [window for window in windows if id(window) not in apart]
    tokens = sum(len(window.ids) for window in watched)
    if compared or job.given.get("keep_idle") or tokens < _FEWEST_WATCHED:
        why = "" if compared or job.given.get("keep_idle") else " Idle units need more text."
        repair.doubts += [] if repair.reverted else [f"{unseen}.{why}"]
        return _first(windows)
    idle = idle_units(model, model.batched(watched), model.batched(trial))
    repair.level, repair.watched = idle.level, tokens
    done = {(one.layer, one.unit) for one in repair.treated}
    for mlp, (units, mean) in idle.units.items():
        if new := [at for at, unit in enumerate(units.tolist()) if (mlp.name, unit) not in done]:
            plan.silence(mlp, units[new], mean[new])
            repair.idle[mlp.name] = units[new].tolist()
    if idle.level is None:
        repair.doubts.append(f"{unseen}. This text does not show that idle units can be spared.")
    else:
        experts = ", or in an expert" * any(mlp.expert is not None for mlp in job.layout.mlps)
        repair.doubts.append(f"{unseen}, in a unit that is not idle on this text{experts}.")
    return held_out


def _first(windows: list[Window]) -> list[Window]:
    """As many of the first windows as a held-out part may have."""
    tokens = 0
    return [one for one in windows if (tokens := tokens + len(one.ids)) <= _HELD_OUT_TOKENS]


def _tokenizer(job: LanguageJob) -> Any:
    """The tokenizer to save if the checkpoint has no files of one."""
    if job.texts is not None or job.given.get("tokenizer") is not None:
        return job.model.tokenizer
    with contextlib.suppress(FeintError):  # a module that was loaded by name knows its own
        return None if job.in_memory is None else job.model.tokenizer
    return None


def _write_until_clean(job: LanguageJob, plan: Plan, repair: LanguageRepair) -> Checkpoint:
    """Write the folder and scan its weights. Units that still raise an alarm are zeroed."""
    assert job.folder is not None
    for remaining in reversed(range(_ROUNDS)):
        write_checkpoint(
            job.folder, plan.checkpoint, plan.changes(), plan.layout.extra, _tokenizer(job)
        )
        written = open_checkpoint(job.folder.staged(CONFIG).parent)
        layout = layout_of(written)
        _refuse_unreadable(written, layout)
        alone = replace(job, checkpoint=written, layout=layout, texts=None, given={"model": None})
        alarms = scan_of(alone).alarms
        if remaining:
            again = _treat(plan, alarms, None)
        else:
            again = [Treated(one.layer, one.unit, "left", one.evidence) for one in alarms]
        latest = {(one.layer, one.unit): one for one in (*repair.treated, *again)}
        repair.treated = list(latest.values())
        if all(one.action == "left" for one in again):
            break
    return written


def _too_few(measures: list[Quality]) -> list[str]:
    """A doubt if a perplexity rests on too little text."""
    return [
        f"The {one.measure}: {one.count:,} held-out tokens are too few to measure it; give text "
        f"enough for {_FEWEST_SCORED}."
        for one in measures
        if "perplexity" in one.measure and one.count < _FEWEST_SCORED
    ]


def _quality(
    job: LanguageJob, written: Checkpoint, held_out: list[Window], repair: LanguageRepair
) -> list[Quality]:
    """Compare the model with the one that transformers builds from the written files."""
    model, classes = job.model, None
    batches, device = model.batched(held_out), model.device
    assert job.texts is not None
    if model.kind == "classifier" and (labels := job.texts.labels):
        rows = [labels[row] for batch in batches for row in batch.rows]
        if (classes := class_numbers(rows, model.module.config)) is None:
            repair.doubts.append("The accuracy: the text's labels are not the model's classes.")
    before = answers(model, batches)
    precision = next(model.module.parameters()).dtype
    if job.in_memory is None:
        model.module.to("meta")  # there may be room for only one of the two
    with running(written, layout_of(written), None, model.tokenizer, device) as repaired:
        for weight in repaired.module.parameters():
            weight.data = weight.data.to(precision)
        return before.compared(answers(repaired, batches), classes)
