"""What the search hands to a search method, and what it gets back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Protocol

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.threats.threat import Projection, Threat, per_row

#: Where a run begins: at the input; at a random allowed point; with whole regions of the input
#: pushed up or down; at the input's best point; or there with a large or a small region pushed.
Start = Literal["clean", "random", "patchy", "best", "shaken", "nudged"]

#: Asking a GPU which inputs fell stalls it, so it is asked only after this many steps.
_GPU_PATIENCE = 16


class Batch:
    """A batch in the course of a search. Any tensor set on it has a row for each that is left."""

    def __init__(
        self, threat: Threat, x: Tensor, y: Tensor, radii: Tensor | None = None, **more: Tensor
    ) -> None:
        self.threat, self.x, self.y = threat, x, y
        self.radii = threat.radii(x) if radii is None else radii
        #: Each row's position in the batch as it began.
        self.places = torch.arange(len(x), device=x.device)
        #: Where each row is now, and the target that it is pushed along.
        self.points, self.targets = x, torch.zeros_like(self.places)
        self._projection: tuple[Tensor, Projection] | None = None
        vars(self).update(more)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def __len__(self) -> int:
        return len(self.x)

    def keep(self, rows: Tensor) -> None:
        """Drop all rows but these."""
        state = vars(self)
        state.update(
            {name: v.index_select(0, rows) for name, v in state.items() if isinstance(v, Tensor)}
        )

    def project(self, points: Tensor) -> Tensor:
        """The nearest allowed points. Those that are given may be overwritten."""
        if self._projection is None or self._projection[0] is not self.radii:
            self._projection = self.radii, self.threat.projection(self.x, self.radii)
        return self._projection[1](points)

    def descended(self, gradient: Tensor, lengths: Tensor) -> Tensor:
        """The allowed points after a step against `gradient`, which may be overwritten."""
        threat = self.threat
        if not threat.memory:
            return self.project(threat.unprojected_step(self.points, gradient, -lengths))
        # A value that is not yet among the few that change builds up its claim over the steps.
        start = self.points.lerp(vars(self).get("wanted", self.points), threat.memory)
        self.wanted = threat.unprojected_step(start, gradient, -lengths)
        return self.project(self.wanted.clone())


class Watcher:
    """Sees every point of a run, keeps each row's best, and drops the rows that are done."""

    def __init__(self, rows: Batch) -> None:
        #: For each row that began, its best point and that point's value. Lower is better.
        self.points = rows.points.clone()
        self.values = torch.full_like(rows.places, torch.inf, dtype=rows.x.dtype)
        self.steps = 0

    def value(self, rows: Batch) -> Tensor:
        """How good each row's point is, given `rows.margins`."""
        raise NotImplementedError

    def done(self, rows: Batch) -> Tensor | None:
        """Which rows may stop, given `rows.best`."""
        return None

    def note(self, rows: Batch) -> bool:
        """Record a step. Returns whether any row goes on."""
        value, points, places = self.value(rows), rows.points, rows.places
        before = self.values[places]
        better = value < before
        self.values[places] = rows.best = torch.where(better, value, before)
        self.steps += 1
        if points.is_cpu:
            if len(moved := better.nonzero()[:, 0]):
                self.points.index_copy_(0, places[moved], points.index_select(0, moved))
        else:
            self.points[places] = torch.where(per_row(better, points), points, self.points[places])
        done = self.done(rows)
        if done is not None and (points.is_cpu or self.steps % _GPU_PATIENCE == 0):
            keep = (~done).nonzero()[:, 0]
            if 16 * len(keep) <= 15 * len(rows):  # fewer would not repay the copying
                rows.keep(keep)
        return len(rows) > 0


class Tally(Watcher):
    """Looks for the lowest margin on any target. A row is done once it is fooled."""

    #: Per row and target, the lowest margin at any point of the run.
    margins: Tensor

    def __init__(self, rows: Batch, noise: float) -> None:
        super().__init__(rows)
        self._noise = noise
        #: Per row, the margin that a first step from the input was predicted to reach, if known.
        self.predicted = self.values.clone()

    def value(self, rows: Batch) -> Tensor:
        margins = rows.margins.nan_to_num(-torch.inf, torch.inf, -torch.inf)
        if self.steps == 0:
            self.margins = margins
        else:
            self.margins[rows.places] = torch.minimum(self.margins[rows.places], margins)
        return margins.amin(1)

    def done(self, rows: Batch) -> Tensor:
        return rows.best < -self._noise


class Method(Protocol):
    """A way to search, run on a batch of candidates."""

    @property
    def name(self) -> str: ...

    @property
    def starts(self) -> tuple[Start, ...]:
        """Each candidate gets one run from each of these. `rows.runs` says which a row is."""

    @property
    def passes(self) -> int:
        """The cost for a candidate that does not fall."""

    def __call__(self, engine: Engine, rows: Batch, generator: torch.Generator) -> Tally:
        """Lower each row's margin along its target, starting at its point."""
