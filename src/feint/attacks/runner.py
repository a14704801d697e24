"""Runs a method's step in the one descent loop, to the end or with early stopping."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from feint import parsing
from feint.attacks.objectives import along_target, pursuing_own, ranked_targets, untracked
from feint.attacks.problem import Problem, no_gradients
from feint.engine.engine import Engine
from feint.goals import Loss, Losses, Moved
from feint.search.batch import Batch, Tracker
from feint.search.loop import Rule, descend
from feint.search.steps.min_norm import NormTracker, tightened
from feint.search.steps.pgd import Descent, StepPlan
from feint.threats.threat import per_row

#: Early stopping gives a row up if even this many times its expected gain would not fool the model.
_OPTIMISM = 2.0
#: What is kept at each step of a row's best recent gain.
_PACE_DECAY = 0.7
#: To make up for those given up in error, near rows get a few long steps on the margin itself.
_LAST_TRY = Descent("last try", 3, (StepPlan(stride=0.5, power=1),))
_FAR_TRY = Descent("last try", 6, (StepPlan(stride=0.25, power=1),))
#: A quantity is pushed along so many targets in turn: with one output, up and down.
_TARGETS = 2
#: Until its norm shrinks to this share, a row's schedule speeds up, to at most so many times.
_IMPROVED, _MOST_SPEED = 0.98, 16


@dataclass(init=False)
class Adam:
    """Adam's running means of the gradient and its square (Kingma and Ba, 2015)."""

    mean: Tensor
    square: Tensor

    def direction(self, slope: Tensor, step: int, floor: float = 1e-8) -> Tensor:
        """The direction of a step, shaped like `slope`, which is overwritten."""
        if not step:
            self.mean, self.square = torch.zeros_like(slope), torch.zeros_like(slope)
        self.mean.lerp_(slope, 0.1), self.square.lerp_(slope.square_(), 0.001)
        scale = self.square.div(1 - 0.999 ** (step + 1)).sqrt_().add_(floor)
        return self.mean.div(scale.mul_(1 - 0.9 ** (step + 1)))


def checked(name: str, engine: Engine, move: Rule) -> Rule:
    """The move, which refuses to be the first if the model has given no gradient."""

    def guarded(step: int) -> Tensor:
        if not engine.model.cost.backward:
            raise no_gradients(name, engine.model.returns_labels)
        return move(step)

    return guarded


@dataclass
class _Progress:
    """Each row's first point, its best margin then and a step ago, and its best recent gain."""

    start: Tensor
    first: Tensor
    earlier: Tensor
    pace: Tensor


class EarlyStopper(Tracker):
    """Keeps the lowest margin. Early stopping drops rows that are fooled or will not be in time."""

    def __init__(self, batch: Batch, noise: float, steps: int, early_stop: bool) -> None:
        super().__init__(batch)
        self._noise, self._last, self._early_stop = noise, steps, early_stop

    def value(self, batch: Batch) -> Tensor:
        return batch.margins[:, -1].nan_to_num(-torch.inf)

    def close(self) -> Tensor:
        """The rows that are not fooled, but have come most of the way."""
        come = self._first - self.values
        return ((self.values >= -self._noise) & (self.values < come)).nonzero()[:, 0]

    def done(self, batch: Batch) -> Tensor | None:
        if not self._early_stop:
            return None
        fooled = batch.best < -self._noise
        if self.steps == 1:
            self._first = best = batch.best
            self._progress = batch.attach(
                _Progress(batch.points, best, best, torch.zeros_like(best))
            )
        if self.steps == 1 or self.steps > self._last:
            return fooled
        past = self._progress
        # Two optimistic estimates of what is left to gain. One keeps up the best recent pace.
        past.pace = torch.maximum(past.pace * _PACE_DECAY, past.earlier - batch.best)
        past.earlier = batch.best
        at_pace = past.pace * (_OPTIMISM * (self._last + 1 - self.steps))
        if self.steps <= 2 + self._last // 16:
            at_pace = torch.full_like(at_pace, torch.inf)
        # The other goes to the linearised model's worst point, at the rate of gain so far.
        threat, slope = batch.threat, batch.gradient.flatten(1)
        lengths = -threat.strides(batch.radii, 1.0)
        far = threat.unprojected_step(batch.points, batch.gradient.clone(), lengths)
        left = torch.linalg.vecdot(slope, (batch.points - batch.project(far)).flatten(1))
        come = torch.linalg.vecdot(slope, (past.start - batch.points).flatten(1))
        linear = (_OPTIMISM * (past.first - batch.best) * left / come).where(come > 0, torch.inf)
        return fooled | (batch.best > torch.minimum(at_pace, linear) + self._noise)


