"""Attacks for someone who sees only the model's decisions."""

from __future__ import annotations

import math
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
    def __call__(self, inputs: Tensor, points: Tensor) -> Tensor:
        """For each input, whether its point fools the model; false once its budget is spent."""
        answers, asked = torch.zeros_like(inputs, dtype=torch.bool), self.left[inputs] > 0
        if not asked.all():
            inputs, points = inputs[asked], points[asked]
        if len(inputs):
            outputs = self.problem.runtime.model.output(points)
            answers[asked] = fooled = self.problem.goal.fooled(outputs, self.y[inputs])
            self.left[inputs] -= 1
            sizes = self.threat.norm(difference(self.x[inputs], points)).double()
            nearer = (fooled & (sizes < self.sizes[inputs])).nonzero()[:, 0]
            self.points[inputs[nearer]], self.sizes[inputs[nearer]] = points[nearer], sizes[nearer]
            self.left[inputs[nearer[sizes[nearer] <= self._enough * (1 - 1e-6)]]] = 0
        return answers


@attack("min_norm", "labels", ("linf",), goals=(Untargeted, TopK, Moved), instead="hop_skip_jump")
def rays(problem: Problem, *, queries: int = 5000) -> Tensor:
    """RayS: find the signs `s` for which `clip(x + r s)` fools the model at the least `r`.

    It flips ever smaller blocks of signs. One query at the best `r` so far shows whether a flip
    helps, and only then is the new `r` found by bisection. It leaves an input once within `eps`.
    Chen and Gu, "RayS: a ray searching method for hard-label adversarial attack", 2020.
    """

    def work(batch: Batch) -> Tensor:
        ask, threat, count = _Oracle(problem, batch, queries), batch.threat, batch.x[0].numel()
        signs, radii = torch.ones_like(batch.x).flatten(1), batch.radii.to(batch.x)

        def fools(inputs: Tensor, trial: Tensor, lengths: Tensor) -> Tensor:
            x = batch.x[inputs]
            moved = threat.unprojected_step(x, trial.view_as(x).clone(), lengths)
            return ask(inputs, threat.projection(x)(moved))

        blocks, block = 1, -1
        while len(inputs := ask.going()):
            trial = signs[inputs]
            trial[:, max(block, 0) * count // blocks : (block + 1) * count // blocks] *= -1
            helped = fools(inputs, trial, radii[inputs] * _TRIED_AT)
            inputs, trial = inputs[helped], trial[helped]
            signs[inputs], high = trial, radii[inputs] * _TRIED_AT
            low, drop = torch.zeros_like(high), torch.full_like(high, _FIRST_DROP)
            while len(inputs):  # most gains are small, so the bisection starts near the top
                radii[inputs] = high
                middle = torch.maximum((low + high) / 2, high * (1 - drop))
                fooled = fools(inputs, trial, middle)
                low, high = low.where(fooled, middle), middle.where(fooled, high)
                radii[inputs], drop = high, 3 * drop
                wide = (high - low > _PRECISION * high) & (ask.left[inputs] > 0)
                inputs, trial, low, high, drop = (t[wide] for t in (inputs, trial, low, high, drop))
            block += 1
            if block == blocks:
                blocks, block = (1 if blocks == count else min(2 * blocks, count)), 0
        return ask.points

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
            probe = per_row(torch.linalg.vector_norm(change.flatten(1), dim=1) / 8, points)
            samples, votes = int(_PROBES * math.sqrt(turn)), torch.zeros_like(probe)
            total, signed = torch.zeros_like(points), torch.zeros_like(points)
            for _ in range(samples):
                direction = unit_length(threat.apply_mask(_noise(points, problem.generator)))
                trial = points.addcmul(direction, probe).clamp_(*threat.bounds)
                side = per_row(ask(inputs, trial) * 2.0 - 1, points).to(points)
                trial = difference(points, trial)
                total, signed, votes = total.add_(trial), signed.addcmul_(trial, side), votes + side
            normal = signed - total * (votes / samples) * (votes.abs() < samples)
            lengths, held[inputs] = threat.norm(change) / math.sqrt(turn), points
            for _ in range(_HALVINGS):
                trial = threat.unprojected_step(points, normal.clone(), lengths)
                fooled = ask(inputs, trial.clamp_(*threat.bounds))
                held[inputs[fooled]] = trial[fooled]
                inputs, points, normal = (t[~fooled] for t in (inputs, points, normal))
                lengths = lengths[~fooled] / 2
                if not len(inputs):
                    break
        return ask.points

    return problem.within(problem.each_batch(work, problem.unbounded))
