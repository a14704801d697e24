"""The features that a neuron in some layer would read, and the direction that singles one out."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.engine.batching import Batches
from feint.graph.capture import with_free_batch
from feint.graph.layers import with_layer_modules
from feint.stealth.subject import Subject

KINDS = ("whitened", "centred", "raw")
NO_LAYERS = (
    "The model has no linear layer or convolution that can be read. TorchScript has none, and a "
    ".pt2 file may need exporting with a free batch size."
)
#: Whitening is fitted on at most this many inputs and rows, with a ridge of this share of the
#: mean variance.
_FIT_INPUTS, _FIT_ROWS, _RIDGE = 512, 1024, 0.01
#: Of a trigger's patches or tokens, this many of the longest are considered. In haste, fewer are
#: where rows are wider than the number fitted: nearly any of them then singles the trigger out.
_POSITIONS, _HASTY_POSITIONS = 16, 4
Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


def fit_size(inputs: int) -> int:
    """How many of the inputs go to fitting. The rest are held out."""
    return min(inputs // 2, _FIT_INPUTS)


@dataclass(frozen=True)
class Layer:
    """A linear layer or a convolution. Each of its units reads one *row* at each position."""

    name: str
    module: nn.Linear | Convolution
    positions: int

    @property
    def dimension(self) -> int:
        return self.module.weight[0].numel() * getattr(self.module, "groups", 1)

    def _patches(self, h: Tensor) -> Tensor:
        """A view of a convolution's input: inputs × positions... × channels × kernel..."""
        conv = self.module
        assert isinstance(conv, Convolution)
        mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
        h, rank = F.pad(h, conv._reversed_padding_repeated_twice, mode), len(conv.stride)
        for axis, (k, s, d) in enumerate(
            zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)
        ):
            h = h.unfold(2 + axis, d * (k - 1) + 1, s)[..., ::d]
        return h.movedim(1, 1 + rank)

    def rows(self, h: Tensor, at: Tensor) -> Tensor:
        """Inputs × picks × dimension: the rows at each input's positions `at`."""
        each = torch.arange(len(h), device=h.device)[:, None]
        if isinstance(self.module, nn.Linear):
            return h.reshape(len(h), -1, h.shape[-1])[each, at].float()
        patches = self._patches(h)
        grid = patches.shape[1 : h.ndim - 1]
        strides = [grid[axis + 1 :].numel() for axis in range(len(grid))]
        where = (at // stride % n for stride, n in zip(strides, grid, strict=True))
        return patches[(each, *where)].flatten(2).float()

    def longest(self, h: Tensor, count: int = _POSITIONS) -> Tensor:
        """The few longest rows of each input."""
        if isinstance(self.module, nn.Linear):
            lengths = h.float().square().sum(-1).reshape(len(h), -1)
        else:
            energy = self._patches(h.float().square().sum(1, keepdim=True))
            lengths = energy.flatten(h.ndim - 1).sum(-1).flatten(1)
        return self.rows(h, lengths.topk(min(count, self.positions)).indices)

    def reader(self, weights: Tensor, biases: Tensor) -> nn.Module:
        """A layer like this one whose units have these weights, a row each."""
        old = self.module
        if isinstance(old, nn.Linear):
            new: Any = nn.Linear(self.dimension, len(weights), device="meta")
        else:
            kind: Any = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(old.stride) - 1]
            shape = (
                old.in_channels,
                len(weights),
                old.kernel_size,
                old.stride,
                old.padding,
                old.dilation,
            )
            new = kind(*shape, padding_mode=old.padding_mode, device="meta")
        new.weight = nn.Parameter(weights.reshape(new.weight.shape).clone())
        new.bias = nn.Parameter(biases.clone())
        return new


def by_position(reader: nn.Module, h: Tensor) -> Tensor:
    """A layer's output as inputs × positions × units."""
    z = reader(h)
    return (
        z.reshape(z.shape[0], -1, z.shape[-1]) if isinstance(reader, nn.Linear) else z.flatten(2).mT
    )


