"""Lets a graph that was exported for one batch size take any.

An exporter writes that size into shapes and constants, often multiplied by a number of heads or
windows. The graph is run at its own size and at a larger one side by side, to follow the axis that
holds the batch, and gets a step before each node that would lose it. Where the axis is in doubt
this guesses, so the result must be checked.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from feint.models.onnx.graph import Graph, Step
from feint.models.onnx.ops import ints

#: The larger batch is so many times the graph's own.
_GROWTH = 2
#: Which input of an operator lists the sizes of its result.
_SIZES_AT = {"Expand": 1, "Reshape": 1, "Resize": 3}
#: Turns a value that suits a `batch` of that many inputs into one that suits the batch `x`.
Edit = Callable[..., Tensor]


def _scaled_size(sizes: Tensor, x: Tensor, *, axis: int, batch: int) -> Tensor:
    scaled = ints(sizes)
    scaled[axis] = scaled[axis] * len(x) // batch
    return torch.tensor(scaled)


def _repeated_rows(rows: Tensor, x: Tensor, *, axis: int, batch: int) -> Tensor:
    """The first input's part of an axis, once for each input."""
    repeats = [1] * rows.ndim
    repeats[axis] = len(x)
    return rows.narrow(axis, 0, rows.shape[axis] // batch).repeat(repeats)


def _offset_rows(positions: Tensor, x: Tensor, *, stride: int, batch: int) -> Tensor:
    """Positions in a flattened batch, in which each input has `stride` values."""
    starts = stride * torch.arange(len(x), device=positions.device)
    first = positions[: len(positions) // batch]
    return (starts.view(-1, *[1] * first.ndim) + first).flatten(0, 1)


def _shape(value: Any) -> torch.Size:
    """A tensor's shape, or that of the first in a sequence."""
    return torch.Size() if value is None else pytree.tree_leaves(value)[0].shape


def _reshaped_axis(shape: torch.Size, ahead: int, batch: int, usual: int) -> int:
    """The axis of `shape` that holds the batch, if the axes before it had `ahead` places in all."""
    starts = [math.prod(shape[:axis]) for axis in range(len(shape) + 1)]
    fits = [a for a in range(len(shape)) if starts[a] <= ahead <= starts[a + 1] // batch]
    # A batch of one between two axes may belong to either. The last axis usually holds features.
    if alone := [axis for axis in fits if shape[axis] == batch]:
        return usual if usual in alone else alone[0]
    return max(fits, key=lambda axis: (axis < len(shape) - 1, axis))


class _Passes:
    """The values of both passes, step by step."""

    def __init__(self, graph: Graph, x: Tensor) -> None:
        self.graph, self.batch, self.device = graph, len(x), x.device
        self.own, self.larger = graph.start(x), graph.start(torch.cat([x] * _GROWTH))
        #: For each value, the places before the batch within its axis: T, in an axis of T × batch.
        self.outer: dict[str, int] = {}
        #: The values that depend on the input, and not only on its shape.
        self.varying = {graph.entry}

    def axis(self, name: str) -> int | None:
        """The axis of a value that grows with the batch, if one does."""
        own, larger = _shape(self.own[name]), _shape(self.larger[name])
        if len(own) != len(larger):  # a batch of one was squeezed out
            return 0
        return next((axis for axis, n in enumerate(own) if n != larger[axis]), None)

    def follow(self, step: Step) -> list[Step]:
        """Run a step in both passes. Returns the steps that take its place."""
        read = {"Shape": [], "Size": [], "CastLike": step.inputs[:1]}.get(
            step.operator, step.inputs
        )
        varies = bool(self.varying.intersection(read))
        if not self.graph.run(step, self.own, self.device):
            if varies and step.operator not in ("Identity", "Squeeze"):
                raise ValueError("a branch that is not taken here may hold the batch size")
            return [step]
        made = [name for name in step.outputs if name and name in self.own]
        grown = [name for name in step.inputs if self.axis(name) is not None]
        self.outer.update(dict.fromkeys(made, self.outer.get(grown[0], 1) if grown else 1))
        steps = list(self._with_edits(step, self._edits(step, grown)))
        for one in steps:
            self.graph.run(one, self.larger, self.device)
        for name in made if varies else ():
            self.varying.add(name)
            if _shape(self.larger[name]).numel() != _GROWTH * _shape(self.own[name]).numel():
                raise ValueError(f"{step.operator} would mix the inputs of a batch")
        return steps

    def _edits(self, step: Step, grown: list[str]) -> dict[int, Edit]:
        """By position, the inputs that are right only for the graph's own batch size."""
        runs, first, axis = self._runs(step), step.inputs[0], self.axis(step.inputs[0])
        at = _SIZES_AT.get(step.operator, len(step.inputs))
        if axis is not None and any(step.inputs[at:]):
            wanted, axis = list(self.own[step.outputs[0]].shape), self._result_axis(step, axis)
            wanted[axis] *= _GROWTH
            fits = runs and list(self.larger[step.outputs[0]].shape) == wanted
            return {} if fits else {at: partial(_scaled_size, axis=axis - len(wanted))}
        shape = _shape(self.own[first])
        if step.operator == "Gather" and grown == [first] and len(shape) == 1:  # as `as_strided`
            return {1: partial(_offset_rows, stride=shape[0] // self.batch)}
        if runs:
            return {}
        if step.operator == "Expand" and axis is None:  # a constant, to sizes that have grown
            own, larger = (ints(values[step.inputs[1]]) for values in (self.own, self.larger))
            axis = next(a for a in range(-len(own), 0) if own[a] != larger[a])
            return {0: partial(_repeated_rows, axis=axis)}
        # A class token or a mask may have been stored once for each input.
        axis, shape = self.axis(grown[0]) or 0, _shape(self.own[grown[0]])
        others = enumerate(_shape(self.larger[name]) for name in step.inputs)
        stored = [at for at, one in others if len(one) == len(shape) and one[axis] == shape[axis]]
        return dict.fromkeys(stored, partial(_repeated_rows, axis=axis))

    def _runs(self, step: Step) -> bool:
        with suppress(Exception):
            return self.graph.run(step, self.larger, self.device)
        return False

    def _result_axis(self, step: Step, axis: int) -> int:
        """Where the batch goes from this axis, in a step that lists its result's sizes."""
        source, result = step.inputs[0], step.outputs[0]
        before, after = self.own[source].shape, self.own[result].shape
        if step.operator != "Reshape":
            return axis + len(after) - len(before)
        ahead = math.prod(before[:axis]) * self.outer.get(source, 1)
        axis = _reshaped_axis(after, ahead, self.batch, axis)
        self.outer[result] = ahead // math.prod(after[:axis])
        return axis

    def _with_edits(self, step: Step, edits: dict[int, Edit]) -> Iterator[Step]:
        """A step for each edit, and then the step itself on their results."""
        inputs = list(step.inputs)
        for at, edit in edits.items():
            read, inputs[at] = [inputs[at], self.graph.entry], f"{step.outputs[0]}/input {at}"
            given = {"batch": self.batch}
            yield Step(step.operator, read, [inputs[at]], given, when=step.when, function=edit)
        yield step._replace(inputs=inputs)


@torch.no_grad()
def freed_steps(graph: Graph, x: Tensor) -> list[Step]:
    """The graph's steps for any batch size, given a batch `x` of its own size. May raise."""
    passes = _Passes(graph, x)
    return [new for step in graph.steps for new in passes.follow(step)]
