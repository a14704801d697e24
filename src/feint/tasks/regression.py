"""Regression models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from feint import parsing
from feint.data.shards import Shard
from feint.engine.runtime import Runtime
from feint.goals import Moved
from feint.models.refusals import no_tolerance
from feint.tasks.task import Task

if TYPE_CHECKING:
    from feint.evaluation.result import Result


class Regression(Task):
    """Outputs are quantities, which may move by a tolerance from their clean values."""

    name = "measure"
    takes_several_inputs = True
    takes = ("tolerance",)
    goal: Moved

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.options.tolerance is None:
            raise no_tolerance()
        self.goal = Moved(parsing.positive("--tolerance", self.options.tolerance))
        self.source = self.source.unlabelled()

    def ground_truth(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        return shard, self.outputs(runtime, shard)

    def describe(self) -> str:
        return f"an output moves by more than {self.goal.tolerance:g}"

    @classmethod
    def harm(cls, result: Result) -> str:
        return f"moved an output by more than {result.goal['tolerance']:g}"

    def record(self) -> dict[str, Any]:
        return {"tolerance": self.goal.tolerance}
