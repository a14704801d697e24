"""The one gradient loop, which every gradient method runs on."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from feint.engine.engine import Engine
from feint.search.batch import Batch, Tracker

#: From a step's number to a tensor with a row for each row that is left in the batch.
Rule = Callable[[int], Tensor]


def descend(
    engine: Engine,
    batch: Batch,
    steps: int,
    move: Rule,
    tracker: Tracker | None = None,
    widths: Rule | None = None,
) -> Tensor:
    """Take `steps` steps, each to the points that `move` gives, smoothed by `widths`.

    `move` finds the margins and the gradient in the batch.
    Returns the tracker's best points, or else the last ones.
    """
    for step in range(steps):
        smoothing = None if widths is None else engine.smoothing.scaled(widths(step), batch.radii)
        batch.margins, batch.gradient = engine.gradient(
            batch.points, batch.y, batch.targets, smoothing
        )
        if tracker is not None and not tracker.update(batch):
            return tracker.points
        batch.points = move(step)
        if tracker is not None and not len(batch):  # the move itself found every row done
            return tracker.points
    if tracker is None:
        return batch.points
    batch.margins = engine.margins(batch.points, batch.y)
    tracker.update(batch)
    return tracker.points
