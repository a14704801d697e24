"""Hardening against everyday changes, judged by changes that are made without Feint."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_models import Wrapped, digits, trained
from torch import nn
from typer.testing import CliRunner

import feint
from feint import FeintError
from feint.cli import app
from feint.defences.changes import draw_parameters, worst_trial
from feint.models.model import wrap_module
from feint.runs import folder
from feint.threats.transforms import Changes

X, Y = digits()
TRAIN, TEST = (X[:1400], Y[:1400]), (X[1400:1600], Y[1400:1600])


def under_shifts(model):
    """The share that is right under all nine shifts by up to one whole pixel."""
    padded = F.pad(TEST[0], (1, 1, 1, 1)).to(next(model.parameters()).device)
    views = [padded[..., i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    return (
        float(torch.stack([model(x).argmax(1).cpu() == TEST[1] for x in views]).all(0).sum()) / 200
    )


@pytest.mark.parametrize("recipe", [None, "trades"])
def test_it_withstands_shifts_that_it_did_not(recipe, device):
    hard = feint.harden(
        trained("cnn"), TRAIN, change="shift=1", epochs=20, recipe=recipe, device=device
    )
    assert under_shifts(hard) > under_shifts(trained("cnn")) + 0.4


def test_noise_goes_on_the_changed_picture():
    """Only a shift darkens white by more than the radius, and only noise darkens its middle."""
    seen = []

    class Net(nn.Linear):
        def forward(self, x):
            seen.extend([x.detach()] * self.training)
            return super().forward(x.flatten(1))

    data = torch.ones(100, 1, 8, 8), torch.arange(100) % 2
    feint.harden(Net(64, 2), data, eps=0.05, change={"shift": 1}, epochs=6)
    darkest, middle = seen[-1].amin((1, 2, 3)), seen[-1][..., 2:6, 2:6].amin((1, 2, 3))
    assert ((darkest < 0.5) & (middle < 0.99)).any() and middle.min() > 0.94


def test_draws_keep_to_the_limits_and_reach_them():
    changes = Changes.of({"rotate": 30, "jpeg": 25})
    drawn = draw_parameters(changes, 3, 1000, torch.Generator().manual_seed(0)).flatten(0, 1)
    assert torch.equal(drawn.amin(0), changes.low) and torch.equal(drawn.amax(0), changes.high)
    assert (drawn[:, 0].abs() == 30).double().mean() == pytest.approx(1 / 3, abs=0.03)


def test_the_worst_trial_is_the_darkest_or_brightest_for_a_model_that_reads_the_sum():
    changes, model = Changes.of({"brightness": 0.2}), nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    model[1].weight.data = torch.tensor([[1.0], [-1.0]]).expand(2, 64)
    parameters = torch.stack([changes.identity, changes.low, changes.high])[:, None].repeat(1, 2, 1)
    x, y = torch.full((2, 1, 8, 8), 0.5), torch.tensor([0, 1])
    with wrap_module(model, x.device) as wrapped:
        pictures, trials = worst_trial(wrapped, changes, x, y, parameters, y)
    assert trials.tolist() == [1, 2] and pictures[0].max() < 0.5 < pictures[1].min()


def test_a_run_repeats_with_changes_that_are_random():
    given = {"change": "noise=0.1,occlusion=0.1,jpeg=50", "epochs": 2}
    one, other = (feint.harden(trained("mlp"), (X[:200], Y[:200]), **given) for _ in range(2))
    assert all(map(torch.equal, one.parameters(), other.parameters()))


def test_only_the_same_changes_resume(tmp_path):
    def stop(now):
        if now.done > 50:
            raise KeyboardInterrupt

    given, steps = {"epochs": 2, "out": tmp_path, "audited": False}, []
    with pytest.raises(KeyboardInterrupt):
        feint.harden(trained("mlp"), TRAIN, change="rotate=10", progress=stop, **given)
    for other in ({"change": "rotate=20"}, {"change": "rotate=10", "fill": "edge"}, {"eps": 0}):
        with pytest.raises(FeintError, match="a different run, with another change"):
            feint.harden(trained("mlp"), TRAIN, **other, **given)
    feint.harden(trained("mlp"), TRAIN, change={"rotate": 10}, progress=steps.append, **given)
    assert steps[0].done > 50


def test_a_checkpoint_whose_key_names_no_changes_resumes(tmp_path):
    def stop(now):
        if now.done > 50:
            raise KeyboardInterrupt

    given, steps = {"eps": 0.1, "epochs": 1, "out": tmp_path, "audited": False}, []
    with pytest.raises(KeyboardInterrupt):
        feint.harden(trained("mlp"), TRAIN, progress=stop, **given)
    (file,) = tmp_path.rglob(folder._KEY)
    stored = json.loads(file.read_text())
    del stored["key"]["changes"]
    file.write_text(json.dumps(stored))
    feint.harden(trained("mlp"), TRAIN, progress=steps.append, **given)
    assert steps[0].done > 50


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "give --eps, like 8/255, or --change"),
        ({"eps": 0.1, "fill": "edge"}, "--fill needs --change"),
        ({"change": "rotate=10", "recipe": "provable"}, "no bounds for --change"),
        ({"change": "twirl=10"}, "rotate"),
    ],
)
def test_what_cannot_be_trained_is_refused_in_a_sentence(given, message):
    with pytest.raises(FeintError, match=message):
        feint.harden(trained("mlp"), TRAIN, **given)


def test_data_that_is_no_picture_is_refused():
    with pytest.raises(FeintError, match="picture"):
        feint.harden(nn.Linear(64, 10), (X.flatten(1), Y), change="rotate=10")


def test_the_command_reports_the_worst_case_and_the_stress_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        "from small_models import trained\nbuild = lambda: trained('mlp')"
    )
    np.savez("d.npz", x=TRAIN[0], y=TRAIN[1])
    command = "harden net.py:build d.npz --change shift=1 --epochs 30 --out run"
    done = CliRunner().invoke(app, command.split())
    assert done.exit_code == 0 and "a shift of up to 1 pixel" in done.stdout
    assert all(word in (tmp_path / "run/report.html").read_text() for word in ("Fog", " → "))
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["after"]["change"]["limits"] == {"shift": 1}
    assert report["after"]["robust"]["accuracy"] > report["before"]["robust"]["accuracy"] + 0.3
    assert report["stress_before"]["inputs"] == report["stress_after"]["inputs"] >= 100


def test_both_tests_get_the_noise_the_fill_and_the_normalisation():
    model = Wrapped(trained("mlp"), before=lambda z: z * 0.05 + 0.9)
    given = {"eps": 0.02, "change": "rotate=5", "fill": "edge", "mean": 0.9, "std": 0.05}
    found = feint.hardening(model, (X[:300], Y[:300]), epochs=1, **given)
    assert (found.before.threat.eps, found.before.transforms.fill) == (0.02, "edge")
    assert found.stress_before.clean_accuracy == pytest.approx(found.before.clean_accuracy)
    assert found.before.clean_accuracy > 0.85 and found.stress_after.settings["fill"] == "edge"
