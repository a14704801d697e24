"""Attacks that are made on another model, and then tried on this one."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint import parsing as typed
from feint.adam import Adam
from feint.attacks.gradient import Momentum
from feint.attacks.problem import Problem
from feint.attacks.registry import attack
from feint.attacks.runner import checked
from feint.data.shards import as_inputs, as_tensor
from feint.engine.engine import Engine
from feint.errors import FeintError
from feint.goals import Losses, Moved, Targeted, Untargeted
from feint.models.calling import probe_model
from feint.models.load import load_model
from feint.models.model import Model, wrap_module
from feint.search.batch import Batch
from feint.search.loop import descend
from feint.threats.lp import channel_axis

#: A substitute starts from so many inputs, and is trained on so many at once for so many steps.
_SEEDS, _BATCH, _STEPS_A_ROUND = 150, 64, 150


class _Ensemble(nn.Module):
    """The mean of several models' scores."""

    def __init__(self, members: Sequence[Model]) -> None:
        super().__init__()
        self.members = members

    def forward(self, x: Tensor) -> Tensor:
        scores = [member(x) for member in self.members]
        if len({score.shape for score in scores}) > 1:
            raise FeintError("The surrogates differ in their classes; give ones with the model's.")
        return torch.stack(scores).mean(0)


def _transferred(problem: Problem, guide: nn.Module, steps: int) -> Tensor:
    """Momentum descent on the model `guide`, for every step, since deep examples transfer best."""
    x, steps = problem.x, typed.whole("--steps", steps, 1)
    engine = Engine(Model(guide, x.device, x.dtype), Losses(problem.goal.loss))

    def work(batch: Batch) -> Tensor:
        momentum, lengths = batch.attach(Momentum()), batch.threat.strides(batch.radii, 1 / steps)

        def move(step: int) -> Tensor:
            return batch.descended(momentum.direction(batch.gradient, step), lengths)

        return descend(engine, batch, steps, checked("A surrogate", engine, move))

    return problem.each_batch(work)


@attack("within_radius", "transfer")
def transfer(problem: Problem, *, surrogates: Any = None, steps: int = 20) -> Tensor:
    """Attack the mean of the `surrogates`' scores with momentum, and never query the model.

    `surrogates` is one model or several, with the model's inputs and classes.
    Liu, Chen, Liu and Song, "Delving into transferable adversarial examples and black-box
    attacks", 2017.
    """
    given = surrogates if isinstance(surrogates, list | tuple) else [surrogates]
    if not given or given[0] is None:
        raise FeintError("transfer needs --surrogate MODEL; the method surrogate trains its own.")
    with ExitStack() as stack:
        own, quantities = problem.runtime.model, isinstance(problem.goal, Moved)
        if "surrogates" not in problem.kept:
            problem.kept["surrogates"] = [load_model(one, device=own.device) for one in given]
        members = []
        for loaded in problem.kept["surrogates"]:
            wrapped = stack.enter_context(wrap_module(loaded.module, own.device))
            wrapped.normalise = None if loaded.pretrained else own.normalise
            members.append(probe_model(wrapped, problem.x, None, quantities))
        with torch.no_grad():
            width = members[0](problem.x[:1]).shape[1]
        if width != problem.runtime.outputs and not own.returns_labels:
            raise FeintError(
                f"The surrogate has {width} outputs and the model {problem.runtime.outputs}; give "
                "one with the model's classes."
            )
        return _transferred(problem, _Ensemble(members), steps)


