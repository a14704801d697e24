"""A table's examples in words, and the columns that most often turn a decision."""

from __future__ import annotations

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from feint.report.section import Section
from feint.report.words import percent

if TYPE_CHECKING:
    from feint.evaluation.result import Result
    from feint.evaluation.table_changes import TableChanges

#: The examples on the page, the changes that it names in each, and the ranked columns.
_EXAMPLES, NAMED, _RANKED = 24, 6, 20
#: The ranked columns in the terminal.
_RANKED_BRIEFLY = 3
#: A number is written in full if it has so few digits; a longer one is cut to about so many.
_EXACT_DIGITS, _DIGITS = 9, 6


def _numbers(before: Any, after: Any, outwards: bool = True) -> tuple[str, str]:
    """Two numbers as text. A long `after` that is rounded `outwards` stays past a threshold."""
    old, new = (Decimal(str(value)).normalize() for value in (before, after))
    # Enough digits for the whole part, and for two of the change.
    top = max(old.adjusted(), new.adjusted())
    digits = max(_DIGITS, top + 1, top - (new - old).adjusted() + 2)

    def text(value: Decimal, rounding: str) -> str:
        if len(value.as_tuple().digits) > _EXACT_DIGITS:
            value = value.normalize(Context(digits, rounding))
        return f"{value + 0:,f}" if -7 < value.adjusted() < 16 else f"{value:g}"

    away = ROUND_CEILING if new > old else ROUND_FLOOR
    return text(old, ROUND_HALF_EVEN), text(new, away if outwards else ROUND_HALF_EVEN)


def _edits(changes: TableChanges, index: int) -> list[str]:
    """Each column that an example changes, as in `income 41,200 → 42,000`."""
    edits, parts = changes.of(index), dict[int, list[str]]()
    for at, values in zip(edits.places[:, 1].tolist(), edits.values.numpy(), strict=True):
        if group := changes.group_of.get(at):
            sides = parts.setdefault(group[0], ["(other)"] * 2)
            sides[int(values[1] == 1)] = changes.category_name(at)
        elif words := changes.header.words.get(at):
            parts[at] = [words[int(code)] for code in values]
        else:
            parts[at] = list(_numbers(*values))
    return [f"{changes.column_name(at)} {old} → {new}" for at, (old, new) in parts.items()]


def _effect(result: Result, row: int, several: bool) -> str:
    """What the changes do to the model's answer."""
    name, s, k = result.class_name, "s" * (not several), result.goal.get("top_k", 1)
    said = result.predictions[row].tolist(), result.answers[row].tolist()
    before, after = map(name, said)
    if not result.task.has_classes:
        if all(isinstance(one, float) and math.isfinite(one) for one in said):
            before, after = _numbers(*said, outwards=False)
        return f"move{s} the output from {before} to {after}"
    if k == 1:
        return f"turn{s} {before} into {after}"
    if (target := result.goal.get("target")) is None:
        return f"take{s} {name(int(result.labels[row]))} out of the highest {k}"
    target = target[int(result.indices[row])] if isinstance(target, list) else target
    return f"bring{s} {name(target)} into the highest {k}"


def sentence(result: Result, row: int, most: int | None = None) -> str:
    """The example of a row of the result. With `most`, only so many of its changes are named."""
    assert result.changes is not None
    parts = _edits(result.changes, int(result.indices[row]))
    if most is not None and len(parts) > most + 1:
        parts[most:] = [f"{len(parts) - most:,} more columns"]
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    listed = listed or "calling the model again"  # only a random one is fooled with no change
    return f"{listed} {_effect(result, row, len(parts) > 1)}"


def _shown_rows(result: Result) -> list[int]:
    """Fooled rows for the page. One of each class comes first, even in sorted data."""
    rows = result.fooled.nonzero()[:, 0].tolist()
    firsts = dict(zip(result.labels[rows].tolist()[::-1], rows[::-1], strict=True)).values()
    return list(islice(dict.fromkeys([*sorted(firsts), *rows]), _EXAMPLES))


def lines(result: Result) -> list[tuple[str, str]]:
    """For the summary: the first of the examples that change least, and the leading columns."""
    if result.changes is None or not len(indices := result.changes.edits.places[:, 0]):
        return []
    indices, counts = indices.unique(return_counts=True)
    row = int(torch.searchsorted(result.indices, index := indices[counts.argmin()]))
    found = [("Example", f"input {int(index)}: {sentence(result, row, NAMED)}")]
    if ranking := result.ranking[:_RANKED_BRIEFLY]:
        total = len(indices)
        shares = ", ".join(f"{one.name} in {percent(one.examples, total)}" for one in ranking)
        found.append(("Columns changed most", f"{shares} of the examples"))
    return found


def sections(result: Result) -> list[Section]:
    """For the page: the ranking if there is one, and some examples."""
    if result.changes is None or not (rows := _shown_rows(result)):
        return []
    total, ranking = int(result.fooled.sum()), result.ranking
    table = [["Input", "Change"]]
    table += [[str(int(result.indices[row])), sentence(result, row, NAMED)] for row in rows]
    verdict = f"{len(rows)} of the {total:,} inputs that were fooled."
    examples = Section("Examples", "measured", verdict, table=table)
    if not ranking:
        return [examples]
    table = [["Column", "Examples that change it", "Share", "Examples that change nothing else"]]
    table += [
        [one.name, f"{one.examples:,}", percent(one.examples, total), f"{one.alone:,}"]
        for one in ranking[:_RANKED]
    ]
    note = "An example changes only columns that it needs. Other columns might have done as well."
    if len(ranking) > _RANKED:
        note += f" The table has the first {_RANKED} of {len(ranking):,}; report.json has all."
    verdict = f"{ranking[0].name} is changed in {ranking[0].examples:,} of {total:,} examples."
    title = "Columns that turn decisions"
    return [Section(title, "measured", verdict, table=table, note=note), examples]
