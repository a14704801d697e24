"""Makes a table's examples ones that a person can act on: few columns, and round values.

The user's own model judges every step, in a few large calls. No example is lost.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from feint.search.exact_trees import ExactTrees
from feint.search.simplify.fewest import put_back, use_strongest_columns
from feint.search.simplify.round_values import round_each, round_together
from feint.search.simplify.trials import Trials
from feint.search.state import AttackState

#: An example of the strongest columns that has more than this is pruned only once it is round.
_MANY_COLUMNS = 16
#: How much a tree's smallest example may grow. It lies just past a threshold, which is not round.
_GROWTH = 1.05


def simplify(
    state: AttackState,
    given: Sequence[float],
    curve: Sequence[float],
    trees: ExactTrees | None = None,
    batch_size: int | None = None,
) -> None:
    """Simplify the examples of a shard of flat rows.

    `given` has the user's radii, and `curve` those that are reported. `batch_size` is the user's.
    """
    if not len(rows := (state.correct & ~state.alive).nonzero()[:, 0]):
        return
    trials = Trials(state, _room(state, given, curve, trees is not None), batch_size)
    if trees is not None and len(several := rows[trials.counts(rows) > 1]):
        points = trees.single_changes(state.x[several], state.y[several], trials.radii(several))
        trials.keep(trials.run(several, points.__getitem__), torch.zeros_like(several))
    rebuilt = use_strongest_columns(trials, rows)
    put_back(trials, rows[~rebuilt | (trials.counts(rows) <= _MANY_COLUMNS)])
    round_together(trials, rows[trials.counts(rows) > 1])
    round_each(trials, rows)
    put_back(trials, rows)


def _room(
    state: AttackState, given: Sequence[float], curve: Sequence[float], trees: bool
) -> Tensor:
    """The size up to which each example may grow, so that it counts at the same radii.

    A search's curve also reports its sizes, as the smallest that it found, so those stay.
    """
    sizes = state.threat.measured(state.x, state.points)
    if len(given) != 1 and not trees:
        return sizes
    steps = sizes.new_tensor(sorted({*curve, state.threat.eps}))
    room = steps[torch.searchsorted(steps, sizes).clamp(max=len(steps) - 1)]
    if given:
        return room
    return sizes if state.threat.whole else room.minimum(sizes * _GROWTH)
