"""A classifier's result for each class, and its commonest confusions."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from feint.report.section import Section
from feint.report.words import percent

if TYPE_CHECKING:
    from feint.evaluation.result import Result

_SHOWN, _CONFUSIONS = 30, 10


def per_class(result: Result) -> list[dict[str, Any]]:
    """The counts for each class that the data holds."""
    labels = result.labels
    flags = {"clean": result.clean, "robust": result.robust, "fooled": result.fooled}
    totals = labels.bincount().tolist()
    counts = {key: labels[on].bincount(minlength=len(totals)).tolist() for key, on in flags.items()}
    return [
        {"label": label, "name": result.class_name(label), "inputs": total}
        | {key: column[label] for key, column in counts.items()}
        for label, total in enumerate(totals)
        if total
    ]


def confusions(result: Result, most: int) -> list[dict[str, int]]:
    """Which class was turned into which, commonest first."""
    pairs = zip(
        result.labels[result.fooled].tolist(), result.answers[result.fooled].tolist(), strict=True
    )
    return [{"from": a, "into": b, "inputs": n} for (a, b), n in Counter(pairs).most_common(most)]


def sections(result: Result) -> list[Section]:
    """The weakest classes first. With one input, or an unsettled run, there is nothing to say."""
    rows = sorted(per_class(result), key=lambda row: row["robust"] / row["inputs"])
    if len(rows) < 2 or result.cut_short or not result.radii_given:
        return []
    name, clean = result.class_name, {row["label"]: row["clean"] for row in rows}
    lines = [
        (
            f"{name(pair['from'])} → {name(pair['into'])}",
            f"{pair['inputs']:,} of {clean[pair['from']]:,} correct inputs "
            f"({percent(pair['inputs'], clean[pair['from']])})",
        )
        for pair in confusions(result, _CONFUSIONS)
    ]
    table = [["Class", "Inputs", "Clean", "Robust"]] + [
        [
            row["name"],
            f"{row['inputs']:,}",
            *(percent(row[key], row["inputs"]) for key in ("clean", "robust")),
        ]
        for row in rows[:_SHOWN]
    ]
    note = "The commonest changes of answer come first." * bool(lines)
    if len(rows) > _SHOWN:
        note += (
            f" The table has the {_SHOWN} weakest of {len(rows):,} classes; report.json has all."
        )
    verdict = f"The weakest class is {table[1][0]}, at {table[1][3]} robust."
    return [Section("By class", "measured", verdict, lines=lines, table=table, note=note.strip())]
