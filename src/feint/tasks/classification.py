"""Classifiers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from feint.data.classes import name_classes
from feint.data.shards import Shard, labelled
from feint.data.targets import read_targets
from feint.engine.runtime import VOTES, Runtime, setup
from feint.goals import check_classes, make_goal
from feint.models.calling import probe_model, require_one_class, require_one_output
from feint.models.model import Model
from feint.tasks.task import Task
from feint.threats.audio import Rooms


class Classification(Task):
    """One score for each class. Without labels, the model's own answers stand in for them."""

    name = pretrained_head = "classify"
    takes = ("target", "top_k", "logit", "rooms")
    model_specific = ("logit",)
    has_classes = gate_needs_labels = takes_several_inputs = True
    patch_on = "pictures"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.goal = make_goal(self.options.target is not None, self.options.top_k)
        # Each folder's class, and the target classes. Both need the number of outputs.
        self._folders: list[int] | None = None
        self._targets: Tensor | None = None

    @property
    def _rooms(self) -> Rooms | None:
        return Rooms(self.source.rate or 0, VOTES) if self.options.rooms else None

    def setup(self, model: Model, first: Shard, batch_size: int | None) -> Runtime:
        source, options = self.source, self.options
        model = probe_model(model, first.x, first.y if source.labelled else None)
        require_one_output(model, source.labelled)
        if not source.labelled:
            require_one_class(model, first.x)
        model.medium = self._rooms
        two = len(self.classes.names) == 2 or (source.labelled and int(first.y.max()) < 2)
        runtime = setup(model, self.goal, first.x, batch_size, options.logit or two)
        check_classes(self.goal, runtime.outputs)
        self.names, self._folders = name_classes(self.classes, source, runtime.outputs)
        if options.target is not None:
            known = replace(self.classes, names=self.names or ())
            self._targets = read_targets(options.target, source, known, runtime.outputs)
        return runtime

    def ground_truth(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        if self.source.labelled:
            values = self.classes.names if self.classes.by_value else ()
            shard = labelled(shard, self._folders, runtime.outputs, values)
        else:
            shard = shard._replace(y=self.outputs(runtime, shard).argmax(1))
        if (targets := self._targets) is None:
            return shard, shard.y
        targets = targets[shard.indices] if targets.ndim else targets.expand_as(shard.y)
        return shard, torch.stack([shard.y, targets], 1)

    def describe(self) -> str:
        k, targets = self.options.top_k, self._targets
        rooms = f", {self._rooms.describe()}" if self._rooms else ""
        if targets is None:
            plain = "any wrong class" if k == 1 else f"the true class is not among the highest {k}"
            return plain + rooms
        aim = "each input's own target"
        if not targets.ndim:
            aim = self.names[int(targets)] if self.names else str(int(targets))
        text = f"the model answers {aim}" if k == 1 else f"{aim} is among the highest {k}"
        return f"{text}{rooms}; other wrong answers do not count"

    def record(self) -> dict[str, Any]:
        target = None if self._targets is None else self._targets.tolist()
        options = {name: getattr(self.options, name) for name in self.takes}
        return options | {"target": target}
