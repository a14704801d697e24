"""An audit's result, to and from a run folder. Reading one runs no code and stays inside it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save

from feint import limits
from feint.errors import FeintError, explained
from feint.evaluation.report.record_types import AuditRecord, AuditRecordFormat1, TamperingRecord
from feint.evaluation.result import (
    COLUMNS,
    LABEL_PARAMETERS,
    PARAMETERS,
    TASK_COLUMN,
    Result,
    parameter_columns_in,
    task_columns_in,
)
from feint.evaluation.table_changes import Edits, Header, TableChanges
from feint.report.envelope import Envelope
from feint.runs.examples import StoredExamples, own_file
from feint.runs.folder import FORMATS, newer_format
from feint.runs.records import as_data, copy_fields, parse
from feint.runs.threats import threat_from, threat_tensors
from feint.stealth.report import ScanRecord
from feint.stealth.result import Alarm, Difference, Exposure, Scan, Tampering
from feint.tasks import TASKS
from feint.threats.threat import Threat
from feint.threats.transforms import Changes

TABLE = "inputs.safetensors"
#: The columns that format 1 lacks.
_STATES = ("proved", "unsettled")
#: The tensors that hold a table's `Edits`.
_EDITS = ("edit_places", "edit_values")


@dataclass(frozen=True)
class StoredRun:
    """The run of a command other than `audit` and `attack`."""

    path: Path
    command: str
    #: The content of `report.json`.
    report: dict[str, Any]


def table_of(result: Result) -> bytes:
    """The content of `inputs.safetensors`: all that a result has for each input."""
    names: dict[str, Any] = {
        "classes": result.class_names and list(result.class_names),
        "files": result.files and list(result.files),
        "texts": list(result.texts),
    }
    tensors = {name: getattr(result, name) for name in COLUMNS}
    tensors |= {TASK_COLUMN + name: column for name, column in result.task_columns.items()}
    tensors |= result.parameter_columns
    if result.changes is not None:
        names["header"] = as_data(result.changes.header)
        tensors |= dict(zip(_EDITS, result.changes.edits, strict=True))
    tensors["names"] = torch.frombuffer(bytearray(json.dumps(names).encode()), dtype=torch.uint8)
    tensors |= threat_tensors(result.threat)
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
        if isinstance(report["format"], int) and report["format"] not in FORMATS:
            raise newer_format(folder, report["format"])
    parse(Envelope, report)
    return report


def load_run(path: str | os.PathLike[str]) -> Result | StoredRun:
    """Open a run folder: as a `Result` for an audit or an attack, and otherwise as its report."""
    folder = Path(path).expanduser()
    report = read_report(folder)
    with explained(f"The run in {folder} is damaged", "restore it, or run it again"):
        if report["command"] not in ("audit", "attack"):
            return StoredRun(folder, report["command"], report)
        return _result_from(folder, report)


def _result_from(folder: Path, report: dict[str, Any]) -> Result:
    tensors = load(read_file(folder, TABLE))
    names = json.loads(tensors["names"].numpy().tobytes())
    if report["format"] == 1:
        if tensors.keys() & _STATES or report.keys() & {*_STATES, "source", "gallery"}:
            raise ValueError("it claims format 1, and holds parts of a later one")
        tensors |= {name: torch.zeros_like(tensors["robust"]) for name in _STATES}
    tensors.setdefault("proved_radii", tensors["proved"].double() * report["threat"]["eps"])
    task_columns = task_columns_in(tensors)
    columns = [*(tensors[name] for name in COLUMNS), *task_columns.values()]
    if any(len(column) != len(tensors["indices"]) for column in columns):
        raise ValueError("its columns differ in length")
    stored = parse(AuditRecordFormat1 if report["format"] == 1 else AuditRecord, report)
    if (task := stored.goal["task"]) not in TASKS:
        raise FeintError(
            f"The run in {folder} is of the task {task}, which is unknown; import the code that "
            "defines it first."
        )
    examples = StoredExamples.found_in(folder, parse(list[str], report.get("files"), "files"))
    threat = threat_from(report["threat"], tensors)
    return copy_fields(
        Result,
        stored,
        **{name: tensors[name] for name in COLUMNS},
        # Parsing drops keys that it does not know, and a user's own task or norm may add some.
        **{name: report[name] for name in ("goal", "settings", "search", "format")},
        date=report.get("date"),
        repeat=report.get("repeat", ""),
        threat=threat,
        task_columns=task_columns,
        transforms=_transforms(report.get("change"), tensors, TASKS[task].several_labels),
        parameter_columns=parameter_columns_in(tensors),
        changes=_changes(names, tensors, threat),
        examples=examples,
        saved=examples.singles,
        labelled=stored.measure == "accuracy",
        class_names=names["classes"],
        files=names["files"],
        texts=[tuple(pair) for pair in names["texts"]],
        gallery=[],
        tampering=stored.tampering and _tampering(folder, stored.tampering),
        radii=[point.eps for point in stored.curve],
    )


def _changes(names: dict[str, Any], tensors: dict[str, Any], threat: Threat) -> TableChanges | None:
    if "header" not in names:
        return None
    edits = Edits(*(tensors[name] for name in _EDITS))
    changes = TableChanges(parse(Header, names["header"], "header"), threat.discrete.groups, edits)
    if not changes.fit(tensors["indices"]):
        raise ValueError("the changes that it lists do not fit its inputs")
    return changes


def _transforms(record: Any, tensors: dict[str, Any], by_label: bool) -> Changes | None:
    """The run's everyday changes, if its parameters fit them."""
    shapes = {name: (one.shape, one.dtype) for name, one in parameter_columns_in(tensors).items()}
    changes = None if record is None else Changes.of(**record)
    wanted: dict[str, object] = {}
    if changes is not None:
        wanted[PARAMETERS] = (len(tensors["indices"]), len(changes.names)), torch.float64
        if by_label:
            wanted[LABEL_PARAMETERS] = (*tensors["labels"].shape, len(changes.names)), torch.float64
    if shapes != wanted:
        raise ValueError("its parameters do not fit its changes")
    return changes


def load_result(run: Result | str | os.PathLike[str]) -> Result:
    """The result itself, or that of an audit's or an attack's folder."""
    found = run if isinstance(run, Result) else load_run(run)
    if isinstance(found, StoredRun):
        raise FeintError(f"{run} holds a run of feint {found.command}; give an audit or an attack.")
    return found


def scan_from(folder: Path | None, record: ScanRecord | dict[str, Any]) -> Scan:
    """A scan from its record, with its triggers if it has a folder."""
    scan = parse(ScanRecord, record)
    fired = any(alarm.trigger for alarm in scan.alarms)
    triggers = load(read_file(folder, "triggers.safetensors")) if folder and fired else {}
    alarms = [
        copy_fields(Alarm, one, trigger=triggers.get(str(at))) for at, one in enumerate(scan.alarms)
    ]
    differences: Any = scan.differences and [
        copy_fields(Difference, one, positions=torch.tensor(one.positions or [[]]))
        for one in scan.differences
    ]
    return copy_fields(Scan, scan, alarms=alarms, differences=differences)


def _tampering(folder: Path, record: TamperingRecord) -> Tampering:
    exposure = copy_fields(Exposure, record.exposure)
    return Tampering(scan_from(folder, record.scan), exposure, record.cost)
