"""A population of points for each candidate, which evolves.

The regions of an input matter nearly apart from each other, so gains that no one restart has can
add up. Descent improves each child before it is judged, which makes this a memetic algorithm
(Moscato, 1989).
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.search.batch import Batch, MarginTracker, Start
from feint.search.steps.pgd import Descent
from feint.search.windows import patchy, windows

#: The share of a child that comes from its second parent, and those of the regions that mutate.
_CROSSOVER, _MUTATIONS = 0.5, (0.015, 0.015, 0.015)


@dataclass(frozen=True)
class Evolution:
    """A candidate's runs are one population. A child replaces its first parent if it is better."""

    starts: tuple[Start, ...]
    generations: int
    #: The descent for the first generation, and that for each child.
    first: Descent
    later: Descent
    #: That for the best member at the end. A minimum lies where many kinks meet, and only short
    #: steps on all but the true gradient get there.
    polish: Descent
    name: str = "evolution"

    @property
    def passes(self) -> int:
        each = self.first.passes + self.generations * self.later.passes
        return len(self.starts) * each + self.polish.passes

    def __call__(self, engine: Engine, batch: Batch, generator: torch.Generator) -> MarginTracker:
        # The tracker holds each member's best point, and so is the population. The end of a batch
        # may cut a population in two, and each part then evolves alone.
        tracker = _Populations(batch, engine.noise)
        state = tracker.state

        def improve(descent: Descent) -> bool:
            given = batch.threat, batch.x, batch.y, batch.radii
            found = descent(engine, Batch(*given, points=batch.points, targets=batch.targets))
            batch.points, batch.margins = found.points, found.margins
            return tracker.update(batch)

        if not improve(self.first):
            return tracker
        for _ in range(self.generations):
            batch.points = _children(
                batch, state.population, tracker.points[batch.indices], generator
            )
            if not improve(self.later):
                return tracker
        first = state.population.diff(prepend=state.population[:1] - 1) > 0
        batch.keep(_ranked(state.population, batch.best)[first])
        batch.points = tracker.points[batch.indices]
        improve(self.polish)
        return tracker


@dataclass
class _State:
    #: The number of each row's population.
    population: Tensor


class _Populations(MarginTracker):
    """A whole population is done once one member is fooled."""

    def __init__(self, batch: Batch, noise: float) -> None:
        super().__init__(batch, noise)
        self.state = batch.attach(_State((batch.runs == 0).cumsum(0)))

    def done(self, batch: Batch) -> Tensor:
        return torch.isin(self.state.population, self.state.population[super().done(batch)])


def _ranked(population: Tensor, keys: Tensor) -> Tensor:
    """The rows in order of their population, and within it of their keys."""
    order = keys.argsort(stable=True)
    return order[population[order].argsort(stable=True)]


def _children(
    batch: Batch, population: Tensor, parents: Tensor, generator: torch.Generator
) -> Tensor:
    """Each parent with a large region from another of its population, and small ones pushed."""
    luck = torch.rand(len(batch), generator=generator, device=parents.device)
    mates = parents[_ranked(population, luck)]
    crossed = batch.project(mates.where(windows(parents, _CROSSOVER, generator) != 0, parents))
    # A region is at least one value, so an input with few values gets fewer regions.
    regions = max(1, int(sum(_MUTATIONS) * parents[0].numel()))
    signs = patchy(parents, generator, _MUTATIONS[:regions]).sign_()
    return batch.project(batch.threat.random_move(batch.x, crossed, signs, batch.radii, generator))
