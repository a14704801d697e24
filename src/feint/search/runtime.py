"""Sets a model up for the search: its batch size, its smoothing and a fast copy to trust."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.core.errors import FeintError
from feint.core.goal import Goal
from feint.core.model import Model
from feint.core.readout import find_readout
from feint.core.threat import Threat
from feint.search import fast_copy
from feint.search.batches import Batches
from feint.search.engine import Engine
from feint.search.graphs import GraphEngine

#: Inputs on which the smoothing is measured and a copy is compared with the model.
_SAMPLE = 16
#: Bytes of activations in a batch: a CPU is quickest within its cache, a GPU when it is full.
_CPU_BYTES, _GPU_BYTES = 2**23, 2**31
_CPU_ROWS, _GPU_ROWS = 256, 512
#: A copy's margins may differ by this share of their size, and its gradients by this cosine.
_MARGIN_TOLERANCE, _LEAST_COSINE = 0.03, 0.9


@dataclass
class Runtime:
    """The engines that one audit runs on."""

    #: The user's own module. Only this one can declare an input fooled.
    exact: Engine
    #: Where the search spends its passes: a checked copy, or `exact` itself.
    fast: Engine
    batches: Batches
    #: What `fast` is, in words.
    path: str = "the model's own module"
    #: Whether the same input gave different scores.
    random: bool = False

    def judge(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The user's own model's outputs, and its scores."""
        model, rows = self.exact.model, torch.arange(len(points), device=points.device)
        with torch.no_grad():
            both = self.batches.map(
                rows, lambda part: torch.stack(model.readout(model.output, points[part]), 1)
            )
        return both[:, 0], both[:, 1]


def meet(model: Model, goal: Goal, x: Tensor, batch_size: int | None) -> tuple[Runtime, int, int]:
    """Try the model on a few inputs. Returns a runtime, its classes and its bytes an input."""
    exact = Engine(model, goal)
    runtime = Runtime(exact, exact, Batches(batch_size or _SAMPLE))
    x = x[:4].to(model.device)
    first, again = runtime.judge(x)[0], runtime.judge(x)[0]
    if first.shape[1] < 2:
        raise FeintError("The model returns one number; make it return a score for each class.")
    rows = torch.arange(min(len(x), 2), device=x.device)
    _, size = runtime.batches.first(rows, lambda part: _activation_bytes(model, x[part]))
    runtime.random = bool((first - again).abs().max() > 1e-3 * (first.max() - first.min()))
    with torch.no_grad():
        model.readout = find_readout(model.output, x[: runtime.batches.size])
    if batch_size is None and runtime.batches.size == _SAMPLE:
        room, most = (_CPU_BYTES, _CPU_ROWS) if x.is_cpu else (_GPU_BYTES, _GPU_ROWS)
        runtime.batches.size = min(most, max(8, 2 ** (room // size).bit_length()))
    return runtime, first.shape[1], size


def _activation_bytes(model: Model, x: Tensor) -> int:
    """What a backward pass keeps for one input, weights aside."""
    weights = {p.untyped_storage().data_ptr() for p in model.module.parameters()}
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
    return sum(size for address, size in kept.items() if address not in weights) // len(x)


def tune(runtime: Runtime, threat: Threat, x: Tensor, y: Tensor, size: int, fast: bool) -> None:
    """Measure the smoothing on a sample of the inputs, and look for a copy that agrees there."""
    exact, device = runtime.exact, runtime.exact.model.device
    exact.interior = threat.interior()
    rows = torch.arange(0, len(x), max(1, len(x) // _SAMPLE))[:_SAMPLE]
    _, sample = runtime.batches.first(
        rows, lambda part: _attack(exact, threat, x[part].to(device), y[part].to(device))
    )
    exact.noise = 4 * torch.finfo(exact.model.dtype).eps * sample.size
    if not fast or runtime.random:
        return
    for recipe in fast_copy.recipes(exact.model, size):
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
    routes: Tensor
    #: The usual size of a margin.
    size: float
    margins: Tensor
    gradient: Tensor


def _attack(exact: Engine, threat: Threat, x: Tensor, y: Tensor) -> _Sample:
    clean = exact.margins(x, y)
    routes = clean.argmin(1)
    # A random change gives the first widths, since the true gradient may be zero at the inputs.
    points = threat.draw(x, torch.Generator(x.device).manual_seed(0))
    exact.smoothing.measure(exact.model, x, points)
    _, gradient = exact.gradient(points, y, routes, x.new_full((len(x),), 0.5))
    points = threat.around(x)(points - threat.steepest(gradient) * threat.eps * threat.stride)
    exact.smoothing.measure(exact.model, x, points)
    margins, gradient = exact.gradient(points, y, routes)
    size = (clean.abs() + margins.abs()).gather(1, routes[:, None]).nan_to_num(0, 0, 0).mean()
    return _Sample(points, y, routes, float(size), margins, gradient)


def _checked_copy(runtime: Runtime, recipe: fast_copy.Recipe, sample: _Sample) -> Engine | None:
    exact = runtime.exact
    model = fast_copy.make(exact.model, recipe, sample.points)
    on_gpu = model.device.type == "cuda"
    engine = (
        GraphEngine(model, exact.goal, runtime.batches) if on_gpu else Engine(model, exact.goal)
    )
    engine.smoothing, engine.interior = exact.smoothing, exact.interior
    if recipe.dtype == torch.float16:
        engine.gain = min(2.0**10, 2.0**-4 / max(float(sample.gradient.abs().max()), 1e-30))
    margins, gradient = engine.gradient(sample.points, sample.y, sample.routes)

    error = float((margins - sample.margins).gather(1, sample.routes[:, None]).abs().max())
    wanted = F.normalize(sample.gradient.flatten(1).double(), eps=1e-300)
    cosine = (wanted * F.normalize(gradient.flatten(1).double(), eps=1e-300)).sum(1)
    if error <= _MARGIN_TOLERANCE * sample.size and (cosine >= _LEAST_COSINE)[wanted.any(1)].all():
        engine.noise = 2 * error + 1e-5 * sample.size + exact.noise
        return engine
    return None
