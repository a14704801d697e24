"""scikit-learn's trees, as Feint reads them, against their own predictions."""

import numpy as np
import pytest
import torch
from sklearn import ensemble as sk
from sklearn import preprocessing as steps
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from tree_models import TOWNS, assert_read, labels, numbers, people

from feint.models.functions import encoder_categories
from feint.models.load import load_model
from feint.models.trees import Unreadable
from feint.models.trees.nodes import in_float32

FEW = {"n_estimators": 4, "random_state": 0}


def read(model):
    return load_model(model).module.read_trees()


def test_a_threshold_in_float32_is_the_last_float64_to_pass_it():
    largest = float(np.finfo(np.float32).max)
    cuts = np.array([0, 1e-45, -1e-45, 1, -1, 0.1, 1 + 2**-23, 2**24 + 1, largest, -largest / 2])
    for strict, passes in ((False, np.less_equal), (True, np.less)):
        last = in_float32(cuts, strict)
        with np.errstate(over="ignore"):
            assert passes(last.astype(np.float32), cuts).all()
            assert not passes(np.nextafter(last, np.inf).astype(np.float32), cuts).any()
    assert in_float32(np.inf) == np.inf


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    ("model", "missing"),
    [
        (DecisionTreeClassifier(random_state=0), True),
        (sk.RandomForestClassifier(**FEW), True),
        (sk.ExtraTreesClassifier(max_depth=5, class_weight="balanced", **FEW), False),
        (sk.BaggingClassifier(max_features=3, max_samples=8, **FEW), False),
        (sk.AdaBoostClassifier(DecisionTreeClassifier(max_depth=2), **FEW), False),
        (sk.GradientBoostingClassifier(**FEW), False),
        (sk.HistGradientBoostingClassifier(max_iter=4), True),
        (GridSearchCV(DecisionTreeClassifier(random_state=0), {"max_depth": [1, 4]}, cv=2), False),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_classifiers(model, missing, count):
    x, y = numbers(missing=missing)
    model.fit(x, np.array(["no", "yes", "maybe"])[labels(y, count)])
    margins = model.decision_function if "Gradient" in type(model).__name__ else None
    assert_read(read(model), x, model.predict, model.classes_, margins)
    answers = load_model(model).module(torch.tensor(x)).argmax(1)
    assert (model.classes_[answers] == model.predict(x)).all()


@pytest.mark.parametrize(
    ("model", "outputs"),
    [
        (DecisionTreeRegressor(max_depth=5), 1),
        (sk.RandomForestRegressor(max_depth=4, **FEW), 2),
        (sk.BaggingRegressor(DecisionTreeRegressor(max_depth=3), max_features=2, **FEW), 1),
        (sk.GradientBoostingRegressor(loss="huber", **FEW), 1),
        (sk.GradientBoostingRegressor(init="zero", **FEW), 1),
        (sk.HistGradientBoostingRegressor(loss="poisson", max_iter=4), 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_regressors(model, outputs):
    x, y = numbers()
    model.fit(x, np.abs(y) if outputs == 1 else np.stack([y, y**2], 1))
    assert_read(read(model), x, model.predict)


def test_a_score_of_zero_means_what_the_model_says():
    x, y = np.repeat([[0.0], [1], [2]], 2, 0), [0, 0, 0, 1, 1, 1]
    model = sk.GradientBoostingClassifier(n_estimators=1).fit(x, y)
    assert model.decision_function(x)[2] == 0
    assert_read(read(model), x, model.predict, model.classes_)
    assert load_model(model).module(torch.tensor(x)).argmax(1).tolist() == list(model.predict(x))


def test_trees_are_called_once_for_each_batch(monkeypatch):
    x, y = numbers()
    for model in (sk.RandomForestClassifier(**FEW), sk.HistGradientBoostingClassifier(max_iter=4)):
        expected = model.fit(x, y > 0).predict(x)
        monkeypatch.setattr(type(model), "predict", None)
        assert load_model(model).module(torch.tensor(x)).argmax(1).tolist() == expected.tolist()


def test_categories_in_histogram_boosting():
    x, y = people()
    model = sk.HistGradientBoostingClassifier(max_iter=5, categorical_features="from_dtype")
    trees = read(model.fit(x, labels(y, 3)))
    assert trees.ensemble.by_category.any()
    assert sorted(trees.sources[~trees.ordered]) == [1, 5]
    x["town"] = x["town"].cat.rename_categories({"Oslo": "Unheard of"})
    assert_read(trees, x, model.predict, model.classes_, model.decision_function)
    assert encoder_categories(model)["town"][:-1] == sorted(TOWNS)  # and NaN


@pytest.mark.parametrize(
    ("step", "ordered"),
    [
        (steps.StandardScaler(), True),
        (steps.MinMaxScaler(clip=True), True),
        (steps.QuantileTransformer(n_quantiles=9), True),
        (steps.KBinsDiscretizer(encode="ordinal", strategy="uniform"), True),
        (steps.KBinsDiscretizer(strategy="uniform"), False),
        (steps.FunctionTransformer(np.abs), False),
        (SimpleImputer(missing_values=0, add_indicator=True), False),
        (SelectKBest(k=2), True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_steps_that_keep_columns_apart(step, ordered):
    x, y = numbers()
    model = make_pipeline(step, DecisionTreeClassifier(max_depth=4)).fit(x, y > 0)
    trees = read(model)
    assert (trees.ordered == ordered).all()
    assert_read(trees, x, model.predict, model.classes_)
    for column in range(4):
        moved = trees.features(np.where(np.arange(4) == column, x[::-1], x)) != trees.features(x)
        assert set(trees.sources[moved.any(0)]) <= {column}


def test_a_column_transformer():
    x, y = people()
    x["empty"] = np.nan
    filled = make_pipeline(SimpleImputer(add_indicator=True), steps.RobustScaler())
    columns = make_column_transformer(
        (steps.OneHotEncoder(drop="first", max_categories=4), ["town"]),
        (filled, ["empty", "net income", "age"]),
        (steps.OrdinalEncoder(), ["plan"]),
        ("drop", ["rate"]),
        remainder="passthrough",
    )
    with pytest.warns(UserWarning, match="without any observed"):
        model = make_pipeline(columns, sk.RandomForestClassifier(max_depth=4, **FEW)).fit(x, y > 0)
        trees = read(model)
        assert_read(trees, x, model.predict, model.classes_)
    assert trees.sources.tolist() == [1, 1, 1, 2, 0, 6, 2, 0, 5, 4]
    assert np.flatnonzero(~trees.ordered).tolist() == [0, 1, 2, 8]


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize(
    ("inner", "threshold", "method"),
    [
        (sk.RandomForestClassifier(10, random_state=0), 0.3, "auto"),
        (sk.RandomForestClassifier(10, random_state=0), 0.1 + 0.2, "auto"),
        (sk.GradientBoostingClassifier(loss="exponential", **FEW), 0.6, "auto"),
        (sk.HistGradientBoostingClassifier(max_iter=4), 0.2, "decision_function"),
        (sk.HistGradientBoostingClassifier(max_iter=4), None, "auto"),
    ],
)
def test_a_threshold_of_its_own(inner, threshold, method, positive):
    from sklearn.metrics import f1_score, make_scorer

    x, y = numbers(80)
    inner = make_pipeline(steps.MaxAbsScaler(), inner)
    model = FixedThresholdClassifier(
        inner, threshold=threshold, pos_label=positive, response_method=method
    )
    if threshold is None:
        scoring = make_scorer(f1_score, pos_label=positive)
        model = TunedThresholdClassifierCV(inner, scoring=scoring, cv=2, thresholds=8)
    model.fit(x, labels(y, 2))
    assert_read(read(model), x, model.predict, model.classes_)


class Doubtful(sk.RandomForestClassifier):
    def predict(self, x):
        return self.predict_proba(x)[:, 1] > 0.9


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (make_pipeline(PCA(2), DecisionTreeClassifier()), "its PCA mixes the columns"),
        (make_pipeline(steps.Normalizer(), DecisionTreeClassifier()), "through its Normalizer"),
        (CalibratedClassifierCV(DecisionTreeClassifier(), cv=2), "CalibratedClassifierCV decides"),
        (sk.AdaBoostRegressor(**FEW), "AdaBoostRegressor decides"),
        (sk.GradientBoostingClassifier(init=LogisticRegression(), **FEW), "without init"),
        (FixedThresholdClassifier(sk.AdaBoostClassifier(**FEW), threshold=0.4), "no sum of trees"),
        (Doubtful(**FEW), "a Doubtful decides"),
    ],
)
def test_trees_that_cannot_be_read_say_why(model, words):
    x, y = numbers(60)
    with pytest.raises(Unreadable, match=f"{words}.*"):
        read(model.fit(x, y > 0))


def test_other_models_have_no_trees():
    x, y = numbers(60)
    assert read(LogisticRegression().fit(x, y > 0)) is None
    assert read(lambda rows: rows) is None
