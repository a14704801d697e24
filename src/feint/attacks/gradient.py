"""White-box methods that work within a radius.

Below, `L` is the cross-entropy of the true class, or minus that of the target; `P` projects into
the threat; and `unit` is the sign under L∞, and division by the Euclidean length otherwise.

`loss(outputs, labels)` takes the place of `L`, with one value for each input. With a target, it
gets the targets and is lowered. Under `tolerance`, `L` is one output or minus it: a run is made for
each of the two that the linearised model moves furthest.
"""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor

from feint import parsing as typed
from feint.attacks.problem import Limits, Options, begin
from feint.attacks.runner import within_radius
from feint.engine.engine import Engine
from feint.goals import Loss
from feint.search.batch import Batch
from feint.search.loop import Rule
from feint.threats.threat import per_row

Radius = float | str
DENSE = ("linf", "l2", "l1")


def projected_step(rows: Batch, direction: Tensor, lengths: Tensor) -> Tensor:
    return rows.project(rows.threat.unprojected_step(rows.points, direction, lengths))


def _lengths(rows: Batch, step_size: Radius | None, share: float) -> Tensor:
    """Minus the given step size, or else minus a share of the radius."""
    if "lengths" not in vars(rows):
        given = None if step_size is None else typed.radius(step_size, "--step-size")
        lengths = rows.radii * share if given is None else torch.full_like(rows.radii, given)
        rows.lengths = -lengths.to(rows.x.dtype)
    return rows.lengths


def _plain(step_size: Radius | None, share: float) -> Rule:
    return lambda rows, _: projected_step(rows, rows.gradient, _lengths(rows, step_size, share))


def fgsm(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "linf", loss: Loss | None = None, **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """The fast gradient sign method: `P(x + eps · unit(∇L))`.

    Goodfellow, Shlens and Szegedy, "Explaining and harnessing adversarial examples", 2015.
    """
    with begin(Limits("fgsm", norms=DENSE), model, x, y, eps, norm, options) as problem:
        return within_radius("fgsm", problem, 1, _plain(None, 1), loss, exact=True)


def bim(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "linf", steps: int = 10, step_size: Radius | None = None,
    loss: Loss | None = None, **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """The basic iterative method: `x' ← P(x' + step_size · unit(∇L))`, from `x`.

    `step_size` is `2.5 · eps / steps` by default.
    Kurakin, Goodfellow and Bengio, "Adversarial examples in the physical world", 2017.
    """
    with begin(Limits("bim", norms=DENSE), model, x, y, eps, norm, options) as problem:
        move = _plain(step_size, 2.5 / typed.whole("--steps", steps, 1))
        return within_radius("bim", problem, steps, move, loss, exact=True)


def pgd(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "linf", steps: int = 40, step_size: Radius | None = None,
    loss: Loss | None = None, **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """Projected gradient descent: `bim` from a random point of the threat.

    Madry et al., "Towards deep learning models resistant to adversarial attacks", 2018.
    """

    def start(rows: Batch, _: Engine) -> None:
        rows.points = rows.threat.sample(rows.x, problem.generator)

    with begin(Limits("pgd", norms=DENSE), model, x, y, eps, norm, options) as problem:
        move = _plain(step_size, 2.5 / typed.whole("--steps", steps, 1))
        return within_radius("pgd", problem, steps, move, loss, start)


def momentum(rows: Batch, step: int, decay: float = 1.0) -> Tensor:
    """The direction of a step of `mifgsm`."""
    total = rows.gradient.flatten(1).abs().sum(1).clamp_(min=1e-30)
    share = rows.gradient.div_(per_row(total, rows.x))
    rows.velocity = share.add_(rows.velocity, alpha=decay) if step else share
    return rows.velocity.clone()


def mifgsm(
    model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
    norm: str = "linf", steps: int = 10, step_size: Radius | None = None, decay: float = 1.0,
    loss: Loss | None = None, **options: Unpack[Options],
) -> Tensor:  # fmt: skip
    """Momentum: `g ← decay · g + ∇L / ‖∇L‖₁`, then `x' ← P(x' + step_size · unit(g))`.

    `step_size` is `eps / steps` by default.
    Dong et al., "Boosting adversarial attacks with momentum", 2018.
    """

    def move(rows: Batch, step: int) -> Tensor:
        return projected_step(
            rows, momentum(rows, step, decay), _lengths(rows, step_size, 1 / steps)
        )

    with begin(Limits("mifgsm", norms=DENSE), model, x, y, eps, norm, options) as problem:
        return within_radius("mifgsm", problem, steps, move, loss)
