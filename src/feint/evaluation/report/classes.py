"""A classifier's result for each class, and its commonest confusions."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from feint.evaluation.report.record_types import ClassCounts, Confusion
from feint.report.section import Section
from feint.report.words import FEWEST_RANKED, percent, weakest

if TYPE_CHECKING:
    from feint.evaluation.result import Result

_SHOWN, _CONFUSIONS = 30, 10
#: A change of answer is listed from so many inputs, and a longer table than this is folded away.
_COMMON, _IN_VIEW = 3, 10
#: Classes whose robust shares all lie closer together than this are not ranked.
_SPREAD = 0.05


def per_class(result: Result) -> list[ClassCounts]:
    """The counts for each class that the data holds."""
    totals = result.labels.bincount().tolist()
    clean, robust, fooled = (
        result.labels[flags].bincount(minlength=len(totals)).tolist()
        for flags in (result.clean, result.robust, result.fooled)
    )
    return [
        ClassCounts(at, result.class_name(at), total, clean[at], robust[at], fooled[at])
        for at, total in enumerate(totals)
        if total
    ]


def confusions(result: Result, most: int) -> list[Confusion]:
    """Which class was turned into which, commonest first."""
    fooled = result.fooled
    pairs = zip(result.labels[fooled].tolist(), result.answers[fooled].tolist(), strict=True)
    return [Confusion(*pair, count) for pair, count in Counter(pairs).most_common(most)]


def _changes_of_answer(result: Result, every: list[ClassCounts]) -> list[tuple[str, str]]:
    name, clean = result.class_name, {row.label: row.clean for row in every}
    return [
        (
            f"{name(pair.label)} → {name(pair.into)}",
            f"{pair.inputs:,} of {clean[pair.label]:,} correct inputs "
            f"({percent(pair.inputs, clean[pair.label])})",
        )
        for pair in confusions(result, _CONFUSIONS)
        if pair.inputs >= _COMMON
    ]


def _weakest_names(rows: list[ClassCounts]) -> list[str]:
    """Of classes sorted by robust share, those that tie for the lowest. None if most are alike."""
    shares = [row.robust / row.inputs for row in rows]
    if not rows or shares[-1] - shares[0] < _SPREAD:
        return []
    lowest = [row.name for row, share in zip(rows, shares, strict=True) if share == shares[0]]
    return lowest if len(lowest) <= len(rows) / 2 else []


def sections(result: Result) -> list[Section]:
    """The weakest classes first, if some have enough inputs to rank and most differ.

    Two classes that cannot be ranked still get each direction of error, since a missed case and a
    false alarm rarely cost the same.
    """
    if result.cut_short or not result.radii_given:
        return []
    every = per_class(result)
    rows = [row for row in every if row.inputs >= FEWEST_RANKED]
    rows.sort(key=lambda row: row.robust / row.inputs)
    lowest, lines = _weakest_names(rows), _changes_of_answer(result, every)
    if not lowest:
        apart = Section("By class", "measured", "Each direction of error.", lines=lines)
        return [apart] if len(every) == 2 and lines else []
    table = [["Class", "Inputs", "Clean", "Robust"]] + [
        [row.name, f"{row.inputs:,}", *(percent(n, row.inputs) for n in (row.clean, row.robust))]
        for row in rows[:_SHOWN]
    ]
    note = "The commonest changes of answer come first." * bool(lines)
    if len(table) - 1 < len(every):
        shown = f"the {len(table) - 1} weakest of those with {FEWEST_RANKED} inputs or more"
        note += f" Of {len(every):,} classes, the table has {shown}; report.json has all."
    verdict = f"{weakest(lowest)}, at {table[1][3]} robust."
    section = Section("By class", "measured", verdict, lines=lines, table=table, note=note.strip())
    section.fold = "Each class" * (len(rows) > _IN_VIEW)
    return [section]
