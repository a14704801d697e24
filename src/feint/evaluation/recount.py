"""Checks that a run folder's files agree with each other. None of them needs the model."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from feint.errors import FeintError
from feint.evaluation.evidence import Verification
from feint.evaluation.report import record
from feint.evaluation.result import Result
from feint.evaluation.storage import read_file
from feint.report.dates import dated
from feint.report.output import as_json
from feint.report.repeat import shown_repeat
from feint.report.section import Section
from feint.runs.examples import own_file
from feint.runs.fingerprints import of_feint

#: The parts of `report.json` that follow from the inputs' outcomes, in every format and from 2 on.
_DERIVED = ("command", "verdict", "inputs", "clean", "noisy", "robust", "fooled", "unfinished")
_DERIVED_TABLES = ("curve", "classes", "confusions", "objects", "median_size", "ranking")
_STATES = ("proved", "withstood", "unsettled")


def miscounts(folder: Path, report: dict[str, Any], result: Result) -> Iterator[str]:
    """Where the verdict, a count or a setting is not what the rest of the folder makes it."""
    again = json.loads(as_json(result.record()))
    names = [*_DERIVED, *_DERIVED_TABLES, *_STATES * (result.format > 1)]
    names += sorted(result.task.totals(result).keys() - names)
    yield from (f"{name} in report.json" for name in names if again.get(name) != report.get(name))
    if own_file(folder, "inputs.csv").read_bytes() != record.table(result).encode(errors="replace"):
        yield "inputs.csv differs"
    if result.radii_given and list(result.radii)[-1:] != [result.threat.eps]:
        yield "the threat's radius is not the curve's largest"
    if (result.robust & ~result.clean).any() or result.sizes[result.robust].isfinite().any():
        yield "an input that is wrong or fooled counts as robust"
    if odd := set(result.indices[result.fooled].tolist()) ^ set(result.examples):
        yield f"input {min(odd)} is fooled without an example, or has one and is not fooled"
    if result.unfinished.any() and not result.cut_short:
        yield "some inputs are unfinished in a run that was not cut short"
    searched = result.clean if result.task.unit == "pixels" else result.robust
    if result.task.unit == "pixels" and not _pixels_agree(result):
        yield "a picture's pixels do not fit its outcome"
    if (result.proved & ~result.settled).any() or (result.unsettled & ~searched).any():
        yield "an input is proved or unsettled without being robust, or is both"
    whole, beyond = result.proved_radii >= result.threat.eps, result.proved_radii >= result.sizes
    if (result.threat.eps and not whole.equal(result.proved)) or result.proved_radii[beyond].any():
        yield "an input's proved radius does not fit its outcome"
    if result.transforms is not None and result.counts.proved.any():
        yield "something counts as proved, and no proof covers everyday changes"
    if report["key"]["threat"][3:] != ([report["change"]] if result.transforms else []):
        yield "the run began with other changes"
    if result.tampering and report["tampering"]["scan"]["verdict"] != result.tampering.scan.verdict:
        yield "the scan's verdict in report.json"
    asked: dict[str, Any] = {"fail_under": result.fail_under, "format": result.format}
    asked |= {name: result.settings[name] for name in ("command", "knowledge", "method", "effort")}
    asked["prove"] = result.proving
    key = {"format": 1, "prove": False} | report["key"]
    yield from (f"the run began with another {n}" for n, value in asked.items() if key[n] != value)


def _pixels_agree(result: Result) -> bool:
    total, clean, robust, _, proved = result.counts
    return bool(
        (total == result.labels).all()
        and (clean == result.predictions).all()
        and (robust == result.answers)[~result.unfinished].all()
        and ((robust < clean) == result.fooled)[~result.unfinished].all()
        and ((proved >= 0) & (proved <= result.answers) & (result.answers <= clean)).all()
        and (proved == clean)[result.proved].all()
    )


def written_by_this_feint(report: dict[str, Any]) -> bool:
    """Whether this very code wrote the run, so that its page and scan can be repeated exactly."""
    return report.get("source") == of_feint()


def check_page(
    folder: Path,
    report: dict[str, Any],
    sections: Sequence[Section],
    found: Verification,
) -> None:
    """Write the page again from `sections`, and compare. A stored digest could be forged too.

    Another Feint may have other words. Then only the page's first line can be derived again.
    """
    from feint.report.page import begins_with, is_page_of  # Jinja is slow to import

    claim, summary = "The page shows this result", sections[0].summary
    try:
        html = read_file(folder, "report.html").decode(errors="replace")
    except FeintError as error:
        found.add(claim, [str(error)])
        return
    title = f"Feint {report['command']}"
    if is_page_of(html, title, dated(sections, report), shown_repeat(report)):
        found.add(claim, [])
    elif written_by_this_feint(report):
        found.add(claim, ["report.html differs"])
    elif summary:
        wrong = not begins_with(html, summary)
        found.add("The page's first line shows this result", ["report.html differs"] * wrong)
        found.unchecked.append("The rest of the page, since another version of Feint worded it.")
    else:
        found.unchecked.append("The page, since another version of Feint worded it.")
