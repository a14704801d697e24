"""Auto-PGD, which chooses its own step sizes. The symbols are those of `bounded`."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, Unpack

import torch
from torch import Tensor

from feint import parsing as typed
from feint.attacks.gradient import DENSE, Radius, projected_step
from feint.attacks.problem import Limits, Options, begin
from feint.attacks.runner import within_radius
from feint.engine.engine import Engine
from feint.errors import FeintError
from feint.goals import Loss
from feint.search.batch import Batch
from feint.search.loop import Rule, descend
from feint.threats.threat import per_row

#: Under L1, a share of the steps is first spent at each of these multiples of the radius.
_WIDER, _WIDER_SHARE = (3, 2), 0.3


def _checkpoints(steps: int) -> dict[int, int]:
    """The steps at which APGD judges its progress, each with the steps since the last."""
    shares = [0, 22]
    while shares[-1] < 100:
        shares.append(shares[-1] + max(shares[-1] - shares[-2] - 3, 6))
    marks = sorted({math.ceil(share * steps / 100) for share in shares})
    return {now: now - before for before, now in pairwise(marks)}


def _ratio_of_logits(margin: Loss) -> Loss:
    def loss(scores: Tensor, y: Tensor) -> Tensor:
        if scores.shape[1] < 3:
            raise FeintError("The loss dlr needs three classes or more; use the loss ce.")
        top = scores.topk(3).values
        return margin(scores, y) / (top[:, 0] - top[:, 2] + 1e-12)

    return loss


def _note_peak(rows: Batch, step: int) -> None:
    """Keep each row's best point of this run, with its gradient and its loss."""
    now = rows.margins[:, 0]
    if not step:
        rows.peak, rows.peak_gradient, rows.lowest = rows.points, rows.gradient, now
    better = per_row(now < rows.lowest, rows.x)
    rows.peak = rows.points.where(better, rows.peak)
    rows.peak_gradient = rows.gradient.where(better, rows.peak_gradient)
    rows.lowest = torch.fmin(now, rows.lowest)


def _go_back(rows: Batch, which: Tensor) -> None:
    rows.points = rows.peak.where(per_row(which, rows.x), rows.points)
    rows.gradient = rows.peak_gradient.where(per_row(which, rows.x), rows.gradient)


def _dense(steps: int) -> Rule:
    """The step under L∞ and L2."""
    marks = _checkpoints(steps)

    def move(rows: Batch, step: int) -> Tensor:
        _note_peak(rows, step)
        now = rows.margins[:, 0]
        if not step:
            rows.lengths, rows.halved = -2 * rows.radii.to(now), rows.places >= 0
            rows.last, rows.marked, rows.gains = now, now, torch.zeros_like(rows.places)
        rows.gains, rows.last = rows.gains + (now < rows.last), now
        if step in marks:
            stuck = ~rows.halved & (rows.lowest >= rows.marked)
            rows.halved = (rows.gains < 0.75 * marks[step]) | stuck
            rows.lengths = rows.lengths / (1 + rows.halved)
            rows.marked, rows.gains = rows.lowest, torch.zeros_like(rows.gains)
            _go_back(rows, rows.halved)
        ahead = projected_step(rows, rows.gradient, rows.lengths)
        if step:
            ahead.mul_(0.75).add_(rows.points, alpha=0.5).sub_(rows.previous, alpha=0.25)
            ahead = rows.project(ahead)
        rows.previous = rows.points
        return ahead

    return move


def _sparse(steps: int) -> Rule:
    """The step under L1."""
    every = max(1, int(0.04 * steps))

    def move(rows: Batch, step: int) -> Tensor:
        _note_peak(rows, step)
        radii = rows.radii.to(rows.x.dtype)
        if not step % every:
            changed = (rows.peak != rows.x).flatten(1).sum(1)
            if step:
                sparser = changed < 0.95 * rows.changed
                rows.lengths = radii.where(sparser, torch.maximum(rows.lengths / 1.5, radii / 10))
                _go_back(rows, sparser)
            else:
                rows.lengths = radii
            rows.changed = changed
        gradient = rows.threat.apply_mask(rows.gradient).flatten(1)
        k, steep = (rows.changed / 1.5).ceil().long().clamp_(min=1), gradient.abs()
        cut = steep.topk(int(k.max())).values.gather(1, k[:, None] - 1)
        signs = gradient.sign_().mul_(steep >= cut)
        lengths = rows.lengths / signs.abs().sum(1).clamp_(min=1)
        return rows.project(rows.points - signs.mul_(lengths[:, None]).view_as(rows.x))

    return move


def apgd(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "linf", steps: int = 100, loss: str | Loss = "ce", **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """Auto-PGD: `z ← P(x' + η · unit(∇L))`, then `x' ← P(x' + ¾ (z − x') + ¼ (x' − previous))`.

    `η` starts at `2 · eps`. At set checkpoints it halves, and the run goes back to its best point,
    if under ¾ of the steps gained, or if neither `η` nor the best loss changed. `loss` is `"ce"`;
    `"dlr"`, the margin over the gap between the first and third scores; or your own function.
    Croce and Hein, "Reliable evaluation of adversarial robustness with an ensemble of diverse
    parameter-free attacks", 2020.

    Under L1, `x' ← P(x' + η · sign(∇L) / k)` on the `k` steepest values, where `k` is ⅔ of those
    that the best point changes. `η` falls from `eps` to a tenth of it, and starts again whenever
    the best point gets sparser. Unless `early_stop`, 30% of the steps are made at `3 · eps` and 30%
    at `2 · eps`. Croce and Hein, "Mind the box: l1-APGD for sparse adversarial attacks on image
    classifiers", 2021.
    """
    if isinstance(loss, str) and loss not in ("ce", "dlr"):
        raise FeintError(f"The loss {loss} is unknown; choose ce or dlr, or give a function.")
    steps = typed.whole("--steps", steps, 1)

    def start(rows: Batch, engine: Engine) -> None:
        radii = rows.radii
        if rows.threat.name in ("l2", "l1"):  # normal noise, whose tails reach past flat ground
            noise = torch.empty_like(rows.x).normal_(generator=problem.generator)
            rows.radii = radii * (_WIDER[0] if wide else 1)
            rows.points = rows.project(rows.x + noise * (rows.threat.high - rows.threat.low))
        else:
            rows.points = rows.threat.sample(rows.x, problem.generator)
        for now, then in pairwise((*_WIDER, 1) if wide else ()):
            rows.radii = now * radii
            descend(engine, rows, wide, _sparse(wide))
            rows.radii = then * radii
            rows.points = rows.project(rows.peak)

    with begin(Limits("apgd", norms=DENSE), model, x, y, eps, norm, options) as problem:
        sparse = problem.threat.name == "l1"
        wide = int(_WIDER_SHARE * steps) if sparse and not problem.early_stop else 0
        steps -= len(_WIDER) * wide
        move, own = (_sparse if sparse else _dense)(steps), None if isinstance(loss, str) else loss
        chosen = _ratio_of_logits(problem.goal.nearest) if loss == "dlr" else None
        return within_radius("apgd", problem, steps, move, own, start, chosen, keep_best=True)
