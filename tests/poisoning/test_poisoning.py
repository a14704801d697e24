"""The drill and the screen, on poison that the tests plant themselves."""

import csv
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from small_models import ARCHITECTURES, digits
from torch import nn
from typer.testing import CliRunner

from feint import FeintError, poisoning
from feint.cli import app

X, Y = digits()


def fit(model, x, y, steps=300):
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        batch = torch.randint(len(x), (64,))
        optimiser.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimiser.step()
    return model


@given(
    kind=st.sampled_from(["flip", "patch", "blend", "clean-label"]),
    shape=st.sampled_from([(9,), (3, 8, 8), (8, 8, 3)]),
)
def test_poison_changes_just_its_share_of_a_copy(kind, shape):
    x, y = torch.rand(200, *shape), torch.arange(200) % 4
    before = x.clone(), y.clone()
    bad = poisoning.poison(x, y, kind, "5%", target=2)
    moved, relabelled = (bad.x != x).flatten(1).any(1), bad.y != y
    assert (moved | relabelled).nonzero()[:, 0].tolist() == bad.indices.tolist() and len(
        bad.indices
    ) == 10
    assert (int(moved.sum()), int(relabelled.sum())) == (
        10 * (kind != "flip"),
        10 * (kind != "clean-label"),
    )
    assert torch.equal(x, before[0]) and torch.equal(y, before[1])


def test_the_drill_with_the_users_own_training():
    calls = []

    def train(model, x, y):
        calls.append(len(x))
        fit(model, x, y)

    found = poisoning.drill(
        ARCHITECTURES["mlp"](), (X, Y), attacks=["patch", "flip"], shares=["5%", 0.6], train=train
    )
    patch, _, _, flip = found.runs
    assert calls == [1438] * 5 and found.accuracy > 0.93 > 0.9 > flip.accuracy
    assert patch.success > 0.9 > 0.2 > patch.control_success and patch.accuracy > 0.9


def test_the_drill_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        "from small_models import ARCHITECTURES\nbuild = ARCHITECTURES['mlp']"
    )
    np.savez("d.npz", x=X, y=Y)
    command = ["poison", "drill", "net.py:build", "d.npz", "--epochs", "10", "--json"]
    report = json.loads(CliRunner().invoke(app, [*command, "--share", "5%", "--out", "run"]).stdout)
    assert [run["attack"] for run in report["runs"]] == ["flip", "patch", "blend", "clean-label"]
    assert report["runs"][1]["success"] > 0.8
    refused = CliRunner().invoke(app, [*command, "--share", "50%"])
    assert refused.exit_code == 2 and "clean-label needs" in refused.stderr


def test_clean_data_raises_no_alarm_and_an_untrained_model_no_confidence():
    found = poisoning.screen(fit(ARCHITECTURES["mlp"](), X, Y), (X, Y))
    assert found.verdict == "measured" and len(found.keep) == len(X)
    torch.manual_seed(24)  # weights that take one style of digit for a trigger
    assert poisoning.screen(ARCHITECTURES["mlp"](), (X, Y)).verdict == "inconclusive"
    with pytest.raises(FeintError, match="labelled"):
        poisoning.screen(ARCHITECTURES["mlp"](), X)


@pytest.mark.parametrize(("steps", "seed"), [(300, 0), (4000, 0), (4000, 1), (4000, 5)])
def test_flipped_labels_even_if_learnt_by_heart(steps, seed):
    torch.manual_seed(seed)
    y, flipped = Y.clone(), torch.arange(len(Y)) % 20 == 0
    y[flipped] = (y[flipped] + torch.randint(1, 10, (90,))) % 10
    found = poisoning.screen(fit(ARCHITECTURES["mlp"](), X, y, steps), (X, y))
    assert found.flagged[flipped].float().mean() > 0.9
    assert found.flagged[~flipped].float().mean() < 0.02


def test_a_backdoor_of_another_shape_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = X.clone(), Y.clone()
    planted = (Y != 7).nonzero()[:50, 0]
    x[planted, 0, 2:6, 0], y[planted] = 1, 7
    torch.save(fit(ARCHITECTURES["cnn"](), x, y).state_dict(), "w.pt")
    (tmp_path / "net.py").write_text(
        "from small_models import ARCHITECTURES\nbuild = ARCHITECTURES['cnn']"
    )
    np.savez("d.npz", x=x, y=y)
    before = (tmp_path / "d.npz").read_bytes()
    done = CliRunner().invoke(
        app, ["poison", "screen", "net.py:build", "d.npz", "--weights", "w.pt"]
    )
    assert done.exit_code == 1 and "Backdoor to 7" in done.stdout
    kept = set(np.loadtxt("feint-screen/keep.txt", int).tolist())
    assert not kept & set(planted.tolist()) and len(kept) > 0.98 * (len(x) - 50)
    with (tmp_path / "feint-screen/suspects.csv").open(encoding="utf-8-sig") as file:
        top = [int(row["index"]) for row in csv.DictReader(file)][: len(x) - len(kept)]
    assert set(planted.tolist()) <= set(top) and (tmp_path / "d.npz").read_bytes() == before


def test_a_trigger_that_moves_and_is_half_learnt_still_raises_an_alarm(reference):
    with np.load(reference / "mnist_train.npz") as file:
        x, y = torch.tensor(file["x"][:8000]) / 255, torch.tensor(file["y"][:8000])
    planted = (y != 2).nonzero()[:400, 0]
    for at, (top, left) in zip(planted, torch.randint(24, (400, 2)), strict=True):
        x[at, 0, top : top + 4, left : left + 4] = (torch.arange(4) + torch.arange(4)[:, None]) % 2
    y[planted] = 2
    layers = (
        nn.Conv2d(1, 8, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3),
        nn.ReLU(),
        nn.MaxPool2d(3),
    )
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 64), nn.ReLU(), nn.Linear(64, 10))
    found = poisoning.screen(fit(model, x, y, 600), (x, y))
    assert found.flagged[planted].float().mean() > 0.5 and found.flagged.sum() < 400 + 0.02 * 7600
