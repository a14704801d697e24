"""The batch that a search method works on, and the trackers that keep its best points."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.threats.threat import Projection, Threat, per_row

#: Where a run begins: at the input; at a random allowed point; with whole regions of the input
#: pushed up or down; at the input's best point; or there with a large or a small region pushed.
Start = Literal["clean", "random", "patchy", "best", "shaken", "nudged"]

#: Asking a GPU which rows are done stalls it, so it is asked only after this many steps.
_GPU_PATIENCE = 16
#: Finished rows are dropped once at most this share is left. Fewer would not repay the copying.
_COMPACT_AT = 15 / 16
S = TypeVar("S")


@dataclass(init=False, eq=False, slots=True)
class Batch:
    """What all methods share. Every tensor has one row for each attack that is still running."""

    threat: Threat
    #: The clean inputs, batch × input shape; their labels; and the radius of each.
    x: Tensor
    y: Tensor
    radii: Tensor
    #: Each row's position in the batch as it began, and which of the method's `starts` it has.
    indices: Tensor
    runs: Tensor
    #: The current points, shaped like `x`, and the target whose margin each row lowers.
    points: Tensor
    targets: Tensor
    #: From the last pass: the margins, batch × targets, and the gradient of each row's target.
    margins: Tensor
    gradient: Tensor
    #: From the tracker: each row's lowest value so far.
    best: Tensor
    #: Whether points are kept inside the threat to the last bit, as an example must be.
    strict: bool
    _unprojected: Tensor | None
    _projection: tuple[Tensor, Projection] | None
    _states: list[Any]

    def __init__(
        self, threat: Threat, x: Tensor, y: Tensor, radii: Tensor | None = None, *,
        points: Tensor | None = None, targets: Tensor | None = None,
    ) -> None:  # fmt: skip
        self.threat, self.x, self.y = threat, x, y
        self.radii = threat.radii(x) if radii is None else radii
        self.indices = torch.arange(len(x), device=x.device)
        self.runs = torch.zeros_like(self.indices)
        self.points = x if points is None else points
        self.targets = self.runs if targets is None else targets
        self.strict = False
        self._unprojected, self._projection, self._states = None, None, []

    def __len__(self) -> int:
        return len(self.x)

    def attach(self, state: S) -> S:
        """Register a method's own state: a dataclass of tensors that lose rows with the batch."""
        self._states.append(state)
        return state

    def keep(self, kept: Tensor) -> None:
        """Drop all rows but those at these positions, here and in every attached state."""
        for record in (self, *self._states):
            for field in fields(record):
                if isinstance(value := getattr(record, field.name, None), Tensor):
                    setattr(record, field.name, value.index_select(0, kept))

    def project(self, points: Tensor) -> Tensor:
        """The nearest allowed points. Those that are given may be overwritten."""
        if self._projection is None or self._projection[0] is not self.radii:
            self._projection = self.radii, self.threat.projection(self.x, self.radii)
        points = self._projection[1](points)
        return self.threat.round_inside(self.x, points, self.radii) if self.strict else points

    def descended(self, gradient: Tensor, lengths: Tensor) -> Tensor:
        """The allowed points after a step against `gradient`, which may be overwritten."""
        threat = self.threat
        if not threat.memory:
            return self.project(threat.unprojected_step(self.points, gradient, -lengths))
        # A value that is not yet among the few that change builds up its claim over the steps.
        last = self.points if self._unprojected is None else self._unprojected
        start = self.points.lerp(last, threat.memory)
        self._unprojected = threat.unprojected_step(start, gradient, -lengths)
        return self.project(self._unprojected.clone())


class Tracker:
    """Sees every point of a run, keeps each row's best, and drops the rows that are done."""

    def __init__(self, batch: Batch) -> None:
        #: For each row that began, its best point and that point's value. Lower is better.
        self.points = batch.points.clone()
        self.values = torch.full_like(batch.indices, torch.inf, dtype=batch.x.dtype)
        self.steps = 0

    def value(self, batch: Batch) -> Tensor:
        """How good each row's point is, given `batch.margins`."""
        raise NotImplementedError

    def done(self, batch: Batch) -> Tensor | None:
        """Which rows may stop, given `batch.best`."""
        return None

    def update(self, batch: Batch) -> bool:
        """Record a step. Returns whether any row goes on."""
        value, points, places = self.value(batch), batch.points, batch.indices
        before = self.values.index_select(0, places)
        better = value < before
        batch.best = torch.where(better, value, before)
        self.values.index_copy_(0, places, batch.best)
        self.steps += 1
        if points.is_cpu:
            if len(moved := better.nonzero()[:, 0]):
                self.points.index_copy_(0, places[moved], points.index_select(0, moved))
        else:
            self.points[places] = torch.where(per_row(better, points), points, self.points[places])
        done = self.done(batch)
        asked = points.is_cpu or self.steps % _GPU_PATIENCE == 0
        if done is not None and asked and len(done) - int(done.sum()) <= _COMPACT_AT * len(done):
            batch.keep((~done).nonzero()[:, 0])
        return len(batch) > 0


class MarginTracker(Tracker):
    """Looks for the lowest margin on any target. A row is done once it is fooled."""

    #: Per row and target, the lowest margin at any point of the run.
    margins: Tensor

    def __init__(self, batch: Batch, noise: float) -> None:
        super().__init__(batch)
        self._noise = noise
        #: Per row, the margin that a first step from the input was predicted to reach, if known.
        self.predicted = self.values.clone()

    def value(self, batch: Batch) -> Tensor:
        margins = batch.margins.nan_to_num(-torch.inf, torch.inf, -torch.inf)
        if self.steps == 0:
            self.margins = margins
        else:
            lowest = torch.minimum(self.margins.index_select(0, batch.indices), margins)
            self.margins.index_copy_(0, batch.indices, lowest)
        return margins.amin(1)

    def done(self, batch: Batch) -> Tensor:
        return batch.best < -self._noise

    def evaluate(self, engine: Engine, batch: Batch) -> bool:
        """Compute the margins at the current points, and `update` with them."""
        batch.margins = engine.margins(batch.points, batch.y)
        return self.update(batch)


class Method(Protocol):
    """A way to search, run on a batch of candidates."""

    @property
    def name(self) -> str: ...

    @property
    def starts(self) -> tuple[Start, ...]:
        """Each candidate gets one run from each of these. `batch.runs` says which a row is."""

    @property
    def passes(self) -> int:
        """The cost for a candidate that is not fooled."""

    def __call__(self, engine: Engine, batch: Batch, generator: torch.Generator) -> MarginTracker:
        """Lower each row's margin along its target, starting at its point."""
