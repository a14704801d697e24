"""White-box methods that look for the smallest change.

Each ends with a short line search back towards the input, and returns the input itself where it
found no example, or none within `eps` if that is given. `m` is the margin, and `δ` the change.
Where a method takes `loss`, as those of `bounded` do, it steps along that in place of `m` or `L`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor

from feint import parsing as typed
from feint.attacks.gradient import Radius
from feint.attacks.objectives import pursuing_own
from feint.attacks.problem import Limits, Options, begin, no_gradients
from feint.attacks.runner import adam, checked, cosine, minimise, nearest
from feint.goals import Loss, Losses
from feint.search import schedule
from feint.search.batch import Batch
from feint.search.loop import descend
from feint.search.smallest_change import Record
from feint.search.steps.min_norm import Smallest
from feint.search.typical_radius import prepare
from feint.threats.threat import per_row, unit_length

_DUAL = {"linf": 1, "l2": 2, "l1": torch.inf}


def _dual(rows: Batch, gradient: Tensor, start: int = 1) -> Tensor:
    """By how much a change of size 1 can lower a linear function with this gradient."""
    return torch.linalg.vector_norm(gradient.flatten(start), _DUAL[rows.threat.name], dim=-1)


class _First(Smallest):
    """Keeps a row's first example, even if the row stays in the batch for a few more steps."""

    def value(self, rows: Batch) -> Tensor:
        return super().value(rows).masked_fill(self.values[rows.places].isfinite(), torch.inf)

    def done(self, rows: Batch) -> Tensor:
        return rows.best.isfinite()


