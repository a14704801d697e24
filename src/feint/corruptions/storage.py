"""A stress test's result, to and from a run folder. Reading one runs no code."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save

from feint.corruptions.record import STRENGTHS, StressRecord, table
from feint.corruptions.result import COLUMNS, StressResult
from feint.errors import explained
from feint.evaluation.report.record import captions
from feint.evaluation.storage import TABLE, read_file, read_report
from feint.options import PathLike
from feint.report.output import write_report
from feint.runs.folder import RunFolder
from feint.runs.records import copy_fields, parse
from feint.tasks import task_named
from feint.threats.transforms import CHANGES


def write_stress(folder: RunFolder, result: StressResult, key: dict[str, Any], repeat: str) -> None:
    """Add all of a run's files to its folder."""
    files = bytearray(json.dumps(result.files and list(result.files)).encode())
    tensors = {name: getattr(result, name).contiguous() for name in COLUMNS}
    folder.write(TABLE, save(tensors | {"files": torch.frombuffer(files, dtype=torch.uint8)}))
    folder.write("inputs.csv", table(result))
    content = result.record() | {"key": key, "gallery": captions(result.strips)}
    write_report(folder, "Feint stress", result.sections(), content, repeat)


def load_stress(run: StressResult | PathLike) -> StressResult:
    """The result itself, or that of a stress test's folder, without its pictures."""
    if isinstance(run, StressResult):
        return run
    report = read_report(folder := Path(run).expanduser())
    with explained(f"The run in {folder} is damaged", "restore it, or run it again"):
        stored, tensors = parse(StressRecord, report), load(read_file(folder, TABLE))
        files = parse(list[str] | None, json.loads(tensors["files"].numpy().tobytes()), "files")  # type: ignore[arg-type]
        if unknown := stored.changes.keys() - CHANGES.keys():
            raise ValueError(f"it has the change {min(unknown)}, which is unknown")
        if not isinstance(stored.goal["text"], str):
            raise TypeError("its goal is not in words")
        task_named(stored.goal["task"])
        result = copy_fields(
            StressResult,
            stored,
            strengths={name: tuple(one.strengths) for name, one in stored.changes.items()},
            settings=report["settings"],
            files=files,
            **{name: tensors[name] for name in COLUMNS},
        )
        _check_counts(result)
    return result


def _check_counts(result: StressResult) -> None:
    each, cells = (len(result),), (len(result), len(result.strengths), STRENGTHS)
    shapes = {"indices": each, "clean": each, "clean_total": each, "sizes": (*each, 2)}
    for name, shape in (shapes | {"right": cells, "total": cells}).items():
        if (column := getattr(result, name)).shape != shape or column.is_floating_point():
            raise ValueError(f"its column {name} does not fit the others")
    if not len(result) or len(result.files or result.labels) != len(result):
        raise ValueError("its columns differ in length")
    for right, total in ((result.clean, result.clean_total), (result.right, result.total)):
        if ((right < 0) | (right > total)).any():
            raise ValueError("more is right than was counted")
