"""XGBoost, LightGBM and CatBoost, as objects and in their files, against their own predictions."""

import pickle
import sys

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from tree_models import TOWNS, assert_read, labels, numbers, people

import feint
from feint.models.functions import column_names, encoder_categories
from feint.models.load import load_model
from feint.models.trees import Unreadable
from feint.runs.fingerprints import of_model

XGB = {"n_estimators": 5, "max_depth": 3, "n_jobs": 1}
LGB = {"n_estimators": 5, "num_leaves": 8, "n_jobs": 1, "verbose": -1, "min_data_per_group": 5}
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


def check(model, x, given=None):
    """The trees and the module of `given`, a form of the fitted `model`, agree with that."""
    module = load_model(model if given is None else given).module
    classes = model.classes_ if len(getattr(model, "classes_", ())) else None
    assert_read(module.read_trees(), x, model.predict, classes)
    out, expected = module.function(x), model.predict(x)
    if classes is None:
        np.testing.assert_allclose(out, expected, rtol=1e-12)
    else:
        np.testing.assert_array_equal(classes[out.argmax(1)], expected.ravel())


def saved(model, path):
    getattr(model, "booster_", model).save_model(str(path))
    return path


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (xgboost.XGBClassifier(base_score=0.3, **XGB), 2),
        (xgboost.XGBClassifier(**XGB), 3),
        (xgboost.XGBClassifier(objective="multi:softmax", num_parallel_tree=2, **XGB), 3),
        (xgboost.XGBClassifier(multi_strategy="multi_output_tree", **XGB), 3),
        (xgboost.XGBClassifier(objective="binary:logitraw", **XGB), 2),
        (xgboost.XGBClassifier(objective="binary:hinge", **XGB), 2),
        (xgboost.XGBClassifier(booster="dart", rate_drop=0.5, **XGB), 2),
        (xgboost.XGBClassifier(tree_method="exact", gamma=3, **XGB), 2),
        (xgboost.XGBRFClassifier(**XGB), 2),
        (xgboost.XGBRegressor(**XGB), 0),
        (xgboost.XGBRegressor(objective="reg:logistic", **XGB), 0),
        (xgboost.XGBRegressor(objective="count:poisson", **XGB), 0),
        (xgboost.XGBRegressor(objective="reg:quantileerror", quantile_alpha=[0.1, 0.9], **XGB), 0),
        (lightgbm.LGBMClassifier(**LGB), 2),
        (lightgbm.LGBMClassifier(boosting_type="dart", **LGB), 3),
        (lightgbm.LGBMClassifier(objective="multiclassova", **LGB), 3),
        (lightgbm.LGBMClassifier(zero_as_missing=True, **LGB), 2),
        (lightgbm.LGBMClassifier(use_missing=False, **LGB), 2),
        (lightgbm.LGBMRegressor(boosting_type="rf", subsample=0.5, subsample_freq=1, **LGB), 0),
        (lightgbm.LGBMRegressor(objective="tweedie", **LGB), 0),
        (lightgbm.LGBMRegressor(objective="cross_entropy", **LGB), 0),
        (lightgbm.LGBMRegressor(reg_sqrt=True, **LGB), 0),
        (lightgbm.LGBMRegressor(min_child_samples=200, **LGB), 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_estimator_and_its_file(model, count, tmp_path):
    x, y = numbers(missing=True)
    model.fit(x, labels(y, count) if count else 1 / (1 + np.exp(-y)))
    check(model, x)
    check(model, x, saved(model, tmp_path / "model.json"))
    assert column_names(model) == []


@pytest.mark.parametrize("missing", [0, -2, 0.1])
def test_a_number_that_stands_for_a_missing_value(missing):
    x, y = numbers(missing=True)
    x[::4, 0], y[::4] = missing, 3
    check(xgboost.XGBRegressor(missing=missing, **XGB).fit(x, y), x)


@pytest.mark.parametrize("final", [xgboost.XGBRegressor(**XGB), lightgbm.LGBMRegressor(**LGB)])
def test_zeros_that_a_sparse_matrix_leaves_out(final):
    x, y = people()
    encoder = (OneHotEncoder(), ["town", "plan"])
    columns = make_column_transformer(encoder, remainder="passthrough", sparse_threshold=1)
    check(make_pipeline(columns, final).fit(x, y), x)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (xgboost.XGBRegressor(enable_categorical=True, max_cat_to_onehot=4, **XGB), "model.ubj"),
        (lightgbm.LGBMRegressor(**LGB), "model.txt"),
    ],
)
def test_pandas_categories(model, name, tmp_path):
    x, y = people()
    path = saved(model.fit(x, y), tmp_path / name)
    shuffled = x.assign(town=x["town"].cat.reorder_categories(TOWNS[::-1]))
    as_read = x.astype({"town": object, "plan": float})
    for given in (model, path):
        check(model, x, given)
        loaded = load_model(given)
        trees = loaded.module.read_trees()
        assert trees.ensemble.by_category.any()
        for rows in (shuffled, as_read, as_read.assign(plan=x["plan"].astype(str))):
            np.testing.assert_array_equal(loaded.module.function(rows), model.predict(x))
            np.testing.assert_array_equal(trees.features(rows), trees.features(x))
        known = encoder_categories(loaded.estimator)  # XGBoost may lose the end of the last name
        assert (known["town"][:4], known["plan"]) == (TOWNS[:4], [30, 10, 20])


