"""A stress test's options, checked, and the evaluator that they describe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from feint.corruptions.evaluator import StressEvaluator
from feint.corruptions.pictures import picture_size
from feint.data.shards import Shard, sample, shards
from feint.errors import FeintError
from feint.evaluation.task_setup import with_task_found
from feint.goals import make_goal
from feint.loading import Inputs
from feint.options import (
    GoalOptions,
    LoadOptions,
    OutputOptions,
    SampleOptions,
    SearchOptions,
    StressOptions,
    ThreatOptions,
)
from feint.threat_options import black_and_white
from feint.threats.lp import make_threat
from feint.threats.transforms import CHANGES, find_change


@dataclass(frozen=True)
class StressRequest:
    """All of the options. Making one raises any error that needs nothing to be loaded."""

    load: LoadOptions
    sample: SampleOptions
    goal: GoalOptions
    search: SearchOptions
    output: OutputOptions
    #: The names of the changes, in the order of `CHANGES`.
    changes: tuple[str, ...]
    fill: str
    bounds: tuple[float, float]
    fail_under: float | None
    name: str | None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> StressRequest:
        """From the arguments of `feint.stress`, by name."""
        own, goal = StressOptions.of(given), GoalOptions.of(given)
        make_goal(False, goal.top_k, goal.tolerance)
        return cls(
            LoadOptions.of(given),
            SampleOptions.of(given),
            goal,
            SearchOptions.of(given),
            OutputOptions.of(given),
            _known(own.change or CHANGES),
            ThreatOptions.of({"fill": given.get("fill")}).fill or "black",
            make_threat(
                "linf", 0.0, black_and_white(given.get("input_range"), "feint stress")
            ).bounds,
            own.fail_under,
            given.get("name") and str(given["name"]),
        )

    def evaluator(self, inputs: Inputs) -> tuple[StressEvaluator, Iterator[Shard]]:
        """The evaluator, and all of its shards."""
        return with_task_found(inputs, bool(self.load.task), self._evaluator)

    def _evaluator(self, inputs: Inputs) -> tuple[StressEvaluator, Iterator[Shard]]:
        model, seed = inputs.model, self.sample.seed
        if inputs.table is not None or inputs.source.rate is not None:
            kind = "sound" if inputs.table is None else "a table"
            raise FeintError(
                f"The data is {kind}, and feint stress changes pictures; give a folder or an array "
                "of them, or run feint audit."
            )
        task = inputs.task(inputs.source, inputs.loaded.classes, self.goal, seed, answers_only=True)
        task.choose_inputs(model, self.bounds)
        rows = sample(task.source, self.sample.limit, seed)
        stream = shards(task.source, rows, self.bounds, model.input_dtype)
        picture_size((first := next(stream)).x)
        given = self.changes, self.fill, self.bounds, self.search.batch_size, self.search.fast
        return StressEvaluator(model, task, rows, seed, first, *given), chain([first], stream)


def _known(names: Any) -> tuple[str, ...]:
    for name in names:
        if "=" in name:
            raise FeintError(
                f"--change {name} has a limit, and feint stress chooses its own strengths; give "
                "the name alone, or run feint audit for the worst case within a limit."
            )
    wanted = {find_change(name).name for name in names}
    return tuple(name for name in CHANGES if name in wanted)
