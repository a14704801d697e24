"""`feint.verify`: derives a stored run's verdict again from the model and the data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from feint.errors import FeintError, explained
from feint.evaluation import several_inputs, spot_check, verify_language
from feint.evaluation.evidence import Verification
from feint.evaluation.recount import check_page, miscounts, written_by_this_feint
from feint.evaluation.replay import Replay
from feint.evaluation.report import record, states, summary
from feint.evaluation.request import Request
from feint.evaluation.result import Result
from feint.evaluation.runner import can_scan
from feint.evaluation.sanity import one_answer
from feint.evaluation.shard_evaluator import ShardEvaluator
from feint.evaluation.storage import load_result, read_report, scan_from
from feint.loading import open_inputs
from feint.models.sklearn_state import has_records
from feint.options import LoadOptions, SampleOptions, SearchOptions
from feint.runs import fingerprints
from feint.runs.folder import alike
from feint.stealth.commands import run_scan
from feint.stealth.job import start, titled
from feint.stealth.result import Scan
from feint.threat_options import Threats

_OLD_PAGE = "The page, since format 1 does not store what it takes to write it again."


def verify_run(folder: Path, given: dict[str, Any]) -> Verification:
    """`feint.verify` for an audit, an attack or a scan. `given` are its other arguments."""
    found = Verification()
    report = read_report(folder)
    if report.get("command") == "stealth scan":
        with explained(f"The run in {folder} is damaged", "restore it"):
            check = verify_language.verify_scan if report.get("language") else _verify_scan
            check(folder, report, given, found)
    elif report.get("command") in ("audit", "attack"):
        _verify_audit(folder, report, given, found)
    else:
        raise FeintError(
            f"{folder} has nothing to replay; give an audit, an attack, a stress test or a stealth "
            "scan."
        )
    return found


def _verify_audit(
    folder: Path, report: dict[str, Any], given: dict[str, Any], found: Verification
) -> None:
    try:
        result = load_result(folder)
    except FeintError as error:
        found.add("The folder is whole", [str(error)])
        return
    with explained(f"The run in {folder} is damaged", "restore it"):
        request = Request.of(replayed(report["key"] | result.settings, given) | _goal(result))
        threats = Threats(result.threat, [*result.radii[:-1], result.threat.eps], result.transforms)
        found.add("The counts follow from the inputs", miscounts(folder, report, result))
        found.summary, skipped = states.summary(result), "tampering" in report["key"]["skip"]
        if result.format == 1:
            found.unchecked.append(_OLD_PAGE)
        else:
            shown = summary.sections(result, cards=record.captioned(report["gallery"]))
            check_page(folder, report, shown, found)
        stored = {name: result.fingerprints[name] for name in ("weights", "code", "probe", "data")}
    named = given["model"], given["data"], request.load, request.sample.seed
    with open_inputs(*named, takes_several=True) as job:
        evaluator, _ = request.evaluator(job, threats)
        now, unchecked = fingerprints.as_stored(job.loaded, stored["weights"], result.format)
        now["probe"] = evaluator.probe()
        found.unchecked += unchecked
        if evaluator.runtime.random:
            del now["probe"]
        differs, estimator = now["weights"] != stored["weights"], job.loaded.estimator
        if result.format == 1 and differs and estimator is not None and has_records(estimator):
            found.unchecked.append("The weights, which had no steady fingerprint in format 1.")
            del now["weights"]
        changed = [name for name in now if not alike(now[name], stored[name])]
        found.add("The model is the same", [f"its {name} changed" for name in changed])
        layout, recorded = several_inputs.record(job), result.settings["loading"].get("inputs")
        if layout or recorded:
            found.add(
                "The inputs that were held are the same", ["they changed"] * (layout != recorded)
            )
        Replay(evaluator, result).check(stored["data"], found)
        found.add("No reason for doubt was left out", _dropped_doubts(evaluator, result))
        if result.tampering is not None or (can_scan(evaluator) and not result.cut_short):
            # Whatever the folder says was skipped, since a forger could say so too.
            scan = None if result.tampering is None else result.tampering.scan
            again = evaluator.scan(len(result))
            if scan is None and skipped and result.format == 1:
                alarm = " It raises an alarm now." * bool(again.alarms)
                found.unchecked.append(f"The scan for tampering, which the run skipped.{alarm}")
            else:
                _check_alarms(report, scan, again, found)
        if found and spot_check.applies(evaluator, result):
            problems = list(spot_check.overclaims(evaluator, result))
            if problems and not written_by_this_feint(report):
                found.unchecked.append(f"A search by another version of Feint: {problems[0]} now.")
            else:
                found.add("A sample of the survivors withstands the search again", problems)
    if survivors := int(spot_check.claimed(result).sum()):
        found.unchecked.append(
            f"That all {survivors:,} inputs withstood the search. Only your own audit shows that."
        )


def replayed(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The `given` arguments with a run's stored options, but for any that could name a file."""
    loading = LoadOptions.stored_in(stored["loading"])
    if not isinstance(loading["classes"], list | None):
        raise TypeError("its classes are no list")
    if str(given["data"] if isinstance(given["data"], str | Path) else "").lower().endswith(".npy"):
        loading["label"] = "none" if loading["label"] == "none" else None
    loading["normalised"] = loading.get("normalised") or "none"  # only what the run itself undid
    search = SampleOptions.stored_in(stored) | SearchOptions.stored_in(stored)
    return loading | search | given | {"label": given["label"] or loading["label"]}


