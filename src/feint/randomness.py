"""Randomness that repeats from a seed and leaves the caller's generators alone."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from feint.precision import full_float32


def derive(seed: int, *keys: int) -> int:
    """An independent seed for each tuple of keys."""
    return int(np.random.SeedSequence(seed, spawn_key=keys).generate_state(1)[0])


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, which models and data sets draw from, then restore them.

    Meanwhile arithmetic repeats too: cuDNN is deterministic, and float32 is not rounded to TF32.
    """
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    python, numpy = random.getstate(), np.random.get_state()
    cudnn = torch.backends.cudnn
    flags = cudnn.deterministic, cudnn.benchmark
    apple = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
    try:
        with torch.random.fork_rng(gpus), full_float32():
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for index in gpus:
                torch.cuda.default_generators[index].manual_seed(seed)
            if apple is not None:
                torch.mps.manual_seed(seed)
            cudnn.deterministic, cudnn.benchmark = True, False
            yield
    finally:
        if apple is not None:
            torch.mps.set_rng_state(apple)
        random.setstate(python)
        np.random.set_state(numpy)
        cudnn.deterministic, cudnn.benchmark = flags
