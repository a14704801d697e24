"""The result of `feint.hardening`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from feint.corruptions.result import StressResult
from feint.defences import report
from feint.evaluation.result import Result
from feint.report.envelope import stamped
from feint.report.reportable import Reportable
from feint.report.section import Section, Verdict
from feint.stealth.result import Exposure


@dataclass(repr=False)
class Trained:
    """One trained model, with its audit on inputs that played no part in making it."""

    model: nn.Module
    #: Its bottleneck's width, if it has one.
    width: int | None
    #: The training's log: its steps, validation accuracies, and the problems that it corrected.
    course: dict[str, Any]
    audit: Result | None = None
    exposure: Exposure | None = None

    @property
    def held_out(self) -> list[float]:
        """The clean and the robust accuracy on the inputs that chose the weights."""
        return self.course["chosen"]


@dataclass(repr=False)
class Hardened(Reportable):
    """The model that was kept, and any others that were tried."""

    kept: Trained
    tried: list[Trained]
    #: How many inputs trained it, chose its weights and audited it.
    split: tuple[int, int, int]
    before: Result | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    #: After training against everyday changes, the stress tests of the model given and that kept.
    stress_before: StressResult | None = None
    stress_after: StressResult | None = None

    @property
    def verdict(self) -> Verdict:
        return self.kept.audit.verdict if self.kept.audit else "measured"

    def sections(self, brief: bool = False) -> list[Section]:
        return report.sections(self)

    def record(self) -> dict[str, Any]:
        return stamped("harden", report.record(self))
