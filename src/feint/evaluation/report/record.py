"""A result as data: `report.json` and the table of inputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from msgspec import UNSET
from torch import Tensor

from feint.data.readers.tables import Table
from feint.evaluation.report import classes, states
from feint.evaluation.report.record_types import AuditRecord, CurvePoint, Share, TamperingRecord
from feint.report.envelope import stamped
from feint.report.section import Card, Panel
from feint.report.spreadsheet import as_text, csv_text
from feint.runs.records import as_data, copy_fields
from feint.runs.threats import threat_record
from feint.stats import pooled_interval
from feint.stealth.report import scan_record

if TYPE_CHECKING:
    from feint.evaluation.result import Result

#: The most confusions that are listed.
_LISTED = 10_000


def _share(result: Result, counts: Tensor) -> Share:
    count, both = int(counts.sum()), pooled_interval(counts.tolist(), result.counts.total.tolist())
    return Share(count, count / max(result.total, 1), both)


def _point(result: Result, radius: float) -> CurvePoint:
    robust, proved = result.counts_at(radius)
    count = int(proved.sum()) if result.proving else UNSET
    return copy_fields(CurvePoint, _share(result, robust), eps=radius, proved=count)


def record(result: Result) -> dict[str, Any]:
    """The content of `report.json`."""
    checked = result.tampering
    content = copy_fields(
        AuditRecord,
        result,
        inputs=len(result),
        measure="accuracy" if result.labelled else "stability",
        clean=_share(result, result.counts.clean),
        noisy=_share(result, result.noisy) if result.settings["noise"] else None,
        robust=_share(result, result.counts.robust),
        **states.counts(result),
        fooled=int(result.fooled.sum()),
        unfinished=int(result.unfinished.sum()),
        threat=threat_record(result.threat),
        change=UNSET if result.transforms is None else result.transforms.record(),
        curve=[_point(result, radius) for radius in result.radii],
        tampering=checked
        and TamperingRecord(scan_record(checked.scan), checked.exposure.as_record(), checked.cost),
        classes=classes.per_class(result) if result.task.has_classes else UNSET,
        confusions=classes.confusions(result, _LISTED) if result.task.has_classes else UNSET,
        ranking=result.ranking or UNSET,
        labels=UNSET,
        gallery=UNSET,
    )
    when = {"date": result.date} if result.date else {}
    return stamped(result.settings["command"], when | result.task.totals(result) | as_data(content))


def captions(cards: Iterable[Card]) -> list[dict[str, Any]]:
    """The page's examples as data, without their pictures."""
    unscaled = dict.fromkeys(("values", "low", "high"))
    return [
        {"title": title, "panels": [one._asdict() | unscaled for one in panels]}
        for title, panels in cards
    ]


def captioned(stored: Iterable[dict[str, Any]]) -> list[Card]:
    """The cards that `captions` stored, which cannot be drawn."""
    return [(card["title"], [Panel(**one) for one in card["panels"]]) for card in stored]


def table(result: Result) -> str:
    """The content of `inputs.csv`: each input's outcome. Format 1 has no `state`."""
    headings = ["index", "file", "label", "class", "prediction", "outcome"]
    headings += ["fooled_into", "size", "saved_as", *["state"] * (result.format > 1)]
    rows = (row[: len(headings)] for row in _outcomes(result))
    if result.transforms is None:
        return csv_text(headings, rows)
    names, found = result.transforms.names, result.parameters
    more = (
        [found[at][name] if at in found else "" for name in names] for at in result.indices.tolist()
    )
    return csv_text([*headings, *names], (a + b for a, b in zip(rows, more, strict=True)))


def _outcomes(result: Result) -> Iterator[list[object]]:
    proved, unsettled = result.proved.tolist(), result.unsettled.tolist()
    columns = (result.indices, result.labels, result.predictions, result.answers)
    flags = (result.clean, result.robust, result.unfinished, result.sizes)
    rows = zip(*(column.tolist() for column in columns + flags), strict=True)
    for row, (index, label, prediction, answer, clean, robust, unfinished, size) in enumerate(rows):
        outcome = (
            "robust" if robust else "unfinished" if unfinished else "fooled" if clean else "wrong"
        )
        file, name = result.files[row] if result.files else "", result.class_name(label)
        truth = [label, as_text(name)] if result.task.has_classes else ["", ""]
        if result.task.several_labels:
            prediction, answer = (as_text(result.class_name(one)) for one in (prediction, answer))
            truth = ["", as_text(name)]
        if result.texts and not result.task.has_classes:
            prediction, answer = map(as_text, result.texts[row])
        example = [answer, size, result.saved.get(index, "")] if outcome == "fooled" else [""] * 3
        state = "proved" if proved[row] else "unsettled" if unsettled[row] else "withstood" * robust
        yield [index, as_text(file), *truth, prediction, outcome, *example, state]


def rows(columns: Table | None, result: Result, shards: Iterable[Mapping[str, Tensor]]) -> str:
    """The content of `examples.csv`: each example in the table's own units and words.

    An estimator's flat rows have no `columns`.
    """
    names = result.changes.header.names if result.changes else columns.names if columns else []
    answers = dict(zip(result.indices.tolist(), result.answers.tolist(), strict=True))

    def cell(value: Any) -> str:
        if value is None or value != value:  # it is missing
            return ""
        return as_text(value) if isinstance(value, str) else repr(float(value)).removesuffix(".0")

    def lines() -> Iterator[list[str]]:
        for examples in shards:
            order = sorted(examples, key=int)
            values = torch.stack([examples[index] for index in order]).double()
            cells = columns.frame(values).itertuples(index=False) if columns else values.tolist()
            for index, row in zip(order, cells, strict=True):
                said = [result.class_name(answers[int(index)])]
                said += [result.explain(int(index))] if result.changes else []
                yield [index, *map(cell, row), *map(as_text, said)]

    last = ["fooled_into", *["in_words"] * bool(result.changes)]
    return csv_text(["index", *map(as_text, names), *last], lines())
