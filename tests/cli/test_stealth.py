import json

import numpy as np
import pytest
import torch
from small_models import digits, trained
from typer.testing import CliRunner

from feint.cli import app

X, Y = digits()
MODEL = ["net.py:build", "data.npz", "--weights"]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        "from small_models import ARCHITECTURES\nbuild = ARCHITECTURES['mlp']"
    )
    torch.save(trained("mlp").state_dict(), "w.pt")
    np.savez("data.npz", x=X, y=Y)


def feint(*arguments, status=0):
    run = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert run.exit_code == status, run.output
    return json.loads(run.stdout) if "--json" in arguments else run.output


def test_the_whole_drill(tmp_path):
    assert "Clean" in feint("stealth", "scan", *MODEL, "w.pt")
    assert "no sign of tampering" in feint("stealth", "exposure", *MODEL, "w.pt", "--eps", "0.1")
    plant = ["stealth", "plant", *MODEL, "w.pt", "--trigger", "750", "--target", "4"]
    report = feint(*plant, "--mode", "overwrite", "--baseline", "--out", "planted", "--json")
    assert report["plant"]["changed"] == 0 and report["retraining"]["largest_change"] > 0.01

    tampered = [*MODEL, "planted/model.safetensors"]
    found = feint(
        "stealth", "scan", *tampered, "--against", "w.pt", "--out", "scan", "--json", status=1
    )
    (alarm,) = found["alarms"]
    assert alarm["layer"] == report["layer"] and len(found["differences"]) >= 3
    assert {row for row, _ in found["differences"][0]["positions"]} == {alarm["unit"]}
    assert (tmp_path / "scan/triggers.safetensors").exists()
    assert "ALARM" in feint("audit", *tampered, "--eps", "0.01", "--out", "audit", status=1)

    assert "would be replaced" in feint(
        "stealth", "repair", *tampered, "--out", "planted", "--overwrite", status=2
    )
    repaired = feint("stealth", "repair", *tampered, "--out", "repaired", "--json")
    assert repaired["accuracy_after"] == repaired["accuracy_before"] > 0.9
    assert torch.export.load("repaired/model.pt2").module()(X[750:751]).argmax() == Y[750] != 4
    assert "--trust" in feint("stealth", "scan", "repaired/model.pt2", "data.npz", status=2)
    assert "Clean" in feint("stealth", "scan", "repaired/model.pt2", "data.npz", "--trust")


def test_an_added_neuron_is_found_in_its_file():
    np.save("trigger.npy", X[750] / 2)
    np.savez("bare.npz", x=X)
    plant = ["stealth", "plant", *MODEL, "w.pt", "--trigger", "trigger.npy", "--target", "4"]
    assert "cannot see it" in feint(*plant, "--unit", "gaussian", "--out", "planted")
    assert "Alarm" in feint("stealth", "scan", "planted/model.pt2", "bare.npz", "--trust", status=1)


def test_too_little_data_is_inconclusive():
    assert "too few" in feint("stealth", "scan", *MODEL, "w.pt", "--limit", "20", status=3)


def test_a_repair_says_when_the_data_lacks_classes():
    np.savez("two.npz", x=X[Y < 2])
    said = feint("stealth", "repair", MODEL[0], "two.npz", "--weights", "w.pt", "--out", "two")
    assert "every class" in " ".join(said.split())


def test_bounds(tmp_path):
    stealth = feint("bounds", "stealth", "--n", "20", "--m", "1000", "--simulate", "--json")
    assert stealth["bound"] == pytest.approx(1 - 1000 / 1.8**20) and stealth["simulated"] > 0.99
    assert feint("bounds", "stealth", "--m", "1000", "--probability", "0.99", "--json")["n"] == 20
    assert "Vacuous" in feint("bounds", "stealth", "--n", "20", "--m", "5", "--gamma", "0.5")
    ball = ["bounds", "adversarial", "--eps", "0.01", "--radius", "0.5", "--nu", "0.9", "--c", "2"]
    assert feint(*ball, "--plot", "plot.png", "--json")["n"] == 40
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "exists" in feint(*ball, "--plot", "plot.png", status=2)
    assert "two of" in feint("bounds", "stealth", "--n", "20", status=2)
