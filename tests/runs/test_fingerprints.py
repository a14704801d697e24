"""An estimator's fingerprint follows what it has learnt, and nothing else."""

import copy
import pickle

import joblib
import numpy as np
import pytest
from scipy import sparse
from sklearn import ensemble, linear_model, neighbors, neural_network, preprocessing, svm, tree
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.pipeline import make_pipeline

from feint.models.load import load_model
from feint.models.sklearn_state import parts
from feint.runs.fingerprints import digest, of_model

X = np.random.default_rng(0).integers(5, size=(80, 3)).astype(float)
Y = (X[:, 0] > X[:, 1]).astype(int)
ESTIMATORS = [
    tree.DecisionTreeClassifier(random_state=0),
    ensemble.RandomForestClassifier(3, random_state=np.random.RandomState(0)),
    ensemble.GradientBoostingClassifier(n_estimators=3),
    ensemble.HistGradientBoostingClassifier(max_iter=3),
    ensemble.AdaBoostClassifier(n_estimators=3),
    neighbors.KNeighborsClassifier(algorithm="kd_tree"),
    neural_network.MLPClassifier(4, tol=1),
    CalibratedClassifierCV(svm.SVC(), method="isotonic", cv=2),
    make_pipeline(preprocessing.OneHotEncoder(), svm.SVC()),
    make_pipeline(preprocessing.FunctionTransformer(np.log1p), linear_model.LogisticRegression()),
]


def weights(model):
    return of_model(load_model(model, trust=True))["weights"]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda one: type(one).__name__)
def test_every_form_of_an_estimator_has_one_fingerprint(estimator, tmp_path):
    model = clone(estimator).fit(X, Y)
    prints = {weights(model)}
    model.predict(X)
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(model))
    joblib.dump(model, tmp_path / "m.joblib", compress=1)
    pytest.importorskip("skops.io").dump(model, tmp_path / "m.skops")
    prints |= {weights(one) for one in (model, copy.deepcopy(model), *tmp_path.iterdir())}
    assert len(prints) == 1
    assert weights(clone(estimator).fit(X, 1 - Y)) not in prints


def test_padding_plays_no_part_and_every_field_does():
    kind = np.dtype([("leaf", "u1"), ("threshold", "f8")], align=True)
    one, other = (np.full(32, fill, "u1").view(kind) for fill in (0, 255))
    other[["leaf", "threshold"]] = one[["leaf", "threshold"]]
    assert one.tobytes() != other.tobytes() and str([*parts(one)]) == str([*parts(other)])
    other["threshold"][1] = 1
    assert str([*parts(one)]) != str([*parts(other)])
    assert str([*parts(sparse.csr_array(X))]) == str([*parts(sparse.csc_array(X))])


def test_an_estimator_inside_a_function_counts():
    model = tree.DecisionTreeClassifier().fit(X, Y)
    forms = model.predict_proba, lambda x: model.predict_proba(x)
    before = [weights(form) for form in forms]
    model.tree_.threshold[0] += 1e-9
    assert all(weights(form) != old for form, old in zip(forms, before, strict=True))


def test_format_1_keeps_its_fingerprint():
    model = linear_model.LogisticRegression().fit(X, Y)
    loaded, state = load_model(model), joblib.hash(pickle.loads(pickle.dumps(model)), "sha1")
    assert of_model(loaded, 1)["weights"] == digest([state]) != of_model(loaded)["weights"]
