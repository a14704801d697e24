"""Examples whose changes are small, and end on round values."""

from __future__ import annotations

import torch
from torch import Tensor

from feint.search.simplify.trials import Trials

#: A change is cut into at most so many round steps.
_STEPS = 10
#: All of an example's changes are tried at these shares of their length, on steps so much finer,
#: and then so many steps further on, since an example may lie just past a tree's thresholds.
_TOGETHER = (
    *((share, 1, 0) for share in (0.1, 0.25, 0.5, 0.7, 0.85)),
    *((1, finer, further) for finer in (1, 10, 100) for further in (0, 1)),
    *((1, finer, 0) for finer in (1000, 10_000)),
)
#: Columns are rounded one at a time in examples with at most so many, in at most so many calls.
_FEW, _CALLS = 6, 12
#: How often one column is tried, each time on finer steps.
_TRIES = 3


class _Step:
    """For each of some lengths, the least of 1, 2 or 5 times a power of ten that is as long."""

    def __init__(self, lengths: Tensor, whole: Tensor) -> None:
        lengths = lengths.nan_to_num(1.0).clamp(1e-200, 1e200)
        lengths = lengths.clamp(min=1).where(whole, lengths) * (1 - 1e-6)
        exponent = lengths.log10().floor()
        digits = lengths.new_tensor([1, 2, 5, 10])
        digit = digits[torch.bucketize(lengths / 10**exponent, digits).clamp(max=3)]
        # A fraction, since 3 / 10 is the number that a person writes, and 3 * 0.1 is not.
        self._over = digit * (10 ** exponent.clamp(min=0)).round()
        self._under = (10 ** (-exponent).clamp(min=0)).round()

    def count(self, values: Tensor, side: Tensor) -> Tensor:
        """The multiple at each value, or else the last one before it, coming from `-side`."""
        return (values * self._under / self._over * side + 1e-9).floor() * side

    def times(self, counts: Tensor) -> Tensor:
        return counts * self._over / self._under + 0.0  # the sum makes -0 into 0


def round_together(trials: Trials, rows: Tensor) -> None:
    """Scale all of each example's changes by one share, and end them on round values."""
    found, moved = trials.state.points[rows], trials.moved(rows) & trials.numeric
    plans = trials.sizes.new_tensor(_TOGETHER)
    row = moved.any(1).nonzero()[:, 0].repeat_interleave(len(plans))
    plan = torch.arange(len(row), device=rows.device) % len(plans)

    def build(part: Tensor) -> Tensor:
        points, (which, at) = found[row[part]], moved[row[part]].nonzero().unbind(1)
        own = rows[row[part]][which]
        x, now = trials.x[own, at].double(), points[which, at].double()
        share, finer, further = plans[plan[part][which]].T
        change = (now - x) * share
        step, side = _Step(change.abs() / _STEPS / finer, trials.whole[at]), change.sign()
        counts = step.count(x + change, side)
        values = step.times(counts).clamp(x.minimum(now), x.maximum(now))
        # A value that is round already goes no further, and neither does one with no room.
        beyond = step.times(counts + side)
        onward = trials.allows(own, at, beyond) & (values.to(points) != now)
        values = beyond.where(onward & (further > 0), values)
        return points.index_put_((which, at), values.to(points))

    trials.keep(trials.run(rows[row], build), plan)


def round_each(trials: Trials, rows: Tensor) -> None:
    """Move each changed quantity in turn to the nearest round value that still fools the model."""
    waiting = trials.moved(rows) & trials.numeric
    waiting &= (waiting.sum(1) <= _FEW)[:, None]
    tries, finer = torch.zeros_like(rows), torch.ones_like(trials.sizes[rows])
    for _ in range(_CALLS):
        if not len(active := waiting.any(1).nonzero()[:, 0]):
            return
        at = waiting[active].byte().argmax(1)
        found, coarse = _round_one(trials, rows[active], at, finer[active])
        tries[active] += 1
        done = (found & ~coarse) | (tries[active] == _TRIES)
        finer[active] = (finer[active] * _STEPS).where(~found & ~done, 1.0)
        waiting[active[done], at[done]], tries[active[done]] = False, 0


def _round_one(trials: Trials, rows: Tensor, at: Tensor, finer: Tensor) -> tuple[Tensor, Tensor]:
    """Try the round values next to one value of each example, on steps that are so much `finer`.

    Returns whether one was kept, and whether that is so near the input that steps should be finer.
    """
    points = trials.state.points[rows]
    x, now = trials.x[rows, at, None].double(), points.gather(1, at[:, None]).double()
    step = _Step((now - x).abs() / _STEPS / finer[:, None], trials.whole[at, None])
    side, back = (now - x).sign(), torch.arange(-1, _STEPS + 1, device=rows.device)
    values = step.times(step.count(now, side) - side * back).to(points)
    ahead = (values - x) * side > 0
    row, place = (ahead & trials.allows(rows[:, None], at[:, None], values)).nonzero().unbind(1)

    def build(part: Tensor) -> Tensor:
        chosen = values[row[part], place[part], None]
        return points[row[part]].scatter_(1, at[row[part], None], chosen)

    best = trials.keep(trials.run(rows[row], build), -place)
    found, coarse = torch.zeros(2, len(rows), dtype=torch.bool, device=rows.device)
    found[row[best]] = True
    # Finer steps gain nothing on a value that has stayed where it was.
    shrank = (values[row[best], place[best]] - x[row[best], 0]).abs() < (now - x).abs()[
        row[best], 0
    ]
    coarse[row[best]] = shrank & (place[best] == ahead.sum(1)[row[best]] - 1)
    return found, coarse