def _goal(result: Result) -> dict[str, Any]:
    """The options that give a stored run's task and goal, and its names for the classes."""
    options = result.task.stored_options(result.goal) | {"task": result.task.name}
    if result.settings["loading"]["classes"] and result.class_names:
        options["classes"] = list(result.class_names)
    return options


def _dropped_doubts(evaluator: ShardEvaluator, result: Result) -> Iterator[str]:
    """The causes of an inconclusive verdict that the answers show, and the run does not give."""
    source, labels, predictions = evaluator.source, result.labels, result.predictions
    if result.labelled != (source.labelled or source.objects is not None):
        yield "it is wrong about whether the data has labels"
    if result.format == 1 or result.cut_short:
        return
    if evaluator.near_chance(labels, predictions):
        yield "the clean accuracy is near chance"
    if result.task.useless(result.task_columns) and not result.constant:
        yield "the model's answers say nothing"
    constant = evaluator.task.doubts_constant and one_answer(labels, predictions, source.labelled)
    if constant and result.robust.any() and not result.constant:
        yield "the model gives every input the same answer"


def _check_alarms(
    report: dict[str, Any], stored: Scan | None, again: Scan, found: Verification
) -> None:
    """A new alarm always counts. The rest may differ if another Feint made the scan."""

    def units(scan: Scan | None) -> set[str]:
        return {f"unit {one.unit} of {one.layer}" for one in (scan.alarms if scan else ())}

    unknown = "that the run did not scan for" if stored is None else "that is not stored"
    problems = [f"{unit} raises one {unknown}" for unit in sorted(units(again) - units(stored))]
    others: Sequence[str] = [f"{u} raises none now" for u in sorted(units(stored) - units(again))]
    if stored is not None and stored.verdict == "clean" and again.verdict == "inconclusive":
        others = ["the scan cannot decide, and is stored as clean"]
    if written_by_this_feint(report):
        problems += others
    elif others:
        found.unchecked.append(f"A scan by another version of Feint: {'; '.join(others)}.")
    found.add("The alarms are the same", problems)


def _verify_scan(
    folder: Path, report: dict[str, Any], given: dict[str, Any], found: Verification
) -> None:
    settings, stored = report["settings"], scan_from(folder, report)
    given = replayed(settings, given) | {"label": given["label"]}
    again = run_scan(**given, run_format=report["format"]).record()
    changed = again["fingerprint"] != report["fingerprint"]
    found.add("The model is the same", ["its weights changed"] * changed)
    other = again["settings"]["sample"] != settings["sample"]
    found.add("The data's size and first inputs are the same", ["they changed"] * other)
    _check_alarms(report, stored, scan_from(None, again), found)
    found.add("The verdict follows", ["it does not"] * (report["verdict"] != stored.verdict))
    found.summary = f"Verdict: {stored.verdict}"
    if stored.differences is not None:
        found.unchecked.append("The comparison with a trusted copy.")
    if report["format"] == 1:
        found.unchecked.append(_OLD_PAGE)
        return
    if any(one["count"] > len(one["positions"]) for one in report["differences"] or ()):
        found.unchecked.append("The page, which counts more differences than report.json lists.")
        return
    with start(given) as job:
        [section] = stored.sections(class_name=job.name, bounds=job.bounds())
        about = {name: report[name] for name in ("model", "data")}
        check_page(folder, report, [titled("stealth scan", section, about)], found)
