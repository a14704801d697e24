"""The results of `feint.verify` and `feint.compare`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

from feint.evaluation.paired_test import mcnemar
from feint.evaluation.report import evidence as report
from feint.report.envelope import stamped
from feint.report.reportable import Reportable
from feint.report.section import Section, Verdict
from feint.runs.records import copy_fields
from feint.stats import Z95


@dataclass
class Verification(Reportable):
    """The checks of a stored run. It is true if all of them hold."""

    #: Each claim that was checked, with what was found against it.
    checks: dict[str, list[str]] = field(default_factory=dict)
    #: What the run claims and could not be checked, in sentences.
    unchecked: list[str] = field(default_factory=list)
    #: The run's own verdict and counts, as they were derived again.
    summary: str = ""

    def add(self, claim: str, problems: Iterable[str]) -> None:
        self.checks[claim] = list(problems)

    def __bool__(self) -> bool:
        return not any(self.checks.values())

    @property
    def verdict(self) -> Verdict:
        return "pass" if self else "fail"

    def sections(self, brief: bool = False) -> list[Section]:
        return [report.verification_section(self)]

    def record(self) -> dict[str, Any]:
        return stamped("verify", copy_fields(report.VerificationRecord, self))


@dataclass
class Change:
    """One measure, on the same inputs in two runs."""

    inputs: int
    before: int
    #: The positions of the inputs that counted before and do not now, and the reverse.
    lost: list[int]
    gained: list[int]
    #: Whether it fell by more than chance, allowing for the other measures that were compared.
    worse: bool = False

    @property
    def after(self) -> int:
        return self.before - len(self.lost) + len(self.gained)

    @property
    def difference(self) -> float:
        return (self.after - self.before) / self.inputs

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of Agresti and Min (2005) for a paired difference."""
        net, total = self.after - self.before, self.inputs + 2
        half = Z95 * math.sqrt(len(self.lost) + len(self.gained) + 1 - net**2 / total) / total
        return max(-1.0, net / total - half), min(1.0, net / total + half)

    @property
    def chance(self) -> float:
        """The p-value of McNemar's exact test, one-sided, for a loss."""
        return float(mcnemar(len(self.lost), len(self.gained)))


@dataclass
class PixelChange(Change):
    """The same for pixels, which `inputs` and `before` count. Pictures are `lost` or `gained`."""

    #: For each picture, how many more of its pixels count now.
    differences: list[int] = field(default_factory=list)

    @property
    def after(self) -> int:
        return self.before + sum(self.differences)

    @property
    def _spread(self) -> float:
        """That of the total, if each picture's difference could as well have the other sign."""
        return math.sqrt(sum(one * one for one in self.differences))

    @property
    def interval(self) -> tuple[float, float]:
        half = Z95 * self._spread / self.inputs
        return max(-1.0, self.difference - half), min(1.0, self.difference + half)

    @property
    def chance(self) -> float:
        """The one-sided p-value for a loss, with pictures and not pixels as the sample."""
        return NormalDist(0, self._spread).cdf(sum(self.differences)) if self._spread else 1.0


@dataclass
class Comparison(Reportable):
    """The paired change between two audits of the same inputs."""

    #: By the name of the measure.
    changes: dict[str, Change]
    #: Whether the new run has an alarm that the old one lacks.
    new_alarm: bool
    #: Why the runs cannot show that nothing got worse.
    doubts: list[str]

    @property
    def regressed(self) -> bool:
        return self.new_alarm or any(change.worse for change in self.changes.values())

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.regressed else "inconclusive" if self.doubts else "pass"

    def sections(self, brief: bool = False) -> list[Section]:
        return [report.comparison_section(self)]

    def record(self) -> dict[str, Any]:
        return stamped("compare", report.comparison_record(self))
