"""Steps to the worst case of the model's linearisation, over several targets or rivals at once."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.certify import integer_programs
from feint.engine.engine import Engine
from feint.goals import Goal
from feint.search.batch import Batch, MarginTracker, Start
from feint.threats.threat import difference

#: The linearisation is followed this far, and the best of those points is kept.
_SHARES = (1.0, 0.5, 0.2)
#: So many targets that promise most are tried; so many pairs that are nearly level are balanced.
_TARGETS, _PAIRS = 3, 12
#: The values of a Jacobian that are held at once.
_CHUNK = 2**24


def _walk(engine: Engine, batch: Batch, tracker: MarginTracker, start: Tensor, end: Tensor) -> None:
    """Show the tracker some points on the way from `start` to `end`, which have a row for all."""
    for share in _SHARES:
        if len(batch):
            batch.points = batch.project(start.lerp(end, share)[batch.indices])
            tracker.evaluate(engine, batch)


@dataclass(frozen=True)
class EveryTarget:
    """One sweep of finite differences gives the slope of every target. The best few are tried."""

    differences: Engine
    starts: tuple[Start, ...]
    name: str = "linearised step"
    passes: int = 0

    def __call__(self, engine: Engine, batch: Batch, generator: torch.Generator) -> MarginTracker:
        tracker, start, threat = MarginTracker(batch, engine.noise), batch.points, batch.threat
        count, ends = engine.margins(start[:1], batch.y[:1]).shape[1], []
        for part in batch.indices.split(max(1, _CHUNK // (count * start[0].numel()))):
            targets = torch.arange(count, device=part.device).expand(len(part), -1)
            margins, slopes = self.differences.gradient(start[part], batch.y[part], targets)
            x, radii = (one[part].repeat_interleave(count, 0) for one in (batch.x, batch.radii))
            corners = threat.step(x, x, -slopes.flatten(0, 1), radii=radii).view_as(slopes)
            expected = margins + (slopes * (corners - start[part, None])).flatten(2).nansum(2)
            best = expected.topk(min(_TARGETS, count), largest=False).indices
            ends.append(corners[torch.arange(len(part))[:, None], best])
        for end in torch.cat(ends).unbind(1):
            _walk(engine, batch, tracker, start, end)
        return tracker


class _PairMargins(Goal):
    """Has another goal's pairs as its targets."""

    def __init__(self, goal: Goal) -> None:
        self._goal = goal

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        pairs = self._goal.score_pairs(y, scores.shape[1])
        assert pairs is not None
        return pairs.margins(scores)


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
        return len(self.trusts) * (2 + _PAIRS + len(_SHARES))

    def __call__(self, engine: Engine, batch: Batch, generator: torch.Generator) -> MarginTracker:
        tracker = MarginTracker(batch, engine.noise)
        tracker.evaluate(engine, batch)
        for trust in self.trusts:
            if len(batch):
                start = tracker.points.clone()
                batch.points = start[batch.indices]
                end = start.index_copy(0, batch.indices, self._solved(engine, batch, trust))
                _walk(engine, batch, tracker, start, end)
        return tracker

    def _solved(self, engine: Engine, batch: Batch, trust: float) -> Tensor:
        pairs = engine.goal.score_pairs(batch.y, self.outputs)
        paired = engine.pursuing(_PairMargins(engine.goal))
        assert pairs is not None
        # Pairs well before the deciding one are taken as lost, and those well after it as won.
        order = paired.margins(batch.points, batch.y).argsort(1)[:, :-1]
        first = max(0, min(pairs.needed - _PAIRS // 2, order.shape[1] - _PAIRS))
        targets = order[:, first : first + _PAIRS]
        margins, slopes = paired.gradient(batch.points, batch.y, targets)
        margins, slopes = margins.gather(1, targets).double(), slopes.flatten(2).double()
        down, up = batch.threat.value_ranges(batch.x, batch.radii)
        made, room = difference(batch.x, batch.points).flatten(1), trust * (up - down)
        down, up = (down - made).clamp(-room, 0 * room), (up - made).clamp(0 * room, room)
        changes = torch.zeros_like(down)
        on_cpu = zip(margins.cpu(), slopes.cpu(), down.cpu(), up.cpu(), strict=True)
        for row, (margin, slope, low, high) in enumerate(on_cpu):
            lowest = margin + torch.minimum(slope * low, slope * high).sum(1)
            useful = lowest <= margin.kthvalue(pairs.needed - first).values
            hopeless = (lowest < 0).sum() < pairs.needed - first and trust == 1
            if not hopeless and int(useful.sum()) * len(low) <= integer_programs.MOST_COEFFICIENTS:
                given = margin[useful], slope[useful], low, high, pairs.needed - first
                if (found := integer_programs.lowest_together(*given)) is not None:
                    changes[row] = found.change
        return batch.points + changes.view_as(batch.x).to(batch.x)
