"""What a stress test found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from torch import Tensor

from feint.corruptions import record, report
from feint.corruptions.record import MIDDLE
from feint.errors import FeintError
from feint.models.model import Cost
from feint.report.envelope import stamped
from feint.report.reportable import Reportable
from feint.report.section import Card, Section, Verdict
from feint.tasks import Task, task_named

#: The fields of a result that have a row for each input.
COLUMNS = ("indices", "sizes", "labels", "clean", "clean_total", "right", "total")
_TEN_POINTS = Fraction(1, 10)


def _share(right: Tensor, total: Tensor) -> Fraction:
    return Fraction(int(right.sum()), max(int(total.sum()), 1))


@dataclass(repr=False)
class StressResult(Reportable):
    """The outcome for each picture under each change at each strength, and what follows from it.

    The counts are of pictures, or by the task, of their objects, pixels or pairs.
    """

    #: From each change's name to its five strengths, mildest first, at the first picture's size.
    strengths: dict[str, tuple[float, ...]]
    #: Each input's position in the data; its height and width; and its label.
    indices: Tensor
    sizes: Tensor
    labels: Tensor
    #: For each input as it is, the count that the model gets right, and the count in all.
    clean: Tensor
    clean_total: Tensor
    #: The same under the changes, as inputs × changes × strengths.
    right: Tensor
    total: Tensor
    #: The `task`, what counts as wrong as `text`, and its settings.
    goal: dict[str, Any]
    #: The names and options that the test was run with.
    settings: dict[str, Any]
    cost: Cost
    #: Sentences: why the verdict is "inconclusive".
    doubts: list[str] = field(default_factory=list)
    cut_short: bool = False
    #: Whether it was Ctrl-C that cut it short. A stored run does not keep this.
    interrupted: bool = False
    #: If false, the labels are the model's own answers, and the accuracies are stabilities.
    labelled: bool = True
    #: The least `lowest_accuracy` that passes, in percent.
    fail_under: float | None = None
    #: Each input's file, if it has one.
    files: Sequence[str] | None = None
    #: For the page, one picture at every strength of each change.
    strips: list[Card] = field(default_factory=list)
    #: Of the model's `weights`, `code` and `probe` and of the `data`, if the run has a folder.
    fingerprints: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return (
            f"StressResult(inputs={len(self)}, clean_accuracy={self.clean_accuracy:.4f}, "
            f"lowest_accuracy={self.lowest_accuracy:.4f}, verdict={self.verdict!r})"
        )

    @property
    def task(self) -> type[Task]:
        return task_named(self.goal["task"])

    def counts(self, change: str) -> tuple[Tensor, Tensor]:
        """One change's `right` and `total`, as inputs × strengths."""
        if change not in self.strengths:
            raise FeintError(f"The run did not try {change}; it has {', '.join(self.strengths)}.")
        at = list(self.strengths).index(change)
        return self.right[:, at], self.total[:, at]

    def _shares(self, change: str) -> list[Fraction]:
        return list(map(_share, *(counts.T for counts in self.counts(change))))

    @property
    def clean_accuracy(self) -> float:
        return float(_share(self.clean, self.clean_total))

    @property
    def accuracy(self) -> dict[str, tuple[float, ...]]:
        """From each change's name to the accuracy at each of its `strengths`, from 0 to 1."""
        return {name: tuple(map(float, self._shares(name))) for name in self.strengths}

    @property
    def ranking(self) -> list[str]:
        """The changes by their mean accuracy over the five strengths: the most harmful first."""
        return sorted(self.strengths, key=lambda name: sum(self._shares(name)))

    @property
    def weakest(self) -> str:
        """The change with the lowest accuracy at the middle strength."""
        return min(self.ranking, key=lambda name: self._shares(name)[MIDDLE])

    @property
    def lowest_accuracy(self) -> float:
        """The lowest accuracy of any change at the middle strength, which `fail_under` gates."""
        return float(self._shares(self.weakest)[MIDDLE])

    def costs_ten_points(self, change: str) -> float | None:
        """The mildest of a change's strengths at which accuracy is ten points down, if any is."""
        limit = _share(self.clean, self.clean_total) - _TEN_POINTS
        tried = zip(self._shares(change), self.strengths[change], strict=True)
        return next((amount for share, amount in tried if share <= limit), None)

    @property
    def missed(self) -> list[str]:
        """The changes that are under the threshold at the middle strength."""
        least = Fraction(str(self.fail_under or 0)) / 100
        return [name for name in self.ranking if self._shares(name)[MIDDLE] < least]

    @property
    def verdict(self) -> Verdict:
        if self.cut_short or self.doubts:
            return "inconclusive"
        return "fail" if self.missed else "measured" if self.fail_under is None else "pass"

    def sections(self, brief: bool = False) -> list[Section]:
        return report.sections(self, brief)

    def record(self) -> dict[str, Any]:
        return stamped("stress", record.record(self))
