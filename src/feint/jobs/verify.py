"""Is this result real? Replays a stored run through a model, with no search."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import FeintError, explained
from feint.core.evidence import Verification
from feint.core.randomness import derive, seeded
from feint.core.result import Result
from feint.io import fingerprints, images, sounds
from feint.io.examples import StoredExamples, own_file
from feint.io.results import load_result, read_report
from feint.io.run_folder import alike
from feint.io.shards import Shard, as_inputs, as_tensor
from feint.io.targets import Places
from feint.jobs import stealth
from feint.jobs.files import Inputs, PathLike
from feint.jobs.request import Request
from feint.jobs.searcher import Searcher
from feint.jobs.stealth_job import Request as StealthRequest
from feint.jobs.threats import Threats
from feint.report import record
from feint.tasks import Wishes

#: A margin within this share of the scores' size is a tie, which another machine may round away.
_TIE = 1e-4
_NUMBERS = ("size", "rate", "seconds", "mean", "std")


def verify(
    run: PathLike,
    model: Any,
    data: Any,
    *,
    weights: PathLike | None = None,
    label: str | None = None,
    device: str | torch.device | None = None,
    trust: bool = False,
) -> Verification:
    """Check that a run was made with this model and data, and that its examples and counts hold.

    The folder may come from a stranger: no code or path that it names is ever opened.
    """
    folder, found = Path(run).expanduser(), Verification()
    report, given = (
        read_report(folder),
        Inputs(model, data, weights, device=device, trust=trust, label=label),
    )
    if report.get("command") == "stealth scan":
        with explained(f"The run in {folder} is damaged", "restore it"):
            _verify_scan(report, given, found)
        return found
    if report.get("command") not in ("audit", "attack"):
        raise FeintError(
            f"{folder} has nothing to replay; give an audit, an attack or a stealth scan."
        )
    try:
        result = load_result(folder)
    except FeintError as error:
        found.add("The folder is whole", [str(error)])
        return found
    with ExitStack() as stack:
        with explained(f"The run in {folder} is damaged", "restore it"):
            request, threats = _request(result, given), Threats(result.threat, [result.threat.eps])
            found.add("The counts follow from the inputs", _miscounts(folder, report, result))
            stored = {
                name: result.fingerprints[name] for name in ("weights", "code", "probe", "data")
            }
        job, searcher = request.open(stack, bool(result.saved), threats)
        first = next(searcher.shards())
        searcher.threat = replace(result.threat, eps=0.0)  # a curve's radius may be the widest
        searcher.meet(first)
        searcher.threat = result.threat
        now = {**fingerprints.of_model(job.loaded), "probe": searcher.probe(first)}
        unsteady = ("probe",) * searcher.runtime.random
        parts = [
            name for name in now if name not in unsteady and not alike(now[name], stored[name])
        ]
        found.add("The model is the same", [f"its {name} changed" for name in parts])
        _replay(searcher, result, stored["data"], found)
        if result.tampering is not None:
            before, after = result.tampering.scan.alarms, searcher.scan(len(result)).alarms
            found.add(
                "The alarms are the same",
                _alarm_changes(*([vars(a) for a in one] for one in (before, after))),
            )
    return found


def _request(result: Result, given: Inputs) -> Request:
    """The stored settings that are numbers or words. Those that could name a file are not used."""
    settings, goal = result.settings, result.goal
    if not isinstance(settings["loading"]["classes"], list | None):
        raise TypeError("its classes are no list")
    loading = {name: settings["loading"][name] for name in _NUMBERS}
    is_npy = isinstance(given.data, str | Path) and str(given.data).lower().endswith(".npy")
    label = given.label or (
        None if is_npy and settings["loading"]["label"] != "none" else settings["loading"]["label"]
    )
    names = (
        list(result.class_names or settings["loading"]["classes"])
        if settings["loading"]["classes"]
        else None
    )
    target = goal.get("target")
    if target is not None and goal["task"] != "transcribe":
        target = Places(torch.tensor(target))
    known = {
        name: goal[name]
        for name in ("top_k", "tolerance", "logit", "goal", "threshold", "rooms")
        if name in goal
    }
    inputs = replace(
        given, classes=names, label=label and str(label), task=str(goal["task"]), **loading
    )
    return Request(
        inputs, Wishes(target, **known), limit=settings["limit"], seed=settings["seed"]
    ).checked()


def _miscounts(folder: Path, report: dict[str, Any], result: Result) -> Iterator[str]:
    again = record.as_data(record.record(result))
    judged = (
        "verdict",
        "inputs",
        "clean",
        "noisy",
        "robust",
        "fooled",
        "unfinished",
        "curve",
        "classes",
        "objects",
    )
    yield from (f"{name} in report.json" for name in judged if again.get(name) != report.get(name))
    if own_file(folder, "inputs.csv").read_bytes() != record.table(result).encode(errors="replace"):
        yield "inputs.csv differs"
    if result.radii_given and list(result.radii)[-1:] != [result.threat.eps]:
        yield "the threat's radius is not the curve's largest"
    if (result.robust & ~result.clean).any() or result.sizes[result.robust].isfinite().any():
        yield "an input that is wrong or fooled counts as robust"
    if odd := set(result.indices[result.fooled].tolist()) ^ set(result.examples):
        yield f"input {min(odd)} is fooled without an example, or has one and is not fooled"


def _replay(searcher: Searcher, result: Result, data: str, found: Verification) -> None:
    problems: dict[str, list[str]] = {"clean": [], "examples": []}
    digests, done = [], 0
    for number, shard in enumerate(searcher.shards()):
        if done >= len(result) and result.cut_short:
            break
        digests.append(fingerprints.of_shard(shard))
        rows, done = slice(done, done + len(shard.x)), done + len(shard.x)
        if torch.equal(result.indices[rows], shard.indices):
            with seeded(derive(searcher.seed, 1, number), searcher.model.device):
                for kind, problem in _replay_shard(searcher, result, rows, shard):
                    problems[kind].append(problem)
        else:
            problems["clean"].append(f"shard {number} holds other inputs")
    found.add(
        "The data is the same",
        ["its inputs or labels changed"]
        * (fingerprints.digest(digests) != data or done != len(result)),
    )
    found.add(f"The model's answers to {len(result):,} inputs are the same", problems["clean"])
    found.add(
        f"All {len(result.examples):,} examples lie in the threat and fool it", problems["examples"]
    )


def _replay_shard(
    searcher: Searcher, result: Result, rows: slice, shard: Shard
) -> Iterator[tuple[str, str]]:
    runtime, goal, threat, device = (
        searcher.runtime,
        searcher.task.goal,
        result.threat,
        searcher.model.device,
    )
    x, y = shard.x.to(device), searcher.task.aimed(runtime, shard)[1].to(device)

    def judged(points: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and whether they are too near the boundary to tell."""
        outputs, scores = runtime.judge(points)
        margins = goal.margins(scores, y).amin(1).abs()
        if runtime.random:  # a vote could go either way
            return outputs, goal.margins(outputs, y).amin(1).abs() < 0.35
        room = max(_TIE, 2 * torch.finfo(searcher.model.dtype).eps) * scores.abs().amax(1)
        return outputs, (margins <= room) & searcher.task.raced

    outputs, tied = judged(x, y)
    for at in shard.indices[
        ((goal.right(outputs, y).cpu() != result.clean[rows]) & ~tied.cpu())
    ].tolist():
        yield "clean", f"input {at}"
    for kind, read in (
        ("example", result.examples.__getitem__),
        ("file", lambda at: _single(result, at, x)),
    ):
        held = result.examples if kind == "example" else result.saved
        stored = {row: read(at) for row, at in enumerate(shard.indices.tolist()) if at in held}
        yield from (
            ("examples", f"the {kind} of input {int(shard.indices[row])} has another shape")
            for row, point in stored.items()
            if point.shape != x.shape[1:]
        )
        if not (these := [row for row, point in stored.items() if point.shape == x.shape[1:]]):
            continue
        points = torch.stack([stored[row].to(x) for row in these])
        outputs, tied = judged(points, y[these])
        # A file's levels are exact, and their nearest floats are not.
        radii = threat.radii(x[these]) * (1 if kind == "example" else 1 + 1e-4)
        good = threat.contains(x[these], points, radii) & (goal.fooled(outputs, y[these]) | tied)
        if kind == "example":
            good &= threat.measured(x[these], points) <= result.sizes[rows][these].to(device) * (
                1 + 1e-9
            )
            if not searcher.task.raced:
                good &= (
                    goal.answers(outputs, y[these]).cpu().eq(result.answers[rows][these]).to(device)
                )
        yield from (
            ("examples", f"the {kind} of input {at}")
            for at in shard.indices[these][~good.cpu()].tolist()
        )


