"""What every run of a task on shards shares: finding the task, and the key for resuming."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from feint import __version__
from feint.data.shards import SeveralLabels, Shard, shards
from feint.data.unsupported import HasMasks
from feint.engine.runtime import Runtime
from feint.errors import FeintError
from feint.loading import Inputs
from feint.models.model import Cost, Model
from feint.models.readout import are_probabilities
from feint.options import LoadOptions
from feint.runs import fingerprints
from feint.runs.format import FORMAT
from feint.tasks import Task
from feint.tasks.classification import Classification
from feint.tasks.multilabel import MultiLabel
from feint.tasks.segmentation import Segmentation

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

    @property
    def total(self) -> int | None:
        """How many inputs it will get, if that is known."""

    def probe(self) -> dict[str, Any]:
        """See `probe_outputs`."""


E = TypeVar("E", bound=Evaluator)
T = TypeVar("T")


def with_masks_found(load: LoadOptions, run: Callable[[LoadOptions], T]) -> T:
    """The result of `run`. With no task named, labels that turn out to be masks mean segmentation.

    That changes how both the model and the data are read, so the run starts again.
    """
    try:
        return run(load)
    except HasMasks:
        if load.task is not None:
            raise
    return run(replace(load, task=Segmentation.name))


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


def run_key(inputs: Inputs, evaluator: Evaluator, own: dict[str, Any]) -> dict[str, Any]:
    """A run's model, data and goal, with what its kind adds as its `own`, and Feint's version.

    A refusal to resume names the first entry that differs, so causes come before their effects.
    """
    task, digest = evaluator.task, fingerprints.digest
    first, objects = fingerprints.of_shard(evaluator.first), repr(task.source.objects)
    return {
        **fingerprints.of_model(inputs.loaded),
        "data": [evaluator.total, first, digest([objects])],
        "goal": digest([json.dumps([task.record(), task.names and list(task.names)])]),
        **own,
        "probe": evaluator.probe(),
        "version": __version__,
        "format": FORMAT,
    }


def fingerprints_of(key: dict[str, Any], digests: Sequence[str]) -> dict[str, Any]:
    """What a result keeps of its run's key, and of the digests of all its shards."""
    model = {name: key[name] for name in ("weights", "code", "probe")}
    return model | {"data": fingerprints.digest(digests)}


@torch.no_grad()
def probe_outputs(model: Model, batches: Sequence[Tensor]) -> dict[str, Any]:
    """Some of the model's outputs, which tell a change in anything that it depends on."""
    model = replace(model, cost=Cost())
    outputs = torch.cat([model.output(x).flatten() for x in batches]).nan_to_num(0, 0, 0)
    some = outputs[:: 1 + len(outputs) // _PROBE_VALUES].tolist()
    return {"outputs": some, "rounding": max(2e-3, 4 * torch.finfo(model.dtype).eps)}