def deepfool(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "l2", steps: int = 50, overshoot: float = 0.02, candidates: int = 10,
    **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """Step to the nearest boundary of the linearised model, `δ ← δ − m_k ∇m_k / ‖∇m_k‖²`.

    `k` has the least `m_k / ‖∇m_k‖` among the `candidates` highest classes. Values at an end of
    their range are left out of a gradient that pushes them past it. Each step, and not their sum,
    is lengthened by `overshoot`.
    Moosavi-Dezfooli, Fawzi and Frossard, "DeepFool: a simple and accurate method to fool deep
    neural networks", 2016.
    """
    limits = Limits("deepfool", norms=("l2", "linf"), bounded=False, instead="fmn")
    steps = typed.whole("--steps", steps, 1)

    def move(rows: Batch, step: int) -> Tensor:
        threat, points = rows.threat, rows.points[:, None]
        room = (
            (points - end).sign_().mul_(torch.finfo(points.dtype).max)
            for end in threat.bounds[::-1]
        )
        slopes = threat.apply_mask(rows.gradient).clamp_(*room)
        margins = rows.margins.gather(1, rows.targets) + 2 * engine.noise
        distances = (margins.abs() / _dual(rows, slopes, 2)).nan_to_num(torch.inf, torch.inf)
        distance, pick = distances.min(1)
        if problem.early_stop:  # the far boundaries do not come into it again
            few = distances.topk(min(2, distances.shape[1]), largest=False).indices
            rows.targets = rows.targets.gather(1, few)
        lengths = (distance.nan_to_num(posinf=0.0) + 1e-6 * (threat.high - threat.low)) * (
            1 + overshoot
        )
        slope = slopes[torch.arange(len(rows)), pick]
        return threat.unprojected_step(rows.points, slope, -lengths).clamp_(*threat.bounds)

    def work(rows: Batch) -> Tensor:
        margins = engine.margins(rows.x, rows.y)
        count = min(max(1, candidates - 1), max(1, int(margins.isfinite().sum(1).max())))
        rows.targets = margins.topk(count, largest=False).indices
        watcher = _First(rows, engine.noise)
        rows.keep((margins.amin(1) >= -engine.noise).nonzero()[:, 0])
        if not len(rows):
            return watcher.points
        return descend(engine, rows, steps, checked("deepfool", engine, move), watcher)

    with begin(limits, model, x, y, eps, norm, options) as problem:
        engine = problem.engine(30)
        return nearest(problem, work)


class _Settling(Smallest):
    """Stops a row whose objective has fallen by less than a share in so many steps."""

    def __init__(self, rows: Batch, noise: float, every: int, share: float) -> None:
        super().__init__(rows, noise)
        self._every, self._share = every, share
        rows.objective = torch.full_like(self.values, torch.inf)

    def margin(self, rows: Batch) -> Tensor:
        return rows.margins[:, -1]

    def done(self, rows: Batch) -> Tensor | None:
        if self.steps % self._every:
            return None
        before = rows.objective
        rows.objective = rows.sizes.square() + rows.weights * self.margin(rows).relu()
        return rows.objective > (1 - self._share) * before


def carlini_wagner(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "l2", steps: int = 10_000, step_size: float = 0.01, searches: int = 9,
    constant: float = 1e-3, loss: Loss | None = None, **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """Minimise `‖δ‖² + c · max(m, 0)` with Adam, over `w` where `x + δ = (tanh w + 1) / 2`.

    `c` starts at `constant`, grows tenfold until an example is found, and is then bisected, for
    `searches` runs in all. A run ends when its objective stops falling. The confidence κ is 0.
    At the default `step_size`, a value needs some 700 steps to leave an end of its range.
    Carlini and Wagner, "Towards evaluating the robustness of neural networks", 2017.
    """
    limits = Limits("carlini_wagner", norms=("l2",), bounded=False, instead="fmn")
    steps, rate = typed.whole("--steps", steps, 1), typed.radius(step_size, "--step-size")

    def move(rows: Batch, step: int) -> Tensor:
        threat = rows.threat
        pull = per_row(rows.weights * ~rows.fooled, rows.x)
        slope = rows.gradient.mul_(pull).add_(rows.points - rows.x, alpha=2)
        slope = threat.apply_mask(
            slope.mul_(rows.points - threat.low).mul_(threat.high - rows.points)
        )
        rows.w.sub_(adam(rows, slope, step, floor=1e-12), alpha=rate)
        return squashed(rows)

    def squashed(rows: Batch) -> Tensor:
        low, high = rows.threat.bounds
        points = (2 * rows.w).sigmoid_().mul_(high - low).add_(low)
        return rows.x + rows.threat.apply_mask(points - rows.x) if masked else points

    def work(all_rows: Batch) -> Tensor:
        threat, x, y, hasty = all_rows.threat, all_rows.x, all_rows.y, problem.early_stop
        w = ((x - threat.low) / (threat.high - threat.low)).logit(1e-6) / 2
        best, sizes = x.clone(), torch.full_like(all_rows.radii, torch.inf).to(x)
        weights, lower, upper = (
            torch.full_like(sizes, constant),
            torch.zeros_like(sizes),
            sizes.clone(),
        )
        enough = problem.threat.eps if hasty and problem.has_radius else 0.0
        for _ in range(typed.whole("searches", searches, 1)):
            going = ((sizes > enough) & (lower < upper * (0.7 if hasty else 1))).nonzero()[:, 0]
            if not len(going):
                break
            rows = Batch(threat, x[going], y[going], w=w[going], weights=weights[going])
            every, share = (max(1, steps // 50), 2e-3) if hasty else (max(1, steps // 10), 1e-4)
            found = _Settling(rows, engine.noise, every, share)
            points = descend(engine, rows, steps, checked(limits.name, engine, move), found)
            better, fooled = found.values < sizes[going], found.values.isfinite()
            best[going[better]], sizes[going[better]] = points[better], found.values[better]
            upper[going[fooled]], lower[going[~fooled]] = (
                weights[going[fooled]],
                weights[going[~fooled]],
            )
            weights = torch.where(upper.isfinite(), (lower + upper) / 2, 10 * weights)
        return best

    with begin(limits, model, x, y, eps, norm, options) as problem:
        if loss is None:
            engine = problem.engine(2 * steps).pursuing(Losses(problem.goal.nearest))
        else:
            engine = pursuing_own(problem, loss)
        masked = problem.threat.mask is not None
        return nearest(problem, work)


def _rescaled(rows: Batch, points: Tensor, factors: Callable[[Tensor], Tensor]) -> Tensor:
    """Each change times a factor that depends on its size, and then cut to the range."""
    change = points.sub_(rows.x)
    scale = factors(rows.threat.norm(change).clamp_(min=1e-30))
    return rows.x.addcmul(change, per_row(scale, change)).clamp_(*rows.threat.bounds)


def ddn(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "l2", steps: int = 100, gamma: float = 0.05, loss: Loss | None = None,
    **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """Decoupled direction and norm: `δ ← δ + α ∇L / ‖∇L‖`, then `δ ← r δ / ‖δ‖`.

    `r` starts at 1, and is multiplied by `1 − gamma` after an example and `1 + gamma` otherwise.
    `α` falls from 1 to 0.01 on a cosine. Both are in widths of the range.
    Rony et al., "Decoupling direction and norm for efficient gradient-based L2 adversarial attacks
    and defenses", 2019.
    """

    def start(rows: Batch) -> None:
        rows.length = rows.x.new_full((len(rows),), rows.threat.high - rows.threat.low)

    def move(rows: Batch, _: int) -> Tensor:
        threat = rows.threat
        rate = cosine(1, 0.01, rows.clock) * (threat.high - threat.low)
        points = threat.unprojected_step(rows.points, rows.gradient, -rate)
        rows.length = rows.length * torch.where(rows.fooled, 1 - gamma, 1 + gamma)
        return _rescaled(rows, points, lambda sizes: rows.length / sizes)

    limits = Limits("ddn", norms=("l2",), bounded=False, instead="fmn")
    with begin(limits, model, x, y, eps, norm, options) as problem:
        return minimise("ddn", problem, steps, move, loss, start, problem.goal.loss)


def fmn(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "l2", steps: int = 100, step_size: float | None = None, gamma: float = 0.05,
    loss: Loss | None = None, **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """Fast minimum norm: `δ ← P_r(δ − α ∇m / ‖∇m‖₂)`, in any norm.

    Until there is an example, `r = ‖δ‖ + m / ‖∇m‖_dual`. From then on `r` is multiplied by `1 − γ`
    after an example and by `1 + γ` otherwise. On a cosine, `γ` falls to 0.001 and `α` to a
    hundredth of `step_size`, which is by default 1, or 10 under L∞, in widths of the range.
    Under L2 a short change is lengthened to `r`, as in Rony's library, to get off flat ground.
    Pintor, Roli, Brendel and Biggio, "Fast minimum-norm adversarial attacks through adaptive norm
    constraints", 2021.
    """

    def start(rows: Batch) -> None:
        rows.radii = torch.zeros_like(rows.radii).to(rows.x)

    def move(rows: Batch, _: int) -> Tensor:
        threat, radii, shift = rows.threat, rows.radii, cosine(gamma, 0.001, rows.clock)
        gradient = threat.apply_mask(rows.gradient)
        if threat.whole:
            shift = (radii * shift).floor_().clamp_(min=1)
            first = radii + shift
        else:
            shift = radii * shift
            left = (rows.margins[:, -1] / _dual(rows, gradient)).nan_to_num_(0.0, 0.0)
            first = torch.maximum(rows.sizes + left, radii + shift)
        grown = torch.where(rows.best.isfinite(), radii + shift, first)
        shrunk = torch.minimum(radii - shift, rows.best)
        rows.radii = torch.where(rows.fooled, shrunk, grown).clamp_(0, threat.eps)
        rate = per_row(cosine(longest, longest / 100, rows.clock), rows.x)
        points = rows.points.addcmul(unit_length(gradient), rate, value=-1)
        if threat.name != "l2":
            return rows.project(points)
        return _rescaled(rows, points, lambda sizes: rows.radii / sizes)

    with begin(Limits("fmn", bounded=False), model, x, y, eps, norm, options) as problem:
        threat = problem.threat
        usual = (10 if threat.name == "linf" else 1) * (threat.high - threat.low)
        longest = usual if step_size is None else typed.radius(step_size, "--step-size")
        return minimise("fmn", problem, steps, move, loss, start)


def smallest(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "l2", effort: str = "standard", **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """Feint's own search for the smallest change, in any norm. It is the strongest here.

    The nearest classes race on the audit's smoothed gradients, while each radius moves to
    `r · m(x) / (m(x) − m(x + δ))`. `effort` is `"quick"`, `"standard"` or `"thorough"`.
    """
    stages = schedule.effort(effort).stages
    with begin(Limits("smallest", bounded=False), model, x, y, eps, norm, options) as problem:
        runtime, x, y, threat = problem.runtime, problem.x, problem.y, problem.unbounded
        if runtime.exact.model.gives_labels:
            raise no_gradients("smallest", labels_only=True)
        if "guess" not in problem.kept:
            problem.kept["guess"] = prepare(runtime, threat, x, y, problem.fast)
        if problem.rehearsal:
            return x
        record = Record(runtime, threat, x, y, problem.generator)
        record.search(record.open.nonzero()[:, 0], problem.kept["guess"], stages)
        return problem.within(record.points)
