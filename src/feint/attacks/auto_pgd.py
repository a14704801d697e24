"""Auto-PGD, which chooses its own step sizes. The symbols are those of `gradient.py`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from feint import parsing as typed
from feint.attacks.gradient import DENSE, projected_step
from feint.attacks.problem import Problem
from feint.attacks.registry import attack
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


@dataclass(init=False)
class _Best:
    """Each row's best point of this run, with its gradient and its loss."""

    points: Tensor
    gradient: Tensor
    loss: Tensor

    def update(self, batch: Batch, step: int) -> None:
        now = batch.margins[:, 0]
        if not step:
            self.points, self.gradient, self.loss = batch.points, batch.gradient, now
        better = per_row(now < self.loss, batch.x)
        self.points = batch.points.where(better, self.points)
        self.gradient = batch.gradient.where(better, self.gradient)
        self.loss = torch.fmin(now, self.loss)

    def restore(self, batch: Batch, which: Tensor) -> None:
        batch.points = self.points.where(per_row(which, batch.x), batch.points)
        batch.gradient = self.gradient.where(per_row(which, batch.x), batch.gradient)


@dataclass(init=False)
class _DenseState:
    #: Minus the step size; and the point and the loss of the last step.
    lengths: Tensor
    previous: Tensor
    last: Tensor
    #: At the last checkpoint, the best loss and whether the step halved; the gaining steps since.
    marked: Tensor
    halved: Tensor
    gains: Tensor


@dataclass(init=False)
class _SparseState:
    #: The step size, and how many values the best point changed at the last checkpoint.
    lengths: Tensor
    changed: Tensor


def _dense(batch: Batch, best: _Best, steps: int) -> Rule:
    """The step under L∞ and L2."""
    marks, state = _checkpoints(steps), batch.attach(_DenseState())

    def move(step: int) -> Tensor:
        best.update(batch, step)
        now = batch.margins[:, 0]
        if not step:
            state.lengths, state.halved = -2 * batch.radii.to(now), batch.indices >= 0
            state.last, state.marked, state.gains = now, now, torch.zeros_like(batch.indices)
        state.gains, state.last = state.gains + (now < state.last), now
        if step in marks:
            stuck = ~state.halved & (best.loss >= state.marked)
            state.halved = (state.gains < 0.75 * marks[step]) | stuck
            state.lengths = state.lengths / (1 + state.halved)
            state.marked, state.gains = best.loss, torch.zeros_like(state.gains)
            best.restore(batch, state.halved)
        ahead = projected_step(batch, batch.gradient, state.lengths)
        if step:
            ahead.mul_(0.75).add_(batch.points, alpha=0.5).sub_(state.previous, alpha=0.25)
            ahead = batch.project(ahead)
        state.previous = batch.points
        return ahead

    return move


def _sparse(batch: Batch, best: _Best, steps: int) -> Rule:
    """The step under L1."""
    every, state = max(1, int(0.04 * steps)), batch.attach(_SparseState())

    def move(step: int) -> Tensor:
        best.update(batch, step)
        radii = batch.radii.to(batch.x.dtype)
        if not step % every:
            changed = (best.points != batch.x).flatten(1).sum(1)
            if step:
                sparser = changed < 0.95 * state.changed
                state.lengths = radii.where(sparser, torch.maximum(state.lengths / 1.5, radii / 10))
                best.restore(batch, sparser)
            else:
                state.lengths = radii
            state.changed = changed
        gradient = batch.threat.apply_mask(batch.gradient).flatten(1)
        k, steep = (state.changed / 1.5).ceil().long().clamp_(min=1), gradient.abs()
        cut = steep.topk(int(k.max())).values.gather(1, k[:, None] - 1)
        signs = gradient.sign_().mul_(steep >= cut)
        lengths = state.lengths / signs.abs().sum(1).clamp_(min=1)
        return batch.project(batch.points - signs.mul_(lengths[:, None]).view_as(batch.x))

    return move


@attack("within_radius", norms=DENSE)
def apgd(problem: Problem, *, steps: int = 100, loss: Literal["ce", "dlr"] | Loss = "ce") -> Tensor:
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

    def init(batch: Batch, engine: Engine) -> Rule:
        radii, best = batch.radii, batch.attach(_Best())
        if normal_start:  # its tails reach past flat ground
            noise = torch.empty_like(batch.x).normal_(generator=problem.generator)
            batch.radii = radii * (_WIDER[0] if wide else 1)
            batch.points = batch.project(batch.x + noise * (batch.threat.high - batch.threat.low))
        else:
            batch.points = batch.threat.sample(batch.x, problem.generator)
        for now, then in pairwise((*_WIDER, 1) if wide else ()):
            batch.radii = now * radii
            descend(engine, batch, wide, _sparse(batch, best, wide))
            batch.radii = then * radii
            batch.points = batch.project(best.points)
        return (_sparse if sparse else _dense)(batch, best, steps)

    by_norm = {"l2": (True, False), "l1": (True, True)}
    normal_start, sparse = by_norm.get(problem.threat.name, (False, False))
    wide = int(_WIDER_SHARE * steps) if sparse and not problem.early_stop else 0
    steps -= len(_WIDER) * wide
    own = None if isinstance(loss, str) else loss
    chosen = _ratio_of_logits(problem.goal.nearest) if loss == "dlr" else None
    return within_radius(problem, steps, init, own, chosen, keep_best=True)
