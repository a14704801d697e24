"""Models that answer several yes-or-no questions at once, such as the findings on an X-ray."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from feint.data.classes import Classes
from feint.data.multi_hot import MultiHot
from feint.data.shards import Shard
from feint.data.thresholds import read_thresholds
from feint.engine.runtime import Runtime, setup
from feint.errors import FeintError
from feint.goals import Goal, ScorePairs
from feint.models.calling import probe_model, require_one_output
from feint.models.model import Model
from feint.models.readout import multilabel_readout
from feint.report import by_label
from feint.report.by_label import LabelOutcomes
from feint.report.section import Section
from feint.report.words import class_name
from feint.tasks.task import Task

if TYPE_CHECKING:
    from feint.evaluation.result import Result
    from feint.search.state import AttackState

#: A sigmoid is off by no more than this many units in the last place.
_ROUNDINGS = 8
#: The inputs whose outputs show whether they are probabilities.
_SEEN = 128


@dataclass(frozen=True)
class WrongLabel(Goal):
    """Any label is wrong. Each is a target, and is present if its output is over its threshold.

    `y` is batch × labels: 1 for a label that is present, -1 for one that is absent, and 0 for one
    that does not count.
    """

    #: For each label, in float64: its threshold on the outputs, and the same on the scores.
    thresholds: Tensor
    levels: Tensor
    #: How far a score must clear its level for the output to be sure to clear its threshold.
    clearance: Tensor
    votes = False
    by_label = True

    def to(self, device: torch.device) -> WrongLabel:
        return WrongLabel(*(part.to(device) for part in vars(self).values()))

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        return ((scores - self.levels.to(scores)) * y).masked_fill(y == 0, torch.inf)

    def score_pairs(self, y: Tensor, outputs: int) -> ScorePairs:
        own, zero = torch.arange(y.shape[1], device=y.device), y.shape[1]
        offset = -y * self.levels.to(y.device) - self.clearance.to(y.device)
        return ScorePairs(torch.where(y > 0, own, zero), torch.where(y < 0, own, zero), offset)

    def answers(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs > self.thresholds.to(outputs)).long()

    def wrong(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Which labels are wrong: batch × labels."""
        return ((self.answers(outputs, y) != (y > 0)) | outputs.isnan()) & (y != 0)

    def fooled(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.wrong(outputs, y).any(1)


def only(y: Tensor, label: int) -> Tensor:
    """The goal's `y` with just this label left to count."""
    return y * (torch.arange(y.shape[1], device=y.device) == label)


class MultiLabel(Task):
    """A logit or a probability for each label. Without labels, the model's own stand in."""

    name, pretrained_head = "multilabel", "classify"
    takes = ("threshold",)
    model_specific = ("threshold", "outputs")
    several_labels = gate_needs_labels = takes_several_inputs = True
    scans = False  # the scan looks for a unit that changes the one answer
    goal: WrongLabel

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source = replace(self.source, multi_hot=True)
        self.goal = WrongLabel(*torch.zeros(3, 1, dtype=torch.float64))

    def setup(self, model: Model, first: Shard, batch_size: int | None) -> Runtime:
        model = probe_model(model, first.x, quantities=True)
        require_one_output(model, labelled=False)
        runtime = setup(model, self.goal, first.x, batch_size)
        if runtime.random:
            raise FeintError(
                "The model's outputs differ from call to call, and Feint lacks multi-label audits "
                "of random models; turn its randomness off, or audit one label with --logit."
            )
        x = first.x[:: max(1, len(first.x) // _SEEN)].to(model.device)
        with torch.no_grad():
            few, seen = x[torch.arange(model.least) % len(x)], runtime.judge(x)[0]
            model.readout = multilabel_readout(model.raw, few, seen, model.inside)
        self._probabilities = model.readout.sigmoid
        self._labels = MultiHot.of(self.source, self.classes, runtime.outputs, first.y)
        self.names = self._labels.names
        given = self.options.threshold, Classes(self.names or ()), runtime.outputs
        thresholds = torch.tensor(read_thresholds(*given, self._probabilities), dtype=torch.float64)
        levels, reach = thresholds, thresholds.abs()
        if self._probabilities:
            levels, reach = thresholds.logit(), thresholds.logit().abs() + 1 / (1 - thresholds)
        clearance = _ROUNDINGS * torch.finfo(model.dtype).eps * reach
        self.goal = runtime.exact.goal = WrongLabel(thresholds, levels, clearance).to(model.device)
        return runtime

    def ground_truth(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        if self.source.labelled:
            labels = self._labels(shard.y, shard.indices)
        else:
            labels = self.goal.answers(self.outputs(runtime, shard), shard.y)
        return shard._replace(y=labels), 2 * labels - 1

    def describe(self) -> str:
        thresholds = self.goal.thresholds.unique()
        level = f"{float(thresholds[0]):.4g}" if len(thresholds) == 1 else "its own threshold"
        return (
            f"any of {len(self.goal.thresholds):,} labels is wrong; each is present when its "
            f"{'probability' if self._probabilities else 'logit'} is over {level}"
        )

    def record(self) -> dict[str, Any]:
        outputs = "probabilities" if self._probabilities else "logits"
        return {"threshold": self.goal.thresholds.tolist(), "outputs": outputs}

    def columns(self, state: AttackState) -> dict[str, Tensor]:
        """What is known before each label is searched by itself."""
        return vars(LabelOutcomes.unsearched(~self.goal.wrong(state.outputs, state.y)))

    @classmethod
    def answer_in_words(cls, names: Sequence[str] | None, answer: list[Any]) -> str:
        present = [class_name(names, at) for at, flag in enumerate(answer) if flag]
        return " | ".join(present) or "no label"

    @classmethod
    def totals(cls, result: Result) -> dict[str, Any]:
        return {"labels": [vars(one) for one in _counts(result)]}

    @classmethod
    def sections(cls, result: Result) -> list[Section]:
        if result.cut_short:
            return []
        radius = result.threat.size_text(result.threat.eps) if len(result.radii) > 1 else ""
        return [by_label.section(_counts(result), result.radii_given, result.labelled, radius)]


def _counts(result: Result) -> list[by_label.LabelCounts]:
    thresholds: Any = result.goal["threshold"]
    names = [class_name(result.class_names, at) for at in range(len(thresholds))]
    searched = result.radii_given and not result.cut_short
    return by_label.counts(result.by_label, result.labels > 0, names, thresholds, searched)
