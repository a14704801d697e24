"""The state of one shard's search: every (input, target) candidate and how far it has come."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from feint.data.grid import Grid
from feint.engine.runtime import Runtime
from feint.search.batch import Batch, Method, Start
from feint.search.causes import Cause
from feint.search.windows import starting_points
from feint.threats.threat import Threat

#: A point is right if a copy of the model gives it a margin of this many times the copy's noise.
_SURELY_RIGHT = 4


class AttackState:
    """Runs methods on chosen candidates, and lets only the user's own model confirm examples.

    A candidate is an input and a target, named by its flat index, `input * targets + target`.
    `clean`, `lowest`, `predicted` and `scale` are inputs × targets.
    """

    def __init__(
        self,
        runtime: Runtime,
        threat: Threat,
        x: Tensor,
        y: Tensor,
        seed: int,
        on_batch: Callable[[AttackState], None] = lambda _: None,
        radii: Tensor | None = None,
        outcomes: int | None = None,
        judged: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """`judged` is what `runtime.judge(x)` gives, if that is known already."""
        #: How many outcomes the figures count: on a curve, each of a shard's inputs at each radius.
        self.outcomes = outcomes or len(x)
        self.radii = threat.radii(x) if radii is None else radii
        self.runtime, self.threat, self.x, self.y = runtime, threat, x, y
        self.generator = torch.Generator(x.device).manual_seed(seed)
        #: Where the passes are spent.
        self.engine = runtime.fast
        self.on_batch = on_batch
        goal = runtime.goal
        outputs, scores = judged or runtime.judge(x)
        #: Inputs for which the model has no answer even as they are.
        self.undefined = outputs.isnan().any(1)
        self.outputs, self.scores, self.correct = outputs, scores, goal.right(outputs, y)
        #: Inputs that the model gets right and that nothing has fooled yet.
        self.alive = self.correct.clone()
        #: Inputs that it also gets right after a random change.
        self.noisy = self.correct.clone()
        #: Each input's best point: a confirmed example once the input is fooled.
        self.points = x.clone()
        #: What each point is measured from.
        self.origins = x
        self.predictions = goal.answers(outputs, y)
        #: The model's outputs at each fooled input's example.
        self.after = outputs.clone()
        self.clean = goal.margins(scores, y)
        self.lowest = self.clean.clone()
        #: The margin that each candidate's first step was predicted to reach, if it had one.
        self.predicted = torch.full_like(self.clean, torch.inf)
        #: Each input's lowest margin, which it had at `points`.
        self.best = self.clean.amin(1)
        self.targets = self.clean.shape[1]
        #: False for an input with no target, such as one that is of the target class already.
        self.open = goal.margins(torch.zeros_like(scores), y).amin(1) != torch.inf
        #: Inputs for which it was shown that no allowed change fools the model.
        self.proved = torch.zeros_like(self.alive)
        #: For each input, the largest radius at which that was shown, in the units of `eps`.
        self.proved_radii = torch.zeros_like(self.radii)
        #: For a graded goal, how many parts of each input are proved.
        self.proved_parts = torch.zeros_like(self.alive, dtype=torch.long)
        #: How far the proofs have come.
        self.proof_share = 0.0
        #: Inputs that the search vouches for; and for the others that stand, why it does not.
        self.withstood = ~self.open
        self.causes: dict[Cause, Tensor] = {}
        #: How many inputs each method fooled.
        self.falls: dict[str, int] = {}
        typical = self.best[self.alive & self.best.isfinite()].nanmedian().nan_to_num(0.0)
        self.scale = (self.clean + typical).clamp_(min=torch.finfo(x.dtype).tiny)

    @property
    def noise(self) -> float:
        """How far luck may move a margin, so that a smaller gain says nothing about a method."""
        return self.engine.noise + self.runtime.diagnosis.rounding

    def survivors(self) -> Tensor:
        """The inputs that are still to be searched."""
        return (self.alive & self.open & ~self.proved).nonzero()[:, 0]

    def sizes(self) -> Tensor:
        """The size of each input's example: infinite if it has none, and 0 if it is wrong."""
        sizes = self.threat.measured(self.origins, self.points)
        return sizes.masked_fill(self.alive, torch.inf).masked_fill(~self.correct, 0)

    def sample_positions(self, among: int, count: int) -> Tensor:
        """So many different random positions among so many."""
        return torch.randperm(among, generator=self.generator, device=self.x.device)[:count]

    def prove(self, inputs: Tensor) -> None:
        self.proved[inputs] = self.alive[inputs]
        self.proved_radii[inputs] = self.proved[inputs].double() * self.threat.eps

    def conclude(self, doubts: Mapping[Cause | None, Tensor | bool]) -> None:
        """The survivors have withstood the search, but for those to which a doubt applies."""
        left = self.unsettled
        for flags in self.causes.values():
            left &= ~flags
        for cause, applies in doubts.items():
            if cause is not None:
                self.doubt(cause, flags := left & applies)
                left &= ~flags
        self.withstood |= left

    def doubt(self, cause: Cause, flags: Tensor) -> None:
        """Give the cause for which these inputs are unsettled."""
        if flags.any():
            self.causes[cause] = flags | self.causes.get(cause, False)

    @property
    def unsettled(self) -> Tensor:
        searched = self.correct if self.runtime.goal.graded else self.alive
        return searched & ~self.proved & ~self.withstood

    def closest(self, inputs: Tensor) -> Tensor:
        """Each input's candidate with the lowest margin."""
        return inputs * self.targets + self.lowest[inputs].argmin(1)

    def gaps(self) -> Tensor:
        """Each candidate's gap: its margin left, divided by its clean margin plus the typical one.

        That ignores the scale of the scores. Adding the typical margin keeps an input that starts
        near the boundary from looking far off. Candidates that are out of the search get infinity.
        """
        gaps = (self.lowest / self.scale).nan_to_num_(torch.inf, torch.inf)
        return gaps.masked_fill_((self.proved | ~self.alive)[:, None], torch.inf).flatten()

    def nearest_gaps(self, inputs: Tensor) -> Tensor:
        """The gap of each input's closest target."""
        return self.gaps().view_as(self.clean)[inputs].amin(1)

    def run(self, method: Method, chosen: Tensor) -> Tensor:
        """Run `method` on the candidates, in order, passing over those fooled meanwhile.

        Returns by how much each one's best run closed its gap: below zero if it did worse than an
        earlier one, and zero if it had none.
        """
        places = torch.arange(len(chosen), device=chosen.device)
        queue = torch.cartesian_prod(places, torch.arange(len(method.starts)).to(places))
        gains = self.best.new_full((len(chosen),), -torch.inf)

        def work(jobs: Tensor) -> Tensor:
            return self._run(method, torch.stack([chosen[jobs[:, 0]], jobs[:, 1]], 1))

        while len(queue := queue[self.alive[chosen[queue[:, 0]] // self.targets]]):
            jobs, gain = self.runtime.batches.first(queue, work)
            gains.scatter_reduce_(0, jobs[:, 0], gain, "amax")
            queue = queue[len(jobs) :]
            self.on_batch(self)
        return gains.nan_to_num_(neginf=0.0)

    def try_noise(self) -> None:
        """Give each survivor one random change of the threat's full size."""
        threat, exact = self.threat, self.runtime.exact

        def perturb(inputs: Tensor) -> Tensor:
            x = self.x[inputs]
            noise = torch.empty_like(x).normal_(generator=self.generator)
            points = threat.step(x, x, noise, radii=self.radii[inputs])
            if self.engine is not exact and exact.goal.votes:  # the copy picks what to confirm
                margins = self.engine.margins(points, self.y[inputs]).amin(1)
                near = ~(margins > _SURELY_RIGHT * self.engine.noise)
                inputs, points = inputs[near], points[near]
                if not len(inputs):
                    return inputs
            fooled = exact.goal.fooled(self.runtime.judge(points)[0], self.y[inputs])
            self.points[inputs[fooled]] = points[fooled]
            return inputs[fooled]

        if len(self.survivors()):
            self.confirm(self.runtime.batches.map(self.survivors(), perturb), "random noise")
        self.noisy &= self.alive

    def margins_at(self, inputs: Tensor, start: Start) -> Tensor:
        """The inputs' margins at one kind of starting point."""
        return self.runtime.batches.map(
            inputs, lambda part: self.engine.margins(self._start(start, part), self.y[part])
        )

    def _start(self, start: Start, inputs: Tensor) -> Tensor:
        x, best, radii = self.x[inputs], self.points[inputs], self.radii[inputs]
        return starting_points(start, self.threat, x, best, radii, self.generator)

    def _search(
        self, method: Method, inputs: Tensor, targets: Tensor, runs: Tensor
    ) -> tuple[Tensor, ...]:
        """Each row's lowest and predicted margins; inputs with a new best point, and those."""
        x, y = self.x[inputs], self.y[inputs]
        batch = Batch(self.threat, x, y, self.radii[inputs], targets=targets)
        batch.runs = runs
        for run, start in enumerate(method.starts):
            if start != "clean" and len(these := (runs == run).nonzero()[:, 0]):
                batch.points = batch.points.index_copy(0, these, self._start(start, inputs[these]))
        if self.runtime.model.quantisation is not None:  # the last bit can change how it rounds
            batch.strict, batch.points = (
                True,
                self.threat.round_inside(x, batch.points, batch.radii),
            )
        tracker = method(self.engine, batch, self.generator)

        # An input may have several rows here: take the first of those with its lowest margin.
        reached = tracker.margins.amin(1)
        best = self.best.scatter_reduce(0, inputs, reached, "amin")
        row = torch.arange(len(inputs), device=inputs.device)
        leads = (reached == best[inputs]) & (reached < self.best[inputs])
        first = torch.full_like(self.alive, len(row), dtype=torch.long)
        first.scatter_reduce_(0, inputs, row.masked_fill(~leads, len(row)), "amin")
        improved = (first < len(row)).nonzero()[:, 0]
        return tracker.margins, tracker.predicted, improved, tracker.points[first[improved]]

    def _run(self, method: Method, jobs: Tensor) -> Tensor:
        chosen, runs = jobs.unbind(1)
        inputs, targets = chosen // self.targets, chosen % self.targets
        search = partial(self._search, method, inputs, targets, runs)
        margins, predicted, improved, points = self.runtime.once(jobs, self.generator, search)
        self.predicted.view(-1).scatter_reduce_(0, chosen, predicted.to(self.predicted), "amin")
        best = self.best.scatter_reduce(0, inputs, margins.amin(1), "amin")
        self.points[improved] = points
        self.confirm(improved[best[improved] <= self.engine.noise], method.name)

        gain = self.lowest[inputs, targets] - margins.gather(1, targets[:, None])[:, 0]
        self.best = best
        self.lowest.scatter_reduce_(0, inputs[:, None].expand_as(margins), margins, "amin")
        return (gain / self.scale[inputs, targets]).nan_to_num_(0.0).clamp_(-1, 1)

    def try_points(self, inputs: Tensor, points: Tensor, name: str) -> None:
        """Keep those of these points, such as an earlier run's examples, that fool the model."""
        standing = (self.alive & self.open)[inputs]
        inputs, before = inputs[standing], self.points[inputs[standing]]
        self.points[inputs] = points[standing].to(self.x).nan_to_num(0.0)
        self.confirm(inputs, name)
        self.points[inputs[self.alive[inputs]]] = before[self.alive[inputs]]

    def try_earlier(self, inputs: Tensor, points: Tensor, parameters: Mapping[str, Tensor]) -> None:
        """Try an earlier run's examples. Their `parameters` matter only where pictures change."""
        self.try_points(inputs, points, "warm start")

    def for_file(self, grid: Grid) -> tuple[Tensor, Tensor]:
        """The origins and the points, from which examples are rounded to a file's levels."""
        return self.origins, self.points

    def next_seed(self) -> int:
        return int(torch.randint(2**62, (), generator=self.generator, device=self.x.device))

    def search_from(self, inputs: Tensor, points: Tensor, method: Method) -> None:
        """Try these points, and run a method that starts at the best point from each of them."""
        self.try_points(inputs, points, method.name)
        inputs, points = inputs[self.alive[inputs]], points[self.alive[inputs]]
        if len(inputs):
            margins = self.runtime.goal.margins(self.runtime.judge(points)[1], self.y[inputs])
            self.points[inputs], (self.best[inputs], targets) = points, margins.min(1)
            self.run(method, inputs * self.targets + targets)

    def confirm(self, inputs: Tensor, name: str) -> None:
        """Retire the inputs whose best point lies in the threat and fools the user's own model."""
        if not len(inputs):
            return
        x, y, goal = self.x[inputs], self.y[inputs], self.runtime.goal
        points = self.threat.round_inside(x, self.points[inputs], self.radii[inputs])
        outputs, _ = self.runtime.judge(points)
        fooled = goal.fooled(outputs, y) & self.threat.contains(x, points, self.radii[inputs])
        self.mark_fooled(inputs[fooled], points[fooled], outputs[fooled], name)

    def mark_fooled(self, inputs: Tensor, points: Tensor, outputs: Tensor, name: str) -> None:
        """Keep a confirmed example, and the outputs there, for each of these different inputs.

        Those that stood until now are retired, and count as fooled by the method `name`.
        """
        self.points[inputs], self.after[inputs] = points, outputs
        if fallen := int(self.alive[inputs].sum()):
            self.falls[name] = self.falls.get(name, 0) + fallen
        self.alive[inputs] = False

    def among(
        self, inputs: Tensor, radii: Tensor, outcomes: int, y: Tensor | None = None
    ) -> AttackState:
        """A new state for some of the inputs, each with a radius, and perhaps a `y`, of its own."""
        given = self.threat, self.x[inputs], self.y[inputs] if y is None else y, self.next_seed()
        return AttackState(self.runtime, *given, lambda _: self.on_batch(self), radii, outcomes)
