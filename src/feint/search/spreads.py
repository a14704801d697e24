"""Settings of everyday changes that cover their limits ever more closely."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from feint.search.changes import MOST_PARAMETERS
from feint.search.lattice import Lattice
from feint.threats.transforms import Changes


def spreads(changes: Changes, shape: Sequence[int], totals: Sequence[int]) -> Iterator[Tensor]:
    """For pictures of this shape, new parameters (trials × P) up to about each of these totals.

    They are ever finer lattices, which hold the limits and leave out the unchanged picture. Many
    parameters get a scatter, with half of its values at a limit.
    """
    low, high = changes.low, changes.high
    if len(low) > MOST_PARAMETERS:
        sobol = torch.quasirandom.SobolEngine(len(low)).draw(totals[-1], dtype=torch.float64)
        yield from low.lerp(high, (2 * sobol - 0.5).clamp(0, 1)).tensor_split(list(totals[:-1]))
        return
    lattice = Lattice.of(low, changes.identity, high, changes.finest(shape), high - low)
    tried = {tuple(changes.identity.tolist())}
    for total in totals:
        lattice = lattice.filled(total)
        points = map(tuple, lattice.parameters(torch.arange(lattice.size)).tolist())
        tried.update(new := [point for point in points if point not in tried])
        yield low.new_tensor(new).view(-1, len(low))
