"""Scans and exposures, for a person and as data."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from feint.models.model import Cost
from feint.report.section import Panel, Section, Verdict
from feint.report.words import cost_text
from feint.runs.records import copy_fields

if TYPE_CHECKING:
    from feint.stealth.result import Difference, Exposure, Scan, Tampering

#: The most positions listed for one tensor that differs from a trusted copy.
_LISTED = 10_000
TONES: dict[str, Verdict] = {"clean": "pass", "alarm": "fail", "inconclusive": "inconclusive"}


class AlarmRecord(Struct):
    """An alarm. If it has a `trigger`, that is in `triggers.safetensors`, under its position."""

    layer: str
    unit: int
    target: int
    strength: float
    evidence: str
    trigger: bool


class DifferenceRecord(Struct):
    """A tensor that differs from the trusted copy at `count` positions. The first are listed."""

    name: str
    kind: Literal["changed", "reshaped", "added", "removed"]
    positions: list[list[int]]
    largest: float
    count: int


class ScanRecord(Struct):
    """A scan for a planted neuron."""

    verdict: Literal["clean", "alarm", "inconclusive"]
    alarms: list[AlarmRecord]
    inputs: int
    units: int
    idle: int
    fingerprint: str
    cost: Cost
    doubt: str | None
    differences: list[DifferenceRecord] | None


def difference_records(differences: list[Difference] | None) -> list[DifferenceRecord] | None:
    if differences is None:
        return None
    return [
        copy_fields(DifferenceRecord, one, positions=one.positions[:_LISTED]) for one in differences
    ]


def scan_record(scan: Scan) -> ScanRecord:
    alarms = [copy_fields(AlarmRecord, one, trigger=one.trigger is not None) for one in scan.alarms]
    differences = difference_records(scan.differences)
    return copy_fields(ScanRecord, scan, alarms=alarms, differences=differences)


def in_brief(tampering: Tampering) -> list[tuple[str, str]]:
    """An audit's sections on tampering, in a line each."""
    scan, share = tampering.scan, tampering.exposure.share
    found = {"clean": "no alarm", "alarm": "ALARM"}.get(scan.verdict, f"inconclusive: {scan.doubt}")
    lines = [("Tampering", f"{found.rstrip('.')} ({cost_text(tampering.cost)})")]
    if share is None:
        return lines
    could = f"whoever can edit the weights could hide a backdoor for {share:.0%} of inputs"
    return [*lines, ("Exposure", f"{could}, as in nearly all networks; no sign of tampering")]


def _where(difference: Difference) -> str:
    """The rows and columns that differ, where they are few."""
    if not difference.positions.shape[1]:
        return f"the node {difference.name}"
    values = f"{difference.name}: {difference.count:,} values by up to {difference.largest:.3g}"
    if difference.kind == "reshaped" and not difference.count:
        return f"{difference.name}: it has another shape"
    if difference.count > len(difference.positions):
        return values
    parts = []
    for name, column in zip(("row", "column"), difference.positions.T, strict=False):
        places = column.unique().tolist()
        few = len(places) <= 6
        parts.append(f"{name} {', '.join(map(str, places))}" if few else f"{len(places):,} {name}s")
    return f"{values} ({'; '.join(parts)})"


def difference_lines(differences: list[Difference] | None) -> list[tuple[str, str]]:
    if differences == []:
        return [("Trusted copy", "every weight is the same")]
    return [(one.kind.capitalize(), _where(one)) for one in differences or ()]


def scan_section(
    scan: Scan, class_name: Callable[[int], str], bounds: tuple[float, float]
) -> Section:
    """The alarms, and any differences from a trusted copy."""
    count = len(scan.alarms)
    looks = "looks" if count == 1 else "look"
    found = [f"{count} of the model's units {looks} planted"] * bool(count)
    found += ["it differs from the trusted copy"] * bool(scan.differences)
    verdicts = {
        "clean": "Clean: no unit looks planted.",
        "alarm": f"Alarm: {', and '.join(found)}.",
        "inconclusive": f"Inconclusive. {scan.doubt}",
    }
    section = Section(
        "Scan for a planted neuron",
        TONES[scan.verdict],
        verdicts[scan.verdict],
        lines=[
            ("Read", f"{scan.units:,} units on {scan.inputs:,} inputs; {scan.idle:,} never fire"),
            ("Fingerprint", scan.fingerprint),
            ("Cost", cost_text(scan.cost)),
        ],
        note="A plant can be made to evade this scan; repair disarms a quiet neuron, found or not.",
        gallery="Inputs that fire them, found by ascent",
    )
    section.lines += difference_lines(scan.differences)
    if scan.alarms:
        section.note = "Missing weights or normalisation can raise an alarm too; check both first."
        section.table = [["Layer", "Unit", "Pushes", "By", "Why it is no dead unit"]]
    for alarm in scan.alarms:
        pushed = class_name(alarm.target)
        section.table.append(
            [alarm.layer, str(alarm.unit), pushed, f"{alarm.strength:,.1f}", alarm.evidence]
        )
        if alarm.trigger is not None:
            panel = Panel(alarm.trigger, *bounds, "Pushes", pushed, "fail")
            section.cards.append((f"{alarm.layer}, unit {alarm.unit}", [panel]))
    return section


def exposure_section(exposure: Exposure) -> Section:
    """The share of inputs that each layer exposes, beside the theory."""
    title = "Exposure to a stealth attack"
    if exposure.share is None:
        return Section(title, "inconclusive", f"Inconclusive. {exposure.doubt}")
    worst = max(exposure.layers, key=lambda layer: layer.share)
    headings = ["Layer", "Exposed", *map(str.capitalize, worst.shares), "Triggers"]
    section = Section(
        title,
        "measured",
        "Whoever can edit the weights could add a neuron that changes the answer for one chosen "
        f"input, and that {exposure.m:,} validation inputs do not show. That would work for "
        f"{worst.share:.1%} of inputs.",
        context="Being open to this is a property of nearly all networks, and no sign of "
        "tampering. It is a reason to guard the model's file.",
        lines=[("Most exposed", worst.layer), ("Cost", cost_text(exposure.cost))],
        table=[[*headings, "Dimension", "Theorem 2", "Effective", "Theorem 2", "Lipschitz"]],
        note=f"Counted by leaving one input out at a time, with γ = {exposure.gamma:g}. "
        "Theorem 2 is shown at the nominal and at the effective dimension.",
    )
    for layer in exposure.layers:
        row = [layer.layer, *(f"{s:.1%}" for s in (layer.share, *layer.shares.values()))]
        row += [f"{layer.triggers:,}", f"{layer.dimension:,}", f"{layer.bound:.1%}"]
        row += [f"{layer.effective_dimension:.1f}", f"{layer.effective_bound:.1%}"]
        section.table.append([*row, f"{layer.lipschitz:.3g}"])
    if (found := exposure.concentration) is not None:
        section.lines.append((
            "Concentration",
            f"a class fills a ball of radius {found.radius:.3g} in {found.effective_dimension:.1f} "
            f"effective dimensions, with C = {found.c:.3g}",
        ))  # fmt: skip
        if found.predicted is not None:
            section.lines.append((
                "Theorem 1",
                f"the threat moves the last features by {found.shift:.3g}, which puts "
                f"{found.predicted:.1%} of inputs within reach of their class's edge",
            ))  # fmt: skip
    return section
