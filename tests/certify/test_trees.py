"""Tree ensembles of every kind, row by row against their own answers in every cell."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn import ensemble as sk
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from tree_cells import EIGHTHS, Cells, assert_exact, audit, audited, classes, training

import feint
from feint.certify.trees import decider

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")
FEW = {"n_estimators": 8, "max_depth": 3, "random_state": 0}
RANGE = {"input_range": (0, 3)}
WITH_MISSING = np.r_[EIGHTHS, np.nan]


def xgboost(kind="Classifier", **more):
    return getattr(pytest.importorskip("xgboost"), "XGB" + kind)(**FEW, n_jobs=1, **more)


def lightgbm(kind="Classifier", **more):
    small = {"min_child_samples": 3, "min_data_in_bin": 1, "learning_rate": 0.4, "verbose": -1}
    return getattr(pytest.importorskip("lightgbm"), "LGBM" + kind)(**FEW, **small, n_jobs=1, **more)


def catboost():
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return pytest.importorskip("catboost").CatBoostClassifier(**FEW, **quiet, learning_rate=0.5)


def histogram(kind=sk.HistGradientBoostingClassifier, **more):
    return kind(max_iter=8, max_depth=3, min_samples_leaf=3, learning_rate=0.4, **more)


KINDS = {
    "tree": lambda: DecisionTreeClassifier(max_depth=5, random_state=0),
    "forest": lambda: sk.RandomForestClassifier(**FEW),
    "votes that tie": lambda: sk.RandomForestClassifier(6, random_state=0),
    "extra trees": lambda: sk.ExtraTreesClassifier(3, max_depth=3, random_state=0),
    "bagging": lambda: sk.BaggingClassifier(
        n_estimators=6, max_samples=30, max_features=2, random_state=0
    ),
    "adaboost": lambda: sk.AdaBoostClassifier(n_estimators=10, random_state=0),
    "boosting": lambda: sk.GradientBoostingClassifier(**FEW, learning_rate=0.4),
    "histogram": histogram,
    "scaled": lambda: make_pipeline(StandardScaler(), MinMaxScaler(), KINDS["boosting"]()),
    "xgboost": xgboost,
    "lightgbm": lightgbm,
    "catboost": catboost,
}


def fitted(kind, count, seed=0):
    x, quantity = training(seed)
    return KINDS[kind]().fit(x, classes(quantity, count))


def axes_of(model):
    """Extra trees draw their thresholds anywhere."""
    if not isinstance(model, sk.ExtraTreesClassifier):
        return (EIGHTHS,) * 3
    trees = [one.tree_ for one in model.estimators_]
    cuts = [np.concatenate([t.threshold[t.feature == at] for t in trees]) for at in range(3)]
    return [np.unique(np.r_[EIGHTHS, one + 1e-6]) for one in cuts]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_classifier(kind, count):
    model, x = fitted(kind, count), audited()
    cells, y = Cells(model.predict, axes_of(model)), model.predict(x).ravel()
    result = audit(model, (x, y), eps=0.5, **RANGE)
    assert_exact(result, cells.hold(x, y, 0.5))
    for row, point in result.examples.items():
        assert model.predict(point.numpy()[None]) != y[row]
        one_will_do = (cells.around(x[row], 0.5, most=1) != y[row]).any()
        assert ((point.numpy() != x[row]).sum() == 1) == one_will_do


def ahead_of(probabilities, label):
    """How many classes rank above this one."""
    return (np.argsort(-probabilities, 1, stable=True) == label).argmax(1)


@settings(max_examples=50, suppress_health_check=list(HealthCheck))
@given(
    kind=st.sampled_from(["votes that tie", "forest", "histogram", "adaboost"]),
    seed=st.integers(0, 1000),
    goal=st.sampled_from(
        [(2, None, 1), (2, 1, 1), (4, None, 1), (4, None, 2), (4, 1, 1), (4, 2, 2)]
    ),
    threat=st.sampled_from([("linf", 0.25), ("linf", 0.75), ("l0", 1), ("l0", 2)]),
    relaxed=st.booleans(),
)
def test_goals_and_norms_with_and_without_the_relaxation(kind, seed, goal, threat, relaxed):
    (count, target, k), (norm, eps) = goal, threat
    model, x = fitted(kind, count, seed), audited(seed, 12)
    cells, y = Cells(model.predict_proba), model.predict(x)
    with pytest.MonkeyPatch.context() as patch:
        if not relaxed:
            patch.setattr(decider, "_ROUNDS", ())
        if seed % 2:
            patch.setattr(decider, "_SETS_FOR_A_BRANCH", 0)
        if (y == target).all():
            return
        result = audit(model, (x, y), eps=eps, norm=norm, target=target, top_k=k, **RANGE)
    for row, own in enumerate(y):
        found = cells.around(x[row], **{"most" if norm == "l0" else "down": eps})
        if target is None:
            assert result.robust[row] == (ahead_of(found, own) < k).all()
        else:
            assert result.robust[row] == (own == target or (ahead_of(found, target) >= k).all())
    assert result.proved.equal(result.robust)


@pytest.mark.parametrize("threshold", [0.5, 1 / 3, 0.7])
@pytest.mark.parametrize("positive", [0, 1])
def test_a_threshold_on_votes(threshold, positive):
    (x, quantity), rows = training(), audited()
    model = FixedThresholdClassifier(
        KINDS["votes that tie"](), threshold=threshold, pos_label=positive
    ).fit(x, classes(quantity, 2))
    y = model.predict(rows)
    assert_exact(audit(model, (rows, y), eps=0.5, **RANGE), Cells(model.predict).hold(rows, y, 0.5))


@pytest.mark.parametrize(
    ("make", "shape", "tolerance"),
    [
        (lambda: sk.RandomForestRegressor(**FEW), lambda q: q, 0.7),
        (lambda: sk.RandomForestRegressor(**FEW), lambda q: np.c_[q, -(q**2) / 4] / 1e5, 7e-6),
        (lambda: histogram(sk.HistGradientBoostingRegressor, loss="poisson"), np.exp, 3),
        (lambda: xgboost("Regressor"), lambda q: q + 1000, 1),
        (lambda: xgboost("Regressor", objective="reg:logistic"), lambda q: q > 0, 0.3),
        (lambda: lightgbm("Regressor", objective="gamma"), np.exp, 3),
    ],
)
def test_a_tolerance(make, shape, tolerance):
    (x, quantity), rows = training(), audited()
    model = make().fit(x, shape(quantity).astype(float))
    cells = Cells(model.predict)
    moves = [
        np.abs(cells.around(row, 0.5) - own).max()
        for row, own in zip(rows, model.predict(rows), strict=True)
    ]
    result = audit(model, rows, eps=0.5, tolerance=tolerance, **RANGE)
    assert_exact(result, np.array(moves) <= tolerance)


@pytest.mark.parametrize(("kind", "name"), [("xgboost", "m.json"), ("lightgbm", "m.txt")])
def test_a_library_s_own_file(kind, name, tmp_path):
    model, x = fitted(kind, 3), audited()
    getattr(model, "booster_", model).save_model(tmp_path / name)
    y = model.predict(x)
    result = audit(tmp_path / name, (x, y), eps=0.5, **RANGE)
    assert_exact(result, Cells(model.predict).hold(x, y, 0.5))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("kind", ["votes that tie", "scaled"])
def test_an_onnx_file(kind, count, tmp_path):
    x, runtime = audited().astype(np.float32), pytest.importorskip("onnxruntime")
    content = pytest.importorskip("skl2onnx").to_onnx(fitted(kind, count), x).SerializeToString()
    (tmp_path / "m.onnx").write_bytes(content)
    session = runtime.InferenceSession(content)

    def predict(rows):
        return session.run([session.get_outputs()[0].name], {"X": rows.astype(np.float32)})[0]

    result = audit(tmp_path / "m.onnx", (x, y := predict(x)), eps=0.5, **RANGE)
    assert_exact(result, Cells(predict).hold(x, y, 0.5))


@pytest.mark.parametrize(
    "make",
    [
        KINDS["forest"],
        histogram,
        xgboost,
        lambda: xgboost(missing=1.5),
        lambda: lightgbm(zero_as_missing=True),
        lambda: make_pipeline(SimpleImputer(add_indicator=True), KINDS["boosting"]()),
    ],
)
def test_missing_values_stay_missing(make):
    (x, quantity), rows, model = training(), audited(), make()
    if getattr(model, "missing", 0) != 1.5:
        x[::4, 0] = x[::5, 1] = np.nan
    rows[::3, 0] = rows[2::5, 1] = np.nan
    model.fit(x, classes(quantity, 2))
    cells, y = Cells(model.predict, [WITH_MISSING] * 3), model.predict(rows)
    assert_exact(audit(model, (rows, y), eps=0.5, **RANGE), cells.hold(rows, y, 0.5))
    result = audit(model, (rows, y), eps=1, norm="l0", **RANGE)
    assert result.proved.tolist() == result.robust.tolist() == cells.hold(rows, y, most=1)


TOWNS, JOBS = np.array(["Ayr", "Bath", "Cork", "Deal"]), ["job_a", "job_b", "job_c"]


def table(codes):
    """From rows of a pay, an age, the number of a town and that of a job."""
    town = pd.Categorical(TOWNS[codes[:, 2].astype(int)], TOWNS)
    jobs = dict(zip(JOBS, np.eye(3)[codes[:, 3].astype(int)].T, strict=True))
    return pd.DataFrame({"pay": codes[:, 0], "age": codes[:, 1], "town": town, **jobs})


def encoded(encoder, final):
    return make_pipeline(
        make_column_transformer((encoder, ["town"]), remainder="passthrough"), final
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: encoded(OneHotEncoder(), KINDS["votes that tie"]()),
        lambda: encoded(OrdinalEncoder(), KINDS["forest"]()),
        histogram,
        lambda: xgboost(enable_categorical=True, max_cat_to_onehot=1),
        lambda: lightgbm(min_data_per_group=1, cat_smooth=1),
    ],
)
def test_a_table_of_every_kind_of_column(make):
    random = np.random.default_rng(0)
    codes = random.integers(0, [7, 8, 4, 3], (300, 4)) / [2, 1, 1, 1]
    lead = 2 * codes[:, 0] + codes[:, 1] / 2 + codes[:, 2] % 2 + (codes[:, 3] == 1)
    codes[::7, 0] = np.nan
    model = make().fit(table(codes), classes(lead + random.normal(0, 0.5, 300), 2))
    axes = WITH_MISSING, np.arange(8.0), np.arange(4.0), np.arange(3.0)
    cells, rows = Cells(lambda grid: model.predict(table(grid)), axes), codes[:60]
    data = table(rows), (y := model.predict(table(rows)))
    kinds = {"integer": "age", "input_range": {"pay": (0, 3), "age": (0, 7)}}

    result = audit(model, data, eps={"pay": 0.25, "age": 1.5}, **kinds)
    assert_exact(result, cells.hold(rows, y, [0.25, 1, 9, 9]))

    # A row whose job is the fixed one keeps it, and no other row gets it.
    result = audit(model, data, eps="pay=-0.5,age=+2", fixed=["town", "job_a"], **kinds)
    robust = [
        cells.hold([row], [own], [0.5, 0, 0, max(row[3] - 1, 0)], [0, 2, 0, 9 * row[3]])[0]
        for row, own in zip(rows, y, strict=True)
    ]
    assert_exact(result, robust)

    result = audit(model, data, eps=[1, 2], norm="l0", fixed="pay", **kinds)
    for most in (1, 2):
        robust = cells.hold(rows, y, [0, 9, 9, 9], most=most)
        assert result.withstood(most).tolist() == result.proved_at(most).tolist() == robust


def test_a_mask():
    model, x = fitted("boosting", 2), audited()
    result = audit(model, (x, y := model.predict(x)), eps=0.75, mask=np.array([1, 0, 1]), **RANGE)
    assert_exact(result, Cells(model.predict).hold(x, y, [0.75, 0, 0.75]))


@pytest.mark.parametrize("norm", ["linf", "l0"])
def test_trees_that_are_single_leaves(norm):
    x, quantity = training()
    model = sk.RandomForestRegressor(3, min_samples_split=1000).fit(x, quantity)
    assert audit(model, audited(), eps=1, norm=norm, tolerance=0.1).proved.all()


@pytest.mark.parametrize("eps", [None, [0, 0.25, 0.5, 1]])
@pytest.mark.parametrize("kind", ["votes that tie", "lightgbm"])
def test_a_curve_is_exact_at_each_radius_and_verifies(kind, eps, tmp_path):
    model, x = fitted(kind, 3), audited()
    y = model.predict(x)
    result = audit(model, (x, y), eps=eps, out=tmp_path, **RANGE)
    assert len(result.radii) > 3 and not result.unsettled.any() and not result.doubts
    for radius in result.radii:
        ends = np.unique(np.r_[EIGHTHS, x.ravel() - radius, x.ravel() + radius].clip(0, 3))
        robust = Cells(model.predict, [ends] * 3).hold(x, y, radius)
        assert result.withstood(radius).tolist() == result.proved_at(radius).tolist() == robust
    assert feint.verify(tmp_path, model, (x, y))


@pytest.mark.parametrize("eps", [None, [1, 2]])
def test_an_example_whose_size_rounds_to_a_radius_that_is_proved(eps, tmp_path):
    """From -1, the first number past 0 is 1 away, as far as a float can tell."""
    x, y = np.array([[-1.0], [-1], [1], [-3]]), np.array([0, 0, 1, 0])
    model = DecisionTreeClassifier().fit(x, y)
    result = audit(model, (x, y), eps=eps, out=tmp_path)
    assert result.withstood(1).tolist() == [True, True, False, True]
    assert (result.proved_radii < result.sizes).all() and feint.verify(tmp_path, model, (x, y))
