"""What the race hands to a search method, and what it gets back."""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from feint.core.threat import Threat, per_row
from feint.search.engine import Engine

#: Where a run begins: at the input; at a random allowed point; with whole regions of the input
#: pushed up or down; at the input's best point so far; or there with one region pushed.
Start = Literal["clean", "random", "patchy", "best", "shaken"]

#: Asking a GPU which inputs fell stalls it, so it is asked only after this many steps.
_GPU_PATIENCE = 16


class Contenders(NamedTuple):
    """A batch of inputs, each with its label and the route that it is to be pushed along."""

    x: Tensor
    y: Tensor
    routes: Tensor
    #: Which of the method's runs each row is, as a position in its `starts`.
    runs: Tensor

    def only(self, keep: Tensor) -> Contenders:
        return Contenders(*(column[keep] for column in self))


class Tally:
    """Keeps each row's lowest margins and best point, and says when to drop fooled rows."""

    #: Per row and route, the lowest margin at any point of the run.
    margins: Tensor

    def __init__(self, start: Tensor, noise: float) -> None:
        self._noise = noise
        self._steps = 0
        self._rows = torch.arange(len(start), device=start.device)
        self._lowest = torch.full_like(self._rows, torch.inf, dtype=start.dtype)
        #: Per row, the point with the lowest margin on any route.
        self.points = start.clone()

    def note(self, points: Tensor, margins: Tensor) -> Tensor | None:
        """Record a step of the rows still running. If some should stop, returns those to keep."""
        rows = self._rows
        margins = margins.nan_to_num(-torch.inf, torch.inf, -torch.inf)
        if self._steps == 0:
            self.margins = margins
        else:
            self.margins[rows] = torch.minimum(self.margins[rows], margins)
        self._steps += 1

        lowest = margins.amin(1)
        better = lowest < self._lowest
        self._lowest = torch.minimum(lowest, self._lowest)
        if points.is_cpu:
            moved = better.nonzero()[:, 0]
            self.points.index_copy_(0, rows[moved], points.index_select(0, moved))
        else:
            self.points[rows] = torch.where(per_row(better, points), points, self.points[rows])
            if self._steps % _GPU_PATIENCE:
                return None

        keep = (self._lowest >= -self._noise).nonzero()[:, 0]
        if 16 * len(keep) > 15 * len(rows):  # too few to repay the copying
            return None
        self._rows, self._lowest = rows[keep], self._lowest[keep]
        return keep


class Method(Protocol):
    """A way to search, run on a batch of contenders."""

    @property
    def name(self) -> str: ...

    @property
    def starts(self) -> tuple[Start, ...]:
        """Each contender gets one run from each of these."""

    @property
    def passes(self) -> int:
        """The cost for a contender that does not fall."""

    def __call__(
        self,
        engine: Engine,
        threat: Threat,
        rows: Contenders,
        points: Tensor,
        generator: torch.Generator,
    ) -> Tally:
        """Lower each row's margin along its route, starting at `points`."""