@contextmanager
def reading(layers: Sequence[Layer], visit: Callable[[Layer, Tensor], None]) -> Iterator[None]:
    """A context in which `visit` sees the input of each of these layers."""
    hooks = [
        layer.module.register_forward_pre_hook(lambda _, args, layer=layer: visit(layer, args[0]))  # type: ignore[misc]
        for layer in layers
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def with_layers(subject: Subject) -> Subject:
    """The subject with the layers of an exported program as modules, and its batch size freed."""
    model = subject.model
    module: nn.Module | None = with_layer_modules(model.module)
    if module is model.module:
        return subject
    if module is not None and model.most:
        bare = replace(model, layout=None, normalise=None)
        module = with_free_batch(module, model.most, model.prepared(subject.sample), bare.output)
    if module is None:
        return subject
    subject = copy.copy(subject)
    subject.model = replace(model, module=module, least=1 if model.most else model.least, most=None)
    if model.most:
        subject.batches = Batches(len(subject.sample))
    return subject


def find_layers(subject: Subject) -> list[Layer]:
    """The layers that run once in a forward pass, on rows that belong to one input each."""
    x, calls = subject.sample[: min(3, subject.batches.size)], []
    hooks = [
        module.register_forward_hook(
            lambda m, args, out, name=name: calls.append((name, m, args, out.shape))
        )  # type: ignore[misc]
        for name, module in subject.model.module.named_modules()
        if isinstance(module, nn.Linear | Convolution)
    ]
    try:
        with torch.no_grad():
            subject.model.output(x)
    finally:
        for hook in hooks:
            hook.remove()
    names = [name for name, *_ in calls]
    return [
        Layer(name, module, shape[1:].numel() // len(module.weight))
        for name, module, args, shape in calls
        if args and names.count(name) == 1 and shape[0] == len(x)
    ]


class Direction(NamedTuple):
    """For each trigger, an affine function of a row that is 1 at the trigger, 0 at the centre."""

    weights: Tensor
    biases: Tensor


class Geometry:
    """The mean and covariance of a layer's rows."""

    def __init__(self, rows: Tensor) -> None:
        self.mean = rows.mean(0)
        rows = rows - self.mean
        # Scaled to a mean variance of 1, so that the ridge is a constant.
        self.scale = (rows.square().mean() * len(rows)).sqrt().clamp(min=1e-30)
        self.rows = rows / self.scale
        self.wide = rows.shape[1] > len(rows)

    @cached_property
    def _gram(self) -> Tensor:
        return self.rows @ self.rows.T if self.wide else self.rows.T @ self.rows

    @cached_property
    def _factor(self) -> Tensor:
        gram = self._gram.double()
        gram.diagonal().add_(_RIDGE)
        return torch.linalg.cholesky(gram)

    @property
    def effective_dimension(self) -> float:
        """The participation ratio, (Σλ)² / Σλ², of the covariance's eigenvalues."""
        return max(1.0, float(self._gram.trace() ** 2 / self._gram.square().sum().clamp(min=1e-30)))

    def _whiten_twice(self, v: Tensor) -> Tensor:
        """A multiple of (covariance + ridge)⁻¹ v; by Woodbury's identity if rows are few."""
        if not self.wide:
            return torch.cholesky_solve(v.T.double(), self._factor).T.float()
        return (
            v - torch.cholesky_solve((self.rows @ v.T).double(), self._factor).T.float() @ self.rows
        )

    def _whitened_lengths(self, v: Tensor) -> Tensor:
        """(v, `_whiten_twice`(v)) for each row, roughly, and at under half the cost."""
        factor, right = self._factor.float(), self.rows @ v.T if self.wide else v.T
        part = torch.linalg.solve_triangular(factor, right, upper=False).square_().sum(0)
        return torch.linalg.vector_norm(v, dim=1).square() - part if self.wide else part

    def direction(self, options: Tensor, kind: str) -> Direction:
        """The paper's (·, x′) / |x′|² in these features, for the best of each trigger's rows."""
        centre = torch.zeros_like(self.mean) if kind == "raw" else self.mean
        v = options - centre
        whitened, best = kind == "whitened", v.new_zeros(len(v), dtype=torch.long)
        if v.shape[1] > 1 and whitened:
            best = self._whitened_lengths(v.flatten(0, 1)).view(len(v), -1).argmax(1)
        elif v.shape[1] > 1:
            best = torch.linalg.vector_norm(v, dim=2).argmax(1)
        v = v[torch.arange(len(v), device=v.device), best]
        w = self._whiten_twice(v) if whitened else v
        # A trigger at the very centre has no direction: its NaN fails every test of silence.
        weights = w / (w * v).sum(1, keepdim=True)
        return Direction(weights, -weights @ centre)


def _some(h: Tensor, rows: Tensor) -> Tensor:
    """These rows of a batch, in ascending order, with no copy if they are all of them."""
    return h if len(rows) == len(h) else h.index_select(0, rows.to(h.device))


class Gatherer:
    """Keeps layers' rows from forward passes, whoever runs them, on the inputs in any order.

    The first inputs in the subject's order give the rows that a geometry is fitted to. Of the next,
    so many for each layer are `triggers`, and give their longest rows.
    """

    def __init__(
        self, subject: Subject, triggers: Mapping[Layer, int], hasty: bool = False
    ) -> None:
        self.subject, self.triggers, self.split = subject, triggers, fit_size(len(subject))
        self._generator = torch.Generator().manual_seed(0)
        self._choices = {
            layer: _HASTY_POSITIONS if hasty and layer.dimension > _FIT_ROWS else _POSITIONS
            for layer in triggers
        }
        #: For each layer, parts of triggers × rows × dimension.
        self.longest: dict[Layer, list[Tensor]] = {layer: [] for layer in triggers}
        self._rows: dict[Layer, list[Tensor]] = {layer: [] for layer in triggers}
        self._outputs: list[Tensor] = []
        self._latest: list[tuple[list[Tensor], Tensor]] = []

    @property
    def values(self) -> int:
        """How many numbers the longest rows of all the triggers are."""
        return sum(
            count * min(self._choices[layer], layer.positions) * layer.dimension
            for layer, count in self.triggers.items()
        )

    def watching(self, places: Tensor) -> AbstractContextManager[None]:
        """A context for one pass on the inputs at these `places`. It counts if `add` follows."""
        self._latest, fitted = [], (places < self.split).nonzero()[:, 0]

        def keep(layer: Layer, h: Tensor) -> None:
            with torch._C.DisableTorchFunction():  # a survey would take `square` for the model's
                if len(fitted):
                    picks = len(fitted), min(layer.positions, _FIT_ROWS // self.split)
                    at = torch.randint(layer.positions, picks, generator=self._generator)
                    rows = layer.rows(_some(h, fitted), at.to(h.device)).flatten(0, 1)
                    self._latest.append((self._rows[layer], rows))
                tried = (places >= self.split) & (places < self.split + self.triggers[layer])
                if tried.any():
                    rows = layer.longest(_some(h, tried.nonzero()[:, 0]), self._choices[layer])
                    self._latest.append((self.longest[layer], rows))

        return reading(list(self.triggers), keep)

    def add(self, places: Tensor, outputs: Tensor) -> None:
        """Count the latest pass, with the model's outputs (batch × classes)."""
        for parts, rows in self._latest:
            parts.append(rows)
        self._outputs.append(outputs[places < self.split])

    def gather(self, start: int, stop: int) -> Iterator[None]:
        """Run these of the inputs through the model, with a pause after each batch."""
        places = self.subject.places(start, stop)

        def watch(x: Tensor) -> Tensor:
            with self.watching(places[: len(x)]):
                return self.subject.model.output(x)

        for outputs in self.subject.stream(watch, start, stop):
            self.add(places[: len(outputs)], outputs)
            places = places[len(outputs) :]
            yield

    def fit(self) -> tuple[dict[Layer, Geometry], Tensor]:
        """Each layer's geometry and the model's outputs on its inputs, which are run if need be."""
        if not self._outputs:
            list(self.gather(0, self.split))
        geometry = {layer: Geometry(torch.cat(self._rows.pop(layer))) for layer in self.triggers}
        return geometry, torch.cat(self._outputs)
