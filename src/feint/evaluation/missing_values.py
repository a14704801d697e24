"""Whether a model takes the missing values in its data."""

from __future__ import annotations

import torch
from torch import Tensor

from feint.data.shards import Shard
from feint.data.source import Source
from feint.engine.runtime import Runtime
from feint.errors import BadDataError, FeintError
from feint.threats.threat import missing


def completed(x: Tensor) -> Tensor:
    """The inputs, with the median of the others in place of each missing value."""
    gaps = missing(x)
    return x if gaps is None else torch.where(gaps, x.nanmedian(0).values.nan_to_num(0.0), x)


def require_taken(runtime: Runtime, source: Source, shard: Shard) -> None:
    """Name a missing value on which the model fails, or for which it answers NaN."""
    if (gaps := missing(shard.x)) is None:
        return

    def fails(x: Tensor) -> bool:
        try:
            return bool(runtime.judge(x.to(runtime.model.device))[0].isnan().any())
        except FeintError:
            return True

    gaps, filled = gaps.flatten(1), completed(shard.x)
    rows = gaps.any(1).nonzero()[:, 0]
    if not fails(shard.x[rows]) or fails(filled[rows]):  # if so, something else is the cause
        return
    while len(rows) > 1:
        first, second = rows.tensor_split(2)
        rows = first if fails(shard.x[first]) else second
    places = gaps[rows[0]].nonzero()[:, 0].tolist()

    def alone(place: int) -> Tensor:
        row = filled[rows]
        row.view(-1)[place] = torch.nan
        return row

    place = next((at for at in places if fails(alone(at))), places[0])
    raise BadDataError(
        f"{source.lacks(int(shard.indices[rows[0]]), place, shard.x.shape[1:])}, and the model "
        "does not take that; fill it in, or remove the row."
    )
