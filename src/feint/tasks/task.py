"""The base class of tasks, and the registry in which each is found by its name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from feint.data.classes import Classes
from feint.data.shards import Shard, as_tensor
from feint.data.source import Source
from feint.data.targets import ClassIndices
from feint.engine.batching import Batches
from feint.engine.engine import Engine
from feint.engine.runtime import Runtime, setup, size_batches
from feint.errors import FeintError
from feint.goals import Goal
from feint.models.calling import has_embedding, probe_model, refuse_token_ids, require_one_output
from feint.models.model import Model
from feint.options import GoalOptions
from feint.report.section import Figure, Panel, Section
from feint.report.words import class_name
from feint.threats.transforms import CHANGES, Changes

if TYPE_CHECKING:
    from feint.evaluation.result import Exhibit, Result
    from feint.search.state import AttackState
    from feint.tasks.movement import Movement

TASKS: dict[str, type[Task]] = {}


def task_named(name: str) -> type[Task]:
    if name not in TASKS:
        raise FeintError(f"--task {name} is unknown; choose one of {', '.join(TASKS)}.")
    return TASKS[name]


class Counts(NamedTuple):
    """For each input, how many of its task's units it has, and how many are of each kind.

    Each kind after `clean` lies inside the one before it.
    """

    total: Tensor
    clean: Tensor
    robust: Tensor
    #: Proved, or in an input that withstood the search.
    settled: Tensor
    proved: Tensor


@dataclass(eq=False, repr=False)
class Task(ABC):
    """What a model is for, applied to one set of data. A subclass with a `name` registers itself.

    Instance methods serve a running audit. Class methods serve its report, which is also written
    again from a run folder, without the model.
    """

    #: What `--task` and a stored run call it.
    name: ClassVar[str]
    #: The `GoalOptions` that apply to it, and the choices of `--goal`.
    takes: ClassVar[tuple[str, ...]] = ()
    goals: ClassVar[tuple[str, ...]] = ()
    #: The keys of `record` that depend on the model, and may differ between two compared runs.
    model_specific: ClassVar[tuple[str, ...]] = ()

    #: A subclass without a `name` takes its parent's place for modules of this type.
    only_for: ClassVar[type | None] = None
    #: The head that a `timm:` or `hf:` model is loaded with. By default, the one that it has.
    pretrained_head: ClassVar[str | None] = None
    #: Whether the data has a class label for each input, and whether pictures may differ in size.
    reads_labels: ClassVar[bool] = True
    ragged: ClassVar[bool] = False
    #: Whether an input may have several labels, each with a `--threshold` of its own.
    several_labels: ClassVar[bool] = False
    #: Whether each picture's label is a mask.
    reads_masks: ClassVar[bool] = False
    #: Whether its answers say where things are in a picture, as boxes and masks do.
    locates: ClassVar[bool] = False
    #: What its accuracies count, and `--fail-under` gates.
    unit: ClassVar[Literal["inputs", "pixels"]] = "inputs"
    #: What the report's first sentence calls its inputs.
    counted: ClassVar[str] = "inputs"
    #: What `score` counts, and what the share that is right is called if there are labels.
    scored: ClassVar[str] = "pictures"
    score_name: ClassVar[str] = "Accuracy"
    #: Whether a result's labels and answers are classes, so that it is also reported by class.
    has_classes: ClassVar[bool] = False
    #: Whether `--fail-under` is refused for data without labels.
    gate_needs_labels: ClassVar[bool] = False
    #: Whether each example gets a file of its own even without `--png`.
    saves_files: ClassVar[bool] = False
    #: Whether its model may take several inputs.
    takes_several_inputs: ClassVar[bool] = False
    #: What `feint patch` puts its patch on, if it applies.
    patch_on: ClassVar[Literal["pictures", "objects"] | None] = None

    #: Whether it gets the scheduled search with all of its self-checks, or only plain descents.
    full_search: ClassVar[bool] = True
    #: Whether margins are in the units of the outputs, so that one near zero is a tie.
    exact_margins: ClassVar[bool] = True
    #: Whether an audit scans for tampering; checks that an output depends on its own input alone;
    #: and doubts a model that gives every input the same answer.
    scans: ClassVar[bool] = True
    checks_consistency: ClassVar[bool] = True
    doubts_constant: ClassVar[bool] = True

    #: The inputs to search around.
    source: Source
    classes: Classes
    options: GoalOptions
    seed: int
    #: Whether the model is only scored and not searched, so that labels will do for its outputs.
    answers_only: bool = field(default=False, kw_only=True)
    #: Set by `__post_init__`, or by `choose_inputs` if it depends on the model.
    goal: Goal = field(init=False)

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            if TASKS.get(cls.name, cls).__module__ != cls.__module__:
                raise FeintError(f"There is a task called {cls.name} already; choose another name.")
            TASKS[cls.name] = cls

    def __post_init__(self) -> None:
        options = self.options
        for name, spec in options.specs().items():
            value, default = getattr(options, name), getattr(GoalOptions, name)
            usual = value is None if default is None else value == default
            if name not in self.takes and not usual:
                raise FeintError(f"{spec.flag} does not apply to --task {self.name}; leave it out.")
        if not (self.several_labels or isinstance(options.threshold, float | int | None)):
            raise FeintError(f"--threshold {options.threshold} cannot be used; give a number.")
        if options.goal not in (None, *self.goals):
            raise FeintError(f"--goal {options.goal} is unknown; choose {' or '.join(self.goals)}.")
        if options.rooms and self.source.rate is None:
            raise FeintError("--rooms needs sound; give clips, or arrays with --rate.")
        #: What the model's answers are called.
        self.names: Sequence[str] | None = self.classes.names or None

    def choose_inputs(self, model: Model, bounds: tuple[float, float]) -> None:
        """Refuse inputs that cannot be changed, or replace `source` if it depends on the model."""
        if has_embedding(model) and (chunk := next(iter(self.source.read(None)), None)):
            refuse_token_ids(model, as_tensor(chunk[0]))

    def check_changes(self, changes: Changes) -> None:
        """Refuse everyday changes under which the labels would not stay true."""
        if changes.geometric and self.locates:
            still = ", ".join(name for name, one in CHANGES.items() if not one.geometric)
            raise FeintError(
                f"An audit of --task {self.name} takes only changes that move nothing; choose "
                f"among {still}, or run feint stress for rotation, shift and scale."
            )

    def setup(self, model: Model, first: Shard, batch_size: int | None) -> Runtime:
        """The runtime that calls the model, tried on the `first` shard."""
        model = probe_model(model, first.x, quantities=True)
        require_one_output(model, labelled=False)
        return setup(model, self.goal, first.x, batch_size)

    @abstractmethod
    def ground_truth(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        """The shard with the labels that the report shows, and the goal's `y` (batch × ...)."""

    @abstractmethod
    def describe(self) -> str:
        """The goal in words."""

    def record(self) -> dict[str, Any]:
        """The options that give this goal again, as plain data."""
        return {}

    def goal_record(self) -> Any:
        """The `goal` of `report.json`."""
        return {"task": self.name, "text": self.describe(), **self.record()}

    def columns(self, state: AttackState) -> dict[str, Tensor]:
        """More to keep of a searched shard, each as batch × ..., for `Result.task_columns`."""
        return {}

    def columns_hold(
        self, runtime: Runtime, x: Tensor, points: Tensor, y: Tensor, stored: Mapping[str, Tensor]
    ) -> Tensor:
        """For `verify`: whether each input's `stored` columns are what the model gives (batch).

        `points` has each input's stored example, or the input itself if it has none.
        """
        return torch.ones(len(x), dtype=torch.bool)

    def whole_truth(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        """As `ground_truth`, but with any part of `y` that an attack has no need to aim at."""
        return self.ground_truth(runtime, shard)

    def moved_truth(self, y: Tensor, movement: Movement) -> Tensor:
        """The goal's `y` for pictures that were turned, shifted or scaled."""
        return y

    def score(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """For each input (batch): how many of what is `scored` are right, and of how many."""
        right = self.goal.right(outputs, y).long()
        return right, torch.ones_like(right)

    def describe_score(self) -> str:
        """What `score` counts as wrong, in words."""
        return self.describe()

    def outcome_in_words(self, outputs: Tensor, y: Tensor) -> str:
        """What the model made of a batch of one input, as a picture's caption."""
        answer: Any = self.goal.answers(outputs, y)[0].tolist()
        if self.has_classes:
            return class_name(self.names, answer)
        return self.answer_in_words(self.names, answer if isinstance(answer, list) else [answer])

    def clean_columns(self, runtime: Runtime, outputs: Tensor, y: Tensor) -> dict[str, Tensor]:
        """The `columns` that `useless` reads, from the outputs for the inputs as they are."""
        return {}

    @staticmethod
    def outputs(runtime: Runtime, shard: Shard) -> Tensor:
        """The model's outputs for the clean inputs (batch × outputs), on the CPU."""
        return runtime.judge(shard.x.to(runtime.exact.model.device))[0].cpu()

    @classmethod
    def for_module(cls, module: object) -> type[Task]:
        """The task itself, or its subclass that is `only_for` such a module."""
        special = (s for s in cls.__subclasses__() if s.only_for and isinstance(module, s.only_for))
        return next(special, cls)

    @classmethod
    def named_classes(cls, own: Classes, given: Classes) -> Classes:
        """The classes of a model that has its `own`, when `--classes` are `given`."""
        return given

    @classmethod
    def stored_options(cls, record: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `record`. A stranger may have written it, so no option may name a file."""
        options = {name: record[name] for name in GoalOptions.specs() if name in record}
        if options.get("target") is not None:
            options["target"] = ClassIndices(torch.tensor(options["target"]))
        return options

    @classmethod
    def answer_in_words(cls, names: Sequence[str] | None, answer: list[Any]) -> str:
        """An answer that is no single class or text, for the report."""
        return ", ".join(f"{value:.5g}" for value in answer[:6]) + ", …" * (len(answer) > 6)

    @classmethod
    def counts(cls, result: Result) -> Counts:
        """What the result's accuracies and its verdict follow from."""
        flags = result.clean, result.robust, result.settled, result.proved
        return Counts(torch.ones_like(result.clean), *flags)

    @classmethod
    def useless(cls, columns: Mapping[str, Tensor]) -> str | None:
        """Why no figure means anything, if the task's own `columns` show that."""
        return None

    @classmethod
    def panels(cls, result: Result, exhibit: Exhibit) -> list[Panel] | None:
        """An example's pictures, if not the usual: the input, the example, and any more."""
        return None

    @classmethod
    def totals(cls, result: Result) -> dict[str, Any]:
        """More fields for `report.json`. `verify` derives them again."""
        return {}

    @classmethod
    def headline(cls, result: Result) -> str | None:
        """What happened, in a sentence, if that is no count of the inputs that were fooled."""
        return None

    @classmethod
    def harm(cls, result: Result) -> str:
        """What a successful change did, as in "Crafted changes ... on 12 of the 50 inputs"."""
        if result.goal.get("target") is not None:
            return "made the model give the attacker's answer"
        return "fooled the model" if result.labelled else "flipped the model's answer"

    @classmethod
    def figures(cls, result: Result, robust: tuple[str, str]) -> list[Figure] | None:
        """The main numbers, in place of the accuracies. `robust` is that share and its detail."""
        return None

    @classmethod
    def sections(cls, result: Result) -> list[Section]:
        """More sections for the report."""
        return []


class StructuredTask(Task):
    """A task whose answers are structures, such as boxes or text, decoded from the outputs.

    Its margins only guide a descent, and the model's passes are slow.
    """

    reads_labels = full_search = exact_margins = False
    scans = checks_consistency = doubts_constant = False

    def plain_runtime(self, model: Model, first: Shard, batch_size: int | None) -> Runtime:
        """A runtime that calls the model as it is, without probing what it takes and returns."""
        engine = Engine(model, self.goal)
        runtime = Runtime(engine, engine, Batches(batch_size or 1))
        if batch_size is None:
            size_batches(runtime, first.x[:1], least=1)
        return runtime
