"""When a run was made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any

from msgspec import Meta

from feint.report.section import Section

#: A moment in UTC, as ISO 8601 writes it.
Date = Annotated[str, Meta(pattern=r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$")]


def now() -> Date:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def shown(date: Date | None) -> str:
    """A date to the minute, for a person. Runs of earlier versions have none."""
    return f"{date[:10]} {date[11:16]} UTC" if date else ""


def dated(sections: Sequence[Section], report: Mapping[str, Any]) -> list[Section]:
    """The sections of a page, headed by the date in its `report.json`."""
    return [replace(sections[0], date=shown(report.get("date"))), *sections[1:]]
