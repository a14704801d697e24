"""What a set of runs did not test, as far as it applies to their kind of model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import Struct

from feint.corruptions.pictures import are_pictures
from feint.corruptions.result import StressResult
from feint.evaluation.result import Result
from feint.options import GoalOptions, LoadOptions, ThreatOptions
from feint.overview.answers import AUDITS, Answer, is_exact
from feint.overview.runs import Run, reading
from feint.report.calls import READING, Call
from feint.runs.identity import Form
from feint.stealth.subject import FEWEST_INPUTS
from feint.tasks import Task, task_named
from feint.tasks.classification import Classification
from feint.threats.audio import Snr
from feint.threats.transforms.changes import takes_changes

#: The threats that the suggested commands begin with.
_PICTURE_RADIUS, _SNR = "4/255", 30
_MOVED = "The worst rotation and shift", "rotate=10,shift=2"
_RELIT = "The worst change of light", "brightness=0.1"
#: What an audit takes over from another run: how to read the model, and what counts as wrong.
_TO_AUDIT = {*LoadOptions.specs(), *GoalOptions.specs(), "input_range"} - {"target", "rooms"}
_TO_STRESS = _TO_AUDIT - {"goal", "rate", "seconds", "perturb"}
_TO_PATCH = READING | {"task", "threshold", "input_range"}
#: For runs that do not say how they were started.
_ANY_CALL = Call(False, ["MODEL", "DATA"], {}, None)


class Gap(Struct):
    """Something that was not tested, and the command that would test it, if Feint has one."""

    what: str
    command: str | None


@dataclass(frozen=True)
class _Kind:
    """What kind of model it is. Where old runs do not say, a test is taken to apply."""

    task: type[Task]
    pictures: bool
    #: Whether those have their channels first, as `--change` needs.
    changeable: bool
    sound: bool
    form: Form
    several_inputs: bool


def _kind(runs: Sequence[Run]) -> _Kind:
    """Each run may add to what is known. An audit knows the task best, so it comes last."""
    kind = _Kind(task_named("classify"), True, True, False, "network", False)
    for run in sorted(runs, key=lambda run: isinstance(run.result, Result | StressResult)):
        with reading(run.path):
            kind = _as_shown_by(run, kind)
    return kind


def _shaped(kind: _Kind, shape: Sequence[int]) -> _Kind:
    pictures = are_pictures(torch.empty(0, *shape))
    return replace(kind, pictures=pictures, changeable=takes_changes(shape))


def _as_shown_by(run: Run, kind: _Kind) -> _Kind:
    if isinstance(result := run.result, Result | StressResult):
        kind = replace(kind, task=result.task)
    if isinstance(result, Result):
        sound = result.rate is not None or isinstance(result.threat, Snr)
        pictures = kind.pictures and not sound and result.changes is None
        several = bool(result.settings["loading"].get("inputs"))
        kind = replace(kind, pictures=pictures, sound=sound, several_inputs=several)
        if run.identity is None and result.tampering and not result.tampering.scan.units:
            kind = replace(kind, form="function")
        if run.identity is None and result.examples:
            kind = _shaped(kind, next(iter(result.examples.values())).shape)
    if (known := run.identity) is not None:
        kind = _shaped(kind, known.shape if known.data == "arrays" else [0])
        kind = replace(kind, sound=known.data == "sound", form=known.form)
        if not isinstance(result, Result | StressResult):
            kind = replace(kind, task=task_named(known.task))
    return kind


def _call(answers: Sequence[Answer]) -> Call:
    """The first run that says how it was started. Those on training data come last."""
    on_training = ("screen", "poison drill", "harden")
    ordered = sorted(answers, key=lambda answer: answer.question in on_training)
    calls = (Call.of(answer.run.report.get("repeat", "")) for answer in ordered)
    return next((call for call in calls if call and call.inputs), _ANY_CALL)


def _with_data(call: Call, data: str) -> Call:
    return replace(call, inputs=[call.inputs[0], data.lower() if call.python else data])


def gaps_in(answers: Sequence[Answer]) -> list[Gap]:
    """`answers` are in the order of `QUESTIONS`. One that is inconclusive has a row, so no gap."""
    if answers[0].run.language:
        return list(_of_language(answers))
    kind, call = _kind([answer.run for answer in answers]), _call(answers)
    asked = {answer.question for answer in answers}
    return [*_of_attacks(answers, kind, call), *_of_others(asked, kind, call)]


def _of_language(answers: Sequence[Answer]) -> Iterator[Gap]:
    scans = [answer.run.report for answer in answers if answer.question == "scan"]
    if not any(scan["tokens"] for scan in scans):
        what = "Gentler edits, which show only on text" if scans else "An edited neuron"
        call = _with_data(_call(answers), "TEXT")
        yield Gap(what, call.text("stealth scan", ["tokenizer"]))
    yield Gap("Crafted prompts, or backdoors that were trained in", None)


def _of_attacks(answers: Sequence[Answer], kind: _Kind, call: Call) -> Iterator[Gap]:
    """The audit, and the proofs that follow it."""
    audits = [
        (answer, result)
        for answer in answers
        if answer.question in AUDITS and isinstance(result := answer.run.result, Result)
        if result.threat.eps or not result.radii_given
    ]
    if not any(result.goal.get("target") is None for _, result in audits):
        radius: dict[str, Any] = {}
        if not call.options.keys() & {"eps", "snr"}:
            radius = {"eps": _PICTURE_RADIUS} if kind.pictures else {}
            radius = {"snr": _SNR} if kind.sound else radius
        keep = _TO_AUDIT | ThreatOptions.specs().keys() - {"change", "fill"}
        yield Gap("Crafted changes, by a full audit", call.text("audit", keep, **radius))
    plain = [(answer, result) for answer, result in audits if result.transforms is None]
    settled = any(result.proving or is_exact(result) for _, result in plain)
    provable = kind.form == "network" and kind.task.full_search and kind.task.unit == "inputs"
    if plain and provable and not (settled or kind.sound or kind.several_inputs):
        audit = _call([plain[0][0]])
        flag = "prove=True" if audit.python else "--prove"
        command = replace(audit, options={**audit.options, "prove": flag}).text()
        yield Gap("Proof that no attack exists, if the network is small", command)


def _of_others(asked: Collection[str], kind: _Kind, call: Call) -> Iterator[Gap]:
    if kind.several_inputs:  # which only an audit takes
        yield Gap("Everyday conditions, tampering or poison", None)
        return
    if kind.pictures and kind.changeable and "change" not in asked:
        what, limits = _RELIT if kind.task.locates else _MOVED
        yield Gap(what, call.text("audit", _TO_AUDIT, change=limits))
    if kind.pictures and "stress" not in asked:
        yield Gap("Blur, fog and other everyday changes", call.text("stress", _TO_STRESS))
    if kind.pictures and kind.task.patch_on and "patch" not in asked:
        yield Gap("A printed sticker", call.text("patch", _TO_PATCH))
    scans = kind.form == "network" and kind.task.scans and not kind.sound
    if "scan" not in asked and kind.form != "estimator":
        what = "A planted neuron" + f", on {FEWEST_INPUTS} inputs or more" * scans
        yield Gap(what, call.text("stealth scan", READING) if scans else None)
    if "screen" not in asked:
        command = _with_data(call, "TRAINING_DATA").text("poison screen", READING)
        screens = scans and issubclass(kind.task, Classification)
        yield Gap("Poison in the training data", command if screens else None)
