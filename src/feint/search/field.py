"""The field of one shard's race: every (input, route) contender and how far it has come."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from feint.core.threat import Threat
from feint.search.method import Contenders, Method, Start
from feint.search.runtime import Runtime
from feint.search.windows import windows


class Field:
    """Runs methods on chosen contenders, and lets only the user's own model declare a fall.

    A contender is named by its flat index, `input * routes + route`.
    """

    def __init__(
        self,
        runtime: Runtime,
        threat: Threat,
        x: Tensor,
        y: Tensor,
        seed: int,
        on_batch: Callable[[Field], None] = lambda _: None,
    ) -> None:
        self.runtime, self.threat, self.x, self.y = runtime, threat, x, y
        self.generator = torch.Generator(x.device).manual_seed(seed)
        #: Where the passes are spent.
        self.engine = runtime.fast
        self._on_batch = on_batch
        goal = runtime.exact.goal
        outputs, scores = runtime.judge(x)
        #: Inputs for which the model has no answer even as they are.
        self.undefined = outputs.isnan().any(1)
        self.correct = ~goal.fooled(outputs, y)
        #: Inputs that the model gets right and that nothing has fooled yet.
        self.alive = self.correct.clone()
        #: Inputs that it also gets right after a random change.
        self.noisy = self.correct.clone()
        #: Each input's best point: a confirmed example once the input has fallen.
        self.points = x.clone()
        self.predictions = outputs.argmax(1)
        #: The class that the model gives at each fallen input's example.
        self.answers = self.predictions.clone()
        self.clean = goal.margins(scores, y)
        self.lowest = self.clean.clone()
        #: Each input's lowest margin, which it had at `points`.
        self.best = self.clean.amin(1)
        self.routes = self.clean.shape[1]
        #: How many inputs fell to each method.
        self.falls: dict[str, int] = {}
        typical = self.best[self.alive & self.best.isfinite()].nanmedian().nan_to_num(0.0)
        self.scale = (self.clean + typical).clamp_(min=torch.finfo(x.dtype).tiny)

    def survivors(self) -> Tensor:
        return self.alive.nonzero()[:, 0]

    def closest(self, inputs: Tensor) -> Tensor:
        """Each input's contender with the lowest margin."""
        return inputs * self.routes + self.lowest[inputs].argmin(1)

    def gaps(self) -> Tensor:
        """Each contender's margin left, as a share of its clean margin plus the typical one.

        That ignores the scale of the scores. Adding the typical margin keeps an input that starts
        near the boundary from looking far off. Contenders that are out of the race get infinity.
        """
        gaps = (self.lowest / self.scale).nan_to_num_(torch.inf, torch.inf)
        return gaps.masked_fill_(~self.alive[:, None], torch.inf).flatten()

    def run(self, method: Method, chosen: Tensor) -> Tensor:
        """Run `method` on the contenders, in order, passing over those that fall meanwhile.

        Returns by how much each run closed its gap: below zero if it did worse than an earlier one.
        """
        gains, runs = [self.best[:0]], torch.arange(len(method.starts), device=chosen.device)
        queue = torch.cartesian_prod(chosen, runs)
        while len(queue := queue[self.alive[queue[:, 0] // self.routes]]):
            batch, gain = self.runtime.batches.first(queue, partial(self._run, method))
            gains.append(gain)
            queue = queue[len(batch) :]
            self._on_batch(self)
        return torch.cat(gains)

    def try_noise(self) -> None:
        """Give each survivor one random change of the threat's full size."""
        threat, exact = self.threat, self.runtime.exact

        def shake(inputs: Tensor) -> Tensor:
            x = self.x[inputs]
            noise = threat.steepest(torch.empty_like(x).normal_(generator=self.generator))
            points = threat.around(x)(noise.mul_(threat.eps).add_(x))
            fooled = exact.goal.fooled(self.runtime.judge(points)[0], self.y[inputs])
            self.points[inputs[fooled]] = points[fooled]
            return inputs[fooled]

        if self.alive.any():
            self.confirm(self.runtime.batches.map(self.survivors(), shake), "random noise")
        self.noisy &= self.alive

    def margins_at(self, inputs: Tensor, start: Start) -> Tensor:
        """The inputs' margins at one kind of starting point."""
        return self.runtime.batches.map(
            inputs, lambda part: self.engine.margins(self._start(start, part), self.y[part])
        )

    def _start(self, start: Start, inputs: Tensor) -> Tensor:
        if start == "best":
            return self.points[inputs]
        x = self.x[inputs]
        if start == "clean":
            return x
        threat, generator = self.threat, self.generator
        if start == "random":
            return threat.draw(x, generator)
        base, shares = (
            (x, (1, 0.4, 0.2, 0.1)) if start == "patchy" else (self.points[inputs], (0.3,))
        )
        push = torch.zeros_like(x)
        for share in shares:  # dividing by the share lets a small window override a large one
            push += windows(x, share, generator) / share
        return threat.around(x)(base + threat.steepest(push) * (threat.eps * threat.stride))

    def _run(self, method: Method, batch: Tensor) -> Tensor:
        engine, (chosen, runs) = self.engine, batch.unbind(1)
        inputs, routes = chosen // self.routes, chosen % self.routes
        rows = Contenders(self.x[inputs], self.y[inputs], routes, runs)
        points = rows.x
        for run, start in enumerate(method.starts):
            if start != "clean":
                these = (runs == run).nonzero()[:, 0]
                points = points.index_copy(0, these, self._start(start, inputs[these]))
        tally = method(engine, self.threat, rows, points, self.generator)

        # An input may have several rows here: take the first of those with its lowest margin.
        reached = tally.margins.amin(1)
        best = self.best.scatter_reduce(0, inputs, reached, "amin")
        row = torch.arange(len(inputs), device=inputs.device)
        leads = (reached == best[inputs]) & (reached < self.best[inputs])
        first = torch.full_like(self.y, len(row))
        first.scatter_reduce_(0, inputs, row.masked_fill(~leads, len(row)), "amin")
        improved = (first < len(row)).nonzero()[:, 0]
        self.points[improved] = tally.points[first[improved]]
        self.confirm(improved[best[improved] <= engine.noise], method.name)

        gain = self.lowest[inputs, routes] - tally.margins[row, routes]
        self.best = best
        every = inputs[:, None].expand_as(tally.margins)
        self.lowest.scatter_reduce_(0, every, tally.margins, "amin")
        return (gain / self.scale[inputs, routes]).nan_to_num_(0.0).clamp_(-1, 1)

    def confirm(self, inputs: Tensor, name: str) -> None:
        """Retire the inputs whose best point lies in the threat and fools the user's own model."""
        if not len(inputs):
            return
        x, y, goal = self.x[inputs], self.y[inputs], self.runtime.exact.goal
        points = self.threat.settle(x, self.points[inputs])
        outputs, _ = self.runtime.judge(points)
        fell = goal.fooled(outputs, y) & self.threat.contains(x, points)
        fallen = inputs[fell]
        self.points[fallen] = points[fell]
        self.answers[fallen] = outputs[fell].argmax(1)
        self.alive[fallen] = False
        if len(fallen):
            self.falls[name] = self.falls.get(name, 0) + len(fallen)
