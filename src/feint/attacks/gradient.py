"""White-box methods that work within a radius.

Below, `L` is the cross-entropy of the true class, or minus that of the target; `P` projects into
the threat; and `unit` is the sign under L∞, and division by the Euclidean length otherwise.

`loss(outputs, labels)` takes the place of `L`, with one value for each input. With a target, it
gets the targets and is lowered. Under `tolerance`, `L` is one output or minus it: a run is made for
each of the two that the linearised model moves furthest.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from feint import parsing as typed
from feint.attacks.problem import Problem
from feint.attacks.registry import Radius, attack
from feint.attacks.runner import within_radius
from feint.engine.engine import Engine
from feint.goals import Loss
from feint.search.batch import Batch
from feint.search.loop import Rule
from feint.threats.threat import per_row

DENSE = ("linf", "l2", "l1")
#: By default, the steps of `bim` and `pgd` add up to so many radii.
_PATH = 2.5


def projected_step(batch: Batch, direction: Tensor, lengths: Tensor) -> Tensor:
    return batch.project(batch.threat.unprojected_step(batch.points, direction, lengths))


@dataclass(init=False)
class Momentum:
    """The running sum of gradients, each of L1 norm 1, shaped like the inputs."""

    velocity: Tensor

    def direction(self, gradient: Tensor, step: int, decay: float = 1.0) -> Tensor:
        """The direction of a step. `gradient` is overwritten."""
        total = gradient.flatten(1).abs().sum(1).clamp_(min=1e-30)
        share = gradient.div_(per_row(total, gradient))
        self.velocity = share.add_(self.velocity, alpha=decay) if step else share
        return self.velocity.clone()


@dataclass
class _Step:
    #: Minus each row's step size.
    lengths: Tensor


def _fixed_step(
    batch: Batch, step_size: Radius | None, share: float, decay: float | None = None
) -> Rule:
    """Steps of `step_size`, or else of a `share` of the radius; with momentum if it has `decay`."""
    given = None if step_size is None else typed.radius(step_size, "--step-size")
    sizes = batch.radii * share if given is None else torch.full_like(batch.radii, given)
    state, momentum = batch.attach(_Step(-sizes.to(batch.x.dtype))), batch.attach(Momentum())

    def move(step: int) -> Tensor:
        slope = batch.gradient if decay is None else momentum.direction(batch.gradient, step, decay)
        return projected_step(batch, slope, state.lengths)

    return move


@attack("within_radius", norms=DENSE)
def fgsm(problem: Problem, *, loss: Loss | None = None) -> Tensor:
    """The fast gradient sign method: `P(x + eps · unit(∇L))`.

    Goodfellow, Shlens and Szegedy, "Explaining and harnessing adversarial examples", 2015.
    """
    return within_radius(problem, 1, lambda batch, _: _fixed_step(batch, None, 1), loss, exact=True)


@attack("within_radius", norms=DENSE)
def bim(
    problem: Problem, *, steps: int = 10, step_size: Radius | None = None, loss: Loss | None = None
) -> Tensor:
    """The basic iterative method: `x' ← P(x' + step_size · unit(∇L))`, from `x`.

    `step_size` is `2.5 · eps / steps` by default.
    Kurakin, Goodfellow and Bengio, "Adversarial examples in the physical world", 2017.
    """
    share = _PATH / typed.whole("--steps", steps, 1)
    return within_radius(
        problem, steps, lambda batch, _: _fixed_step(batch, step_size, share), loss, exact=True
    )


@attack("within_radius", norms=DENSE)
def pgd(
    problem: Problem, *, steps: int = 40, step_size: Radius | None = None, loss: Loss | None = None
) -> Tensor:
    """Projected gradient descent: `bim` from a random point of the threat.

    Madry et al., "Towards deep learning models resistant to adversarial attacks", 2018.
    """

    def init(batch: Batch, _: Engine) -> Rule:
        batch.points = batch.threat.sample(batch.x, problem.generator)
        return _fixed_step(batch, step_size, _PATH / steps)

    return within_radius(problem, steps, init, loss)


@attack("within_radius", norms=DENSE, aliases=("mi_fgsm", "momentum"))
def mifgsm(
    problem: Problem, *, steps: int = 10, step_size: Radius | None = None, decay: float = 1.0,
    loss: Loss | None = None,
) -> Tensor:  # fmt: skip
    """Momentum: `g ← decay · g + ∇L / ‖∇L‖₁`, then `x' ← P(x' + step_size · unit(g))`.

    `step_size` is `eps / steps` by default.
    Dong et al., "Boosting adversarial attacks with momentum", 2018.
    """
    return within_radius(
        problem, steps, lambda batch, _: _fixed_step(batch, step_size, 1 / steps, decay), loss
    )
