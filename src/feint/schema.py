"""The JSON Schema of `report.json`, generated from the record types.

After changing one, run `python -m feint.schema` to write `runs/report.schema.json` again.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import msgspec

from feint.corruptions.record import StressRecord
from feint.defences.report import HardenRecord
from feint.evaluation.report.evidence import ComparisonRecord, VerificationRecord
from feint.evaluation.report.record_types import AuditRecord, AuditRecordFormat1
from feint.overview.result import ReviewRecord
from feint.patches.report import PatchRecord
from feint.poisoning.report import DrillRecord, ScreenRecord
from feint.report.envelope import Envelope
from feint.stealth.language.drill_report import LanguageExposure, LanguagePlantRecord
from feint.stealth.language.report import LanguageScanRecord
from feint.stealth.report import ScanRecord
from feint.stealth.result import ExposureRecord

FILE = Path(__file__).parent / "runs" / "report.schema.json"
#: Each record type, and the values in the envelope that call for it.
_CONTENTS: dict[type, dict[str, list[Any]]] = {
    AuditRecord: {"command": ["audit", "attack"], "format": [2]},
    AuditRecordFormat1: {"command": ["audit", "attack"], "format": [1]},
    StressRecord: {"command": ["stress"]},
    PatchRecord: {"command": ["patch"]},
    HardenRecord: {"command": ["harden"]},
    DrillRecord: {"command": ["poison drill"]},
    ScreenRecord: {"command": ["poison screen"]},
    ScanRecord: {"command": ["stealth scan"], "language": [False]},
    LanguageScanRecord: {"command": ["stealth scan"], "language": [True]},
    ExposureRecord: {"command": ["stealth exposure"], "language": [False]},
    LanguageExposure: {"command": ["stealth exposure"], "language": [True]},
    LanguagePlantRecord: {"command": ["stealth plant"], "language": [True]},
    VerificationRecord: {"command": ["verify"]},
    ComparisonRecord: {"command": ["compare"]},
    ReviewRecord: {"command": ["report"]},
}


def _condition(when: dict[str, list[Any]]) -> dict[str, Any]:
    """Only the report of a language model has the key "language"."""
    required = {"required": ["language"]} if when.get("language") == [True] else {}
    return {"properties": {key: {"enum": among} for key, among in when.items()}, **required}


def report_schema() -> dict[str, Any]:
    """The envelope, and for each command, the content that goes with it."""
    (envelope, *contents), definitions = msgspec.json.schema_components([Envelope, *_CONTENTS])
    cases = [
        {"if": _condition(when), "then": then}
        for when, then in zip(_CONTENTS.values(), contents, strict=True)
    ]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Feint's report.json, formats 1 and 2",
        "allOf": [envelope, *cases],
        "$defs": definitions,
    }


if __name__ == "__main__":
    FILE.write_text(json.dumps(report_schema(), indent=1) + "\n")
