"""Writes `report.html` and `report.json` into a run folder."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from feint.report import dates
from feint.report.invocation import COMMAND
from feint.report.repeat import shown_repeat, with_project
from feint.report.section import Section
from feint.runs.records import as_data

if TYPE_CHECKING:
    from feint.runs.folder import RunFolder


def as_json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def write_report(
    folder: RunFolder,
    title: str,
    sections: Sequence[Section],
    record: dict[str, Any],
    repeat: str = "",
) -> None:
    """Add `report.html` and `report.json` to a run, as its last files."""
    from feint.report.page import page  # Jinja takes as long to import as a small audit to run

    when = {"date": record.get("date") or dates.now()}
    record = with_project({**record, **when, "repeat": repeat or COMMAND.get()})
    if folder.identity is not None:
        record["identity"] = as_data(folder.identity)
    folder.write("report.html", page(title, dates.dated(sections, record), shown_repeat(record)))
    folder.write("report.json", as_json({**record, "files": folder.names()}))
