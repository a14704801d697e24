"""A radius or a range for each channel, sensor or value, against a linear model's corners."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import feint
from feint.cli import app

RNG = np.random.default_rng(0)
SERIES = (RNG.normal(size=(40, 6, 3)) * [1, 20, 0.1] + [0, 300, -5]).astype("float32")
PICTURES = RNG.uniform(0.2, 0.8, (40, 3, 2, 2)).astype("float32")
QUICK = {"effort": "quick", "skip": "tampering"}


def linear(x):
    """A model whose boundary runs through the middle of `x`, and its answers."""
    slopes = np.random.default_rng(1).normal(size=x[0].size) / x.std(0).ravel()
    layer = nn.Linear(len(slopes), 2)
    layer.weight.data = torch.tensor(np.stack([0 * slopes, slopes])).float()
    layer.bias.data = torch.tensor([0, -slopes @ x.mean(0).ravel()]).float()
    model = nn.Sequential(nn.Flatten(), layer)
    return model, model(torch.tensor(x)).argmax(1).numpy()


def robust(model, x, y, radii, low=-np.inf, high=np.inf):
    against = model[1].weight[1].sign().detach().numpy() * (1 - 2 * y[:, None])
    worst = np.clip(x + against.reshape(x.shape) * radii, low, high)
    return (model(torch.tensor(worst).float()).argmax(1).numpy() == y).tolist()


@pytest.mark.parametrize(
    ("axes", "eps"),
    [((0, 1, 2), "1x3:0.2sd"), ((0, 1, 2), [["0.2sd"] * 3]), ((0, 2, 1), "3x1:0.2sd,0.2sd,0.2sd")],
)
def test_a_radius_for_each_sensor(axes, eps):
    x = SERIES.transpose(axes)
    model, y = linear(x)
    result = feint.audit(model, (x, y), eps=eps, **QUICK)
    radii = 0.2 * SERIES.astype(float).std((0, 1), keepdims=True).transpose(axes)
    np.testing.assert_allclose(result.threat.limits, radii[0])
    assert result.proved.tolist() == result.robust.tolist() == robust(model, x, y, radii)


def test_channels_are_proved_and_searched_within_their_own_ranges(tmp_path):
    model, y = linear(PICTURES)
    radii = np.array([0.0, 0.03, 0.1])[:, None, None]
    ends = PICTURES.min((0, 2, 3))[:, None, None], PICTURES.max(0)
    network = nn.Sequential(model, nn.LeakyReLU())
    options = {"eps": radii, "input_range": ends, "prove": True, "out": tmp_path, **QUICK}
    result = feint.audit(network, (PICTURES, y), **options)
    expected = robust(model, PICTURES, y, radii, *ends)
    assert result.proved.tolist() == result.robust.tolist() == expected
    assert feint.verify(tmp_path, network, (PICTURES, y))
    with pytest.raises(feint.FeintError, match="different run"):
        feint.audit(network, (PICTURES, y), **options | {"eps": radii * 1.0001})


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, y = linear(SERIES)
    np.savez("data.npz", x=SERIES, y=y)
    np.save("radii.npy", radii := np.array([[0.3, 2, 0.01]]))
    torch.export.save(torch.export.export(model, (torch.tensor(SERIES),)), "model.pt2")
    for given, expected in [
        (["--eps", "radii.npy"], radii),
        (["--eps", "0.02", "--range", "none"], 0.02),
        (["--eps", "1x3:0.3,2,0.01", "--range", "1x3:-9..9,0..999,-9..0"], radii),
        (["--range", "-9", "999", "--eps", "1x1:0.02"], 0.02),
    ]:
        words = ["audit", "model.pt2", "data.npz", "--trust", "--json", "--skip", "tampering"]
        found = json.loads(CliRunner().invoke(app, [*words, *given]).stdout)
        assert found["robust"]["correct"] == sum(robust(model, SERIES, y, expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": "0.1sd"}, "--eps 1x3:0.1sd"),
        ({"eps": "3x1:0.1"}, "as many axes"),
        ({"eps": "1x3:0.1,0.2"}, "cannot be used"),
        ({"eps": "1x3:0.1", "norm": "l2"}, "need --norm linf"),
        ({"eps": 0.1, "input_range": "1x3:-9..9"}, r"Input 0 has the value .* at \[0, 1\]"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(feint.FeintError, match=message):
        feint.audit(linear(SERIES)[0], SERIES, **options)
