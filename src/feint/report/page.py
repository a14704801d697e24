"""Results as one self-contained HTML page."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from feint import __version__
from feint.report import pictures
from feint.report.section import Plot, Section
from feint.report.small_plots import small_plot

#: How many characters of a table fit across a phone.
_PHONE = 45
_PICTURE = re.compile(r'src="data:(?:image/(?:png|jpeg|svg\+xml)|audio/wav);base64,[\w+/=]*"')


def _plot(plot: Plot) -> str:
    if plot.ticks:
        return pictures.data_uri("image/svg+xml", small_plot(plot).encode())
    from feint.report.plots import drawn  # Matplotlib is slow to import

    return pictures.data_uri("image/png", drawn(plot))


@cache
def _templates() -> Environment:
    """Made once, since it keeps the templates that it has compiled."""
    return Environment(
        loader=PackageLoader("feint.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _too_wide(table: Sequence[Sequence[str]]) -> bool:
    """Whether a phone cannot show the columns side by side, even with their text wrapped."""
    cells = [cell for row in table for cell in row]
    widths = (
        max(map(len, " ".join(column).split()), default=0) + 1
        for column in zip(*table, strict=False)
    )
    return sum(widths) > _PHONE or max(map(len, cells)) > 2 * _PHONE


def rendered(template: str, **content: Any) -> str:
    return (
        _templates()
        .get_template(template)
        .render({"pictures": pictures, "plot": _plot, "too_wide": _too_wide} | content)
    )


def page(title: str, sections: Sequence[Section], repeat: str = "", **drawing: Any) -> str:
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
        **drawing,
    )


def is_page_of(html: str, title: str, sections: Sequence[Section], repeat: str) -> bool:
    """Whether this is exactly the page of these sections, apart from what its pictures show.

    Those are left out because their bytes depend on the versions of Matplotlib and Pillow.
    """

    def blank(*_: Any) -> str:
        return ""

    blanks = SimpleNamespace(picture=blank, spectrogram=blank, player=blank)
    expected = page(title, sections, repeat, pictures=blanks, plot=blank)
    return _PICTURE.sub('src=""', html) == expected.encode(errors="replace").decode()


def begins_with(html: str, summary: str) -> bool:
    """Whether the first thing on the page is this summary."""
    return html.partition("<body>")[2].lstrip().startswith(f'<p id="summary">{summary}</p>')
