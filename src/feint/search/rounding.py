"""Examples that still fool the model once they are rounded to a file's levels."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.data.grid import Grid
from feint.search.batch import Batch
from feint.search.state import AttackState
from feint.search.steps.pgd import Descent, StepPlan
from feint.threats.threat import per_row

#: By how much a change is stretched, and how readily a value is then rounded away from the input.
LADDER = ((1, 0.5), (1, 1), (1.05, 1), (1.2, 1), (1.5, 1), (2.5, 1))
_DESCENT = Descent("descent on the grid", 40, (StepPlan((0.1, 0.003), stride=0.3, power=1),))


@dataclass(init=False, eq=False)
class _OnGrid(Batch):
    """Rows that move freely, and are looked at only once rounded."""

    grid: Grid
    free: Tensor

    def rounded(self, points: Tensor, readiness: float = 1.0) -> tuple[Tensor, Tensor]:
        """Points on the grid, as far out as `readiness` and the radius allow; and which fit."""
        grid, threat = self.grid, self.threat
        start, wanted = grid.levels(self.x), grid.levels(points)
        side = (wanted - start).sign_()

        def at(share: Tensor) -> tuple[Tensor, Tensor]:
            inward = (wanted * side + per_row(share, side)).floor_() * side
            levels = inward.where(side != 0, start.round()).clamp_(0, grid.top)
            change = (levels - start) * grid.step
            fits = threat.norm(change) <= self.radii * (1 + 1e-9)
            return levels, fits & (threat.apply_mask(change.clone()) == change).flatten(1).all(1)

        low, high = torch.zeros_like(self.radii), torch.full_like(self.radii, 0.999 * readiness)
        levels, fits = at(high)
        if not fits.all():
            low = high.where(fits, low)
            for _ in range(1 if threat.box else 10):
                middle = (low + high) / 2
                fits = at(middle)[1]
                low, high = middle.where(fits, low), high.where(fits, middle)
            levels, fits = at(low)
        rounded = grid.values(levels, points.dtype)
        return rounded, fits & threat.meets_other_limits(self.x, rounded)

    def descended(self, gradient: Tensor, lengths: Tensor) -> Tensor:
        self.points = self.free
        self.free = super().descended(gradient, lengths)
        return self.rounded(self.free)[0]


def on_grid(
    state: AttackState, inputs: Tensor, grid: Grid, descend: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The fooled `inputs` that have an example on the grid, those examples, and their outputs."""
    runtime, goal = state.runtime, state.runtime.goal
    x, found = state.for_file(grid)
    points, outputs, left = found.clone(), state.after.clone(), inputs

    def batch_of(part: Tensor) -> _OnGrid:
        batch = _OnGrid(state.threat, x[part], state.y[part], state.radii[part])
        batch.grid = grid
        return batch

    def attempt(trial: Tensor, readiness: float) -> Tensor:
        trial, fits = batch_of(left).rounded(trial, readiness)
        said = runtime.judge(trial)[0]
        good = fits & goal.as_good(said, state.after[left], state.y[left])
        points[left[good]], outputs[left[good]] = trial[good], said[good]
        return left[~good]

    def deeper(part: Tensor) -> Tensor:
        batch = batch_of(part)
        batch.free = found[part]
        batch.points = batch.rounded(batch.free)[0]
        batch.targets = runtime.fast.margins(batch.free, batch.y).argmin(1)
        return _DESCENT(runtime.fast, batch).points

    for stretch, readiness in LADDER if state.threat.eps else LADDER[:1]:
        if len(left):
            stretched = x[left].lerp(found[left], stretch)
            left = attempt(batch_of(left).project(stretched), readiness)
    if descend and state.threat.eps and len(left):
        left = attempt(runtime.batches.map(left, deeper), 0.5)
    done = inputs[~torch.isin(inputs, left)]
    return done, points[done], outputs[done]
