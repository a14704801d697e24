"""An audit's options, checked, and the shard evaluator that they describe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, get_type_hints

from feint import parsing
from feint.data.shards import Shard, sample, shards
from feint.errors import FeintError
from feint.evaluation import several_inputs, strategies
from feint.evaluation.change_search import ChangeSearch
from feint.evaluation.shard_evaluator import ShardEvaluator
from feint.evaluation.table_changes import Header
from feint.evaluation.task_setup import with_task_found
from feint.goals import make_goal
from feint.loading import Inputs
from feint.options import (
    GoalOptions,
    LoadOptions,
    OutputOptions,
    ReportOptions,
    SampleOptions,
    SearchOptions,
    ThreatOptions,
)
from feint.runs.example_files import png_format, wav_format
from feint.search import schedule
from feint.tasks.classification import Classification
from feint.tasks.regression import Regression
from feint.threat_options import Threats, requested_threat


@dataclass(frozen=True)
class Request:
    """All of an audit's options. Making one raises any error that needs nothing to be loaded."""

    load: LoadOptions
    sample: SampleOptions
    threat: ThreatOptions
    goal: GoalOptions
    search: SearchOptions
    report: ReportOptions
    output: OutputOptions

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Request:
        """From the arguments of `feint.audit`, by name."""
        return cls(*(group.of(given) for group in get_type_hints(cls).values()))

    def __post_init__(self) -> None:
        self._check_change()
        make_goal(self.goal.target is not None, self.goal.top_k, self.goal.tolerance)
        schedule.effort(self.search.effort)
        if self.method is None and self.method_options:
            raise FeintError(
                "--queries and --surrogate need --knowledge scores, labels or transfer."
            )
        if self.search.prove and self.method is not None:
            raise FeintError(
                "--prove reads the whole model and follows the full search; leave out --knowledge "
                "and any method."
            )
        has_radius = parsing.several(self.threat.eps) or self.threat.snr is not None
        if self.report.fail_under is not None and not (has_radius or self.threat.change):
            raise FeintError("--fail-under needs a radius to judge at; give --eps, or --change.")
        if self.report.png and self.output.out is None and self.search.method is None:
            raise FeintError("--png needs a folder to save to; give --out.")

    def _check_change(self) -> None:
        """Refuse the options that everyday changes cannot be searched with."""
        threat, search = self.threat, self.search
        if not threat.change:
            if threat.fill is not None:
                raise FeintError("--fill needs a change that moves pictures, such as rotate=10.")
            return
        refusals = {
            "--prove covers no --change; leave it out, or prove the noise alone with --eps.": (
                search.prove
            ),
            "The named methods craft noise, and take no --change; run feint audit without one.": (
                search.method is not None
            ),
            "--change is searched through the model's answers alone, so an outsider can do the "
            "same; leave out --knowledge.": search.knowledge != "white",
            "--change alters the whole picture; leave out --mask, or give it with --eps alone.": (
                threat.mask is not None
            ),
            "--change is for pictures, and --snr for sound; give one.": threat.snr is not None,
            "--norm measures noise on top of --change; give --eps too, or leave it out.": (
                threat.norm is not None and not parsing.several(threat.eps)
            ),
        }
        for sentence, applies in refusals.items():
            if applies:
                raise FeintError(sentence)

    @property
    def method_options(self) -> dict[str, Any]:
        search = self.search
        outside = {"queries": search.queries, "surrogates": search.surrogate or None}
        given = {**outside, **(search.method_options or {})}
        return {key: value for key, value in given.items() if value is not None}

    @property
    def method(self) -> str | None:
        """The one attack that is run, if it was named or stands for an outside attacker."""
        return self._method(targeted=self.goal.target is not None)

    def _method(self, targeted: bool) -> str | None:
        search = self.search
        if search.method is None:
            given = self.threat.norm or "linf", targeted, "surrogates" in self.method_options
            return strategies.for_knowledge(search.knowledge, *given)
        if search.knowledge != "white":
            raise FeintError("A method has its own knowledge; give it or --knowledge, not both.")
        return strategies.method_name(search.method)

    @property
    def norm(self) -> str:
        named = self.search.method and self.method
        return self.threat.norm or (strategies.defaults(named)["norm"] if named else "linf")

    def stored(self) -> dict[str, Any]:
        """The options that a run keeps by value, but for how the model and the data are read."""
        groups = (group for group in vars(self).values() if group is not self.load)
        return {name: value for group in groups for name, value in group.stored().items()}

    def saves_singly(self, inputs: Inputs) -> bool:
        """Whether each example gets a file of its own, as sound and a detector's always do."""
        always = inputs.source.rate is not None or inputs.task.saves_files
        return inputs.folder is not None and (self.report.png or always)

    def evaluator(
        self, inputs: Inputs, stored: Threats | None = None
    ) -> tuple[ShardEvaluator, Iterator[Shard]]:
        """The evaluator and all of its shards; for a `stored` run's threat, if one is given."""
        build = partial(self._evaluator, stored=stored)
        return with_task_found(inputs, bool(self.load.task), build)

    def _evaluator(
        self, inputs: Inputs, stored: Threats | None
    ) -> tuple[ShardEvaluator, Iterator[Shard]]:
        limit, seed, model = self.sample.limit, self.sample.seed, inputs.model
        inputs.source.missing = inputs.task.full_search
        if inputs.several is not None and not inputs.task.takes_several_inputs:
            raise FeintError(
                f"--task {inputs.task.name} takes a model of one input; wrap yours in one."
            )
        task = inputs.task(inputs.source, inputs.loaded.classes, self.goal, seed)
        threats = stored or requested_threat(
            replace(inputs, source=task.source),
            several_inputs.by_input(inputs, self.threat),
            self.norm,
        )
        singly = self.saves_singly(inputs)
        kind = strategies.FullSearch if task.full_search else strategies.AdamSearch
        effort, fast = schedule.effort(self.search.effort), self.search.fast
        search: strategies.Search = kind(effort, threats.radii, fast)
        if task.unit == "pixels":
            if self.method is not None or self.search.prove:
                raise FeintError(
                    "Segmentation has a search of its own, which decides linear models by itself; "
                    "run feint audit without --prove, --knowledge or a method."
                )
            if inputs.several is not None:
                raise FeintError(
                    "Segmentation takes one input; wrap the model in a function of the picture."
                )
            search = strategies.PixelSearch(effort, threats.radii, fast)
        # Several labels need a method that takes any goal, as a target does.
        elif method := self._method(self.goal.target is not None or task.several_labels):
            search = strategies.named(method, self.method_options, threats.radii, fast, singly)
            search.alone = self.search.knowledge == "white"
        if threats.changes is not None:
            task.check_changes(threats.changes)
            search = ChangeSearch(
                threats.changes, seed, effort, threats.radii, search, task.locates
            )
        if inputs.several is None:
            task.choose_inputs(model, threats.threat.bounds)
        rows = sample(task.source, limit, seed)
        if inputs.several is not None:
            if search.knowledge == "transfer":
                raise FeintError(
                    "A transfer attack takes a model of one input; choose another --knowledge or "
                    "method."
                )
            inputs.several.hold(rows)
        stream = shards(task.source, rows, threats.threat.bounds, model.input_dtype)
        first = next(stream)
        threat = stored.threat if stored else threats.fitted(self.threat.mask, first.x.shape[1:])
        saving = None
        if singly and task.source.rate is not None and threat.bounds == (-1, 1):
            saving = wav_format(task.source.rate)
        elif singly:
            saving = png_format(first.x[0], *threat.bounds)
        model, tags = several_inputs.for_search(inputs, threat, first.x.shape[1:])
        first, proofs = tags.on(first), effort.proof * self.search.prove
        given = model, tags.covering(threat), task, search, rows, seed, first, saving
        more = self.search.batch_size, proofs, _header(inputs, first), tags, threat
        return ShardEvaluator(*given, *more), chain([first], map(tags.on, stream))


def _header(inputs: Inputs, first: Shard) -> Header | None:
    """The names in a table, or in an estimator's flat rows, if answers are classes or numbers."""
    if not issubclass(inputs.task, Classification | Regression):
        return None
    if inputs.table is not None:
        words = {at: list(map(str, words)) for at, words in inputs.table.texts.items()}
        return Header(list(inputs.table.names), words)
    if inputs.loaded.estimator is None or first.x.ndim != 2 or inputs.source.rate is not None:
        return None
    names = list(map(str, getattr(inputs.loaded.estimator, "feature_names_in_", ())))
    return Header(names or [f"column {at}" for at in range(first.x.shape[1])])
