"""A model's fingerprint follows what it has learnt, and nothing else."""

import copy
import pickle

import joblib
import numpy as np
import pytest
import torch
from quantised_models import quantised_module
from scipy import sparse
from sklearn import ensemble, linear_model, neighbors, neural_network, preprocessing, svm, tree
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.pipeline import make_pipeline

import feint
from feint.models.load import load_model
from feint.models.sklearn_state import parts
from feint.runs import fingerprints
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


def quantised(form, swapped=False):
    """A quantised layer. Swapping two of its weights changes none of its scales."""
    layer = torch.nn.Linear(3, 2, bias=False)
    row = [0.25, 0.5, -1] if swapped else [0.5, 0.25, -1]
    layer.weight.data = torch.tensor([row, [1, -1, 0.3]])
    return quantised_module(torch.nn.Sequential(layer).eval(), form, torch.eye(3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["dynamic module", "eager", "fx", "traced"])
def test_packed_weights_count(form):
    one, same, other = (weights(quantised(form, swapped)) for swapped in (False, False, True))
    assert one == same != other


@pytest.mark.filterwarnings("ignore")
def test_a_run_whose_fingerprint_lacks_packed_weights_verifies(tmp_path, monkeypatch):
    model, x = quantised("eager"), torch.rand(10, 3)
    with monkeypatch.context() as patch:
        patch.setattr(fingerprints, "packed_tensors", lambda _: ())
        feint.audit(model, x, eps=0.01, effort="quick", out=tmp_path)
    found = feint.verify(tmp_path, model, x)
    assert found and "packed int8" in " ".join(found.unchecked)
