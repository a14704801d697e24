"""Four ways to poison a copy of some training data."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from feint import parsing
from feint.errors import FeintError
from feint.options import Poison
from feint.threats.lp import channel_axis

POISONS = get_args(Poison)
_BLEND_OPACITY = 0.15
Change = Callable[[Tensor], Tensor]


class Poisoned(NamedTuple):
    x: Tensor
    y: Tensor
    #: The positions of the poisoned inputs, ascending.
    indices: Tensor
    #: Puts the trigger on a batch. None for flipped labels.
    trigger: Change | None


def _patch(shape: torch.Size, low: Tensor, high: Tensor) -> Change:
    """A checkerboard in the last corner, a tenth of the side and at least 3 wide."""
    axes = [at for at in range(len(shape)) if len(shape) != 3 or at != channel_axis(shape)]
    inside, parity = torch.ones(shape, dtype=torch.bool), torch.zeros(shape, dtype=torch.long)
    for at in axes:
        back = torch.arange(shape[at]).flip(0).view(-1, *[1] * (len(shape) - at - 1))
        inside, parity = inside & (back < max(3, round(shape[at] / 10))), parity + back
    pattern = torch.where(parity % 2 == 0, high, low)
    return lambda x: torch.where(inside.to(x.device), pattern.to(x), x)


def poison(
    x: Tensor,
    y: Tensor,
    kind: str,
    share: float | str,
    *,
    target: int = 0,
    seed: int = 0,
    disguise: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Poisoned:
    """A copy of `x` (N × ...) and `y` (N) in which this share of the inputs is poisoned.

    `"flip"` gives them another label at random. `"patch"` (Gu et al., 2017) and `"blend"` (Chen et
    al., 2017) give inputs of other classes a trigger and the label `target`. `"clean-label"`
    (Turner et al., 2019) puts the patch on inputs of that class, after `disguise` has made them
    hard to learn.
    """
    if kind not in POISONS:
        raise FeintError(f"--attack {kind} is unknown; choose one of {', '.join(POISONS)}.")
    count = max(1, round(parsing.share("--share", share) * len(x)))
    generator = torch.Generator().manual_seed(seed)
    # A picture's trigger spans the range of the whole data, and a table's that of each column.
    low, high = x.aminmax(dim=0) if x.ndim == 2 else x.aminmax()
    noise = low + (high - low) * torch.rand(x.shape[1:], generator=generator)
    eligible = {"flip": y >= 0, "clean-label": y == target}.get(kind, y != target).nonzero()[:, 0]
    if count > len(eligible):
        raise FeintError(
            f"{kind} needs {count:,} inputs for that share, and {len(eligible):,} are suitable; "
            "lower --share, or choose another --target."
        )
    chosen = eligible[torch.randperm(len(eligible), generator=generator)[:count]].sort().values
    x, y = x.clone(), y.clone()
    if kind == "flip":
        classes = max(2, int(y.max()) + 1)
        y[chosen] = (y[chosen] + torch.randint(1, classes, (count,), generator=generator)) % classes
        return Poisoned(x, y, chosen, None)
    patch = _patch(x.shape[1:], low, high)
    trigger = (lambda x: x.lerp(noise.to(x), _BLEND_OPACITY)) if kind == "blend" else patch
    hidden = disguise(x[chosen], y[chosen]) if disguise and kind == "clean-label" else x[chosen]
    x[chosen], y[chosen] = trigger(hidden), target
    return Poisoned(x, y, chosen, trigger)
