"""What an audit found."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feint.data.several_inputs import separate
from feint.errors import FeintError
from feint.evaluation.report import record, summary
from feint.evaluation.report.record_types import ColumnCounts, GoalRecord, SearchRecord, Settings
from feint.evaluation.report.table_changes import sentence
from feint.evaluation.table_changes import TableChanges
from feint.models.model import Cost
from feint.report.by_label import LabelOutcomes
from feint.report.reportable import Reportable
from feint.report.section import Section, Verdict
from feint.report.words import class_name
from feint.runs.format import FORMAT
from feint.search.causes import UNSETTLED_SHARE
from feint.stealth.result import Tampering
from feint.tasks import Task, task_named
from feint.tasks.task import Counts
from feint.threats.threat import Threat
from feint.threats.transforms import Changes

#: The fields of a result that have a row for each input.
COLUMNS = (
    *("indices", "labels", "predictions", "answers", "sizes", "proved_radii"),
    *("clean", "noisy", "robust", "proved", "unsettled", "unfinished", "exempt"),
)
#: Begins the name of each of a task's own columns, where they are kept among those.
TASK_COLUMN = "task."
#: The columns of a run with everyday changes: the parameters of each input's example (inputs × P),
#: and for a multi-label model those of each label's further example (inputs × labels × P).
PARAMETERS, LABEL_PARAMETERS = "parameters", "label_parameters"
#: Nearly all inputs fell if at most this share of the correct ones is left.
_FEW_LEFT = 0.1


def parameter_columns_in(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: columns[name] for name in (PARAMETERS, LABEL_PARAMETERS) if name in columns}


def task_columns_in(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The task's own among these columns, by the names that it gave them."""
    own = sorted(name for name in columns if name.startswith(TASK_COLUMN))
    return {name.removeprefix(TASK_COLUMN): columns[name] for name in own}


class Exhibit(NamedTuple):
    """A fooled input, kept for the report."""

    row: int
    original: Tensor
    example: Tensor
    #: What the model says before and after the change, and its probability for that, if any.
    said: Sequence[Any]
    confidences: Sequence[float | None] = (None, None)


