"""White-box methods that change few values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from feint import parsing as typed
from feint.attacks.objectives import untracked
from feint.attacks.problem import Problem
from feint.attacks.registry import attack
from feint.attacks.runner import Adam, Annealer, EarlyStopper, checked, minimise
from feint.goals import Loss, Losses, Targeted, Untargeted
from feint.search.batch import Batch
from feint.search.loop import Rule, descend
from feint.threats.threat import per_row

#: JSMA's pairs are drawn from this many of the most salient values.
_SALIENT = 64
#: Without a radius, it changes at most this share of the values, as in its paper.
_MOST_CHANGED = 0.145


class _Fooled(EarlyStopper):
    """Keeps a row's first example, even if the row stays in the batch for a few more steps."""

    def value(self, batch: Batch) -> Tensor:
        return (
            super().value(batch).masked_fill(self.values[batch.indices] < -self._noise, torch.inf)
        )

    def done(self, batch: Batch) -> Tensor:
        return batch.best < -self._noise


def _best_pair(raises: Tensor, others: Tensor, free: Tensor) -> Tensor:
    """The two free values with the most saliency, or with the widest lead if none has any."""
    lead, few = (raises - others).masked_fill_(~free, -torch.inf).topk(min(_SALIENT, free.shape[1]))
    raises, others, lead = (
        each[:, :, None] + each[:, None]
        for each in (raises.gather(1, few), others.gather(1, few), lead)
    )
    lead.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
    saliency = (raises.relu_() * others.neg_().relu_()).mul_(lead.isfinite()).flatten(1)
    top, pair = saliency.max(1)
    pair = pair.where(top > 0, lead.flatten(1).argmax(1))
    return few.gather(1, torch.stack([pair // few.shape[1], pair % few.shape[1]], 1))


@attack("min_norm", norms=("l0",), goals=(Untargeted, Targeted))
def jsma(problem: Problem, *, theta: float = 1.0) -> Tensor:
    """The Jacobian saliency map: add `theta` to the pair of values with the largest `α · |β|`.

    `α > 0` is the pair's effect on the target's score and `β < 0` that on the other scores, where
    a value near the end of its range counts only as far as it can move.
    It ends on success or after `eps` values, by default 14.5% of them. The pair is drawn from the
    64 values with the largest `α − β`. Without a target, the highest wrong class is the target.
    Papernot et al., "The limitations of deep learning in adversarial settings", 2016.
    """

    def raised(scores: Tensor, y: Tensor) -> Tensor:
        target = y[:, 1] if y.ndim > 1 else Untargeted().margins(scores, y).argmin(1)
        return scores.gather(1, target[:, None])[:, 0]

    def move(batch: Batch, step: int) -> Tensor:
        threat, points = batch.threat, batch.points.flatten(1)
        pushed = (points + theta * (threat.high - threat.low)).clamp_(*threat.bounds)
        shift = threat.apply_mask((pushed - points).view_as(batch.x)).flatten(1)
        raises, all_scores = (batch.gradient.flatten(2) * shift[:, None]).unbind(1)
        free = shift != 0
        pair = _best_pair(raises, all_scores - raises, free)[:, : most - 2 * step]
        return points.scatter(1, pair, pushed.where(free, points).gather(1, pair)).view_as(batch.x)

    def work(batch: Batch) -> Tensor:
        batch.targets = torch.arange(2, device=batch.x.device).expand(len(batch), 2)
        tracker = _Fooled(batch, engine.noise, steps, True)
        return descend(
            engine, batch, steps, checked(problem.name, engine, partial(move, batch)), tracker
        )

    usual = max(2, _MOST_CHANGED * problem.x[0].numel())
    most = int(problem.threat.eps if problem.has_radius else usual)
    steps = (most + 1) // 2
    losses = Losses(raised, lambda z, _: z.sum(1), untracked(problem.goal.nearest))
    engine = problem.engine(3 * min(steps, 10)).pursuing(losses)
    return problem.each_batch(work)


@dataclass(init=False)
class _SigmaState(Adam):
    #: Each row's `τ`.
    threshold: Tensor


@attack("min_norm", norms=("l0",), aliases=("σ_zero",), instead="fmn")
def sigma_zero(
    problem: Problem, *, steps: int = 1000, step_size: float = 1.0, sigma: float = 1e-3,
    threshold: float = 0.3, loss: Loss | None = None,
) -> Tensor:  # fmt: skip
    """σ-zero: descend on `max(m, 0) + mean(δ² / (δ² + sigma))`, then zero every `|δ| < τ`.

    Gradients are divided by their largest value and go to Adam, whose rate `η` falls to a tenth on
    a cosine. With `loss`, its gradient takes the place of the margin's.
    `τ` starts at `threshold`, and moves by `0.01 η`: up after an example, and otherwise down.
    Cinà et al., "σ-zero: gradient-based optimization of L0-norm adversarial examples", 2025.
    """
    longest = typed.radius(step_size, "--step-size")

    def init(batch: Batch, run: Annealer) -> Rule:
        state = batch.attach(_SigmaState())
        state.threshold = batch.x.new_full((len(batch),), threshold)
        return partial(move, batch, run, state)

    def move(batch: Batch, run: Annealer, state: _SigmaState, step: int) -> Tensor:
        threat, x, fooled = batch.threat, batch.x, run.last.fooled
        span, rate = threat.high - threat.low, run.cosine(longest, longest / 10)
        change = (batch.points - x).div_(span)
        slope = batch.gradient.mul_(per_row(~fooled * span, x))
        denominator = change.square().add_(sigma).square_()
        slope.addcdiv_(change, denominator, value=2 * sigma / x[0].numel())
        top = threat.apply_mask(slope).flatten(1).abs().amax(1).clamp_(min=1e-30)
        direction = state.direction(slope.div_(per_row(top, x)), step)
        points = threat.clipped(batch.points.addcmul(direction, per_row(-span * rate, x)))
        state.threshold = (state.threshold + torch.where(fooled, rate, -rate) / 100).clamp_(0, 1)
        return points.where((points - x).abs_() >= per_row(state.threshold * span, x), x)

    return minimise(problem, steps, init, loss)
