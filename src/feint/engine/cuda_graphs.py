"""Passes replayed as CUDA graphs, over a few fixed batch sizes."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from feint.engine.batching import Batches
from feint.engine.engine import Engine
from feint.errors import out_of_memory
from feint.goals import Goal
from feint.models.model import Model

Pass = Callable[..., tuple[Tensor, ...]]


@dataclass
class _Slot:
    """The fixed tensors of one pass at one batch size."""

    inputs: list[Tensor]
    outputs: tuple[Tensor, ...] = ()
    graph: torch.cuda.CUDAGraph | None = None
    calls: int = 0
    forward: int = 0
    backward: int = 0


class GraphEngine(Engine):
    """Pads each batch to a fixed size, and records a pass the second time that it is needed.

    Every new shape costs cuDNN a plan for each layer, which in a short audit outweighs the padding.
    """

    def __init__(self, model: Model, goal: Goal, batches: Batches) -> None:
        super().__init__(model, goal)
        self._batches = batches
        self._slots: dict[tuple[str, int], _Slot] = {}
        self._recordable = True
        self._shapes: list[torch.Size] = []
        self._stream = torch.cuda.Stream(model.device)
        self._pool = torch.cuda.graph_pool_handle()

    def pursuing(self, goal: Goal) -> Self:
        engine = super().pursuing(goal)
        engine._slots, engine._pool = {}, torch.cuda.graph_pool_handle()
        return engine

    def margins(self, points: Tensor, y: Tensor) -> Tensor:
        plain = super().margins
        return self._play("margins", lambda *inputs: (plain(*inputs),), points, y)[0]

    def _gradient(
        self, points: Tensor, y: Tensor, targets: Tensor, widths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        name, extra = ("true", []) if widths is None else ("smoothed", [widths])
        name += f" {targets.shape[1:]}"
        margins, gradient = self._play(name, super()._gradient, points, y, targets, *extra)
        return margins, gradient

    def _play(self, name: str, run: Pass, *inputs: Tensor) -> list[Tensor]:
        count, full = len(inputs[0]), self._batches.size
        size = next((n for n in (full // 16, full // 3, full) if n >= count), count)
        shapes = [t.shape[1:] for t in inputs[:2]]
        self._shapes = self._shapes or shapes
        if shapes != self._shapes:  # as for clips, of which hardly two have one length
            return list(run(*inputs))
        slot = self._slots.get((name, size))
        if slot is None:
            slot = _Slot([t[:1].expand(size, *t.shape[1:]).contiguous().clone() for t in inputs])
            self._slots[name, size] = slot
        for fixed, given in zip(slot.inputs, inputs, strict=True):
            fixed[:count] = given
        try:
            with torch.cuda.device(self.model.device):
                self._run(slot, run)
        except RuntimeError as error:
            if out_of_memory(error):  # smaller batches follow, and need the room
                self._slots.clear()
                self._pool = torch.cuda.graph_pool_handle()
            raise
        return [out[:count].clone() for out in slot.outputs]

    def _run(self, slot: _Slot, run: Pass) -> None:
        cost = self.model.cost
        if not slot.calls:
            before = cost.forward, cost.backward
            slot.outputs = self._rehearse(run, slot.inputs)
            slot.forward, slot.backward = cost.forward - before[0], cost.backward - before[1]
        elif slot.graph is not None:
            slot.graph.replay()
            cost.forward += slot.forward
            cost.backward += slot.backward
        elif self._recordable:
            self._record(slot, run).replay()
        else:
            slot.outputs = run(*slot.inputs)
        slot.calls += 1

    def _rehearse(self, run: Pass, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """Run the pass, and notice if it waits for the GPU: such a model cannot be recorded."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            caught.clear()  # the setting itself warns that it is a prototype
            try:
                outputs = run(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("synchronizing" in str(warning.message) for warning in caught):
            self._recordable = False
        return outputs

    def _record(self, slot: _Slot, run: Pass) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which empties the allocator's cache each time. Graphs can share
        # one pool because each one's outputs are copied out before another runs.
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            # "thread_local": a DataLoader's pinning thread may call CUDA meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                slot.outputs = run(*slot.inputs)
            finally:
                graph.capture_end()
        current.wait_stream(self._stream)
        slot.graph = graph
        return graph
