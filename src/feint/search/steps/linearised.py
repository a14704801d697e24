"""Steps to the worst case of the model's linearisation, over several targets or rivals at once."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.certify import integer_programs, linear
from feint.engine.engine import Engine
from feint.goals import Goal
from feint.search.batch import Batch, Start, Tally

#: The linearisation is followed this far, and the best of those points is kept.
_SHARES = (1.0, 0.5, 0.2)
#: So many targets that promise most are tried; so many duels that are nearly level are balanced.
_ROUTES, _DUELS = 3, 12
#: The values of a Jacobian that are held at once.
_CHUNK = 2**24


def _walk(engine: Engine, rows: Batch, tally: Tally, start: Tensor, end: Tensor) -> None:
    """Show the tally some points on the way from `start` to `end`, which have a row for all."""
    for share in _SHARES:
        if len(rows):
            rows.points = rows.project(start.lerp(end, share)[rows.places])
            rows.margins = engine.margins(rows.points, rows.y)
            tally.note(rows)


@dataclass(frozen=True)
class EveryTarget:
    """One sweep of finite differences gives the slope of every target. The best few are tried."""

    differences: Engine
    starts: tuple[Start, ...]
    name: str = "linearised step"
    passes: int = 0

    def __call__(self, engine: Engine, rows: Batch, generator: torch.Generator) -> Tally:
        tally, start, threat = Tally(rows, engine.noise), rows.points, rows.threat
        count, ends = engine.margins(start[:1], rows.y[:1]).shape[1], []
        for part in rows.places.split(max(1, _CHUNK // (count * start[0].numel()))):
            targets = torch.arange(count, device=part.device).expand(len(part), -1)
            margins, slopes = self.differences.gradient(start[part], rows.y[part], targets)
            x, radii = (one[part].repeat_interleave(count, 0) for one in (rows.x, rows.radii))
            corners = threat.step(x, x, -slopes.flatten(0, 1), radii=radii).view_as(slopes)
            expected = margins + (slopes * (corners - start[part, None])).flatten(2).sum(2)
            best = expected.topk(min(_ROUTES, count), largest=False).indices
            ends.append(corners[torch.arange(len(part))[:, None], best])
        for end in torch.cat(ends).unbind(1):
            _walk(engine, rows, tally, start, end)
        return tally


class _Duelling(Goal):
    """Has another goal's duels as its targets."""

    def __init__(self, goal: Goal) -> None:
        self._goal = goal

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        duels = self._goal.duels(y, scores.shape[1])
        assert duels is not None
        return duels.margins(scores)


@dataclass(frozen=True)
class Balancing:
    """For a goal that must beat several rivals at once, under a box.

    A descent zigzags between them. This solves their linearisation exactly, within ever less room.
    """

    outputs: int
    trusts: tuple[float, ...] = (1.0, 0.25)
    starts: tuple[Start, ...] = ("best",)
    name: str = "balancing the rivals"

    @property
    def passes(self) -> int:
        return len(self.trusts) * (2 + _DUELS + len(_SHARES))

    def __call__(self, engine: Engine, rows: Batch, generator: torch.Generator) -> Tally:
        tally = Tally(rows, engine.noise)
        rows.margins = engine.margins(rows.points, rows.y)
        tally.note(rows)
        for trust in self.trusts:
            if len(rows):
                start = tally.points.clone()
                rows.points = start[rows.places]
                end = start.index_copy(0, rows.places, self._solved(engine, rows, trust))
                _walk(engine, rows, tally, start, end)
        return tally

    def _solved(self, engine: Engine, rows: Batch, trust: float) -> Tensor:
        duels, duelling = (
            engine.goal.duels(rows.y, self.outputs),
            engine.pursuing(_Duelling(engine.goal)),
        )
        assert duels is not None
        # Duels well before the deciding one are taken as lost, and those well after it as won.
        order = duelling.margins(rows.points, rows.y).argsort(1)[:, :-1]
        first = max(0, min(duels.needed - _DUELS // 2, order.shape[1] - _DUELS))
        targets = order[:, first : first + _DUELS]
        margins, slopes = duelling.gradient(rows.points, rows.y, targets)
        margins, slopes = margins.gather(1, targets).double(), slopes.flatten(2).double()
        down, up = linear.rooms(rows.threat, rows.x, rows.radii)
        made, room = (rows.points - rows.x).flatten(1), trust * (up - down)
        down, up = (down - made).clamp(-room, 0 * room), (up - made).clamp(0 * room, room)
        changes = torch.zeros_like(down)
        for row, parts in enumerate(
            zip(margins.cpu(), slopes.cpu(), down.cpu(), up.cpu(), strict=True)
        ):
            margin, slope, low, high = parts
            lowest = margin + torch.minimum(slope * low, slope * high).sum(1)
            useful = lowest <= margin.kthvalue(duels.needed - first).values
            hopeless = (lowest < 0).sum() < duels.needed - first and trust == 1
            if not hopeless and int(useful.sum()) * len(low) <= integer_programs.MOST_COEFFICIENTS:
                given = margin[useful], slope[useful], low, high, duels.needed - first
                if (found := integer_programs.lowest_together(*given)) is not None:
                    changes[row] = found.change
        return rows.points + changes.view_as(rows.x).to(rows.x)
