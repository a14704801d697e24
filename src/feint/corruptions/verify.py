"""Checks a stored stress test: its files against each other, then every figure by a second run."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.corruptions.evaluator import parts
from feint.corruptions.loop import StressLoop
from feint.corruptions.record import StressRecord, table
from feint.corruptions.report import summary
from feint.corruptions.request import StressRequest
from feint.corruptions.result import StressResult
from feint.corruptions.storage import load_stress
from feint.data.shards import Shard
from feint.errors import FeintError, explained
from feint.evaluation.evidence import Verification
from feint.evaluation.recount import check_page, written_by_this_feint
from feint.evaluation.report.record import captioned
from feint.evaluation.storage import read_file, read_report
from feint.evaluation.verify import replayed
from feint.loading import open_inputs
from feint.report.output import as_json
from feint.runs import fingerprints
from feint.runs.folder import alike

#: Another machine may round this share of a figure's count the other way.
_ROUNDING = 0.005
#: A random model's two counts may differ by so many standard errors.
_STANDARD_ERRORS = 4.5
#: The options of a goal that a stress test takes.
_GOAL_OPTIONS = ("top_k", "tolerance", "logit", "threshold", "ignore")


def verify_stress(folder: Path, given: dict[str, Any]) -> Verification:
    """`feint.verify` for a stress test. `given` are its other arguments."""
    report, found = read_report(folder), Verification()
    try:
        stored = load_stress(folder)
    except FeintError as error:
        found.add("The folder is whole", [str(error)])
        return found
    with explained(f"The run in {folder} is damaged", "restore it"):
        found.add("The counts follow from the inputs", _miscounts(folder, report, stored))
        shown = replace(stored, strips=captioned(report["gallery"])).sections()
        check_page(folder, report, shown, found)
        found.summary, request = summary(stored), _request(stored, given)
        prints = {name: stored.fingerprints[name] for name in ("weights", "code", "probe", "data")}
    with open_inputs(given["model"], given["data"], request.load, request.sample.seed) as inputs:
        evaluator, stream = request.evaluator(inputs)
        now, unchecked = fingerprints.as_stored(inputs.loaded, prints["weights"])
        found.unchecked += unchecked
        if not evaluator.runtime.random:
            now["probe"] = evaluator.probe()
        changed = [name for name in now if not alike(now[name], prints[name])]
        found.add("The model is the same", [f"its {name} changed" for name in changed])
        if not found:
            return found
        digests: list[str] = []
        loop = StressLoop(evaluator)
        loop.run(_digested(parts(stream), len(stored) if stored.cut_short else None, digests))
        if loop.interrupted:
            raise KeyboardInterrupt
        again = loop.result(stored.settings, fail_under=stored.fail_under)
    same = fingerprints.digest(digests) == prints["data"] and again.indices.equal(stored.indices)
    found.add("The data is the same", ["its inputs or labels changed"] * (not same))
    if same:
        found.add("Every figure comes out again", _differences(stored, again))
    # A run may add how its threshold was chosen. Another Feint may have other words.
    if written_by_this_feint(report):
        other = not stored.goal["text"].startswith(again.goal["text"])
        found.add("It counts as wrong what it says", ["its options say otherwise"] * other)
    return found


def _request(stored: StressResult, given: dict[str, Any]) -> StressRequest:
    goal, settings = stored.task.stored_options(stored.goal), stored.settings
    options = {name: goal[name] for name in _GOAL_OPTIONS if name in goal}
    options |= {"task": stored.task.name, "change": list(stored.strengths)}
    options |= {"fill": settings["fill"], "input_range": tuple(settings["range"])}
    if isinstance(options.get("threshold"), str):  # it would be opened as a file
        raise TypeError("its threshold is no number")
    return StressRequest.of(replayed(settings, given) | options)


def _digested(stream: Iterator[Shard], most: int | None, digests: list[str]) -> Iterator[Shard]:
    """The parts until they have held `most` inputs. Each one's digest is added to `digests`."""
    seen = 0
    for part in stream:
        digests.append(fingerprints.of_shard(part))
        yield part
        if (seen := seen + len(part.x)) == most:
            return


def _miscounts(folder: Path, report: dict[str, Any], result: StressResult) -> Iterator[str]:
    """Where a figure or a setting is not what the rest of the folder makes it."""
    again = json.loads(as_json(result.record()))
    names = StressRecord.__struct_fields__
    yield from (f"{name} in report.json" for name in names if again[name] != report[name])
    if read_file(folder, "inputs.csv") != table(result).encode(errors="replace"):
        yield "inputs.csv differs"
    asked = {name: result.settings[name] for name in ("fill", "range", "limit", "seed")}
    asked |= {"fail_under": result.fail_under}
    asked["change"] = {name: list(amounts) for name, amounts in result.strengths.items()}
    yield from (f"the run began with another {n}" for n in asked if report["key"][n] != asked[n])


def _differences(stored: StressResult, again: StressResult) -> Iterator[str]:
    """Where a second run disagrees by more than rounding, or a random model's chance, explains."""
    random = again.settings["random"]

    def differs(was: tuple[Tensor, Tensor], now: tuple[Tensor, Tensor]) -> bool:
        apart = torch.stack([(now[0] - was[0]), (now[1] - was[1])]).double()
        room = _ROUNDING * now[1].sum(0)
        if random:
            return bool((apart.sum(1).abs() > room + _STANDARD_ERRORS * apart.norm(dim=1)).any())
        return bool((apart.abs().sum(1) > room).any())

    if stored.strengths != again.strengths or not stored.sizes.equal(again.sizes):
        yield "the strengths are not those that this Feint tries"
        return
    if stored.labelled != again.labelled:
        yield "it is wrong about whether the data has labels"
    if differs((stored.clean, stored.clean_total), (again.clean, again.clean_total)):
        yield "the clean figure differs"
    for name in stored.strengths:
        if differs(stored.counts(name), again.counts(name)):
            yield f"{name} differs"
    if again.doubts and stored.verdict != "inconclusive":
        yield f"a reason for doubt was left out ({again.doubts[0]})"
    elif stored.verdict == "pass" and again.verdict == "fail" and not random:
        yield "it misses the threshold now"
