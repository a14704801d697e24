"""More models of tables, on which the search was not mended."""

from __future__ import annotations

import itertools

import numpy as np
import pandas as pd
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import PoissonRegressor, RidgeClassifier
from sklearn.multiclass import OneVsOneClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PowerTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor, nn

from benchmarks.unseen.subject import COUNT, Subject, train
from benchmarks.unseen.tables import _grid, _holds, _tumours


def _clusters(columns: int, classes: int, apart: float) -> tuple[np.ndarray, np.ndarray]:
    return make_classification(
        3000, columns, n_informative=columns, n_redundant=0, n_classes=classes,
        n_clusters_per_class=1, class_sep=apart, random_state=1,
    )  # fmt: skip


def quadratic_discriminant() -> Subject:
    """A Gaussian with its own covariance for each of five classes.

    The least of a quadratic over a ball equals the greatest of its dual, which has one variable.
    """
    (x, y), eps = _clusters(12, 5, 1.5), 1.5
    model = QuadraticDiscriminantAnalysis(store_covariance=True).fit(x[COUNT:], y[COUNT:])
    x, y = x[:COUNT], y[:COUNT]

    def truth() -> np.ndarray:
        precisions, scores = np.linalg.inv(model.covariance_), model.decision_function(x)
        slopes = np.einsum("kij,nkj->nki", precisions, model.means_ - x[:, None])
        holds = np.ones(COUNT, bool)
        for label, rival in itertools.permutations(range(5), 2):
            rows = y == label
            bends, axes = np.linalg.eigh((precisions[rival] - precisions[label]) / 2)
            slope = (slopes[rows, label] - slopes[rows, rival]) @ axes
            prices = max(0, -bends[0]) + np.geomspace(1e-6, 1e4, 4000)
            dual = -(slope**2) @ (0.25 / (bends[:, None] + prices)) - prices * eps**2
            holds[rows] &= scores[rows, label] - scores[rows, rival] + dual.max(1) > 0
        return holds

    return Subject(model, (x, y), {"eps": eps, "norm": "l2"}, truth, "exact")


def claim_frequency() -> Subject:
    """A Poisson regressor of power-transformed numbers and a word.

    It only rises or only falls with each number, so its extremes are at corners.
    """
    random, count, tolerance = np.random.default_rng(1), 3000, 0.4
    radii = {"age": 2.0, "mileage": 1.0, "power": 6.0, "density": 20.0}
    table = pd.DataFrame(
        {
            "age": random.uniform(20, 75, count),
            "mileage": 2 + random.lognormal(2.2, 0.5, count),
            "power": 40 + random.gamma(4, 15, count),
            "density": 30 + random.lognormal(5.5, 1, count),
            "parking": random.choice(["garage", "drive", "street"], count),
        }
    )
    rate = (table.mileage * table.power / table.age / 20) ** 0.7 * (table.density / 200) ** 0.2
    y = random.poisson(rate * np.where(table.parking == "street", 1.15, 1)).astype(float)
    encode = make_column_transformer(
        (PowerTransformer(), list(radii)), (OneHotEncoder(), ["parking"])
    )
    model = make_pipeline(encode, PoissonRegressor(alpha=1e-3)).fit(table[COUNT:], y[COUNT:])
    table = table[:COUNT]

    def truth() -> np.ndarray:
        ends = [
            model.predict((table[list(radii)] + change).assign(parking=word))
            for change in _grid(list(radii.values()), 2)
            for word in table.parking.unique()
        ]
        return abs(np.stack(ends) - model.predict(table)).max(0) <= tolerance

    return Subject(
        model, (table, y[:COUNT]), {"eps": radii, "tolerance": tolerance}, truth, "exact"
    )


class _Entities(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.channel, self.plan = nn.Embedding(6, 3), nn.Embedding(4, 2)
        self.read = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.SiLU(), nn.Linear(32, 3))

    def forward(self, x: Tensor) -> Tensor:
        codes = x[:, :2].round().long()
        return self.read(
            torch.cat([self.channel(codes[:, 0]), self.plan(codes[:, 1]), x[:, 2:]], 1)
        )


def entity_embeddings() -> Subject:
    """A network that looks up a vector for each of two categories, beside three numbers."""
    codes = torch.stack([torch.randint(6, (3200,)), torch.randint(4, (3200,))], 1)
    numbers, eps = torch.randn(3200, 3), 0.15
    effects = 0.3 * torch.randn(6, 4, 3)[codes[:, 0], codes[:, 1]]
    y = (2 * numbers + numbers.roll(1, 1) * numbers.roll(2, 1) + effects).argmax(1)
    x = torch.cat([codes, numbers], 1)
    net = train(_Entities(), x, y, 15, 1e-2)
    table = pd.DataFrame(x[:COUNT].numpy(), columns=["channel", "plan", "spend", "calls", "tenure"])
    table = table.astype({"channel": int, "plan": int})

    def predict(rows: np.ndarray) -> np.ndarray:
        return net(torch.tensor(rows).float()).argmax(1).numpy()

    def truth() -> np.ndarray:
        changes = [
            np.array([[*pair, *change] for pair in np.ndindex(6, 4) for change in grid])
            for grid in (_grid([eps] * 3, 2), _grid([eps] * 3, 7))
        ]
        return _holds(predict, table * [0, 0, 1, 1, 1], y[:COUNT], *changes)

    options = {"eps": dict.fromkeys(table.columns[2:], eps), "categorical": ["channel", "plan"]}
    return Subject(net, (table, y[:COUNT].numpy()), options, truth, "grid")


