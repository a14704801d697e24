"""Runs a method's step in the one descent loop, to the end or with early stopping."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from feint import parsing
from feint.attacks.objectives import along_route, pursuing_own, ranked_routes, untracked
from feint.attacks.problem import Problem, no_gradients
from feint.engine.engine import Engine
from feint.goals import Loss, Losses, Moved
from feint.search.batch import Batch, Watcher
from feint.search.loop import Descent, Rule, Style, descend
from feint.search.steps.min_norm import Smallest, tightened
from feint.threats.threat import per_row

#: Early stopping gives a row up when it would fall short even at this many times its promise.
_HOPE = 2.0
#: To make up for those given up in error, rows this near get a few long steps on the margin itself.
_CLOSE, _LAST_TRY = 1.0, Descent("last try", 3, (Style(stride=0.5, power=1),))
_FAR_TRY = Descent("last try", 6, (Style(stride=0.25, power=1),))
#: A quantity is pushed along so many targets in turn: with one output, up and down.
_ROUTES = 2


def adam(rows: Batch, slope: Tensor, step: int, floor: float = 1e-8) -> Tensor:
    """The direction of a step of Adam (Kingma and Ba, 2015). `slope` is overwritten."""
    if not step:
        rows.mean, rows.spread = torch.zeros_like(slope), torch.zeros_like(slope)
    rows.mean.lerp_(slope, 0.1), rows.spread.lerp_(slope.square_(), 0.001)
    scale = rows.spread.div(1 - 0.999 ** (step + 1)).sqrt_().add_(floor)
    return rows.mean.div(scale.mul_(1 - 0.9 ** (step + 1)))


def cosine(first: float, last: float, clock: Tensor) -> Tensor:
    """Cosine annealing, at the share of the run that has passed."""
    return (clock * math.pi).cos_().add_(1).mul_((first - last) / 2).add_(last)


def checked(name: str, engine: Engine, move: Rule) -> Rule:
    """The move, which refuses to be the first if the model has given no gradient."""

    def guarded(rows: Batch, step: int) -> Tensor:
        if not engine.model.cost.backward:
            raise no_gradients(name, engine.model.gives_labels)
        return move(rows, step)

    return guarded


class Lowest(Watcher):
    """Looks for the lowest margin. If hasty, stops rows that are fooled or will not be in time."""

    def __init__(self, rows: Batch, noise: float, steps: int, hasty: bool) -> None:
        super().__init__(rows)
        self._noise, self._last, self._hasty = noise, steps, hasty

    def value(self, rows: Batch) -> Tensor:
        return rows.margins[:, -1].nan_to_num(-torch.inf)

    def close(self) -> Tensor:
        """The rows that are not fooled, but have come most of the way."""
        come = self._first - self.values
        return ((self.values >= -self._noise) & (self.values < _CLOSE * come)).nonzero()[:, 0]

    def done(self, rows: Batch) -> Tensor | None:
        if not self._hasty:
            return None
        fooled = rows.best < -self._noise
        if self.steps == 1:
            self._first = rows.first = rows.earlier = rows.best
            rows.start, rows.pace = rows.points, torch.zeros_like(rows.best)
        if self.steps == 1 or self.steps > self._last:
            return fooled
        # Two hopeful estimates of what is left to gain. One keeps up the best recent pace.
        rows.pace = torch.maximum(rows.pace * 0.7, rows.earlier - rows.best)
        rows.earlier = rows.best
        reach = rows.pace * (_HOPE * (self._last + 1 - self.steps))
        if self.steps <= 2 + self._last // 16:
            reach = torch.full_like(reach, torch.inf)
        # The other goes to the linearised model's worst point, at the rate of gain so far.
        threat, slope = rows.threat, rows.gradient.flatten(1)
        far = threat.unprojected_step(
            rows.points, rows.gradient.clone(), -threat.strides(rows.radii, 1.0)
        )
        left = torch.linalg.vecdot(slope, (rows.points - rows.project(far)).flatten(1))
        come = torch.linalg.vecdot(slope, (rows.start - rows.points).flatten(1))
        linear = (_HOPE * (rows.first - rows.best) * left / come).where(come > 0, torch.inf)
        return fooled | (rows.best > torch.minimum(reach, linear) + self._noise)


def within_radius(
    name: str,
    problem: Problem,
    steps: int,
    move: Rule,
    own: Loss | None,
    start: Callable[[Batch, Engine], None] = lambda rows, engine: None,
    loss: Loss | None = None,
    keep_best: bool = False,
    exact: bool = False,
) -> Tensor:
    """Descend inside the threat, and return the last points or the best.

    It follows the user's `own` loss, or else the method's `loss`, or else the goal's.
    """
    steps, hasty = parsing.whole("--steps", steps, 1), problem.early_stop and steps > 1
    goal, watched = problem.goal, hasty or keep_best
    routed = isinstance(goal, Moved) and own is None and loss is None
    losses = Losses(loss or goal.loss, *[untracked(goal.nearest)] * watched)
    if own is None:
        plain = problem.engine(2 * steps, exact)
        engine = plain.pursuing(along_route(goal) if routed else losses)
    else:
        plain, engine = problem.runtime.exact, pursuing_own(problem, own)
    same = plain.model.dtype == problem.runtime.exact.model.dtype
    judge = (plain if same else problem.runtime.exact).pursuing(Losses(goal.nearest))

    def run(rows: Batch, y: Tensor) -> Tensor:
        start(rows, engine)
        watcher = Lowest(rows, engine.noise, steps, hasty) if watched else None
        x = rows.x
        points = descend(engine, rows, steps, checked(name, engine, move), watcher)
        if watcher is not None and hasty and len(close := watcher.close()):
            last = Batch(rows.threat, x[close], y[close], points=points[close])
            points[close] = _LAST_TRY(judge, last).points
        return points

    def each_route(rows: Batch) -> Tensor:
        best, lowest = rows.x.clone(), torch.full_like(rows.x.flatten(1)[:, 0], torch.inf)
        for targets in ranked_routes(plain, rows, problem.generator)[:, :_ROUTES].split(1, 1):
            if not len(left := (lowest >= 0).nonzero()[:, 0]):
                break
            y = rows.y[left]
            points = run(
                Batch(rows.threat, rows.x[left], torch.cat([y, targets[left].to(y)], 1)), y
            )
            margins = judge.margins(points, y)[:, 0].nan_to_num(-torch.inf).to(lowest)
            better = margins < lowest[left]
            best[left[better]], lowest[left[better]] = points[better], margins[better]
        return best

    return problem.each_batch(each_route if routed else lambda rows: run(rows, rows.y))


class Closing(Smallest):
    """Keeps each row's `clock`, from 0 to 1. If hasty, that runs fast while nothing improves."""

    def __init__(self, rows: Batch, noise: float, steps: int, problem: Problem) -> None:
        super().__init__(rows, noise)
        self._tick, self._hasty = 1 / steps, problem.early_stop
        self._enough = problem.threat.eps if problem.has_radius and self._hasty else 0.0
        rows.clock = torch.full_like(self.values, -self._tick)
        rows.mark, rows.idle = torch.full_like(self.values, torch.inf), torch.zeros_like(rows.clock)

    def margin(self, rows: Batch) -> Tensor:
        return rows.margins[:, -1]

    def done(self, rows: Batch) -> Tensor:
        if not self._hasty:
            rows.clock = rows.clock + self._tick
            return rows.best <= self._enough
        gained = rows.best <= 0.98 * rows.mark  # also true until there is an example
        rows.mark, rows.idle = rows.best.where(gained, rows.mark), (rows.idle + 1) * ~gained
        rows.clock = (rows.clock + self._tick * (1 + rows.idle).clamp_(max=16)).clamp_(max=1)
        return (rows.best <= self._enough) | (rows.clock >= 1)


def nearest(problem: Problem, work: Callable[[Batch], Tensor]) -> Tensor:
    """The examples that `work` finds, drawn in to the boundary; the input where there is none."""

    def finish(rows: Batch) -> Tensor:
        x, line = rows.x, Batch(rows.threat, rows.x, rows.y)
        line.points = work(rows)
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
    name: str,
    problem: Problem,
    steps: int,
    move: Rule,
    own: Loss | None,
    start: Callable[[Batch], None],
    loss: Loss | None = None,
) -> Tensor:
    """Descend on the user's `own` loss, on `loss` or on the margin. Returns the least examples."""
    steps, margin = parsing.whole("--steps", steps, 1), problem.goal.nearest
    losses = Losses(margin) if loss is None else Losses(loss, untracked(margin))
    engine = (
        problem.engine(2 * steps).pursuing(losses) if own is None else pursuing_own(problem, own)
    )

    def work(rows: Batch) -> Tensor:
        start(rows)
        watcher = Closing(rows, engine.noise, steps, problem)
        return descend(engine, rows, steps, checked(name, engine, move), watcher)

    return nearest(problem, work)
