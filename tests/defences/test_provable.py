"""Training on bounds, judged by closed forms and by proofs on inputs that it never saw."""

import copy
import json

import numpy as np
import pytest
import torch
from small_models import ARCHITECTURES, Wrapped, digits, trained
from torch import nn
from typer.testing import CliRunner

import feint
from feint import FeintError
from feint.cli import app
from feint.defences import adversarial_loss
from feint.defences.bounds import Bounds, batch_statistics
from feint.models.model import Model
from feint.threats.lp import make_threat

X, Y = digits()
TRAIN, TEST = (X[:1400], Y[:1400]), (X[1400:1600], Y[1400:1600])


def hardened(model, data=TRAIN, **given):
    return feint.hardening(model, data, recipe="provable", **{"audited": False, **given})


def margins(module, norm, eps, x, y):
    bounds = Bounds(Model(module, x.device, x.dtype), x)
    return bounds.around(bounds(), make_threat(norm, eps), x, y, torch.Generator()).margins


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_the_bounds_of_a_linear_model_are_its_closed_form(norm, dual):
    model, x, y = nn.Linear(6, 2), 0.3 + 0.4 * torch.rand(5, 6), torch.zeros(5).long()
    expected = -model(x).diff()[:, 0] - 0.1 * model.weight.diff(dim=0).norm(dual)
    torch.testing.assert_close(margins(model, norm, 0.1, x, y)[:, 1], expected)


@pytest.mark.parametrize(("values", "tolerance"), [(20, 1e-5), (400, 0.25)])
def test_under_l2_a_first_unit_moves_by_the_length_of_its_weights(values, tolerance):
    model = nn.Sequential(nn.Linear(values, 1), nn.ReLU(), nn.Linear(1, 2, bias=False))
    model[0].bias.data.fill_(9)
    model[2].weight.data = torch.tensor([[1.0], [0.0]])
    x = torch.rand(3, values)
    falls = model(x)[:, 0] - margins(model, "l2", 0.5, x, torch.zeros(3).long())[:, 1]
    assert falls.tolist() == pytest.approx([0.5 * model[0].weight.norm().item()] * 3, rel=tolerance)


def test_a_batch_s_statistics_give_the_scores_and_gradients_of_training_mode():
    module, x = ARCHITECTURES["norm"]().eval(), X[:16]
    bounds = Bounds(Model(module, x.device, x.dtype), x)
    with batch_statistics([module[1], module[4]]) as statistics:
        expected = module(x)
    found = bounds.having(statistics)(x)
    torch.testing.assert_close(found, expected)
    slopes = (
        torch.autograd.grad(scores.square().sum(), module[0].weight, retain_graph=True)
        for scores in (found, expected)
    )
    torch.testing.assert_close(*slopes, atol=1e-4, rtol=1e-3)


def deep():
    """Its intervals start thousands of times too wide."""
    hidden = [(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()) for _ in range(4)]
    return nn.Sequential(nn.Flatten(), *sum(hidden, ()), nn.Dropout(), nn.Linear(64, 10))


def smooth():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 10), nn.Softmax(1)
    )


@pytest.mark.parametrize(
    ("build", "threat"),
    [
        (lambda: copy.deepcopy(trained("cnn")), {"eps": 0.1}),
        (deep, {"eps": 0.1}),
        (smooth, {"eps": 0.25, "norm": "l2"}),
    ],
)
def test_it_makes_a_model_provable(build, threat, device):
    found = hardened(build().to(device), epochs=12, mean=0.3, std=0.4, **threat)
    assert found.kept.held_out[1] > 0.45


def test_the_command_shows_the_proved_share_before_and_after(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        "from small_models import trained\nbuild = lambda: trained('mlp')"
    )
    np.savez("d.npz", x=X[700:1200], y=Y[700:1200])
    command = "harden net.py:build d.npz --eps 0.15 --recipe provable --epochs 40 --out run"
    summary = " ".join(CliRunner().invoke(app, command.split()).stdout.split())
    report = json.loads((tmp_path / "run/report.json").read_text())
    before, after = (report[when]["proved"] for when in ("before", "after"))
    assert before + 10 < after <= report["after"]["robust"]["correct"]
    sentence = f"The proved share went from {before / 50:.1%} to {after / 50:.1%}."
    assert sentence in summary and sentence in (tmp_path / "run/report.html").read_text()


def test_a_table_with_one_output_and_a_rare_class():
    x = 10 * torch.rand(1000, 4)
    y = (x[:, 0] + x[:, 1] > 14).long()
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid())
    found = hardened(model, (x, y), eps=0.2, input_range=(0, 10), epochs=20)
    clean, proved = found.kept.held_out
    assert clean > 0.9 and clean >= proved > 0.85


def test_a_radius_that_cannot_be_learnt_is_held_back_and_reported():
    found = hardened(ARCHITECTURES["mlp"](), eps=0.6, epochs=8)
    assert (found.kept.model(TEST[0]).argmax(1) == TEST[1]).float().mean() > 0.4
    assert "guessing did better" in dict(found.sections()[0].lines)["Training radius"]


def test_a_broken_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    def stop(now):
        if now.done > 25:
            raise KeyboardInterrupt

    model, given = ARCHITECTURES["norm"](), {"eps": 0.02, "epochs": 2}
    with pytest.raises(KeyboardInterrupt, match="checkpoint"):
        hardened(model, **given, out=tmp_path, progress=stop)
    steps = []
    resumed = hardened(model, **given, out=tmp_path, progress=lambda now: steps.append(now.done))
    assert steps[0] > 25
    whole = hardened(model, **given)
    torch.testing.assert_close(resumed.kept.model.state_dict(), whole.kept.model.state_dict())


@pytest.mark.parametrize(
    ("before", "given", "message"),
    [
        (torch.sin, {}, "no bound for sin"),
        (lambda x: x if x.sum() > 0 else -x, {}, "branches on its input"),
        (torch.relu, {"norm": "l1"}, "--norm l1; choose linf or l2"),
    ],
)
def test_what_has_no_bounds_is_refused_before_training(before, given, message):
    with pytest.raises(FeintError, match=message):
        hardened(Wrapped(trained("mlp"), before), eps=0.1, progress=pytest.fail, **given)


def test_it_is_no_loss_for_one_s_own_loop():
    with pytest.raises(FeintError, match=r"feint\.harden"):
        adversarial_loss(trained("mlp"), X[:4], Y[:4], 0.1, recipe="provable", steps=3)
