"""Results as one self-contained HTML page."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from feint import __version__
from feint.report import pictures
from feint.report.section import Plot, Section


def _plot(plot: Plot) -> str:
    from feint.report.plots import drawn  # Matplotlib is slow to import

    return pictures.data_uri("image/png", drawn(plot))


def rendered(template: str, **content: Any) -> str:
    environment = Environment(
        loader=PackageLoader("feint.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(pictures=pictures, plot=_plot, **content)


def page(title: str, sections: Sequence[Section], repeat: str = "") -> str:
    """The page's HTML. Its policy lets no script run but its own, and nothing be fetched."""
    script = files("feint.report").joinpath("templates/page.js").read_text()
    return rendered(
        "page.html",
        title=title,
        sections=sections,
        untested=list(dict.fromkeys(gap for section in sections for gap in section.untested)),
        repeat=repeat,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
    )
