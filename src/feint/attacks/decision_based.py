"""Attacks for someone who sees only the model's decisions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.attacks.problem import Problem
from feint.attacks.registry import attack
from feint.data.shards import as_inputs, as_tensor
from feint.goals import Moved, TopK, Untargeted
from feint.search.batch import Batch
from feint.threats.lp import channel_axis
from feint.threats.threat import difference, per_row, unit_length

#: RayS tries a flip at this share of the best radius, and bisects to this relative width. Its first
#: probe lies this share below the top.
_TRIED_AT, _PRECISION, _FIRST_DROP = 0.997, 0.008, 0.03
#: A round of HopSkipJump: its bisections, its probes (times √t), and the halvings of its step.
_BISECTIONS, _PROBES, _HALVINGS = 8, 20, 6


class _Oracle:
    """Asks whether points fool the model, within each input's budget, and keeps the nearest."""

    def __init__(self, problem: Problem, batch: Batch, queries: int) -> None:
        self.problem, self.threat, self.x, self.y = problem, batch.threat, batch.x, batch.y
        self.left = torch.full_like(batch.indices, problem.budget(queries))
        self.points, self.sizes = batch.x.clone(), torch.full_like(batch.radii, torch.inf)
        self._enough = problem.threat.eps if problem.has_radius else 0.0
        self(self.going(), self.x)  # an input that is wrong as it is needs no search

    def going(self) -> Tensor:
        return (self.left > 0).nonzero()[:, 0]

    @torch.no_grad()
    def fools(self, inputs: Tensor, points: Tensor) -> Tensor:
        """Whether each point fools the model; false once its input's budget is spent.

        `points` holds one point for each of the inputs, or several such batches one after another.
        """
        model, goal = self.problem.runtime.model, self.problem.goal
        left, y, each = self.left[inputs], self.y[inputs], len(points) // len(inputs)
        y = y if each == 1 else torch.cat([y] * each)
        if int(left.min()) >= each:
            self.left[inputs] = left - each
            return goal.fooled(model.output(points), y)
        self.left[inputs] = (left - each).relu_()
        asked = (torch.arange(each, device=left.device)[:, None] < left).flatten()
        answers = torch.zeros_like(asked)
        if asked.any():
            answers[asked] = goal.fooled(model.output(points[asked]), y[asked])
        return answers

    def __call__(self, inputs: Tensor, points: Tensor) -> Tensor:
        """`fools` for one point of each input, which is kept if it is the nearest example yet."""
        fooled = self.fools(inputs, points)
        if len(rows := fooled.nonzero()[:, 0]):
            inputs, points = inputs[rows], points.index_select(0, rows)
            sizes = self.threat.norm(difference(self.x.index_select(0, inputs), points)).double()
            if not (nearer := sizes < self.sizes[inputs]).all():
                inputs, points, sizes = inputs[nearer], points[nearer], sizes[nearer]
            self.points.index_copy_(0, inputs, points), self.sizes.index_copy_(0, inputs, sizes)
            self.left[inputs] *= sizes > self._enough * (1 - 1e-6)
        return fooled


@dataclass
class _Rays:
    """Each row's place in RayS, so that every call of the model can ask about all of them."""

    #: The signs, batch × values; and the row of `_blocks` to flip next.
    signs: Tensor
    block: Tensor
    #: Whether a flip has helped, and the radius is being bisected.
    bisecting: Tensor
    #: Radii that do not and do fool the model, and the most that the next lies below `high`.
    low: Tensor
    high: Tensor
    drop: Tensor


def _blocks(values: int, enough: int) -> Tensor:
    """Blocks × (middle, half the length): an empty one, the whole, its halves, and so on."""
    ends, parts = [torch.zeros(1, 2, dtype=torch.long)], 1
    while parts < 2 * values and sum(map(len, ends)) < enough:
        cuts = torch.arange(min(parts, values) + 1) * values // min(parts, values)
        ends, parts = [*ends, cuts.unfold(0, 2, 1)], 2 * parts
    first, after = torch.cat(ends).double().unbind(1)
    return torch.stack([after + first - 1, after - first], 1) / 2


