"""What every task provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from feint.data.classes import Classes
from feint.data.shards import Shard, as_tensor
from feint.data.source import Source
from feint.engine.batching import Batches
from feint.engine.engine import Engine
from feint.engine.runtime import Runtime, setup, size_batches
from feint.errors import FeintError
from feint.goals import Goal
from feint.models.calling import fitted, has_embedding, refuse_token_ids, require_one_output
from feint.models.model import Model
from feint.options import GoalOptions


class Task(ABC):
    """A model's purpose, for one set of data."""

    name: ClassVar[str]
    #: The `GoalOptions` that it can meet.
    takes: ClassVar[tuple[str, ...]]
    #: The choices of `--goal`, of which the first is the default.
    goals: ClassVar[tuple[str, ...]] = ()
    #: Whether its margins suit the search. If not, it gets plain descents.
    raced: ClassVar[bool] = True
    goal: Goal

    def __init__(self, source: Source, classes: Classes, options: GoalOptions, seed: int) -> None:
        for name, spec in options.specs().items():
            value, default = getattr(options, name), getattr(GoalOptions, name)
            usual = value is None if default is None else value == default
            if name not in self.takes and not usual:
                raise FeintError(f"{spec.flag} does not apply to --task {self.name}; leave it out.")
        if options.goal not in (None, *self.goals):
            raise FeintError(f"--goal {options.goal} is unknown; choose {' or '.join(self.goals)}.")
        if options.rooms and source.rate is None:
            raise FeintError("--rooms needs sound; give clips, or arrays with --rate.")
        #: The inputs to search around.
        self.source, self.classes, self.options, self.seed = source, classes, options, seed
        #: What the model's answers are called.
        self.names: Sequence[str] | None = classes.names or None

    def choose_inputs(self, model: Model, bounds: tuple[float, float]) -> None:
        """Refuse inputs that cannot be changed, or replace `source` if it depends on the model."""
        if has_embedding(model) and (chunk := next(iter(self.source.read(None)), None)):
            refuse_token_ids(model, as_tensor(chunk[0]))

    def setup(self, model: Model, first: Shard, batch_size: int | None) -> Runtime:
        """Set the model up, and settle `goal`."""
        model = fitted(model, first.x, quantities=True)
        require_one_output(model, labelled=False)
        return setup(model, self.goal, first.x, batch_size)

    @abstractmethod
    def aimed(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        """The shard with its labels as the report has them, and what the goal needs of each row."""

    @abstractmethod
    def describe(self) -> str:
        """The goal in words."""

    def record(self) -> dict[str, Any]:
        """The goal as plain data."""
        return {}

    def plain_runtime(self, model: Model, first: Shard, batch_size: int | None) -> Runtime:
        """A runtime for a model whose way of being called is known, and whose passes are dear."""
        engine = Engine(model, self.goal)
        runtime = Runtime(engine, engine, Batches(batch_size or 1))
        if batch_size is None:
            size_batches(runtime, first.x[:1], least=1)
        return runtime

    @staticmethod
    def outputs(runtime: Runtime, shard: Shard) -> Tensor:
        """The model's outputs for the inputs as they are."""
        return runtime.judge(shard.x.to(runtime.exact.model.device))[0].cpu()
