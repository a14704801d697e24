"""A quicker transposed convolution onto few channels.

CPU kernels vectorise it over those channels, so with 1 or 3 of them most lanes idle, and the
backward pass of a first layer can cost more than the rest of a small network. The same result is an
ordinary convolution with an output channel for each place in a small tile, and a pixel shuffle.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor


def is_thin(weight: Tensor, stride: Sequence[int]) -> bool:
    """Whether `transposed` gains on PyTorch, for a convolution with no groups or dilation."""
    fits = stride[0] == stride[1] <= min(weight.shape[2:]) > 1
    return fits and weight.shape[1] <= (16 if stride[0] > 1 else 3)


def _step(channels: int, stride: int) -> int:
    """How many of the convolution's outputs a side go into one tile."""
    return 1 if stride > 1 else 4 if channels == 1 else 2


def tiled_kernel(weight: Tensor, stride: int) -> Tensor:
    """A convolution's weight (outputs × channels × height × width), as `transposed` takes it."""
    if stride > 1:  # each place in a tile is reached by its own share of the kernel
        rows, columns = (-k % stride for k in weight.shape[2:])
        phases = F.pixel_unshuffle(F.pad(weight, (0, columns, 0, rows)), stride)
    else:  # each is reached by all of it, shifted
        step = _step(weight.shape[1], stride)
        places = [(i, j) for i in range(step) for j in range(step)]
        shifted = [F.pad(weight, (step - 1 - j, j, step - 1 - i, i)) for i, j in places]
        phases = torch.stack(shifted, 2).flatten(1, 2)
    return phases.flip(2, 3).transpose(0, 1).contiguous()


def transposed(
    values: Tensor, kernel: Tensor, stride: int, padding: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """The gradient for a convolution's inputs of this `shape` (channels, height, width)."""
    step = _step(shape[0], stride)
    phases = F.conv2d(values, kernel, stride=step, padding=[k - 1 for k in kernel.shape[2:]])
    out = phases.new_zeros(len(phases), *shape)
    corner = padding[0] + step - 1, padding[1] + step - 1
    # Three times as quick as `pixel_shuffle`.
    for into, part in _shuffle(step * stride, corner, tuple(phases.shape[2:]), tuple(shape[1:])):
        out[into] = phases[part]
    return out


@lru_cache(maxsize=256)
def _shuffle(
    tile: int, corner: tuple[int, int], tiles: tuple[int, ...], size: tuple[int, ...]
) -> list[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """For each place in a tile, its part of pictures of this `size`, and that of the phases.

    The phases have so many `tiles` down and across, and the pictures begin at `corner` in them.
    """

    def along(axis: int) -> Iterator[tuple[slice, int, slice]]:
        for at in range(tile):
            skipped, phase = divmod(at + corner[axis], tile)
            count = max(0, min(len(range(at, size[axis], tile)), tiles[axis] - skipped))
            yield slice(at, at + count * tile, tile), phase, slice(skipped, skipped + count)

    every = slice(None)
    return [
        ((every, every, rows, columns), (every, slice(y * tile + x, None, tile**2), down, across))
        for (rows, y, down), (columns, x, across) in product(along(0), along(1))
    ]


def cropped(full: Tensor, padding: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Cuts the padding off, and adds zeros for any last rows that the stride never reached."""
    (top, left), (_, height, width) = padding, shape
    edges = (-left, width + left - full.shape[3], -top, height + top - full.shape[2])
    return F.pad(full, edges) if any(edges) else full
