"""The commands that a CI job runs."""

import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from truth import linear_problem
from typer.testing import CliRunner

from feint.cli import app

MODEL, X, Y = linear_problem(2, (20,), 80, seed=0)
NAMES = ["<img src=x> | *a* `b` $c$", "[d](http://e.example) @f &amp;"]
AUDIT = ["audit", "net.py:build", "data.npz", "--weights", "w.pt"]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(
        "from torch import nn\nbuild = nn.Sequential(nn.Flatten(), nn.Linear(20, 2))"
    )
    Path("names.txt").write_text("\n".join(NAMES))
    torch.save(MODEL.state_dict(), "w.pt")
    np.savez("data.npz", x=X, y=Y)


def feint(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_settings_from_pyproject_and_the_command_that_repeats_them(tmp_path):
    Path("pyproject.toml").write_text(
        '[tool.feint]\neps = ["1/255", 0.05]\nseed = 4\nclasses = "names.txt"\n'
        "[tool.feint.audit]\nfail-under = 99\nfast = false\nlimit = 70\n"
    )
    assert feint(*AUDIT, "--limit", "60", "--out", "my run").exit_code == 1
    report = json.loads(Path("my run/report.json").read_text())
    assert (report["inputs"], report["settings"]["seed"], report["settings"]["fast"]) == (
        60,
        4,
        False,
    )
    Path("pyproject.toml").unlink()
    assert feint("verify", "my run", *AUDIT[1:]).exit_code == 0
    again = json.loads(feint(*shlex.split(report["repeat"])[1:], "--overwrite", "--json").stdout)
    assert again["curve"] == report["curve"] and again["classes"] == report["classes"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("trust = true", "must be typed"),
        ("epps = 1", "no option"),
        ("=", "TOML"),
        ("[tool.feint.audits]\nfail-under = 99", "audit."),
        ("[tool.feint.audit]\nfail-undr = 99", "fail-under."),
        ("[tool.feint.stealth.scan]\nfail-under = 99", "stealth.scan]"),
    ],
)
def test_bad_settings(line, words):
    Path("pyproject.toml").write_text(f"[tool.feint]\n{line}")
    done = feint(*AUDIT, "--eps", "0.1")
    assert done.exit_code == 2 and words in done.stderr


def test_markdown_and_junit_keep_text_as_text():
    Path("summary.md").write_text("Earlier step\n\n")
    given = ["--classes", "names.txt", "--markdown", "summary.md", "--fail-under", "99"]
    assert feint(*AUDIT, "--eps", "0.05", *given, "--junit", "out/a.xml").exit_code == 1
    tokens = MarkdownIt("commonmark").enable("table").parse(Path("summary.md").read_text())
    parts = [child for token in tokens for child in token.children or ()]
    assert {part.type for part in parts} <= {"text", "strong_open", "strong_close"}
    texts = [part.content.replace("\u200b", "") for part in parts]
    assert texts[0] == "Earlier step" and set(NAMES) <= set(texts)
    suite = ElementTree.parse("out/a.xml").find("testsuite")
    assert suite.get("failures") == "1" and "99%" in suite.find("testcase/failure").get("message")
    before = Path("w.pt").read_bytes()
    for option in ("--junit", "--markdown"):
        assert feint(*AUDIT, "--eps", "0.05", option, "w.pt", "--out", "run").exit_code == 2
    assert Path("w.pt").read_bytes() == before and not Path("run").exists()


def test_bad_input_does_not_leave_an_earlier_pass():
    statuses = []
    for weights in ("w.pt", "missing.pt"):
        feint(*AUDIT[:4], weights, "--eps", "0.01", "--skip", "tampering", "--junit", "a.xml")
        statuses.append(ElementTree.parse("a.xml").find("testsuite").get("errors"))
    assert statuses == ["0", "1"]


def test_the_junit_file_may_go_in_the_run_folder():
    assert feint(*AUDIT, "--eps", "0.01", "--out", "run", "--junit", "run/a.xml").exit_code == 0


def test_a_radius_for_another_range_is_refused():
    np.savez("data.npz", x=255 * X, y=Y)
    given = [*AUDIT, "--range", "0", "255", "--mean", "0", "--std", "255", "--eps"]
    done = feint(*given, "8/255")
    assert done.exit_code == 2 and "write 8 for" in done.stderr
    assert feint(*given, "8").exit_code == feint(*given, "0.03137").exit_code == 0


def test_verify_and_compare_exit_statuses():
    feint(*AUDIT, "--eps", "0.02", "--out", "old")
    assert feint("verify", "old", *AUDIT[1:]).exit_code == 0
    torch.save({**MODEL.state_dict(), "1.bias": MODEL[1].bias + torch.tensor([1.0, 0])}, "w.pt")
    failed = feint("verify", "old", *AUDIT[1:])
    assert failed.exit_code == 1 and "its weights changed" in failed.stdout
    feint(*AUDIT, "--eps", "0.02", "--out", "new", "--warm-start", "old")
    statuses = [
        feint("compare", *pair).exit_code for pair in (("old", "old"), ("old", "new"), ("old", "."))
    ]
    assert statuses == [0, 1, 2]


def test_a_scan_verifies():
    np.savez("data.npz", x=torch.rand(200, 20))
    feint("stealth", "scan", *AUDIT[1:], "--out", "scan")
    assert feint("verify", "scan", *AUDIT[1:]).exit_code == 0
    assert feint("verify", "scan", *AUDIT[1:3]).exit_code == 1
