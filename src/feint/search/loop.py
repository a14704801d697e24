"""The one gradient loop, and the projected descent that the audit runs on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.search.batch import Batch, Start, Tally, Watcher
from feint.threats.lp import Linf
from feint.threats.threat import per_row, unit_length

#: From the rows, with their `margins` and `gradient`, and the step's number.
Rule = Callable[[Batch, int], Tensor]
#: What an adaptive step is multiplied by after its slope changed sign, and after it did not.
_SHRINK, _GROW = 0.55, 1.3


def descend(
    engine: Engine,
    rows: Batch,
    steps: int,
    move: Rule,
    watcher: Watcher | None = None,
    widths: Rule | None = None,
) -> Tensor:
    """Take `steps` steps, each to the points that `move` gives, smoothed by `widths`.

    Returns the watcher's best points, or else the last ones.
    """
    for step in range(steps):
        smoothing = (
            None if widths is None else engine.smoothing.scaled(widths(rows, step), rows.radii)
        )
        rows.margins, rows.gradient = engine.gradient(rows.points, rows.y, rows.targets, smoothing)
        if watcher is not None and not watcher.note(rows):
            return watcher.points
        rows.points = move(rows, step)
    if watcher is None:
        return rows.points
    rows.margins = engine.margins(rows.points, rows.y)
    watcher.note(rows)
    return watcher.points


def _adaptive_step(
    rows: Batch, slope: Tensor, step: int, lengths: Tensor, shrinks: Tensor
) -> Tensor:
    """A step of Rprop (Riedmiller and Braun, 1993), no longer than `lengths` for any value.

    A value whose slope has changed sign has overshot, so its step shrinks. The others' steps grow.
    """
    threat = rows.threat
    direction = threat.steepest(threat.apply_mask(slope))
    longest = per_row(lengths.to(direction.dtype), direction)
    if step:
        turned = (direction * rows.direction).sign_().clamp_(max=0)
        factors = turned.mul_(per_row(_GROW - shrinks, turned)).add_(_GROW)
        longest = torch.minimum(factors.mul_(rows.lengths), longest)
    rows.direction, rows.lengths = direction, longest
    return rows.project(rows.points.addcmul(direction, longest, value=-1))


@dataclass(frozen=True)
class Style:
    """How a run's steps and smoothing shrink, and where it begins."""

    #: The smoothing at the first and the last step; zero for the true gradient.
    widths: tuple[float, float] = (0.0, 0.0)
    #: The first step, as a share of the threat's own stride.
    stride: float = 1.0
    #: Steps shrink as this power of the share of the run that is left.
    power: float = 2.0
    start: Start = "clean"
    #: The share of the last step's direction that the next one keeps.
    momentum: float = 0.0
    #: Whether each value has a step length of its own, under L∞.
    adaptive: bool = False

    def at(self, step: int, steps: int, separable: bool = False) -> tuple[float, float]:
        """The width and the stride of one step, under L∞ if the threat is `separable`."""
        first, last = self.widths
        width = first and first * (last / first) ** (step / max(steps - 1, 1))
        power = self.power - (self.adaptive and separable)  # each value then shrinks its own steps
        return width, self.stride * (1 - step / steps) ** power


@dataclass(frozen=True)
class Descent:
    """A run in each of `styles`, side by side, so that even a few candidates fill a batch."""

    name: str
    steps: int
    styles: tuple[Style, ...] = (Style(),)

    @property
    def starts(self) -> tuple[Start, ...]:
        return tuple(style.start for style in self.styles)

    @property
    def passes(self) -> int:
        return (2 * self.steps + 1) * len(self.styles)

    def rules(self, rows: Batch) -> tuple[Rule, Rule | None]:
        """The move and the widths, for rows whose `runs` are their styles, or all the first."""
        steps, separable = range(self.steps), isinstance(rows.threat, Linf)
        table = rows.x.new_tensor(
            [[style.at(step, self.steps, separable) for style in self.styles] for step in steps]
        )
        momenta = rows.x.new_tensor([style.momentum for style in self.styles])
        shrinks = rows.x.new_tensor([_SHRINK if style.adaptive else 1 for style in self.styles])
        adaptive = separable and any(style.adaptive for style in self.styles)
        vars(rows).setdefault("runs", torch.zeros_like(rows.places))

        def move(rows: Batch, step: int) -> Tensor:
            lengths = rows.threat.strides(rows.radii, table[step, :, 1][rows.runs])
            direction = rows.gradient
            if any(style.momentum for style in self.styles):
                velocity = unit_length(direction)
                if step:
                    velocity.addcmul_(rows.velocity, per_row(momenta[rows.runs], velocity))
                rows.velocity, direction = velocity, velocity.clone()
            if adaptive:
                return _adaptive_step(rows, direction, step, lengths, shrinks[rows.runs])
            return rows.descended(direction, lengths)

        def widths(rows: Batch, step: int) -> Tensor:
            return table[step, :, 0][rows.runs]

        return move, widths if any(style.widths[0] for style in self.styles) else None

    def __call__(
        self, engine: Engine, rows: Batch, generator: torch.Generator | None = None
    ) -> Tally:
        tally, (move, widths) = Tally(rows, engine.noise), self.rules(rows)
        descend(engine, rows, self.steps, move, tally, widths)
        return tally


class FirstStep(Descent):
    """One step, which also notes the margin that its gradient predicted.

    If that is far below what the step reached, it overshot, and says little about the candidate.
    """

    def __call__(
        self, engine: Engine, rows: Batch, generator: torch.Generator | None = None
    ) -> Tally:
        tally, (move, widths) = Tally(rows, engine.noise), self.rules(rows)

        def noted(rows: Batch, step: int) -> Tensor:
            slope, own = rows.gradient.clone(), rows.margins.gather(1, rows.targets[:, None])[:, 0]
            points = move(rows, step)
            rise = (points - rows.points).mul_(slope).flatten(1).sum(1) / engine.gain
            tally.predicted[rows.places] = (own + rise).nan_to_num(torch.inf).to(tally.predicted)
            return points

        descend(engine, rows, self.steps, noted, tally, widths)
        return tally
