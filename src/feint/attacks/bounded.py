"""White-box methods that work within a radius.

Below, `L` is the cross-entropy of the true class, or minus that of the target; `P` projects into
the threat; and `unit` is the sign under L∞, and division by the Euclidean length otherwise.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, Unpack

import torch
from torch import Tensor

from feint.attacks.running import within_radius
from feint.attacks.setting import Limits, Options, Setting, begin
from feint.core import options as typed
from feint.core.errors import FeintError
from feint.core.goal import Loss
from feint.core.threat import per_row
from feint.search.descent import Rule
from feint.search.method import Rows

Radius = float | str
_DENSE = ("linf", "l2", "l1")


def _step(rows: Rows, direction: Tensor, lengths: Tensor) -> Tensor:
    return rows.project(rows.threat.stepped(rows.points, direction, lengths))


def _lengths(rows: Rows, step_size: Radius | None, share: float) -> Tensor:
    """Minus the given step size, or else minus a share of the radius."""
    if "lengths" not in vars(rows):
        given = None if step_size is None else typed.radius(step_size, "--step-size")
        lengths = rows.radii * share if given is None else torch.full_like(rows.radii, given)
        rows.lengths = -lengths.to(rows.x.dtype)
    return rows.lengths


def _plain(step_size: Radius | None, share: float) -> Rule:
    return lambda rows, _: _step(rows, rows.gradient, _lengths(rows, step_size, share))


def _at_random(setting: Setting, rows: Rows) -> None:
    rows.points = rows.threat.draw(rows.x, setting.generator)


def fgsm(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "linf", **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """The fast gradient sign method: `P(x + eps · unit(∇L))`.

    Goodfellow, Shlens and Szegedy, "Explaining and harnessing adversarial examples", 2015.
    """
    with begin(Limits("fgsm", norms=_DENSE), model, x, y, eps, norm, options) as setting:
        return within_radius("fgsm", setting, 1, _plain(None, 1), exact=True)


def bim(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "linf", steps: int = 10, step_size: Radius | None = None,
    **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """The basic iterative method: `x' ← P(x' + step_size · unit(∇L))`, from `x`.

    `step_size` is `2.5 · eps / steps` by default.
    Kurakin, Goodfellow and Bengio, "Adversarial examples in the physical world", 2017.
    """
    with begin(Limits("bim", norms=_DENSE), model, x, y, eps, norm, options) as setting:
        move = _plain(step_size, 2.5 / typed.whole("--steps", steps, 1))
        return within_radius("bim", setting, steps, move, exact=True)


def pgd(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "linf", steps: int = 40, step_size: Radius | None = None,
    **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """Projected gradient descent: `bim` from a random point of the threat.

    Madry et al., "Towards deep learning models resistant to adversarial attacks", 2018.
    """
    with begin(Limits("pgd", norms=_DENSE), model, x, y, eps, norm, options) as setting:
        move = _plain(step_size, 2.5 / typed.whole("--steps", steps, 1))
        return within_radius("pgd", setting, steps, move, lambda rows: _at_random(setting, rows))


def momentum(rows: Rows, step: int, decay: float = 1.0) -> Tensor:
    """The direction of a step of `mifgsm`."""
    total = rows.gradient.flatten(1).abs().sum(1).clamp_(min=1e-30)
    share = rows.gradient.div_(per_row(total, rows.x))
    rows.velocity = share.add_(rows.velocity, alpha=decay) if step else share
    return rows.velocity.clone()


def mifgsm(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "linf", steps: int = 10, step_size: Radius | None = None, decay: float = 1.0,
    **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """Momentum: `g ← decay · g + ∇L / ‖∇L‖₁`, then `x' ← P(x' + step_size · unit(g))`.

    `step_size` is `eps / steps` by default.
    Dong et al., "Boosting adversarial attacks with momentum", 2018.
    """

    def move(rows: Rows, step: int) -> Tensor:
        return _step(rows, momentum(rows, step, decay), _lengths(rows, step_size, 1 / steps))

    with begin(Limits("mifgsm", norms=_DENSE), model, x, y, eps, norm, options) as setting:
        return within_radius("mifgsm", setting, steps, move)


def _checkpoints(steps: int) -> dict[int, int]:
    """The steps at which APGD judges its progress, each with the steps since the last."""
    shares = [0, 22]
    while shares[-1] < 100:
        shares.append(shares[-1] + max(shares[-1] - shares[-2] - 3, 6))
    marks = sorted({math.ceil(share * steps / 100) for share in shares})
    return {now: now - before for before, now in pairwise(marks)}


def _ratio_of_logits(margin: Loss) -> Loss:
    def loss(scores: Tensor, y: Tensor) -> Tensor:
        if scores.shape[1] < 3:
            raise FeintError("The loss dlr needs three classes or more; use the loss ce.")
        top = scores.topk(3).values
        return margin(scores, y) / (top[:, 0] - top[:, 2] + 1e-12)

    return loss


def apgd(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "linf", steps: int = 100, loss: str = "ce", **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """Auto-PGD: `z ← P(x' + η · unit(∇L))`, then `x' ← P(x' + ¾ (z − x') + ¼ (x' − previous))`.

    `η` starts at `2 · eps`. At set checkpoints it halves, and the run goes back to its best point,
    if under ¾ of the steps gained, or if neither `η` nor the best loss changed. `loss` is `"ce"`,
    or `"dlr"`: the margin over the gap between the first and third scores, with a target too.
    Croce and Hein, "Reliable evaluation of adversarial robustness with an ensemble of diverse
    parameter-free attacks", 2020.
    """
    if loss not in ("ce", "dlr"):
        raise FeintError(f"The loss {loss} is unknown; choose ce or dlr.")
    marks = _checkpoints(typed.whole("--steps", steps, 1))

    def start(rows: Rows) -> None:
        _at_random(setting, rows)
        rows.previous, rows.peak, rows.peak_gradient = (rows.points.clone() for _ in range(3))
        rows.lengths, rows.halved = -2 * rows.radii.to(rows.x.dtype), rows.places >= 0
        rows.last = rows.lowest = rows.marked = torch.full_like(rows.radii, torch.inf).to(rows.x)
        rows.gains = torch.zeros_like(rows.places)

    def move(rows: Rows, step: int) -> Tensor:
        now, points, gradient = rows.margins[:, 0], rows.points, rows.gradient
        better = per_row(now < rows.lowest, points)
        rows.peak = points.where(better, rows.peak)
        rows.peak_gradient = gradient.where(better, rows.peak_gradient)
        rows.gains += (now < rows.last) & (step > 0)
        rows.last, rows.lowest = now, torch.minimum(now, rows.lowest)
        if step in marks:
            stuck = ~rows.halved & (rows.lowest >= rows.marked)
            rows.halved = (rows.gains < 0.75 * marks[step]) | stuck
            rows.lengths = rows.lengths / (1 + rows.halved)
            rows.marked, rows.gains = rows.lowest, torch.zeros_like(rows.gains)
            points = rows.points = rows.peak.where(per_row(rows.halved, points), points)
            gradient = rows.peak_gradient.where(per_row(rows.halved, points), gradient)
        ahead = _step(rows, gradient, rows.lengths)
        if step:
            ahead = rows.project(
                ahead.mul_(0.75).add_(points, alpha=0.5).sub_(rows.previous, alpha=0.25)
            )
        rows.previous = points
        return ahead

    with begin(Limits("apgd", norms=_DENSE), model, x, y, eps, norm, options) as setting:
        chosen = _ratio_of_logits(setting.goal.nearest) if loss == "dlr" else None
        return within_radius("apgd", setting, steps, move, start, chosen, keep_best=True)
