"""The smallest change that fools the model, for each input."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from feint.engine.runtime import Runtime
from feint.search import schedule
from feint.search.batch import Batch
from feint.search.steps.min_norm import MinNorm, tightened
from feint.search.windows import starting_points
from feint.threats.threat import Threat, per_row

#: So many of each input's nearest targets are tried.
_TARGETS = 9


class SmallestExamples:
    """Each input's smallest example so far. Only the user's own model can enter one."""

    def __init__(
        self, runtime: Runtime, threat: Threat, x: Tensor, y: Tensor, generator: torch.Generator
    ) -> None:
        """`threat.eps` is the largest change to look at."""
        self.runtime, self.threat, self.x, self.y, self.generator = runtime, threat, x, y, generator
        self.points = x.clone()
        self.sizes = torch.full_like(threat.radii(x), torch.inf)
        self.outputs, scores = runtime.judge(x)
        self.clean = runtime.goal.margins(scores, y)
        #: Inputs that have a target, and are not fooled as they are.
        self.open = (self.clean.amin(1) >= 0) & self.clean.amin(1).isfinite()

    def enter(self, inputs: Tensor, points: Tensor) -> None:
        """Keep those of these points, one for each input, that are examples and smaller."""
        threat, goal, x = self.threat, self.runtime.goal, self.x[inputs]
        points = threat.round_inside(x, points)
        sizes = threat.size(x, points)
        new = ((sizes < self.sizes[inputs]) & threat.contains(x, points)).nonzero()[:, 0]
        if len(new):
            outputs, _ = self.runtime.judge(points[new])
            fooled = goal.fooled(outputs, self.y[inputs[new]])
            self.adopt(inputs[new[fooled]], points[new[fooled]], outputs[fooled])

    def adopt(self, inputs: Tensor, points: Tensor, outputs: Tensor) -> None:
        """Keep examples that have been confirmed already."""
        self.points[inputs], self.outputs[inputs] = points, outputs
        if len(inputs):
            self.sizes[inputs] = self.threat.size(self.x[inputs], points)

    def found(self) -> Tensor:
        """The inputs that have an example."""
        return self.sizes.isfinite().nonzero()[:, 0]

    def search(self, inputs: Tensor, guess: float, stages: tuple[schedule.Stage, ...]) -> None:
        """Shrink the changes of these inputs, starting from a `guess` at their size."""
        if len(inputs):
            self.enter(inputs, self.runtime.batches.map(inputs, _Stages(self, guess, stages).run))


class _Stages:
    """Ever longer runs along ever fewer of each input's targets."""

    def __init__(
        self, smallest: SmallestExamples, guess: float, stages: tuple[schedule.Stage, ...]
    ) -> None:
        self.smallest, self.guess, self.stages = smallest, guess, stages

    def run(self, inputs: Tensor) -> Tensor:
        smallest, threat = self.smallest, self.smallest.threat
        self.x, self.y, self.clean = smallest.x[inputs], smallest.y[inputs], smallest.clean[inputs]
        self.points, self.sizes = smallest.points[inputs], smallest.sizes[inputs].clone()
        #: For each target, the radius at which it is expected to fool the model.
        self.expected = torch.full_like(self.clean, torch.inf, dtype=torch.float64)
        nearest = self.clean.topk(min(_TARGETS, self.clean.shape[1]), largest=False).indices
        lowest = self.clean.amin(1)
        usual = smallest.clean.amin(1).where(smallest.open, torch.nan).nanmedian()
        guess = self.guess * (lowest / usual).nan_to_num(1.0).clamp(0.05, 1.5)
        guess = torch.minimum(self.sizes, guess).clamp(max=threat.eps)
        self.expected.scatter_(1, nearest, guess[:, None].expand_as(nearest))
        self.expected[self.clean == torch.inf] = torch.inf
        if self.stages[0].method.descent.starts == ("best",):  # go on along the example's target
            target = smallest.runtime.fast.margins(self.points, self.y).argmin(1, keepdim=True)
            self.expected.fill_(torch.inf).scatter_(1, target, self.sizes[:, None])
        for stage in self.stages:
            self._stage(stage)
        batch = Batch(threat, self.x, self.y, points=self.points)
        points, found = tightened(smallest.runtime.exact, batch, 3)
        return torch.where(per_row(found, points), points, self.points)

    def _stage(self, stage: schedule.Stage) -> None:
        count = min(stage.targets, self.expected.shape[1])
        expected, targets = self.expected.topk(count, largest=False)
        close = (expected <= expected[:, :1] * stage.within) & expected.isfinite()
        if self.smallest.threat.whole:
            close &= self.sizes[:, None] > 1
        if stage.steeper < math.inf:
            self._survey(stage, count, close[:, 0])
            return
        for rank in range(targets.shape[1]):
            if len(these := close[:, rank].nonzero()[:, 0]):
                self._shrink(stage.method, these, targets[these, rank])

    def _survey(self, stage: schedule.Stage, count: int, going: Tensor) -> None:
        """Try targets from the lowest margin up, while one may yet be an input's nearest."""
        margins, targets = self.clean.topk(count, largest=False)
        slope, least = torch.zeros_like(self.sizes), torch.full_like(self.sizes, torch.inf)
        for margin, target in zip(margins.T, targets.T, strict=True):
            going = going & margin.isfinite() & ~(margin > stage.steeper * slope * least)
            if len(these := going.nonzero()[:, 0]):
                self._shrink(stage.method, these, target[these])
            rows = torch.arange(len(going), device=going.device)
            radius = self.expected[rows, target].where(going, torch.inf)
            self.expected[rows, target] = radius
            slope, least = torch.fmax(slope, margin / radius), torch.minimum(least, radius)

    def _shrink(self, method: MinNorm, these: Tensor, targets: Tensor) -> None:
        threat, generator, x = self.smallest.threat, self.smallest.generator, self.x[these]
        most = torch.minimum(threat.radii(x), self.sizes[these] * 1.5)
        radii = torch.minimum(self.expected[these, targets], most)
        radii = radii.ceil() if threat.whole else radii
        start, runtime = method.descent.starts[0], self.smallest.runtime
        points = starting_points(start, threat, x, self.points[these], radii, generator)
        batch = Batch(threat, x, self.y[these], radii, targets=targets)
        batch.points = batch.project(points) if start == "best" else points

        def search() -> tuple[Tensor, ...]:
            found, ended = method(runtime.fast, batch, self.clean[these, targets], most)
            sizes = found.values.double()
            return sizes, found.points[sizes < self.sizes[these]], ended

        sizes, points, ended = runtime.once(these, generator, search)
        expected = torch.where(sizes.isfinite(), sizes, ended)
        first = method is self.stages[0].method  # too short to have closed in
        expected = torch.minimum(expected, ended if first else self.sizes[these] * 2)
        self.expected[these, targets] = expected
        better = sizes < self.sizes[these]
        self.sizes[these[better]], self.points[these[better]] = sizes[better], points
