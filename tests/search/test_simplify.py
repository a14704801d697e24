"""Simplified examples, against the closed form for a linear model and a tree's own cells."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import feint
from feint.engine.runtime import Runtime
from feint.evaluation import shard_evaluator

QUICK = {"effort": "quick", "skip": ["tampering"]}


def problem(columns, classes, rows=120):
    random = np.random.default_rng(columns + classes)
    x = random.normal(size=(rows, columns))
    scores = x @ (random.normal(size=(columns, classes)) * random.exponential(size=(columns, 1)))
    return x, scores


def fooled(result, x):
    """The fooled rows, their inputs and their examples."""
    rows = sorted(result.examples)
    assert len(rows) > 15
    return rows, x[rows], np.stack([result.examples[row].numpy() for row in rows])


def unsimplified(monkeypatch, *given, **options):
    with monkeypatch.context() as patch:
        patch.setattr(shard_evaluator, "simplify", lambda *_: None)
        return feint.audit(*given, **options)


def fewest(slopes, margin, eps, norm="linf"):
    """The fewest values whose change, of size `eps`, takes `margin` off a linear function."""
    sizes = np.sort(np.abs(slopes))[::-1]
    reach = np.cumsum(sizes) if norm == "linf" else np.sqrt(np.cumsum(sizes**2))
    return int((eps * reach <= margin).sum()) + 1


@pytest.mark.parametrize(
    ("columns", "classes", "norm", "eps"),
    [(8, 2, "linf", 0.4), (12, 4, "linf", 0.4), (90, 3, "linf", 0.2), (8, 2, "l2", 1.0)],
)
def test_a_linear_classifier_has_the_fewest_columns(columns, classes, norm, eps, monkeypatch):
    x, scores = problem(columns, classes)
    model = LogisticRegression().fit(x, y := scores.argmax(1))
    options = {"eps": eps, "norm": norm, **QUICK}
    result = feint.audit(model, (x, y), **options)
    before = unsimplified(monkeypatch, model, (x, y), **options)
    assert result.fooled.equal(before.fooled)
    rows, start, points = fooled(result, x)
    assert (model.predict(points) != y[rows]).all()
    slopes, offsets = model.coef_, model.intercept_
    if classes == 2:
        slopes, offsets = np.vstack([0 * slopes, slopes]), np.append(0, offsets)
    for row, one, point in zip(rows, start, points, strict=True):
        ahead = slopes[y[row]] - slopes, offsets[y[row]] - offsets
        least = min(
            fewest(w, w @ one + b, eps, norm) for w, b in zip(*ahead, strict=True) if w.any()
        )
        assert (point != one).sum() == least


def test_a_regressor_has_the_fewest_columns_and_round_values():
    x, scores = problem(6, 1)
    x = x * 1000 * np.linspace(0.5, 1, len(x))[:, None]
    model = LinearRegression().fit(x, scores[:, 0])
    tolerance = 0.7 * 300 * np.abs(model.coef_).sum()
    result = feint.audit(model, x, eps=300, task="measure", tolerance=tolerance, **QUICK)
    _, start, points = fooled(result, x)
    assert (np.abs(model.predict(points) - model.predict(start)) > tolerance).all()
    assert ((points != start).sum(1) == fewest(model.coef_, tolerance, 300)).all()
    assert not (points[points != start] % 1).any()


def test_a_tree_keeps_no_needless_column_and_one_where_one_will_do(monkeypatch):
    x, scores = problem(4, 3, rows=200)
    model = DecisionTreeClassifier(max_depth=4, random_state=0).fit(x, y := scores.argmax(1))
    result = feint.audit(model, (x, y), eps=0.5, **QUICK)
    before = unsimplified(monkeypatch, model, (x, y), eps=0.5, **QUICK)
    assert result.fooled.equal(before.fooled)
    rows, start, points = fooled(result, x)
    assert (model.predict(points) == result.answers[rows].numpy()).all()
    splits = list(zip(model.tree_.feature, model.tree_.threshold, strict=True))
    for row, one, point in zip(rows, start, points, strict=True):
        moved = np.flatnonzero(point != one)
        undone = np.where(np.eye(4, dtype=bool)[moved], one, point)
        assert (model.predict(undone) == y[row]).all()
        cells = [
            np.where(np.arange(4) == at, cut + side, one)
            for (at, cut), side in itertools.product(splits, (-1e-6, 1e-6))
            if at >= 0 and abs(cut + side - one[at]) <= 0.5
        ]
        assert (len(moved) == 1) == (model.predict(np.stack(cells)) != y[row]).any()


def test_a_one_hot_group_is_one_column_and_every_trial_is_a_valid_row():
    random = np.random.default_rng(0)
    job = pd.get_dummies(pd.Series(random.choice(list("abcd"), 150)), prefix="job", dtype=float)
    table = job.assign(age=random.integers(20, 60, 150), pay=random.normal(size=150))

    def model(rows):
        rows = np.asarray(rows)
        assert (rows[:, :4].sum(1) == 1).all() and not (rows[:, 4] % 1).any()
        score = 3 * rows[:, 0] + (rows[:, 4] - 40) / 10 + rows[:, 5] - 1
        return np.stack([-score, score], 1)

    y = model(table).argmax(1)
    eps = {"age": 5, "pay": 0.5}
    result = feint.audit(model, table.assign(label=y), eps=eps, integer="age", **QUICK)
    rows, start, points = fooled(result, table.to_numpy(float))
    switched = start.copy()
    switched[:, :4] = np.eye(4)[(start[:, 0] == 1).astype(int)]
    enough = model(switched).argmax(1) != y[rows]
    moved = points != start
    assert enough.any() and ((moved[:, :4].any(1) + moved[:, 4:].sum(1))[enough] == 1).all()
    assert result.ranking[0].name == "job" and result.ranking[0].examples == moved[:, 0].sum()


@pytest.mark.parametrize(
    "options", [{"eps": "0.1,0.3,0.6"}, {"eps": 2, "norm": "l0"}, {"eps": 0.8, "target": 1}]
)
def test_no_example_of_a_float32_network_is_lost_or_grows_on_a_curve(options, monkeypatch):
    x, _ = problem(6, 3, rows=60)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
    with torch.no_grad():
        model[2].bias.zero_()
        y = model(torch.tensor(x).float()).argmax(1)
    table = pd.DataFrame(x, columns=list("abcdef")).assign(label=y.numpy())
    result = feint.audit(model, table, **options, **QUICK)
    before = unsimplified(monkeypatch, model, table, **options, **QUICK)
    assert result.fooled.equal(before.fooled)
    assert len(result.radii) == 1 or (result.sizes <= before.sizes).all()
    rows, start, points = fooled(result, x.astype(np.float32))
    assert result.threat.contains(torch.tensor(start), torch.tensor(points)).all()
    assert (model(torch.tensor(points)).argmax(1) != y[rows]).all()
    assert len(result.changes.edits.places) < len(before.changes.edits.places)


def test_a_wide_table_takes_few_calls_of_bounded_size(monkeypatch):
    x, scores = problem(500, 2, rows=100)
    model = LogisticRegression().fit(x, y := scores.argmax(1))
    sizes, simplify, judge = [], shard_evaluator.simplify, Runtime.judge

    def counted(*given):
        monkeypatch.setattr(Runtime, "judge", lambda s, x: sizes.append(x.numel()) or judge(s, x))
        simplify(*given)

    monkeypatch.setattr(shard_evaluator, "simplify", counted)
    assert feint.audit(model, (x, y), eps=0.5, **QUICK).fooled.sum() > 50
    assert len(sizes) < 40 and max(sizes) * 8 <= 2**24
