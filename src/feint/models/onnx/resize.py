"""ONNX's Resize: each new value is a weighted sum of a few old ones, along one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from feint.models.onnx.ops import ints

_ROUNDINGS: dict[bytes, Callable[[Any], Any]] = {
    b"round_prefer_floor": lambda at: np.ceil(at - 0.5),
    b"round_prefer_ceil": lambda at: np.floor(at + 0.5),
    b"floor": np.floor,
    b"ceil": np.ceil,
}


class _Method(NamedTuple):
    """Resize's attributes that say how to interpolate, with their defaults."""

    mode: bytes = b"nearest"
    coordinate_transformation_mode: bytes = b"half_pixel"
    nearest_mode: bytes = b"round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0


def _positions(old: int, new: int, scale: float, grid: bytes) -> NDArray[Any]:
    """Where each new value lies among the old ones. In float32, to round as ONNX Runtime does."""
    at, ratio = np.arange(new, dtype=np.float32), np.float32(scale)
    centres = (at + 0.5) / ratio - 0.5
    grids = {
        b"half_pixel": centres,
        b"half_pixel_symmetric": centres + (old - new / ratio) / 2,
        b"pytorch_half_pixel": centres * (new > 1),
        b"tf_half_pixel_for_nn": centres + 0.5,
        b"align_corners": at * (old - 1) / max(new - 1, 1),
        b"asymmetric": at / ratio,
    }
    if grid not in grids:
        raise NotImplementedError(grid.decode())
    return grids[grid]


@lru_cache(maxsize=256)
def _taps(old: int, new: int, scale: float, method: _Method) -> tuple[NDArray[Any], NDArray[Any]]:
    """The old positions that each new value reads, and their weights: both taps × new."""
    at = _positions(old, new, scale, method.coordinate_transformation_mode)
    if method.mode == b"nearest":
        nearest = _ROUNDINGS[method.nearest_mode](at).clip(0, old - 1)
        return nearest[None].astype(np.int64), np.ones((1, new))
    stretch = 1 / min(scale, 1) if method.antialias else 1
    reach = math.ceil(stretch * {b"linear": 1, b"cubic": 2}[method.mode])
    taps = np.floor(at).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d, a = abs(taps - at) / stretch, method.cubic_coeff_a
    if method.mode == b"linear":
        weights = (1 - d).clip(0)
    else:  # the cubic kernel of Keys (1981)
        near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2
        weights = np.where(d <= 1, near, far * (d < 2))
    if method.exclude_outside:
        weights *= (taps >= 0) & (taps < old)
    return taps.clip(0, old - 1), weights / weights.sum(0)


def _along(x: Tensor, axis: int, new: int, scale: float, method: _Method) -> Tensor:
    taps, weights = _taps(x.shape[axis], new, scale, method)
    parts = [x.index_select(axis, torch.tensor(tap).to(x.device)) for tap in taps]
    if len(parts) == 1:
        return parts[0]
    shares = torch.tensor(weights, dtype=x.dtype).view(-1, new, *[1] * (x.ndim - 1 - axis))
    first, *rest = map(torch.mul, parts, shares.to(x.device))
    return sum(rest, first)


def _in_one_call(x: Tensor, sizes: list[int], scales: list[float], how: _Method) -> Tensor | None:
    """The result from `F.interpolate`, which is faster, where that means the same."""
    grid, whole = how.coordinate_transformation_mode, np.allclose(np.divide(sizes, x.shape), scales)
    if x.ndim != 4 or scales[:2] != [1, 1] or not whole or not x.is_floating_point():
        return None
    if how.mode == b"nearest":
        repeats = grid == b"asymmetric" and how.nearest_mode == b"floor"
        repeats &= all(math.log2(scale).is_integer() for scale in scales)
        return F.interpolate(x, sizes[2:]) if repeats else None
    usual = grid in (b"half_pixel", b"pytorch_half_pixel", b"align_corners") and min(sizes[2:]) > 1
    if how.mode == b"linear" and usual and not how.antialias:
        return F.interpolate(x, sizes[2:], mode="bilinear", align_corners=grid == b"align_corners")
    return None


def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: bytes = b"stretch",
    extrapolation_value: float = 0,
    **attributes: Any,
) -> Tensor:
    """`x` at new `sizes`, or at `scales` times its own, along `axes` or all of them."""
    method, along = _Method(**attributes), axes or range(x.ndim)
    old = np.array([x.shape[axis] for axis in along])
    if sizes is None or not sizes.numel():
        assert scales is not None
        ratios = np.array(scales.tolist())
        new = np.floor(old.astype(np.float32) * ratios.astype(np.float32))
    else:
        new = np.array(ints(sizes))
        ratios = new / old
        if keep_aspect_ratio_policy != b"stretch":
            ratios[:] = ratios.min() if keep_aspect_ratio_policy == b"not_larger" else ratios.max()
            new = np.floor(ratios * old + 0.5)
    shape, factors = list(x.shape), [1.0] * x.ndim
    for axis, size, ratio in zip(along, new, ratios, strict=True):
        shape[axis], factors[axis] = int(size), float(ratio)
    if (out := _in_one_call(x, shape, factors, method)) is not None:
        return out
    for axis in reversed(range(x.ndim)):
        if factors[axis] != 1:
            x = _along(x, axis, shape[axis], factors[axis], method)
    return x


def upsample(x: Tensor, scales: Any, *, mode: bytes = b"nearest") -> Tensor:
    """The operator that Resize replaced, which is also Resize in opset 10."""
    grid: Any = {"coordinate_transformation_mode": b"asymmetric", "nearest_mode": b"floor"}
    return resize(x, None, torch.as_tensor(scales), mode=mode, **grid)


def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: bytes = b"linear",
    padding_mode: bytes = b"zeros",
    align_corners: int = 0,
) -> Tensor:
    kind = {b"linear": b"bilinear", b"cubic": b"bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, kind.decode(), padding_mode.decode(), bool(align_corners))


OPERATORS: dict[str, Callable[..., Any]] = {
    "GridSample": _grid_sample,
    "Resize": resize,
    "Upsample": upsample,
}
