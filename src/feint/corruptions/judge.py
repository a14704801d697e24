"""The model's outputs for many pictures, as quickly as they can be trusted."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.engine.runtime import Runtime, quicken
from feint.tasks import Task

#: A copy's answer is a close call if its margin is within this share of its largest score.
_CLOSE = 1e-3
#: A copy is used only if its scores are within this share of the largest.
_AGREES = _CLOSE / 4


@torch.no_grad()
def _agrees(copy: Engine, runtime: Runtime, x: Tensor) -> bool:
    """Whether a copy is far nearer to the model than a search needs: well within a close call."""
    x = x.to(runtime.model.device)
    own, copied = runtime.judge(x)[1], runtime.batches.map(x, copy.model)
    return bool((own - copied).abs().max() <= _AGREES * own.abs().max())


@dataclass
class Judge:
    """Calls the model once for each picture, as it is deployed, even if it is random."""

    #: The user's own model.
    runtime: Runtime
    #: A checked copy in the same precision, with its batch norms folded, if one could be made.
    copy: Engine | None = None

    @classmethod
    def of(cls, runtime: Runtime, task: Task, x: Tensor, y: Tensor, fast: bool) -> Judge:
        """For a runtime that the task has set up. A copy is checked on the inputs `x`."""
        if not task.exact_margins:  # nothing tells a close call, and the runtime has its own ways
            return cls(runtime)
        model, goal = runtime.model.as_original(), runtime.goal
        own = Engine(replace(model, draws=1), goal)
        judge = cls(Runtime(own, own, runtime.batches))
        if fast and model is runtime.model and runtime.twin is None and not model.returns_labels:
            trial = replace(runtime)
            quicken(trial, x, y, half=False)
            if trial.fast is not runtime.fast and _agrees(trial.fast, runtime, x):
                judge.copy = trial.fast
        return judge

    @torch.no_grad()
    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """The outputs (batch × ...) for pictures `x`, whose truth for the goal is `y`."""
        if (copy := self.copy) is None:
            return self.runtime.judge(x)[0]
        both = self.runtime.batches.map(x, lambda part: torch.stack(copy.model.read(part), 1))
        outputs, scores = both.unbind(1)
        clear = copy.goal.nearest(scores, y).abs() > _CLOSE * scores.abs().amax(1) + copy.noise
        if not clear.all():
            outputs[~clear] = self.runtime.judge(x[~clear])[0]
        return outputs
