"""Hardening, judged by audits of inputs that it never saw."""

import copy
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from small_models import ARCHITECTURES, Watched, Wrapped, digits, trained
from torch import nn
from truth import linear_problem
from typer.testing import CliRunner

import feint
from feint import FeintError
from feint.cli import app
from feint.defences import VOneBlock, adversarial_loss, training, with_bottleneck, with_vone
from feint.defences.augmentation import RandomShift
from feint.runs import folder

X, Y = digits()
TRAIN, TEST = (X[:1400], Y[:1400]), (X[1400:1600], Y[1400:1600])


def robust(model, eps=0.12):
    return feint.audit(model, TEST, eps=eps, effort="quick", skip=["tampering"]).robust_accuracy


@pytest.mark.parametrize("recipe", [None, "pgd", "trades"])
def test_it_hardens_a_copy(recipe, device):
    model = copy.deepcopy(trained("mlp")).to(device)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    hard = feint.harden(model, TRAIN, eps=0.12, epochs=15, recipe=recipe)
    assert robust(hard) > max(0.5, robust(model) + 0.15)
    assert all(torch.equal(value, model.state_dict()[key]) for key, value in before.items())
    assert torch.equal(torch.get_rng_state(), state) and all(
        p.grad is None for p in model.parameters()
    )


def test_its_audits_see_the_model_behind_its_normalisation():
    model = Wrapped(trained("mlp"), before=lambda z: z * 0.05 + 0.9)
    found = feint.hardening(model, TRAIN, eps=0.05, epochs=1, mean=0.9, std=0.05)
    assert found.before.clean.float().mean() > 0.85


def test_the_command_trains_a_fresh_model_and_its_weights_load_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        "from small_models import ARCHITECTURES\nbuild = ARCHITECTURES['norm']"
    )
    np.savez("d.npz", x=TRAIN[0], y=TRAIN[1])
    command = ["harden", "net.py:build", "d.npz", "--eps", "0.1", "--out", "run", "--json"]
    report = json.loads(CliRunner().invoke(app, [*command, "--epochs", "10"]).stdout)
    assert report["split"] == {"training": 1120, "choosing": 140, "auditing": 140}
    model = ARCHITECTURES["norm"]()
    model.load_state_dict(load_file("run/model.safetensors"))
    assert robust(model, 0.1) == pytest.approx(report["after"]["robust"]["accuracy"], abs=0.15)
    assert report["after"]["robust"]["accuracy"] > 0.3 > report["before"]["clean"]["accuracy"]
    again = CliRunner().invoke(app, [*command, "--weights", "run/model.safetensors", "--overwrite"])
    assert again.exit_code == 2 and "would be replaced" in again.stderr
    other = CliRunner().invoke(app, ["audit", *command[1:], "--overwrite"])
    assert other.exit_code == 2 and "would be lost" in other.stderr


def test_the_audited_inputs_are_never_trained_on():
    seen = set()
    tagged = torch.cat([X[:300].flatten(1), torch.arange(300)[:, None] / 512], 1)

    class Net(nn.Linear):
        def forward(self, x):
            seen.update((x[:, -1] * 512).round().tolist() if self.training else ())
            return super().forward(x)

    found = feint.hardening(Net(65, 10), (tagged, Y[:300]), eps=0, epochs=2)
    assert len(seen) == found.split[0] == 240 and len(found.kept.audit) == 30


def interrupted(at, error):
    calls = []

    def watch(x):
        calls.append(1)
        if len(calls) == at:
            raise error

    return watch


def test_ctrl_c_leaves_a_checkpoint_and_the_same_call_goes_on(tmp_path):
    model = Watched(trained("mlp"), interrupted(500, KeyboardInterrupt))
    settings = {"eps": 0.12, "epochs": 15, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt, match=r"checkpoint\.safetensors"):
        feint.harden(model, TRAIN, **settings)
    copy.deepcopy(model).load_state_dict(load_file(tmp_path / "checkpoint.safetensors"))
    with pytest.raises(FeintError, match="a different run, with another epochs"):
        feint.harden(model, TRAIN, **{**settings, "epochs": 3})
    steps = []
    hard = feint.harden(model, TRAIN, **settings, progress=lambda now: steps.append(now.done))
    assert steps[0] > 30 and robust(hard.model) > 0.5
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "model.safetensors",
        "report.html",
        "report.json",
    ]