def test_an_ordered_category_in_lightgbm():
    x, y = people()
    x["plan"] = x["plan"].cat.as_ordered()
    model = lightgbm.LGBMRegressor(**LGB).fit(x, y)
    check(model, x)
    assert sorted(encoder_categories(model)) == ["plan", "town"]
    assert np.flatnonzero(~load_model(model).module.read_trees().ordered).tolist() == [1, 5]


def test_categories_that_are_numbers_in_an_array():
    x, y = numbers()
    x[:, 3] = np.abs(x[:, 3])
    odd = x.copy()
    odd[:, 3] = np.resize([-1, -0.5, 0.5, 1.9, 40, 1e12, np.nan], len(x))
    kinds = {"feature_types": list("qqqc"), "enable_categorical": True}
    check(xgboost.XGBRegressor(**kinds, **XGB).fit(x, y), odd)
    check(lightgbm.LGBMRegressor(**LGB).fit(x, y, categorical_feature=[3]), odd)


def test_stopping_early_counts_as_its_library_says(tmp_path):
    (x, y), (other, _) = numbers(), numbers(seed=1)
    model = xgboost.XGBRegressor(early_stopping_rounds=2, **XGB)
    model.fit(x, y, eval_set=[(other, y)], verbose=False)
    booster = model.get_booster()
    assert model.best_iteration + 1 < booster.num_boosted_rounds()
    check(model, x)
    check(model, x, saved(model, tmp_path / "estimator.json"))
    for given in (booster, saved(booster, tmp_path / "booster.json")):
        assert_read(load_model(given).module.read_trees(), x, booster.inplace_predict)
    data, stop = lightgbm.Dataset(x, y), [lightgbm.early_stopping(2, verbose=False)]
    held = [data.create_valid(other, y)]
    booster = lightgbm.train(
        {"verbose": -1}, data, 9, held, callbacks=stop, keep_training_booster=True
    )
    assert booster.best_iteration < booster.current_iteration()
    check(booster, x)


def test_a_booster_of_raw_scores_changes_its_answer_at_zero():
    x, y = numbers()
    booster = xgboost.train({"objective": "binary:logitraw"}, xgboost.DMatrix(x, y > 0), 3)
    module = load_model(booster).module
    assert_read(module.read_trees(), x, lambda rows: booster.inplace_predict(rows) > 0, [0, 1])
    assert module(torch.tensor(x)).argmax(1).tolist() == list(booster.inplace_predict(x) > 0)


@pytest.mark.parametrize(
    "inner", [xgboost.XGBClassifier(**XGB), lightgbm.LGBMClassifier(sigmoid=2, **LGB)]
)
def test_a_threshold_of_its_own(inner):
    x, y = numbers()
    check(FixedThresholdClassifier(inner, threshold=0.6).fit(x, labels(y, 2)), x)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lightgbm.LGBMRegressor(linear_tree=True, **LGB), "without linear_tree"),
        (lightgbm.LGBMRegressor(objective="cross_entropy_lambda", **LGB), "its objective"),
        (xgboost.XGBRegressor(objective="binary:hinge", **XGB), "its objective"),
    ],
)
def test_trees_that_cannot_be_read_say_why(model, words):
    x, y = numbers()
    with pytest.raises(Unreadable, match=words):
        load_model(model.fit(x, labels(y, 2))).module.read_trees()