def _single(result: Result, index: int, like: Tensor) -> Tensor:
    """An example from its own file, or an empty tensor if that cannot be read."""
    assert isinstance(result.examples, StoredExamples)
    file, shape = own_file(result.examples.folder, result.saved[index]), like.shape[1:]
    try:
        with explained(str(file), ""):
            if file.suffix == ".npy":
                return as_tensor(np.load(file, mmap_mode="r", allow_pickle=False).reshape(shape))
            if file.suffix == ".wav":
                return as_tensor(sounds.decoded(file)[0]).view(shape)
            levels = as_tensor(
                images.opened(file, file, lambda image: np.atleast_3d(np.asarray(image)))
            )
            first = len(shape) == 3 and shape[0] in (1, 3)
            levels = (levels.permute(2, 0, 1) if first else levels).reshape(1, *shape)
            return as_inputs(levels, torch.tensor([index]), result.threat.bounds, like.dtype)[0]
    except FeintError:
        return torch.empty(0)


def _alarm_changes(stored: list[dict[str, Any]], now: list[dict[str, Any]]) -> Iterator[str]:
    before, after = ({(one["layer"], one["unit"]) for one in alarms} for alarms in (stored, now))
    yield from (f"unit {unit} of {layer} raises none now" for layer, unit in sorted(before - after))
    yield from (
        f"unit {unit} of {layer} raises one that is not stored"
        for layer, unit in sorted(after - before)
    )


def _verify_scan(report: dict[str, Any], given: Inputs, found: Verification) -> None:
    settings = report["settings"]
    given = replace(given, **{name: settings["loading"][name] for name in _NUMBERS})
    again = stealth.scan(
        StealthRequest(given, settings["limit"], settings["seed"], None, False), None
    ).record
    found.add(
        "The model is the same",
        ["its weights changed"] * (again["fingerprint"] != report["fingerprint"]),
    )
    other = again["settings"]["sample"] != settings["sample"]
    found.add("The data's size and first inputs are the same", ["they changed"] * other)
    found.add("The alarms are the same", _alarm_changes(report["alarms"], again["alarms"]))
