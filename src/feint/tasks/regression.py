"""Models whose outputs are quantities."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from feint import parsing
from feint.data.shards import Shard
from feint.engine.runtime import Runtime
from feint.goals import Moved
from feint.models.refusals import no_tolerance
from feint.tasks.task import Task


class Measuring(Task):
    name = "measure"
    takes = ("tolerance",)
    goal: Moved

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        if self.options.tolerance is None:
            raise no_tolerance()
        self.goal = Moved(parsing.positive("--tolerance", self.options.tolerance))
        self.source = self.source.unlabelled()

    def aimed(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        return shard, self.outputs(runtime, shard)

    def describe(self) -> str:
        return f"an output moves by more than {self.goal.tolerance:g}"

    def record(self) -> dict[str, Any]:
        return {"tolerance": self.goal.tolerance}
