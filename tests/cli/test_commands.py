import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from truth import linear_problem, worst_margins
from typer.testing import CliRunner

from feint.cli import app

MODEL, X, Y = linear_problem(3, (20,), 50, seed=0)
ROBUST = int((worst_margins(MODEL, X, Y, 8 / 255, "linf") > 0).sum())
AUDIT = ["audit", "net.py:build", "data.npz", "--weights", "w.pt", "--eps", "8/255"]
NET = """
import sys, time
from torch import nn

def build():
    print("building")
    return nn.Sequential(nn.Flatten(), nn.Linear(20, 3))

def slow():
    net, calls = build().append(nn.LeakyReLU(0.9)), []  # not linear, so it is searched
    def wait(module, inputs, output):
        if inputs[0].requires_grad and len(output) > 16:
            calls.append(1)
        if len(calls) == 3:  # the first run is over
            print("searching", file=sys.stderr, flush=True)
            time.sleep(60)
    net.register_forward_hook(wait)
    return net
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    torch.save(MODEL.state_dict(), "w.pt")
    np.savez("data.npz", x=X, y=Y)


def feint(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_the_summary():
    run = feint(*AUDIT)
    assert run.exit_code == 0
    for text in (
        f"{2 * ROBUST}.0% ({ROBUST} of 50; 95% interval",
        "8/255",
        "upper bound",
        "passes",
    ):
        assert text in run.stdout


def test_json_is_alone_on_stdout_and_equals_the_report(tmp_path):
    printed = json.loads(feint(*AUDIT, "--json", "--out", "run").stdout)
    assert printed["robust"]["correct"] == ROBUST
    assert printed == json.loads((tmp_path / "run/report.json").read_text())


@pytest.mark.parametrize(
    ("threshold", "status"), [(2 * ROBUST, 0), (2 * ROBUST + 1, 1), ("0.8%", 0)]
)
def test_fail_under(threshold, status):
    assert feint(*AUDIT, "--fail-under", str(threshold)).exit_code == status


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--eps", "8"], "8/255"),
        (["--eps", "-0.1"], "negative"),
        (["--fail-under", "0.8"], "ambiguous"),
        (["--norm", "l7"], "one of linf, l2"),
        (["--effort", "huge"], "thorough"),
        (["--limit", "0"], "--limit"),
        (["--range", "1", "0"], "lowest first"),
        (["--range", "-1", "0"], "outside the range"),
        (["--device", "abacus"], "--device"),
        (["--weights", "gone.pt"], "does not exist"),
        (["--classes", "net.py"], "the model has 3 classes"),
        (["--out", "."], "not empty"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(options, cause):
    run = feint(*AUDIT, *options)
    (message,) = [line for line in run.stderr.splitlines() if line != "building"]
    assert run.exit_code == 2 and cause in message and not run.stdout


def test_ctrl_c(tmp_path):
    command = [sys.executable, "-m", "feint", "audit", "net.py:slow", *AUDIT[2:], "--out", "run"]
    with subprocess.Popen(
        [*command, "--device", "cpu"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        next(line for line in child.stderr if "searching" in line)
        child.send_signal(signal.SIGINT)
        stdout, stderr = child.communicate()
    assert child.returncode == 3 and "cut short" in stdout and "Traceback" not in stderr
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["fooled"] > 0 and report["fooled"] + report["unfinished"] == 50


def test_demo(tmp_path):
    (tmp_path / "feint-demo").mkdir()
    run = feint("demo", "--json")
    results = json.loads(run.stdout)
    ordinary, hardened = (results[key]["robust"]["accuracy"] for key in ("ordinary", "hardened"))
    assert run.exit_code == 0 and hardened > ordinary + 0.25
    assert all(results[key]["clean"]["accuracy"] > 0.95 for key in ("ordinary", "hardened"))
    assert "Adversarially trained" in (tmp_path / "feint-demo-2/report.html").read_text()
    assert not list((tmp_path / "feint-demo").iterdir())
    assert results["provable"]["proved"] > 0.7 * results["provable"]["inputs"]
    drill = results["stealth"]
    before, planted, repaired = drill["answers"]
    assert before == repaired != planted == drill["scan"]["alarms"][0]["target"]
    assert drill["changed_by_plant"] == 0


def test_a_named_method_and_a_curve():
    attacked = feint("attack", *AUDIT[1:], "--method", "MI-FGSM", "--steps", "5", "--json")
    report = json.loads(attacked.stdout)
    assert report["command"] == "attack" and report["settings"]["method"]["steps"] == 5
    assert ROBUST <= report["robust"]["correct"] < 50
    curve = json.loads(feint(*AUDIT, "--eps", "1/255,2/255", "--json").stdout)["curve"]
    assert [point["eps"] for point in curve] == [1 / 255, 2 / 255, 8 / 255]
    assert curve[-1]["correct"] == ROBUST


def test_one_picture_in_and_one_out(tmp_path):
    model, x, _ = linear_problem(3, (3, 16, 16), 1, seed=0)
    torch.save(model.state_dict(), "w.pt")
    (tmp_path / "net.py").write_text(NET.replace("Linear(20", "Linear(768"))
    (tmp_path / "names.txt").write_text("cat\ndog\n$x^2$ fox\n")
    Image.fromarray((x[0] * 255).byte().permute(1, 2, 0).numpy()).save("photo.PNG")
    target = ["cat", "dog", "$X^2$ Fox"][int(model(x).argmin())]
    arguments = ["net.py:build", "photo.PNG", *AUDIT[3:], "--classes", "names.txt"]
    done = feint("attack", *arguments, "--target", target, "--eps", "16/255")
    assert done.exit_code == 2 and "one --eps" in done.stderr
    done = feint("attack", *arguments[:4], *arguments[6:], "--target", target, "--eps", "16/255")
    assert done.exit_code == 0 and f"became {target.lower()}" in done.stdout
    saved = torch.tensor(np.asarray(Image.open("feint-attack/examples/0.png"))).permute(2, 0, 1)
    assert model(saved[None] / 255).argmax() == model(x).argmin()
    assert Image.open("feint-attack/figure.png").width > 1000


def test_settings_from_pyproject_are_named_wherever_the_result_is(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.feint]\nlimit = 30\nseed = 3\neps = 0.5\n")
    named = "--limit 30 --seed 3 from pyproject.toml"
    assert named in feint(*AUDIT, "--out", "run", "--markdown", "a.md").stdout
    for file in ("run/report.html", "run/report.json", "a.md"):
        assert named in (tmp_path / file).read_text()
    assert feint("verify", "run", *AUDIT[1:5]).exit_code == 0
    assert json.loads(feint(*AUDIT, "--json").stdout)["from_pyproject"] == named
    assert named in feint(*AUDIT, "--norm", "l7").stderr
    assert named in feint("attack", *AUDIT[1:], "--out", "attack").stdout
    assert "--eps 0.5 --limit 30" in feint("stealth", "exposure", *AUDIT[1:5]).stdout
    assert "pyproject" not in feint(*AUDIT, "--limit", "30", "--seed", "3").stdout


@pytest.mark.parametrize(("command", "by_column"), [("audit", True), ("stress", False)])
def test_the_help_offers_ranges_by_column_only_where_they_are_taken(command, by_column):
    text = feint(command, "--help").stdout
    assert "--range" in text and ("age=" in text) == by_column


def test_a_repeated_list_adds_to_it(tmp_path):
    (tmp_path / "total.py").write_text(
        "import torch\n"
        "def build():\n"
        "    return lambda x: torch.stack([x.sum(1), torch.full((len(x),), 2.5)], 1)\n"
    )
    (tmp_path / "rows.csv").write_text("a,b,c,y\n1,1,1,0\n0,1,1,1\n2,1,0,0\n1,1,0,1\n")
    given = "audit", "total.py:build", "rows.csv", "--label", "y"
    for fixed, robust in (("--fixed a", 0), ("--fixed a,b", 1), ("--fixed a --fixed b", 1)):
        done = feint(*given, "--eps", "0.4", "--json", *fixed.split())
        assert json.loads(done.stdout)["robust"]["accuracy"] == robust