@dataclass(repr=False)
class Result(Reportable):
    """The outcome for each audited input, in the order of the data, and what follows from it."""

    #: At the largest radius, if there are several. With `transforms`, it is the noise on top.
    threat: Threat
    #: The `task`, the goal as `text`, and its settings.
    goal: GoalRecord
    #: Each input's position in the data: 0, 1, 2, ... unless `limit` took a sample.
    indices: Tensor
    labels: Tensor
    #: The model's class, or quantity, for each input as it is.
    predictions: Tensor
    #: The model's class for each input's example; the same as `predictions` where there is none.
    answers: Tensor
    #: Whether the model gets the input right.
    clean: Tensor
    #: Whether it does so too after one random change of the threat's full size.
    noisy: Tensor
    #: Whether the model gets the input right and the whole search failed to change that.
    robust: Tensor
    #: Whether it is robust, and it was shown that no allowed change fools the model.
    proved: Tensor
    #: Whether it is robust only for want of an example: the search cannot vouch for it. A robust
    #: input that is neither proved nor unsettled has withstood the search. Where pixels are
    #: counted, a picture that has lost some may be unsettled too.
    unsettled: Tensor
    #: Whether the run was cut short before the search of the input had ended.
    unfinished: Tensor
    #: Whether the goal leaves the input alone, because it is of the target class already.
    exempt: Tensor
    #: The size of each example: 0 for an input that is wrong as it is, and infinite if none.
    #: With `transforms`, it is the size of the noise on top of the changed picture.
    sizes: Tensor
    #: The largest of the audit's radii at which the input is proved robust; 0 if there is none.
    proved_radii: Tensor
    #: From position in the data to a changed input that fools the model, for each fooled input.
    examples: Mapping[int, Tensor]
    cost: Cost
    #: The names and options that the audit was run with.
    settings: Settings
    #: What the search ran on and found in its first shard, and how many each attack fooled.
    search: SearchRecord
    #: Sentences: why the run was cut short, the model is constant or inputs are unsettled.
    doubts: list[str] = field(default_factory=list)
    cut_short: bool = False
    #: Whether that was by Ctrl-C, and not because the model is no better than chance.
    interrupted: bool = False
    #: Whether the model gives every input the same answer.
    constant: bool = False
    #: If false, the labels are the model's own predictions, and "robust" means stable.
    labelled: bool = True
    #: The least robust accuracy that passes, in percent.
    fail_under: float | None = None
    class_names: Sequence[str] | None = None
    #: Each input's file, if it has one.
    files: Sequence[str] | None = None
    gallery: list[Exhibit] = field(default_factory=list)
    #: None if that section was skipped.
    tampering: Tampering | None = None
    #: The radii of the curve, ascending. They were chosen by the audit unless `radii_given`.
    radii: Sequence[float] = ()
    radii_given: bool = True
    #: From position in the data to the example's own file in the run folder, if it has one.
    saved: Mapping[int, str] = field(default_factory=dict)
    #: For sound, the samples in a second.
    rate: int | None = None
    #: What the model says of each input and of its example, where that is text.
    texts: Sequence[tuple[str, str]] = ()
    #: For a table, the values that each example changes.
    changes: TableChanges | None = None
    #: The everyday changes that were allowed, if any were; and what `parameters` is read from.
    transforms: Changes | None = None
    parameter_columns: Mapping[str, Tensor] = field(default_factory=dict)
    #: What the task keeps for each input besides, by name: each is inputs × ....
    task_columns: Mapping[str, Tensor] = field(default_factory=dict)
    #: Of the model's `weights`, `code` and `probe` and of the `data`, if the run has a folder.
    fingerprints: Mapping[str, Any] = field(default_factory=dict)
    #: If nearly every input fell: an upper bound on the size of change at which half of them do,
    #: found by scaling down the examples of a sample, and the number of inputs in that.
    half_size: float | None = None
    half_sample: int = 0
    #: When the run ended, in UTC as ISO 8601 writes it. Runs of earlier versions have no date.
    date: str | None = None
    #: The command, or the Python call, that repeats the run.
    repeat: str = ""
    #: The format of the folder that it was read from. Format 1 has no proved or unsettled inputs.
    format: int = FORMAT

    def __len__(self) -> int:
        return len(self.clean)

    def __repr__(self) -> str:
        return (
            f"Result(inputs={len(self)}, clean_accuracy={self.clean_accuracy:.4f}, "
            f"robust_accuracy={self.robust_accuracy:.4f}, verdict={self.verdict!r})"
        )

    @property
    def task(self) -> type[Task]:
        return task_named(self.goal["task"])

    @property
    def one_method(self) -> bool:
        """Whether one named attack was run, as by `feint attack`, and not an audit's search."""
        return self.settings["command"] == "attack"

    @property
    def proving(self) -> bool:
        """Whether proofs were asked for, so that only proved inputs count towards a pass."""
        return bool(self.settings.get("prove"))

    @property
    def fooled(self) -> Tensor:
        """Whether the model got the input right until the search changed it."""
        return self.clean & ~self.robust & ~self.unfinished

    @property
    def tried(self) -> Tensor:
        """Whether the input was attacked: the model gets it right, and the goal applies to it."""
        return self.clean & ~self.exempt

    @property
    def nearly_all_fell(self) -> bool:
        """Whether so little of what was right stayed so, that the robust accuracy tells little."""
        clean, robust = (int(one[~self.exempt].sum()) for one in self.counts[1:3])
        return not self.cut_short and clean > 0 and robust <= _FEW_LEFT * clean

    @property
    def settled(self) -> Tensor:
        """Whether the input is proved robust, or has withstood the search."""
        return self.robust & ~self.unsettled

    @cached_property
    def parameters(self) -> dict[int, dict[str, float]]:
        """From position in the data to how its example's picture was changed, by name.

        Such as `{"rotate": 7.5}`. It is empty for an audit without everyday changes.
        """
        if self.transforms is None:
            return {}
        indices, rows = self.indices[self.fooled], self.parameter_columns[PARAMETERS][self.fooled]
        named = (dict(zip(self.transforms.names, row, strict=True)) for row in rows.tolist())
        return dict(zip(indices.tolist(), named, strict=True))

    def parameters_of(self, indices: Tensor) -> dict[str, Tensor]:
        """By name, the parameters of the examples at these positions in the data."""
        if self.transforms is None:
            return {}
        rows = self.parameter_columns[PARAMETERS][torch.searchsorted(self.indices, indices)]
        return dict(zip(self.transforms.names, rows.T, strict=True))

    @property
    def by_label(self) -> LabelOutcomes:
        """For a multi-label model, what became of each label of each input."""
        if not self.task.several_labels:
            raise FeintError("This run has one answer for each input; give --task multilabel.")
        return LabelOutcomes(**self.task_columns)

    @property
    def remaining(self) -> int | None:
        """Up to how many robust inputs a far longer search may break, by the search's estimate.

        None if it has none: for one named method, a detector or a recogniser, or a model whose
        gradients say little.
        """
        return self.search.get("remaining")

    @property
    def counts(self) -> Counts:
        """What the accuracies count, for each input: the input itself, or a picture's pixels."""
        return self.task.counts(self)

    @property
    def total(self) -> int:
        """The number of inputs, or of their pixels that are not ignored."""
        return int(self.counts.total.sum())

    def _share(self, counts: Tensor) -> float:
        return int(counts.sum()) / max(self.total, 1)

    @property
    def clean_accuracy(self) -> float:
        return self._share(self.counts.clean)

    @property
    def robust_accuracy(self) -> float:
        """The share of inputs for which no attack was found: an upper bound on the true share.

        For segmentation it is the share of all pictures' pixels that are right under attack.
        """
        return self._share(self.counts.robust)

    @property
    def proved_accuracy(self) -> float:
        """The share of inputs that are proved robust: a lower bound on the true share."""
        return self._share(self.counts.proved)

    def withstood(self, radius: float) -> Tensor:
        """Whether the model gets each input right, and no example this small was found.

        This is `robust` at another radius, so it includes proved and unsettled inputs.
        """
        return self.clean & ~self.unfinished & (self.sizes > radius)

    def counts_at(self, radius: float) -> tuple[Tensor, Tensor]:
        """The robust and the proved `counts` at one of the radii. Pixels have only one."""
        if self.task.unit == "pixels":
            return self.counts.robust, self.counts.proved
        return self.withstood(radius), self.proved_at(radius)

    @property
    def curve(self) -> dict[float, float]:
        """From each radius to the robust accuracy there."""
        return {r: self._share(self.counts_at(r)[0]) for r in self.radii}

    def proved_at(self, radius: float) -> Tensor:
        """Whether each input is proved robust at this radius."""
        if self.transforms is not None:
            return self.proved
        return self.proved_radii >= radius if radius else self.clean & (self.sizes > 0)

    @property
    def proved_curve(self) -> dict[float, float]:
        """From each radius to the share of inputs that are proved robust there."""
        return {r: self._share(self.counts_at(r)[1]) for r in self.radii}

    @property
    def median_size(self) -> float | None:
        """The size of change that fools half of the correct inputs, if that many were fooled."""
        median = float(self.sizes[self.tried].median())
        return median if math.isfinite(median) and self.transforms is None else None

    @property
    def missed(self) -> bool:
        """Whether the robust accuracy is under the threshold."""
        return not self._meets_threshold(self.counts.robust)

    def _meets_threshold(self, counts: Tensor) -> bool:
        return int(counts.sum()) >= Fraction(str(self.fail_under or 0)) * self.total / 100

    @property
    def few_unsettled(self) -> bool:
        """Whether so few inputs are unsettled that the robust accuracy counts as measured."""
        unsettled = int(self.counts.robust.sum() - self.counts.settled.sum())
        if self.task.unit == "inputs":  # at any radius of a curve
            unsettled = max(unsettled, sum(self.search.get("unsettled_by", {}).values()))
        return unsettled <= UNSETTLED_SHARE * self.total

    @property
    def alarmed(self) -> bool:
        """Whether the scan found what looks like a planted neuron."""
        return self.tampering is not None and self.tampering.scan.verdict == "alarm"

    @property
    def verdict(self) -> Verdict:
        """A "pass" is earned by settled inputs alone, or proved ones; never by one named method."""
        if self.cut_short or self.constant:
            return "inconclusive"
        # A miss stands even under doubt, since a better search could only lower the figure.
        if self.missed or self.alarmed:
            return "fail"
        if self.format == 1:
            earned = not self.doubts
        elif self.fail_under is None:
            earned = self.one_method or self.few_unsettled
        else:
            earned = not self.one_method and self._meets_threshold(
                self.counts.proved if self.proving else self.counts.settled
            )
        if not earned:
            return "inconclusive"
        return "measured" if self.fail_under is None else "pass"

    def class_name(self, answer: Any) -> str:
        """A class, or the labels or quantities that a model gave, in words."""
        if isinstance(answer, int | str):
            return answer if isinstance(answer, str) else class_name(self.class_names, answer)
        values = answer if isinstance(answer, list) else [answer]
        return self.task.answer_in_words(self.class_names, values)

    def explain(self, index: int) -> str:
        """A table's example in words. `index` is the row's position in the data, as in `examples`.

        Such as "income 41,200 → 42,000 turns refused into approved".
        """
        if self.changes is None:
            raise FeintError(
                "This run has no examples in words; audit a classifier or a regressor on a table."
            )
        if int(index) not in self.examples:
            raise FeintError(f"Input {int(index)} was not fooled; choose one in result.examples.")
        return sentence(self, int(torch.searchsorted(self.indices, int(index))))

    def example_inputs(self, index: int) -> dict[str, Tensor]:
        """For a model of several inputs: by name, those that change in `examples[index]`."""
        if not (layout := self.settings["loading"].get("inputs")):
            raise FeintError("This run's model has one input; its examples are in result.examples.")
        if int(index) not in self.examples:
            raise FeintError(f"Input {int(index)} was not fooled; choose one in result.examples.")
        parts = separate(self.examples[int(index)][None], dict(layout["free"]))
        return {name: part[0] for name, part in parts.items()}

    @property
    def ranking(self) -> list[ColumnCounts]:
        """A table's columns, by how many examples change them.

        It is empty unless the examples were cut down to the columns that they need, which takes a
        finished search of a model that is not random, and some columns stand out.
        """
        simplified = self.settings["method"] is None and self.search["draws"] == 1
        if self.changes is None or self.cut_short or not simplified:
            return []
        width = len(self.changes.header.names)
        free = self.threat.apply_mask(torch.ones(1, width))[0].nonzero()[:, 0].tolist()
        return self.changes.ranking({*free} - {*self.threat.discrete.fixed})

    def sections(self, brief: bool = False) -> list[Section]:
        return summary.sections(self, brief)

    def record(self) -> dict[str, Any]:
        return record.record(self)
