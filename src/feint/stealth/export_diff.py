"""Compares an ONNX export with the model that it was made from.

An exporter renames and transposes weights, stores equal ones once, and folds each batch norm into
the layer before it. The source's weights are put through the same steps here, so that what still
differs is an edit.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from feint.models.onnx.contents import Node

Weights = Mapping[str, Tensor]
#: Folding may be off by this many roundings in the export's precision.
_ROUNDINGS = 8
#: Batch norm's ε is in no file of weights, so it is read off the export, up to this much.
_USUAL_EPS, _MOST_EPS = 1e-5, 1e-2
#: The least median cosine between the rows of two tensors that are one layer's weights.
_ALIKE = 0.9
NORM = "BatchNormalization"


class Norm(NamedTuple):
    """The names of a batch norm's tensors. A source may lack the first two."""

    gain: str
    shift: str
    mean: str
    variance: str


def _direct(nodes: Sequence[Node]) -> list[Node]:
    """The nodes without `Identity`, by which an exporter shares equal tensors."""
    same, kept = dict[str, str](), []
    for node in nodes:
        inputs = [same.get(name, name) for name in node.inputs]
        if node.operator == "Identity":
            same[node.outputs[0]] = inputs[0]
        else:
            kept.append(node._replace(inputs=inputs))
    return kept


def batch_norms(weights: Weights, nodes: Sequence[Node] | None) -> list[Norm]:
    """The batch norms of an ONNX graph, or without `nodes` those of a state dict."""
    if nodes is None:
        ends = ("weight", "bias", "running_mean", "running_var")
        stems = [name.removesuffix(ends[3]) for name in weights if name.endswith(ends[3])]
        found = [Norm(*(stem + end for end in ends)) for stem in stems]
    else:
        found = [Norm(*node.inputs[1:]) for node in nodes if node.operator == NORM]
    return [norm for norm in found if norm.mean in weights and norm.variance in weights]


@dataclass
class Match:
    """What an honest export would hold."""

    #: By the export's names; and by their own, the source's tensors that the export lacks.
    expected: dict[str, Tensor] = field(default_factory=dict)
    #: The export's folded tensors as they were before, and its biases that folding alone made.
    unfolded: dict[str, Tensor] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)
    #: For each batch norm that was folded, the source's weights that it was folded into.
    folded: dict[Norm, str] = field(default_factory=dict)


def match(
    export: Weights, nodes: Sequence[Node], source: Weights, source_nodes: Sequence[Node] | None
) -> Match:
    """Pair the tensors of an export with those of its source, which may be an ONNX graph too."""
    nodes, source_nodes = _direct(nodes), source_nodes and _direct(source_nodes)
    found, used, norms = Match(), set[str](), batch_norms(source, source_nodes)
    for name, value in export.items():
        for origin, original in source.items():
            # A tensor that has a name of the source's must be the tensor of that name.
            forms = list(views(original, value))[: 1 if origin == name else None]
            if any(torch.equal(value, view) for view in forms):
                used.add(origin)
                if origin == name or name not in source:
                    found.expected[name] = value

    for name in [name for name in export if name not in found.expected and export[name].ndim > 1]:
        layers = [name] if name in source else [origin for origin in source if origin not in used]
        if (layer := likest(export[name], source, layers)) is None:
            continue
        origin, plain = layer
        used.add(origin)
        found.expected[name], bias = plain, _bias_of(name, nodes)
        free = [norm for norm in norms if norm not in found.folded]
        if bias not in export or (fold := _fold(export[name], plain, source, free)) is None:
            continue
        norm, scale, weight = fold
        sibling = origin.removesuffix("weight") + "bias"
        own = sibling if source_nodes is None else _bias_of(origin, source_nodes)
        used.update([*norm, own])
        terms = source.get(own, 0 * scale) * scale, -source[norm.mean] * scale
        parts = torch.stack([*terms, source.get(norm.shift, 0 * scale).double()])
        found.expected[name] = _rounded(weight, export[name], weight.abs())
        found.expected[bias] = _rounded(parts.sum(0), export[bias], parts.abs().sum(0))
        found.folded[norm], found.unfolded[name] = origin, plain
        if own in source:
            found.unfolded[bias] = source[own]
        else:
            found.absent.add(bias)

    for name, value in export.items():
        if name not in found.expected and name not in source and from_code(value):
            found.expected[name] = value
    lost = (name for name in source if name not in used or name in export)
    found.expected = {n: source[n] for n in lost if n in export or source[n].any()} | found.expected
    return found


def views(tensor: Tensor, like: Tensor) -> Iterator[Tensor]:
    """The forms in which an exporter may store `tensor` that have the shape and type of `like`."""
    if tensor.numel() == like.numel() and tensor.is_floating_point() == like.is_floating_point():
        if tensor.squeeze().shape == like.squeeze().shape:
            yield tensor.reshape(like.shape).to(like.dtype)
        if tensor.ndim == 2 and tensor.T.shape == like.shape:
            yield tensor.T.to(like.dtype)


def _rows(weight: Tensor, axis: int) -> Tensor:
    return weight.movedim(axis, 0).flatten(1).double()


