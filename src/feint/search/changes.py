"""The search over the parameters of everyday changes: coarse trials, then finer ones where needed.

Every input tries a coarse lattice. Its steps are then halved, one parameter at a time. A new
point's margin is predicted from its two neighbours, with an error that is measured for each input
and parameter, and the point is tried unless its margin is several such errors above zero. This is
Kushner's (1964) model of an unknown function as a random walk, on a hierarchical grid.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from feint.search.causes import Cause
from feint.search.lattice import Lattice, between
from feint.search.schedule import Effort
from feint.search.state import AttackState
from feint.threats.threat import per_row
from feint.threats.transforms import Changes

#: With more parameters than this, no affordable lattice is fine enough to vouch for an input.
MOST_PARAMETERS = 3
#: Nor is one whose coarse steps are more than so many of the finest ones.
_WIDEST = 24
#: The coarse lattice is as wide on a large picture as on one of this side.
_SMALL_SIDE = 32
#: The points up to which a coarse lattice is filled in, and past which none is halved.
_FEWEST_POINTS, _MOST_POINTS = 100, 2**19
#: These blur a picture as soon as they start, so zero says little of its neighbours. The coarse
#: lattice also has so many of their finest steps on each side of it.
_BLURRING, _SLIGHT = ("rotate", "scale"), 3
#: The most predicted margins that are held at once.
_HELD = 2**22
#: A point is tried if its margin is within so many errors of zero, times the effort's caution.
#: Wide gaps are few and hide most, so they get more, which fade by this share with each halving.
_ERRORS, _MORE_ERRORS, _FADING = 1.0, 4.0, 0.8
#: What halving a step leaves of the error, and how many measured errors that guess counts as.
_DECAY, _PRIOR = 0.5, 3
#: Of the new points, each input tries so many of the riskiest, however safe they look.
_PROBES = 1
#: Margins with fewer different values than this share of the points tell nothing of those between.
_VARIED = 0.25
#: Starting points for a search with noise on top.
_CLOSEST = 4
#: With many parameters: the trials of an input in each round, and each round's width.
_ROUND, _WIDTHS = 16, (0.4, 0.3, 0.2, 0.1, 0.3, 0.1, 0.05, 0.02)


@dataclass
class ChangeFindings:
    """What the search has learnt of a shard's inputs."""

    #: Inputs × P, in float64: those of the example, or else those of the lowest margin.
    parameters: Tensor
    #: Inputs × K × P: parameters with low margins that lie well apart, lowest first.
    closest: Tensor
    doubts: dict[Cause | None, Tensor | bool]


