"""Models that hide their scores or their gradients, or are random."""

import numpy as np
import pytest
import torch
from disguises import DEFENCES, DISGUISES, Around
from small_models import Wrapped, bent, digits, trained
from torch import nn
from truth import linear_problem, worst_margins

import feint
from feint.engine.gradients.bpda import BPDA

MODEL, X, Y = linear_problem(5, (3, 10, 10), 60, seed=0)
ROBUST = worst_margins(MODEL, X, Y, 0.008, "linf") > 0


@pytest.mark.parametrize("form", [lambda model: model, bent], ids=["linear", "network"])
@pytest.mark.parametrize("name", DISGUISES)
def test_a_disguise_changes_nothing(name, form, device):
    result = feint.audit(DISGUISES[name](form(MODEL)), (X, Y), eps=0.008, device=device)
    assert torch.equal(result.robust, ROBUST) and result.verdict == "measured"


@pytest.mark.parametrize("name", ["reversed gradient", "no_grad", "saturated"])
def test_a_disguise_on_a_rough_model(zoo, name):
    model, data, eps = zoo("mnist_cnn_a_adv", 200)
    plain, hidden = (
        feint.audit(m, data, eps=eps).robust.sum() for m in (model, DISGUISES[name](model))
    )
    assert abs(hidden - plain) <= 1


@pytest.mark.parametrize("name", ["cnn", "norm", "transformer"])
def test_unmasking_an_honest_model_gives_its_own_gradient(name):
    x = digits()[0][:3].requires_grad_()
    own, restored = (m(x) for m in (trained(name), BPDA(trained(name), bridge=False)))
    torch.testing.assert_close(restored, own)
    torch.testing.assert_close(
        *(torch.autograd.grad(out[:, 0].sum(), x) for out in (restored, own))
    )


@pytest.mark.parametrize(
    "cast", [lambda z: z.to(torch.long), torch.Tensor.long, torch.Tensor.int, torch.Tensor.byte]
)
def test_unmasking_passes_straight_through_a_cast_to_integers(cast):
    x = X[:3].clone().requires_grad_()
    model = Around(MODEL, lambda model, x: model(cast(255 * x).float() / 255))
    found = (m(x)[:, 0].sum() for m in (BPDA(model, bridge=False), MODEL))
    torch.testing.assert_close(*(torch.autograd.grad(total, x) for total in found))


def test_unmasking_follows_transposes_and_complex_numbers():
    def call(model, x):
        spectrum = torch.fft.fft(x)
        return model(x + (x @ x.mT).tanh() + spectrum.real * spectrum.imag)

    x, model = X[:3].clone().requires_grad_(), Around(MODEL, call)
    found = (m(x)[:, 0].sum() for m in (BPDA(model, bridge=False), model))
    torch.testing.assert_close(*(torch.autograd.grad(total, x) for total in found))


@pytest.mark.parametrize(
    "after",
    [
        lambda z: z[:, 1] - z[:, 0],
        lambda z: (z[:, 1:] - z[:, :1]).sigmoid(),
        lambda z: (1000 * (z[:, 1] - z[:, 0])).sigmoid(),
        lambda z: z.softmax(1)[:, 1],
    ],
)
def test_one_output_for_two_classes(after):
    model, x, y = linear_problem(2, (20,), 80, seed=1)
    result = feint.audit(Wrapped(model, after=after), (x, y), eps=0.05)
    assert result.clean.all()
    assert torch.equal(result.robust, worst_margins(model, x, y, 0.05, "linf") > 0)


@pytest.mark.parametrize("name", DEFENCES)
def test_a_defence_that_only_hides_the_gradient(name):
    x, y = (part[800:900] for part in digits())
    result = feint.audit(Around(trained("cnn"), DEFENCES[name]), (x, y), eps=0.3, effort="quick")
    assert result.clean.sum() > 85 and not result.robust.any()
    assert "restored" in result.search["gradients"]


@pytest.mark.parametrize("eps", [0.04, [0.02, 0.04]])
def test_a_random_model_is_judged_by_single_calls(eps):
    # Normal noise of 1 on each of two scores loses a margin m with a chance of Φ(-m / √2).
    model, x, y = linear_problem(2, (20,), 200, seed=1)
    noisy = Wrapped(model, after=lambda z: z + torch.randn_like(z))
    result = feint.audit(noisy, (x, y), eps=eps, effort="quick", skip=["tampering"])
    for radius, found in {0: result.clean_accuracy, **result.curve}.items():
        chances = torch.special.ndtr(worst_margins(model, x, y, radius, "linf") / 2**0.5)
        assert found == pytest.approx(chances.mean().item(), abs=0.015)
    assert result.verdict == "measured" and not result.proved.any()


def test_top_k_of_a_barely_random_model():
    model, x, _ = linear_problem(6, (20,), 100, seed=1)
    second = model(x).topk(2).indices[:, 1]
    noisy = Wrapped(model, after=lambda z: z + 0.02 * torch.randn_like(z))
    plain, found = (feint.audit(m, (x, second), eps=0.01, top_k=3) for m in (model, noisy))
    assert found.clean_accuracy > 0.98 and abs(found.robust.sum() - plain.robust.sum()) <= 2


@pytest.mark.parametrize("shape", [(12,), (3, 10, 10)])
def test_a_numpy_function_of_scores(shape):
    model, x, y = linear_problem(3, shape, 40, seed=2)
    w, b = (p.detach().numpy() for p in model[1].parameters())
    eps = 0.2 / np.sqrt(x[0].numel())
    result = feint.audit(
        lambda a: a.reshape(len(a), -1).dot(w.T) + b, (x, y), eps=eps, effort="quick"
    )
    assert torch.equal(result.robust, worst_margins(model, x, y, eps, "linf") > 0)
    assert result.verdict == "measured"


def test_a_function_of_labels_never_passes():
    model, x, y = linear_problem(3, (12,), 60, seed=3)
    result = feint.audit(
        lambda a: model(a).detach().numpy().argmax(1),
        (x, y),
        eps=0.04,
        effort="quick",
        fail_under=5,
    )
    assert result.clean.all() and result.fooled.sum() > 5 and result.verdict == "inconclusive"


def test_a_model_that_no_search_can_move_is_inconclusive():
    x = torch.rand(30, 400)
    x[:15, :200] = 0.5

    class Needle(nn.Module):
        """Class 1 exactly where half of the values are 0.5, which nothing leads to."""

        def forward(self, x):
            hit = (x[:, :200] == 0.5).all(1).float() * 2 - 1
            return torch.stack([-hit, hit], 1) * (2 + x[:, 200:].mean(1, keepdim=True))

    result = feint.audit(Needle(), (x, [1] * 15 + [0] * 15), eps=0.01, effort="quick", fail_under=5)
    assert result.verdict == "inconclusive" and "no bound" in result.doubts[0]
