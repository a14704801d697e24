"""White-box methods that look for the smallest change.

Each ends with a short line search back towards the input, and returns the input itself where it
found no example, or none within `eps` if that is given. `m` is the margin, and `δ` the change.
Where a method takes `loss`, as in `gradient.py`, it steps along that in place of `m` or `L`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from feint import parsing as typed
from feint.attacks.objectives import pursuing_own
from feint.attacks.problem import Problem, no_gradients
from feint.attacks.registry import attack
from feint.attacks.runner import Adam, Annealer, checked, minimise, nearest
from feint.goals import Loss, Losses
from feint.search import schedule
from feint.search.batch import Batch
from feint.search.loop import Rule, descend
from feint.search.smallest_change import SmallestExamples
from feint.search.steps.min_norm import NormTracker
from feint.search.typical_radius import prepare
from feint.threats.threat import per_row, unit_length

#: With early stopping, DeepFool follows so many classes after its first step.
_FEW_TARGETS = 2
#: By norm, FMN's first step in ranges of a value, and whether it rescales and does not project.
_FMN = {"linf": (10, False), "l2": (1, True)}
#: C&W checks a run so many times for a gain of this share, and bisects `c` to this ratio of bounds.
_CARLINI_FULL, _CARLINI_EARLY = (10, 1e-4, 1.0), (50, 2e-3, 0.7)


def _dual(batch: Batch, gradient: Tensor, start: int = 1) -> Tensor:
    """By how much a change of size 1 can lower a linear function with this gradient."""
    return torch.linalg.vector_norm(gradient.flatten(start), batch.threat.dual, dim=-1)


class _First(NormTracker):
    """Keeps a row's first example, even if the row stays in the batch for a few more steps."""

    def value(self, batch: Batch) -> Tensor:
        return super().value(batch).masked_fill(self.values[batch.indices].isfinite(), torch.inf)

    def done(self, batch: Batch) -> Tensor:
        return batch.best.isfinite()


@attack("min_norm", norms=("l2", "linf"), instead="fmn")
def deepfool(
    problem: Problem, *, steps: int = 50, overshoot: float = 0.02, candidates: int = 10
) -> Tensor:
    """Step to the nearest boundary of the linearised model, `δ ← δ − m_k ∇m_k / ‖∇m_k‖²`.

    `k` has the least `m_k / ‖∇m_k‖` among the `candidates` highest classes. Values at an end of
    their range are left out of a gradient that pushes them past it. Each step, and not their sum,
    is lengthened by `overshoot`.
    Moosavi-Dezfooli, Fawzi and Frossard, "DeepFool: a simple and accurate method to fool deep
    neural networks", 2016.
    """
    steps = typed.whole("--steps", steps, 1)

    def move(batch: Batch, _: int) -> Tensor:
        threat, points = batch.threat, batch.points[:, None]
        huge = torch.finfo(points.dtype).max
        room = ((points - end).sign_().mul_(huge) for end in threat.bounds[::-1])
        slopes = threat.apply_mask(batch.gradient).clamp_(*room)
        margins = batch.margins.gather(1, batch.targets) + 2 * engine.noise
        distances = (margins.abs() / _dual(batch, slopes, 2)).nan_to_num(torch.inf, torch.inf)
        distance, pick = distances.min(1)
        if problem.early_stop:  # the far boundaries do not come into it again
            few = distances.topk(min(_FEW_TARGETS, distances.shape[1]), largest=False).indices
            batch.targets = batch.targets.gather(1, few)
        least = 1e-6 * (threat.high - threat.low)
        lengths = (distance.nan_to_num(posinf=0.0) + least) * (1 + overshoot)
        slope = slopes[torch.arange(len(batch)), pick]
        return threat.unprojected_step(batch.points, slope, -lengths).clamp_(*threat.bounds)

    def work(batch: Batch) -> Tensor:
        margins = engine.margins(batch.x, batch.y)
        count = min(max(1, candidates - 1), max(1, int(margins.isfinite().sum(1).max())))
        batch.targets = margins.topk(count, largest=False).indices
        tracker = _First(batch, engine.noise)
        batch.keep((margins.amin(1) >= -engine.noise).nonzero()[:, 0])
        rule, left = checked(problem.name, engine, partial(move, batch)), steps
        while left and len(batch):
            # A run ends with a forward pass, which spares a fooled row its many backward ones.
            run = 1 if batch.targets.shape[1] > _FEW_TARGETS else left
            descend(engine, batch, run, rule, tracker)
            left -= run
        return tracker.points

    engine = problem.engine(30)
    return nearest(problem, work)


