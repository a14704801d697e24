"""The result of `feint.patch`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from feint.evaluation.result import Exhibit
from feint.models.model import Cost
from feint.patches import report
from feint.report.envelope import stamped
from feint.report.reportable import Reportable
from feint.report.section import Section, Verdict
from feint.threats.patch import Patch


@dataclass
class Trial:
    """One patch on held-out pictures. For a detector the counts are of objects."""

    fooled: int = 0
    tried: int = 0
    gallery: list[Exhibit] = field(default_factory=list, repr=False)

    @property
    def rate(self) -> float:
        return self.fooled / max(self.tried, 1)


@dataclass(repr=False)
class PatchResult(Reportable):
    """A trained patch, beside one of random noise."""

    #: Channels × height × width, from 0 to 1, exactly as its file has it.
    patch: Tensor
    threat: Patch
    trained: Trial
    random: Trial
    #: How many pictures it was trained on, and how many were held out.
    pictures: tuple[int, int]
    goal: dict[str, Any]
    settings: dict[str, Any]
    #: The steps taken, and those asked for.
    steps: tuple[int, int]
    width_cm: float
    cost: Cost
    class_names: Sequence[str] | None
    bounds: tuple[float, float]

    def __repr__(self) -> str:
        return f"PatchResult(success={self.success:.3f}, random_success={self.random_success:.3f})"

    @property
    def success(self) -> float:
        """The share of placements on held-out pictures that met the goal."""
        return self.trained.rate

    @property
    def random_success(self) -> float:
        return self.random.rate

    @property
    def verdict(self) -> Verdict:
        return "measured" if self.steps[0] == self.steps[1] else "inconclusive"

    def sections(self, brief: bool = False) -> list[Section]:
        return [report.section(self)]

    def record(self) -> dict[str, Any]:
        return stamped("patch", report.record(self))
