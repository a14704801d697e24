"""`feint.verify` for the scan of a language model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from feint.errors import FeintError
from feint.evaluation.evidence import Verification
from feint.evaluation.recount import check_page, written_by_this_feint
from feint.options import TextOptions
from feint.runs.records import copy_fields, parse
from feint.stealth.language.job import completed, start
from feint.stealth.language.recognition import is_language_model
from feint.stealth.language.report import SCAN, LanguageScanRecord
from feint.stealth.language.result import LanguageAlarm, LanguageScan
from feint.stealth.language.scanner import digests_of, scan_of
from feint.stealth.result import Difference


def verify_scan(
    folder: Path, report: dict[str, Any], given: dict[str, Any], found: Verification
) -> None:
    """Scan the model again, with the run's settings, and compare."""
    stored, settings = stored_scan(report), report["settings"]
    _check_arguments(report, given)
    with start(given | TextOptions.stored_in(settings) | {"seed": settings["seed"]}) as job:
        again, now = scan_of(job), digests_of(job)
    changed = {name for name in now if now[name] != report["digests"][name]}
    found.add("The model is the same", ["its weights or settings changed"] * ("model" in changed))
    if job.texts is not None:
        found.add("The text is the same", ["it changed"] * ("text" in changed))
    _check_findings(report, stored, again, found)
    found.add("The verdict follows", ["it does not"] * (report["verdict"] != stored.verdict))
    found.summary = f"Verdict: {stored.verdict}"
    if "base" in stored.looked_at:
        found.unchecked.append("The comparison with a trusted copy.")
    if any(one["count"] > len(one["positions"]) for one in report["differences"] or ()):
        found.unchecked.append("The page, which counts more differences than report.json lists.")
    else:
        check_page(folder, report, [completed(SCAN, stored.sections()[0], report)], found)


def _check_arguments(report: dict[str, Any], given: dict[str, Any]) -> None:
    has_data = given["data"] is not None
    if not is_language_model(given["model"], has_data):
        raise FeintError("The run is a scan of a language model, and this is none; give that one.")
    for name in ("weights", "label", "trust"):
        if given[name]:
            raise FeintError(f"--{name} does not apply to a language model's scan; leave it out.")
    if has_data and report["data"] is None:
        raise FeintError("The run read no text; leave out DATA.")
    if not has_data and report["data"] is not None:
        raise FeintError("The run read text too; give the same text after the model.")


def stored_scan(report: dict[str, Any]) -> LanguageScan:
    """The scan that a `report.json` holds."""
    record = parse(LanguageScanRecord, report)
    alarms = [copy_fields(LanguageAlarm, one) for one in record.alarms]
    differences: Any = record.differences and [
        copy_fields(Difference, one, positions=_positions(one.positions))
        for one in record.differences
    ]
    return copy_fields(LanguageScan, record, alarms=alarms, differences=differences)


def _positions(listed: list[list[int]]) -> torch.Tensor:
    return torch.tensor(listed, dtype=torch.long) if listed else torch.zeros(0, 1, dtype=torch.long)


def _check_findings(
    report: dict[str, Any], stored: LanguageScan, again: LanguageScan, found: Verification
) -> None:
    """A new alarm always counts. The rest may differ if another Feint made the scan."""

    def names(scan: LanguageScan) -> set[str]:
        return {
            repr(one.layer) if one.unit is None else f"unit {one.unit} of {one.layer!r}"
            for one in scan.alarms
            if one.checks != ["base"]
        }

    problems = [f"{name} raises one that is not stored" for name in names(again) - names(stored)]
    others = [f"{name} raises none now" for name in names(stored) - names(again)]
    if stored.verdict == "clean" and again.verdict == "inconclusive":
        others.append("the scan cannot decide, and is stored as clean")
    own = replace(stored, looked_at=[check for check in stored.looked_at if check != "base"])
    if any(getattr(own, n) != getattr(again, n) for n in ("looked_at", "units", "tokens")):
        others.append("the scan looks at other units or tokens than the run says")
    if written_by_this_feint(report):
        problems += others
    elif others:
        found.unchecked.append(f"A scan by another version of Feint: {'; '.join(sorted(others))}.")
    found.add("The alarms are the same", sorted(problems))
