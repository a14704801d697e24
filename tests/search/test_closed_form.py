"""Linear models are decided exactly, and nothing else is ever called proved."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    MinMaxScaler,
    OneHotEncoder,
    StandardScaler,
)
from sklearn.svm import LinearSVC
from small_models import Wrapped, bent
from torch import nn
from truth import linear_problem, lowest_together, worst_margins

import feint


def audit(*given, **options):
    return feint.audit(*given, **options, skip=["tampering"])


@given(
    classes=st.sampled_from([2, 3, 40]),
    norm=st.sampled_from(["linf", "l2", "l1", "l0"]),
    eps=st.sampled_from([0.003, 0.02, 0.1]),
    squash=st.sampled_from([lambda z: z, lambda z: z.softmax(1), lambda z: z.log_softmax(1)]),
    seed=st.integers(0, 10**6),
)
def test_each_input_is_proved_or_fooled(classes, norm, eps, squash, seed):
    model, x, y = linear_problem(classes, (3, 4, 4), 60, seed)
    eps *= 48 ** {"linf": 0, "l2": 0.5}.get(norm, 1)
    eps = max(1, int(eps)) if norm == "l0" else eps
    worst = worst_margins(model, x, y, eps, norm)
    result = audit(Wrapped(model, after=squash), (x, y), eps=eps, norm=norm)
    assert not result.proved[worst <= 0].any()
    assert result.proved[worst > 1e-3].all() and result.fooled[worst < -1e-3].all()


def test_linear_layers_of_any_kind():
    net = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(36, 5))
    ).eval()
    x = torch.rand(80, 3, 8, 8)
    y, flat = net(x).argmax(1), nn.Linear(192, 5)
    flat.bias.data = net(torch.zeros(1, 3, 8, 8))[0].detach()
    flat.weight.data = (net(torch.eye(192).view(-1, 3, 8, 8)) - flat.bias).T.detach()
    truth = worst_margins([None, flat], x, y, 0.03, "linf") > 0
    assert 10 < truth.sum() < 70
    assert torch.equal(audit(net, (x, y), eps=0.03).proved, truth)


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x * x,
        lambda x: x.clamp(max=0.999),
        lambda x: x.half().float(),
        lambda x: x / (2 + x.sum(1, keepdim=True) * 1e-9),
        lambda x: x - 9 * (x[:, :1] > 1.5),
        lambda x: x if x.max() < 2 else -x,
        lambda x: torch.tensor(x.detach().numpy()),
    ],
)
def test_a_model_that_only_looks_linear_is_not_proved(before):
    model, x, _ = linear_problem(3, (12,), 30, seed=0)
    model = Wrapped(model, before)
    result = audit(model, (x, model(x).argmax(1)), eps=0.01, effort="quick")
    assert result.robust.any() and not result.proved.any()


@pytest.mark.parametrize("form", [lambda model: model, bent], ids=["linear", "network"])
@pytest.mark.parametrize("goal", ["top_k", "target"])
def test_several_rivals_at_once_against_linear_programs(form, goal):
    model, x, y = linear_problem(7, (24,), 100, seed=4)
    scores, weight = model(x).detach().double(), model[1].weight.detach().double()

    def holds(point, own, label):
        if goal == "target":
            rivals, sign, label = [list(range(1, 7))], -1, 0
        else:
            rivals, sign = itertools.combinations(set(range(7)) - {label}, 3), 1
        margins, slopes = sign * (own[label] - own), sign * (weight[label] - weight)
        return all(
            lowest_together(margins[[*some]], slopes[[*some]], point, 0.12) > 0 for some in rivals
        )

    truth = torch.tensor([holds(*row) for row in zip(x, scores, y.tolist(), strict=True)])
    options = {"top_k": 3} if goal == "top_k" else {"target": 0}
    result, open_ = audit(form(model), (x, y), eps=0.12, **options), (y != 0) | (goal == "top_k")
    assert 10 < truth[open_].sum() < open_.sum() - 10
    assert torch.equal(result.robust[open_], truth[open_])
    assert torch.equal(result.proved[open_], truth[open_] & (form is not bent))


def loans(count=120):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "income": random.normal(40, 9, count),
            "debts": random.integers(0, 6, count).astype(float),
            "town": random.choice([f"town {at}" for at in range(12)], count),
        }
    )
    return table, (table.income - 3 * table.debts + random.normal(0, 4, count) > 32).astype(int)


def encoded(*numbers):
    return make_column_transformer(
        (OneHotEncoder(), ["town"]), (make_pipeline(*numbers), ["income", "debts"])
    )


@pytest.mark.parametrize("final", [LogisticRegression(), LinearSVC()])
def test_a_pipeline_against_every_corner(final):
    table, labels = loans()
    model = make_pipeline(encoded(StandardScaler(), PCA()), final).fit(table, labels)
    truth = np.ones(len(table), bool)
    for town, income, debts in itertools.product(set(table.town), (-2, 2), (-1, 1)):
        moved = table.assign(town=town, income=table.income + income, debts=table.debts + debts)
        truth &= model.predict(moved) == labels
    result = audit(model, (table, labels), eps="income=2,debts=1.5", integer="debts")
    assert 20 < truth.sum() < 100 and result.proved.tolist() == result.robust.tolist() == [*truth]
    assert result.cost.passes < 10 * len(table) + 50 * len(result.examples)  # to simplify those


@pytest.mark.parametrize(
    "step", [MinMaxScaler(clip=True), FunctionTransformer(np.tanh), KBinsDiscretizer(3)]
)
@pytest.mark.filterwarnings("ignore")
def test_a_pipeline_with_a_nonlinear_step_is_not_proved(step):
    table, labels = loans(40)
    model = make_pipeline(encoded(StandardScaler(), step), LogisticRegression()).fit(table, labels)
    result = audit(model, (table, labels), eps=0.1, fixed="town,debts", effort="quick", limit=8)
    assert result.robust.any() and not result.proved.any()


@pytest.mark.parametrize(("tolerance", "share"), [(0.599, 0), (0.601, 1)])
def test_a_regressor_moves_by_the_sum_of_its_slopes(tolerance, share):
    x = np.random.default_rng(0).normal(size=(50, 3))
    model = Ridge(1e-9).fit(x, np.c_[x @ [0.1, 0, 0], x @ [1, -2, 3]])
    result = audit(model, x, eps=0.1, tolerance=tolerance)
    assert result.proved.double().mean() == result.robust_accuracy == share
