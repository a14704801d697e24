"""The integer program for a goal that needs several linear margins below zero at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from feint.certify.solver import Program

#: A program with more coefficients than this is not tried, and one stops after so many branches.
MOST_COEFFICIENTS, _MOST_NODES = 2**20, 2000


class Solution(NamedTuple):
    #: The best change that was found, and the best choice from each table of effects.
    change: Tensor
    choices: list[int]
    #: No allowed change brings all of the needed margins below this.
    bound: float


def lowest_together(
    margins: Tensor,
    slopes: Tensor,
    down: Tensor,
    up: Tensor,
    needed: int,
    integers: Sequence[int] = (),
    effects: Sequence[Tensor] = (),
) -> Solution | None:
    """Make the `needed`-th lowest of `margins + slopes @ change` as low as it can be, with HiGHS.

    Each value of the change lies between `down` and `up`. From each of `effects`, which are choices
    × margins, one row is added too. Returns None if the solver finds nothing.
    """
    rows, values = slopes.shape
    # In units of each value's room and of the margins' span, to which HiGHS's tolerances apply.
    unit = torch.maximum(up, -down).clamp(min=1e-30).index_fill(0, torch.tensor(integers).long(), 1)
    spans = margins.abs() + slopes.abs() @ (up - down) + sum(e.abs().amax(0) for e in effects)
    scale = max(float(spans.max()), 1e-300)
    terms = torch.cat([slopes * unit, *(effect.T for effect in effects)], 1).numpy() / scale
    sizes, choices = [len(effect) for effect in effects], terms.shape[1] - values
    # The variables: the change, a 1 for each choice made, a 1 for each margin let off, the level.
    low = np.r_[(down / unit).numpy(), np.zeros(choices + rows), -1]
    high = np.r_[(up / unit).numpy(), np.ones(choices), np.full(rows, needed < rows), 1]
    whole = np.r_[np.isin(np.arange(values), integers), np.ones(choices + rows), 0]
    under = np.c_[terms, -2 * np.eye(rows), -np.ones(rows)]
    groups = np.r_[np.full(values, -1), np.repeat(np.arange(len(sizes) + 1), [*sizes, rows]), -1]
    counts = [*[1] * len(sizes), rows - needed]
    program = Program(np.eye(1, len(low), len(low) - 1)[0], low, high, whole)
    row, column = np.nonzero(under)
    program.require([(row, column, under[row, column])], high=-margins.numpy() / scale)
    program.require([(groups[groups >= 0], np.flatnonzero(groups >= 0), 1)], counts, counts)
    found = program.solve(_MOST_NODES)
    if found.x is None:
        return None
    best = torch.tensor(found.x)
    tables = best[values : values + choices].split(sizes) if sizes else ()
    chosen = [int(table.argmax()) for table in tables]
    return Solution(best[:values] * unit, chosen, (found.bound - 1e-5) * scale)
