"""A model's weights beside a trusted copy's, and their fingerprint."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from feint.models.packed import tensors_in, unlisted_weights
from feint.stealth import export_diff
from feint.stealth.result import Difference

if TYPE_CHECKING:
    from feint.models.onnx.contents import Node

Weights = Mapping[str, Tensor]


def _state(model: nn.Module | Weights) -> dict[str, Any]:
    state = dict(model.state_dict() if isinstance(model, nn.Module) else model)
    if isinstance(model, torch.fx.GraphModule):  # its constants are not in its state dict
        held = (str(node.target) for node in model.graph.nodes if node.op == "get_attr")
        state |= {name: attrgetter(name)(model) for name in held}
    return state


def _stored(model: nn.Module | Weights) -> dict[str, Tensor]:
    entries = [
        *_state(model).items(),
        *(unlisted_weights(model) if isinstance(model, nn.Module) else ()),
    ]
    return {
        name: tensor
        for entry in entries
        for name, tensor in tensors_in(*entry)
        if not name.endswith("num_batches_tracked")
    }


def weights_of(model: nn.Module | Weights) -> dict[str, Tensor]:
    """The tensors that decide a model's outputs, dequantised."""
    return {name: t.dequantize() if t.is_quantized else t for name, t in _stored(model).items()}


def has_quantised_weights(model: nn.Module | Weights) -> bool:
    return any(tensor.is_quantized for tensor in _stored(model).values())


def _is_weight(name: str, tensor: Tensor) -> bool:
    """False for counters, shapes and indices, which are int64 or a lone int32, and for masks."""
    if tensor.is_floating_point() or "zero_point" in name:
        return True
    counts = tensor.itemsize == 8 or (tensor.itemsize == 4 and tensor.numel() == 1)
    return not counts and tensor.dtype != torch.bool


def fingerprint(model: nn.Module | Weights) -> str:
    """A SHA-256 of the weights' values, quantised ones included.

    It ignores what differs between file formats: names, order, the storage type, axes of length 1,
    and whether a matrix is transposed. It covers no counter, no shape, no code, and no graph.
    """
    return _digest(t for name, t in weights_of(model).items() if _is_weight(name, t))


def format_1_fingerprint(model: nn.Module | Weights) -> str:
    """The fingerprint in runs of format 1, which leaves out integers and packed weights."""
    listed = (entry for entry in _state(model).items() if isinstance(entry[1], Tensor))
    return _digest(t for t in weights_of(dict(listed)).values() if t.is_floating_point())


def _digest(weights: Iterable[Tensor]) -> str:
    def digest(values: Tensor) -> bytes:
        exact = values.to(torch.float64).contiguous().numpy().astype("<f8", copy=False)
        return hashlib.sha256(str(exact.shape).encode() + exact.tobytes()).digest()

    tensors = (t.squeeze() for t in weights)
    digests = (min(digest(t), digest(t.T)) if t.ndim == 2 else digest(t) for t in tensors)
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _renamed(weights: dict[str, Tensor], trusted: dict[str, Tensor]) -> dict[str, Tensor]:
    """The trusted weights under the prefix that a wrapper round the model has given them."""
    prefixes = {
        "",
        *(
            name[: -len(old)]
            for old in list(trusted)[:8]
            for name in weights
            if name.endswith(f".{old}")
        ),
    }
    best = max(
        sorted(prefixes), key=lambda prefix: sum(prefix + name in weights for name in trusted)
    )
    return {best + name: value for name, value in trusted.items()}


def differences(model: nn.Module | Weights, original: nn.Module | Weights) -> list[Difference]:
    """Every value that differs from the trusted copy, tensor by tensor."""
    ours = weights_of(model)
    return value_differences(ours, _renamed(ours, weights_of(original)))


def value_differences(ours: Weights, theirs: Weights) -> list[Difference]:
    """Every value that differs between tensors of the same name."""
    found = []
    for name in {**ours, **theirs}:
        new, old = ours.get(name), theirs.get(name)
        if new is None or old is None:
            only = torch.atleast_1d(ours[name] if old is None else old).double()
            positions, largest = (
                torch.ones_like(only).nonzero(),
                float(only.abs().nan_to_num().max()) if only.numel() else 0.0,
            )
            found.append(
                Difference(name, "added" if old is None else "removed", positions, largest)
            )
            continue
        new, old = torch.atleast_1d(new.double(), old.double())
        gap, differs = new.abs(), torch.ones_like(new, dtype=torch.bool)
        if new.ndim == old.ndim:  # the part that both have is compared, and the rest is new
            shared = tuple(slice(min(a, b)) for a, b in zip(new.shape, old.shape, strict=True))
            gap[shared] = (new[shared] - old[shared]).abs()
            differs[shared] = ~torch.isclose(new[shared], old[shared], 0, 0, equal_nan=True)
        if differs.any() or new.shape != old.shape:
            kind = "changed" if new.shape == old.shape else "reshaped"
            found.append(Difference(name, kind, differs.nonzero(), float(gap.nan_to_num().max())))  # type: ignore[arg-type]
    return found


def graph_of(module: nn.Module) -> list[str] | None:
    """A line for each node, if the module is an exported graph."""
    if not isinstance(module, torch.fx.GraphModule):
        return None
    return [
        f"{node.name} = {node.target}{node.args}{node.kwargs or ''}" for node in module.graph.nodes
    ]


def _graph_differences(graph: Sequence[str], original: Sequence[str]) -> list[Difference]:
    """The nodes that only one of two graphs has."""
    nowhere, ours, theirs = torch.empty(0, 0, dtype=torch.long), set(graph), set(original)
    found = [Difference(node, "added", nowhere, 0.0) for node in graph if node not in theirs]
    return found + [
        Difference(node, "removed", nowhere, 0.0) for node in original if node not in ours
    ]


class Contents(NamedTuple):
    """What a model's file holds."""

    weights: dict[str, Tensor]
    #: The nodes of an ONNX graph, or a line for each node of an exported program.
    nodes: list[Node] | None = None
    program: list[str] | None = None
    quantised: bool = False


def file_differences(ours: Contents, trusted: Contents) -> list[Difference]:
    """What differs between two files, one of which may be an ONNX export of the other."""
    if ours.nodes is None and trusted.nodes is None:
        found = differences(ours.weights, trusted.weights)
        if ours.program is not None and trusted.program is not None:
            found += _graph_differences(ours.program, trusted.program)
        return found
    export, source = sorted([ours, trusted], key=_distance_from_source, reverse=True)
    assert export.nodes is not None
    lines = [list(map(str, side.nodes or ())) for side in (ours, trusted)]
    if _distance_from_source(export) == _distance_from_source(source):
        return value_differences(ours.weights, trusted.weights) + _graph_differences(*lines)
    weights = _renamed(export.weights, source.weights) if source.nodes is None else source.weights
    match = export_diff.match(export.weights, export.nodes, weights, source.nodes)
    sides = export.weights, match.expected
    found = value_differences(*(sides if export is ours else sides[::-1]))
    if source.nodes is not None and not export_diff.same_graph(
        export.nodes, source.nodes, weights, match
    ):
        found += _graph_differences(*lines)
    return found


def _distance_from_source(file: Contents) -> float:
    """Greater for ONNX than for other files, and the greater the fewer batch norms are left."""
    if file.nodes is None:
        return -torch.inf
    return -sum(node.operator == export_diff.NORM for node in file.nodes)
