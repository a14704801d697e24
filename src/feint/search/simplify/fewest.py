"""Examples that change as few columns as will do."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from feint.search.simplify.trials import Trials, Tried

#: The changes of a single column that each row tries. If there are more, it tries the likeliest.
_MOVES = 48
#: The most distances at which a column is tried in each direction, since a tree is not monotonic.
_DISTANCES = 6
#: The rows on which every move is measured, to tell which are the likeliest.
_SAMPLE = 16
#: The counts of columns that one call tries for a row.
_CUTS = 7
#: The most margins that are held at once.
_MARGINS = 2**22
#: The share of a size that is left unused where columns share it, to allow for rounding.
_SLACK = 1e-5


class _Moves(NamedTuple):
    """Changes of one column: the position that each sets, and its value there (rows × moves).

    That is NaN where a row may not make the move.
    """

    positions: Tensor
    values: Tensor


def use_strongest_columns(trials: Trials, rows: Tensor) -> Tensor:
    """Try each column alone, and then the fewest of those that do most alone.

    For a linear model under a box, no example has fewer. Returns whether each row's example is now
    made of several such moves.
    """
    rebuilt = torch.zeros_like(trials.state.alive)
    if len(several := rows[trials.counts(rows) > 1]):
        count = len(_moves(trials, several[:1]).positions)
        usual = _usual_effects(trials, several) if count > _MOVES else None
        for part in several.split(max(1, _MARGINS // (count * trials.state.outputs.shape[1]))):
            rebuilt[_rebuild(trials, part, usual)] = True
    return rebuilt[rows]


def _moves(trials: Trials, rows: Tensor) -> _Moves:
    """Every category, and each quantity as far as its example may go, and part of the way."""
    threat, x, radii = trials.threat, trials.x[rows], trials.radii(rows)
    positions, values = [], []
    for columns, choices in threat.choices():
        if columns and not trials.numeric[columns[0]]:
            # One value stands for a one-hot group: its 1, or a 0 if it has none.
            value, at = choices.to(x).max(1)
            positions.append(rows.new_tensor(columns)[at])
            group = trials.members[trials.column_of[columns[0]]].tolist()
            held = (x[:, [at for at in group if at not in columns]] == 1).any(1)  # by a fixed 1
            values.append(value.where(~held[:, None], torch.nan))
    free = trials.numeric.clone()
    free[list(threat.discrete.fixed)] = False
    free = threat.apply_mask(free[None].double())[0].nonzero()[:, 0]
    room = (_MOVES - sum(map(len, positions))) // max(1, 2 * len(free))
    distances = min(max(room, 1), _DISTANCES)
    # A size times a column's limit is rounded, and must not lose a whole step or gain a last bit.
    near, far = (
        threat.ends(x, (radii * factor).minimum(trials.state.radii[rows]))
        for factor in (1 - 1e-15, 1 + 1e-15)
    )
    found = trials.state.points[rows]
    for short, long, outer in zip(near, far, (found.minimum, found.maximum), strict=True):
        end = outer(long.where(trials.whole, short))
        if not threat.box and not threat.whole:
            reach = (radii * (1 - _SLACK)).to(x)[:, None]
            end = end.clamp(x - reach, x + reach)
        for distance in range(distances, 0, -1):
            value = x.lerp(end, distance / distances)
            positions.append(free)
            values.append(value.round().where(trials.whole, value)[:, free])
    at, value = torch.cat(positions), torch.cat(values, 1)
    return _Moves(at, value.where(trials.allows(rows[:, None], at, value), torch.nan))


def _try_moves(trials: Trials, rows: Tensor, moves: _Moves, wanted: Tensor) -> tuple[Tried, Tensor]:
    """Judge the `wanted` moves (rows × moves) that change anything. Also returns which they are."""
    before = trials.x[rows][:, moves.positions]
    grouped = trials.column_of.bincount()[trials.column_of[moves.positions]] > 1
    idle = (moves.values == before) & ~(grouped & (moves.values == 0))
    wanted = wanted & ~idle & ~moves.values.isnan()
    row, move = wanted.nonzero().unbind(1)

    def build(part: Tensor) -> Tensor:
        points, at = trials.x[rows[row[part]]], moves.positions[move[part], None]
        points.scatter_(1, trials.members[trials.column_of[at[:, 0]]], 0)
        return points.scatter_(1, at, moves.values[row[part], move[part], None])

    return trials.run(rows[row], build), wanted


def _usual_effects(trials: Trials, rows: Tensor) -> Tensor:
    """How each move changes the scores on a sample of the rows, on average (moves × outputs)."""
    rows = rows[:: -(-len(rows) // _SAMPLE)]
    moves = _moves(trials, rows)
    tried, made = _try_moves(trials, rows, moves, torch.ones_like(moves.values, dtype=torch.bool))
    effects = tried.scores.new_full((*made.shape, tried.scores.shape[1]), torch.nan)
    effects[made] = tried.scores - trials.state.scores[tried.rows]
    return effects.where(effects.isfinite(), torch.nan).nanmean(0).nan_to_num(0.0)


def _gains(trials: Trials, rows: Tensor, scores: Tensor) -> Tensor:
    """How far below the clean margins these scores' are (trials × targets)."""
    return (trials.state.clean[rows] - trials.margins(rows, scores)).nan_to_num(0.0)


