"""A verification and a comparison, for a person and as data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from feint.report.section import Section, Verdict
from feint.report.words import percent
from feint.runs.records import copy_fields

if TYPE_CHECKING:
    from feint.evaluation.evidence import Comparison, Verification

_LISTED = 12


class VerificationRecord(Struct):
    """Each claim that was checked, with what was found against it."""

    verdict: Verdict
    checks: dict[str, list[str]]
    unchecked: list[str]
    summary: str


class ChangeRecord(Struct):
    """One measure in two runs. `chance` is its own p-value, and `worse` the joint decision."""

    inputs: int
    before: int
    lost: list[int]
    gained: list[int]
    worse: bool
    after: int
    difference: float
    interval: tuple[float, float]
    chance: float


class ComparisonRecord(Struct):
    verdict: Verdict
    changes: dict[str, ChangeRecord]
    new_alarm: bool
    doubts: list[str]


def _some(items: Sequence[object]) -> str:
    more = f", and {len(items) - _LISTED:,} more" * (len(items) > _LISTED)
    return ", ".join(map(str, items[:_LISTED])) + more


def verification_section(found: Verification) -> Section:
    lines = [
        ("FAILED", f"{claim}: no, {_some(problems)}") if problems else ("Holds", claim)
        for claim, problems in found.checks.items()
    ]
    lines += [("Not checked", sentence) for sentence in found.unchecked]
    lines += [("The run's result", found.summary)] * bool(found and found.summary)
    verdict = "The run holds for this model and data." if found else "Fail: the run does not hold."
    note = "See that the threat, the threshold and the data are the ones that you asked for."
    return Section("Verification", found.verdict, verdict, lines=lines, note=note)


def comparison_section(found: Comparison) -> Section:
    table, lines = [["Measure", "Old", "New", "Change", "95% interval", "Lost", "Gained"]], []
    for name, change in found.changes.items():
        low, high = (100 * end for end in change.interval)
        shares = (percent(count, change.inputs) for count in (change.before, change.after))
        points = f"{100 * change.difference:+.1f}", f"{low:+.1f} to {high:+.1f}"
        table.append([name, *shares, *points, str(len(change.lost)), str(len(change.gained))])
    for change in list(found.changes.values())[:1]:
        moved = {"Inputs lost": change.lost, "Inputs gained": change.gained}
        lines = [(name, _some(inputs)) for name, inputs in moved.items() if inputs]
    names = [name.lower() for name, change in found.changes.items() if change.worse]
    worse = [f"{name} fell by more than chance" for name in names]
    worse += ["the scan for tampering raises a new alarm"] * found.new_alarm
    verdict = {
        "fail": f"Fail: {'; '.join(worse)}.",
        "inconclusive": " ".join(["Inconclusive.", *found.doubts]),
    }.get(found.verdict, "Pass: nothing got worse by more than chance.")
    advice = "Look at the inputs that were lost, in the new run's report." * found.regressed
    table = table if found.changes else []
    return Section("Comparison", found.verdict, verdict, lines=lines, table=table, advice=advice)


def comparison_record(found: Comparison) -> ComparisonRecord:
    changes = {name: copy_fields(ChangeRecord, one) for name, one in found.changes.items()}
    return copy_fields(ComparisonRecord, found, changes=changes)
