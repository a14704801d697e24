"""A loss of the user's own, in the functions and in a stored run."""

import json
import threading
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_models import Wrapped, digits, trained
from torch import nn
from truth import linear_problem

import feint
from feint import FeintError, attacks
from feint.runs.callables import of_callable

ENTROPY = partial(F.cross_entropy, reduction="none")


def score_of(column):
    return lambda outputs, labels: outputs[:, column]


@pytest.mark.parametrize("name", ["fgsm", "bim", "pgd", "mifgsm"])
def test_it_is_raised_as_far_as_a_linear_model_allows(name):
    model, x, y = linear_problem(4, (10,), 8, seed=0)
    points = attacks.METHODS[name](model, x, y, 0.1, loss=score_of(2))
    torch.testing.assert_close(points, (x + 0.1 * model[1].weight[2].sign()).clamp(0, 1))


@pytest.mark.parametrize("target", [None, 3])
@pytest.mark.parametrize("name", ["pgd", "apgd", "ddn"])
def test_the_cross_entropy_gives_the_usual_attack(name, target):
    model, x = trained("mlp"), digits()[0][:6]
    call = partial(attacks.METHODS[name], model, x, eps=1, norm="l2", steps=8, target=target)
    torch.testing.assert_close(call(loss=ENTROPY), call())


@pytest.mark.parametrize(
    ("name", "settings"),
    [("fmn", {}), ("sigma_zero", {}), ("carlini_wagner", {"constant": 10, "step_size": 0.2})],
)
def test_a_search_for_the_smallest_change_follows_it(name, settings):
    model, x, _ = linear_problem(2, (24,), 10, seed=3)
    x = 0.2 + 0.6 * x
    call, y = partial(attacks.METHODS[name], model, x, steps=30, **settings), model(x).argmax(1)
    assert (model(call(loss=ENTROPY)).argmax(1) != y).all()
    assert torch.equal(call(loss=lambda z, y: -ENTROPY(z, y)), x)


@pytest.mark.parametrize("after", [lambda z: z.softmax(1), lambda z: z[:, :1].sigmoid()])
def test_it_gets_the_outputs_as_the_model_returns_them(after):
    (linear, x, _), seen = linear_problem(2, (10,), 8, seed=0), []
    model = Wrapped(linear, after=after)
    attacks.fgsm(model, x, eps=0.1, logit=True, loss=lambda z, _: seen.append(z) or z[:, 0])
    torch.testing.assert_close(seen[0], model(x))


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (F.cross_entropy, "one value for each input"),
        (lambda z, y: z[:, 0].detach(), "loss has no gradient"),
        (lambda z: z, "The loss failed"),
        ("hinge", "give a function"),
    ],
)
def test_a_loss_that_cannot_work_is_refused(loss, words):
    with pytest.raises(FeintError, match=words):
        attacks.pgd(trained("mlp"), digits()[0][:4], eps=0.1, loss=loss)


def test_a_stored_run_goes_on_only_with_its_own_loss(tmp_path):
    model, x, y = linear_problem(4, (10,), 8, seed=0)

    def run(loss):
        given = {"method": "pgd", "method_options": {"steps": 2, "loss": loss}}
        return feint.audit(model, (x, y), eps=0.1, out=tmp_path, **given)

    first = run(score_of(1))
    assert of_callable(score_of(1))[:16] in json.dumps(
        json.loads((tmp_path / "report.json").read_text())["settings"]
    )
    assert run(score_of(1)).cost.seconds == first.cost.seconds
    with pytest.raises(FeintError, match="method"):
        run(score_of(2))


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, outputs, labels):
        return self.scale * outputs[:, 0]


@pytest.mark.parametrize(
    "make",
    [
        score_of,
        Scaled,
        lambda n: Scaled(torch.tensor(n)).forward,
        lambda n: Scaled(np.full(3, n)),
        lambda n: nn.CrossEntropyLoss(reduction="none", label_smoothing=n / 10),
        lambda n: partial(ENTROPY, label_smoothing=n / 10),
        lambda n: [lambda z, y: z.amax(1), lambda z, y: z.amin(1)][n],
        lambda n: eval("lambda z, y: z * weight", {"weight": n}),
    ],
)
def test_losses_are_told_apart_by_all_that_they_hold(make):
    assert of_callable(make(0)) == of_callable(make(0)) != of_callable(make(1))


def test_a_loss_that_cannot_be_read_equals_no_other():
    loss = Scaled(threading.Lock())
    assert of_callable(loss) != of_callable(loss)
