"""Makes a table's examples ones that a person can act on: few columns, and round values.

The user's own model judges every step, in a few large calls. No example is lost or grows.
"""

from __future__ import annotations

from feint.search.simplify.fewest import put_back, use_strongest_columns
from feint.search.simplify.round_values import round_each, round_together
from feint.search.simplify.trials import Trials
from feint.search.state import AttackState

#: An example of the strongest columns that has more than this is pruned only once it is round.
_MANY_COLUMNS = 16


def simplify(state: AttackState, batch_size: int | None = None) -> None:
    """Simplify the examples of a shard of flat rows. `batch_size` is the user's, if any."""
    if not len(rows := (state.correct & ~state.alive).nonzero()[:, 0]):
        return
    trials = Trials(state, batch_size)
    rebuilt = use_strongest_columns(trials, rows)
    put_back(trials, rows[~rebuilt | (trials.counts(rows) <= _MANY_COLUMNS)])
    round_together(trials, rows[trials.counts(rows) > 1])
    round_each(trials, rows)
    put_back(trials, rows)
