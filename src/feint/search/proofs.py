"""Proves a shard's survivors robust, and searches again from where a proof failed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from feint.certify.encoding import Encoding, Unprovable, encode
from feint.certify.prover import Prover
from feint.certify.region import Region
from feint.goals import Goal, ScorePairs
from feint.models.model import Cost, Model
from feint.search import schedule
from feint.search.state import AttackState
from feint.threats.threat import Threat

_DIFFERENT = "the model's outputs are not those of its operators, taken one input at a time"
_TOO_LARGE = "the model is too large to have a chance: so many neurons are unstable at this radius"


@dataclass
class Proofs:
    """A model that is set up for proofs, or the reason that it cannot be."""

    encoding: Encoding | None
    work: float
    #: Follows "Nothing was proved, because ". With an encoding it is a forecast: proofs are tried.
    obstacle: str | None = None
    #: Whether the inputs were proved before, so that there is no giving up early and no search.
    checking: bool = False

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        model: Model,
        goal: Goal,
        threat: Threat,
        x: Tensor,
        y: Tensor,
        work: float,
        least: float,
    ) -> Proofs:
        """From some inputs and their labels, and the least radius that will be asked for."""
        x, y = x[:2].to(model.device), y[:2].to(model.device)
        try:
            encoding = encode(model, threat, goal, x, y)
        except Unprovable as reason:
            return cls(None, work, str(reason))
        if not encoding.agrees(x, y, replace(model, cost=Cost()).output(x)).any():
            return cls(None, work, _DIFFERENT)
        region = encoding.region(x, least * threat.scales(x))
        pairs = encoding.pairs(y, encoding.network(region.x))
        too_large = Prover(encoding.network, work).intervals(region, pairs)[1].all()
        return cls(encoding, work, _TOO_LARGE if too_large else None)

    def prove_curve(self, state: AttackState, radii: Sequence[float]) -> None:
        """Prove each input at these ascending radii, as far as it goes."""
        state.prove((state.alive & ~state.open).nonzero()[:, 0])
        going, standing = state.correct.clone(), state.alive.clone()
        for at, radius in enumerate(radii if self.encoding else ()):

            def advance(share: float, at: int = at) -> None:
                state.proof_share = (at + share) / len(radii)
                state.on_batch(state)

            if radius == state.threat.eps:
                self.prove(state, (going & state.alive).nonzero()[:, 0], advance)
                continue
            going &= state.sizes() > radius
            if len(inputs := (going & (state.proved_radii < radius)).nonzero()[:, 0]):
                part = state.among(
                    inputs, radius * state.threat.scales(state.x[inputs]), len(inputs)
                )
                self.prove(part, part.survivors(), advance)
                state.proved_radii[inputs[part.proved]], going[inputs] = radius, part.proved
                fooled = (part.correct & ~part.alive).nonzero()[:, 0]
                examples = part.points[fooled], part.after[fooled]
                state.mark_fooled(inputs[fooled], *examples, schedule.FROM_BRANCH.name)
        # An input that was fooled may still be in doubt at a smaller radius.
        settled = state.proved | (standing & ~state.alive) if len(radii) == 1 else state.proved
        left = {cause: flags & ~settled for cause, flags in state.causes.items()}
        state.causes = {cause: flags for cause, flags in left.items() if flags.any()}

    @torch.no_grad()
    def prove(self, state: AttackState, inputs: Tensor, advance: Callable[[float], None]) -> None:
        """Prove these survivors at their own radii. `advance` gets the share that is done."""
        if self.encoding is None or not len(inputs := inputs[~state.proved[inputs]]):
            return
        prover = Prover(self.encoding.network, self.work, not self.checking)
        parts = inputs.split(prover.batch_size(self._problem(state, inputs[:1])[0]))
        for at, part in enumerate(parts):
            region, pairs = self._problem(state, part)
            once = partial(state.runtime.once, generator=state.generator)
            margins, too_large = once(part, work=partial(prover.first_bounds, region, pairs))
            faithful = self._agrees(state, part)
            state.prove(part[faithful & (pairs.deciding(margins) > 0)])
            rows = (faithful & ~state.proved[part] & ~too_large).nonzero()[:, 0]
            if len(rows) and prover.splits_inputs(region):
                work = partial(prover.split_inputs, region[rows], pairs.pick(rows))
                self._record(state, part[rows], *once(part[rows], work=work))
            for done, row in enumerate(rows.split(1) if len(rows) else ()):
                if state.alive[part[row]] and not state.proved[part[row]]:
                    given = region[row], pairs.pick(row), margins[row]
                    found = once(part[row], work=partial(prover.branch, *given))
                    self._record(state, part[row], *found)
                advance((at + (done + 1) / len(rows)) / len(parts))
            advance((at + 1) / len(parts))

    def _problem(self, state: AttackState, inputs: Tensor) -> tuple[Region, ScorePairs]:
        """The regions around these inputs, and the margins that must stay above zero there."""
        assert self.encoding is not None
        region = self.encoding.region(state.x[inputs], state.radii[inputs])
        return region, self.encoding.pairs(state.y[inputs], self.encoding.network(region.x))

    def _agrees(self, state: AttackState, inputs: Tensor) -> Tensor:
        """Whether the network does as the user's model, at the search's best points."""
        assert self.encoding is not None
        points = state.points[inputs]
        return self.encoding.agrees(points, state.y[inputs], state.runtime.judge(points)[0])

    def _record(self, state: AttackState, inputs: Tensor, proved: Tensor, points: Tensor) -> None:
        """Keep the proofs, and search from the points of the inputs that have none."""
        assert self.encoding is not None
        state.prove(inputs[proved])
        if len(inputs := inputs[~proved]) and not self.checking:
            x, radii = state.x[inputs], state.radii[inputs]
            points = state.threat.projection(x, radii)(
                self.encoding.inputs(x, points[~proved]).clone()
            )
            state.search_from(inputs, points, schedule.FROM_BRANCH)
