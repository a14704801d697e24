"""One page from several runs."""

import json
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
import torch
from forging import edit
from language_models import save_tiny, sentences, tiny_model
from sklearn.linear_model import LogisticRegression
from small_models import digits, trained
from torch import nn
from typer.testing import CliRunner

import feint
from feint import FeintError, schema
from feint.cli import app

STORED = Path(__file__).parents[1] / "evaluation"
DATA = tuple(part[1000:1120] for part in digits())
FEW = tuple(part[:20] for part in DATA)
QUICK = {"eps": 0.02, "effort": "quick"}
MODEL = """
from torch import nn

def build():
    hidden = nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("runs"), trained("mlp")
    feint.audit(model, DATA, fail_under=50, out=root / "passed", **QUICK)
    feint.audit(model, FEW, eps=0.3, effort="quick", out=root / "broken")
    feint.audit(model, FEW, eps=0.3, effort="quick", fail_under=50, out=root / "failed")
    feint.audit(model, FEW, prove=True, fail_under=50, out=root / "proofs", **QUICK)
    feint.audit(model, FEW, change="rotate=3", fail_under=50, out=root / "change")
    feint.audit(model, FEW, eps=0.02, method="fgsm", out=root / "attack")
    outside = {"knowledge": "scores", "queries": 20, "fail_under": 50}
    feint.audit(model, FEW, eps=0.01, out=root / "outsider", **outside)
    feint.audit(model, FEW, eps=0, fail_under=50, out=root / "unchanged")
    feint.stress(model, FEW, change=["jpeg"], fail_under=10, out=root / "stress")
    feint.patch(model, FEW, steps=2, out=root / "patch")
    feint.stealth.scan(model, DATA, out=root / "scan")
    feint.stealth.scan(model, FEW, out=root / "undecided")
    feint.stealth.exposure(model, DATA, out=root / "exposure")
    feint.stealth.repair(model, tuple(part[:200] for part in digits()), out=root / "repair")
    feint.poisoning.screen(model, DATA, out=root / "screen")
    return root


@pytest.fixture
def runs(made, tmp_path, monkeypatch):
    """Copies of those runs, in the working directory."""
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "runs"))


def command(line):
    return CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)


def stored(run):
    return json.loads(Path(run, "report.json").read_text())


def without(run, *keys):
    report = {key: value for key, value in stored(run).items() if key not in keys}
    Path(run, "report.json").write_text(json.dumps(report))


@pytest.mark.parametrize(
    ("names", "verdict", "status", "words"),
    [
        ("passed proofs change stress scan", "pass", 0, "Pass"),
        ("passed scan screen exposure repair", "measured", 0, "Measured"),
        ("passed broken", "measured", 0, "0.0% of 20 inputs"),
        ("passed undecided", "inconclusive", 3, "Has a neuron"),
        ("passed undecided failed patch", "fail", 1, "crafted changes fool it"),
        ("outsider stress scan", "measured", 0, "no full audit"),
        ("unchanged", "measured", 0, "no full audit"),
        ("attack", "measured", 0, "no full audit"),
    ],
)
def test_it_is_never_better_than_its_runs(names, verdict, status, words, runs):
    done = command(f"feint report {names} --out page --json --junit j.xml --markdown m.md")
    record = json.loads(done.stdout)
    jsonschema.validate(record, schema.report_schema())
    assert (done.exit_code, record["verdict"]) == (status, verdict) and words in record["sentence"]
    assert {one["run"] for one in record["answers"]} == set(names.split())
    assert {one["matched_by"] for one in record["runs"]} == {"fingerprint"}
    for text in (Path("page/report.html").read_text(), Path("m.md").read_text()):
        assert record["sentence"] in text and "has not verified" in text
    assert record["date"][:10] in Path("page/report.html").read_text()
    cases = ElementTree.parse("j.xml").iter("testcase")
    failing = [case.get("name") for case in cases if case.find("failure") is not None]
    assert any("(failed" in name for name in failing) == (verdict == "fail")


def test_the_rows_have_the_runs_own_figures(runs):
    found = feint.review(["stress", "passed", "./passed/", "outsider"])
    assert [one.question for one in found.answers] == ["audit", "stress", "scan", "outsider"]
    audit, stress, _, outsider = (one.text for one in found.answers)
    assert f"At most {stored('passed')['robust']['accuracy']:.1%} of 120" in audit
    assert f"{stored('stress')['lowest_accuracy']:.1%}" in stress and "only 1 of the" in stress
    assert stored("outsider")["verdict"] == "pass" and "not an audit" in outsider


def test_an_audits_alarm_has_a_row_of_its_own(runs):
    data = tuple(part[:300] for part in digits())
    planted = feint.stealth.plant(trained("mlp"), data, trigger=7, target=3, out="drill")
    feint.audit(planted, DATA, fail_under=50, out="alarmed", **QUICK)
    found = feint.review("alarmed")
    assert [one.verdict for one in found.answers] == ["pass", "fail"]
    assert found.verdict == "fail" and "tampered" in found.sentence
    assert feint.review(["passed", "drill"]).verdict == "measured"
    with pytest.raises(FeintError, match="different models"):
        feint.review(["alarmed", "drill"])


def test_the_commands_for_what_was_not_tested_close_the_gaps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my model.py").write_text(MODEL)
    torch.save(trained("mlp").state_dict(), "model.pt")
    np.savez("test.npz", x=DATA[0][:100], y=DATA[1][:100])
    command("feint attack 'my model.py:build' test.npz --weights model.pt --eps 0.05 --out 0")
    folders = ["0"]
    while gaps := feint.review(folders).untested:
        line = gaps[0].command.replace("TRAINING_DATA", "test.npz")
        line += " --steps 1" * ("patch" in line) + " --limit 6" * ("audit" in line)
        line += " --limit 6" * ("stress" in line)
        folders.append(str(len(folders)))
        assert command(f"{line} --out {folders[-1]}").exit_code == 0 and len(folders) <= 8
    kinds = {one.question for one in feint.review(folders).answers}
    assert kinds == {"attack", "audit", "proofs", "change", "stress", "patch", "scan", "screen"}


def test_a_linear_estimator_is_offered_no_test_of_pictures_or_neurons(tmp_path):
    x, y = DATA[0].flatten(1).numpy(), DATA[1].numpy()
    feint.audit(LogisticRegression().fit(x, y), (x, y), eps=0.01, out=tmp_path)
    found = feint.review(tmp_path)
    assert "exact" in found.answers[0].text
    assert [(gap.what, gap.command) for gap in found.untested] == [
        ("Poison in the training data", None)
    ]


def test_another_model_is_refused_whatever_its_name(runs):
    other = nn.Sequential(nn.Flatten(), nn.Linear(64, 20), nn.ReLU(), nn.Linear(20, 10))
    feint.stealth.scan(other, DATA, out="other")
    assert stored("other")["model"] == stored("scan")["model"]
    for name in ("passed", "stress", "patch", "screen", "exposure"):
        with pytest.raises(FeintError, match="different models"):
            feint.review([name, "other"])
    without("other", "identity")  # an older scan is still known by its weights' values
    with pytest.raises(FeintError, match="different models"):
        feint.review(["passed", "other"])


def test_older_scans_of_models_without_weights_are_not_taken_for_one(runs):
    for name, sign in (("one", 1), ("two", -1)):
        feint.stealth.scan(lambda x, sign=sign: sign * x.reshape(len(x), -1), FEW, out=name)
        without(name, "identity")
    assert stored("one")["fingerprint"] == stored("two")["fingerprint"]
    assert feint.review(["one", "two"]).by_name


def test_older_runs_are_matched_by_what_they_have(runs):
    for name in ("passed", "stress", "scan", "screen"):
        without(name, "identity", "date")
    found = feint.review(["screen", "scan", "stress", "passed"], out="page")
    assert [run.path.name for run in found.by_name] == ["screen"]
    assert "name only, with no fingerprint: screen" in Path("page/report.html").read_text()
    edit(Path("screen"), model="Other")
    with pytest.raises(FeintError, match="names the model Other"):
        feint.review(["passed", "screen"])


def test_both_formats_together():
    found = feint.review([STORED / "format-1", STORED / "format-2"])
    assert found.verdict == "fail" and not found.by_name
    assert [run["format"] for run in found.record()["runs"]] == [1, 2]


def test_a_language_model(runs):
    model, text = f"hf:{save_tiny(Path('tiny'))}", sentences(300)
    feint.stealth.scan(model, out="weights")
    feint.stealth.exposure(model, text, tokens=1500, out="exposed")
    without("weights", "identity")
    found = feint.review(["weights", "exposed"])
    assert found.audited and not found.by_name and feint.review("weights").verdict == "pass"
    assert [gap.command for gap in found.untested] == ["feint.stealth.scan('hf:tiny', text)", None]
    feint.stealth.scan(tiny_model(seed=1), out="other")
    for name in ("other", "screen"):
        with pytest.raises(FeintError, match="different models"):
            feint.review(["weights", name])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("failed", lambda run: edit(run, verdict="pass")),
        ("undecided", lambda run: edit(run, verdict="clean")),
        ("screen", lambda run: edit(run, verdict="pass")),
        ("screen", lambda run: edit(run, identity={"weights": 3})),
        ("exposure", lambda run: edit(run, layers=[{}])),
        ("patch", lambda run: edit(run, command="sing")),
        ("repair", lambda run: edit(run, verdict=None)),
        ("stress", lambda run: (run / "inputs.safetensors").write_bytes(b"cut")),
        ("passed", lambda run: (run / "inputs.safetensors").unlink()),
        ("scan", lambda run: (run / "report.json").write_text("[]")),
        ("scan", shutil.rmtree),
    ],
)
def test_a_damaged_folder_is_named_in_one_sentence(name, damage, runs):
    damage(Path(name))
    done = command(f"feint report broken {name} --out page")
    assert done.exit_code == 2 and done.stderr.count("\n") == 1 and name in done.stderr
    assert not Path("page").exists()


def test_it_writes_over_no_run_and_takes_no_review(runs):
    feint.review("passed", out="page")
    for given, out in ((["passed"], "passed"), (["page"], None), ([], None), ([3], None)):
        with pytest.raises(FeintError):
            feint.review(given, out=out, overwrite=True)
    assert stored("passed")["command"] == "audit"


def test_a_strangers_text_stays_text(runs):
    text = "<img src=x onerror=alert(1)>\x1b[2J[link](http://example.org)"
    edit(Path("undecided"), model=text, doubt=text, repeat=f"feint stealth scan '$(ls)' '{text}'")
    done = command("feint report undecided --out page --markdown m.md --junit j.xml")
    page = Path("page/report.html").read_text()
    assert "<img" not in page and "&lt;img" in page and "\x1b" not in page + done.stdout
    assert "[link](" not in Path("m.md").read_text().partition("```")[0]
    assert ElementTree.parse("j.xml").find("*/testcase/error") is not None
    assert shlex.split(feint.review("undecided").untested[0].command)[2:4] == ["$(ls)", text]
