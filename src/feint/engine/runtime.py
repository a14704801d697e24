"""Sets a model up for the search: its batch size, its smoothing and a fast copy to trust."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.certify.linear import Linear
from feint.engine import fast_copy
from feint.engine.batching import Batches
from feint.engine.cuda_graphs import GraphEngine
from feint.engine.engine import Engine
from feint.engine.gradients.twin import TwinGradients
from feint.engine.journal import Journal
from feint.errors import FeintError
from feint.goals import Goal, Moved
from feint.graph import ops
from feint.models.model import Model, Rebuildable
from feint.models.readout import two_class_readout
from feint.models.twin import float_twin, follows
from feint.threats.threat import Threat

#: Inputs on which the smoothing is measured and a copy is compared with the model.
_SAMPLE = 16
#: On a CPU, this many do if each has more activations than a batch should: each is a large sample.
_LARGE_SAMPLE = 4
#: Bytes of activations in a batch: a CPU is quickest within its cache, a GPU when it is full.
_CPU_BYTES, _GPU_BYTES = 2**23, 2**31
_CPU_ROWS, _GPU_ROWS = 256, 512
#: A copy's margins may differ by this share of their size, and its gradients by this cosine.
_MARGIN_TOLERANCE, LEAST_COSINE = 0.03, 0.9
#: With fewer bytes of activations than this, a call costs more than its inputs do.
_TINY_BYTES = 2**11
#: A random model's gradients are means over this many draws, and its answer a vote of this many.
_DRAWS, VOTES = 8, 64
#: A quantised model's rounding is measured on so many of each input's closest targets.
_NEAREST = 4
T = TypeVar("T")
#: Why gradients cannot be relied on. `search/causes.py` puts each in words.
GradientFault = Literal["blind", "jumps", "closed", "labels", "trees", "misread"]


@dataclass
class Diagnosis:
    """How well the search sees what the model does, and what more it needs to."""

    #: Why no input can be said to have withstood it. Until the model is examined, none can.
    cause: GradientFault | None = "blind"
    #: The operators between input and scores that it does not follow by itself.
    blind: frozenset[str] = frozenset()
    #: Why a tree ensemble could not be decided exactly. It follows "because".
    trees: str = ""
    #: Other gradients to try besides the runtime's own.
    guides: list[Engine] = field(default_factory=list)
    #: The engine that shows the model's discrete choices, and how many each input has.
    gated: Engine | None = None
    gates: int = 0
    #: True finite differences, where they are too costly for more than a few steps.
    differences: Engine | None = None
    #: For a quantised model, the standard deviation of the noise that rounding adds to a margin.
    rounding: float = 0.0


@dataclass
class Runtime:
    """The engines that one audit runs on, and what has been measured of the model.

    It can run the model as soon as it is made. `setup` measures the model; `search/diagnosis.py`
    chooses gradients; `tune` finds `fast`. Until then each field's default is the safe one.
    """

    #: Its outputs are those of the user's own module, so only it can declare an input fooled.
    #: After `use_gradients` its module may be a wrapper, which changes the gradients alone.
    exact: Engine
    #: Where the search spends its passes: a checked copy, or `exact` itself.
    fast: Engine
    batches: Batches
    #: What `fast` is, in words.
    path: str = "the model's own module"
    #: Where the gradients come from, in words.
    gradients: str = "the model's own"
    #: The number of the model's outputs, and the bytes of activations that it keeps for an input.
    outputs: int = 0
    footprint: int = 0
    journal: Journal = field(default_factory=Journal)
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    #: The model's closed form, if it has one.
    linear: Linear | None = None
    #: Whether a random model is searched by its mean outputs, as votes rank only the winner.
    averaged: bool = False
    #: For a quantised model, its float twin, from which all gradients come.
    twin: Runtime | None = None
    #: For a task with engines of its own: sets `diagnosis`, and `fast` if that is allowed, from
    #: some inputs and their `y`.
    prepare: Callable[[Runtime, Tensor, Tensor, bool], None] | None = None

    @property
    def model(self) -> Model:
        return self.exact.model

    @property
    def goal(self) -> Goal:
        return self.exact.goal

    def use_gradients(self, name: str, engine: Engine) -> None:
        """Take all gradients from this engine, whose margins are the model's own."""
        self.gradients, self.exact, self.fast = name, engine, engine

    def once(
        self, rows: Tensor, generator: torch.Generator, work: Callable[[], tuple[Tensor, ...]]
    ) -> tuple[Tensor, ...]:
        """The result of `work` on these rows; from the journal, if an interrupted run has it."""
        return self.journal.once(rows, generator, self.model.cost, work)

    @property
    def random(self) -> bool:
        return self.model.draws > 1

    @property
    def by_single_calls(self) -> bool:
        """Whether it is random, and not by rooms, for which the goal itself is a vote."""
        return self.random and self.model.medium is None

    def judge(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The user's own model's outputs, and its scores, each batch × outputs.

        A random model's outputs are its votes over fresh draws, and its scores their mean.
        """
        model, rows = self.model, torch.arange(len(points), device=points.device)

        def read(part: Tensor) -> Tensor:
            if not self.random:
                return torch.stack(model.judge(points[part]), 1)
            draws = [model.read(points[part]) for _ in range(VOTES)]
            outputs, scores = map(torch.stack, zip(*draws, strict=True))
            if self.averaged or not self.goal.votes:
                return torch.stack([outputs.mean(0), scores.mean(0)], 1)
            votes = F.one_hot(outputs.argmax(2), outputs.shape[2]).to(scores)
            return torch.stack([votes.mean(0), scores.mean(0)], 1)

        with torch.no_grad():
            both = self.batches.map(rows, read)
        return both[:, 0], both[:, 1]

    def single_calls(
        self, points: Tensor, y: Tensor, wrong: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each point, the share of a random model's fresh calls whose outputs are `wrong`.

        Also returns the outputs of one right call and of one wrong call, as far as there are any.
        """

        def calls(part: Tensor) -> Tensor:
            outputs = torch.stack([self.model.output(points[part]) for _ in range(VOTES)])
            flags = torch.stack([wrong(one, y[part]) for one in outputs]).to(outputs)
            rows = torch.arange(len(part), device=part.device)
            some = outputs[flags.argmin(0), rows], outputs[flags.argmax(0), rows]
            return torch.stack([flags.mean(0)[:, None].expand_as(some[0]), *some], 1)

        with torch.no_grad():
            found = self.batches.map(torch.arange(len(points), device=points.device), calls)
        return found[:, 0, 0].double(), found[:, 1], found[:, 2]

    def error_rates(self, points: Tensor, y: Tensor) -> Tensor:
        """For each point, the share of a random model's fresh calls that it fools."""
        return self.single_calls(points, y, self.goal.fooled)[0]

    def on_sample(
        self, x: Tensor, y: Tensor, work: Callable[[Tensor, Tensor], T], count: int = _SAMPLE
    ) -> T:
        """Do `work` on a few of the inputs and their labels, spread over the whole."""
        rows, to = torch.arange(0, len(x), max(1, len(x) // count))[:count], self.model.device
        return self.batches.first(rows, lambda part: work(x[part].to(to), y[part].to(to)))[1]


def setup(
    model: Model, goal: Goal, x: Tensor, batch_size: int | None, two_classes: bool = True
) -> Runtime:
    """Try a fitted model on a few inputs. A single output stands for `two_classes`, if known to."""
    exact = Engine(model, goal)
    runtime = Runtime(exact, exact, Batches(model.most or batch_size or _SAMPLE))
    start, few = runtime.batches.size, x[:8].to(model.device)
    if runtime.judge(few[:1])[0].shape[1] == 1 and goal.votes:
        read_one_output(runtime, x, two_classes)
    first, again = (runtime.judge(few)[1].nan_to_num(0, 0, 0) for _ in range(2))
    spread = (first.amax(1) - first.amin(1)).max()
    if (first - again).abs().max() > 1e-3 * (goal.tolerance if isinstance(goal, Moved) else spread):
        model.draws = _DRAWS
    runtime.outputs = first.shape[1]
    use_twin(runtime, few)
    measure(runtime, few)
    if batch_size is None and runtime.batches.size == start:
        size_batches(runtime, few)
    return runtime


def use_twin(runtime: Runtime, x: Tensor) -> None:
    """If the model is quantised, take its gradients from its float twin."""
    if (twin := float_twin(runtime.model, x)) is not None:
        engine = Engine(twin, runtime.goal)
        runtime.twin = Runtime(engine, engine, runtime.batches, outputs=runtime.outputs)
        guided = TwinGradients(runtime.model, runtime.goal, runtime.twin)
        runtime.use_gradients(
            "from a float copy of the quantised model, whose own runtime gives every answer", guided
        )
        runtime.footprint = measure(runtime.twin, x)


def read_one_output(runtime: Runtime, x: Tensor, two_classes: bool) -> None:
    """Make a single output two scores, or ask what it means."""
    model = runtime.model
    seen = runtime.judge(x[:: max(1, len(x) // 128)].to(model.device))[0]
    if not two_classes:
        raise FeintError(
            "The model has a single output: is it a logit or a quantity? For a logit or a "
            "probability give --logit, or labels of 0 and 1. For a quantity give --tolerance, the "
            "most that it may move."
        )
    if not seen.frac().any() and seen.max() > 1:
        raise FeintError("The model returns labels as floats; return integers, or its scores.")
    with torch.no_grad():
        few = x[[0] * model.least].to(model.device)
        model.readout = two_class_readout(model.raw, few, seen, model.inside)


def measure(runtime: Runtime, x: Tensor) -> int:
    """The runtime's `footprint`, which is guessed for a model that may not be looked into."""
    model = runtime.model
    if not runtime.footprint:
        work = partial(_activation_bytes, model) if model.inside else lambda x: 32 * x[0].nbytes
        runtime.footprint = runtime.batches.first(x[:2].to(model.device), work)[1]
    return runtime.footprint


def size_batches(runtime: Runtime, x: Tensor, least: int = 8) -> None:
    """Choose the batch size from the model's size."""
    model, size = runtime.model, measure(runtime, x)
    if model.most is None:
        on_cpu = model.device.type == "cpu"
        room, most = (_CPU_BYTES, _CPU_ROWS) if on_cpu else (_GPU_BYTES, _GPU_ROWS)
        runtime.batches.size = min(most, max(least, 2 ** (room // size).bit_length()))
        if size < _TINY_BYTES:
            runtime.batches.size *= 8


def _activation_bytes(model: Model, x: Tensor) -> int:
    """What a backward pass keeps for one input, weights aside."""
    kept = {0: 4 * x.nbytes}  # the search's own copies of the input

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            kept[tensor.untyped_storage().data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        try:
            model(x.clone().requires_grad_())
        except FeintError:
            model.differentiable = False
    replays = model.module.replays() if isinstance(model.module, Rebuildable) else []
    fixed = chain(model.module.parameters(), *(replay.constants() for replay in replays))
    weights = {one.untyped_storage().data_ptr() for one in fixed}
    return sum(size for address, size in kept.items() if address not in weights) // len(x)


def tune(
    runtime: Runtime, threat: Threat, x: Tensor, y: Tensor, fast: bool, any_radius: bool
) -> None:
    """Measure the smoothing on a sample of the inputs, and look for a copy that agrees there.

    For a search at `any_radius`, the smoothing is scaled from this threat's radius to each row's.
    """
    exact, searched = runtime.exact, runtime.twin or runtime
    large = exact.model.device.type == "cpu" and runtime.footprint > _CPU_BYTES
    count = _LARGE_SAMPLE if large and runtime.twin is None and not runtime.random else _SAMPLE
    sample = runtime.on_sample(x, y, partial(_attack, searched.exact, threat), count)
    if runtime.twin is not None:
        _measure_rounding(runtime, runtime.twin, sample)
    exact.noise = 4 * torch.finfo(exact.model.dtype).eps * sample.size
    if runtime.random:
        again = exact.margins(sample.points, sample.y) - sample.margins
        own = again.gather(1, sample.targets[:, None]).nan_to_num(0, 0, 0)
        exact.noise += float(own.std(correction=0))
    if fast:
        _find_copy(searched, sample, half=True)
    if any_radius:
        exact.smoothing.radius = None if threat.whole else threat.eps


def _measure_rounding(runtime: Runtime, twin: Runtime, sample: _Sample) -> None:
    """Compare a quantised model with its twin where the search will be: at attacked inputs."""
    diagnosis, scores = runtime.diagnosis, runtime.judge(sample.points)[1]
    apart = runtime.goal.margins(scores, sample.y) - sample.margins
    nearest = sample.margins.topk(min(_NEAREST, apart.shape[1]), largest=False).indices
    diagnosis.rounding = float(apart.gather(1, nearest).nan_to_num(0, 0, 0).square().mean().sqrt())
    if not follows(twin.judge(sample.points)[1], scores):
        diagnosis.cause, diagnosis.blind = "blind", diagnosis.blind | {ops.COARSE}


def quicken(runtime: Runtime, x: Tensor, y: Tensor, half: bool, count: int = 2) -> None:
    """Look for a copy that agrees with the model on a few inputs, with no smoothing."""
    runtime = runtime.twin or runtime
    exact = runtime.exact

    def look(x: Tensor, y: Tensor) -> _Sample:
        targets = exact.margins(x, y).argmin(1)
        margins, gradient = exact.gradient(x, y, targets)
        size = float(margins[margins.isfinite()].abs().mean().nan_to_num())
        return _Sample(x, y, targets, size, margins, gradient)

    with suppress(FeintError):  # the method itself says what it needs of the model
        _find_copy(runtime, runtime.on_sample(x, y, look, count), half)


def _find_copy(runtime: Runtime, sample: _Sample, half: bool) -> None:
    exact = runtime.exact
    if runtime.random or not exact.backpropagates or not exact.model.differentiable:
        return
    for recipe in fast_copy.recipes(exact.model, half and measure(runtime, sample.points)):
        try:
            engine = _checked_copy(runtime, recipe, sample)
        except Exception:  # whatever stops a copy from being made or run, the model still works
            continue
        if engine is not None:
            runtime.fast, runtime.path = engine, f"a checked copy ({recipe})"
            return


@dataclass
class _Sample:
    """Attacked inputs, and what the user's own model makes of them."""

    points: Tensor
    y: Tensor
    targets: Tensor
    #: The usual size of a margin.
    size: float
    margins: Tensor
    gradient: Tensor


def fit_smoothing(exact: Engine, threat: Threat, x: Tensor, y: Tensor, targets: Tensor) -> Tensor:
    """Measure how far a step across the threat moves each layer. Returns the moved inputs."""
    # A random change gives the first widths, since the true gradient may be zero at the inputs.
    points = threat.sample(x, torch.Generator(x.device).manual_seed(0))
    exact.smoothing.measure(exact.model, x, points)
    _, gradient = exact.gradient(points, y, targets, x.new_full((len(x),), 0.5))
    points = threat.step(x, points, -gradient)
    exact.smoothing.measure(exact.model, x, points)
    return points


def _attack(exact: Engine, threat: Threat, x: Tensor, y: Tensor) -> _Sample:
    clean = exact.margins(x, y)
    targets = clean.argmin(1)
    points = fit_smoothing(exact, threat, x, y, targets)
    margins, gradient = exact.gradient(points, y, targets)
    size = (clean.abs() + margins.abs()).gather(1, targets[:, None]).nan_to_num(0, 0, 0).mean()
    return _Sample(points, y, targets, float(size), margins, gradient)


def _checked_copy(runtime: Runtime, recipe: fast_copy.Recipe, sample: _Sample) -> Engine | None:
    exact, goal = runtime.exact, runtime.goal
    model = fast_copy.make(exact.model, recipe, sample.points)
    on_gpu = model.device.type == "cuda" and model.most is None
    engine = GraphEngine(model, goal, runtime.batches) if on_gpu else Engine(model, goal)
    engine.smoothing, engine.interior = exact.smoothing, exact.interior
    if recipe.dtype == torch.float16:
        engine.gain = min(2.0**10, 2.0**-4 / max(float(sample.gradient.abs().max()), 1e-30))
    for _ in range(1 + on_gpu):  # the second call records a graph, which may fail too
        margins, gradient = engine.gradient(sample.points, sample.y, sample.targets)

    apart = (margins - sample.margins).where(margins != sample.margins, 0.0)
    error = float(apart.gather(1, sample.targets[:, None]).abs().max())
    wanted = F.normalize(sample.gradient.flatten(1).double(), eps=1e-300)
    cosine = (wanted * F.normalize(gradient.flatten(1).double(), eps=1e-300)).sum(1)
    if error <= _MARGIN_TOLERANCE * sample.size and (cosine >= LEAST_COSINE)[wanted.any(1)].all():
        engine.noise = 2 * error + 1e-5 * sample.size + exact.noise
        return engine
    return None
