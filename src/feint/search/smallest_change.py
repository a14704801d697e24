"""The smallest change that fools the model, for each input."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from feint.engine.runtime import Runtime
from feint.search import schedule
from feint.search.batch import Batch
from feint.search.steps.min_norm import MinNorm, tightened
from feint.search.windows import patchy
from feint.threats.threat import Threat, per_row

_ROUTES = 9


class Record:
    """Each input's smallest example so far. Only the user's own model can enter one."""

    def __init__(
        self, runtime: Runtime, threat: Threat, x: Tensor, y: Tensor, generator: torch.Generator
    ) -> None:
        """`threat.eps` is the largest change to look at."""
        self.runtime, self.threat, self.x, self.y, self.generator = runtime, threat, x, y, generator
        self.points = x.clone()
        self.sizes = torch.full_like(threat.radii(x), torch.inf)
        self.outputs, scores = runtime.judge(x)
        self.clean = runtime.exact.goal.margins(scores, y)
        #: Inputs that have a target, and are not fooled as they are.
        self.open = (self.clean.amin(1) >= 0) & self.clean.amin(1).isfinite()

    def enter(self, inputs: Tensor, points: Tensor) -> None:
        """Keep those of these points, one for each input, that are examples and smaller."""
        threat, goal, x = self.threat, self.runtime.exact.goal, self.x[inputs]
        points = threat.round_inside(x, points)
        sizes = threat.norm(points.double() - x.double())
        new = ((sizes < self.sizes[inputs]) & threat.contains(x, points)).nonzero()[:, 0]
        if len(new):
            outputs, _ = self.runtime.judge(points[new])
            fooled = goal.fooled(outputs, self.y[inputs[new]])
            self.adopt(inputs[new[fooled]], points[new[fooled]], outputs[fooled])

    def adopt(self, inputs: Tensor, points: Tensor, outputs: Tensor) -> None:
        """Keep examples that have been confirmed already."""
        self.points[inputs], self.outputs[inputs] = points, outputs
        if len(inputs):
            self.sizes[inputs] = self.threat.norm(points.double() - self.x[inputs].double())

    def found(self) -> Tensor:
        """The inputs that have an example."""
        return self.sizes.isfinite().nonzero()[:, 0]

    def search(self, inputs: Tensor, guess: float, stages: tuple[schedule.Stage, ...]) -> None:
        """Shrink the changes of these inputs, starting from a `guess` at their size."""
        if len(inputs):
            work = partial(_Heats(self, guess, stages).run)
            self.enter(inputs, self.runtime.batches.map(inputs, work))


class _Heats:
    """Ever longer runs along ever fewer of each input's targets."""

    def __init__(self, record: Record, guess: float, stages: tuple[schedule.Stage, ...]) -> None:
        self.record, self.guess, self.stages = record, guess, stages

    def run(self, inputs: Tensor) -> Tensor:
        record, threat = self.record, self.record.threat
        self.x, self.y, self.clean = record.x[inputs], record.y[inputs], record.clean[inputs]
        self.points, self.sizes = record.points[inputs], record.sizes[inputs].clone()
        #: For each target, the radius at which it is expected to fool the model.
        self.reach = torch.full_like(self.clean, torch.inf, dtype=torch.float64)
        nearest = self.clean.topk(min(_ROUTES, self.clean.shape[1]), largest=False).indices
        lowest = self.clean.amin(1)
        usual = record.clean.amin(1).where(record.open, torch.nan).nanmedian()
        guess = self.guess * (lowest / usual).nan_to_num(1.0).clamp(0.05, 1.5)
        guess = torch.minimum(self.sizes, guess).clamp(max=threat.eps)
        self.reach.scatter_(1, nearest, guess[:, None].expand_as(nearest))
        self.reach[self.clean == torch.inf] = torch.inf
        if self.stages[0].method.descent.starts == ("best",):  # go on along the example's target
            target = record.runtime.fast.margins(self.points, self.y).argmin(1, keepdim=True)
            self.reach.fill_(torch.inf).scatter_(1, target, self.sizes[:, None])
        for stage in self.stages:
            self._stage(stage)
        rows = Batch(threat, self.x, self.y, points=self.points)
        points, found = tightened(record.runtime.exact, rows, 3)
        return torch.where(per_row(found, points), points, self.points)

    def _stage(self, stage: schedule.Stage) -> None:
        reach, targets = self.reach.topk(min(stage.targets, self.reach.shape[1]), largest=False)
        close = (reach <= reach[:, :1] * stage.within) & reach.isfinite()
        if self.record.threat.whole:
            close &= self.sizes[:, None] > 1
        for rank in range(targets.shape[1]):
            if len(these := close[:, rank].nonzero()[:, 0]):
                self._shrink(stage.method, these, targets[these, rank])

    def _shrink(self, method: MinNorm, these: Tensor, targets: Tensor) -> None:
        threat, generator, x = self.record.threat, self.record.generator, self.x[these]
        most = torch.minimum(threat.radii(x), self.sizes[these] * 1.5)
        radii = torch.minimum(self.reach[these, targets], most)
        radii = radii.ceil() if threat.whole else radii
        rows = Batch(
            threat, x, self.y[these], radii, targets=targets, clean=self.clean[these, targets]
        )
        start = method.descent.starts[0]
        if start == "best":
            rows.points = rows.project(self.points[these])
        elif start == "random":
            rows.points = threat.sample(x, generator, radii)
        elif start == "patchy":
            rows.points = threat.step(x, x, patchy(x, generator), radii=radii)
        runtime = self.record.runtime

        def search() -> tuple[Tensor, ...]:
            found, ended = method(runtime.fast, rows, most)
            return (
                found.values.double(),
                found.points[found.values.double() < self.sizes[these]],
                ended,
            )

        sizes, points, ended = runtime.once(these, generator, search)
        reach = torch.where(sizes.isfinite(), sizes, ended)
        if method is self.stages[0].method:  # too short to have closed in
            reach = torch.minimum(reach, ended)
        else:
            reach = torch.minimum(reach, self.sizes[these] * 2)
        self.reach[these, targets] = reach
        better = sizes < self.sizes[these]
        self.sizes[these[better]], self.points[these[better]] = sizes[better], points
