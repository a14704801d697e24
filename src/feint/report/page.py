"""Results as one self-contained HTML page."""

from __future__ import annotations

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from feint import __version__
from feint.io.run_folder import PAGE_MARK
from feint.report import pictures
from feint.report.section import Plot, Section


def _plot(plot: Plot) -> str:
    from feint.report.plots import drawn  # Matplotlib is slow to import

    return pictures.data_uri("image/png", drawn(plot))


def page(title: str, sections: Sequence[Section]) -> str:
    """The page's HTML."""
    environment = Environment(
        loader=PackageLoader("feint.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        title=title,
        sections=sections,
        pictures=pictures,
        plot=_plot,
        mark=PAGE_MARK,
        version=__version__,
    )
