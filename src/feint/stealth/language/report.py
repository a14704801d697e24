"""The scan of a language model, for a person and as data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from feint.models.model import Cost
from feint.report.section import Section
from feint.runs.records import copy_fields
from feint.stealth.report import TONES, DifferenceRecord, difference_lines, difference_records

if TYPE_CHECKING:
    from feint.stealth.language.result import LanguageScan

SCAN = "stealth scan"
#: The most alarms, and the most tensors that differ, that a terminal lists.
_SHOWN = 20
UNTESTED = ["Backdoors that were trained in, or edits spread over many units.", "Crafted prompts."]


class LanguageAlarmRecord(Struct):
    """A unit that looks edited, or with no `unit`, a tensor that should not be there."""

    layer: str
    unit: int | None
    evidence: str
    strength: float | None
    tokens: list[str]
    checks: list[Literal["weights", "text", "base"]]


class LanguageScanRecord(Struct):
    """A scan of a language model. `looked_at` lists the checks that were made."""

    verdict: Literal["clean", "alarm", "inconclusive"]
    alarms: list[LanguageAlarmRecord]
    looked_at: list[Literal["weights", "text", "base"]]
    mlps: int
    units: int
    tokens: int
    cost: Cost
    doubt: str | None
    differences: list[DifferenceRecord] | None
    lines: list[tuple[str, str]]


def scan_record(scan: LanguageScan) -> LanguageScanRecord:
    alarms = [  # JSON has no infinity
        copy_fields(
            LanguageAlarmRecord,
            one,
            strength=one.strength if abs(one.strength) < float("inf") else None,
        )
        for one in scan.alarms
    ]
    differences = difference_records(scan.differences)
    return copy_fields(LanguageScanRecord, scan, alarms=alarms, differences=differences)


def visible(text: str) -> str:
    """Text from a checkpoint, with escapes for whatever a terminal would obey or hide."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def quoted(token: str) -> str:
    """A token in quotes, so that its spaces show."""
    return f'"{visible(token)}"'


def _verdict(scan: LanguageScan) -> str:
    if scan.verdict == "inconclusive":
        return f"Inconclusive. {scan.doubt}"
    if scan.verdict == "alarm":
        units = sum(alarm.unit is not None for alarm in scan.alarms)
        found = [f"{units:,} of the model's units look{'s' * (units == 1)} edited"] * bool(units)
        if others := len(scan.alarms) - units:
            found.append(f"{others:,} of its parts {'is' if others == 1 else 'are'} out of place")
        found += ["it differs from the trusted copy"] * bool(scan.differences)
        return f"Alarm: {', and '.join(found)}."
    if scan.differences == []:
        return "Clean: every weight is as in the trusted copy, and no unit looks edited."
    seen = ["in the weights"]
    seen += [f"on {scan.tokens:,} tokens of text"] * ("text" in scan.looked_at)
    seen += ["beside the base"] * ("base" in scan.looked_at)
    if len(seen) == 1:
        return "Clean, from the weights alone: no unit looks edited. Gentler edits need text."
    return f"Clean: no unit looks edited {', '.join(seen[:-1])} or {seen[-1]}."


def _advice(scan: LanguageScan) -> str:
    if scan.verdict == "clean" and "text" not in scan.looked_at and scan.differences is None:
        return "Scan it again with a file of ordinary text after the model's name."
    if scan.verdict == "clean":
        return "Pin this revision of the model, and scan any later one."
    if scan.verdict == "inconclusive" and not scan.mlps:
        return "Scan a copy that Feint can read, or compare it with a trusted one with --against."
    if scan.differences and not scan.alarms:
        return "If it is meant to be a fine-tune of that copy, add --fine-tuned. If not, go back."
    return ""


def scan_section(scan: LanguageScan, brief: bool = False) -> Section:
    """What was looked at, the alarms, and any differences from a trusted copy."""
    most = _SHOWN if brief else None
    lines = [("Weights", f"{scan.units:,} units in {scan.mlps:,} MLPs")]
    unused = "given, but not used" if "text" in scan.looked_at else "none was read"
    lines.append(("Text", f"{scan.tokens:,} tokens" if scan.tokens else unused))
    lines += scan.lines
    lines += difference_lines(scan.differences and scan.differences[:most])
    if most and (more := len(scan.differences or ()) - most) > 0:
        lines.append(("Also different", f"{more:,} more tensors, which --json and --out list"))
    if most and len(scan.alarms) > most:
        lines.append(("Alarms", f"the first {most} of {len(scan.alarms):,}; --json lists all"))
    if scan.doubt and scan.verdict == "alarm":
        lines.append(("Doubt", scan.doubt))
    lines.append(("Cost", f"{scan.cost.seconds:.1f} s"))
    rows = [
        [
            visible(alarm.layer),
            "all" if alarm.unit is None else str(alarm.unit),
            " ".join(map(quoted, alarm.tokens)),
            visible(alarm.evidence),
        ]
        for alarm in scan.alarms[:most]
    ]
    return Section(
        "Scan for an edited neuron",
        TONES[scan.verdict],
        visible(_verdict(scan)),
        lines=[(heading, visible(text)) for heading, text in lines],
        table=[["Layer", "Unit", "Pushes", "Evidence"], *rows] if rows else [],
        note="This finds edits of a few neurons, not backdoors that were trained in.",
        advice=_advice(scan),
        untested=UNTESTED,
    )
