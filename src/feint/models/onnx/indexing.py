"""ONNX operators that rank values, pick them by position, or move them about."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from feint.models.onnx.ops import Ints, ints


def _position_of(extreme: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - extreme(x.flip(axis), axis, bool(keepdims))
        return extreme(x, axis, bool(keepdims))

    return run


def _top_k(
    x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    # The search softens the positions that `topk` gives, but only a stable sort puts the first of
    # equal values first, as ONNX does. So the one's positions are written over the other's.
    values, positions = x.topk(int(k), axis, bool(largest))
    order = x.argsort(dim=axis, descending=bool(largest), stable=True)
    return values, positions.clone().copy_(order.narrow(axis, 0, int(k)))


def _from_start(indices: Tensor, size: int) -> Tensor:
    """Positions that may count from the end, as ones that do not."""
    # In place, so that positions from a ranking stay the tensor that the search softens.
    return indices.long().clone().add_((indices < 0) * size)


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rows = [
        torch.arange(n, device=indices.device).view(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, n in enumerate(x.shape[:batch_dims])
    ]
    return x[(*rows, *indices.unbind(-1))]


def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: bytes = b"none"
) -> Tensor:
    arguments = axis, _from_start(indices, x.shape[axis]), updates
    if reduction in (b"none", b"add"):
        return x.scatter(*arguments) if reduction == b"none" else x.scatter_add(*arguments)
    kind = {b"mul": "prod", b"max": "amax", b"min": "amin"}[reduction]
    return x.scatter_reduce(*arguments, kind)


def _scatter_nd(x: Tensor, at: Tensor, updates: Tensor, *, reduction: bytes = b"none") -> Tensor:
    if reduction not in (b"none", b"add"):
        raise NotImplementedError(f"reduction {reduction.decode()}")
    return x.index_put(at.unbind(-1), updates, accumulate=reduction == b"add")


def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = torch.arange(int(depth), device=indices.device)
    hot = _from_start(indices, int(depth))[..., None] == classes
    return torch.where(hot, values[1], values[0]).movedim(-1, axis)


def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, step = start.item(), delta.item()
    count = max(0, math.ceil((limit.item() - first) / step))
    return (first + step * torch.arange(count, dtype=torch.float64)).to(start.dtype)


def _cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    at = int(axis)
    sums = x.flip(at).cumsum(at, dtype=x.dtype).flip(at) if reverse else x.cumsum(at, dtype=x.dtype)
    return sums - x if exclusive else sums


def _depth_to_space(x: Tensor, *, blocksize: int, mode: bytes = b"DCR") -> Tensor:
    if mode == b"DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, *, blocksize: int, mode: bytes = b"DCR") -> Tensor:
    x = torch.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == b"DCR" else x


def _split_to_sequence(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if sizes is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(sizes.tolist(), axis))


def _tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(ints(repeats))


OPERATORS: dict[str, Callable[..., Any]] = {
    "ArgMax": _position_of(torch.argmax),
    "ArgMin": _position_of(torch.argmin),
    "CumSum": _cumulative_sum,
    "DepthToSpace": _depth_to_space,
    "GatherElements": lambda x, at, *, axis=0: x.gather(axis, _from_start(at, x.shape[axis])),
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Range": _range,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "SequenceAt": lambda parts, at: parts[int(at)],
    "SpaceToDepth": _space_to_depth,
    "SplitToSequence": _split_to_sequence,
    "Tile": _tile,
    "TopK": _top_k,
    "Trilu": lambda x, k=0, *, upper=1: x.triu(int(k)) if upper else x.tril(int(k)),
}
