"""The attack for someone who sees the model's scores and nothing else."""

from __future__ import annotations

import math
import random
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial, reduce
from itertools import product

import torch
from torch import Tensor

from feint.attacks.problem import Problem
from feint.attacks.registry import attack
from feint.engine.engine import Engine
from feint.errors import FeintError
from feint.search.batch import Batch, MarginTracker
from feint.search.steps.random_search import Accepted, RandomSearch
from feint.search.windows import positions, windows
from feint.threats.lp import L1, L2, Linf, channel_axis
from feint.threats.threat import difference, per_row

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
#: A changed value counts so many times more for its own slope than for each neighbour's.
_OWN_WEIGHT = 2.7
#: A slice along each axis of a batch.
_Window = tuple[slice, ...]


@dataclass
class _Corners:
    """Shaped like the inputs: each value's two ends, the accepted point, the estimated gradient."""

    low: Tensor
    high: Tensor
    held: Tensor
    slope: Tensor
    #: The margin at the accepted point.
    before: Tensor = field(init=False)


@dataclass
class _Places:
    """Random windows. A whole batch shares each, so a move touches no other values."""

    shape: torch.Size
    #: They are drawn without waiting for a GPU.
    luck: random.Random

    @classmethod
    def of(cls, x: Tensor, generator: torch.Generator) -> _Places:
        seed = torch.randint(2**62, (), generator=generator, device=x.device)
        return cls(x.shape, random.Random(int(seed)))

    @cached_property
    def axes(self) -> list[int]:
        """The axes of the batch along which values have a position."""
        return [axis + 1 for axis in positions(self.shape[1:])]

    def at(self, corner: Iterable[int], sides: Iterable[int]) -> _Window:
        spans = {a: slice(at, at + n) for a, at, n in zip(self.axes, corner, sides, strict=True)}
        return tuple(spans.get(axis, slice(None)) for axis in range(len(self.shape)))

    def anywhere(self, sides: Sequence[int]) -> _Window:
        room = (self.shape[a] - n for a, n in zip(self.axes, sides, strict=True))
        return self.at([self.luck.randint(0, most) for most in room], sides)

    def signs(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """A random sign for each of the inputs and each channel, shaped to broadcast on them."""
        signs = x.new_empty([1 if axis in self.axes else n for axis, n in enumerate(x.shape)])
        return signs.uniform_(-1, 1, generator=generator).sign_()


def _bordered(window: _Window) -> _Window:
    """The window, with one more value on every side."""
    return tuple(
        span if span.stop is None else slice(max(0, span.start - 1), span.stop + 1)
        for span in window
    )


def _shared(change: Tensor, channels: int) -> Tensor:
    """A change to pictures, spread to its neighbours in place and colour, whose slopes are alike.

    `channels` is the axis that holds them.
    """
    spread = change
    for axis in {1, 2, 3} - {channels}:
        before, spread, n = spread, spread.clone(), spread.shape[axis] - 1
        spread.narrow(axis, 1, n).add_(before.narrow(axis, 0, n))
        spread.narrow(axis, 0, n).add_(before.narrow(axis, 1, n))
    spread.add_(change, alpha=_OWN_WEIGHT)
    return spread if change.shape[channels] == 1 else spread.add_(spread.mean(channels, True))


def _corners(
    engine: Engine, batch: Batch, queries: int, guided: bool, generator: torch.Generator
) -> Tensor:
    """Square under L∞, where every point is a corner of the threat."""
    x, threat = batch.x, batch.threat
    low, high = (batch.project(x + sign * threat.eps) for sign in (-1, 1))
    stripes = [1 if x.ndim == 4 and axis == 2 else n for axis, n in enumerate(x.shape)]
    upper = x.new_empty(stripes).uniform_(generator=generator) > 0.5
    batch.points = high.where(upper, low)
    state = batch.attach(_Corners(low, high, batch.points.clone(), torch.zeros_like(x)))
    tracker, places = MarginTracker(batch, engine.noise), _Places.of(x, generator)
    first, last = _GUIDED_SHARES if guided else _PLAIN_SHARES
    sizes, going = [x.shape[axis] for axis in places.axes], tracker.evaluate(engine, batch)
    for query in range(1, queries):
        if not going:
            break
        window, state.before = places.at([0] * len(sizes), sizes), batch.best
        if guided and query % 10 == 9:
            batch.points = _blamed(batch, state, generator)
        else:
            side = (first * (last / first) ** (query / queries)) ** (1 / len(places.axes))
            window = places.anywhere([max(1, round(n * side)) for n in sizes])
            batch.points[window] = _pushed(state, window, places.signs(batch.x, generator))
        if going := tracker.evaluate(engine, batch):
            _conclude(batch, state, _bordered(window), guided)
    return tracker.points


def _blamed(batch: Batch, state: _Corners, generator: torch.Generator) -> Tensor:
    """The accepted points, with those values flipped that the estimate blames most."""
    held, x = state.held, batch.x
    blame = state.slope * difference(x, held)
    cut = blame.flatten(1).amax(1) * x.new_empty(len(x)).uniform_(0, 0.7, generator=generator)
    return torch.where(blame > per_row(cut, x), state.low + state.high - held, held)


def _pushed(state: _Corners, window: _Window, signs: Tensor) -> Tensor:
    """A window's values at the ends that `signs` name, unless the estimate is sure of the other."""
    low, high, held = state.low[window], state.high[window], state.held[window]
    doubt = per_row(state.slope.flatten(1).abs().mean(1).add_(1e-30), signs)
    up = state.slope[window].addcmul(signs, doubt, value=-1.5) < 0
    # A move that changes nothing would waste its query, so it is turned round.
    changes = difference(held, high.where(up, low)).flatten(1).any(1)
    return high.where(up.where(per_row(changes, up), signs < 0), low)


def _conclude(batch: Batch, state: _Corners, window: _Window, guided: bool) -> None:
    """Learn from a move inside this window, and take it back wherever the margin rose."""
    points, held = batch.points[window], state.held[window]
    rise = batch.margins.amin(1) - state.before
    if guided:  # Kaczmarz's step: the least change that explains this answer
        change, slope = difference(held, points), state.slope[window]
        spread = _shared(change, channel_axis(batch.x.shape[1:]) + 1) if held.ndim == 4 else change
        axes = tuple(range(1, held.ndim))
        share = (rise - (slope * change).sum(axes)) / (spread * change).sum(axes)
        slope.addcmul_(spread, per_row(share.nan_to_num_(0.0, 0.0, 0.0), slope))
    points.copy_(held.lerp_(points, per_row(rise <= 0, held).to(held.dtype)))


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
    threat, places = batch.threat, _Places.of(batch.x, generator)
    shape, axes = places.shape, places.axes
    area = math.prod(shape[axis] for axis in axes)
    channels, norm = batch.x[0].numel() // area, partial(torch.linalg.vector_norm, ord=order)

    def pattern(sides: tuple[int, ...]) -> Tensor:
        """η, with a random sign for each input and channel."""
        eta = _peaks(sides, places.luck.randrange(len(sides)), order).to(batch.x)
        spread = [sides[axes.index(a)] if a in axes else 1 for a in range(len(shape))]
        return eta.view(spread) * places.signs(batch.x, generator)

    def placed(delta: Tensor) -> Tensor:
        delta = threat.apply_mask(delta)
        if order == 1:
            return batch.project(delta.add_(batch.x))
        return batch.project(threat.unprojected_step(batch.x, delta, _OVERSHOOT * batch.radii))

    delta, sides = torch.zeros_like(batch.x), tuple(max(1, shape[a] // _TILES) for a in axes)
    tiles = zip((shape[axis] for axis in axes), sides, strict=True)
    for corner in product(*(range(n % side // 2, n - side + 1, side) for n, side in tiles)):
        delta[places.at(corner, sides)] = pattern(sides)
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
            filled, emptied = places.anywhere(sides), places.anywhere(sides)
            delta = held.points - batch.x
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
    problem = problem.pooled()
    engine, budget = problem.runtime.exact, problem.budget(queries)
    if engine.model.returns_labels:
        raise FeintError(
            "square needs scores, and the model gives only labels; use the method rays, "
            "hop_skip_jump or surrogate."
        )
    return problem.each_batch(work)
