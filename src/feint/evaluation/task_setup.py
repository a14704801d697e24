"""What every run of a task on shards shares: finding the task, and the model's fingerprint."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from feint.data.shards import SeveralLabels, Shard, shards
from feint.engine.runtime import Runtime
from feint.errors import FeintError
from feint.loading import Inputs
from feint.models.model import Cost, Model
from feint.models.readout import are_probabilities
from feint.tasks import Task
from feint.tasks.classification import Classification
from feint.tasks.multilabel import MultiLabel

#: The inputs whose outputs show whether a model gives one probability distribution.
_LOOKED_AT = 16
#: A probe takes so many inputs, and keeps about so many of their outputs.
PROBED, _PROBE_VALUES = 2, 32


class Evaluator(Protocol):
    """A model that is set up for a task on its `first` shard, and is called for each shard.

    It is a dataclass, which a worker makes again from its fields and then tunes.
    """

    model: Model
    task: Task
    first: Shard
    runtime: Runtime


E = TypeVar("E", bound=Evaluator)


def with_task_found(
    inputs: Inputs, named: bool, build: Callable[[Inputs], tuple[E, Iterator[Shard]]]
) -> tuple[E, Iterator[Shard]]:
    """What `build` makes of the inputs: an evaluator and its shards.

    Unless the task was `named`, a classifier whose inputs turn out to have several labels each is
    a multi-label model.
    """
    try:
        return build(inputs)
    except FeintError:
        if named or inputs.task is not Classification or not _several_labels(inputs):
            raise
        loaded = replace(inputs.loaded, task=MultiLabel.name)
        evaluator, stream = build(replace(inputs, loaded=loaded))
        few = Shard(*(part[:_LOOKED_AT] for part in evaluator.first))
        if are_probabilities(evaluator.task.outputs(evaluator.runtime, few)):
            raise  # the outputs add up to 1, as a classifier's do
        return evaluator, stream


def _several_labels(inputs: Inputs) -> bool:
    """Whether the first inputs show that one may have several labels."""
    if any("|" in name for name in inputs.source.folders or ()):
        return True
    try:
        next(shards(inputs.source, None, None, inputs.model.input_dtype))
    except FeintError as error:
        return isinstance(error, SeveralLabels)
    return False


def require_gate_labels(inputs: Inputs, fail_under: float | None) -> None:
    """Refuse a threshold that a useless model would meet."""
    if fail_under is not None and not inputs.source.labelled and inputs.task.gate_needs_labels:
        raise FeintError(
            "--fail-under needs labels, since without them a constant model would pass; add "
            "the labels, or leave it out."
        )


@torch.no_grad()
def probe_outputs(model: Model, batches: Sequence[Tensor]) -> dict[str, Any]:
    """Some of the model's outputs, which tell a change in anything that it depends on."""
    model = replace(model, cost=Cost())
    outputs = torch.cat([model.output(x).flatten() for x in batches]).nan_to_num(0, 0, 0)
    some = outputs[:: 1 + len(outputs) // _PROBE_VALUES].tolist()
    return {"outputs": some, "rounding": max(2e-3, 4 * torch.finfo(model.dtype).eps)}
