"""An audit's result, to and from a run folder. Reading one runs no code and stays inside it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save

from feint import limits
from feint.errors import FeintError, explained
from feint.evaluation.result import COLUMNS, Result
from feint.models.model import Cost
from feint.runs.examples import StoredExamples, own_file
from feint.runs.folder import FORMATS, newer_format
from feint.runs.threats import threat_from
from feint.runs.threats import threat_record as threat_record
from feint.stealth.result import (
    Alarm,
    Concentration,
    Difference,
    Exposure,
    LayerExposure,
    Scan,
    Tampering,
)

TABLE = "inputs.safetensors"
#: The columns that format 1 lacks.
_STATES = ("proved", "unsettled")


@dataclass(frozen=True)
class StoredRun:
    """The run of a command other than `audit` and `attack`."""

    path: Path
    command: str
    #: The content of `report.json`.
    report: dict[str, Any]


def table_of(result: Result) -> bytes:
    """The content of `inputs.safetensors`: all that a result has for each input."""
    names = {
        "classes": result.class_names and list(result.class_names),
        "files": result.files and list(result.files),
        "texts": list(result.texts),
    }
    tensors = {name: getattr(result, name) for name in COLUMNS}
    tensors["names"] = torch.frombuffer(bytearray(json.dumps(names).encode()), dtype=torch.uint8)
    if result.threat.mask is not None:
        tensors["mask"] = result.threat.mask
    if spans := getattr(result.threat, "spans", None):
        tensors["spans"] = torch.stack(spans)
    return save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})


def read_file(folder: Path, name: str) -> bytes:
    """One of the run's own files, unless it is a link or too large."""
    limits.require(file := own_file(folder, name), file.stat().st_size, limits.TABLE_BYTES)
    return file.read_bytes()


def read_report(folder: Path) -> dict[str, Any]:
    """The content of a run's `report.json`, if this Feint knows its format."""
    if not (folder / "report.json").exists():
        raise FeintError(f"{folder} holds no finished run; give a folder that --out wrote.")
    with explained(f"{folder / 'report.json'} is not Feint's report", "restore it"):
        report = json.loads(read_file(folder, "report.json"))
        if report["tool"] != "feint":
            raise ValueError("another program wrote it")
        if report["format"] not in FORMATS:
            raise newer_format(folder, report["format"])
    return report


def load_run(path: str | os.PathLike[str]) -> Result | StoredRun:
    """Open a run folder: as a `Result` for an audit or an attack, and otherwise as its report."""
    folder = Path(path).expanduser()
    report = read_report(folder)
    with explained(f"The run in {folder} is damaged", "restore it, or run it again"):
        if report["command"] not in ("audit", "attack"):
            return StoredRun(folder, report["command"], report)
        tensors = load(read_file(folder, TABLE))
        names = json.loads(tensors["names"].numpy().tobytes())
        if report["format"] == 1:
            if tensors.keys() & _STATES or report.keys() & {*_STATES, "source", "gallery"}:
                raise ValueError("it claims format 1, and holds parts of a later one")
            tensors |= {name: torch.zeros_like(tensors["robust"]) for name in _STATES}
        if any(len(tensors[name]) != len(tensors["indices"]) for name in COLUMNS):
            raise ValueError("its columns differ in length")
        examples = StoredExamples.found_in(folder, report["files"])
        columns: dict[str, Any] = {name: tensors[name] for name in COLUMNS}
        return Result(
            threat_from(report["threat"], tensors),
            report["goal"],
            **columns,
            examples=examples,
            cost=Cost(**report["cost"]),
            settings=report["settings"],
            search=report["search"],
            doubts=report["doubts"],
            cut_short=report["cut_short"],
            interrupted=report["format"] > 1 and report["interrupted"],
            constant=report["format"] > 1 and report["constant"],
            labelled=report["measure"] == "accuracy",
            fail_under=report["fail_under"],
            class_names=names["classes"],
            files=names["files"],
            tampering=report["tampering"] and _tampering(folder, report["tampering"]),
            radii=[point["eps"] for point in report["curve"]],
            radii_given=report["radii_given"],
            saved=examples.singles,
            rate=report["rate"],
            texts=[tuple(pair) for pair in names["texts"]],
            fingerprints=report["fingerprints"],
            format=report["format"],
        )


def load_result(run: Result | str | os.PathLike[str]) -> Result:
    """The result itself, or that of an audit's or an attack's folder."""
    found = run if isinstance(run, Result) else load_run(run)
    if isinstance(found, StoredRun):
        raise FeintError(f"{run} holds a run of feint {found.command}; give an audit or an attack.")
    return found


def _made(kind: Any, record: dict[str, Any], **parts: Any) -> Any:
    return kind(**{f.name: record[f.name] for f in fields(kind)} | parts)


def scan_from(folder: Path | None, scan: dict[str, Any]) -> Scan:
    """A scan from its record, with its triggers if it has a folder."""
    fired = any(alarm["trigger"] for alarm in scan["alarms"])
    triggers = load(read_file(folder, "triggers.safetensors")) if folder and fired else {}
    alarms = [
        _made(Alarm, one, trigger=triggers.get(str(at))) for at, one in enumerate(scan["alarms"])
    ]
    differences = scan["differences"] and [
        _made(Difference, one, positions=torch.tensor(one["positions"] or [[]]))
        for one in scan["differences"]
    ]
    return _made(Scan, scan, alarms=alarms, differences=differences, cost=Cost(**scan["cost"]))


def _tampering(folder: Path, record: dict[str, Any]) -> Tampering:
    exposure = record["exposure"]
    return Tampering(
        scan_from(folder, record["scan"]),
        _made(
            Exposure,
            exposure,
            layers=[LayerExposure(**layer) for layer in exposure["layers"]],
            cost=Cost(**exposure["cost"]),
            concentration=exposure["concentration"] and Concentration(**exposure["concentration"]),
        ),
        Cost(**record["cost"]),
    )
