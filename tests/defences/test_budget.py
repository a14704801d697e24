"""Hardening's budget, by a clock that only the model's passes move; and its verdicts."""

import json
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small_models import ARCHITECTURES, digits, trained
from torch import nn
from typer.testing import CliRunner

import feint
from feint import FeintError
from feint.cli import app
from feint.deadline import check_deadline
from feint.defences import assessment, budget, provable
from feint.models.model import Model

X, Y = digits()
TRAIN = X[:1400], Y[:1400]


@pytest.fixture
def clock(monkeypatch):
    """A pass of one input takes `each` seconds, and three times that with its gradient."""
    state, returned = SimpleNamespace(now=0.0, each=0.0), Model.returned

    def timed(model, x):
        out = returned(model, x)
        state.now += state.each * len(x) * (3 if torch.is_grad_enabled() else 1)
        return out

    monkeypatch.setattr(Model, "returned", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: state.now)
    return state


def with_notes(model, data, **given):
    """The result, and the notes that came before any training."""
    seen = []
    found = feint.hardening(model, data, progress=seen.append, **given)
    return found, " ".join(now.note for now in seen if not now.done)


@pytest.mark.parametrize("each", [5e-4, 0.03])
@pytest.mark.parametrize(
    "given", [{"eps": 0.12}, {"change": "shift=1"}, {"eps": 0, "bottleneck": "4,8"}], ids=str
)
def test_the_whole_job_keeps_to_its_budget(clock, each, given):
    clock.each = each
    found, notes = with_notes(trained("mlp"), TRAIN, minutes=1, **given)
    assert 30 < clock.now < 63
    assert ("for one pass over the data" in notes) == (found.epochs < 1) == (each == 0.03)
    if each < 0.01:
        assert found.outcome == ("trained" if "bottleneck" in given else "gain")


def test_a_cut_audit_is_a_whole_audit_of_fewer_inputs(clock, monkeypatch):
    clock.each, calls = 1e-3, []

    def audit(model, data, **given):
        calls.append((result := feint.audit(model, data, **given), data))
        return result

    monkeypatch.setattr(assessment, "audit", audit)
    found = feint.hardening(trained("mlp"), TRAIN, eps=0.12, minutes=1)
    after = found.kept.audit
    data = next(data for result, data in calls if result is after)
    assert len(after) < found.split[2] and "Audited" in dict(found.sections()[0].lines)
    alone = feint.audit(found.kept.model, data, eps=0.12, skip=["tampering"])
    assert after.robust.equal(alone.robust) and after.cost.passes == alone.cost.passes


@pytest.mark.parametrize(("true", "expected"), [(0.01, 1000), (1, 56), (5, 8), (50, None)])
def test_work_that_overruns_is_dropped_for_less(clock, true, expected):
    def work(count):
        for _ in range(count):
            clock.now += true
            check_deadline()
        return count

    assert budget.Budget(None, 400, 0).on_most(work, 1000, 8, 0.4, 1) == expected
    assert clock.now <= 400 + true


def test_a_model_that_could_not_be_audited_is_inconclusive(clock):
    clock.each = 0.1
    found, notes = with_notes(trained("mlp"), TRAIN, eps=0.01, minutes=1)
    assert "may be inconclusive" in notes and clock.now < 66
    assert (found.verdict, found.record()["after"]) == ("inconclusive", None)
    assert "feint audit" in found.sections()[0].advice


def test_a_hopeless_budget_is_refused_with_one_that_would_do(clock):
    clock.each = 1
    with pytest.raises(FeintError, match=r"too short.*--minutes 187 for one pass"):
        feint.harden(trained("mlp"), TRAIN, eps=0.1, minutes=1, progress=pytest.fail)


def test_data_that_is_too_little_is_refused_or_named():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 1000))
    with pytest.raises(FeintError, match="102 inputs are too few to train 102 classes"):
        feint.harden(model, (X[:102], torch.arange(102)), eps=0.1, progress=pytest.fail)
    found, notes = with_notes(model, (X[:100], Y[:100]), eps=0.1, epochs=1)
    for words in ("only 10 of the model's 1,000 classes", "only 10 inputs for each class"):
        assert words in notes and words in found.sections()[0].advice


def test_no_gain_fails_and_hands_over_no_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        "from small_models import trained\nbuild = lambda: trained('mlp')"
    )
    np.savez("d.npz", x=X[:600], y=Y[:600])
    command = "harden net.py:build d.npz --eps 0.6 --epochs 10 --out run"
    done = CliRunner().invoke(app, command.split())
    assert done.exit_code == 1 and "threat is too large" in done.stdout
    assert "minutes" not in done.stdout and "Not hardened" in done.stdout
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["verdict"] == "fail" and report["outcome"] in ("no gain", "collapse")
    assert [file.name for file in tmp_path.glob("run/*.safetensors")] == ["checkpoint.safetensors"]


def test_harden_does_not_return_a_model_as_hardened_that_is_not():
    given = {"eps": 1e-4, "epochs": 0.1}
    with pytest.raises(FeintError, match=r"gained nothing.*withstands this threat already"):
        feint.harden(trained("mlp"), TRAIN, audited=True, **given)
    with pytest.warns(UserWarning, match=r"gained nothing.*only 0\.11 times"):
        feint.harden(trained("mlp"), TRAIN, **given | {"eps": 0.9})


@pytest.mark.parametrize(
    ("clean", "robust", "outcome", "verdict"),
    [
        (90, 40, "gain", "measured"),
        (90, 12, "unclear", "inconclusive"),
        (90, 10, "no gain", "fail"),
        (40, 40, "collapse", "fail"),
    ],
)
def test_the_verdict_follows_from_both_audits(clean, robust, outcome, verdict):
    found, at = feint.hardening(trained("mlp"), TRAIN, eps=0.1, epochs=0.1), torch.arange(140)
    found.before.clean, found.before.robust = at < 95, at < 10
    found.kept.audit.clean, found.kept.audit.robust = at < clean, at < robust
    assert (found.outcome, found.verdict) == (outcome, verdict)


@pytest.mark.parametrize("large", [False, True])
def test_a_model_too_large_to_prove_is_told_so_first(large, monkeypatch):
    if large:  # beside so small an allowance of work
        monkeypatch.setattr(provable, "EFFORTS", {"standard": SimpleNamespace(proof=10)})
    given = {"eps": 0.1, "recipe": "provable", "epochs": 0.1, "audited": False}
    assert ("too large" in with_notes(ARCHITECTURES["cnn"](), TRAIN, **given)[1]) == large
