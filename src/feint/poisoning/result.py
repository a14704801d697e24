"""What the poisoning drill and the screen found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from feint.poisoning import report
from feint.report.envelope import stamped
from feint.report.reportable import Reportable
from feint.report.section import Section


@dataclass
class Damage:
    """One model that was trained on poisoned data, on clean held-out inputs."""

    attack: str
    share: float
    accuracy: float
    #: The share of other classes' inputs that the trigger sends to the target: in this model, and
    #: in the control. None for flipped labels.
    success: float | None = None
    control_success: float | None = None
    #: An input before and after poisoning, with both of its labels.
    sample: tuple[Tensor, Tensor, int, int] | None = field(default=None, repr=False)


@dataclass
class Drill(Reportable):
    """Models that were trained on poisoned data, beside one that was trained on clean data."""

    #: The accuracy of the control, which was trained on the data as it is.
    accuracy: float
    runs: list[Damage]
    target: int
    #: How many inputs were trained on, and how many held out.
    split: tuple[int, int]
    class_names: Sequence[str] | None = None

    def sections(self, brief: bool = False) -> list[Section]:
        return [report.drill_section(self)]

    def record(self) -> dict[str, Any]:
        return stamped("poison drill", report.drill_record(self))


@dataclass
class Finding:
    """Something in the data that chance does not explain."""

    kind: Literal["backdoor", "wrong labels"]
    #: A backdoor's target class.
    label: int | None
    #: Positions in the data.
    indices: Tensor = field(repr=False)
    evidence: str


@dataclass(repr=False)
class Screen(Reportable):
    """How much each training input looks like poison. Its tensors have one value an input."""

    #: For each input, in the order of the data: from 0 to 1, and above 1 inside a backdoor.
    scores: Tensor
    labels: Tensor
    #: The label that each input's neighbours have most.
    likely: Tensor
    alarms: list[Finding]
    #: Why the absence of an alarm proves nothing here.
    doubt: str | None = None
    class_names: Sequence[str] | None = None
    #: Each input's file, if it has one.
    files: Sequence[str] | None = None
    #: The first inputs of the `ranking`, for the page to show: count × the shape of an input.
    most_suspect: Tensor = field(default_factory=lambda: torch.empty(0))

    def __repr__(self) -> str:
        return f"Screen(inputs={len(self.scores)}, flagged={int(self.flagged.sum())})"

    @property
    def flagged(self) -> Tensor:
        """Whether each input belongs to an alarm."""
        flags = torch.zeros_like(self.scores, dtype=torch.bool)
        for alarm in self.alarms:
            flags[alarm.indices] = True
        return flags

    @property
    def keep(self) -> Tensor:
        """The positions of the inputs to train on."""
        return (~self.flagged).nonzero()[:, 0]

    @property
    def ranking(self) -> Tensor:
        """All positions, the most suspect first."""
        return self.scores.argsort(descending=True, stable=True)

    @property
    def verdict(self) -> Literal["measured", "fail", "inconclusive"]:
        return "fail" if self.alarms else "inconclusive" if self.doubt else "measured"

    def sections(self, brief: bool = False) -> list[Section]:
        return [report.screen_section(self)]

    def record(self) -> dict[str, Any]:
        return stamped("poison screen", report.screen_record(self))
