"""Runs a method's step in the one descent loop, to the end or with early stopping."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from feint.attacks.objectives import along_route, pursuing_own, ranked_routes, untracked
from feint.attacks.setting import Setting, no_gradients
from feint.core import options
from feint.core.goal import Loss, Losses, Moved
from feint.core.threat import per_row
from feint.search.descent import Descent, Rule, Style, descend
from feint.search.engine import Engine
from feint.search.method import Rows, Watcher
from feint.search.shrinking import Smallest, tightened

#: Early stopping gives a row up when it would fall short even at this many times its promise.
_HOPE = 2.0
#: To make up for those given up in error, rows this near get a few long steps on the margin itself.
_CLOSE, _LAST_TRY = 1.0, Descent("last try", 3, (Style(stride=0.5, power=1),))
_FAR_TRY = Descent("last try", 6, (Style(stride=0.25, power=1),))
#: A quantity is pushed along so many routes in turn: with one output, up and down.
_ROUTES = 2


def adam(rows: Rows, slope: Tensor, step: int, floor: float = 1e-8) -> Tensor:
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

    def guarded(rows: Rows, step: int) -> Tensor:
        if not engine.model.cost.backward:
            raise no_gradients(name, engine.model.gives_labels)
        return move(rows, step)

    return guarded


class Lowest(Watcher):
    """Looks for the lowest margin. If hasty, stops rows that are fooled or will not be in time."""

    def __init__(self, rows: Rows, noise: float, steps: int, hasty: bool) -> None:
        super().__init__(rows)
        self._noise, self._last, self._hasty = noise, steps, hasty

    def value(self, rows: Rows) -> Tensor:
        return rows.margins[:, -1].nan_to_num(-torch.inf)

    def close(self) -> Tensor:
        """The rows that are not fooled, but have come most of the way."""
        come = self._first - self.values
        return ((self.values >= -self._noise) & (self.values < _CLOSE * come)).nonzero()[:, 0]

    def done(self, rows: Rows) -> Tensor | None:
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
        far = threat.stepped(rows.points, rows.gradient.clone(), -threat.strides(rows.radii, 1.0))
        left = torch.linalg.vecdot(slope, (rows.points - rows.project(far)).flatten(1))
        come = torch.linalg.vecdot(slope, (rows.start - rows.points).flatten(1))
        linear = (_HOPE * (rows.first - rows.best) * left / come).where(come > 0, torch.inf)
        return fooled | (rows.best > torch.minimum(reach, linear) + self._noise)


def within_radius(
    name: str,
    setting: Setting,
    steps: int,
    move: Rule,
    own: Loss | None,
    start: Callable[[Rows, Engine], None] = lambda rows, engine: None,
    loss: Loss | None = None,
    keep_best: bool = False,
    exact: bool = False,
) -> Tensor:
    """Descend inside the threat, and return the last points or the best.

    It follows the user's `own` loss, or else the method's `loss`, or else the goal's.
    """
    steps, hasty = options.whole("--steps", steps, 1), setting.early_stop and steps > 1
    goal, watched = setting.goal, hasty or keep_best
    routed = isinstance(goal, Moved) and own is None and loss is None
    losses = Losses(loss or goal.loss, *[untracked(goal.nearest)] * watched)
    if own is None:
        plain = setting.engine(2 * steps, exact)
        engine = plain.pursuing(along_route(goal) if routed else losses)
    else:
        plain, engine = setting.runtime.exact, pursuing_own(setting, own)
    same = plain.model.dtype == setting.runtime.exact.model.dtype
    judge = (plain if same else setting.runtime.exact).pursuing(Losses(goal.nearest))

    def run(rows: Rows, y: Tensor) -> Tensor:
        start(rows, engine)
        watcher = Lowest(rows, engine.noise, steps, hasty) if watched else None
        x = rows.x
        points = descend(engine, rows, steps, checked(name, engine, move), watcher)
        if watcher is not None and hasty and len(close := watcher.close()):
            last = Rows(rows.threat, x[close], y[close], points=points[close])
            points[close] = _LAST_TRY(judge, last).points
        return points

    def each_route(rows: Rows) -> Tensor:
        best, lowest = rows.x.clone(), torch.full_like(rows.x.flatten(1)[:, 0], torch.inf)
        for routes in ranked_routes(plain, rows, setting.generator)[:, :_ROUTES].split(1, 1):
            if not len(left := (lowest >= 0).nonzero()[:, 0]):
                break
            y = rows.y[left]
            points = run(Rows(rows.threat, rows.x[left], torch.cat([y, routes[left].to(y)], 1)), y)
            margins = judge.margins(points, y)[:, 0].nan_to_num(-torch.inf).to(lowest)
            better = margins < lowest[left]
            best[left[better]], lowest[left[better]] = points[better], margins[better]
        return best

    return setting.each_batch(each_route if routed else lambda rows: run(rows, rows.y))


class Closing(Smallest):
    """Keeps each row's `clock`, from 0 to 1. If hasty, that runs fast while nothing improves."""

    def __init__(self, rows: Rows, noise: float, steps: int, setting: Setting) -> None:
        super().__init__(rows, noise)
        self._tick, self._hasty = 1 / steps, setting.early_stop
        self._enough = setting.threat.eps if setting.has_radius and self._hasty else 0.0
        rows.clock = torch.full_like(self.values, -self._tick)
        rows.mark, rows.idle = torch.full_like(self.values, torch.inf), torch.zeros_like(rows.clock)

    def margin(self, rows: Rows) -> Tensor:
        return rows.margins[:, -1]

    def done(self, rows: Rows) -> Tensor:
        if not self._hasty:
            rows.clock = rows.clock + self._tick
            return rows.best <= self._enough
        gained = rows.best <= 0.98 * rows.mark  # also true until there is an example
        rows.mark, rows.idle = rows.best.where(gained, rows.mark), (rows.idle + 1) * ~gained
        rows.clock = (rows.clock + self._tick * (1 + rows.idle).clamp_(max=16)).clamp_(max=1)
        return (rows.best <= self._enough) | (rows.clock >= 1)


