"""Results as one self-contained HTML page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from feint import __version__
from feint.core.result import Exhibit, Result
from feint.io.run_folder import PAGE_MARK
from feint.report import summary
from feint.report.pictures import picture


def _card(result: Result, exhibit: Exhibit) -> dict[str, Any]:
    threat, row = result.threat, exhibit.row
    change = exhibit.example - exhibit.original
    largest = max(float(change.abs().max()), 1e-30)
    return {
        "title": result.files[row] if result.files else f"Input {int(result.indices[row])}",
        "original": picture(exhibit.original, threat.low, threat.high),
        "change": picture(change, -largest, largest),
        "example": picture(exhibit.example, threat.low, threat.high),
        "label": result.class_name(int(result.labels[row])),
        "answer": result.class_name(int(result.answers[row])),
        "size": f"{float(threat.size(change[None])):.3g}",
    }


def page(title: str, results: Sequence[Result]) -> str:
    """A page with a section for each result."""
    environment = Environment(
        loader=PackageLoader("feint.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        title=title,
        sections=[(result, [_card(result, e) for e in result.gallery]) for result in results],
        summary=summary,
        mark=PAGE_MARK,
        version=__version__,
    )
