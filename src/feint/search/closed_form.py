"""Decides the inputs of a linear model exactly: each is fooled, or proved robust."""

from __future__ import annotations

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.certify import integer_programs, linear
from feint.goals import ScorePairs
from feint.search.state import AttackState

#: The values that are worked on at once.
_CHUNK = 2**21
#: A proof leaves room for this many roundings of the sum of the sizes of a score's terms.
_ROUNDINGS = 16


class ClosedForm:
    """The lowest margin of every pair of scores of a shard's survivors, under a linear model."""

    def __init__(self, state: AttackState, model: linear.Linear) -> None:
        self.state, self.model, self.inputs = state, model, state.survivors()
        self.x, self.radii = state.x[self.inputs].double(), state.radii[self.inputs]
        self.scores = state.scores[self.inputs].double()
        pairs = state.runtime.goal.score_pairs(state.y[self.inputs], self.scores.shape[1])
        assert pairs is not None
        self.pairs: ScorePairs = pairs
        self.clean = pairs.margins(self.scores)
        self.slopes = F.pad(model.slopes, (0, 0, 0, 1))
        self.down, self.up = state.threat.value_ranges(self.x, self.radii)
        largest = self.x.flatten(1).abs().nan_to_num(0.0) + torch.maximum(self.up, -self.down)
        terms = (largest @ model.slopes.abs().T + self.scores.abs()).amax(1)
        unit = torch.finfo(state.runtime.model.dtype).eps
        #: For each input, how far rounding may move a margin.
        self.rounding = _ROUNDINGS * unit * terms + model.resolution
        #: Whether the model did at each input's worst point what the closed form said it would.
        self.trusted = False

    def decide(self) -> None:
        """Settle each input whose pairs can be taken one at a time."""
        state, lowest, rows = self.state, self._lowest, torch.arange(len(self.x)).to(self.inputs)
        worst = lowest.argmin(1)
        points = torch.cat([self._attack(part, worst[part])[1] for part in self._parts(rows)])
        points = state.threat.round_inside(state.x[self.inputs], points.to(state.x), self.radii)
        # The model must do as predicted, or something in it is not what it seemed.
        moved = state.runtime.judge(points)[1].double() - self.scores
        errors = self.pairs.margins(self.scores + moved - self.model.moved(self.x, points))
        errors = (errors - self.clean).nan_to_num(0.0).abs().amax(1)
        self.trusted = bool((errors <= self.rounding + 1e-6 * moved.abs().amax(1)).all())
        if self.trusted:
            lost = (lowest <= (self.rounding + errors)[:, None]).sum(1)
            state.prove(self.inputs[lost < self.pairs.needed])
        near = (lowest <= 0).sum(1) >= self.pairs.needed
        state.try_points(self.inputs[near], points[near], "closed form")
        state.on_batch(state)

    def solve(self) -> None:
        """Under a box, settle by an integer program those left where several margins must fall."""
        state, threat, pairs = self.state, self.state.threat, self.pairs
        if pairs.needed == 1 or not threat.box or not self.trusted:
            return
        for row in torch.isin(self.inputs, state.survivors()).nonzero()[:, 0].tolist():
            open_ = (self._lowest[row] <= self.rounding[row]).nonzero()[:, 0]
            if len(open_) * len(self.slopes[0]) > integer_programs.MOST_COEFFICIENTS:
                continue
            ahead, behind = pairs.ahead[row, open_], pairs.behind[row, open_]
            free = [(one, at[row]) for one, at, held in self._choices if not held[row]]
            effects = [F.pad(one.effects - one.effects[at], (0, 1)) for one, at in free]
            found = integer_programs.lowest_together(
                self.clean[row, open_].cpu(),
                (self.slopes[ahead] - self.slopes[behind]).cpu(),
                self.down[row].cpu(),
                self.up[row].cpu(),
                pairs.needed,
                threat.discrete.integers,
                [(effect[:, ahead] - effect[:, behind]).cpu() for effect in effects],
            )
            if found is not None and found.bound > self.rounding[row]:
                state.prove(self.inputs[[row]])
            elif found is not None:
                change = found.change.to(self.x) * self.model.slopes.any(0)
                point = self.x[[row]] + change.view_as(self.x[:1])
                for (one, _), choice in zip(free, found.choices, strict=True):
                    point[0, one.columns] = one.values[choice]
                state.try_points(self.inputs[[row]], point, "integer program")

    def _parts(self, rows: Tensor) -> tuple[Tensor, ...]:
        widest = max([len(self.slopes[0]), *(len(one.values) for one in self.model.categories)])
        return rows.split(max(1, _CHUNK // widest))

    @cached_property
    def _choices(self) -> list[tuple[linear.Category, Tensor, Tensor]]:
        """Each category, each input's choice in it, and whether a fixed column holds it there."""
        x, threat = self.x, self.state.threat
        return [(one, one.current(x), one.held(x, threat)) for one in self.model.categories]

    @cached_property
    def _lowest(self) -> Tensor:
        """As inputs × pairs: the lowest margin, or a bound on it where that is well above zero."""
        longest = self.state.threat.dual_bound(self.slopes)
        moves = (longest[self.pairs.ahead] + longest[self.pairs.behind]) * self.radii[:, None]
        lowest = (self.clean - moves).where(self.clean != torch.inf, torch.inf)
        near = ~(lowest > 2 * self.rounding[:, None])
        for part in self._parts(near.nonzero()):
            rows, pairs = part.unbind(1)
            lowest[rows, pairs] = self._attack(rows, pairs)[0]
        return lowest

    def _attack(self, rows: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """For one pair of each of these rows, its lowest margin and the point that has it."""
        ahead, behind = self.pairs.ahead[rows, pairs], self.pairs.behind[rows, pairs]
        slopes, x = self.slopes[ahead] - self.slopes[behind], self.x[rows]
        ends = torch.where(slopes > 0, self.down[rows], self.up[rows]) * (slopes != 0)
        threat, radii, gains, bests = self.state.threat, self.radii[rows], [], []
        for one, current, held in self._choices:
            effects = F.pad(one.effects, (0, 1)).T
            effects = effects[ahead] - effects[behind]
            bests.append(effects.argmin(1).where(~held[rows], current[rows]))
            gains.append(effects.gather(1, torch.stack([current[rows], bests[-1]], 1)).diff())
        if gains and (most := threat.most_changed(radii)) is not None:
            # Categories and numbers share one count, which goes to those that gain most.
            ranks = torch.cat([*gains, slopes * ends], 1).argsort(dim=1, stable=True).argsort(1)
            taken = ranks < most[:, None]
            ends = ends * taken[:, len(gains) :]
            gains = [gain * taken[:, [at]] for at, gain in enumerate(gains)]
        change = threat.worst_change(slopes.view_as(x), ends.view_as(x), radii)
        margins, points = self.clean[rows, pairs] + (slopes * change.flatten(1)).sum(1), x + change
        for (one, _, _), best, gain in zip(self._choices, bests, gains, strict=True):
            margins += gain[:, 0]
            points[:, one.columns] = one.values[best].where(gain < 0, points[:, one.columns])
        return margins, points