def nearest(setting: Setting, work: Callable[[Rows], Tensor]) -> Tensor:
    """The examples that `work` finds, drawn in to the boundary; the input where there is none."""

    def finish(rows: Rows) -> Tensor:
        x, line = rows.x, Rows(rows.threat, rows.x, rows.y)
        line.points = work(rows)
        points, found = tightened(setting.runtime.exact, line, 2 if setting.early_stop else 3)
        if setting.early_stop and found.any() and len(lost := (~found).nonzero()[:, 0]):
            # To make up for those given up in error: a descent well beyond the others' changes.
            radii = (2 * line.threat.size(points - line.x)[found].max()).expand(len(lost))
            far = Rows(line.threat, line.x[lost], line.y[lost], radii.clamp(max=line.threat.eps))
            engine = setting.runtime.exact.pursuing(Losses(setting.goal.nearest))
            line = Rows(line.threat, far.x, far.y, points=_FAR_TRY(engine, far).points)
            points[lost], found[lost] = tightened(setting.runtime.exact, line, 3)
        return torch.where(per_row(found, points), points, x)

    return setting.within(setting.each_batch(finish, setting.unbounded))


def minimise(
    name: str,
    setting: Setting,
    steps: int,
    move: Rule,
    own: Loss | None,
    start: Callable[[Rows], None],
    loss: Loss | None = None,
) -> Tensor:
    """Descend on the user's `own` loss, on `loss` or on the margin. Returns the least examples."""
    steps, margin = options.whole("--steps", steps, 1), setting.goal.nearest
    losses = Losses(margin) if loss is None else Losses(loss, untracked(margin))
    engine = (
        setting.engine(2 * steps).pursuing(losses) if own is None else pursuing_own(setting, own)
    )

    def work(rows: Rows) -> Tensor:
        start(rows)
        watcher = Closing(rows, engine.noise, steps, setting)
        return descend(engine, rows, steps, checked(name, engine, move), watcher)

    return nearest(setting, work)
