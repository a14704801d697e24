"""A result as data: `report.json` and the table of inputs."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from feint.data.readers.tables import Table
from feint.evaluation.report import classes, states
from feint.report.envelope import stamped as stamped
from feint.report.output import as_json
from feint.report.section import Card, Panel
from feint.report.words import as_text
from feint.runs.threats import threat_record
from feint.stats import interval
from feint.stealth.report import exposure_record
from feint.stealth.report import scan_record as scan_record

if TYPE_CHECKING:
    from feint.evaluation.result import Result

#: The most confusions that are listed.
_LISTED = 10_000


def _share(flags: Tensor) -> dict[str, Any]:
    count, total = int(flags.sum()), len(flags)
    return {"correct": count, "accuracy": count / max(total, 1), "interval": interval(count, total)}


def objects(result: Result) -> dict[str, int]:
    """How many objects a detector had to find, found, and lost to the examples."""
    found = int(result.predictions.sum())
    return {
        "labelled": int(result.labels.sum()),
        "found": found,
        "lost": found - int(result.answers.sum()),
    }


def record(result: Result) -> dict[str, Any]:
    """The content of `report.json`."""
    threat, tampering = result.threat, result.tampering
    content: dict[str, Any] = {
        "verdict": result.verdict,
        "doubts": result.doubts,
        "fail_under": result.fail_under,
        "inputs": len(result),
        "measure": "accuracy" if result.labelled else "stability",
        "clean": _share(result.clean),
        "noisy": _share(result.noisy) if result.settings["noise"] else None,
        "robust": _share(result.robust),
        **states.counts(result),
        "fooled": int(result.fooled.sum()),
        "unfinished": int(result.unfinished.sum()),
        "cut_short": result.cut_short,
        "interrupted": result.interrupted,
        "constant": result.constant,
        "threat": threat_record(threat),
        "goal": result.goal,
        "curve": [{"eps": radius, **_share(result.withstood(radius))} for radius in result.radii],
        "radii_given": result.radii_given,
        "rate": result.rate,
        "fingerprints": dict(result.fingerprints),
        "median_size": result.median_size,
        "cost": asdict(result.cost),
        "settings": result.settings,
        "search": result.search,
        "tampering": tampering
        and {
            "scan": scan_record(tampering.scan),
            "exposure": exposure_record(tampering.exposure),
            "cost": asdict(tampering.cost),
        },
    }
    if result.goal["task"] == "detect":
        content["objects"] = objects(result)
    if result.has_classes:
        content["classes"] = classes.per_class(result)
        content["confusions"] = classes.confusions(result, _LISTED)
    return stamped(result.settings["command"], content)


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


def as_data(content: dict[str, Any]) -> dict[str, Any]:
    """The content as it is once written and read back."""
    return json.loads(as_json(content))


def table(result: Result) -> str:
    """The content of `inputs.csv`. Format 1 has no `state`."""
    stated = result.format > 1
    proved, unsettled = result.proved.tolist(), result.unsettled.tolist()
    out = io.StringIO()
    out.write("\ufeff")  # without it, Excel does not read UTF-8
    writer = csv.writer(out)
    writer.writerow(
        [
            "index",
            "file",
            "label",
            "class",
            "prediction",
            "outcome",
            "fooled_into",
            "size",
            "saved_as",
            *["state"] * stated,
        ]
    )
    columns = (result.indices, result.labels, result.predictions, result.answers)
    flags = (result.clean, result.robust, result.unfinished, result.sizes)
    rows = zip(*(column.tolist() for column in columns + flags), strict=True)
    for row, (index, label, prediction, answer, clean, robust, unfinished, size) in enumerate(rows):
        outcome = (
            "robust" if robust else "unfinished" if unfinished else "fooled" if clean else "wrong"
        )
        file, name = result.files[row] if result.files else "", result.class_name(label)
        truth = [label, as_text(name)] if result.has_classes else ["", ""]
        if result.texts and not result.has_classes:
            prediction, answer = map(as_text, result.texts[row])
        example = [answer, size, result.saved.get(index, "")] if outcome == "fooled" else [""] * 3
        state = "proved" if proved[row] else "unsettled" if unsettled[row] else "withstood" * robust
        cells = [index, as_text(file), *truth, prediction, outcome, *example]
        writer.writerow(cells + [state] * stated)
    return out.getvalue()


def rows(columns: Table, result: Result, shards: Iterable[Mapping[str, Tensor]]) -> str:
    """The content of `examples.csv`: each example in the table's own units and words."""
    out = io.StringIO("\ufeff")
    out.seek(1)
    writer, answers = (
        csv.writer(out),
        dict(zip(result.indices.tolist(), result.answers.tolist(), strict=True)),
    )
    writer.writerow(["index", *map(as_text, columns.names), "fooled_into"])
    for examples in shards:
        order = sorted(examples, key=int)
        frame = columns.frame(torch.stack([examples[index] for index in order]).double())
        for index, row in zip(order, frame.itertuples(index=False), strict=True):
            cells = [
                as_text(c) if isinstance(c, str) else repr(float(c)).removesuffix(".0") for c in row
            ]
            writer.writerow([index, *cells, as_text(result.class_name(answers[int(index)]))])
    return out.getvalue()
