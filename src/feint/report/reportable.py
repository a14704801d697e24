"""The base class of every result: it knows its own report."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from feint.report.section import Section


class Reportable(ABC):
    """A result that can be shown to a person, and stored as `report.json`."""

    @property
    def verdict(self) -> str:
        """The outcome in one word. A result that cannot pass or fail is "measured"."""
        return "measured"

    @abstractmethod
    def sections(self, brief: bool = False) -> list[Section]:
        """The report for a person: the page, or if `brief`, what a terminal or notebook shows."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """The content of `report.json`, as plain data."""

    def _repr_html_(self) -> str:
        """What a notebook shows. It has no style sheet that could leak into the notebook's."""
        from feint.report.page import rendered  # Jinja is slow to import

        return rendered("notebook.html", sections=self.sections(brief=True))
