"""Projected gradient descent, with the step sizes and smoothing that the audit uses."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.search.batch import Batch, MarginTracker, Start
from feint.search.loop import Rule, descend
from feint.threats.threat import per_row, unit_length

#: What an adaptive step is multiplied by after its slope changed sign, and after it did not.
_SHRINK, _GROW = 0.55, 1.3


@dataclass(init=False)
class _State:
    """From the last step, shaped like the inputs: momentum, and Rprop's directions and lengths."""

    velocity: Tensor
    direction: Tensor
    lengths: Tensor


@dataclass(frozen=True)
class StepPlan:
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
    """Projected gradient descent. Its `plans` run side by side, so few candidates fill a batch."""

    name: str
    steps: int
    plans: tuple[StepPlan, ...] = (StepPlan(),)

    @property
    def starts(self) -> tuple[Start, ...]:
        return tuple(plan.start for plan in self.plans)

    @property
    def passes(self) -> int:
        return (2 * self.steps + 1) * len(self.plans)

    def rules(self, batch: Batch) -> tuple[Rule, Rule | None]:
        """The move and the widths for `descend`. Each row follows the plan that `runs` names."""
        steps, separable = range(self.steps), batch.threat.separable
        table = batch.x.new_tensor(
            [[plan.at(step, self.steps, separable) for plan in self.plans] for step in steps]
        )
        if self.steps > 2:
            table[..., 1].clamp_(max=batch.threat.longest_share)
        momenta = batch.x.new_tensor([plan.momentum for plan in self.plans])
        shrinks = batch.x.new_tensor([_SHRINK if plan.adaptive else 1 for plan in self.plans])
        adaptive = separable and any(plan.adaptive for plan in self.plans)
        state, threat = batch.attach(_State()), batch.threat

        def move(step: int) -> Tensor:
            lengths = threat.strides(batch.radii, table[step, :, 1][batch.runs])
            direction = batch.gradient
            if any(plan.momentum for plan in self.plans):
                velocity = unit_length(direction)
                if step:
                    velocity.addcmul_(state.velocity, per_row(momenta[batch.runs], velocity))
                state.velocity, direction = velocity, velocity.clone()
            if not adaptive:
                return batch.descended(direction, lengths)
            # Rprop (Riedmiller and Braun, 1993): a value whose slope changed sign has overshot.
            direction = threat.steepest(threat.apply_mask(direction))
            lengths = per_row(lengths.to(direction.dtype), direction)
            if step:
                turned = (direction * state.direction).sign_().clamp_(max=0)
                factors = turned.mul_(per_row(_GROW - shrinks[batch.runs], turned)).add_(_GROW)
                lengths = torch.minimum(factors.mul_(state.lengths), lengths)
            state.direction, state.lengths = direction, lengths
            return batch.project(batch.points.addcmul(direction, lengths, value=-1))

        def widths(step: int) -> Tensor:
            return table[step, :, 0][batch.runs]

        return move, widths if any(plan.widths[0] for plan in self.plans) else None

    def __call__(
        self, engine: Engine, batch: Batch, generator: torch.Generator | None = None
    ) -> MarginTracker:
        tracker, (move, widths) = MarginTracker(batch, engine.noise), self.rules(batch)
        descend(engine, batch, self.steps, move, tracker, widths)
        return tracker


def _predicted(engine: Engine, batch: Batch, move: Rule, step: int) -> tuple[Tensor, Tensor]:
    """The points after a move, and each row's own margin there by the gradient's prediction."""
    slope, own = batch.gradient.clone(), batch.margins.gather(1, batch.targets[:, None])[:, 0]
    points = move(step)
    rise = (points - batch.points).mul_(slope).flatten(1).nansum(1) / engine.gain
    return points, (own + rise).nan_to_num(torch.inf)


class Opening(Descent):
    """A descent that looks before it takes another gradient, if a step should fool every row."""

    def __call__(
        self, engine: Engine, batch: Batch, generator: torch.Generator | None = None
    ) -> MarginTracker:
        tracker, (move, widths) = MarginTracker(batch, engine.noise), self.rules(batch)

        def hopeful(step: int) -> Tensor:
            if step == self.steps - 1:
                return move(step)
            batch.points, margins = _predicted(engine, batch, move, step)
            if (margins < 0).all():
                tracker.evaluate(engine, batch)
            return batch.points

        descend(engine, batch, self.steps, hopeful, tracker, widths)
        return tracker


class FirstStep(Descent):
    """One step, which also notes the margin that its gradient predicted.

    If that is far below what the step reached, it overshot, and says little about the candidate.
    """

    def __call__(
        self, engine: Engine, batch: Batch, generator: torch.Generator | None = None
    ) -> MarginTracker:
        tracker, (move, widths) = MarginTracker(batch, engine.noise), self.rules(batch)

        def noted(step: int) -> Tensor:
            points, margins = _predicted(engine, batch, move, step)
            tracker.predicted[batch.indices] = margins.to(tracker.predicted)
            return points

        descend(engine, batch, self.steps, noted, tracker, widths)
        return tracker
