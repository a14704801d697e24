"""Lets a notebook show a result as its report."""

from __future__ import annotations


class Shown:
    def _repr_html_(self) -> str:
        from feint.report.notebook import fragment  # only a notebook calls upward like this

        return fragment(self)
