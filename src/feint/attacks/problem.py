"""What every method is given: a model that is ready to call, a threat, a goal and the inputs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

import torch
from torch import Tensor

from feint import parsing as typed
from feint.data.masks import with_mask
from feint.data.shards import as_inputs, as_labels, as_tensor
from feint.engine.batching import Batches
from feint.engine.engine import Engine
from feint.engine.runtime import Runtime, quicken, read_one_output, size_batches, use_twin
from feint.errors import FeintError
from feint.goals import Goal, Moved, check_classes, make_goal
from feint.models.calling import (
    has_embedding,
    probe_model,
    refuse_token_ids,
    require_one_class,
    require_one_output,
)
from feint.models.functions import Function
from feint.models.load import load_model
from feint.models.model import Cost, Model, pick_device, wrap_module
from feint.models.readout import Readout, are_probabilities
from feint.models.refusals import no_tolerance
from feint.randomness import seeded
from feint.search.batch import Batch
from feint.tasks import task_named
from feint.threats.lp import make_threat
from feint.threats.threat import Threat, per_row

#: So few inputs go through at once, without a look at the model's size.
_FEW = 32
#: A quicker copy repays its making after so many passes of a small model, or of a large one.
_SMALL_PASSES, _LARGE_PASSES, _LARGE_WEIGHTS = 1500, 200, 10**6
#: A black-box method works on up to so many batches at once, and up to so many bytes of inputs.
_POOLED, _POOLED_BYTES = 4, 2**21
#: Of a model that returns only labels, these are told apart.
_LABELS = 1024


class Options(TypedDict, total=False):
    """What every method takes besides its own settings."""

    #: The class to reach, or one for each input.
    target: int | Sequence[int] | Tensor | None
    #: Success is the true class out of, or the target in, the highest `top_k`.
    top_k: int
    #: For a model of quantities, success is an output that moves by more than this.
    tolerance: float | None
    #: Says that a single output is a logit or a probability, where no labels show it.
    logit: bool
    #: True where an input may change.
    mask: Any
    #: The lowest and highest value of an input; 0 and 1 by default.
    input_range: tuple[float, float]
    #: Drop fooled inputs, stop stalled ones and allow half precision.
    early_stop: bool
    seed: int
    batch_size: int | None
    #: If false, only the model itself is called, never a quicker copy.
    fast: bool
    #: The passes, or queries, and the seconds are added to this.
    cost: Cost


@dataclass
class Problem:
    """What an attack works on: inputs `x`, batch × input shape, and the goal's labels `y`."""

    #: The attack's name, for messages.
    name: str
    runtime: Runtime
    #: Without a radius from the user, its `eps` allows every change.
    threat: Threat
    has_radius: bool
    x: Tensor
    y: Tensor
    generator: torch.Generator
    early_stop: bool = False
    fast: bool = True
    #: Queries that the set-up has taken from each input's budget.
    spent: int = 0
    #: What a method has made once and can use again, on the next inputs.
    kept: dict[str, Any] = field(default_factory=dict)
    #: If true, a method makes what it keeps and attacks nothing.
    prepare_only: bool = False
    #: Where the points are handed back, if that is not where `x` is.
    home: torch.device | None = None

    @property
    def goal(self) -> Goal:
        return self.runtime.goal

    @property
    def unbounded(self) -> Threat:
        return replace(self.threat, eps=self.threat.far_radius(self.x.shape[1:]))

    def engine(self, passes: int, exact: bool = False) -> Engine:
        """Where to spend so many passes on each input. If `exact`, in the model's own precision."""
        passes *= len(self.x) * (self.fast and "copy" not in self.kept)
        weights = (p.numel() for p in (self.runtime.twin or self.runtime).model.module.parameters())
        if passes >= _SMALL_PASSES or (passes >= _LARGE_PASSES and sum(weights) >= _LARGE_WEIGHTS):
            half = self.early_stop or (self.x.is_cuda and not exact)
            quicken(self.runtime, self.x, self.y, half)
        self.kept["copy"] = True
        return self.runtime.fast

    def pooled(self) -> Problem:
        """The same, with several batches searched as one; the model still gets one at a time.

        Calls then stay full as inputs drop out, and a step's own cost is shared by more of them.
        """
        runtime, size = self.runtime, self.runtime.batches.size
        if (rows := min(_POOLED * size, _POOLED_BYTES // self.x[0].nbytes, len(self.x))) <= size:
            return self
        split = runtime.exact.pursuing(self.goal)
        split.model = replace(split.model, most=min(size, split.model.most or size))
        return replace(self, runtime=replace(runtime, exact=split, batches=Batches(rows)))

    def each_batch(self, work: Callable[[Batch], Tensor], threat: Threat | None = None) -> Tensor:
        """The points that `work` gives, for all of the inputs."""
        x, y = self.x, self.y
        if self.prepare_only:
            return x

        def attacked(part: Tensor) -> Tensor:
            inputs, aims = (x, y) if len(part) == len(x) else (x[part], y[part])
            batch = Batch(threat or self.threat, inputs, aims)
            found = self.runtime.once(part, self.generator, lambda: (work(batch),))
            return batch.threat.round_inside(inputs, found[0])

        points = self.runtime.batches.map(torch.arange(len(x), device=x.device), attacked)
        return points.to(self.home or x.device)

    def within(self, points: Tensor) -> Tensor:
        """The points, with the input itself wherever a change is larger than the radius."""
        if self.has_radius:
            points = points.to(self.x.device)
            points = points.where(per_row(self.threat.contains(self.x, points), points), self.x)
        return points.to(self.home or self.x.device)

    def budget(self, queries: int) -> int:
        """What is left of so many queries for each input."""
        if (left := typed.whole("--queries", queries, 1) - self.spent) < 1 + self.spent:
            raise FeintError(
                f"--queries {queries} leaves too few to search with, since setting up takes "
                f"{self.spent} for each input; give hundreds."
            )
        return left


def no_gradients(name: str, labels_only: bool) -> FeintError:
    """The error for a gradient method on a model without gradients."""
    gives, methods = ("only labels", "rays") if labels_only else ("no gradients", "square, rays")
    return FeintError(
        f"{name} needs gradients, and the model gives {gives}; use the method {methods}, "
        "hop_skip_jump or surrogate, or run an audit, which restores hidden gradients."
    )


@contextmanager
def open_problem(
    name: str, check: Callable[[str, Threat, Goal, bool], None], white_box: bool,
    model: Any, x: Any, y: Any, eps: Any, norm: str, options: Options,
) -> Iterator[Problem]:  # fmt: skip
    """Read and `check` a user's arguments, and borrow the model for as long as the attack runs."""
    started, target = time.perf_counter(), options.get("target")
    goal = make_goal(target is not None, options.get("top_k", 1), options.get("tolerance"))
    radius = 0.0 if eps is None else typed.radius(eps)
    threat = make_threat(norm, radius, options.get("input_range", (0, 1)))
    check(name, threat, goal, eps is not None)
    seed = typed.whole("seed", options.get("seed", 0), 0)
    loaded = load_model(model)
    if "tolerance" in task_named(loaded.task).takes and not isinstance(goal, Moved):
        raise no_tolerance()
    module = loaded.module
    device = x.device if isinstance(x, Tensor) and isinstance(module, Function) else None
    device = pick_device(device, module)
    with torch.inference_mode(False), seeded(seed, device), wrap_module(module, device) as wrapped:
        x = x.detach() if isinstance(x, Tensor) else as_tensor(x)
        if has_embedding(wrapped):
            refuse_token_ids(wrapped, x)
        dtype = torch.float64 if x.dtype == torch.float64 else wrapped.input_dtype
        x = x.clone() if x.is_inference() else x
        x = as_inputs(x.to(wrapped.device), torch.arange(len(x)), threat.bounds, dtype)
        threat = with_mask(threat, options.get("mask"), x.shape[1:])
        if eps is None:
            threat = replace(threat, eps=threat.widest(x.shape[1:]))
        else:
            threat.check_radius(x.shape[1:])
        labels = None if y is None or isinstance(goal, Moved) else _labels("y", y, x)
        wrapped.inside = white_box
        runtime = _runtime(wrapped, goal, x, labels, options)
        aims = _goal_labels(runtime, x, labels, target)
        generator = torch.Generator(wrapped.device).manual_seed(seed)
        switches = options.get("early_stop", False), options.get("fast", True)
        spent = -(-wrapped.cost.forward // len(x))
        given = name, runtime, threat, eps is not None, x, aims, generator
        yield Problem(*given, *switches, spent, home=wrapped.module_device)
    if (cost := options.get("cost")) is not None:
        cost.forward += wrapped.cost.forward
        cost.backward += wrapped.cost.backward
        cost.seconds += time.perf_counter() - started


def _labels(name: str, given: Any, x: Tensor) -> Tensor:
    values = as_tensor(given)
    values = values.expand(len(x)) if not values.ndim else values
    if len(values) != len(x):
        raise FeintError(f"There are {len(x)} inputs but {len(values)} in {name}; give one each.")
    if values.dtype != torch.long or values.ndim > 1:
        values = as_labels(values, torch.arange(len(x)))
    return values.to(x.device, copy=True)


def _runtime(model: Model, goal: Goal, x: Tensor, y: Tensor | None, options: Options) -> Runtime:
    """Set the model up. An attack counts queries, so unlike an audit this takes one small pass."""
    model.label_count = lambda: _LABELS
    if isinstance(model.module, Function):
        model.module.labels = lambda: [str(label) for label in range(_LABELS)]
    try:
        with torch.no_grad():
            out = model.raw(x[:2])
    except FeintError:
        out = None
    quantities = isinstance(goal, Moved)
    if out is None or model.choices > 1 or (model.inside and not quantities and out.min() >= 0):
        model = probe_model(model, x, y, quantities)
        require_one_output(model, y is not None)
        with torch.no_grad():
            out = model.output(x[:1])
    elif not quantities and out.shape[1] > 1:
        model.readout = Readout(log=are_probabilities(out))
    if y is None and not quantities and out.min() >= 0 and not are_probabilities(out):
        require_one_class(model, x)
    size = options.get("batch_size")
    size = None if size is None else typed.whole("batch_size", size, 1)
    engine = Engine(model, goal)
    runtime = Runtime(engine, engine, Batches(model.most or size or _FEW))
    if out.shape[1] == 1 and not quantities:
        read_one_output(runtime, x, options.get("logit", False) or y is not None)
    use_twin(runtime, x)
    if len(x) > _FEW and size is None:
        size_batches(runtime, x)
    runtime.outputs = out.shape[1] if quantities else max(2, out.shape[1])
    return runtime


def _goal_labels(runtime: Runtime, x: Tensor, y: Tensor | None, target: Any) -> Tensor:
    """The classes; with a target, batch × (class, target); or for quantities the clean outputs."""
    goal, classes = runtime.goal, runtime.outputs
    if isinstance(goal, Moved):
        return runtime.judge(x)[0]
    check_classes(goal, classes)
    y = runtime.judge(x)[0].argmax(1) if y is None else y
    aims = y if target is None else torch.stack([y, _labels("target", target, x)], 1)
    lowest, highest = aims.aminmax()
    if lowest < 0 or highest >= classes:
        odd = int(lowest if lowest < 0 else highest)
        raise FeintError(
            f"The {'label' if odd in y else 'target'} {odd} is not one of the model's classes; "
            f"give one from 0 to {classes - 1}."
        )
    return aims
