"""An audit's first screen: its sentence, the size at which half fall, and commands that work."""

import json
import shlex
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from forging import edit, failed
from small_models import Watched, Wrapped, bent, digits, trained
from torch import nn
from typer.testing import CliRunner

import feint
from feint.cli import app
from feint.report import ci
from feint.report.calls import Call
from feint.report.section import Section
from feint.threats.lp import L2, Linf

X, Y = (part[1000:1120] for part in digits())
QUICK = {"effort": "quick", "skip": ["tampering"]}
DATA = "it's $(my) data.npz"


@cache
def audited(eps):
    return feint.audit(trained("mlp"), (X, Y), eps=eps, effort="quick")


def titles(result):
    return [section.title for section in result.sections()[1:]]


def test_when_all_fall_it_says_so_and_leaves_out_what_says_nothing():
    result = audited(0.3)
    main, *_, exposure = result.sections()
    assert result.verdict == "measured" and f"on all {int(result.clean.sum())} " in main.verdict
    assert main.example and not main.note and main.figures[-1][0] == "Half fall at"
    assert titles(result) == ["Examples", "Scan for a planted neuron", exposure.title]
    assert exposure.fold and "no sign of tampering" in exposure.context


def test_classes_are_ranked_only_if_they_have_inputs_enough_and_differ():
    result = audited(0.05)
    assert {"By class", "Self-checks"} <= {*titles(result)} and result.half_size is None
    assert "By class" not in titles(replace(result, labels=torch.arange(120) // 3))
    assert "By class" not in titles(replace(result, robust=torch.ones(120, dtype=torch.bool)))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_size_at_which_half_fall_is_just_over_a_hyperplanes_median_distance(norm):
    layer, x = nn.Linear(200, 2), 0.4 + 0.2 * torch.rand(2500, 200)  # in three shards
    with torch.no_grad():
        layer.bias.copy_(-layer.weight.sum(1) / 2)
        scores, slope = layer(x), layer.weight[0] - layer.weight[1]
    distances = (scores[:, 0] - scores[:, 1]).abs() / slope.norm(1 if norm == "linf" else 2)
    model, eps = Watched(bent(layer)), 1.01 * float(distances.max())
    result = feint.audit(model, (x, scores.argmax(1)), eps=eps, norm=norm, fast=False, **QUICK)
    assert 0.95 < result.half_size / float(distances.median()) < 1.35
    assert result.half_sample == pytest.approx(200, abs=2)
    assert result.cost.forward == model.forwards


@pytest.mark.parametrize(
    ("shape", "threat", "words"),
    [
        ([3, 224, 224], Linf(4 / 255), "That is usual"),
        ([3, 32, 32], L2(1.0), "That is usual"),
        ([3, 32, 32], Linf(4 / 255), "For comparison"),
        ([3, 224, 224], L2(3.0), ""),
        ([1, 28, 28], Linf(0.3), ""),
    ],
)
def test_a_result_is_called_usual_only_where_published_figures_say_so(shape, threat, words):
    result = audited(0.3)
    result = replace(result, threat=threat, settings=result.settings | {"shape": shape})
    context = result.sections()[0].context
    assert context.startswith(words) and ("RobustBench" in context) == bool(words)


@pytest.mark.parametrize(
    ("options", "commands"),
    [
        ("audit --eps 0.05", ["audit", "harden"]),
        ("audit --eps 0.3 --limit 25", ["stress", "audit"]),
        ("audit --eps 0.01 --limit 25 --fail-under 50", ["verify"]),
        ("audit --limit 10", ["audit"]),
        ("attack --method ddn --steps 5 --limit 10", ["audit"]),
    ],
)
def test_the_commands_work_when_pasted(options, commands, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("from small_models import *\nbuild = ARCHITECTURES['mlp']")
    torch.save(trained("mlp").state_dict(), "w.pt")
    np.savez(DATA, x=X, y=Y)
    name, *more = options.split()
    more += ["--effort", "quick", "--skip", "tampering"] * (name == "audit")
    words = [name, "net.py:build", DATA, "--weights", "w.pt", "--out", "my run", *more]
    shown = CliRunner().invoke(app, words).stdout
    pasted = [shlex.split(text)[1:] for _, text in feint.load_run("my run").sections()[0].commands]
    assert [words[0] for words in pasted] == commands
    for words in pasted:
        assert shlex.join(words) in shown
        shorter = {"harden": ["--epochs", "1"], "stress": ["--change", "fog"]}.get(words[0], [])
        done = CliRunner().invoke(app, [*words, *shorter])
        # On so few inputs, a gain from training may be chance.
        assert done.exit_code in ((0, 3) if words[0] == "harden" else (0,)), done.output


def test_a_run_from_python_gets_calls_and_only_a_module_is_to_be_hardened():
    model, data = trained("mlp"), (X, Y)
    (_, gate), (_, harden) = audited(0.05).sections()[0].commands
    assert eval(gate, {"feint": feint, "model": model, "data": data}).verdict == "pass"
    assert harden == "hardened = feint.harden(model, data, eps='0.05')"
    function = feint.audit(Wrapped(model).forward, data, eps=0.3, **QUICK)
    assert "harden" not in str(function.sections()[0].commands)


def test_a_call_that_cannot_be_read_gives_no_commands_and_markdown_keeps_one_in_its_block():
    assert not any(map(Call.of, ["feint demo", "feint audit 'a", "feint.audit(", ""]))
    text = ci.markdown([Section("", "pass", "", commands=[("", "a\n```\n# b")])])
    assert "````\na\n```\n# b\n````" in text


def test_the_date_is_kept_and_the_page_must_show_it(tmp_path):
    given = trained("mlp"), (X, Y)
    result = feint.audit(*given, eps=0.3, out=tmp_path, **QUICK)
    assert abs(datetime.now(UTC) - datetime.fromisoformat(result.date)) < timedelta(minutes=5)
    again = feint.audit(*given, eps=0.3, out=tmp_path, **QUICK)
    assert (again.date, again.half_size) == (result.date, result.half_size)
    assert json.loads((tmp_path / "report.json").read_text())["date"] == result.date
    assert feint.verify(tmp_path, *given)
    edit(tmp_path, date="2001-01-01T00:00:00Z")
    assert failed(feint.verify(tmp_path, *given)) == ["The page shows this result"]
