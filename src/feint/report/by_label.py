"""What became of each label of a multi-label model: its missed and its false findings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from feint.report.section import Section
from feint.report.words import FEWEST_RANKED, percent

if TYPE_CHECKING:
    from torch import Tensor

_SHOWN = 30


@dataclass
class LabelOutcomes:
    """As a result's fields of these names, but for each label apart: inputs × labels."""

    clean: Tensor
    fooled: Tensor
    robust: Tensor
    proved: Tensor
    unsettled: Tensor

    @classmethod
    def unsearched(cls, clean: Tensor) -> LabelOutcomes:
        return cls(clean, *(clean.new_zeros(clean.shape) for _ in range(4)))

    @property
    def withstood(self) -> Tensor:
        """Those that are robust on the word of the search alone."""
        return self.robust & ~self.proved & ~self.unsettled


@dataclass
class LabelCounts:
    """Of the inputs on which a label is `present`, and `absent`, how many the model gets wrong.

    The worst case includes those that are wrong as they are. It is None if it was not searched.
    """

    name: str
    threshold: float
    present: int
    absent: int
    missed: int
    false: int
    worst_missed: int | None
    worst_false: int | None
    #: So many more may be wrong in the worst case, since the search cannot vouch for them.
    unsettled_present: int
    unsettled_absent: int
    proved: int


def counts(
    outcomes: LabelOutcomes,
    present: Tensor,
    names: Sequence[str],
    thresholds: Sequence[float],
    searched: bool,
) -> list[LabelCounts]:
    """The counts of each label, from where it is `present` (inputs × labels)."""

    def both(flags: Tensor) -> list[list[int]]:
        return [(flags & side).sum(0).tolist() for side in (present, ~present)]

    worst = both(~outcomes.robust) if searched else [[None] * len(names)] * 2
    columns = [*both(present | ~present), *both(~outcomes.clean), *worst, *both(outcomes.unsettled)]
    rows = zip(names, thresholds, *columns, outcomes.proved.sum(0).tolist(), strict=True)
    return [LabelCounts(*row) for row in rows]


def _share(count: int | None, total: int, unsettled: int = 0) -> str:
    if count is None or not total:
        return "-"
    return percent(count, total) + f" to {percent(count + unsettled, total)}" * bool(unsettled)


def section(rows: Sequence[LabelCounts], searched: bool, labelled: bool, radius: str) -> Section:
    """The labels that are missed most come first. `radius` is the largest, if there are several."""

    def missed(row: LabelCounts) -> float:
        return (row.worst_missed or row.missed) / max(row.present, 1)

    rows = sorted(rows, key=missed, reverse=True)
    headings = ["Label", "Threshold", "Present", "Missed", "At worst"]
    table = [[*headings, "Absent", "False", "At worst"]] + [
        [
            row.name,
            f"{row.threshold:.4g}",
            f"{row.present:,}",
            _share(row.missed, row.present),
            _share(row.worst_missed, row.present, row.unsettled_present),
            f"{row.absent:,}",
            _share(row.false, row.absent),
            _share(row.worst_false, row.absent, row.unsettled_absent),
        ]
        for row in rows[:_SHOWN]
    ]
    unsettled = sum(row.unsettled_present + row.unsettled_absent for row in rows)
    wrong = sum((row.worst_missed or 0) + (row.worst_false or 0) for row in rows)
    total = sum(row.present + row.absent for row in rows)
    note = "Missed is a share of the inputs that have the label, and false of those that do not."
    note += " Here the model's own answers stand in for labels." * (not labelled)
    if searched:
        at = f" At a radius of {radius}, each" if radius else " Each"
        verdict = f"{percent(wrong, total)} of all labels are wrong, or can be made so."
        alone = len(rows) > 1 and missed(rows[0]) > missed(rows[1])
        if alone and rows[0].present >= FEWEST_RANKED:
            verdict += f" {rows[0].name} is missed most: at worst, on {table[1][4]} of its inputs."
        note += f"{at} label gets the change that is worst for it."
        if wrong + sum(row.proved for row in rows) == total:
            note += " The figures are exact: every other label is proved."
        else:
            note += " A stronger attack could only raise these figures."
    else:
        verdict = "These are the clean inputs' figures. For each label's worst case, give --eps."
    if unsettled:
        note += f" A range ends where all of the {unsettled:,} unsettled labels would be wrong."
    if len(rows) > _SHOWN:
        note += f" The table has {_SHOWN} of {len(rows):,} labels; report.json has all."
    return Section("By label", "measured", verdict, table=table, note=note)
