"""The losses of adversarial training, on the audit's own descent."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint import parsing
from feint.engine.engine import Engine
from feint.errors import FeintError
from feint.goals import Loss, Losses, Untargeted
from feint.models.calling import probe_model
from feint.models.model import Model, wrap_module
from feint.search.batch import Batch
from feint.search.loop import descend
from feint.search.steps.pgd import Descent, StepPlan
from feint.threats.lp import make_threat
from feint.threats.threat import Threat

#: Each recipe's steps of descent for a batch. `provable` follows bounds, and makes no attack.
RECIPES = {"fast": 1, "pgd": 3, "trades": 3, "provable": 0}
#: TRADES' weight on the divergence. Its authors advise 1 to 10.
_BETA = 3.0
#: The size of a single step from a random start.
_FRESH_STRIDE = 0.625


def recipe_steps(recipe: str) -> int:
    if recipe not in RECIPES:
        raise FeintError(f"--recipe {recipe} is unknown; choose one of {', '.join(RECIPES)}.")
    return RECIPES[recipe]


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Attacks see the model as it will be deployed, and leave its running statistics alone."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def _divergence(scores: Tensor, clean: Tensor) -> Tensor:
    """Each input's divergence from the log-probabilities `clean`."""
    return F.kl_div(scores.log_softmax(1), clean, reduction="none", log_target=True).sum(1)


def worst_points(
    model: Model, recipe: str, threat: Threat, x: Tensor, y: Tensor, start: Tensor, steps: int,
    stride: float,
) -> Tensor:  # fmt: skip
    """Where a few steps from `start` lead.

    They follow the true gradient: a model that is trained on the smoothed one learns to mislead it.
    """
    with evaluating(model.module):
        loss: Loss = Untargeted().loss
        if recipe == "trades":
            with torch.no_grad():
                y, loss = model(x).log_softmax(1), lambda scores, clean: -_divergence(scores, clean)
            torch.clear_autocast_cache()  # older versions keep weights there with no gradient
        batch = Batch(threat, x, y, points=start)
        move, _ = Descent("training", steps, (StepPlan(stride=stride, power=0.5),)).rules(batch)
        return descend(Engine(model, Losses(loss)), batch, steps, move)


def attacked_afresh(
    model: Model, recipe: str, threat: Threat, x: Tensor, y: Tensor, steps: int,
    generator: torch.Generator,
) -> Tensor:  # fmt: skip
    """`worst_points` from a random start."""
    start, stride = threat.sample(x, generator), _FRESH_STRIDE / math.sqrt(steps)
    return worst_points(model, recipe, threat, x, y, start, steps, stride)


def training_loss(
    model: Model, recipe: str, x: Tensor, worst: Tensor, y: Tensor, beta: float = _BETA
) -> tuple[Tensor, Tensor]:
    """The loss, and the scores at the worst points."""
    if recipe != "trades":
        scores = model(worst)
        return F.cross_entropy(scores, y), scores
    clean, scores = model(torch.cat([x, worst])).chunk(2)
    return F.cross_entropy(clean, y) + beta * _divergence(
        scores, clean.log_softmax(1)
    ).mean(), scores


def adversarial_loss(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    eps: float | str,
    *,
    norm: str = "linf",
    recipe: str = "pgd",
    steps: int | None = None,
    beta: float = _BETA,
    input_range: tuple[float, float] = (0.0, 1.0),
) -> Tensor:
    """A batch's loss under attack, for your own training loop. Call `backward` on it.

    `"pgd"` is the cross-entropy at the worst point found (Madry et al., 2018), and `"fast"` the
    same after one step from a random start (Wong, Rice and Kolter, 2020). `"trades"` is the clean
    cross-entropy plus `beta` times the worst divergence found (Zhang et al., 2019). The starts come
    from PyTorch's global generator, as dropout does.
    """
    if not recipe_steps(recipe):
        raise FeintError(f'The recipe "{recipe}" needs a warm-up; give it to feint.harden.')
    steps = parsing.whole("steps", steps or recipe_steps(recipe), 1)
    threat = make_threat(norm, parsing.radius(eps), input_range)
    threat.check_radius(x.shape[1:])
    if x.min() < threat.low or x.max() > threat.high:
        raise FeintError(
            f"The inputs lie outside {threat.low:g} to {threat.high:g}; normalise inside the "
            "model, or give input_range."
        )
    generator = torch.Generator(x.device).manual_seed(int(torch.randint(2**62, ())))
    with wrap_module(model, x.device) as wrapped:
        wrapped, x = probe_model(wrapped, x[:2].detach()), x.detach()
        worst = attacked_afresh(wrapped, recipe, threat, x, y, steps, generator)
    return training_loss(wrapped, recipe, x, worst, y, parsing.positive("beta", beta))[0]