class _Trials:
    """Tries parameters on inputs, and keeps each input's best."""

    def __init__(self, state: AttackState, changes: Changes, keys: Tensor, budget: int) -> None:
        self.state, self.changes, self.keys = state, changes, keys.to(state.x.device)
        self.parameters = changes.identity.to(state.x.device).repeat(len(state.x), 1)
        self.lowest = state.clean.amin(1).float()
        #: The trials that each input has left. One that wanted more ends below zero.
        self.left = torch.full_like(state.alive, budget, dtype=torch.long)

    def __call__(self, inputs: Tensor, parameters: Tensor, name: str) -> Tensor:
        """The margin of each row's nearest target, in order. An input that has been fooled
        meanwhile is passed over, and gets NaN."""
        state = self.state
        margins = self.lowest.new_full((len(inputs),), torch.nan)
        queue, size = torch.arange(len(inputs), device=inputs.device), state.runtime.batches.size

        def run(rows: Tensor) -> Tensor:
            work = partial(self._margins, inputs[rows], parameters[rows])
            return state.runtime.once(inputs[rows], state.generator, work)[0]

        while len(queue):
            rows, queue = queue[: 4 * size], queue[4 * size :]
            if len(rows := rows[state.alive[inputs[rows]]]):
                margins[rows] = found = state.runtime.batches.map(rows, run)
                self._keep(inputs[rows], parameters[rows], found, name)
                state.on_batch(state)
        return margins

    def _pictures(self, inputs: Tensor, parameters: Tensor) -> Tensor:
        return self.changes.apply(self.state.x[inputs], parameters, keys=self.keys[inputs])

    def _margins(self, inputs: Tensor, parameters: Tensor) -> tuple[Tensor]:
        each = self.state.engine.margins(self._pictures(inputs, parameters), self.state.y[inputs])
        return (each.float().nan_to_num(-torch.inf, torch.inf, -torch.inf).amin(1),)

    def _keep(self, inputs: Tensor, parameters: Tensor, margins: Tensor, name: str) -> None:
        """Note new lowest margins, and put each row that may be an example to the user's model."""
        state = self.state
        lowest = self.lowest.scatter_reduce(0, inputs, margins, "amin")
        leads = _first_of_each(
            inputs, (margins == lowest[inputs]) & (margins < self.lowest[inputs])
        )
        self.parameters[inputs[leads]], self.lowest = parameters[leads], lowest
        near = margins <= state.engine.noise
        rows = leads[near[leads]]
        while near.any():
            if len(rows):
                self._confirm(inputs[rows], parameters[rows], name)
            near[rows] = False
            rows = _first_of_each(inputs, near := near & state.alive[inputs])

    def _confirm(self, inputs: Tensor, parameters: Tensor, name: str) -> None:
        state, pictures = self.state, self._pictures(inputs, parameters)
        outputs = state.runtime.judge(pictures)[0]
        wrong = state.runtime.goal.fooled(outputs, state.y[inputs])
        fooled = inputs[wrong]
        self.parameters[fooled], self.lowest[fooled] = parameters[wrong], -torch.inf
        state.mark_fooled(fooled, pictures[wrong], outputs[wrong], name)

    def on_all(self, inputs: Tensor, parameters: Tensor, name: str) -> Tensor:
        """Each input's margins (inputs × points) at the same parameters, tried in order."""
        columns = []
        for part in parameters.split(max(1, 2**16 // max(1, len(inputs)))):
            each = part.repeat_interleave(len(inputs), 0)
            columns.append(self(inputs.repeat(len(part)), each, name).view(len(part), len(inputs)))
        return torch.cat(columns).T


def _first_of_each(inputs: Tensor, flags: Tensor) -> Tensor:
    """The first flagged row of each input that has one."""
    rows = flags.nonzero()[:, 0]
    ordered, order = inputs[rows].sort(stable=True)
    return rows[order[ordered.diff(prepend=ordered[:1] - 1) > 0]]


def _coarse(changes: Changes, shape: Sequence[int], effort: Effort) -> tuple[Lattice, bool]:
    """The lattice that every input tries, and whether it is fine enough to vouch for one."""
    finest, spacing = changes.finest(shape), float(effort.spacing)
    unit = torch.maximum(finest, changes.finest((*shape[:-2], _SMALL_SIDE, _SMALL_SIDE)))
    while True:
        lattice = Lattice.of(changes.low, changes.identity, changes.high, finest, spacing * unit)
        for at, name in enumerate(changes.names):
            if name in _BLURRING:
                lattice = lattice.including(at, finest[at] * torch.tensor([-_SLIGHT, _SLIGHT]))
        if lattice.size <= effort.trials:
            filled = lattice.filled(_FEWEST_POINTS)
            return replace(filled, splits=lattice.splits), spacing <= _WIDEST
        spacing *= 1.1


def _free(changes: Changes) -> int:
    return int((changes.high > changes.low).sum())


def _outermost_first(changes: Changes, parameters: Tensor) -> Tensor:
    """An order for the points in which the strongest changes, which fool most, come first."""
    reach = torch.maximum(changes.high - changes.identity, changes.identity - changes.low)
    shares = (parameters - changes.identity.to(parameters)) / reach.clamp(min=1e-12).to(parameters)
    return shares.square().sum(1).argsort(descending=True, stable=True)


def _try_lattice(trials: _Trials, inputs: Tensor, lattice: Lattice) -> tuple[Tensor, Tensor]:
    """The lattice's points (points × P), and the margins (inputs × points) at all of them."""
    points = lattice.parameters(torch.arange(lattice.size, device=inputs.device))
    order = _outermost_first(trials.changes, points)
    return points, trials.on_all(inputs, points[order], "coarse trials")[:, order.argsort()]


@dataclass
class _Belief:
    """What is known of some inputs' margins on a lattice."""

    inputs: Tensor
    #: Inputs × the lattice's shape: each margin, and its variance, which is 0 if it was measured.
    mean: Tensor
    variance: Tensor
    #: Inputs × P: the variance that the next halving of each axis is expected to add.
    roughness: Tensor

    @classmethod
    def measured(cls, inputs: Tensor, margins: Tensor) -> _Belief:
        """From margins at every point. An inner point shows how well its neighbours predict it."""
        bends = (margins.diff(2, axis).flatten(1) / 2 for axis in range(1, margins.ndim))
        errors = torch.stack([bend.square().mean(1).nan_to_num(0.0) for bend in bends], 1)
        return cls(inputs, margins, torch.zeros_like(margins), errors * _DECAY**2)

    def pick(self, rows: Tensor) -> _Belief:
        return _Belief(*(part[rows] for part in vars(self).values()))

    def at_risk(self, errors: float, axes: list[int]) -> Tensor:
        """Whether any point that halving these axes adds could come within reach of zero."""
        to_come = self.roughness[:, axes].sum(1) / (1 - _DECAY**2)
        spread = (self.variance + per_row(to_come, self.mean)).sqrt_()
        return (self.mean <= errors * spread).flatten(1).any(1)

    def halve(self, axis: int, old: Tensor, new: Tensor) -> Tensor:
        """Predict the margins between the old positions. Returns which of the points are new."""
        left, right, share = (part.to(self.mean.device) for part in between(old, new))
        along = [-1 if at == axis + 1 else 1 for at in range(self.mean.ndim)]
        self.mean, self.variance = (
            part.index_select(axis + 1, left).lerp_(
                part.index_select(axis + 1, right), share.view(along)
            )
            for part in (self.mean, self.variance)
        )
        fresh = (left != right).view(along)
        self.variance += fresh * per_row(self.roughness[:, axis], self.mean)
        return fresh.expand_as(self.mean[:1]).flatten()


def _refine(trials: _Trials, belief: _Belief, lattice: Lattice, caution: float) -> None:
    """Halve the lattice to its finest, and try the new points whose margins may be below zero."""
    while (step := lattice.halved()) and step[1].size <= _MOST_POINTS:
        (axis, finer), inputs = step, belief.inputs
        errors = caution * (_ERRORS + _MORE_ERRORS * _FADING ** sum(lattice.splits))
        standing = trials.state.alive[inputs] & (trials.left[inputs] >= 0)
        belief = belief.pick(standing & belief.at_risk(errors, lattice.open_axes()))
        if not len(inputs := belief.inputs):
            return
        if len(inputs) * finer.size > _HELD:
            for rows in torch.arange(len(inputs), device=inputs.device).chunk(2):
                _refine(trials, belief.pick(rows), lattice, caution)
            return
        fresh = belief.halve(axis, lattice.axes[axis], finer.axes[axis])
        mean, variance = belief.mean.flatten(1), belief.variance.flatten(1)
        safety = (mean / variance.sqrt()).nan_to_num_(0.0).masked_fill_(~fresh, torch.inf)
        wanted = (safety <= errors).sum(1).clamp_(min=_PROBES)
        allowed = torch.minimum(wanted, trials.left[inputs])
        trials.left[inputs] -= wanted
        riskiest = safety.topk(int(allowed.max()), largest=False).indices
        # Every input's riskiest point comes before any input's second.
        ranks, rows = (torch.arange(riskiest.shape[1]).to(allowed)[:, None] < allowed).nonzero().T
        places = riskiest[rows, ranks]
        found = trials(inputs[rows], finer.parameters(places), "refinement")
        surprise = (found - mean[rows, places]).nan_to_num_(0.0, 0.0, 0.0).square_()
        mean[rows, places], variance[rows, places] = found, 0.0
        seen = (_PRIOR * belief.roughness[:, axis]).index_add_(0, rows, surprise)
        belief.roughness[:, axis] = seen / (_PRIOR + allowed) * _DECAY**2
        lattice = finer


def _on_lattices(trials: _Trials, inputs: Tensor, effort: Effort) -> tuple[Tensor, Tensor]:
    """Search with few parameters. Returns the coarse points and the inputs' margins there."""
    lattice = _coarse(trials.changes, trials.state.x.shape[1:], effort)[0]
    points, margins = _try_lattice(trials, inputs, lattice)
    standing = trials.state.alive[inputs]
    different = (margins.sort(1).values.diff(dim=1) != 0).sum(1) + 1
    varied = margins.isfinite().all(1) & (different > max(2, _VARIED * lattice.size))
    if (dense := lattice.filled(effort.trials)).size > lattice.size:
        _try_lattice(trials, inputs[standing & ~varied], dense)
    if (guided := standing & varied).any():
        belief = _Belief.measured(inputs[guided], margins[guided].view(-1, *lattice.shape))
        _refine(trials, belief, lattice, effort.caution)
    return points, margins


def _scattered(trials: _Trials, inputs: Tensor, effort: Effort) -> tuple[Tensor, Tensor]:
    """Search with many parameters: spread trials, then random steps from each input's best."""
    state, changes = trials.state, trials.changes
    low, high = changes.low.to(inputs.device), changes.high.to(inputs.device)
    sobol = torch.quasirandom.SobolEngine(len(low)).draw(effort.trials // 8, dtype=torch.float64)
    # Half of the values land on a limit, where the worst cases mostly lie.
    points = low.lerp(high, (2 * sobol.to(low) - 0.5).clamp(0, 1))
    points = points[_outermost_first(changes, points)]
    margins = trials.on_all(inputs, points, "coarse trials")
    for width in _WIDTHS * max(1, round(effort.breadth)):
        rows = state.survivors().repeat(_ROUND)
        step = torch.empty_like(best := trials.parameters[rows]).normal_(generator=state.generator)
        moves = torch.empty_like(best).bernoulli_(0.5, generator=state.generator)
        trials(rows, (best + width * moves * step * (high - low)).clamp(low, high), "refinement")
    return points, margins


def search_changes(
    state: AttackState, changes: Changes, keys: Tensor, effort: Effort
) -> ChangeFindings:
    """Look for parameters that fool the model on each survivor, and retire those that fall.

    `keys` (inputs) fix the pattern of a change that has one, such as fog.
    """
    trials, inputs = _Trials(state, changes, keys, effort.trials), state.survivors()
    few = _free(changes) <= MOST_PARAMETERS
    closest = trials.parameters[:, None].repeat(1, _CLOSEST, 1)
    if len(inputs):
        points, margins = (_on_lattices if few else _scattered)(trials, inputs, effort)
        # The lowest of them is the one that refinement has most likely moved on from.
        lowest = margins.nan_to_num(torch.inf).argsort(stable=True)[:, :_CLOSEST]
        closest[inputs, : lowest.shape[1]] = points[lowest]
    closest[:, 0] = trials.parameters
    doubts: dict[Cause | None, Tensor | bool] = {
        "parameters": not few,
        "coarse": few and not _coarse(changes, state.x.shape[1:], effort)[1],
        "gaining": trials.left < 0,
    }
    return ChangeFindings(trials.parameters, closest, doubts)


def fineness(changes: Changes, shape: Sequence[int], effort: Effort) -> str:
    """How fine the search is, for pictures of this shape."""
    if (count := _free(changes)) > MOST_PARAMETERS:
        return f"Trials were scattered over {count} parameters, which is too many to cover."

    def steps(lattice: Lattice) -> str:
        return changes.steps_text(lattice.spacing)

    coarse = _coarse(changes, shape, effort)[0]
    text = f"Every survivor was tried at {coarse.size:,} settings, in steps of {steps(coarse)}"
    if not coarse.open_axes():
        return f"{text}."
    return (
        f"{text}. Where its margin could have reached zero between them, the steps went down to "
        f"{steps(coarse.filled(_MOST_POINTS))}; where its scores gave no hint, to "
        f"{steps(coarse.filled(effort.trials))}."
    )
