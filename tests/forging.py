"""Edits to a run folder, for tests of `verify`."""

import json
from dataclasses import replace

import torch

import feint
from feint.evaluation.report import record, summary
from feint.evaluation.storage import table_of
from feint.report.dates import dated
from feint.report.page import page


def edit(folder, **changes):
    report = json.loads((folder / "report.json").read_text())
    (folder / "report.json").write_text(json.dumps(report | changes))


def forge(folder, key=None, **changes):
    """Change the result, and write every file again as Feint would, so that they all agree."""
    result, report = feint.load_run(folder), json.loads((folder / "report.json").read_text())
    result = replace(result, **changes)
    cards = [
        (title, [one._replace(values=torch.ones(4), low=0, high=1) for one in panels])
        for title, panels in record.captioned(report["gallery"])
    ]
    shown = summary.sections(result, cards=cards)
    (folder / "report.html").write_bytes(
        page("Feint audit", dated(shown, report), report["repeat"]).encode()
    )
    (folder / "inputs.csv").write_bytes(record.table(result).encode())
    (folder / "inputs.safetensors").write_bytes(table_of(result))
    edit(folder, **result.record(), key=report["key"] | (key or {}))
    return result


def failed(found):
    return [claim for claim, problems in found.checks.items() if problems]