def within_radius(
    problem: Problem, steps: int, init: Callable[[Batch, Engine], Rule], own: Loss | None,
    loss: Loss | None = None, keep_best: bool = False, exact: bool = False,
) -> Tensor:  # fmt: skip
    """Descend inside the threat, and return the last points or the best.

    `init` sets a batch's starting points and state, and returns its step.
    It follows the user's `own` loss, or else the method's `loss`, or else the goal's.
    """
    steps, early_stop = parsing.whole("--steps", steps, 1), problem.early_stop and steps > 1
    goal, tracked = problem.goal, early_stop or keep_best
    per_target = isinstance(goal, Moved) and own is None and loss is None
    losses = Losses(loss or goal.loss, *[untracked(goal.nearest)] * tracked)
    if own is None:
        plain = problem.engine(2 * steps, exact)
        engine = plain.pursuing(along_target(goal) if per_target else losses)
    else:
        plain, engine = problem.runtime.exact, pursuing_own(problem, own)
    same = plain.model.dtype == problem.runtime.model.dtype
    judge = (plain if same else problem.runtime.exact).pursuing(Losses(goal.nearest))

    def run(batch: Batch, y: Tensor) -> Tensor:
        move = checked(problem.name, engine, init(batch, engine))
        tracker = EarlyStopper(batch, engine.noise, steps, early_stop) if tracked else None
        x = batch.x
        points = descend(engine, batch, steps, move, tracker)
        if tracker is not None and early_stop and len(close := tracker.close()):
            last = Batch(batch.threat, x[close], y[close], points=points[close])
            points[close] = _LAST_TRY(judge, last).points
        return points

    def each_target(batch: Batch) -> Tensor:
        best, lowest = batch.x.clone(), torch.full_like(batch.x.flatten(1)[:, 0], torch.inf)
        for targets in ranked_targets(plain, batch, problem.generator)[:, :_TARGETS].split(1, 1):
            if not len(left := (lowest >= 0).nonzero()[:, 0]):
                break
            y = batch.y[left]
            aimed = torch.cat([y, targets[left].to(y)], 1)
            points = run(Batch(batch.threat, batch.x[left], aimed), y)
            margins = judge.margins(points, y)[:, 0].nan_to_num(-torch.inf).to(lowest)
            better = margins < lowest[left]
            best[left[better]], lowest[left[better]] = points[better], margins[better]
        return best

    return problem.each_batch(each_target if per_target else lambda batch: run(batch, batch.y))


@dataclass
class _Annealing:
    """Each row's place in its schedule, from 0 to 1; its last improved norm; the steps since."""

    clock: Tensor
    mark: Tensor
    idle: Tensor


class Annealer(NormTracker):
    """Runs each row's schedule. With early stopping, that speeds up while nothing improves."""

    def __init__(self, batch: Batch, noise: float, steps: int, problem: Problem) -> None:
        super().__init__(batch, noise)
        self._tick, self._early_stop = 1 / steps, problem.early_stop
        self._enough = problem.threat.eps if problem.has_radius and self._early_stop else 0.0
        firsts = (torch.full_like(self.values, first) for first in (-self._tick, torch.inf, 0))
        self.time = batch.attach(_Annealing(*firsts))

    def cosine(self, first: float, last: float) -> Tensor:
        """For each row, a value that falls from `first` to `last` on a cosine."""
        if not self._early_stop:  # all rows keep the same time
            share = (1 + math.cos(math.pi * (self.steps - 1) * self._tick)) / 2
            return torch.full_like(self.time.clock, last + (first - last) * share)
        return (self.time.clock * math.pi).cos_().add_(1).mul_((first - last) / 2).add_(last)

    def margin(self, batch: Batch) -> Tensor:
        return batch.margins[:, -1]

    def done(self, batch: Batch) -> Tensor | None:
        time = self.time
        if not self._early_stop:  # only an input that is wrong as it is needs no search
            return batch.best == 0 if self.steps == 1 else None
        gained = batch.best <= _IMPROVED * time.mark  # also true until there is an example
        time.mark, time.idle = batch.best.where(gained, time.mark), (time.idle + 1) * ~gained
        time.clock = (time.clock + self._tick * (1 + time.idle).clamp_(max=_MOST_SPEED)).clamp_(
            max=1
        )
        return (batch.best <= self._enough) | (time.clock >= 1)


def nearest(problem: Problem, work: Callable[[Batch], Tensor]) -> Tensor:
    """The examples that `work` finds, drawn in to the boundary; the input where there is none."""

    def finish(batch: Batch) -> Tensor:
        x, line = batch.x, Batch(batch.threat, batch.x, batch.y)
        line.points = work(batch)
        points, found = tightened(problem.runtime.exact, line, 2 if problem.early_stop else 3)
        if problem.early_stop and found.any() and len(lost := (~found).nonzero()[:, 0]):
            # To make up for those given up in error: a descent well beyond the others' changes.
            radii = (2 * line.threat.norm(points - line.x)[found].max()).expand(len(lost))
            far = Batch(line.threat, line.x[lost], line.y[lost], radii.clamp(max=line.threat.eps))
            engine = problem.runtime.exact.pursuing(Losses(problem.goal.nearest))
            line = Batch(line.threat, far.x, far.y, points=_FAR_TRY(engine, far).points)
            points[lost], found[lost] = tightened(problem.runtime.exact, line, 3)
        return torch.where(per_row(found, points), points, x)

    return problem.within(problem.each_batch(finish, problem.unbounded))


def minimise(
    problem: Problem, steps: int, init: Callable[[Batch, Annealer], Rule], own: Loss | None,
    loss: Loss | None = None,
) -> Tensor:  # fmt: skip
    """Descend on the user's `own` loss, on `loss` or on the margin. Returns the least examples."""
    steps, margin = parsing.whole("--steps", steps, 1), problem.goal.nearest
    losses = Losses(margin) if loss is None else Losses(loss, untracked(margin))
    if own is None:
        engine = problem.engine(2 * steps).pursuing(losses)
    else:
        engine = pursuing_own(problem, own)

    def work(batch: Batch) -> Tensor:
        tracker = Annealer(batch, engine.noise, steps, problem)
        move = checked(problem.name, engine, init(batch, tracker))
        return descend(engine, batch, steps, move, tracker)

    return nearest(problem, work)
