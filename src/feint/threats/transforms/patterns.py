"""Random patterns that depend on a picture's key alone, and not on its batch or device."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

#: A pattern is the sum of a window on each of two pools, which has this many places to start.
_STARTS = 2**18
#: From this many values a pattern, a CPU adds windows more quickly one by one than gathered.
_LONG = 2**14


def draws(keys: Tensor, purpose: str, count: int) -> Tensor:
    """Uniform numbers from 0 to 1 (batch × count, float64 on the CPU), by SplitMix64."""

    def mixed(state: np.ndarray) -> np.ndarray:
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return state ^ (state >> np.uint64(31))

    salt = np.uint64(int.from_bytes(purpose.encode()[:8]))
    seeds = mixed(keys.cpu().numpy().astype(np.uint64) ^ salt)
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return torch.from_numpy(_uniform(mixed(seeds[:, None] + steps)))


def _uniform(bits: np.ndarray) -> np.ndarray:
    """From 64 random bits each to numbers strictly between 0 and 1."""
    return ((bits >> np.uint64(12)) + 0.5) / 2.0**52


@lru_cache(maxsize=4)
def _pools(length: int, device: torch.device) -> Tensor:
    """Two rows of normal numbers of variance 1/2. NumPy keeps PCG64's bits in every version."""
    bits = np.stack([np.random.PCG64(seed).random_raw(length) for seed in range(2)])
    with torch.inference_mode(False):
        return torch.from_numpy(2 * _uniform(bits) - 1).erfinv_().float().to(device)


def normal(keys: Tensor, purpose: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Independent standard normal numbers (batch × shape), with the dtype and device of `like`.

    Copying windows is several times as quick as a generator, which each row would need its own of.
    """
    size = math.prod(shape)
    starts = (draws(keys, purpose, 2) * _STARTS).long()
    first, second = _pools(_STARTS + max(size, _STARTS), like.device).unfold(1, size, 1)
    if like.is_cpu and size >= _LONG:
        sums = first.new_empty(len(keys), size)
        for row, (one, other) in zip(sums, starts.tolist(), strict=True):
            torch.add(first[one], second[other], out=row)
    else:
        starts = starts.to(like.device)
        sums = first[starts[:, 0]].add_(second[starts[:, 1]])
    return sums.view(-1, *shape).to(like.dtype)