def likest(weight: Tensor, source: Weights, names: Sequence[str]) -> tuple[str, Tensor] | None:
    """The one of `names` that has the same rows as `weight` but for their lengths, in its form."""

    def likeness(view: Tensor) -> float:
        cosines = []
        for axis in (0, 1):  # a transposed layer has its units along the second
            ours, theirs = (F.normalize(_rows(w, axis), eps=1e-300) for w in (weight, view))
            cosines.append((ours * theirs).sum(1)[ours.any(1)].abs().nanmedian().nan_to_num(1))
        return float(max(cosines))

    options = [(name, view) for name in names for view in views(source[name], weight)]
    best = max(options, key=lambda option: likeness(option[1]), default=None)
    return best if best and likeness(best[1]) >= _ALIKE else None


def _fold(
    weight: Tensor, plain: Tensor, source: Weights, norms: Sequence[Norm]
) -> tuple[Norm, Tensor, Tensor] | None:
    """The batch norm that turns `plain` into `weight`: with each unit's scale, and the result."""
    best, least = None, torch.inf
    for axis in (0, 1):
        ours, theirs = _rows(weight, axis), _rows(plain, axis)
        seen = (ours / theirs).nanmedian(1).values  # each unit's scale, whatever a few edits did
        unscaled = (seen - 1).abs().nan_to_num(0).quantile(0.75) == 0
        for norm in [] if unscaled else norms:
            variance = source[norm.variance].double()
            if variance.shape != seen.shape:
                continue
            gain = source.get(norm.gain, torch.ones(1)).double()
            # ε shows best in the units that vary least.
            guesses = ((gain / seen) ** 2 - variance)[variance.argsort()[:3]].tolist()
            for eps in (_USUAL_EPS, *(eps for eps in guesses if 0 <= eps <= _MOST_EPS)):
                scale = gain / (variance + eps).sqrt()
                errors = (seen / scale - 1).abs().nan_to_num(0, 1)
                misfit = float((errors > _slack(weight) / 2).sum() + errors.median())
                if misfit < least and errors.median() < 0.01:
                    shape = [-1 if at == axis else 1 for at in range(plain.ndim)]
                    best, least = (norm, scale, plain * scale.view(shape)), misfit
    return best


def _slack(tensor: Tensor) -> float:
    return _ROUNDINGS * torch.finfo(tensor.dtype).eps


def _rounded(exact: Tensor, stored: Tensor, size: Tensor) -> Tensor:
    """`exact`, with the values of `stored` wherever rounding terms of this `size` explains them."""
    if exact.shape != stored.shape:
        return exact
    room = _slack(stored) * (size + torch.finfo(stored.dtype).tiny)
    return torch.where((stored - exact).abs() <= room, stored, exact)


def _bias_of(weight: str, nodes: Sequence[Node]) -> str:
    """The bias of the convolution or Gemm that reads these weights, or nothing."""
    return next((n.inputs[2] for n in nodes if n.inputs[1:2] == [weight] and n.inputs[2:]), "")


def from_code(value: Tensor) -> bool:
    """Whether a constant is of a kind that a model keeps in its code, and not among its weights.

    Those are shapes, single numbers, a number for each colour, and the zeros of an absent bias.
    """
    colours = value.numel() == 3 and value.shape[-3:] == (3, 1, 1)
    plain = not value.is_floating_point() and value.itemsize > 2
    return plain or value.numel() <= 1 or colours or (value.ndim == 1 and not value.any())


def same_graph(
    export: Sequence[Node], source: Sequence[Node], weights: Weights, found: Match
) -> bool:
    """Whether two ONNX graphs do the same but for names and what was folded.

    `weights` are the source's. Tensors are told apart by value, as equal ones may be stored once.
    """
    numbers: dict[object, int] = {}  # one for each different value or computation, in either graph

    def number(key: object) -> int:
        return numbers.setdefault(key, len(numbers))

    def outputs(nodes: Sequence[Node], fixed: Weights, folded: Mapping[Norm, str]) -> list[int]:
        values = {name: number((t.shape, t.numpy().tobytes())) for name, t in fixed.items()}
        layers = {node.outputs[0]: node.inputs[1:2] for node in nodes}
        for node in nodes:
            # What no node makes is the graph's input, whatever it is called.
            inputs = [values.get(name, -1) for name in node.inputs if name not in found.absent]
            into = folded.get(Norm(*node.inputs[1:])) if node.operator == NORM else None
            if into and layers.get(node.inputs[0]) == [into]:
                values[node.outputs[0]] = inputs[0]
            elif node.operator == "Transpose" and node.inputs[0] in fixed:
                turned = fixed[node.inputs[0]].numpy().T
                values[node.outputs[0]] = number((turned.shape, turned.tobytes()))
            else:
                for at, name in enumerate(node.outputs):
                    values[name] = number((node.operator, node.settings, at, *inputs))
        return [values.get(node.inputs[0], -1) for node in nodes if node.operator == "Output"]

    ours = outputs(_direct(export), found.expected | found.unfolded, {})
    return ours == outputs(_direct(source), weights, found.folded)
