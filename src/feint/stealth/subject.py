"""A model with its owner's inputs, which every part of the drill streams through it."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from feint.data.shards import shards
from feint.data.source import Indices, Source
from feint.engine.batching import Batches
from feint.models.calling import probe_model
from feint.models.model import Cost, Model
from feint.models.readout import Readout
from feint.models.twin import float_twin, follows

T = TypeVar("T")
#: With fewer inputs, a unit that is silent on all of them says little about the model.
FEWEST_INPUTS = 100
#: Inputs that are kept at hand for experiments.
_SAMPLE = 16


@dataclass
class Subject:
    """The inputs are in a seeded random order, so that any run of them is a fair sample."""

    model: Model
    source: Source
    order: Indices
    #: The range that inputs must lie in, if one is known.
    bounds: tuple[float, float] | None = None
    most_rows: int | None = None
    #: The quantised model itself, where `model` has become its float twin, whose units can be read.
    quantised: Model | None = None
    sample: Tensor = field(init=False)
    batches: Batches = field(init=False)

    def __post_init__(self) -> None:
        self.model = self.model.on_one_device()
        x, y = map(torch.cat, zip(*self.read(self.order[:_SAMPLE]), strict=True))
        self.sample = x.to(self.model.device)
        values = 2**20 if self.sample.is_cpu else 2**23
        size = min(256, max(4, values // self.sample[0].numel()))
        self.batches = Batches(min(size, self.most_rows or size))
        self.model = probe_model(
            replace(self.model, readout=Readout()), x, y if self.source.labelled else None
        )
        self.batches.size = self.model.most or self.batches.size
        if (twin := float_twin(self.model, few := self.sample[: self.batches.size])) is not None:
            with torch.no_grad():
                if follows(twin(few), self.model(few)):
                    self.model, self.quantised = twin, self.model

    @property
    def shipped(self) -> Model:
        """The user's own model."""
        return self.quantised or self.model

    def __len__(self) -> int:
        return len(self.order)

    def read(self, rows: Indices) -> Iterator[tuple[Tensor, Tensor]]:
        """Shards of the inputs at these positions, with their labels, in the data's own order."""
        rows = np.sort(rows)
        return (s[1:] for s in shards(self.source, rows, self.bounds, self.model.input_dtype))

    def stream(
        self, work: Callable[[Tensor], T], start: int = 0, stop: int | None = None
    ) -> Iterator[T]:
        """The result of `work` on each batch of some of the inputs, with gradients off."""
        if not len(self.order[start:stop]):
            return
        for x, _ in self.read(self.order[start:stop]):
            while len(x):
                with torch.no_grad():
                    batch, result = self.batches.first(x, lambda b: work(b.to(self.model.device)))
                yield result
                x = x[len(batch) :]

    def places(self, start: int = 0, stop: int | None = None) -> Tensor:
        """For these inputs as they stream, their places in `order`."""
        return torch.from_numpy(start + np.argsort(self.order[start:stop]))

    def each_output(self) -> Iterator[Subject]:
        """This subject, and then one for each other tensor that the model returns."""
        yield self
        for pick in range(self.model.choices):
            if pick != self.model.pick:
                other = copy.copy(self)
                other.model = replace(self.model, pick=pick, readout=Readout())
                yield other

    def labels(self) -> Tensor:
        """The labels, in the order in which all the inputs stream."""
        return torch.cat([y for _, y in self.read(self.order)])

    def using(self, module: nn.Module) -> Model:
        """Another module, called and counted like this one."""
        return replace(self.model, module=module)

    @contextmanager
    def costed(self) -> Iterator[Cost]:
        """The work done inside the block."""
        cost, start, total = Cost(), time.perf_counter(), self.model.cost
        before = replace(total)
        yield cost
        cost.forward, cost.backward = (
            total.forward - before.forward,
            total.backward - before.backward,
        )
        cost.seconds = time.perf_counter() - start
