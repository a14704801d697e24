"""Folders that were edited with care, and honest ones that only look different."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from forging import edit, failed, forge
from small_models import Wrapped, digits, trained
from truth import linear_problem

import feint
from feint import FeintError
from feint.evaluation import recount, replay
from feint.evaluation.report import states
from feint.evaluation.shard_loop import ShardLoop
from feint.report import plots
from feint.stealth.commands import run_scan

STORED = Path(__file__).parent / "format-1"
MODEL, X, Y = linear_problem(3, (1, 5, 5), 60, seed=0)
DATA = tuple(part[:300] for part in digits())
QUICK = {"effort": "quick", "limit": 30}


@cache
def planted():
    x, y = digits()
    target = int(y[1500] + 1) % 10
    return feint.stealth.plant(trained("mlp"), x[:1000], trigger=x[1500], target=target)


@pytest.fixture
def alarmed(tmp_path):
    assert feint.audit(planted(), DATA, eps=0.01, fail_under=50, out=tmp_path, **QUICK).alarmed
    return tmp_path


@pytest.fixture
def missed(tmp_path):
    result = feint.audit(MODEL, (X, Y), eps="0.02,0.05", fail_under=99, out=tmp_path)
    assert result.verdict == "fail"
    return tmp_path


def test_writing_a_folder_again_unchanged_forges_nothing(alarmed):
    forge(alarmed)
    found = feint.verify(alarmed, planted(), DATA)
    assert found and found.summary.startswith("Verdict: fail")


@pytest.mark.parametrize("key", [{}, {"skip": ["tampering"]}])
@pytest.mark.parametrize("source", [{}, {"source": "0" * 64}])
def test_a_dropped_scan_is_made_again(key, source, alarmed):
    assert forge(alarmed, key, tampering=None).verdict == "pass"
    edit(alarmed, **source)
    assert failed(feint.verify(alarmed, planted(), DATA)) == ["The alarms are the same"]


def test_a_claim_of_format_1_dodges_nothing(alarmed):
    forge(alarmed, {"skip": ["tampering"], "format": 1}, tampering=None)
    edit(alarmed, format=1)
    assert failed(feint.verify(alarmed, planted(), DATA)) == ["The folder is whole"]


def test_an_edited_threshold(missed):
    edit(missed, fail_under=1, verdict="pass")
    assert len(failed(feint.verify(missed, MODEL, (X, Y)))) == 2
    forge(missed)
    assert failed(feint.verify(missed, MODEL, (X, Y))) == ["The counts follow from the inputs"]
    forge(missed, {"fail_under": 1})  # which is an honest run with that threshold, and says so
    assert "required: 1%" in feint.verify(missed, MODEL, (X, Y)).summary


PAGES = {
    "replaced": lambda html: "Pass, 99% robust",
    "verdict": lambda html: html.replace("Fail:", "Pass:"),
    "figure": lambda html: re.sub(r"<strong>[\d.]+%", "<strong>99.0%", html, count=1),
    "style": lambda html: html.replace("</style>", ".fail { display: none }</style>"),
    "picture": lambda html: html.replace('" alt="Original"', '" style="inset:0" alt="Original"'),
    "addition": lambda html: html + "<p>Approved</p>",
}


def test_any_edit_to_the_page(missed):
    html = (missed / "report.html").read_text()
    for name, change in PAGES.items():
        (missed / "report.html").write_text(change(html))
        assert failed(feint.verify(missed, MODEL, (X, Y))) == ["The page shows this result"], name
    (missed / "report.html").unlink()
    assert not feint.verify(missed, MODEL, (X, Y))


def test_other_pictures_and_other_words_are_no_forgery(missed, monkeypatch):
    monkeypatch.setattr(plots, "drawn", lambda *_: b"from another Matplotlib")
    assert "The page shows this result" in feint.verify(missed, MODEL, (X, Y)).checks
    monkeypatch.setattr(recount, "of_feint", lambda: "a later one")
    monkeypatch.setattr(states, "note", lambda _: "Other words.")
    found = feint.verify(missed, MODEL, (X, Y))
    assert found and any("rest of the page" in line for line in found.unchecked)
    html = (missed / "report.html").read_text()
    for forged in ("Pass, 99% robust", html.replace("Verdict: fail", "Verdict: pass")):
        (missed / "report.html").write_text(forged)
        assert not feint.verify(missed, MODEL, (X, Y))


def test_the_first_line_of_a_page_keeps_the_words_of_format_2(missed):
    result = feint.load_run(missed)
    flags = torch.arange(60)
    result = replace(result, clean=flags < 50, robust=flags < 9, proved=flags < 2, tampering=None)
    assert states.summary(replace(result, unsettled=(flags > 4) & (flags < 9))) == (
        "Verdict: fail · inputs: 60 · clean: 50 · proved: 2 · withstood: 3 · unsettled: 4 · "
        "required: 99% · threat: linf 0.05 · no scan"
    )


def test_cleared_flags_are_searched_again(tmp_path, monkeypatch):
    def blind(run, *given, told=ShardLoop.result, **more):
        result = told(run, *given, **more)
        unproved = {"proved": result.proved & False, "proved_radii": result.proved_radii * 0}
        return replace(result, unsettled=result.robust, **unproved)

    monkeypatch.setattr(ShardLoop, "result", blind)
    result = feint.audit(MODEL, (X, Y), eps=0.01, fail_under=50, effort="quick", out=tmp_path)
    assert result.verdict == "inconclusive" and feint.verify(tmp_path, MODEL, (X, Y))
    cleared = forge(tmp_path, unsettled=torch.zeros(60, dtype=torch.bool), doubts=[])
    assert cleared.verdict == "pass"
    assert "withstands" in failed(feint.verify(tmp_path, MODEL, (X, Y)))[0]


def test_proofs_are_made_again(tmp_path):
    assert feint.audit(MODEL, (X, Y), eps=0.05, out=tmp_path / "linear").proved.any()
    found = feint.verify(tmp_path / "linear", MODEL, (X, Y))
    assert found and any("proofs" in claim for claim in found.checks)
    result = feint.audit(trained("mlp"), DATA, eps=0.02, out=tmp_path / "mlp", **QUICK)
    forge(tmp_path / "mlp", proved=result.settled, proved_radii=result.settled.double() * 0.02)
    assert "proofs" in failed(feint.verify(tmp_path / "mlp", trained("mlp"), DATA))[0]


def test_dropped_examples_are_found_again(tmp_path):
    result = feint.audit(trained("mlp"), DATA, eps=0.15, fail_under=80, out=tmp_path, **QUICK)
    assert result.verdict == "fail"
    edit(tmp_path, files=[], gallery=[])
    sizes = result.sizes.masked_fill(result.clean, torch.inf)
    assert forge(tmp_path, robust=result.clean, sizes=sizes).verdict == "pass"
    assert "withstands" in failed(feint.verify(tmp_path, trained("mlp"), DATA))[0]


def test_a_constant_model_stays_constant(tmp_path):
    model = Wrapped(MODEL, after=lambda z: z + torch.tensor([1e3, 0, 0]))
    data = X, (torch.arange(60) < 6).long()
    assert feint.audit(model, data, eps=0.01, fail_under=50, out=tmp_path).constant
    assert feint.verify(tmp_path, model, data)
    forge(tmp_path, constant=False, doubts=[])
    assert failed(feint.verify(tmp_path, model, data)) == ["No reason for doubt was left out"]
    forge(tmp_path, predictions=2 * data[1])
    assert "answers" in failed(feint.verify(tmp_path, model, data))[0]


def test_a_scan_and_its_page(tmp_path):
    feint.stealth.scan(planted(), DATA, out=tmp_path)
    assert "The page shows this result" in (found := feint.verify(tmp_path, planted(), DATA)).checks
    assert found
    edit(tmp_path, verdict="clean")
    (tmp_path / "report.html").write_text("Clean")
    assert len(failed(feint.verify(tmp_path, planted(), DATA))) == 2


def test_a_random_models_totals_are_judged_by_chance():
    generator = np.random.default_rng(0)
    for _ in range(300):
        rates = generator.beta(*generator.uniform(0.02, 3, 2), generator.integers(1, 2000))
        stored, hits = generator.random(len(rates)) < rates, generator.binomial(64, rates)
        assert not list(replay._unlikely_total(hits.tolist(), stored.sum()))
        assert not list(replay._unlikely_successes("example", hits[stored].tolist(), len(rates)))
    hits = generator.binomial(64, 0.7, 500).tolist()
    assert list(replay._unlikely_total(hits, 425))
    assert list(replay._unlikely_successes("example", [0] * 40 + hits, 540))


def test_a_random_model_verifies_and_cannot_be_made_better(tmp_path):
    model = Wrapped(MODEL, before=lambda x: x + 0.02 * torch.randn_like(x))
    data = X, Y.where(torch.arange(60) % 4 > 0, (Y + 1) % 3)
    result = feint.audit(model, data, eps=0.05, effort="quick", out=tmp_path)
    assert feint.verify(tmp_path, model, data) and "a single call" in result._repr_html_()
    sizes = result.sizes.masked_fill(~result.clean, torch.inf)
    forge(tmp_path, clean=torch.ones(60) > 0, robust=~result.fooled, sizes=sizes)
    assert "within chance" in failed(feint.verify(tmp_path, model, data))[0]


def test_a_run_of_format_1_is_not_taken_for_one_of_today(tmp_path):
    shutil.copytree(STORED, run := tmp_path / "run")
    with pytest.raises(FeintError, match=r"a run of Feint 0\.1\.0, in format 1"):
        feint.audit(MODEL, (X, Y), eps=0.1, out=run)
    assert feint.compare(STORED, run).verdict == "pass"
    key = json.loads((run / "report.json").read_text())["key"]
    (stage := tmp_path / "begun" / ".feint-partial").mkdir(parents=True)
    (stage / "key.json").write_text(begun := json.dumps({"format": 1, "key": key}))
    with pytest.raises(FeintError, match="an unfinished run"):
        feint.audit(MODEL, (X, Y), eps=0.1, out=stage.parent)
    assert (stage / "key.json").read_text() == begun


def test_a_run_of_format_1_verifies_with_its_page_unchecked(tmp_path):
    shutil.copytree(STORED, run := tmp_path / "run")
    found = feint.verify(run, MODEL, (X[:12], Y[:12]))
    assert not failed(found) and any(line.startswith("The page") for line in found.unchecked)
    edit(run, verdict="pass")
    assert not feint.verify(run, MODEL, (X[:12], Y[:12]))


def test_the_stored_run_of_format_2_opens_and_verifies():
    stored = STORED.with_name("format-2")
    found = feint.verify(stored, MODEL, (X[:12], Y[:12]))
    assert not failed(found) and any("page" in claim for claim in found.checks)
    assert feint.load_run(stored).verdict == "fail" and found.summary.startswith("Verdict: fail")


@pytest.mark.filterwarnings("ignore")
def test_a_scan_of_format_1_is_held_to_its_own_fingerprint(tmp_path):
    model = torch.ao.quantization.quantize_dynamic(MODEL, {torch.nn.Linear})
    old = run_scan(model=model, data=(X, Y), out=tmp_path, run_format=1).value
    assert old.fingerprint != feint.stealth.scan(model, (X, Y)).fingerprint
    edit(tmp_path, format=1)
    assert feint.verify(tmp_path, model, (X, Y))
