"""Runs the steps that were traced from another framework's model, on a batch of any size.

Unlike `capture`, it keeps each step as the PyTorch function that the search knows how to smooth.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: The batch sizes at which a model is traced, to tell which of its numbers follow the batch.
TRACED_SIZES = (5, 7)
#: The names of the nodes that no step computes.
INPUT, CONSTANT = "input", "constant"
#: A replay is checked on a batch of this size, and may be off by this share of the largest output.
_CHECKED_SIZE, _TOLERANCE = 8, 1e-3
#: A model counts as random unless so many calls give the same output.
_CALLS = 8
Rule = Callable[..., Tensor]


@dataclass(eq=False)
class Node:
    """One value: the input, a constant, or what `rule(*inputs, **params)` gives."""

    name: str
    inputs: list[Node] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    #: None for a step that PyTorch cannot run.
    rule: Rule | None = None
    #: A constant's value.
    value: Tensor | None = None
    #: Whether it holds real numbers, and whether it depends on the model's input.
    real: bool = True
    varies: bool = False
    #: The results of the programs that it runs, such as a loop's body.
    bodies: list[Node] = field(default_factory=list)


def in_order(results: Sequence[Node]) -> list[Node]:
    """All that the results need, each node after its inputs."""
    done: dict[Node, None] = {}
    waiting = list(results)
    while waiting:
        node = waiting[-1]
        if missing := [one for one in (*node.inputs, *node.bodies) if one not in done]:
            waiting += missing
        else:
            done[waiting.pop()] = None
    return list(done)


def is_steady(call: Callable[[], Sequence[Any]]) -> bool:
    """Whether each call gives the same arrays. A trace would freeze one draw of a random model."""
    return len({tuple(array.tobytes() for array in call()) for _ in range(_CALLS)}) == 1


class _PerInput(int):
    """A size that is so many times the batch size."""


class _Step(NamedTuple):
    rule: Rule
    #: Positions in the list of values.
    inputs: list[int]
    result: int
    params: dict[str, Any]
    #: The parameters that hold a `_PerInput`.
    sized: list[str]
    #: The values that no later step reads.
    last_read: list[int]


def _freed(small: Any, large: Any) -> Any:
    """A parameter with a `_PerInput` for each number that differs between the two traces."""
    if small == large:
        return small
    if isinstance(small, tuple):
        return tuple(_freed(*pair) for pair in zip(small, large, strict=True))
    count, rest = divmod(small, TRACED_SIZES[0])
    if rest or count * TRACED_SIZES[1] != large:
        raise ValueError("a size is no multiple of the batch size")
    return _PerInput(count)


def _bound(value: Any, size: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_bound(one, size) for one in value)
    return value * size if isinstance(value, _PerInput) else value


def _on_channels_first(rule: Rule) -> Rule:
    """The search smooths an activation channel by channel, and looks for channels on axis 1."""

    def moved(x: Tensor, *more: Tensor, **params: Any) -> Tensor:
        if x.ndim < 4:
            return rule(x, *more, **params)
        return rule(x.movedim(-1, 1), *more, **params).movedim(1, -1)

    return moved


def _close(ours: Tensor, theirs: Any, room: float = 0.0) -> bool:
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, 0, room, equal_nan=True)


class Replay:
    """Runs a model's nodes in order. Those that read only weights are computed once."""

    def __init__(
        self, small: Sequence[Node], large: Sequence[Node], channels_last: Container[str]
    ) -> None:
        """`small` and `large` are the model's results, as traced at each of `TRACED_SIZES`.

        `channels_last` names the activations whose maps have that layout. Raises if a node has no
        rule, or if the traces differ in more than sizes.
        """
        order = in_order(small)
        at = {node: index for index, node in enumerate(order)}
        self._results, self._steps = [at[node] for node in small], list[_Step]()
        fixed: dict[int, Tensor] = {}
        for node, twin in zip(order, in_order(large), strict=True):
            if node.name != twin.name or not (node.value is None or _close(node.value, twin.value)):
                raise ValueError("its steps depend on the batch size")
            if node.name == INPUT:
                self._entry = at[node]
            elif node.value is not None:
                fixed[at[node]] = node.value
            elif node.rule is None:
                raise NotImplementedError(node.name)
            else:
                inputs = [at[one] for one in node.inputs]
                params = {name: _freed(own, twin.params[name]) for name, own in node.params.items()}
                sized = [name for name in params if params[name] is not node.params[name]]
                if not sized and fixed.keys() >= set(inputs):
                    fixed[at[node]] = node.rule(*(fixed[one] for one in inputs), **params)
                    continue
                rule = _on_channels_first(node.rule) if node.name in channels_last else node.rule
                self._steps.append(_Step(rule, inputs, at[node], params, sized, []))
        needed = set(self._results)
        for step in reversed(self._steps):
            step.last_read.extend(set(step.inputs) - needed)
            needed.update(step.inputs)
        self._fixed = {one: fixed[one] for one in fixed.keys() & needed}
        self._on_device: dict[torch.device, dict[int, Tensor]] = {}

    def constants(self) -> list[Tensor]:
        """The weights and other fixed values, on each device that it has run on."""
        return [value for values in self._on_device.values() for value in values.values()]

    def __call__(self, x: Tensor) -> list[Tensor]:
        size, device = len(x), x.device
        if device not in self._on_device:
            self._on_device[device] = {one: value.to(device) for one, value in self._fixed.items()}
        values = self._on_device[device] | {self._entry: x}
        for step in self._steps:
            params = step.params | {name: _bound(step.params[name], size) for name in step.sized}
            out = step.rule(*(values[one] for one in step.inputs), **params)
            values[step.result] = out if step.inputs else out.to(device)
            for one in step.last_read:
                del values[one]
        return [values[one] for one in self._results]

    @torch.no_grad()
    def agrees(self, original: Callable[[Tensor], Sequence[Tensor]], x: Tensor) -> bool:
        """Whether it gives what the original does, on inputs that go from those of `x` to noise."""
        rows, known = x[torch.arange(_CHECKED_SIZE) % len(x)], x.nan_to_num()
        noise = torch.rand(rows.shape, generator=torch.Generator().manual_seed(0)).to(x)
        shares = torch.linspace(0, 1, _CHECKED_SIZE).view(-1, *[1] * (x.ndim - 1)).to(x)
        batch = rows.lerp(known.min() + noise * (known.max() - known.min()), shares)
        return all(
            _close(ours, theirs, _TOLERANCE * float(theirs.nan_to_num(0, 0, 0).abs().max()))
            for ours, theirs in zip(self(batch), original(batch), strict=True)
        )
