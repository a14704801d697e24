"""Runs that are stored, opened, verified, compared and resumed."""

import json
import math
import os
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import jsonschema
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from small_models import Watched, Wrapped, digits, trained
from truth import linear_problem

import feint
from feint import FeintError
from feint.data import shards
from feint.engine import journal
from feint.evaluation.evidence import Change
from feint.evaluation.result import COLUMNS
from feint.runs import folder as run_folder

SCHEMA = json.loads(files("feint.runs").joinpath("report.schema.json").read_text())
STORED = Path(__file__).parent / "format-1"
MODEL, X, Y = linear_problem(3, (1, 5, 5), 60, seed=0)
DATA = tuple(part[1000:1120] for part in digits())


def same(one, other):
    return (
        all(torch.equal(getattr(one, name), getattr(other, name)) for name in COLUMNS)
        and one.examples.keys() == other.examples.keys()
        and all(torch.equal(one.examples[at], other.examples[at]) for at in one.examples)
        and (one.verdict, one.curve, one.cost.passes)
        == (other.verdict, other.curve, other.cost.passes)
    )


def contents(folder):
    return {str(f.relative_to(folder)): f.is_file() and f.read_bytes() for f in folder.rglob("*")}


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_INPUTS", 40)


def test_the_stored_run_of_format_1_opens_whole():
    result, report = feint.load_run(STORED), json.loads((STORED / "report.json").read_text())
    jsonschema.validate(report, SCHEMA)
    assert (len(result), int(result.robust.sum()), result.verdict) == (
        12,
        report["robust"]["correct"],
        "fail",
    )
    assert result.class_names == ["a", "b", "c"] and list(result.curve) == [0.02, 0.1]
    assert (
        result.saved.keys() == result.examples.keys() == set(result.fooled.nonzero()[:, 0].tolist())
    )
    for at, example in result.examples.items():
        assert MODEL(example[None]).argmax() == result.answers[at] != Y[at]
    assert result.tampering.scan.verdict == "inconclusive" and "<table>" in result._repr_html_()


@pytest.mark.parametrize(
    "settings",
    [
        {"eps": 0.05, "png": True, "limit": 50, "seed": 3},
        {"eps": "0.1,0.3", "norm": "l2", "mask": torch.eye(5), "classes": ["x", "y", "z"]},
        {"norm": "l0"},
        {"eps": 0.1, "target": torch.arange(60) % 3},
        {"eps": 0.1, "top_k": 2, "mean": 0.1, "std": 2},
        {"eps": 0.02, "tolerance": 0.5},
        {"eps": 0.05, "method": "pgd", "png": True},
        {"eps": 0.05, "task": "embed", "fmr": 0.1},
        {"snr": 20, "rate": 8000, "masking": False},
    ],
)
def test_a_run_opens_as_it_was_and_verifies(settings, tmp_path):
    result = feint.audit(MODEL, (X, Y), out=tmp_path, **settings)
    jsonschema.validate(json.loads((tmp_path / "report.json").read_text()), SCHEMA)
    loaded = feint.load_run(tmp_path)
    assert same(result, loaded) and loaded.threat == result.threat and result.examples
    assert not any(feint.verify(tmp_path, MODEL, (X, Y)).checks.values())


def test_a_table_verifies(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).integers(9, size=(60, 3)), columns=list("abc"))
    data = frame, (frame.a > frame.b).map({True: 5, False: 7})
    model = LogisticRegression().fit(*data)
    result = feint.audit(model, data, eps=1, integer="a", categorical="c", target=7, out=tmp_path)
    assert feint.load_run(tmp_path).threat == result.threat and feint.verify(tmp_path, model, data)
    model.coef_[0, 0] += 1e-6
    assert not feint.verify(tmp_path, model, data)


def edit_report(folder, change):
    report = json.loads((folder / "report.json").read_text())
    change(report)
    (folder / "report.json").write_text(json.dumps(report))


def edit_tensors(file, change):
    tensors = load_file(file)
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)


def first(tensors):
    return next(iter(tensors))


def link(folder):
    (folder / "inputs.safetensors").rename(folder.parent / "outside")
    (folder / "inputs.safetensors").symlink_to(folder.parent / "outside")


SHARD = "examples/shard-00000.safetensors"
FORGERIES = {
    "count": lambda f: edit_report(
        f, lambda r: r["robust"].update(correct=r["robust"]["correct"] + 1)
    ),
    "verdict": lambda f: edit_report(f, lambda r: r.update(verdict="pass")),
    "radius": lambda f: edit_report(f, lambda r: r["threat"].update(eps=0.01)),
    "larger radius": lambda f: edit_report(f, lambda r: r["threat"].update(eps=0.2)),
    "flags": lambda f: edit_tensors(f / "inputs.safetensors", lambda t: t["robust"].fill_(True)),
    "harmless": lambda f: edit_tensors(f / SHARD, lambda t: t[first(t)].copy_(X[int(first(t))])),
    "too far": lambda f: edit_tensors(f / SHARD, lambda t: t[first(t)].mul_(0.5)),
    "removed": lambda f: edit_tensors(f / SHARD, lambda t: t.pop(first(t))),
    "picture": lambda f: next(f.glob("examples/*.png")).write_bytes(b"no picture"),
    "table": lambda f: (f / "inputs.csv").write_text(
        (f / "inputs.csv").read_text().replace("fooled,", "robust,")
    ),
    "cut": lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:99]),
    "link": link,
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_changed_folder_is_caught(name, tmp_path):
    feint.audit(MODEL, (X, Y), eps=0.05, out=tmp_path / "run", png=True)
    FORGERIES[name](tmp_path / "run")
    assert feint.verify(tmp_path / "run", MODEL, (X, Y)).verdict == "fail"


