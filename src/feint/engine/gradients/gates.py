"""Reads a model's gates: its discrete choices, such as routing to an expert or an early exit."""

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.engine.gradients.bpda import BPDA

#: So many of each input's nearest gates are attacked.
FEW_GATES = 8


def read_gates(engine: Engine, points: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The margins; and for each choice, as inputs × gates, values whose signs are its outcome."""
    margins = engine.goal.margins(engine.model(points), y)
    assert isinstance(engine.model.module, BPDA)
    gates, count = engine.model.module.gates, len(points)
    gates = [gate.reshape(1, 1).expand(count, 1) if gate.numel() == 1 else gate for gate in gates]
    return margins, [gate.reshape(count, -1) for gate in gates if not gate.numel() % count]


def count_gates(engine: Engine, x: Tensor, y: Tensor) -> int:
    """How many gates an input has; or none, unless they are the same in batches of every size."""
    counts = set()
    for size in (3, 7):
        few = torch.arange(size) % len(x)
        with torch.enable_grad():
            gates = read_gates(engine, x[few].requires_grad_(), y[few])[1]
        assert isinstance(engine.model.module, BPDA)
        every = len(gates) == len(engine.model.module.gates)
        counts.add(sum(gate.shape[1] for gate in gates) * every)
    return counts.pop() if len(counts) == 1 else 0