@attack("min_norm", "labels", ("linf",), goals=(Untargeted, TopK, Moved), instead="hop_skip_jump")
def rays(problem: Problem, *, queries: int = 5000) -> Tensor:
    """RayS: find the signs `s` for which `clip(x + r s)` fools the model at the least `r`.

    It flips ever smaller blocks of signs. One query at the best `r` so far shows whether a flip
    helps, and only then is the new `r` found by bisection. It leaves an input once within `eps`.
    Chen and Gu, "RayS: a ray searching method for hard-label adversarial attack", 2020.
    """

    def work(batch: Batch) -> Tensor:
        ask, threat = _Oracle(problem, batch, queries), batch.threat
        signs, radii = torch.ones_like(batch.x).flatten(1), batch.radii.to(batch.x)
        blocks = _blocks(signs.shape[1], queries).to(signs)
        places, zeros = torch.arange(signs.shape[1]).to(signs), torch.zeros_like(radii)
        ray = batch.attach(_Rays(signs, zeros.long(), zeros.bool(), zeros, radii, zeros))
        while len(going := ask.left[batch.indices].nonzero()[:, 0]):
            if len(going) < len(batch):
                batch.keep(going)
            bisecting, low, high = ray.bisecting, ray.low, ray.high
            middle, half = blocks[ray.block.masked_fill(bisecting, 0)].split(1, 1)
            trial = (places - middle).abs_().sub_(half).sign_().mul_(ray.signs)
            # Most gains are small, so the bisection starts near the top.
            lengths = torch.maximum((low + high) / 2, high * (1 - ray.drop))
            lengths = lengths.where(bisecting, high * _TRIED_AT)
            moved = threat.unprojected_step(batch.x, trial.view_as(batch.x).clone(), lengths)
            fooled = ask(batch.indices, batch.project(moved))
            ray.signs.lerp_(trial, fooled[:, None].to(trial))
            ray.low, ray.high = low.where(fooled, lengths) * bisecting, lengths.where(fooled, high)
            ray.drop = (3 * ray.drop).where(bisecting, _FIRST_DROP)
            ray.block = ray.block.where(bisecting, ray.block % (len(blocks) - 1) + 1)
            ray.bisecting = (ray.high - ray.low > _PRECISION * ray.high).where(bisecting, fooled)
        return ask.points

    problem = problem.pooled()
    return problem.within(problem.each_batch(work, problem.unbounded))


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Random directions, which for pictures are smooth, as their gradients mostly are."""
    if like.ndim != 4 or min(sorted(like.shape[1:])[1:]) < 16:
        return torch.empty_like(like).normal_(generator=generator)
    axis = channel_axis(like.shape[1:]) + 1
    count, channels, *sides = like.movedim(axis, 1).shape
    coarse = like.new_empty(count, channels, *(min(n // 2, 48) for n in sides))
    coarse.normal_(generator=generator)
    coarse += coarse.mean(1, keepdim=True) * (channels > 1)
    return F.interpolate(coarse, sides, mode="bilinear").movedim(1, axis)


def _directions(ask: _Oracle, count: int, at_once: int) -> Iterator[Tensor]:
    """So many random unit directions for all inputs to share, as `at_once` × 1 × input shape."""
    drawn = at_once * math.ceil(_PROBES / at_once)
    for done in range(0, count, drawn):
        like = ask.x[:1].expand(min(drawn, count - done), *ask.x.shape[1:])
        noise = ask.threat.apply_mask(_noise(like, ask.problem.generator))
        yield from unit_length(noise.contiguous())[:, None].split(at_once)


def _normal(ask: _Oracle, inputs: Tensor, points: Tensor, reach: Tensor, probes: int) -> Tensor:
    """The boundary's normal at each of the points, from so many probes at a distance of `reach`.

    No probe waits for another's answer, so with few inputs a batch holds several for each.
    """
    at_once, reach = max(1, ask.problem.runtime.batches.size // len(inputs)), per_row(reach, points)
    total, signed, votes = (torch.zeros_like(like) for like in (points, points, reach))
    for directions in _directions(ask, probes, at_once):
        trials = points.addcmul(directions, reach).clamp_(*ask.threat.bounds)
        fooled = ask.fools(inputs, trials.flatten(0, 1))
        sides = torch.where(fooled, 1.0, -1.0).to(reach).view(-1, *reach.shape)
        for change, side in zip(difference(points, trials), sides, strict=True):
            total.add_(change), signed.addcmul_(change, side), votes.add_(side)
    return signed - total * (votes / probes) * (votes.abs() < probes)


@attack("min_norm", "labels", ("l2", "linf"), aliases=("hopskipjump", "hsja"), instead="square")
def hop_skip_jump(problem: Problem, *, queries: int = 5000, starts: Any = None) -> Tensor:
    """HopSkipJump: bisect to the boundary, estimate its normal as `Σ ±u` over random `u`, step.

    The step is `‖δ‖ / √t` in round `t`, halved until it fools the model. Each input starts from the
    first of `starts` that fools it; by default they are the other inputs, and then noise. For
    pictures `u` is smooth, as in QEBA (Li et al., 2020). An input is left once it is within `eps`.
    To suit small budgets, a round has 8 bisections and 20 √t probes (the paper has 100 √t), each
    of length `‖δ‖ / 8`.
    Chen, Jordan and Wainwright, "HopSkipJumpAttack: a query-efficient decision-based attack", 2020.
    """

    def first_examples(ask: _Oracle) -> None:
        threat, generator = ask.threat, problem.generator
        pool, labels = problem.x, problem.y if problem.y.ndim == 1 else problem.y[:, 0]
        if starts is not None:
            given = as_tensor(starts)
            pool = as_inputs(given, torch.arange(len(given)), threat.bounds, pool.dtype).to(pool)
        odds = torch.rand(len(ask.x), len(pool), generator=generator, device=pool.device)
        if starts is None and problem.goal.votes:
            odds += labels == ask.y[:, 1:2] if ask.y.ndim > 1 else labels != ask.y[:, None]
        order = odds.argsort(1, descending=True)[:, : None if starts is not None else 16]
        for at in range(queries):
            inputs = ((ask.left > 0) & ask.sizes.isinf()).nonzero()[:, 0]
            if not len(inputs):
                return
            x = ask.x[inputs]
            trial = pool[order[inputs, at]] if at < order.shape[1] else threat.sample(x, generator)
            ask(inputs, threat.projection(x)(torch.where(trial.isnan(), x, trial)))

    def boundary(ask: _Oracle, inputs: Tensor, points: Tensor) -> Tensor:
        x, threat = ask.x[inputs], ask.threat
        high = threat.norm(change := difference(x, points))
        low, whole = torch.zeros_like(high), high.clamp(min=1e-30)

        def at(radii: Tensor) -> Tensor:
            if threat.box:
                return threat.projection(x, radii)(points.clone())
            return x + change * per_row(radii / whole, x)

        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            fooled = ask(inputs, at(middle))
            low, high = low.where(fooled, middle), middle.where(fooled, high)
        return at(high)

    def work(batch: Batch) -> Tensor:
        ask, threat = _Oracle(problem, batch, queries), batch.threat
        first_examples(ask)
        held, turn = ask.points.clone(), 0
        while len(inputs := ask.going()):
            turn, points = turn + 1, boundary(ask, inputs, held[inputs])
            change = difference(batch.x[inputs], points)
            reach = torch.linalg.vector_norm(change.flatten(1), dim=1) / 8
            # The last round leaves enough queries to step, and to come back to the boundary.
            spare = int(ask.left[inputs].median()) - _BISECTIONS - _HALVINGS // 2
            probes = max(1, min(int(_PROBES * math.sqrt(turn)), spare))
            normal = _normal(ask, inputs, points, reach, probes)
            lengths, held[inputs] = threat.norm(change) / math.sqrt(turn), points
            for _ in range(_HALVINGS):
                trial = threat.unprojected_step(points, normal.clone(), lengths)
                fooled = ask(inputs, trial.clamp_(*threat.bounds))
                held[inputs[fooled]], short = trial[fooled], (~fooled).nonzero()[:, 0]
                inputs, points, normal, lengths = (
                    each.index_select(0, short) for each in (inputs, points, normal, lengths / 2)
                )
                if not len(inputs):
                    break
        return ask.points

    problem = problem.pooled()
    return problem.within(problem.each_batch(work, problem.unbounded))
