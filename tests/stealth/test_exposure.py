import pytest
import torch
from intruder import Intruder, hosts, rows
from scipy.stats import hypergeom
from small_models import Watched, digits, trained
from torch import nn

from feint import FeintError, stealth, theory
from feint.stealth.exposure_by_layer import _silence

X, _ = digits()


def test_silence_is_hypergeometric():
    rivals = torch.tensor([0, 1, 7, 60, 100])
    assert _silence(rivals, 100, 40).tolist() == pytest.approx(hypergeom(100, rivals, 40).pmf(0))


@pytest.mark.parametrize(("name", "host"), [("mlp", 1), ("cnn", 3)])
def test_it_matches_an_independent_planters_success(name, host, device):
    net = trained(name)
    names = hosts(net)[host]
    found = stealth.exposure(net.to(device), X, m=200)
    layer = next(layer for layer in found.layers if layer.layer == names[0])
    intruder, validation = Intruder(net.cpu(), names, X[:512]), rows(net, names[0], X[1000:1600])
    for features, share in layer.shares.items():
        lines = [intruder.line(x, features) for x in X[512:1000]]
        silent = [(validation @ w + b <= 0.95).view(3, 200).all(1) for w, b in lines]
        assert share == pytest.approx(torch.stack(silent).double().mean().item(), abs=0.06)


def test_a_uniform_ball_meets_theorem_2_and_has_its_dimension():
    x = nn.functional.normalize(torch.randn(1500, 12)) * torch.rand(1500, 1) ** (1 / 12)
    (layer,) = stealth.exposure(nn.Linear(12, 3), x, m=100).layers
    assert layer.shares["raw"] >= theory.stealth_bound(12, 100, 0.9) == layer.bound
    assert layer.effective_dimension == pytest.approx(12, abs=0.6)


def test_the_lipschitz_estimate_of_a_linear_model_is_exact():
    net = nn.Linear(12, 2)
    (layer,) = stealth.exposure(net, torch.rand(200, 12)).layers
    assert layer.lipschitz == pytest.approx((net.weight[0] - net.weight[1]).norm().item())


def test_theorem_1s_prediction_grows_with_the_threat():
    small, large = (stealth.exposure(trained("mlp"), X, eps=e).concentration for e in (0.01, 0.2))
    assert 0 <= small.predicted < large.predicted <= 0.95 and small.shift < large.shift


def test_cost_and_limits():
    watched = Watched(trained("cnn"))
    stealth.exposure(watched, X)
    assert watched.forwards + watched.backwards < 1.9 * len(X)
    assert "too few" in stealth.exposure(trained("cnn"), X[:30]).doubt
    with pytest.raises(FeintError, match="overstate"):
        stealth.exposure(trained("cnn"), X[:300], m=1000)
