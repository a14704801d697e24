"""Checks a stored multi-label run's outcome for each label, by its examples and its proofs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from feint.data.shards import Shard
from feint.evaluation.change_replay import rebuilt
from feint.evaluation.result import LABEL_PARAMETERS, PARAMETERS, Result
from feint.evaluation.shard_evaluator import ShardEvaluator
from feint.report.by_label import LabelOutcomes
from feint.tasks.multilabel import WrongLabel, only


def label_problems(
    evaluator: ShardEvaluator,
    result: Result,
    shard: Shard,
    rows: slice,
    further: Mapping[tuple[int, int], Tensor],
    rounding: Callable[[Tensor], Tensor],
) -> Iterator[str]:
    """What is wrong with these `rows` of the result, which are the shard's.

    `further` are the examples besides each input's own, by its position in the data and a label.
    `rounding` says by how much each row of scores may differ on another machine.
    """
    runtime, goal, threat = evaluator.runtime, evaluator.task.goal, result.threat
    assert isinstance(goal, WrongLabel)
    device, y = runtime.model.device, evaluator.task.ground_truth(runtime, shard)[1]
    stored = LabelOutcomes(**{name: flags[rows] for name, flags in result.task_columns.items()})
    labels, predictions = result.labels[rows], result.predictions[rows]
    if any(part.shape != y.shape for part in (labels, predictions, *vars(stored).values())):
        yield "the run has another number of labels"
        return
    # Without labels, a tie may make the model's own answer another one here.
    truth, y = y, 2 * labels - 1

    def judged(at: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """The labels that are wrong at these points, and those too near their threshold to tell."""
        outputs, scores = (part.cpu() for part in runtime.judge(points.to(device)))
        near = goal.margins(scores, y[at]).abs() <= rounding(scores.nan_to_num(0, 0, 0))[:, None]
        return goal.wrong(outputs, y[at]), near

    wrong, tied = judged(torch.arange(len(y)), shard.x)
    shown, refuted = wrong | tied, torch.zeros_like(wrong)
    plain = shard._replace(x=evaluator.tags.plain(shard.x))
    for label, at, points in _examples(result, plain, further):
        x, allowed = plain.x[at], torch.ones(len(at), dtype=torch.bool)
        if result.transforms is not None:
            own = result.parameter_columns[PARAMETERS if label is None else LABEL_PARAMETERS][rows]
            x, allowed, _ = rebuilt(result, x, own[at] if label is None else own[at, label], points)
        inside = (allowed & threat.contains(x, points, threat.radii(x)))[:, None]
        made_wrong, near = judged(at, evaluator.tags.tagged(points, shard.indices[at]))
        shown[at] |= (made_wrong | near) & inside
        refuted[at] |= made_wrong & ~near & inside
    checks = {
        "is not the data's": (y != truth) & (~tied | evaluator.source.labelled),
        "has another answer": ((wrong == stored.clean) & ~tied)
        | ((predictions == labels) != stored.clean),
        "is fooled by no example": stored.fooled & ~shown,
        "is robust, and an example fools it": stored.robust & refuted,
        "has no consistent outcome": _inconsistent(result, rows, stored),
        "is not proved": _unproved(evaluator, shard, y, stored.proved & ~result.proved[rows, None]),
        "cannot be proved under everyday changes": stored.proved & (result.transforms is not None),
    }
    for what, flags in checks.items():
        for row, label in flags.nonzero().tolist():
            yield f"label {label} of input {int(shard.indices[row])} {what}"


def _examples(
    result: Result, shard: Shard, further: Mapping[tuple[int, int], Tensor]
) -> Iterator[tuple[int | None, Tensor, Tensor]]:
    """All examples, by label or None for the inputs' own: rows of the shard, and one for each."""
    place = {index: row for row, index in enumerate(shard.indices.tolist())}
    groups: dict[int | None, dict[int, Tensor]] = defaultdict(dict)
    groups[None] = {row: result.examples[at] for at, row in place.items() if at in result.examples}
    for (index, label), point in further.items():
        if index in place and 0 <= label < result.labels.shape[1]:
            groups[label][place[index]] = point
    for key, group in groups.items():
        if fitting := {row: one for row, one in group.items() if one.shape == shard.x.shape[1:]}:
            yield (
                key,
                torch.tensor(list(fitting)),
                torch.stack([p.to(shard.x) for p in fitting.values()]),
            )


def _inconsistent(result: Result, rows: slice, stored: LabelOutcomes) -> Tensor:
    """Where a label's flags contradict each other, or those of its input."""
    odd = (stored.fooled & stored.robust) | ((stored.fooled | stored.robust) & ~stored.clean)
    odd |= (stored.proved | stored.unsettled) & ~stored.robust | (stored.proved & stored.unsettled)
    odd |= (stored.clean.all(1) != result.clean[rows])[:, None]
    if result.radii_given and not result.cut_short:
        odd |= stored.clean & ~stored.fooled & ~stored.robust
        odd |= (stored.robust.all(1) != result.robust[rows])[:, None]
        odd |= result.unsettled[rows, None] & ~stored.unsettled
    return odd


def _unproved(evaluator: ShardEvaluator, shard: Shard, y: Tensor, claimed: Tensor) -> Tensor:
    """Those of the `claimed` proofs (inputs × labels) that cannot be repeated."""
    failed = torch.zeros_like(claimed)
    for label in claimed.any(0).nonzero()[:, 0].tolist():
        radii = claimed[:, label].double() * evaluator.threat.eps
        failed[:, label] = ~evaluator.proves(shard, radii, only(y, label))
    return failed
