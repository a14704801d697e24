"""Models of tables, whose truths come from trying every change that can matter."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, make_classification, make_friedman1
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder, SplineTransformer, StandardScaler
from torch import Tensor, nn

from benchmarks.unseen.subject import COUNT, Subject, train


def _tumours() -> tuple[pd.DataFrame, np.ndarray]:
    table = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
    table = table.reset_index(drop=True).rename(columns=lambda name: name.replace(" ", "_"))
    return table.drop(columns="target"), table["target"].to_numpy()


def _loans() -> tuple[pd.DataFrame, np.ndarray]:
    """Applicants, and whether each repaid."""
    random, count = np.random.default_rng(0), 4000
    table = pd.DataFrame(
        {
            "age": random.integers(20, 70, count),
            "income": random.lognormal(3.8, 0.45, count).round().astype(int),
            "debt": random.integers(0, 60, count),
            "months": random.integers(0, 120, count),
            "late": random.poisson(1.0, count),
            "housing": random.choice(["rent", "own", "family"], count),
        }
    )
    odds = 3 * np.log(table.income / 45) - (table.debt - 30) / 10 + np.sqrt(table.months) / 2
    odds += 0.6 * (table.housing == "own") - 0.8 * table.late - ((table.age - 45) / 18) ** 2 - 2
    return table, (odds + 0.6 * random.logistic(size=count) > 0).to_numpy().astype(int)


def _grid(radii: Sequence[float], points: int) -> np.ndarray:
    """Changes on a regular grid that includes the corners, one in each row."""
    return np.array(list(itertools.product(np.linspace(-1, 1, points), repeat=len(radii)))) * radii


def _holds(
    predict: Callable[[np.ndarray], Any], x: Any, y: Any, *changes: np.ndarray
) -> np.ndarray:
    """Whether each row keeps its label under all `changes`, which are tried an array at a time."""
    return np.array(
        [
            all((predict(row + some) == label).all() for some in changes)
            for row, label in zip(np.asarray(x), np.asarray(y), strict=True)
        ]
    )


def _additive(
    model: Any,
    scores: Callable[[pd.DataFrame], np.ndarray],
    table: pd.DataFrame,
    y: np.ndarray,
    radii: Mapping[str, float],
) -> Subject:
    """A subject whose `scores`, rows × classes, are sums of one term for each column.

    Each column's worst value can then be found alone: among 101 across its interval, or among all
    of its words if it has no radius. The model judges the row that they make together.
    """
    table, y, rows = table[:COUNT], y[:COUNT], np.arange(COUNT)

    def truth() -> np.ndarray:
        worst = [table.copy() for _ in model.classes_]
        for name in table:
            if name in radii:
                values = table[name].to_numpy()[:, None] + _grid([radii[name]], 101).T
            else:
                values = np.tile(np.array(table[name].unique()), (COUNT, 1))
            tried = table.iloc[rows.repeat(values.shape[1])].assign(**{name: values.ravel()})
            out = scores(tried).reshape(*values.shape, -1)
            best = (out - out[rows, :, y][:, :, None]).argmax(1)
            for rival, changed in enumerate(worst):
                changed[name] = values[rows, best[:, rival]]
        return np.all([model.predict(changed) == y for changed in (table, *worst)], 0)

    return Subject(model, (table, y), {"eps": dict(radii)}, truth, "exact")


def _log_odds(model: Any) -> Callable[[pd.DataFrame], np.ndarray]:
    return lambda table: model.decision_function(table)[:, None] * [0, 1]


def scorecard() -> Subject:
    """Points for the bin that each number falls in, and for a word."""
    table, y = _loans()
    radii = {"age": 2.3, "income": 4.3, "debt": 3.3, "months": 6.3}
    table = table.drop(columns="late").astype(dict.fromkeys(radii, float))
    encode = make_column_transformer(
        (KBinsDiscretizer(12, strategy="kmeans"), list(radii)),
        (OneHotEncoder(), ["housing"]),
    )
    model = make_pipeline(encode, LogisticRegression(max_iter=1000)).fit(table[COUNT:], y[COUNT:])
    return _additive(model, _log_odds(model), table, y, radii)


def splines() -> Subject:
    """A generalised additive model of thirty measurements."""
    table, y = _tumours()
    model = make_pipeline(SplineTransformer(8, knots="quantile"), LogisticRegression(C=10))
    model.fit(table[COUNT:], y[COUNT:])
    return _additive(model, _log_odds(model), table, y, (0.25 * table.std()).to_dict())


def naive_bayes() -> Subject:
    """Gaussian naive Bayes over six classes."""
    x, y = make_classification(
        2000, 24, n_informative=16, n_redundant=0, n_classes=6, n_clusters_per_class=1,
        class_sep=1.8, random_state=0,
    )  # fmt: skip
    table = pd.DataFrame(x).add_prefix("sensor_")
    model = GaussianNB().fit(table[COUNT:], y[COUNT:])
    return _additive(model, model.predict_joint_log_proba, table, y, dict.fromkeys(table, 0.65))


def neighbours() -> Subject:
    """A vote of the five nearest rows, in three standardised columns."""
    table, y = _tumours()
    x = StandardScaler().fit_transform(table[["worst_radius", "worst_texture", "worst_smoothness"]])
    model, eps = KNeighborsClassifier(5).fit(x[COUNT:], y[COUNT:]), 0.4
    data, grids = (x[:COUNT], y[:COUNT]), [_grid([eps] * 3, points) for points in (5, 27, 101)]
    grids[2] = grids[2][abs(grids[2]).max(1) == eps]  # thin cells enter the box through its faces
    return Subject(model, data, {"eps": eps}, lambda: _holds(model.predict, *data, *grids), "grid")


def policy_rules() -> Subject:
    """A function of whole numbers: a logistic score, which written rules override."""
    table, y = _loans()
    table = table.drop(columns="housing")
    score = make_pipeline(StandardScaler(), LogisticRegression())
    score.fit(table[COUNT:].to_numpy(), y[COUNT:])

    def decide(rows: np.ndarray) -> np.ndarray:
        rows = np.asarray(rows, dtype=float)
        age, income, debt, months, late = rows.T
        approve = score.predict_proba(rows)[:, 1]
        approve[(income >= 60) & (months >= 48) & (late == 0)] = 1
        approve[(debt > 0.9 * income) | ((age < 25) & (debt > 20)) | (months < 6) | (late >= 3)] = 0
        return np.stack([1 - approve, approve], 1)

    radii = {"age": 2, "income": 5, "debt": 4, "months": 6}
    changes = np.array(list(itertools.product(*(range(-r, r + 1) for r in radii.values()), [0])))
    data = table[:COUNT], y[:COUNT]

    def truth() -> np.ndarray:
        return _holds(lambda rows: decide(rows).argmax(1), *data, changes)

    options = {"eps": radii, "integer": list(radii), "fixed": ["late"]}
    return Subject(decide, data, options, truth, "exact")


class _Factorisation(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.factors = nn.Linear(14, 1), nn.Parameter(0.1 * torch.randn(14, 6))

    def forward(self, x: Tensor) -> Tensor:
        x = 4 * x - 2
        pairs = (x @ self.factors).square() - x.square() @ self.factors.square()
        return self.linear(x) + pairs.sum(1, keepdim=True) / 2


def factorisation_machine() -> Subject:
    """One logit with a term for each pair of columns.

    It is linear in each column alone, so its extremes over a box are at the corners.
    """
    x, net, eps = torch.rand(4200, 14), _Factorisation(), 0.05
    y = (((x - 0.5) @ torch.randn(14, 14).triu(1) * (x - 0.5)).sum(1) > 0).long()

    def loss(v: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(net(v)[:, 0], labels.float())

    def predict(rows: np.ndarray) -> np.ndarray:
        return (net(torch.tensor(rows).float().clamp(0, 1))[:, 0] > 0).numpy()

    train(net, x, y, 15, 2e-2, loss)
    data, corners = (x[:COUNT], y[:COUNT]), _grid([eps] * 14, 2)
    return Subject(net, data, {"eps": eps}, lambda: _holds(predict, *data, corners), "exact")


def gaussian_process() -> Subject:
    """A smooth regressor of five settings."""
    x, y = make_friedman1(COUNT + 150, 5, noise=0.3, random_state=0)
    model = GaussianProcessRegressor(RBF(0.7), alpha=1e-2, optimizer=None, normalize_y=True)
    model.fit(x[COUNT:], y[COUNT:])
    x, eps, tolerance = x[:COUNT], 0.08, 3.8

    def truth() -> np.ndarray:
        changes = _grid([eps] * 5, 5)
        moves = [abs(model.predict(row + changes) - model.predict(row[None])).max() for row in x]
        return np.array(moves) <= tolerance

    return Subject(model, (x, y[:COUNT]), {"eps": eps, "tolerance": tolerance}, truth, "grid")


SUBJECTS = (
    *(scorecard, splines, naive_bayes, neighbours),
    *(policy_rules, factorisation_machine, gaussian_process),
)