def test_a_linear_booster_has_no_trees(tmp_path):
    x, y = numbers()
    model = xgboost.XGBRegressor(booster="gblinear", n_estimators=2).fit(x, y)
    module = load_model(saved(model, tmp_path / "model.json")).module
    assert module.read_trees() is None
    np.testing.assert_array_equal(module.function(x), model.predict(x))


@pytest.mark.parametrize(
    ("kind", "count", "settings"),
    [
        ("Classifier", 2, {"nan_mode": "Max"}),
        ("Classifier", 3, {}),
        ("Regressor", 0, {}),
        ("Regressor", 0, {"loss_function": "Poisson"}),
    ],
)
def test_catboost(kind, count, settings, tmp_path):
    catboost = pytest.importorskip("catboost")
    x, y = numbers(missing=True)
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    model = getattr(catboost, f"CatBoost{kind}")(iterations=5, depth=3, **quiet, **settings)
    model.fit(x, np.array(["no", "yes", "maybe"])[labels(y, count)] if count else np.abs(y))
    check(model, x)
    check(model, x, path := saved(model, tmp_path / "model.cbm"))
    assert of_model(load_model(path)) == of_model(load_model(path))
    model.save_model(str(tmp_path / "model.json"), format="json")
    check(model, x, tmp_path / "model.json")
    if count == 2:
        model.set_probability_threshold(0.55)
        check(model, x)


MODELS = [
    (xgboost.XGBClassifier(**XGB), "model.json"),
    (xgboost.XGBClassifier(**XGB), "model.ubj"),
    (lightgbm.LGBMClassifier(**LGB), "model.txt"),
]


@pytest.mark.parametrize(("model", "name"), MODELS)
def test_a_fingerprint_changes_only_with_the_model(model, name, tmp_path):
    x, y = numbers()
    prints = []
    for target in (y > 0, y > 1):
        (tmp_path / "model.pkl").write_bytes(pickle.dumps(model.fit(x, target)))
        for path in (saved(model, tmp_path / name), tmp_path / "model.pkl"):
            fresh, used = load_model(path, trust=True), load_model(path, trust=True)
            used.module(torch.tensor(x)), used.module.read_trees()
            assert of_model(fresh) == of_model(used)
            prints.append(of_model(fresh)["weights"])
    assert len(set(prints)) == 4


@pytest.mark.parametrize(("model", "name"), MODELS[::2])
def test_a_file_needs_no_trust_and_its_run_is_verified(model, name, tmp_path):
    x, y = numbers(100)
    table = pd.DataFrame(x, columns=["age", "net income", "rate", "children"])
    path = saved(model.fit(table, y > 0), tmp_path / name)
    answers = np.where(model.predict(table), "refused", "approved")
    table.assign(label=answers).iloc[:12, ::-1].to_csv(tmp_path / "rows.csv", index=False)
    result = feint.audit(path, tmp_path / "rows.csv", eps=0.1, out=tmp_path / "run", effort="quick")
    assert result.clean_accuracy == 1
    assert feint.verify(tmp_path / "run", path, tmp_path / "rows.csv")


@pytest.mark.parametrize(("model", "name"), MODELS[::2])
def test_a_file_as_windows_saves_it_or_cut_short(model, name, tmp_path, monkeypatch):
    x, y = numbers()
    path = saved(model.fit(x, y > 0), tmp_path / name)
    text = path.read_text().replace('{"learner"', '{\n  "learner"')
    path.write_text(text, "utf-8-sig", newline="\r\n")
    check(model, x, path)
    path.write_text(text[: len(text) // 3])
    with pytest.raises(feint.FeintError, match=name):
        load_model(path)
    monkeypatch.setitem(sys.modules, type(model).__module__.partition(".")[0], None)
    with pytest.raises(feint.FeintError, match=r'pip install .*\[trees\]"'):
        load_model(path)


@pytest.mark.parametrize("name", ["m.json", "m.ubj"])
def test_a_file_that_an_older_xgboost_would_misread_is_refused(name, tmp_path, monkeypatch):
    pytest.importorskip("xgboost", minversion="3.1")
    x, y = numbers()
    path = saved(xgboost.XGBClassifier(**XGB).fit(x, y > 0), tmp_path / name)
    monkeypatch.setattr(xgboost, "__version__", "3.0.5")
    with pytest.raises(feint.FeintError, match="upgrade XGBoost"):
        load_model(path)