@dataclass
class _CarliniState:
    """The paper's `w`, shaped like the inputs; each row's `c`; its objective at the last check."""

    w: Tensor
    weights: Tensor
    objective: Tensor


class _Plateau(NormTracker):
    """Stops a row whose objective has fallen by less than a `share` in `every` steps."""

    def __init__(
        self, batch: Batch, noise: float, state: _CarliniState, every: int, share: float
    ) -> None:
        super().__init__(batch, noise)
        self.state, self._every, self._share = batch.attach(state), every, share

    def margin(self, batch: Batch) -> Tensor:
        return batch.margins[:, -1]

    def done(self, batch: Batch) -> Tensor | None:
        if self.steps % self._every:
            return None
        state, before = self.state, self.state.objective
        state.objective = self.last.sizes.square() + state.weights * self.margin(batch).relu()
        return state.objective > (1 - self._share) * before


@attack("min_norm", norms=("l2",), aliases=("cw", "c&w", "cw_l2"), instead="fmn")
def carlini_wagner(
    problem: Problem, *, steps: int = 10_000, step_size: float = 0.01, searches: int = 9,
    constant: float = 1e-3, loss: Loss | None = None,
) -> Tensor:  # fmt: skip
    """Minimise `‖δ‖² + c · max(m, 0)` with Adam, over `w` where `x + δ = (tanh w + 1) / 2`.

    `c` starts at `constant`, grows tenfold until an example is found, and is then bisected, for
    `searches` runs in all. A run ends when its objective stops falling. The confidence κ is 0.
    At the default `step_size`, a value needs some 700 steps to leave an end of its range.
    Carlini and Wagner, "Towards evaluating the robustness of neural networks", 2017.
    """
    steps, rate = typed.whole("--steps", steps, 1), typed.radius(step_size, "--step-size")

    def move(batch: Batch, found: _Plateau, adam: Adam, step: int) -> Tensor:
        threat, state, (low, high) = batch.threat, found.state, batch.threat.bounds
        pull = per_row(state.weights * ~found.last.fooled, batch.x)
        slope = batch.gradient.mul_(pull).add_(batch.points - batch.x, alpha=2)
        slope = threat.apply_mask(slope.mul_(batch.points - low).mul_(high - batch.points))
        state.w.sub_(adam.direction(slope, step, floor=1e-12), alpha=rate)
        points = (2 * state.w).sigmoid_().mul_(high - low).add_(low)
        return points if threat.mask is None else batch.x + threat.apply_mask(points - batch.x)

    def work(whole: Batch) -> Tensor:
        threat, x, y, early_stop = whole.threat, whole.x, whole.y, problem.early_stop
        w = ((x - threat.low) / (threat.high - threat.low)).logit(1e-6) / 2
        best, sizes = x.clone(), torch.full_like(whole.radii, torch.inf).to(x)
        weights = torch.full_like(sizes, constant)
        lower, upper = torch.zeros_like(sizes), sizes.clone()
        enough = problem.threat.eps if early_stop and problem.has_radius else 0.0
        checks, share, width = _CARLINI_EARLY if early_stop else _CARLINI_FULL
        for _ in range(typed.whole("searches", searches, 1)):
            going = ((sizes > enough) & (lower < upper * width)).nonzero()[:, 0]
            if not len(going):
                break
            batch, c = Batch(threat, x[going], y[going]), weights[going]
            state = _CarliniState(w[going], c, torch.full_like(c, torch.inf))
            found = _Plateau(batch, engine.noise, state, max(1, steps // checks), share)
            rule = checked(problem.name, engine, partial(move, batch, found, batch.attach(Adam())))
            points = descend(engine, batch, steps, rule, found)
            better, fooled = found.values < sizes[going], found.values.isfinite()
            best[going[better]], sizes[going[better]] = points[better], found.values[better]
            upper[going[fooled]], lower[going[~fooled]] = c[fooled], c[~fooled]
            weights = torch.where(upper.isfinite(), (lower + upper) / 2, 10 * weights)
        return best

    if loss is None:
        engine = problem.engine(2 * steps).pursuing(Losses(problem.goal.nearest))
    else:
        engine = pursuing_own(problem, loss)
    return nearest(problem, work)


def _rescaled(batch: Batch, points: Tensor) -> Tensor:
    """Each change scaled to its row's radius, and then cut to the range."""
    change = points.sub_(batch.x)
    scale = batch.radii / batch.threat.norm(change).clamp_(min=1e-30)
    return batch.x.addcmul(change, per_row(scale, change)).clamp_(*batch.threat.bounds)


@attack("min_norm", norms=("l2",), instead="fmn")
def ddn(
    problem: Problem, *, steps: int = 100, gamma: float = 0.05, loss: Loss | None = None
) -> Tensor:
    """Decoupled direction and norm: `δ ← δ + α ∇L / ‖∇L‖`, then `δ ← r δ / ‖δ‖`.

    `r` starts at 1, and is multiplied by `1 − gamma` after an example and `1 + gamma` otherwise.
    `α` falls from 1 to 0.01 on a cosine. Both are in widths of the range.
    Rony et al., "Decoupling direction and norm for efficient gradient-based L2 adversarial attacks
    and defenses", 2019.
    """

    def init(batch: Batch, run: Annealer) -> Rule:
        span = batch.threat.high - batch.threat.low
        batch.radii = batch.x.new_full((len(batch),), span)

        def move(_: int) -> Tensor:
            lengths = run.cosine(-span, -0.01 * span)
            batch.radii = batch.radii * torch.where(run.last.fooled, 1 - gamma, 1 + gamma)
            return _rescaled(
                batch, batch.threat.unprojected_step(batch.points, batch.gradient, lengths)
            )

        return move

    return minimise(problem, steps, init, loss, problem.goal.loss)


@attack("min_norm", default_norm="l2")
def fmn(
    problem: Problem, *, steps: int = 100, step_size: float | None = None, gamma: float = 0.05,
    loss: Loss | None = None,
) -> Tensor:  # fmt: skip
    """Fast minimum norm: `δ ← P_r(δ − α ∇m / ‖∇m‖₂)`, in any norm.

    Until there is an example, `r = ‖δ‖ + m / ‖∇m‖_dual`. From then on `r` is multiplied by `1 − γ`
    after an example and by `1 + γ` otherwise. On a cosine, `γ` falls to 0.001 and `α` to a
    hundredth of `step_size`, which is by default 1, or 10 under L∞, in widths of the range.
    Under L2 a short change is lengthened to `r`, as in Rony's library, to get off flat ground.
    Pintor, Roli, Brendel and Biggio, "Fast minimum-norm adversarial attacks through adaptive norm
    constraints", 2021.
    """

    def init(batch: Batch, run: Annealer) -> Rule:
        batch.radii = torch.zeros_like(batch.radii).to(batch.x)
        return partial(move, batch, run)

    def move(batch: Batch, run: Annealer, _: int) -> Tensor:
        threat, radii, shift = batch.threat, batch.radii, run.cosine(gamma, 0.001)
        gradient = threat.apply_mask(batch.gradient)
        if threat.whole:
            shift = (radii * shift).floor_().clamp_(min=1)
            first = radii + shift
        else:
            shift = radii * shift
            left = (batch.margins[:, -1] / _dual(batch, gradient)).nan_to_num_(0.0, 0.0)
            first = torch.maximum(run.last.sizes + left, radii + shift)
        grown = torch.where(batch.best.isfinite(), radii + shift, first)
        shrunk = torch.minimum(radii - shift, batch.best)
        batch.radii = torch.where(run.last.fooled, shrunk, grown).clamp_(0, threat.eps)
        rate = per_row(run.cosine(longest, longest / 100), batch.x)
        points = batch.points.addcmul(unit_length(gradient), rate, value=-1)
        return _rescaled(batch, points) if rescales else batch.project(points)

    threat = problem.threat
    first_step, rescales = _FMN.get(threat.name, (1, False))
    usual = first_step * (threat.high - threat.low)
    longest = usual if step_size is None else typed.radius(step_size, "--step-size")
    return minimise(problem, steps, init, loss)


@attack("min_norm", default_norm="l2")
def smallest(problem: Problem, *, effort: schedule.EffortName = "standard") -> Tensor:
    """Feint's own search for the smallest change, in any norm. It is the strongest here.

    The nearest classes are attacked on the audit's smoothed gradients, while each radius moves to
    `r · m(x) / (m(x) − m(x + δ))`. `effort` is `"quick"`, `"standard"` or `"thorough"`.
    """
    stages = schedule.effort(effort).stages
    runtime, x, y, threat = problem.runtime, problem.x, problem.y, problem.unbounded
    if runtime.model.returns_labels:
        raise no_gradients("smallest", labels_only=True)
    if "guess" not in problem.kept:
        problem.kept["guess"] = prepare(runtime, threat, x, y, problem.fast)
    if problem.prepare_only:
        return x
    examples = SmallestExamples(runtime, threat, x, y, problem.generator)
    examples.search(examples.open.nonzero()[:, 0], problem.kept["guess"], stages)
    return problem.within(examples.points)
