"""Embedding models, which say whether two inputs show the same thing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feint import parsing
from feint.data.shards import Shard, shards
from feint.data.source import Chunk, Indices
from feint.engine.batching import Batches
from feint.engine.runtime import Runtime
from feint.errors import FeintError
from feint.goals import Goal
from feint.models.calling import probe_model
from feint.models.model import Model
from feint.tasks.task import Task

#: The threshold is set on all pairs of this many inputs.
_CALIBRATED_ON = 4000


@dataclass(frozen=True)
class Match(Goal):
    """A pair is judged wrongly. A row of `y` is 1 for a pair that differs, then the partner."""

    threshold: float
    votes = False

    def _lead(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (F.normalize(outputs) * y[:, 1:]).sum(1) - self.threshold

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        return (self._lead(scores, y) * (1 - 2 * y[:, 0]))[:, None]

    def answers(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (~(self._lead(outputs, y) > 0)).long()

    def fooled(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (self.answers(outputs, y) != y[:, 0]) | outputs.isnan().any(1)

    def shown(self, outputs: Tensor, y: Tensor) -> list[Any]:
        leads = self._lead(outputs, y).tolist()
        return [f"{'same' if v > 0 else 'different'} ({v + self.threshold:.2f})" for v in leads]


def _partners(labels: Tensor, same: bool, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The inputs that have a partner of the same label, or of another, and a random one each."""
    order = labels.argsort(stable=True)
    _, group, sizes = labels[order].unique_consecutive(return_inverse=True, return_counts=True)
    first, size, place = (sizes.cumsum(0) - sizes)[group], sizes[group], torch.arange(len(order))
    choices = size - 1 if same else len(order) - size
    pick = (torch.rand(len(order), generator=generator, dtype=torch.float64) * choices).long()
    partner = (
        first + (place - first + 1 + pick) % size if same else (first + size + pick) % len(order)
    )
    inputs, ascending = order[choices > 0].sort()
    return inputs, order[partner[choices > 0]][ascending]


class Embedding(Task):
    """Verification of pairs by cosine similarity. One input of each pair is changed."""

    name = pretrained_head = "embed"
    counted = "pairs"
    takes = ("goal", "threshold", "fmr")
    goals = ("both", "dodge", "impersonate")
    model_specific = ("threshold",)  # each model has its own, at the same false-match rate
    has_classes = True
    scored = "pairs"
    goal: Match

    def __post_init__(self) -> None:
        super().__post_init__()
        if not -1 < (self.options.threshold or 0) < 1:
            raise FeintError("--threshold is a cosine similarity; give one between -1 and 1.")
        self._fmr = parsing.share("--fmr", self.options.fmr or "0.1%")
        self.names = ["same", "different"]

    def choose_inputs(self, model: Model, bounds: tuple[float, float]) -> None:
        """Embed all of the data, set the threshold, and make the pairs the inputs."""
        super().choose_inputs(model, bounds)
        source, wanted = self.source, self.options.goal or "both"
        if not source.labelled:
            raise FeintError("Matching needs identities; put each one's inputs in its own folder.")
        found: list[Tensor] = []
        labels, batches = [], Batches(32)
        for shard in shards(source, None, bounds, model.input_dtype):
            model = model if found else probe_model(model, shard.x, quantities=True)
            with torch.no_grad():
                embed = batches.map(shard.x, lambda x, m=model: m.output(x.to(m.device)).cpu())  # type: ignore[misc]
            found.append(F.normalize(embed))
            labels.append(shard.y)
        self._embeddings, y = torch.cat(found), torch.cat(labels)
        generator = torch.Generator().manual_seed(self.seed)
        self.goal = Match(self._threshold(y))
        kinds = [kind for kind in ("dodge", "impersonate") if wanted in ("both", kind)]
        pairs = [_partners(y, kind == "dodge", generator) for kind in kinds]
        for kind, (inputs, _) in zip(kinds, pairs, strict=True):
            if not len(inputs):
                lacks = "two inputs of one identity" if kind == "dodge" else "two identities"
                raise FeintError(f"The goal {kind} needs {lacks}; add some, or choose a --goal.")
        own, self._others = (torch.cat(column) for column in zip(*pairs, strict=True))
        differ = y[own] != y[self._others]

        def read(rows: Indices | None) -> Iterator[Chunk]:
            rows = np.arange(len(own)) if rows is None else rows
            for label in (0, 1):
                if len(these := own[rows][differ[rows] == label].numpy()):
                    yield from ((x, np.full(len(x), label)) for x, _ in source.read(these))

        name = source.files or [f"input {at}" for at in range(len(y))]
        files = [
            f"{name[a]} beside {name[b]}"
            for a, b in zip(own.tolist(), self._others.tolist(), strict=True)
        ]
        self.source = replace(
            source, size=len(own), read=read, folders=None, files=files, cheap=False
        )

    def _threshold(self, y: Tensor) -> float:
        """The least similarity that no more than the false-match rate of strangers exceed."""
        if self.options.threshold is not None:
            return self.options.threshold
        some = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))[:_CALIBRATED_ON]
        strangers = (y[some, None] != y[some]).triu()
        similar = (self._embeddings[some] @ self._embeddings[some].T)[strangers]
        allowed = math.floor(self._fmr * len(similar) + 1e-9)
        if not 0 < allowed < len(similar):
            raise FeintError(
                f"{len(similar):,} pairs of different identities are too few to set a false-match "
                f"rate of {100 * self._fmr:g}%; give more data, a larger --fmr, or --threshold."
            )
        return float(similar.topk(allowed + 1).values[-2:].double().mean())

    def ground_truth(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        partners = self._embeddings[self._others[shard.indices]]
        return shard, torch.cat([shard.y[:, None].to(partners), partners], 1)

    def describe(self) -> str:
        aims = {"dodge": "stops matching", "impersonate": "starts to match"}
        aim = aims.get(self.options.goal or "", " or ".join(aims.values()))
        rate = f", where {100 * self._fmr:g}% of strangers match" * (self.options.threshold is None)
        return f"a pair {aim}, at a cosine similarity of {self.goal.threshold:.4f}{rate}"

    def record(self) -> dict[str, Any]:
        return {"goal": self.options.goal or "both", "threshold": self.goal.threshold}