def test_it_goes_on_after_a_kill(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import os, sys, feint, feint.defences.training\nfrom small_models import digits, trained\n"
        "feint.defences.training._SAVE_SECONDS = 0.2\n"
        "def progress(now):\n"
        "    print(now.done, flush=True)\n"
        "    if now.done > 60 and sys.argv[2] == 'die': os.kill(os.getpid(), 9)\n"
        "given = dict(eps=0.1, epochs=10, out=sys.argv[1], progress=progress)\n"
        "feint.harden(trained('mlp'), digits(), **given)"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    runs = [
        subprocess.run(
            [sys.executable, script, tmp_path / "run", how],
            capture_output=True,
            text=True,
            env=environment,
        )
        for how in ("die", "live")
    ]
    assert [run.returncode for run in runs] == [-9, 0] and float(runs[1].stdout.split()[0]) > 10


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    store, calls = folder.RunFolder._store, []

    def fill(self, path, content):
        calls.append(path)
        if len(calls) > 4:
            raise OSError(28, "No space left on device")
        store(self, path, content)

    monkeypatch.setattr(folder.RunFolder, "_store", fill)
    monkeypatch.setattr(training, "_SAVE_SECONDS", 0)
    with pytest.raises(FeintError, match=r"No space left.*checkpoint\.safetensors"):
        feint.harden(trained("mlp"), TRAIN, eps=0.1, epochs=2, out=tmp_path)
    assert load_file(tmp_path / "checkpoint.safetensors")


def test_a_loss_that_turns_nan(tmp_path):
    def poisoned(times):
        calls = []

        def after(z):
            calls.append(1)
            return z * torch.nan if len(calls) in times else z

        return Wrapped(trained("mlp"), after=after)

    found = feint.hardening(poisoned(range(100, 103)), TRAIN, eps=0.1, epochs=4, audited=False)
    assert "NaN" in found.kept.course["events"][0] and robust(found.kept.model.model, 0.1) > 0.3
    with pytest.raises(FeintError, match=r"keeps turning NaN.*checkpoint"):
        feint.harden(poisoned(range(100, 10**6)), TRAIN, eps=0.1, epochs=4, out=tmp_path)
    assert all(
        value.isfinite().all() for value in load_file(tmp_path / "checkpoint.safetensors").values()
    )


def test_overfitting_to_the_attack_is_noticed_and_mended(monkeypatch):
    """One step is made useless, as it is after catastrophic overfitting."""
    real = training.worst_points
    monkeypatch.setattr(
        training, "worst_points", lambda *given: given[3] if given[6] == 1 else real(*given)
    )
    found = feint.hardening(
        trained("mlp"), TRAIN, eps=0.15, epochs=20, recipe="fast", audited=False
    )
    assert "overfitted to its attack" in found.kept.course["events"][0]
    assert robust(found.kept.model, 0.15) > robust(trained("mlp"), 0.15) + 0.15


def test_the_loss_of_a_linear_model_is_its_closed_form():
    model, x, y = linear_problem(2, (10,), 30, seed=0)
    slope = (model[1].weight[1] - model[1].weight[0]).sign() * (1 - 2 * y[:, None])
    expected = F.cross_entropy(model((x + 0.05 * slope).clamp(0, 1)), y)
    loss = adversarial_loss(model.train(), x, y, 0.05, steps=10)
    torch.testing.assert_close(loss, expected)
    assert model.training and model[1].weight.grad is None
    loss.backward()
    assert model[1].weight.grad.any()


@pytest.mark.parametrize(("given", "beta"), [({}, 3), ({"beta": 6}, 6)])
def test_trades_weighs_the_worst_divergence_by_beta(given, beta):
    """With even odds at the input, the divergence is the same at both ends of the threat."""
    model, x, y = nn.Linear(1, 2, bias=False), torch.zeros(4, 1), torch.tensor([0, 1, 0, 1])
    model.weight.data = torch.tensor([[2.0], [-2.0]])
    loss = adversarial_loss(model, x, y, 0.5, recipe="trades", input_range=(-1, 1), **given)
    assert loss.item() == pytest.approx(np.log(2) + beta * np.log(np.cosh(1)), rel=1e-4)


def test_bottlenecks_are_compared_and_cut_the_exposure(tmp_path):
    found = feint.hardening(
        trained("mlp"), digits(), eps=0, epochs=12, bottleneck="2,6", concentrate=1, out=tmp_path
    )
    narrow, _, whole = (one.exposure.layers[-1] for one in found.tried)
    assert (narrow.dimension, whole.dimension) == (2, 64) and narrow.share < whole.share / 10
    assert "Theorem 2" in (tmp_path / "report.html").read_text()
    if found.kept.width:
        program = torch.export.load(tmp_path / "model.pt2").module()
        torch.testing.assert_close(program(X[:5]), found.kept.model(X[:5]))


def test_a_bottleneck_as_wide_as_the_classes_changes_nothing():
    torch.testing.assert_close(
        with_bottleneck(trained("mlp"), 10)(X), trained("mlp")(X), atol=1e-4, rtol=1e-4
    )


def test_each_layer_keeps_to_the_lipschitz_bound():
    hard = feint.harden(trained("cnn"), TRAIN, eps=0.05, epochs=2, lipschitz=2.5)
    x = X[:1]
    for layer in hard:
        if hasattr(layer, "weight"):
            matrix = torch.func.jacrev(layer)(x).reshape(-1, x.numel())
            assert torch.linalg.matrix_norm(matrix, 2) <= 2.5 * 1.01
        x = layer(x).detach()


@given(sides=st.tuples(st.integers(16, 30), st.integers(16, 30)), last=st.booleans())
def test_a_shuffle_can_be_undone(sides, last):
    x = torch.rand(4, *sides, 3) if last else torch.rand(4, 3, *sides)
    shuffle = RandomShift(x, True, torch.Generator().manual_seed(0))
    assert torch.equal(shuffle(shuffle(x), undo=True), x) and not torch.equal(shuffle(x), x)


def test_complex_cells_ignore_phase_and_simple_cells_do_not():
    block = VOneBlock(1, 224, noise=False, stride=1, input_range=(-1, 1))
    even, odd = block.filters[256:512].flatten(1), block.filters[512:].flatten(1)
    assert F.cosine_similarity(even, odd).abs().median() < 0.2
    time = torch.arange(25)
    gratings = torch.stack([(2 * torch.pi * (time / 8 + shift / 16)).sin() for shift in range(16)])
    out = block(gratings[:, None, None].expand(16, 1, 25, 25))[:, :, 12, 12]
    simple, complex_ = (part[:, part.mean(0).topk(10).indices] for part in out.chunk(2, 1))
    assert (
        (complex_.std(0) / complex_.mean(0)).median()
        < 0.2
        < 0.9
        < (simple.std(0) / simple.mean(0)).median()
    )


def test_the_noise_is_poisson_like_and_on_in_evaluation():
    x = 8 * torch.randn(1, 3, 32, 32)
    mean, draws = (
        VOneBlock(3, 32, noise=False)(x)[0],
        VOneBlock(3, 32).eval()(x.expand(200, -1, -1, -1)),
    )
    strong = mean > 40
    spikes = 0.35 * draws[:, strong] + 0.07
    assert float((spikes.var(0) / spikes.mean(0)).mean()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("size", "conv"), [(224, (7, 2, 3)), (32, (4, 2, 1)), (28, (5, 1, 0)), (8, (5, 1, 2))]
)
def test_the_front_end_fits_any_first_convolution(size, conv):
    model, x = nn.Sequential(nn.Conv2d(3, 6, *conv)), torch.rand(2, 3, size, size)
    assert with_vone(model, size)(x).shape == model(x).shape


def seen_by_cells(model, x):
    """The responses of the model's VOneBlock."""
    found, block = [], next(part for part in model.modules() if isinstance(part, VOneBlock))
    with block.register_forward_hook(lambda *call: found.append(call[2])):
        model(x)
    return found[0]


def test_the_cells_see_minus_one_to_one_whatever_comes_before():
    x, conv = torch.rand(2, 1, 8, 8), nn.Conv2d(1, 4, 3, 2, 1)
    block = VOneBlock(1, 8, noise=False)
    expected = 25 * F.conv2d(2 * x - 1, block.filters[:32], stride=2, padding=1).relu()
    torch.testing.assert_close(block(x)[:, :32], expected, atol=1e-4, rtol=1e-4)
    model = with_vone(Wrapped(conv, before=lambda x: (x - 0.13) / 0.31), 8, noise=False)
    torch.testing.assert_close(seen_by_cells(model, x)[:, :32], expected, atol=1e-4, rtol=1e-4)


def test_hardening_gives_the_cells_the_range_of_its_inputs():
    given = {"eps": 0, "epochs": 1, "front_end": "vone-quiet", "input_range": (0, 16)}
    hard = feint.harden(ARCHITECTURES["cnn"](), (16 * X[:100], Y[:100]), **given)
    assert seen_by_cells(hard, torch.full((1, 1, 8, 8), 8.0)).max() < 0.01  # grey is silent


def test_weights_without_a_range_read_their_inputs_as_they_are():
    x, block = torch.rand(2, 1, 8, 8), VOneBlock(1, 8, noise=False)
    block.load_state_dict({"filters": block.filters.clone()})
    expected = 25 * F.conv2d(x, block.filters[:32], stride=2, padding=1).relu()
    torch.testing.assert_close(block(x)[:, :32], expected)


def test_a_front_end_is_audited_as_a_random_model():
    found = feint.hardening(
        ARCHITECTURES["cnn"](), (X[:200], Y[:200]), eps=0, epochs=15, front_end="vone"
    )
    assert found.kept.audit.search["draws"] == 64
