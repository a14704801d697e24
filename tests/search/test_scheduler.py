"""The search's strength, against closed forms and published figures."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_models import Wrapped, bent
from truth import linear_problem, worst_margins

import feint


@given(
    classes=st.sampled_from([2, 3, 10, 11, 40]),
    shape=st.sampled_from([(1,), (24,), (5, 6), (3, 4, 4), (2, 2, 3, 3)]),
    norm=st.sampled_from(["linf", "l2", "l1", "l0"]),
    eps=st.sampled_from([0, 0.003, 0.02, 0.1, 0.4]),
    seed=st.integers(0, 10**6),
)
def test_the_decisions_of_linear_models_exactly(classes, shape, norm, eps, seed):
    model, x, y = linear_problem(classes, shape, 60, seed)
    eps *= x[0].numel() ** {"linf": 0, "l2": 0.5}.get(norm, 1)
    eps = int(eps) if norm == "l0" else eps
    worst = worst_margins(model, x, y, eps, norm)
    result = feint.audit(bent(model), (x, y), eps=eps, norm=norm, seed=seed, skip=["tampering"])
    clear = worst.abs() > 1e-5
    assert torch.equal(result.robust[clear], (worst > 0)[clear])
    assert result.verdict == "measured"


@pytest.mark.parametrize("effort", ["quick", "standard", "thorough"])
def test_a_far_class_that_moves_fast_among_a_thousand(effort):
    model, x, y = linear_problem(1000, (50,), 40, seed=1)
    x = 0.5 + (x - 0.5) / 100
    model[1].weight.data[7] = 40 * torch.randn(50).sign()
    model[1].bias.data[7] = -model[1].weight.data[7].sum() / 2 - 8
    y = model(x).argmax(1)
    expected = worst_margins(model, x, y, 0.0002, "linf") > 0
    assert torch.equal(feint.audit(bent(model), (x, y), eps=0.0002, effort=effort).robust, expected)


@pytest.mark.parametrize(
    "after", [lambda z: z * 1e-4, lambda z: z * 1e4, lambda z: z + 100, lambda z: z.softmax(1)]
)
def test_the_scale_of_the_scores_does_not_matter(after, device):
    model, x, y = linear_problem(6, (30,), 150, seed=2)
    expected = worst_margins(model, x, y, 0.03, "linf") > 0
    result = feint.audit(Wrapped(bent(model), after=after).to(device), (x, y), eps=0.03)
    assert torch.equal(result.robust, expected)


def test_scores_that_never_move_are_not_a_pass():
    model, x, y = linear_problem(3, (12,), 20, seed=3)
    labels_only = Wrapped(model, after=lambda z: (z == z.amax(1, keepdim=True)).float())
    result = feint.audit(labels_only, (x, y), eps=0.02, effort="quick", fail_under=5)
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("name", "autoattack", "passes", "rough"),
    [
        ("cifar_cnn_a_adv", 492, 4_853_491, False),
        ("mnist_wong_kolter", 953, 9_321_119, False),
        ("mnist_cnn_a_adv", 707, 7_033_087, True),
        ("mnist_fast_fgsm", 797, 8_048_850, True),
    ],
)
def test_as_strong_as_autoattack(zoo, device, name, autoattack, passes, rough):
    model, data, eps = zoo(name, 1000)
    result = feint.audit(model, data, eps=eps, device=device)
    assert result.robust.sum() <= autoattack
    assert result.verdict == "measured"
    assert result.cost.passes < passes / (20 if rough else 100)
    assert result.remaining <= 5


@pytest.mark.parametrize(
    ("name", "data", "proven", "known"),
    [
        ("mnist_cnn_a_adv", "mnist_sdp_200.npz", 152, 153),
        ("cifar_cnn_a_adv", "cifar10_sdp_200.npz", 97, 100),
    ],
)
def test_between_the_published_bounds(reference, zoo, name, data, proven, known):
    model, _, eps = zoo(name, 1)
    assert proven <= feint.audit(model, reference / data, eps=eps).robust.sum() <= known


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("seed", range(3))
def test_routes_that_are_passed_over_hide_nothing(norm, seed):
    """With this many inputs, far routes get no step. One far class here moves very fast."""
    model, x, _ = linear_problem(10, (40,), 600, seed)
    model[1].weight.data[7] *= 6
    model[1].bias.data[7] = -model[1].weight.data[7].sum() / 2 - 30
    y, eps = model(x).argmax(1), {"linf": 0.04, "l2": 0.2}[norm]
    worst = worst_margins(model, x, y, eps, norm)
    result = feint.audit(bent(model), (x, y), eps=eps, norm=norm, skip=["tampering"])
    assert torch.equal(result.robust[worst.abs() > 1e-5], (worst > 0)[worst.abs() > 1e-5])