def decision_tree() -> Subject:
    """One tree over ten columns. A row is fooled if its box meets a leaf of another class."""
    (x, y), eps = _clusters(10, 4, 2.0), 1.0
    model = DecisionTreeClassifier(max_depth=9, min_samples_leaf=3, random_state=0)
    tree = model.fit(x[COUNT:], y[COUNT:]).tree_
    x, y = x[:COUNT], y[:COUNT]

    def holds(node: int, low: np.ndarray, high: np.ndarray, label: int) -> bool:
        left, right = tree.children_left[node], tree.children_right[node]
        if left < 0:
            return tree.value[node].argmax() == label
        column, cut = tree.feature[node], tree.threshold[node]
        # A cut always divides what the cuts above it left, so the box need not be narrowed.
        return (low[column] > cut or holds(left, low, high, label)) and (
            high[column] <= cut or holds(right, low, high, label)
        )

    def truth() -> np.ndarray:
        return np.array([holds(0, x[row] - eps, x[row] + eps, y[row]) for row in range(COUNT)])

    return Subject(model, (x, y), {"eps": eps}, truth, "exact")


def calibrated() -> Subject:
    """A ridge classifier of thirty columns, whose probabilities are a calibrated staircase.

    The staircase never falls, so the two corners that move the ridge's score furthest decide.
    """
    table, y = _tumours()
    ridge = make_pipeline(StandardScaler(), RidgeClassifier(30))
    model = CalibratedClassifierCV(ridge, method="isotonic", ensemble=False)
    model.fit(table[COUNT:], y[COUNT:])
    radii, table, y = 0.27 * table.std(), table[:COUNT], y[:COUNT]

    def truth() -> np.ndarray:
        corner = radii * np.sign(model.calibrated_classifiers_[0].estimator[-1].coef_.ravel())
        return np.all([model.predict(table + side * corner) == y for side in (-1, 1)], 0)

    return Subject(model, (table, y), {"eps": radii.to_dict()}, truth, "exact")


def isolation_forest() -> Subject:
    """A function that flags readings which random cuts soon isolate. Each cell is tried."""
    random, eps = np.random.default_rng(2), 0.45
    y = (random.random(COUNT) < 0.3).astype(int)
    x = random.normal(size=(COUNT, 3))
    x[y == 1] *= random.uniform(3, 5, (y.sum(), 1)) / np.linalg.norm(x[y == 1], axis=1)[:, None]
    forest = IsolationForest(n_estimators=20, max_samples=64, contamination=0.08, random_state=0)
    forest.fit(random.normal(size=(2000, 3)))

    def flag(rows: np.ndarray) -> np.ndarray:
        return forest.decision_function(np.asarray(rows))[:, None] * [1, -1]

    def holds(row: np.ndarray, label: int) -> bool:
        trees, middles = [member.tree_ for member in forest.estimators_], []
        for column, value in enumerate(row):
            cuts = np.concatenate([tree.threshold[tree.feature == column] for tree in trees])
            ends = np.sort(np.r_[value - eps, cuts[abs(cuts - value) < eps], value + eps])
            middles.append((ends[1:] + ends[:-1]) / 2)
        cells = np.stack(np.meshgrid(*middles), -1).reshape(-1, 3)
        return all((flag(some).argmax(1) == label).all() for some in (cells[::37], cells))

    options = {"eps": eps, "input_range": (-6, 6)}
    return Subject(flag, (x, y), options, lambda: np.array([*map(holds, x, y)]), "exact")


def pairwise_votes() -> Subject:
    """Six classes, of which the one that wins most duels is chosen."""
    (x, y), eps = _clusters(4, 6, 2.0), 0.9
    model = OneVsOneClassifier(RidgeClassifier()).fit(x[COUNT:], y[COUNT:])
    data, grids = (x[:COUNT], y[:COUNT]), [_grid([eps] * 4, points) for points in (3, 10)]
    return Subject(model, data, {"eps": eps}, lambda: _holds(model.predict, *data, *grids), "grid")


SUBJECTS = (
    *(quadratic_discriminant, claim_frequency, entity_embeddings),
    *(decision_tree, calibrated, isolation_forest, pairwise_votes),
)
