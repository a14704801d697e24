"""A classifier's result for each class, and its commonest confusions."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from feint.evaluation.report.record_types import ClassCounts, Confusion
from feint.report.section import Section
from feint.report.words import percent

if TYPE_CHECKING:
    from feint.evaluation.result import Result

_SHOWN, _CONFUSIONS = 30, 10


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


def sections(result: Result) -> list[Section]:
    """The weakest classes first. None for one class, a run cut short or one without a radius."""
    rows = sorted(per_class(result), key=lambda row: row.robust / row.inputs)
    if len(rows) < 2 or result.cut_short or not result.radii_given:
        return []
    name, clean = result.class_name, {row.label: row.clean for row in rows}
    lines = [
        (
            f"{name(pair.label)} → {name(pair.into)}",
            f"{pair.inputs:,} of {clean[pair.label]:,} correct inputs "
            f"({percent(pair.inputs, clean[pair.label])})",
        )
        for pair in confusions(result, _CONFUSIONS)
    ]
    table = [["Class", "Inputs", "Clean", "Robust"]] + [
        [row.name, f"{row.inputs:,}", *(percent(n, row.inputs) for n in (row.clean, row.robust))]
        for row in rows[:_SHOWN]
    ]
    note = "The commonest changes of answer come first." * bool(lines)
    if len(rows) > _SHOWN:
        shown = f"the {_SHOWN} weakest of {len(rows):,} classes"
        note += f" The table has {shown}; report.json has all."
    verdict = f"The weakest class is {table[1][0]}, at {table[1][3]} robust."
    return [Section("By class", "measured", verdict, lines=lines, table=table, note=note.strip())]
