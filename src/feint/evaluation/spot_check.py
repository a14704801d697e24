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


def claimed(result: Result) -> Tensor:
    """The inputs that are stored as having withstood the search."""
    return result.settled & ~result.proved & ~result.exempt


def applies(evaluator: ShardEvaluator, result: Result) -> bool:
    """Whether the verdict rests on such inputs, and on a search that the settings describe."""
    repeatable = evaluator.task.full_search and result.settings["method"] is None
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
        again, among = run.result(result.settings), torch.isin(part.indices, wanted)
        # Whether a random model fooled_by to one call is a matter of chance.
        lost = again.unsettled if evaluator.runtime.random else again.unsettled | again.fooled
        count, total = int(lost[among].sum()), int(among.sum())
        if count <= _TOLERATED * total or (part is shard and count <= 2):
            return
    yield f"{count:,} of {total:,} that were searched again are fooled or unsettled"
