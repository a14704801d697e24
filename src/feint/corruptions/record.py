"""A stress test as data: the content of its `report.json`, and its `inputs.csv`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from feint.models.model import Cost
from feint.report.section import Verdict
from feint.report.spreadsheet import as_text, csv_text
from feint.runs.records import copy_fields, parse
from feint.threats.transforms import CHANGES

if TYPE_CHECKING:
    from feint.corruptions.result import StressResult

#: Each change has so many strengths. `fail_under` judges the one at this position.
STRENGTHS, MIDDLE = 5, 2
_EACH_STRENGTH = Meta(min_length=STRENGTHS, max_length=STRENGTHS)


class StressedChange(Struct):
    """One change at its five strengths, which are in its `unit`, mildest first."""

    unit: str
    strengths: Annotated[list[float], _EACH_STRENGTH]
    right: Annotated[list[int], _EACH_STRENGTH]
    total: Annotated[list[int], _EACH_STRENGTH]
    accuracy: Annotated[list[float], _EACH_STRENGTH]
    costs_ten_points: float | None


class StressSettings(Struct):
    """What a stress test was run with. `random` says that the model is."""

    model: str
    weights: str | None
    data: str
    device: str
    loading: dict[str, Any]
    fill: str
    range: tuple[float, float]
    fast: bool
    limit: int | None
    seed: int
    ran_on: str
    random: bool


class StressRecord(Struct):
    """Accuracy under each everyday change. `counted` says what `right` and `total` count.

    `lowest_accuracy` is that of the `weakest` change at the middle strength, and `ranking` has the
    changes by their mean accuracy, lowest first.
    """

    verdict: Verdict
    inputs: int
    labelled: bool
    counted: str
    clean_accuracy: float
    lowest_accuracy: float
    weakest: str
    ranking: list[str]
    changes: Annotated[dict[str, StressedChange], Meta(min_length=1)]
    fail_under: float | None
    doubts: list[str]
    cut_short: bool
    goal: dict[str, Any]
    settings: StressSettings
    cost: Cost
    fingerprints: dict[str, Any]


def record(result: StressResult) -> StressRecord:
    changes = {}
    for name, accuracy in result.accuracy.items():
        right, total = (counts.sum(0).tolist() for counts in result.counts(name))
        figures = right, total, list(accuracy), result.costs_ten_points(name)
        changes[name] = StressedChange(CHANGES[name].unit, list(result.strengths[name]), *figures)
    own = {"inputs": len(result), "counted": result.task.scored, "changes": changes}
    return copy_fields(StressRecord, result, settings=parse(StressSettings, result.settings), **own)


def table(result: StressResult) -> str:
    """The content of `inputs.csv`: for each input, the share that is right in each condition.

    A cell is empty if nothing was left to count.
    """
    headings = ["index", "file", "clean"]
    headings += [f"{name}_{at + 1}" for name in result.strengths for at in range(STRENGTHS)]

    def row(at: int) -> list[object]:
        right = [int(result.clean[at]), *result.right[at].flatten().tolist()]
        total = [int(result.clean_total[at]), *result.total[at].flatten().tolist()]
        shares = (f"{r / t:.4g}" if t else "" for r, t in zip(right, total, strict=True))
        return [int(result.indices[at]), as_text(result.files[at]) if result.files else "", *shares]

    return csv_text(headings, map(row, range(len(result))))
