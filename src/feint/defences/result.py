"""The result of `feint.hardening`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from feint.corruptions.result import StressResult
from feint.defences import report
from feint.defences.outcome import Outcome, outcome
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
        """The clean and the robust accuracy on the inputs that chose the weights, if any did."""
        return self.course["chosen"]

    @property
    def gained_in_checks(self) -> bool:
        """Whether the weights that were chosen were more robust there than those at the start."""
        return bool(self.held_out) and self.held_out[1] > self.course["history"][0][2]


@dataclass(repr=False)
class Hardened(Reportable):
    """The model that was kept, and any others that were tried."""

    kept: Trained
    tried: list[Trained]
    #: How many inputs were set aside to train it, to choose its weights and to audit it.
    split: tuple[int, int, int]
    #: How many classes the model has.
    classes: int
    before: Result | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    #: After training against everyday changes, the stress tests of the model given and that kept.
    stress_before: StressResult | None = None
    stress_after: StressResult | None = None
    #: Whether audits were asked for. If so, only a lack of time leaves one out.
    audited: bool = True
    #: Sentences on what the data lacks.
    shortages: list[str] = field(default_factory=list)

    @property
    def has_threat(self) -> bool:
        """False with `eps=0` and no change, where training is not adversarial."""
        return bool(self.settings["threat"]["eps"] or self.settings["changes"])

    @property
    def epochs(self) -> float:
        """How many times training went over its data."""
        return self.kept.course["seen"] / self.split[0]

    @property
    def outcome(self) -> Outcome:
        """One of "gain", "unclear", "no gain", "collapse", "unaudited" and "trained"."""
        return outcome(self)

    @property
    def verdict(self) -> Verdict:
        """It is "fail" if nothing was gained, or if clean accuracy collapsed."""
        if self.outcome in ("no gain", "collapse"):
            return "fail"
        if self.outcome in ("unclear", "unaudited"):
            return "inconclusive"
        return self.kept.audit.verdict if self.kept.audit else "measured"

    def sections(self, brief: bool = False) -> list[Section]:
        return report.sections(self)

    def record(self) -> dict[str, Any]:
        return stamped("harden", report.record(self))
