"""Searches a few of a stored run's survivors again, since no file can show that a search ran."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from feint.data.shards import Shard
from feint.evaluation.result import Result
from feint.evaluation.shard_evaluator import ShardEvaluator
from feint.evaluation.shard_loop import ShardLoop

_SAMPLE = 8
#: An honest run on another machine loses far less than this share of its survivors.
_TOLERATED = 0.25
#: A picture counts as lost if the search now vouches for this share of its pixels fewer.
_PIXELS_TOLERATED = 0.03


def claimed(result: Result) -> Tensor:
    """The inputs that are stored as having withstood the search, or have a label that is."""
    return _withstood(result).any(1)


def _withstood(result: Result) -> Tensor:
    """As inputs × claims: one for each label of a multi-label model, and otherwise one."""
    if result.task.several_labels:
        return result.by_label.withstood
    return ((result.counts.settled > result.counts.proved) & ~result.exempt)[:, None]


def _lost(result: Result, random: bool) -> Tensor:
    """As `_withstood`. Whether a random model is fooled in one call is a matter of chance."""
    if result.task.several_labels:
        return result.by_label.unsettled | result.by_label.fooled
    return (result.unsettled if random else result.unsettled | result.fooled)[:, None]


def applies(evaluator: ShardEvaluator, result: Result) -> bool:
    """Whether the verdict rests on such inputs, and on a search that the settings describe."""
    searched = evaluator.task.full_search or evaluator.task.goal.graded
    repeatable = searched and result.settings["method"] is None
    earned = result.format > 1 and result.verdict in ("pass", "measured")
    return repeatable and result.radii_given and earned and bool(claimed(result).any())


def overclaims(evaluator: ShardEvaluator, result: Result) -> Iterator[str]:
    """A complaint if many inputs that are stored as having withstood the search do not.

    It looks at the shard that has most of them. A sample gives the search less to learn from than
    the audit had, so one that does badly is only the reason to search the whole shard again.
    """
    wanted = result.indices[claimed(result)]
    shard = max(evaluator.shards(), key=lambda one: int(torch.isin(one.indices, wanted).sum()))
    rows = torch.isin(shard.indices, wanted).nonzero()[:, 0]
    few = rows[:: max(1, len(rows) // _SAMPLE)][:_SAMPLE]
    evaluator = replace(evaluator, first=shard)
    for part in (Shard(shard.indices[few], shard.x[few], shard.y[few]), shard):
        run = ShardLoop(evaluator)
        run.search([part])
        if run.interrupted:
            raise KeyboardInterrupt
        rows = torch.isin(result.indices, part.indices)
        again, among = run.result(result.settings), _withstood(result)[rows]
        lost = _lost(again, evaluator.runtime.random)
        if evaluator.task.goal.graded:
            fewer = result.counts.settled[rows] - again.counts.settled
            lost = (fewer > _PIXELS_TOLERATED * again.counts.total)[:, None]
        count, total = int(lost[among].sum()), int(among.sum())
        if count <= _TOLERATED * total or (part is shard and count <= 2):
            return
    yield f"{count:,} of {total:,} that were searched again are fooled or unsettled"
