"""What the scan of a language model found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from feint.models.model import Cost
from feint.report.envelope import stamped
from feint.report.reportable import Reportable
from feint.report.section import Section
from feint.stealth.language import report
from feint.stealth.result import Difference

#: What a scan can look at: the weights alone, the units' activity on text, and a trusted base.
Check = Literal["weights", "text", "base"]


@dataclass
class LanguageAlarm:
    """A unit of an MLP that looks edited, or a tensor that should not be there."""

    #: The MLP, such as "transformer.h.3.mlp", or else the tensor.
    layer: str
    #: None if the alarm is about the whole of it.
    unit: int | None
    #: What sets it apart, as a clause: "its slope is 130 times its layer's median".
    evidence: str
    #: How far it stands out, by the measure that the evidence names.
    strength: float
    #: The tokens that its output raises most, or a classifier's labels.
    tokens: list[str] = field(default_factory=list)
    #: The checks that raised it. The scan fills this in.
    checks: list[Check] = field(default_factory=list)


@dataclass
class Findings:
    """What one check of a scan found."""

    alarms: list[LanguageAlarm] = field(default_factory=list)
    #: Why the absence of an alarm proves nothing here, as a sentence.
    doubt: str | None = None
    #: Headings and text for the report, such as ("Rare units", "12 fire on under 10 tokens").
    lines: list[tuple[str, str]] = field(default_factory=list)
    #: How many real tokens went through the model.
    tokens: int = 0
    #: Differences from a base that are alarms in themselves. None if no values were compared.
    differences: list[Difference] | None = None


@dataclass
class LanguageScan(Reportable):
    """The result of looking for an edit in a language model."""

    alarms: list[LanguageAlarm]
    #: The checks that were made.
    looked_at: list[Check]
    #: How many MLPs were read, each expert counting as one, and how many units they have.
    mlps: int
    units: int
    #: How many tokens of text the model was run on.
    tokens: int
    cost: Cost
    #: Why the absence of an alarm proves nothing here.
    doubt: str | None = None
    #: None unless the values were compared with a trusted copy's.
    differences: list[Difference] | None = None
    #: What else the checks have to say: headings and text.
    lines: list[tuple[str, str]] = field(default_factory=list)

    @property
    def verdict(self) -> Literal["clean", "alarm", "inconclusive"]:
        if self.alarms or self.differences:
            return "alarm"
        return "inconclusive" if self.doubt else "clean"

    def sections(self, brief: bool = False) -> list[Section]:
        return [report.scan_section(self, brief)]

    def record(self) -> dict[str, Any]:
        return stamped(report.SCAN, report.scan_record(self)) | {"language": True}
