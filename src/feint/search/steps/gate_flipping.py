"""Attacks a model's discrete choices one at a time: routing to an expert, an early exit, a reject.

Past such a *gate* the model is another function, which no gradient on this side shows.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.engine.gradients.bpda import Unmasked
from feint.search.batch import Batch, Start, Tally
from feint.threats.threat import per_row, unit_length

#: So many of each input's nearest gates are attacked.
FEW_GATES = 8
#: A gate is given up if three steps close less than this share of the distance to it.
_PROMISING = 0.3


def _read(engine: Engine, points: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The margins; and for each choice, as inputs × gates, values whose signs are its outcome."""
    margins = engine.goal.margins(engine.model(points), y)
    assert isinstance(engine.model.module, Unmasked)
    gates, count = engine.model.module.gates, len(points)
    gates = [gate.reshape(1, 1).expand(count, 1) if gate.numel() == 1 else gate for gate in gates]
    return margins, [gate.reshape(count, -1) for gate in gates if not gate.numel() % count]


def count_gates(engine: Engine, x: Tensor, y: Tensor) -> int:
    """How many gates an input has; or none, unless they are the same in batches of every size."""
    counts = set()
    for size in (3, 7):
        rows = torch.arange(size) % len(x)
        with torch.enable_grad():
            gates = _read(engine, x[rows].requires_grad_(), y[rows])[1]
        assert isinstance(engine.model.module, Unmasked)
        every = len(gates) == len(engine.model.module.gates)
        counts.add(sum(gate.shape[1] for gate in gates) * every)
    return counts.pop() if len(counts) == 1 else 0


@dataclass(frozen=True)
class GateDescent:
    """Each run pushes one gate the other way, and holds it there while it lowers the margin."""

    #: An engine on an `Unmasked` module that relaxes its choices.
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

    def __call__(self, engine: Engine, rows: Batch, generator: torch.Generator) -> Tally:
        tally = Tally(rows, engine.noise)
        for step in range(self.steps):
            points = rows.points.detach().requires_grad_()
            with torch.enable_grad():
                margins, choices = _read(self.gated, points, rows.y)
                if sum(choice.shape[1] for choice in choices) != self.gates:  # another branch
                    break
                if not step:
                    self._aim(rows, choices)
                left = torch.cat(choices, 1).gather(1, rows.gate[:, None])[:, 0] * rows.side
                toward, down = (self._slope(part, points) for part in (left, margins.amin(1)))
            rows.weight = rows.weight * torch.where(left.detach() > 0, 2.0, 0.5)
            rows.gradient = down + per_row(rows.weight.clamp_(0.05, 20), down) * toward
            rows.margins, rows.left = margins.detach(), left.detach()
            if not tally.note(rows):
                return tally
            if step == 3:
                rows.keep((rows.left < (1 - _PROMISING) * rows.distance).nonzero()[:, 0])
            if not len(rows):
                return tally
            lengths = rows.threat.strides(rows.radii, 0.5 * (1 - step / self.steps) ** 2)
            rows.points = rows.descended(rows.gradient, lengths)
        rows.margins = engine.margins(rows.points, rows.y)
        tally.note(rows)
        return tally

    def _aim(self, rows: Batch, choices: list[Tensor]) -> None:
        """Give each run one of its input's nearest gates."""
        values = [choice.detach().nan_to_num(0, 1e30, -1e30) for choice in choices]
        near = torch.cat([one.abs() / one.abs().median().clamp(min=1e-30) for one in values], 1)
        order = near.topk(len(self.starts), largest=False).indices
        rows.gate = order.gather(1, rows.runs[:, None])[:, 0]
        value = torch.cat(values, 1).gather(1, rows.gate[:, None])[:, 0]
        rows.side, rows.distance = torch.where(value > 0, 1.0, -1.0), value.abs()
        rows.weight = torch.full_like(value, 5.0)

    def _slope(self, values: Tensor, points: Tensor) -> Tensor:
        if not values.requires_grad:
            return torch.zeros_like(points)
        self.gated.model.cost.backward += len(points)
        (gradient,) = torch.autograd.grad(values.sum(), points, retain_graph=True)
        return unit_length(gradient.contiguous().nan_to_num(0.0, 0.0, 0.0))
