"""Attacks a model's discrete choices one at a time: routing to an expert, an early exit, a reject.

Past such a *gate* the model is another function, which no gradient on this side shows.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.engine.gradients.gates import FEW_GATES, read_gates
from feint.search.batch import Batch, MarginTracker, Start
from feint.threats.threat import per_row, unit_length

#: A gate is given up if so many steps close less than this share of the distance to it.
_TRIAL_STEPS, _PROMISING = 3, 0.3
#: The weight of the gate's gradient beside the margin's: at first, and its bounds.
_FIRST_WEIGHT, _WEIGHTS = 5.0, (0.05, 20)


@dataclass
class _State:
    """For each row: its gate's index, clean sign and clean distance; what is left; its weight."""

    gate: Tensor
    side: Tensor
    distance: Tensor
    left: Tensor
    weight: Tensor


@dataclass(frozen=True)
class GateDescent:
    """Each run pushes one gate the other way, and holds it there while it lowers the margin."""

    #: An engine on a `BPDA` module that relaxes its choices.
    gated: Engine
    gates: int
    steps: int = 24
    name: str = "descent through a gate"

    @property
    def starts(self) -> tuple[Start, ...]:
        return tuple("clean" for _ in range(min(self.gates, FEW_GATES)))

    @property
    def passes(self) -> int:
        return (3 * self.steps + 1) * len(self.starts)

    def __call__(self, engine: Engine, batch: Batch, generator: torch.Generator) -> MarginTracker:
        tracker = MarginTracker(batch, engine.noise)
        for step in range(self.steps):
            points = batch.points.detach().requires_grad_()
            with torch.enable_grad():
                margins, choices = read_gates(self.gated, points, batch.y)
                if sum(choice.shape[1] for choice in choices) != self.gates:  # another branch
                    break
                if not step:
                    state = batch.attach(self._aim(batch, choices))
                left = torch.cat(choices, 1).gather(1, state.gate)[:, 0] * state.side
                toward, down = (self._slope(part, points) for part in (left, margins.amin(1)))
            state.weight = state.weight * torch.where(left.detach() > 0, 2.0, 0.5)
            batch.gradient = down + per_row(state.weight.clamp_(*_WEIGHTS), down) * toward
            batch.margins, state.left = margins.detach(), left.detach()
            if not tracker.update(batch):
                return tracker
            if step == _TRIAL_STEPS:
                batch.keep((state.left < (1 - _PROMISING) * state.distance).nonzero()[:, 0])
            if not len(batch):
                return tracker
            lengths = batch.threat.strides(batch.radii, 0.5 * (1 - step / self.steps) ** 2)
            batch.points = batch.descended(batch.gradient, lengths)
        tracker.evaluate(engine, batch)
        return tracker

    def _aim(self, batch: Batch, choices: list[Tensor]) -> _State:
        """Give each run one of its input's nearest gates."""
        values = [choice.detach().nan_to_num(0, 1e30, -1e30) for choice in choices]
        near = torch.cat([one.abs() / one.abs().median().clamp(min=1e-30) for one in values], 1)
        order = near.topk(len(self.starts), largest=False).indices
        gate = order.gather(1, batch.runs[:, None])
        value = torch.cat(values, 1).gather(1, gate)[:, 0]
        side, weight = torch.where(value > 0, 1.0, -1.0), torch.full_like(value, _FIRST_WEIGHT)
        return _State(gate, side, value.abs(), value.abs(), weight)

    def _slope(self, values: Tensor, points: Tensor) -> Tensor:
        if not values.requires_grad:
            return torch.zeros_like(points)
        self.gated.model.cost.backward += len(points)
        (gradient,) = torch.autograd.grad(values.sum(), points, retain_graph=True)
        return unit_length(gradient.contiguous().nan_to_num(0.0, 0.0, 0.0))