def _rebuild(trials: Trials, rows: Tensor, usual: Tensor | None) -> Tensor:
    """`use_strongest_columns` for rows whose margins fit in memory. Returns those rebuilt."""
    state, moves, x = trials.state, _moves(trials, rows), trials.x[rows]
    found, changed = state.points[rows], trials.changed(rows)
    gains = state.clean.new_zeros(*moves.values.shape, state.targets)
    wanted = torch.ones_like(moves.values, dtype=torch.bool)
    if usual is not None:
        expected = (state.scores[rows, None] + usual).flatten(0, 1)
        gains = _gains(trials, rows.repeat_interleave(len(usual)), expected).view_as(gains)
        promise = (gains / state.scale[rows, None]).nan_to_num(0.0).amax(2)
        wanted = (~wanted).scatter_(1, promise.topk(_MOVES).indices, True)
    tried, made = _try_moves(trials, rows, moves, wanted)
    gains[wanted] = 0
    gains[made] = _gains(trials, tried.rows, tried.scores).to(gains)
    trials.keep(tried, trials.margins(tried.rows, tried.scores).amin(1))

    # Were the gains to add up, one target would need the fewest columns.
    columns = trials.column_of[moves.positions].expand_as(moves.values)
    best = gains.new_zeros(len(rows), trials.columns, state.targets)
    best.scatter_reduce_(1, columns[..., None].expand_as(gains), gains, "amax")
    sums, clean = best.sort(1, descending=True).values.cumsum(1), state.clean[rows]
    nearness = (sums[:, -1] / clean).nan_to_num(0.0).clamp(0, 0.5)
    target = ((sums <= clean[:, None]).sum(1) - nearness).argmin(1)
    each = torch.arange(len(rows), device=rows.device)
    gains, strength = gains[each, :, target], best[each, :, target]
    strongest = (gains == strength.gather(1, columns)) & (gains > 0)
    places = torch.arange(gains.shape[1], device=rows.device).where(strongest, -1)
    chosen = torch.full_like(strength, -1, dtype=torch.long)
    chosen.scatter_reduce_(1, columns, places, "amax")
    row, column = (chosen >= 0).nonzero().unbind(1)
    pushed = x.masked_fill((chosen >= 0)[:, trials.column_of], 0)
    pushed[row, moves.positions[chosen[row, column]]] = moves.values[row, chosen[row, column]]

    most = trials.counts(rows).minimum((chosen >= 0).sum(1) + 1)
    rebuilt = _fewest_of(trials, rows, pushed, strength, most)
    # Columns may help only together, or share a budget, so the search's example is thinned too.
    sway = strength if usual is None else strength + _sway(trials, usual, moves)
    rest = ~torch.isin(rows, rebuilt) | (not trials.threat.box)
    rows, found, sway = rows[rest], found[rest], sway.masked_fill(~changed, -1)[rest]
    _fewest_of(trials, rows, found, sway, trials.counts(rows))
    return rebuilt


def _sway(trials: Trials, usual: Tensor, moves: _Moves) -> Tensor:
    """How much each column usually moves any score."""
    columns = trials.column_of[moves.positions]
    return usual.new_zeros(trials.columns).scatter_reduce_(0, columns, usual.abs().amax(1), "amax")


def _fewest_of(trials: Trials, rows: Tensor, source: Tensor, worth: Tensor, most: Tensor) -> Tensor:
    """Take the fewest columns from `source` that fool the model, in order of `worth`.

    `worth` is rows × columns. Only counts under `most` are tried. Returns the rows that changed.
    """
    threat, x = trials.threat, trials.x[rows]
    ranks = worth.argsort(dim=1, descending=True, stable=True).argsort(1)[:, trials.column_of]
    low, high = torch.zeros_like(most), most.clone()
    steps = torch.arange(_CUTS + 1, device=rows.device)
    row = count = rows[:0]

    def build(part: Tensor) -> Tensor:
        at = row[part]
        points = source[at].where(ranks[at] < count[part, None], x[at])
        if threat.box or threat.whole:
            return points
        # Under a shared budget, what the other columns had spent goes to these.
        room = trials.sizes[rows[at]] / threat.measured(x[at], points)
        wider = x[at].lerp(points, (room.nan_to_num(1, 1) * (1 - _SLACK)).to(x)[:, None])
        wider = wider.clamp(trials.low[rows[at]], trials.high[rows[at]])
        return wider.where((points != x[at]) & ~trials.whole, points)

    while (high - low > 1).any():
        cuts = low[:, None] + ((high - low - 1)[:, None] * steps + _CUTS - 1) // _CUTS
        row, step = (cuts.diff(dim=1) > 0).nonzero().unbind(1)
        count = cuts[row, step + 1]
        best = trials.keep(trials.run(rows[row], build), count)
        high[row[best]] = count[best]
        low.scatter_reduce_(0, row, count.where(count < high[row], 0), "amax")
    return rows[high < most]


def put_back(trials: Trials, rows: Tensor) -> None:
    """Undo columns' changes until each one that is left is needed."""
    while len(rows := rows[trials.counts(rows) > 1]):
        rows = _put_back_some(trials, rows)


def _put_back_some(trials: Trials, rows: Tensor) -> Tensor:
    """Undo the least needed changes of the examples that can spare one. Returns those rows."""
    x, points, changed = trials.x[rows], trials.state.points[rows], trials.changed(rows)
    row, column = changed.nonzero().unbind(1)

    def build(part: Tensor) -> Tensor:
        at = trials.members[column[part]]
        return points[row[part]].scatter_(1, at, x[row[part, None], at])

    tried = trials.run(rows[row], build)
    margins = trials.margins(tried.rows, tried.scores).amin(1).nan_to_num(0.0).double()
    best = trials.keep(tried, margins)
    need = margins.new_full(changed.shape, -torch.inf).index_put_((row, column), margins)
    need[row[best], column[best]] = -torch.inf
    spare = row[best]
    # With one column to spare there is nothing more to try until the others are looked at again.
    more = spare[row[tried.fooled].bincount(minlength=len(rows))[spare] > 1]
    _fewest_of(trials, rows[more], points[more], need[more], changed[more].sum(1) - 1)
    return rows[spare]
