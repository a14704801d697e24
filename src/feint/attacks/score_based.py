"""The attack for someone who sees the model's scores and nothing else."""

from __future__ import annotations

import math
import random
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.attacks.problem import Problem
from feint.attacks.registry import attack
from feint.engine.engine import Engine
from feint.errors import FeintError
from feint.search.batch import Batch, MarginTracker
from feint.search.steps.random_search import Accepted, RandomSearch
from feint.search.windows import positions, windows
from feint.threats.lp import L1, L2, Linf, channel_axis
from feint.threats.threat import per_row

#: Under L2 and L1, the share of the input that the first window covers. It halves after each of
#: these shares of the queries.
_FIRST_SHARE, _HALVINGS = 0.8, (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
#: A window that is pushed as a whole covers at least this share.
_LEAST_PUSHED = 0.005
#: The start has so many tiles along each side.
_TILES = 5
#: Under L2 a change is made so many times too long, so that the projection spends the whole radius
#: even where the range clips it.
_OVERSHOOT = 2
#: Under L1 a window is filled so many times over, and the projection then keeps only its peaks.
_OVERFILL = 3
#: Under L∞, the share of the input in the first and the last window: if guided, and if not.
_GUIDED_SHARES, _PLAIN_SHARES = (0.05, 0.006), (0.2, 0.002)


@dataclass
class _Corners:
    """Shaped like the inputs: each value's two ends, the accepted point, the estimated gradient."""

    low: Tensor
    high: Tensor
    held: Tensor
    slope: Tensor
    #: The margin at the accepted point.
    before: Tensor = field(init=False)


def _shared(change: Tensor) -> Tensor:
    """A change spread to its neighbours in place and colour, whose slopes are probably alike."""
    if change.ndim != 4:
        return change
    axis = channel_axis(change.shape[1:]) + 1
    planes = change.movedim(axis, 1)
    blur = planes.new_full((planes.shape[1], 1, 3, 3), 1 / 9)
    blur[:, :, 1, 1] += 0.3
    spread = F.conv2d(planes, blur, padding=1, groups=planes.shape[1])
    return spread.add_(spread.mean(1, keepdim=True)).movedim(1, axis)


def _corners(
    engine: Engine, batch: Batch, queries: int, guided: bool, generator: torch.Generator
) -> Tensor:
    """Square under L∞, where every point is a corner of the threat."""
    x, threat = batch.x, batch.threat
    low, high = (batch.project(x + sign * threat.eps) for sign in (-1, 1))
    stripes = [1 if x.ndim == 4 and axis == 2 else n for axis, n in enumerate(x.shape)]
    upper = x.new_empty(stripes).uniform_(generator=generator) > 0.5
    batch.points = high.where(upper, low)
    state = batch.attach(_Corners(low, high, batch.points, torch.zeros_like(x)))
    tracker = MarginTracker(batch, engine.noise)
    first, last = _GUIDED_SHARES if guided else _PLAIN_SHARES
    for query in range(queries):
        if query:
            state.before, share = batch.best, first * (last / first) ** (query / queries)
            batch.points = _proposal(batch, state, share, guided and query % 10 == 9, generator)
        if not tracker.evaluate(engine, batch):
            break
        margin = batch.margins.amin(1)
        if guided and query:  # Kaczmarz's step: the least change that explains this answer
            change = batch.points - state.held
            spread = _shared(change)
            expected = torch.linalg.vecdot(state.slope.flatten(1), change.flatten(1))
            surprise = margin - state.before - expected
            share_of = surprise / torch.linalg.vecdot(spread.flatten(1), change.flatten(1))
            state.slope.addcmul_(spread, per_row(share_of.nan_to_num_(0.0, 0.0, 0.0), x))
        state.held = state.held.lerp(batch.points, per_row(margin <= batch.best, x).to(x.dtype))
    return tracker.points


def _proposal(
    batch: Batch, state: _Corners, share: float, everywhere: bool, generator: torch.Generator
) -> Tensor:
    held, x = state.held, batch.x
    if everywhere:  # flip the values that the estimate blames most
        blame = state.slope * (held - x)
        cut = blame.flatten(1).amax(1) * x.new_empty(len(x)).uniform_(0, 0.7, generator=generator)
        return torch.where(blame > per_row(cut, x), state.low + state.high - held, held)
    window = windows(x, share, generator)
    doubt = 1.5 * state.slope.flatten(1).abs().mean(1) + 1e-30
    inside, wanted = window.abs(), (window * per_row(doubt, x)).sub_(state.slope).sign_()
    trial = held.lerp(state.low.lerp(state.high, wanted.relu_()), inside)
    # A move that changes nothing would waste its query, so it is turned round.
    same = ((trial - held).flatten(1).abs_().amax(1) == 0).nonzero()[:, 0]
    flipped = state.high[same].lerp(state.low[same], window[same].relu())
    return trial.index_copy_(0, same, held[same].lerp(flipped, inside[same]))


@lru_cache(maxsize=64)
def _peaks(sides: tuple[int, ...], axis: int, order: int) -> Tensor:
    """The paper's η, of norm 1: a peak and a trough, side by side along `axis`."""

    def peak(length: int) -> Tensor:
        shape = [length if at == axis else n for at, n in enumerate(sides)]
        offsets = torch.meshgrid([(torch.arange(n) - n // 2).abs() for n in shape], indexing="ij")
        rings = torch.arange(max(shape) // 2 + 1, 0, -1) ** (-4 / order)
        return _unit(rings.cumsum(0).flip(0)[reduce(torch.maximum, offsets)], order)

    half = sides[axis] // 2
    return _unit(torch.cat([peak(half), -peak(sides[axis] - half)], axis), order)


def _unit(values: Tensor, order: int, axes: list[int] | None = None) -> Tensor:
    return values / torch.linalg.vector_norm(values, order, axes, keepdim=True).clamp_(min=1e-30)


def _moved_mass(
    engine: Engine, batch: Batch, queries: int, generator: torch.Generator, order: int
) -> Tensor:
    """Square under L2 and L1, where a move takes the change out of one window into another."""
    threat, shape = batch.threat, batch.x.shape
    axes = [axis + 1 for axis in positions(shape[1:])]
    area = math.prod(shape[axis] for axis in axes)
    channels, norm = batch.x[0].numel() // area, partial(torch.linalg.vector_norm, ord=order)
    # Windows are the same for the whole batch, so they are drawn without waiting for a GPU.
    luck = random.Random(int(torch.randint(2**62, (), generator=generator, device=batch.x.device)))

    def window(corner: tuple[int, ...], sides: tuple[int, ...]) -> tuple[slice, ...]:
        spans = {a: slice(at, at + n) for a, at, n in zip(axes, corner, sides, strict=True)}
        return tuple(spans.get(axis, slice(None)) for axis in range(len(shape)))

    def anywhere(sides: tuple[int, ...]) -> tuple[slice, ...]:
        corner = (luck.randint(0, shape[a] - n) for a, n in zip(axes, sides, strict=True))
        return window(tuple(corner), sides)

    def pattern(sides: tuple[int, ...]) -> Tensor:
        """η, with a random sign for each input and channel."""
        eta = _peaks(sides, luck.randrange(len(sides)), order).to(batch.x)
        signs = batch.x.new_empty([1 if a in axes else n for a, n in enumerate(batch.x.shape)])
        spread = [sides[axes.index(a)] if a in axes else 1 for a in range(len(shape))]
        return eta.view(spread) * signs.uniform_(-1, 1, generator=generator).sign_()

    def placed(delta: Tensor) -> Tensor:
        delta = threat.apply_mask(delta)
        if order == 1:
            return batch.project(delta.add_(batch.x))
        return batch.project(threat.unprojected_step(batch.x, delta, _OVERSHOOT * batch.radii))

    delta, sides = torch.zeros_like(batch.x), tuple(max(1, shape[a] // _TILES) for a in axes)
    tiles = zip((shape[axis] for axis in axes), sides, strict=True)
    for corner in product(*(range(n % side // 2, n - side + 1, side) for n, side in tiles)):
        delta[window(corner, sides)] = pattern(sides)
    batch.points = placed(delta * (threat.high - threat.low))
    held, tracker = batch.attach(Accepted(batch.points)), MarginTracker(batch, engine.noise)
    for query in range(queries):
        share = _FIRST_SHARE / 2 ** bisect_left(_HALVINGS, query / queries)
        if query % 2:
            signs = windows(batch.x, max(share, _LEAST_PUSHED), generator)
            pushed = threat.random_move(batch.x, held.points, signs, batch.radii, generator)
            batch.points = batch.project(pushed)
        elif query:
            side = max(3, round((share * area) ** (1 / len(axes)))) | 1
            sides = tuple(min(side, shape[axis]) for axis in axes)
            filled, emptied, delta = anywhere(sides), anywhere(sides), held.points - batch.x
            new = _unit(pattern(sides) + _unit(delta[filled], order, axes), order, axes)
            # Each channel gets what both windows held, and its share of what clipping left unused.
            unused = (batch.radii.to(delta) ** order - threat.norm(delta) ** order).relu_()
            mass = per_row(unused, delta) / channels
            for part in (filled, emptied):
                mass = mass + norm(delta[part], dim=axes, keepdim=True) ** order
                delta[part] = 0
            delta[filled] = new * (mass.sqrt() if order == 2 else _OVERFILL * mass)
            batch.points = placed(delta)
        if not tracker.evaluate(engine, batch):
            break
        held.update(batch)
    return tracker.points


@attack("within_radius", "scores")
def square(problem: Problem, *, queries: int = 5000, guided: bool = True) -> Tensor:
    """Square: push a random window up or down, and keep the move if the margin did not rise.

    It asks about each input at most `queries` times. Under L∞ it starts from random stripes, and
    the windows shrink smoothly, not by halves. If `guided`, which is Feint's addition, the answers
    so far are fitted by a linear model that steers each of those moves.
    Under L2 it starts from tiles, and a move empties one window into another, as a peak beside a
    trough. So it does under L1, with sharper peaks (Croce and Hein, 2021). Unlike the papers, both
    spend elsewhere what the range clips off, and every other move is a plain push or swap, which
    suits smooth models and tables. Under L0, every move swaps some of the changed values.
    Andriushchenko, Croce, Flammarion and Hein, "Square attack: a query-efficient black-box
    adversarial attack via random search", 2020.
    """

    def work(batch: Batch) -> Tensor:
        if search_in_norm := by_norm.get(type(batch.threat)):
            return search_in_norm(engine, batch, budget, generator=problem.generator)
        batch.points = batch.threat.sample(batch.x, problem.generator)
        search = RandomSearch("square", budget - 1, (0.4, 0.005))
        return search(engine, batch, problem.generator).points

    by_norm: dict[type, partial[Tensor]] = {
        Linf: partial(_corners, guided=guided),
        L2: partial(_moved_mass, order=2),
        L1: partial(_moved_mass, order=1),
    }
    engine, budget = problem.runtime.exact, problem.budget(queries)
    if engine.model.returns_labels:
        raise FeintError(
            "square needs scores, and the model gives only labels; use the method rays, "
            "hop_skip_jump or surrogate."
        )
    return problem.each_batch(work)
