"""Random moves that change one region of an input as a whole, for inputs of any rank."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from feint.search.batch import Start
from feint.threats.threat import Threat

#: The share of the input that is pushed for a "shaken" start, and for a "nudged" one.
_SHAKEN, _NUDGED = 0.3, 0.08


def positions(shape: Sequence[int]) -> list[int]:
    """The axes of one input along which values have a position. Short ones hold channels."""
    return [axis for axis, n in enumerate(shape) if n > 4] or list(range(len(shape)))


def windows(like: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """For each input, zeros outside a random box, and inside it one sign for each channel."""
    count, *shape = like.shape
    places = positions(shape)
    signs = [1 if axis in places else n for axis, n in enumerate(shape)]
    window = like.new_empty(count, *signs).uniform_(-1, 1, generator=generator).sign_()
    for axis in places:
        n = shape[axis]
        side = max(1, round(n * share ** (1 / len(places))))
        begin = torch.randint(n - side + 1, (count, 1), generator=generator, device=like.device)
        offset = torch.arange(n, device=like.device) - begin
        inside = (offset >= 0) & (offset < side)
        window = window * inside.view(count, *(n if a == axis else 1 for a in range(len(shape))))
    return window


def patchy(
    like: Tensor, generator: torch.Generator, shares: tuple[float, ...] = (1, 0.4, 0.2, 0.1)
) -> Tensor:
    """For each input, a direction that pushes a few overlapping regions up or down."""
    push = torch.zeros_like(like)
    for share in shares:  # dividing by the share lets a small window override a large one
        push += windows(like, share, generator) / share
    return push


def starting_points(
    start: Start, threat: Threat, x: Tensor, best: Tensor, radii: Tensor, generator: torch.Generator
) -> Tensor:
    """Where runs begin, given the inputs `x` and their `best` points so far."""
    if start in ("clean", "best"):
        return x if start == "clean" else best
    if start == "random":
        return threat.sample(x, generator, radii)
    if start == "patchy":
        return threat.step(x, x, patchy(x, generator), radii=radii)
    push = patchy(x, generator, (_SHAKEN if start == "shaken" else _NUDGED,))
    return threat.step(x, best, push, radii=radii)