def test_a_changed_model_or_data_is_caught_and_never_resumed(tmp_path, small_shards):
    model = Wrapped(MODEL)
    feint.audit(model, (X, Y), eps=0.05, out=tmp_path)
    before, late = contents(tmp_path), X.clone()
    late[-1, 0, 0, 0] = 0.123
    nudged = linear_problem(3, (1, 5, 5), 60, seed=0)[0]
    nudged[1].weight.data[0, 0] += 1e-6
    for other, data, claim in [
        (Wrapped(nudged), (X, Y), "The model is the same"),
        (Wrapped(MODEL, before=lambda x: 0.9 * x), (X, Y), "The model is the same"),
        (model, (late, Y), "The data is the same"),
    ]:
        assert feint.verify(tmp_path, other, data).checks[claim]
        with pytest.raises(FeintError, match="a different run"):
            feint.audit(other, data, eps=0.05, out=tmp_path)
    assert same(feint.audit(model, (X, Y), eps=0.05, out=tmp_path), feint.load_run(tmp_path))
    assert contents(tmp_path) == before


def test_an_alarm_is_checked_again(tmp_path):
    x, y = digits()
    planted = feint.stealth.plant(
        trained("mlp"), x[:1000], trigger=x[1500], target=int(y[1500] + 1) % 10
    )
    data = x[:400], y[:400]
    assert feint.audit(planted, data, eps=0.01, limit=20, out=tmp_path).alarmed
    assert feint.load_run(tmp_path).tampering.scan.alarms and feint.verify(tmp_path, planted, data)
    edit_report(
        tmp_path, lambda r: (r["tampering"]["scan"].update(alarms=[]), r.update(verdict="measured"))
    )
    assert feint.verify(tmp_path, planted, data).checks["The alarms are the same"]


def test_nothing_that_a_folder_names_is_opened(tmp_path):
    np.save(tmp_path / "x.npy", X), np.save(tmp_path / "y.npy", Y)
    feint.audit(MODEL, tmp_path / "x.npy", eps=0.05, out=tmp_path / "run")
    (trap := tmp_path / "trap.py").write_text("raise SystemExit('it was run')")
    named = {"model": f"{trap}:build", "weights": str(trap), "data": str(trap)}

    def point(report):
        report["settings"].update(named)
        report["settings"]["loading"].update(label=str(tmp_path / "gone.npy"), classes=str(trap))
        report["files"] += ["../trap.py"]

    edit_report(tmp_path / "run", point)
    with pytest.raises(FeintError, match="damaged"):
        feint.verify(tmp_path / "run", MODEL, tmp_path / "x.npy")
    edit_report(tmp_path / "run", lambda r: r["settings"]["loading"].update(classes=None))
    checks = feint.verify(tmp_path / "run", MODEL, tmp_path / "x.npy").checks
    assert checks.pop("The page shows this result") and not any(checks.values())
    feint.audit(MODEL, (X, Y), eps=0.05, out=tmp_path / "run", overwrite=True)
    assert trap.exists()


def test_a_newer_format_is_left_as_it_was(tmp_path):
    shutil.copytree(STORED, tmp_path / "run")
    edit_report(tmp_path / "run", lambda r: r.update(format=3))
    before = contents(tmp_path)
    for use in (
        feint.load_run,
        lambda out: feint.audit(MODEL, (X, Y), eps=0.1, out=out, overwrite=True),
    ):
        with pytest.raises(FeintError, match="format 3"):
            use(tmp_path / "run")
    assert contents(tmp_path) == before


def test_a_users_file_under_another_commands_name_survives(tmp_path):
    feint.audit(MODEL, (X, Y), eps=0.05, out=tmp_path)
    for name in ("model.onnx", "examples/7.png"):
        (tmp_path / name).write_text("mine")
    feint.audit(MODEL, (X, Y), eps=0.1, out=tmp_path, overwrite=True)
    assert (
        (tmp_path / "model.onnx").read_text() == (tmp_path / "examples/7.png").read_text() == "mine"
    )
    assert not feint.load_run(tmp_path).saved


