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
from feint.search.batch import Batch, Start, Tally
from feint.search.loop import Descent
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

    def __call__(self, engine: Engine, rows: Batch, generator: torch.Generator) -> Tally:
        # The tally holds each member's best point, and so is the population. The end of a batch
        # may cut a population in two, and each part then evolves alone.
        tally = _Populations(rows, engine.noise)
        rows.population = (rows.runs == 0).cumsum(0)

        def improve(descent: Descent) -> bool:
            given = rows.threat, rows.x, rows.y, rows.radii
            found = descent(engine, Batch(*given, points=rows.points, targets=rows.targets))
            rows.points, rows.margins = found.points, found.margins
            return tally.note(rows)

        if not improve(self.first):
            return tally
        for _ in range(self.generations):
            rows.points = _children(rows, tally.points[rows.places], generator)
            if not improve(self.later):
                return tally
        first = rows.population.diff(prepend=rows.population[:1] - 1) > 0
        rows.keep(_ranked(rows.population, rows.best)[first])
        rows.points = tally.points[rows.places]
        improve(self.polish)
        return tally


class _Populations(Tally):
    """A whole population is done once one member is fooled."""

    def done(self, rows: Batch) -> Tensor:
        return torch.isin(rows.population, rows.population[super().done(rows)])


def _ranked(population: Tensor, keys: Tensor) -> Tensor:
    """The rows in order of their population, and within it of their keys."""
    order = keys.argsort(stable=True)
    return order[population[order].argsort(stable=True)]


def _children(rows: Batch, parents: Tensor, generator: torch.Generator) -> Tensor:
    """Each parent with a large region from another of its population, and small ones pushed."""
    luck = torch.rand(len(rows), generator=generator, device=parents.device)
    mates = parents[_ranked(rows.population, luck)]
    crossed = rows.project(mates.where(windows(parents, _CROSSOVER, generator) != 0, parents))
    # A region is at least one value, so an input with few values gets fewer regions.
    regions = max(1, int(sum(_MUTATIONS) * parents[0].numel()))
    signs = patchy(parents, generator, _MUTATIONS[:regions]).sign_()
    return rows.project(rows.threat.jumped(rows.x, crossed, signs, rows.radii, generator))
