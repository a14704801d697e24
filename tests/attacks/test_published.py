"""Each method does what its paper does, judged by closed forms and by its authors' code."""

from functools import partial

import pandas as pd
import pytest
import torch
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from small_models import Wrapped, digits, trained
from torch import nn
from truth import linear_problem, worst_margins

import feint
from feint import attacks


def fooled(model, points, y):
    return int((model(points).argmax(1) != y).sum())


def thresholded(count):
    """A rough model, which sees only values that are past a half, and black and white digits."""
    model = Wrapped(trained("mlp"), before=lambda x: (12 * (x - 0.5)).sigmoid())
    x = digits()[0][1000 : 1000 + count].round()
    return model.eval(), x, model(x).argmax(1)


@pytest.mark.parametrize(("norm", "eps"), [("l2", 1.3), ("l1", 2.5)])
def test_square_is_as_strong_as_its_authors(norm, eps):
    peer = pytest.importorskip("pyautoattack.square").SquareAttack
    model, x, y = thresholded(60)
    model = Wrapped(model, before=nn.AvgPool2d(2)).eval()
    x, eps = nn.Upsample(scale_factor=2)(x), eps * (2 if norm == "l2" else 4)
    with torch.random.fork_rng():
        theirs = fooled(model, peer(model, norm.upper(), 300, eps).perturb(x, y), y)
    ours = fooled(model, attacks.square(model, x, y, eps, norm=norm, queries=300), y)
    assert ours >= theirs - 3 and 10 < theirs < 60


@pytest.mark.parametrize("shape", [(3,), (40,), (2, 30), (9, 7, 3), (1, 5, 6, 7)])
@pytest.mark.parametrize(("norm", "eps"), [("l2", 0.4), ("l1", 1.0)])
def test_square_takes_inputs_of_any_shape(shape, norm, eps):
    model, x, y = linear_problem(2, shape, 40, seed=1)
    possible = int((worst_margins(model, x, y, eps / 2, norm) < 0).sum())
    points = attacks.square(model, x, y, eps, norm=norm, queries=300)
    assert fooled(model, points, y) >= possible > 0


def test_apgd_finds_the_worst_sparse_change_of_a_linear_model():
    model, x, y = linear_problem(2, (400,), 20, seed=0)
    scores = model(attacks.apgd(Wrapped(model, after=lambda z: z / 20), x, y, 3.0, norm="l1"))
    margins = (scores[:, 0] - scores[:, 1]) * (1 - 2 * y)
    clean, worst = (worst_margins(model, x, y, eps, "l1") for eps in (0, 3.0))
    assert ((clean - margins) / (clean - worst)).min() > 0.97


def test_apgd_is_as_strong_as_its_authors_under_l1():
    peer = pytest.importorskip("pyautoattack.autopgd_base").APGDAttack
    model, x, y = thresholded(100)
    with torch.random.fork_rng():
        theirs = fooled(model, peer(model, 50, "L1", eps=2.0, use_largereps=True).perturb(x, y), y)
    ours = fooled(model, attacks.apgd(model, x, y, 2.0, norm="l1", steps=50), y)
    assert ours >= theirs - 4 and 10 < theirs < 100


def test_sigma_zero_moves_values_whose_gradient_is_faint():
    """The steepest value cannot move, and those that can are a thousand times less steep."""
    model, x = nn.Linear(20, 2), torch.zeros(1, 20)
    model.weight.data = torch.zeros(2, 20)
    model.weight.data[1, :4] = torch.tensor([-1000.0, 1, 1, 1])
    model.bias.data = torch.tensor([2.5, 0])
    points = attacks.sigma_zero(model, x, steps=20)
    assert model(points).argmax() == 1 and (points != x).sum() == 3


def test_fmn_gets_off_flat_ground():
    model, x, y = thresholded(40)
    assert fooled(model, attacks.fmn(model, x, y), y) == 40


@pytest.mark.parametrize("name", ["jsma", "deepfool"])
def test_the_first_example_is_kept_whatever_the_batch(name):
    model, x = trained("mlp"), digits()[0][1000:1064]
    together, alone = (attacks.METHODS[name](model, x, batch_size=size) for size in (64, 1))
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-3)


@pytest.mark.parametrize("outputs", [1, 5])
@pytest.mark.parametrize("name", ["fgsm", "bim", "pgd", "apgd"])
def test_a_quantity_is_pushed_the_way_that_it_goes_furthest(name, outputs):
    model, x, _ = linear_problem(outputs, (12,), 120, seed=2)
    weight = model[1].weight.detach()
    ends = [((x + sign * 0.2).clamp(0, 1) - x)[:, None] * weight for sign in (1, -1)]
    reach = torch.maximum(torch.maximum(*ends).sum(2), -torch.minimum(*ends).sum(2)).amax(1)
    tolerance = float(reach.sort().values[59:61].mean())
    points = attacks.METHODS[name](model, x, eps=0.2, tolerance=tolerance)
    assert torch.equal((model(points) - model(x)).abs().amax(1) > tolerance, reach > tolerance)


def test_rays_closes_in_on_a_table_from_far_away():
    x, y = make_classification(100, 30, random_state=0)
    table = pd.DataFrame(x).add_prefix("c")
    audit = partial(feint.audit, LogisticRegression().fit(table, y), table.assign(label=y))
    exact, outside = audit(eps="0.3sd"), audit(eps="0.3sd", knowledge="labels", queries=1000)
    assert exact.robust.equal(exact.proved)
    assert outside.fooled.sum() >= 0.9 * exact.fooled.sum() > 10
