"""A model's weights beside a trusted copy's, and their fingerprint."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from operator import attrgetter

import torch
from torch import Tensor, nn

from feint.core.tampering import Difference

Weights = Mapping[str, Tensor]


def weights_of(model: nn.Module | Weights) -> dict[str, Tensor]:
    """The tensors that decide a model's outputs."""
    state = dict(model.state_dict() if isinstance(model, nn.Module) else model)
    if isinstance(model, torch.fx.GraphModule):  # its constants are not in its state dict
        held = (str(node.target) for node in model.graph.nodes if node.op == "get_attr")
        state |= {name: attrgetter(name)(model) for name in held}
    return {
        name: (value.dequantize() if value.is_quantized else value).detach().cpu()
        for name, value in state.items()
        if isinstance(value, Tensor) and not name.endswith("num_batches_tracked")
    }


def fingerprint(model: nn.Module | Weights) -> str:
    """A SHA-256 of the weights' values.

    It ignores what differs between file formats: names, order, the storage type, axes of length 1,
    and whether a matrix is transposed. It covers no code, and no graph.
    """

    def digest(values: Tensor) -> bytes:
        exact = values.to(torch.float64).contiguous().numpy().astype("<f8", copy=False)
        return hashlib.sha256(str(exact.shape).encode() + exact.tobytes()).digest()

    tensors = (t.squeeze() for t in weights_of(model).values() if t.is_floating_point())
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
    theirs = _renamed(ours, weights_of(original))
    found = []
    for name in {**ours, **theirs}:
        new, old = ours.get(name), theirs.get(name)
        if new is None or old is None:
            only = torch.atleast_1d(ours[name] if old is None else old).double()
            positions, largest = (
                torch.ones_like(only).nonzero(),
                float(only.abs().nan_to_num().max()),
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


def graph_differences(graph: Sequence[str], original: Sequence[str]) -> list[Difference]:
    """The nodes that only one of two graphs has."""
    nowhere, ours, theirs = torch.empty(0, 0, dtype=torch.long), set(graph), set(original)
    found = [Difference(node, "added", nowhere, 0.0) for node in graph if node not in theirs]
    return found + [
        Difference(node, "removed", nowhere, 0.0) for node in original if node not in ours
    ]
