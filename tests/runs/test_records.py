"""Typed records: their schema, damaged reports, and threats that users define."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch
from truth import linear_problem

import feint
from feint import FeintError, schema
from feint.threats.lp import Linf
from feint.threats.threat import THREATS

STORED = Path(__file__).parents[1] / "evaluation" / "format-2"
MODEL, X, Y = linear_problem(3, (1, 5, 5), 20, seed=0)
QUICK = {"effort": "quick", "skip": ["tampering"]}


def test_the_schema_file_is_current():
    assert json.loads(schema.FILE.read_text()) == schema.report_schema(), "python -m feint.schema"


DAMAGE = {
    r"at robust\.correct \(expected int, got str\)": lambda r: r["robust"].update(correct="3"),
    r"at curve\[0\] \(object missing required field eps\)": lambda r: r["curve"][0].pop("eps"),
    r"at tampering\.scan\.alarms": lambda r: r["tampering"]["scan"].update(alarms=None),
    r"at settings\.knowledge": lambda r: r["settings"].update(knowledge="grey"),
    r"at threat\.range": lambda r: r["threat"].update(range=[0]),
    "missing required field unsettled": lambda r: r.pop("unsettled"),
    "at format": lambda r: r.update(format="2"),
}


@pytest.mark.parametrize("sentence", DAMAGE)
def test_a_damaged_report_names_the_field_and_breaks_the_schema(sentence, tmp_path):
    file = shutil.copytree(STORED, tmp_path / "run") / "report.json"
    report, validator = json.loads(file.read_text()), jsonschema.Draft202012Validator
    assert validator(schema.report_schema()).is_valid(report)
    DAMAGE[sentence](report)
    file.write_text(json.dumps(report))
    with pytest.raises(FeintError, match=sentence):
        feint.load_run(file.parent)
    assert not validator(schema.report_schema()).is_valid(report)


def test_a_norm_that_is_added_after_another_audit_is_stored(tmp_path, monkeypatch):
    feint.audit(MODEL, (X, Y), eps=0.05, out=tmp_path / "first", **QUICK)
    monkeypatch.setitem(THREATS, "tagged", None)  # so that it is gone after the test

    @dataclass(frozen=True)
    class Tagged(Linf):
        name = "tagged"
        tags: tuple[int, ...] = (1, 2)

    run, mask = tmp_path / "own", torch.eye(5)
    result = feint.audit(MODEL, (X, Y), eps=0.1, norm="tagged", mask=mask, out=run, **QUICK)
    stored = feint.load_run(run).threat
    assert stored == result.threat == Tagged(0.1) and stored.mask.equal(result.threat.mask)
    assert feint.verify(run, MODEL, (X, Y))
    monkeypatch.delitem(THREATS, "tagged")
    with pytest.raises(FeintError, match="import it first"):
        feint.load_run(run)


def test_numpy_numbers_and_names_are_stored(tmp_path):
    given = {"eps": np.float64(0.05), "classes": list(np.array(["a", "b", "c"])), "fast": 0}
    feint.audit(MODEL, (X, Y), out=tmp_path, **given, **QUICK)
    stored = feint.load_run(tmp_path)
    assert stored.threat.eps == 0.05 and stored.class_names == ["a", "b", "c"]


def test_every_result_gives_its_own_report():
    audit = feint.audit(MODEL, (X, Y), eps=0.05, **QUICK)
    results = {
        "audit": audit,
        "compare": feint.compare(audit, audit),
        "stealth scan": feint.stealth.scan(MODEL, X),
        "stealth exposure": feint.stealth.exposure(MODEL, X),
    }
    for command, found in results.items():
        record = json.loads(json.dumps(found.record()))
        jsonschema.validate(record, schema.report_schema())
        assert (record["command"], record["verdict"]) == (command, found.verdict)
        assert found.sections()[0].title in found._repr_html_()
