"""The attack for someone who sees the model's scores and nothing else."""

from __future__ import annotations

from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.attacks.bounded import Radius
from feint.attacks.setting import Limits, Options, begin
from feint.core.errors import FeintError
from feint.core.norms import Linf, channel_axis
from feint.core.threat import per_row
from feint.search.engine import Engine
from feint.search.method import Rows, Tally
from feint.search.random_search import RandomSearch
from feint.search.windows import windows


def _shared(change: Tensor) -> Tensor:
    """A change spread to its neighbours in place and colour, whose slopes are probably alike."""
    if change.ndim != 4:
        return change
    axis = channel_axis(change.shape[1:]) + 1
    planes = change.movedim(axis, 1)
    blur = planes.new_full((planes.shape[1], 1, 3, 3), 1 / 9)
    blur[:, :, 1, 1] += 0.3
    spread = F.conv2d(planes, blur, padding=1, groups=planes.shape[1])
    return spread.add_(spread.mean(1, keepdim=True)).movedim(1, axis)


def _corners(
    engine: Engine, rows: Rows, queries: int, guided: bool, generator: torch.Generator
) -> Tensor:
    """Square under L∞, where every point is a corner of the threat."""
    x, threat = rows.x, rows.threat
    rows.low, rows.high = (rows.project(x + sign * threat.eps) for sign in (-1, 1))
    stripes = [1 if x.ndim == 4 and axis == 2 else n for axis, n in enumerate(x.shape)]
    upper = x.new_empty(stripes).uniform_(generator=generator) > 0.5
    rows.points = rows.held = rows.high.where(upper, rows.low)
    rows.slope, tally = torch.zeros_like(x), Tally(rows, engine.noise)
    first, last = (0.05, 0.006) if guided else (0.2, 0.002)
    for query in range(queries):
        if query:
            rows.before, share = rows.best, first * (last / first) ** (query / queries)
            rows.points = _proposal(rows, share, guided and query % 10 == 9, generator)
        rows.margins = engine.margins(rows.points, rows.y)
        if not tally.note(rows):
            break
        margin = rows.margins.amin(1)
        if guided and query:  # Kaczmarz's step: the least change that explains this answer
            change = rows.points - rows.held
            spread = _shared(change)
            surprise = (
                margin - rows.before - torch.linalg.vecdot(rows.slope.flatten(1), change.flatten(1))
            )
            share_of = surprise / torch.linalg.vecdot(spread.flatten(1), change.flatten(1))
            rows.slope.addcmul_(spread, per_row(share_of.nan_to_num_(0.0, 0.0, 0.0), x))
        rows.held = rows.held.lerp(rows.points, per_row(margin <= rows.best, x).to(x.dtype))
    return tally.points


def _proposal(rows: Rows, share: float, everywhere: bool, generator: torch.Generator) -> Tensor:
    held, x = rows.held, rows.x
    if everywhere:  # flip the values that the estimate blames most
        blame = rows.slope * (held - x)
        cut = blame.flatten(1).amax(1) * x.new_empty(len(x)).uniform_(0, 0.7, generator=generator)
        return torch.where(blame > per_row(cut, x), rows.low + rows.high - held, held)
    window = windows(x, share, generator)
    doubt = 1.5 * rows.slope.flatten(1).abs().mean(1) + 1e-30
    inside, wanted = window.abs(), (window * per_row(doubt, x)).sub_(rows.slope).sign_()
    trial = held.lerp(rows.low.lerp(rows.high, wanted.relu_()), inside)
    # A move that changes nothing would waste its query, so it is turned round.
    same = ((trial - held).flatten(1).abs_().amax(1) == 0).nonzero()[:, 0]
    flipped = rows.high[same].lerp(rows.low[same], window[same].relu())
    return trial.index_copy_(0, same, held[same].lerp(flipped, inside[same]))


def square(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "linf", queries: int = 5000, guided: bool = True, **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """Square: push a random window up or down, and keep the move if the margin did not rise.

    Under L∞ it starts from random stripes, and otherwise from a random point with the same plain
    windows. They shrink smoothly, not by halves, and it asks about each input at most
    `queries` times. If `guided`, which is Feint's addition, the answers so far are fitted by a
    linear model that steers each move. Under L1 and L0, a move swaps some of the changed values.
    Andriushchenko, Croce, Flammarion and Hein, "Square attack: a query-efficient black-box
    adversarial attack via random search", 2020.
    """

    def work(rows: Rows) -> Tensor:
        if type(rows.threat) is Linf:
            return _corners(engine, rows, budget, guided, setting.generator)
        rows.points = rows.threat.draw(rows.x, setting.generator)
        return RandomSearch("square", budget - 1, (0.4, 0.005))(
            engine, rows, setting.generator
        ).points

    with begin(Limits("square", "scores"), model, x, y, eps, norm, options) as setting:
        engine, budget = setting.runtime.exact, setting.budget(queries)
        if engine.model.gives_labels:
            raise FeintError(
                "square needs scores, and the model gives only labels; use the method rays, "
                "hop_skip_jump or surrogate."
            )
        return setting.each_batch(work)
