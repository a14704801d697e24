"""Finds the columns of a table that together encode one category."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: Columns are taken to exclude each other if independent flags would do so less often than this.
_SIGNIFICANCE = 1e-3
#: A rare column joins a group only if, as an independent flag, it would overlap in so many rows.
_MIN_OVERLAPS = 3
#: What encoders put between a category's name and its value.
_SEPARATOR = re.compile(r"[_=:. \[-]")
#: Each column that holds only 0 and 1, by its position in the table.
Flags = dict[int, NDArray[np.bool_]]


class Group(NamedTuple):
    """Columns of 0 and 1, of which no row has more than one 1."""

    columns: tuple[int, ...]
    #: Whether some rows have no 1, as when the first value's column was dropped.
    dropped: bool
    #: If false, they might as well be independent flags.
    sure: bool


def find_groups(
    names: Sequence[str], values: NDArray[np.float64], columns: Sequence[int],
    listed: Collection[int] = (),
) -> list[Group]:  # fmt: skip
    """The groups among `columns` of `values` (rows × columns), by their names and then by order.

    Columns that the user `listed` as categorical need less evidence.
    """
    gaps = np.isnan(values)
    binary = (gaps | (values == 0) | (values == 1)).all(0) & ~gaps.all(0)
    flags = {at: values[:, at] == 1 for at in columns if binary[at]}
    strict, groups = _SIGNIFICANCE / max(1, len(flags)), list[Group]()

    def take(members: Sequence[int], unlikely: bool, named: bool) -> None:
        full = bool(np.any([gaps[:, at] | flags.pop(at) for at in members], 0).all())
        meant = all(at in listed for at in members)
        sure = (unlikely and (full or named or meant)) or (full and meant)
        groups.append(Group(tuple(members), not full, sure))

    # Twice, since job_a and job_b show as a group only once job_type_x and job_type_y are gone.
    for alike in _named_alike(names, flags) * 2:
        members = [at for at in alike if at in flags]
        if len(members) > 1 and sum(flags[at] for at in members).max() == 1:  # type: ignore[union-attr]
            take(members, _p_value(flags, members) < _SIGNIFICANCE, named=True)
    for run in list(_full_runs(flags, listed)):
        take(run, _p_value(flags, run) < strict, named=False)
    for run in list(_exclusive_runs(flags)):
        if _p_value(flags, run) < strict:
            take(run, True, named=False)
    if any(group.dropped and group.sure for group in groups):
        # An encoder that drops a column leaves just one, such as sex_male, of two values.
        lone = (at for at in flags if not re.match(r"(?i)(is|has)[\W_]", names[at]))
        groups += [Group((at,), True, False) for at in lone if _SEPARATOR.search(names[at])]
    return sorted(groups)


def _p_value(flags: Flags, members: Sequence[int]) -> float:
    """How likely independent columns with so many 1s are to have none in the same row."""
    rows = free = len(flags[members[0]])
    log = 0.0
    for at in members:
        ones = int(flags[at].sum())
        log += math.lgamma(free + 1) - math.lgamma(free - ones + 1)
        log -= math.lgamma(rows + 1) - math.lgamma(rows - ones + 1)
        free -= ones
    return math.exp(log)


def _named_alike(names: Sequence[str], flags: Flags) -> list[list[int]]:
    """The columns whose names begin alike up to a separator, shortest beginning first."""
    stems = defaultdict(list)
    for at in flags:
        for separator in _SEPARATOR.finditer(names[at], 1):
            stems[names[at][: separator.end()]].append(at)
    return [stems[stem] for stem in sorted(stems, key=len)]


def _full_runs(flags: Flags, listed: Collection[int]) -> Iterator[list[int]]:
    """Runs of adjacent columns that hold exactly one 1 in every row."""
    run, hot = list[int](), np.zeros(1, int)
    for at, column in flags.items():
        run, hot = [*run, at], hot + column
        while run and (hot.max() > 1 or not (run[0] in listed or flags[run[0]].any())):
            hot -= flags[run.pop(0)]
        if hot.min() == 1:
            yield from [run] if len(run) > 1 else []
            run, hot = [], np.zeros(1, int)


def _exclusive_runs(flags: Flags) -> Iterator[list[int]]:
    """Runs of adjacent columns with at most one 1 in a row, less those too rare to tell."""
    runs, hot = list[list[int]](), np.ones(1, bool)
    for at, column in flags.items():
        if not runs or (hot & column).any():
            runs.append([])
            hot = np.zeros_like(column)
        runs[-1].append(at)
        hot = hot | column
    for run in runs:
        shares = {at: float(flags[at].mean()) for at in run}
        total, rows = sum(shares.values()), len(flags[run[0]])
        evident = [at for at, p in shares.items() if rows * p * (total - p) >= _MIN_OVERLAPS]
        yield from [evident] if len(evident) > 1 else []