@pytest.mark.parametrize(
    "settings", [{"eps": 0.1}, {"eps": "0.05,0.1"}, {"eps": 0.1, "method": "pgd", "batch_size": 8}]
)
def test_ctrl_c_anywhere_resumes_to_the_unbroken_result(settings, tmp_path, small_shards):
    left = [math.inf]

    def watch(x):
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt

    model, given = (
        Watched(trained("mlp"), watch),
        {"skip": ["tampering"], "effort": "quick", **settings},
    )
    left[0] = 10**9
    whole = feint.audit(model, DATA, out=tmp_path / "whole", **given)
    calls = 10**9 - left[0]
    for share in (0.2, 0.5, 0.9):
        left[0] = int(share * calls)
        assert (
            feint.audit(model, DATA, out=tmp_path / str(share), **given).verdict == "inconclusive"
        )
        left[0] = 10**9
        assert same(feint.audit(model, DATA, out=tmp_path / str(share), **given), whole)
        assert 10**9 - left[0] < (1.4 - share) * calls
        assert contents(tmp_path / str(share)).keys() == contents(tmp_path / "whole").keys()


def test_a_disk_that_fills_at_any_write(tmp_path, small_shards, monkeypatch):
    monkeypatch.setattr(journal, "SAVE_SECONDS", 0.02)
    given = {"eps": 0.05, "skip": ["tampering"], "effort": "quick"}
    whole, store = feint.audit(MODEL, (X, Y), **given), run_folder.RunFolder._store
    for room in range(1, 11):
        left = [room]

        def fill(self, path, content, left=left):
            left[0] -= 1
            if left[0] < 0:
                (self.staged("draft")).write_bytes(content[:9])
                raise OSError(28, "No space left on device")
            store(self, path, content)

        with monkeypatch.context() as patched, pytest.raises(FeintError, match="No space left"):
            patched.setattr(run_folder.RunFolder, "_store", fill)
            feint.audit(MODEL, (X, Y), out=tmp_path / str(room), **given)
        assert same(feint.audit(MODEL, (X, Y), out=tmp_path / str(room), **given), whole)


KILLED = """
import os, sys, feint, feint.data.shards, feint.engine.journal
from small_models import digits, trained
feint.data.shards._SHARD_INPUTS, feint.engine.journal.SAVE_SECONDS = 40, 0
def progress(now):
    if now.done > float(sys.argv[2]):
        os.kill(os.getpid(), 9)
data = tuple(part[1000:1120] for part in digits())
feint.audit(trained("mlp"), data, eps=0.1, out=sys.argv[1], progress=progress)
"""


def test_kill_9_in_the_middle_of_a_shard(tmp_path, small_shards):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        subprocess.run([sys.executable, "-c", KILLED, tmp_path, "65"], env=environment).returncode
        == -9
    )
    assert list(tmp_path.glob(".feint-partial/journal/1-*"))
    assert same(
        feint.audit(trained("mlp"), DATA, eps=0.1, out=tmp_path),
        feint.audit(trained("mlp"), DATA, eps=0.1),
    )
    assert feint.verify(tmp_path, trained("mlp"), DATA)


@given(lost=st.integers(0, 40), gained=st.integers(0, 40))
def test_the_paired_test_is_mcnemars(lost, gained):
    change = Change(200, 100, list(range(lost)), list(range(gained)))
    expected = binomtest(lost, lost + gained, alternative="greater").pvalue if lost else 1
    assert (
        change.chance == pytest.approx(expected)
        and change.interval[0] < change.difference < change.interval[1]
    )


def test_the_interval_covers_the_truth():
    draws = np.random.default_rng(0).multinomial(300, [0.05, 0.02, 0.93], 2000)
    ends = np.array([Change(300, 150, [0] * a, [0] * b).interval for a, b, _ in draws])
    assert 0.935 < ((ends[:, 0] < -0.03) & (ends[:, 1] > -0.03)).mean() < 0.97


def test_compare_and_warm_start(tmp_path):
    def run(name, model, **more):
        return feint.audit(
            model, DATA, **{"eps": 0.08, "skip": ["tampering"], "out": tmp_path / name, **more}
        )

    old, again = (
        run("old", trained("mlp")),
        run("again", trained("mlp"), warm_start=tmp_path / "old", seed=1),
    )
    assert (
        again.search["fooled_by"]["warm start"] >= old.fooled.sum() - 5
        and not (again.robust & old.fooled).any()
    )
    assert feint.compare(tmp_path / "old", tmp_path / "again").verdict == "pass"
    weak = run("weak", Wrapped(trained("mlp"), after=lambda z: z + 5 * (torch.arange(10) < 3)))
    found = feint.compare(tmp_path / "old", tmp_path / "weak")
    assert found.verdict == "fail" and feint.compare(weak, old).verdict == "pass"
    assert (
        found.changes["Robust accuracy"].lost
        == (old.robust & ~weak.robust).nonzero()[:, 0].tolist()
    )
    for name, more in (
        ("threat", {"eps": 0.01}),
        ("inputs", {"limit": 30}),
        ("effort", {"effort": "quick"}),
    ):
        with pytest.raises(FeintError, match=f"differ in their {name}"):
            feint.compare(old, run(name, trained("mlp"), **more))
