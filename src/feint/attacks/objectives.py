"""What a gradient method descends on, where that is not its paper's loss."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from feint.attacks.problem import Problem
from feint.engine.engine import Engine
from feint.errors import FeintError, explained
from feint.goals import Goal, Loss, Losses, Targeted
from feint.models.readout import Readout
from feint.search.batch import Batch

#: Of a model with more quantities, those that a random change moves most are looked at.
_MOST_OUTPUTS = 32


def untracked(loss: Loss) -> Loss:
    """The same values, for a loss that is only watched."""
    return lambda scores, y: loss(scores.detach(), y)


def evaluated(loss: Loss, outputs: Tensor, labels: Tensor) -> Tensor:
    """A user's loss for each input, or an error that says what is wrong with it."""
    if not callable(loss):
        raise FeintError(f"The loss {loss} is unknown; give a function of outputs and labels.")
    with explained("The loss failed", "it gets the model's outputs and the labels"):
        values = loss(outputs, labels)
    if not isinstance(values, Tensor) or values.shape not in ((len(labels),), (len(labels), 1)):
        raise FeintError(
            'The loss must return a tensor with one value for each input; give reduction="none".'
        )
    if outputs.requires_grad and not values.requires_grad:
        raise FeintError("The loss has no gradient; compute it from the outputs, in PyTorch.")
    return values.flatten()


def pursuing_own(problem: Problem, loss: Loss) -> Engine:
    """The model itself, with a user's loss on its outputs as they are, and then the margin."""
    exact, goal = problem.runtime.exact, problem.goal
    threshold = exact.model.readout.threshold

    def lowered(outputs: Tensor, y: Tensor) -> Tensor:
        outputs = outputs if threshold is None else outputs[:, 1:]  # one output, read as two
        if isinstance(goal, Targeted):
            return evaluated(loss, outputs, y[:, 1])
        return -evaluated(loss, outputs, y)

    engine = exact.pursuing(Losses(lowered, untracked(goal.nearest)))
    engine.model = replace(exact.model, readout=Readout(threshold=threshold))
    return engine


def along_target(goal: Goal) -> Losses:
    """A target's margin and then the nearest, where the last column of `y` is the target."""
    return Losses(
        lambda scores, y: goal.margins(scores, y[:, :-1]).gather(1, y[:, -1:].long())[:, 0],
        untracked(lambda scores, y: goal.nearest(scores, y[:, :-1])),
    )


def ranked_targets(engine: Engine, batch: Batch, generator: torch.Generator) -> Tensor:
    """For quantities, inputs × targets: first the one that the linearised model goes furthest on.

    At the input every output is as far from its tolerance, up or down, so the margin cannot choose.
    """
    x, y, threat, count = batch.x, batch.y, batch.threat, batch.y.shape[1]
    start = threat.sample(x, generator)
    ups = engine.margins(start, y)[:, :count]
    moved = (ups - engine.margins(x, y)[:, :count]).abs()
    reached = x.new_full((len(x), 2 * count), torch.inf)
    for output in moved.topk(min(count, _MOST_OUTPUTS)).indices.unbind(1):
        slope = engine.gradient(x, y, output)[1]
        for target, gradient in ((output, slope), (output + count, -slope)):
            change = threat.step(x, x, -gradient, radii=batch.radii) - x
            gain = torch.linalg.vecdot(gradient.flatten(1), change.flatten(1))
            reached.scatter_(1, target[:, None], gain[:, None])
    return reached.argsort(dim=1, stable=True)