class _Substitute(nn.Module):
    """A small network for inputs like `x`: convolutional for pictures."""

    mean: Tensor
    scale: Tensor

    def __init__(self, x: Tensor, classes: int) -> None:
        super().__init__()
        self.axis = channel_axis(x.shape[1:]) + 1 if x.ndim == 4 else None
        self.register_buffer("mean", x.mean() if self.axis else x.mean(0))
        spread = x.std(correction=0) if self.axis else x.std(0, correction=0)
        self.register_buffer("scale", spread.where(spread > 0, 1.0))
        layers: list[nn.Module] = [nn.Flatten()]
        width = x[0].numel()
        if self.axis:
            sides = [min(n, 32) for n in x.movedim(self.axis, 1).shape[2:]]
            layers[:0] = [nn.AdaptiveAvgPool2d((sides[0], sides[1]))] * (max(x.shape[1:]) > 32)
            layers[-1:-1] = [nn.Conv2d(x.shape[self.axis], 16, 5, 2, 2), nn.SiLU()]
            layers[-1:-1] = [nn.Conv2d(16, 32, 5, 2, 2), nn.SiLU()]
            width = 32 * ((sides[0] + 3) // 4) * ((sides[1] + 3) // 4)
        self.layers = nn.Sequential(
            *layers, nn.Linear(width, 128), nn.SiLU(), nn.Linear(128, classes)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) / self.scale
        return self.layers(x.movedim(self.axis, 1) if self.axis else x)


def _substitute(problem: Problem, seeds: Tensor, queries: int) -> nn.Module:
    threat, oracle = problem.threat, problem.runtime.model

    @torch.no_grad()
    def ask(points: Tensor) -> Tensor:
        return problem.runtime.batches.map(points, lambda part: oracle.output(part).argmax(1))

    points = seeds[:queries]
    labels = ask(points)
    classes = max(int(labels.max()), int(problem.y.max()), 1) + 1
    classes = classes if oracle.returns_labels else problem.runtime.outputs
    network = _Substitute(points, classes).to(points)
    optimiser = Adam(network.parameters(), 2e-3)
    engine = Engine(Model(network, points.device, points.dtype), Losses(Untargeted().loss))
    while True:
        with torch.enable_grad():
            for _ in range(_STEPS_A_ROUND):
                drawn = torch.randint(len(points), (_BATCH,))
                optimiser.zero_grad()
                F.cross_entropy(network(points[drawn]), labels[drawn]).backward()
                optimiser.step()
        if len(points) >= queries:
            return network.requires_grad_(False)
        chosen = torch.randperm(len(points), device=points.device)[: queries - len(points)]

        def across(part: Tensor, x: Tensor = points, y: Tensor = labels) -> Tensor:
            batch = Batch(threat, x[part], y[part])
            _, gradient = engine.gradient(batch.x, batch.y, batch.targets)
            shares = torch.rand_like(batch.radii) / 2
            return batch.descended(gradient, threat.strides(batch.radii, shares))

        more = problem.runtime.batches.map(chosen, across)
        points = torch.cat([points, more])
        labels = torch.cat([labels, ask(more).clamp(max=classes - 1)])


@attack("within_radius", "transfer", goals=(Untargeted, Targeted), instead="transfer")
def surrogate(
    problem: Problem, *, queries: int = 10_000, seeds: Any = None, steps: int = 20
) -> Tensor:
    """Train a substitute on the model's labels, attack that, and carry the examples over.

    The attacker holds `seeds`, by default 150 of the inputs. Each round doubles the set, with
    `x + λ · unit(∇L)` on the substitute for a random `λ ≤ eps`, until `queries` are spent in all.
    Papernot et al., "Practical black-box attacks against machine learning", 2017.
    """
    x, threat = problem.x, problem.threat
    if "substitute" not in problem.kept:
        held = x[torch.randperm(len(x))[:_SEEDS]]
        if seeds is not None:
            given = as_tensor(seeds)
            held = as_inputs(given, torch.arange(len(given)), threat.bounds, x.dtype).to(x)
        left = typed.whole("--queries", queries, 1) - problem.runtime.model.cost.forward
        if left < 1:
            raise FeintError(f"--queries {queries} leaves none to learn from; give thousands.")
        problem.kept["substitute"] = _substitute(problem, held, left)
    return _transferred(problem, problem.kept["substitute"], steps)
