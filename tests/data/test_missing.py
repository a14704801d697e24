"""Missing values and category types, from the table to the model and back."""

import itertools
from unicodedata import normalize

import numpy as np
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import feint

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
RNG, TOWNS = np.random.default_rng(0), ["Côte", "NA", "St Ives"]
FULL = pd.DataFrame(
    {"a": RNG.normal(size=60), "b": RNG.normal(5, 3, 60), "town": RNG.choice(TOWNS, 60)}
)
Y = (FULL.a + FULL.b / 3 + 0.5 * (FULL.town == "NA") > 1.8).to_numpy(int)
FRAME = FULL.mask((RNG.random((60, 3)) < 0.2) | (FULL.index == 0)[:, None])
X = FRAME[["a", "b"]].to_numpy()
QUICK = {"effort": "quick", "skip": "tampering"}


def fitted(final):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    words = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    steps = make_column_transformer((numbers, ["a", "b"]), (words, ["town"]))
    return make_pipeline(steps, final).fit(FRAME, Y)


LINEAR = fitted(LogisticRegression())


def robust_on_grid(model, a, b, points=2):
    steps = itertools.product(np.linspace(-a, a, points), np.linspace(-b, b, points), TOWNS)
    rows = pd.concat(
        FRAME.assign(a=FRAME.a + da, b=FRAME.b + db, town=FRAME.town.mask(FRAME.town.notna(), town))
        for da, db, town in steps
    )
    return (model.predict(rows).reshape(-1, len(Y)) == Y).all(0).tolist()


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.xlsx"])
def test_missing_values_stay_missing_through_a_stored_run(name, tmp_path):
    save = {"csv": "to_csv", "parquet": "to_parquet", "xlsx": "to_excel"}[name[2:]]
    getattr(FRAME.assign(label=Y), save)(data := tmp_path / name, index=False)
    result = feint.audit(LINEAR, data, eps="0.2sd", out=tmp_path / "run", **QUICK)
    assert result.proved.tolist() == robust_on_grid(LINEAR, *0.2 * np.nanstd(X, 0))
    assert result.robust.equal(result.proved) and result.sizes[result.fooled].max() <= 1
    examples = pd.read_csv(
        tmp_path / "run/examples.csv", index_col="index", keep_default_na=False, na_values=""
    )[FRAME.columns]
    assert examples.isna().any(axis=None)
    assert (examples.isna() == FRAME.loc[examples.index].isna()).all(axis=None)
    assert feint.verify(tmp_path / "run", LINEAR, data)
    again = feint.audit(LINEAR, data, eps="0.2sd", out=tmp_path / "run", **QUICK)
    assert again.robust.equal(result.robust)


def test_a_network_is_proved_behind_an_imputer():
    model = fitted(MLPClassifier((6,), solver="lbfgs", alpha=1, max_iter=60, random_state=0))
    result = feint.audit(model, (FRAME, Y), eps={"a": 0.2, "b": 0.5}, prove=True, **QUICK)
    assert result.proved.tolist() == robust_on_grid(model, 0.2, 0.5, 15)
    assert result.robust.equal(result.proved)


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", np.inf)])
def test_arrays_under_every_norm(norm, dual, closed):
    model = make_pipeline(SimpleImputer(), LogisticRegression()).fit(X, Y)
    lead = model.decision_function(X) * (2 * Y - 1)
    expected = lead > 0.4 * np.linalg.norm(model[-1].coef_ * ~np.isnan(X), dual, axis=1)
    given = (lambda x: model.predict_log_proba(np.asarray(x))) if closed else model
    result = feint.audit(given, (X, Y), eps=[0.2, 0.4], norm=norm, input_range="none", **QUICK)
    assert result.robust.tolist() == expected.tolist()
    for at, example in result.examples.items():
        assert example.isnan().tolist() == np.isnan(X[at]).tolist()


@pytest.mark.parametrize("knowledge", ["scores", "labels"])
def test_outside_attackers(knowledge):
    model = make_pipeline(SimpleImputer(), LogisticRegression()).fit(X, Y)
    result = feint.audit(model, (X, Y), eps=0.4, knowledge=knowledge, queries=200, **QUICK)
    assert result.robust.equal(feint.audit(model, (X, Y), eps=0.4, **QUICK).proved)
    with pytest.raises(feint.FeintError, match="cannot work with missing values"):
        feint.audit(model, (X, Y), eps=0.4, knowledge="transfer")


def test_a_value_that_the_model_does_not_take_is_named():
    steps = make_column_transformer((SimpleImputer(), ["a"]), (StandardScaler(), ["b"]))
    model = make_pipeline(steps, LogisticRegression()).fit(FULL[["a", "b"]], Y)
    frame = FRAME.assign(b=FULL.b.mask(FULL.index == 41))
    with pytest.raises(feint.FeintError, match="Row 41 has no value for b, and the model does not"):
        feint.audit(model, (frame, Y), eps=0.1)
    x = torch.rand(9, 4, generator=torch.Generator().manual_seed(0))
    for value, words in [
        (torch.nan, r"has a missing value \(NaN\)"),
        (torch.inf, "holds infinity"),
    ]:
        x[7, 2] = value
        with pytest.raises(feint.FeintError, match=f"Input 7 {words} in column 2"):
            feint.audit(torch.nn.Linear(4, 2), x, eps=0.1)


def booster(name):
    if name == "xgboost":
        return pytest.importorskip(name).XGBClassifier(
            n_estimators=4, enable_categorical=True, n_jobs=1
        )
    if name == "lightgbm":
        return pytest.importorskip(name).LGBMClassifier(
            n_estimators=8, min_child_samples=3, min_data_per_group=3, verbose=-1, n_jobs=1
        )
    return HistGradientBoostingClassifier(max_iter=8, min_samples_leaf=3)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "sklearn"])
def test_category_types_reach_the_model_from_a_csv_file(library, tmp_path):
    towns, zones = pd.CategoricalDtype(TOWNS[::-1]), pd.CategoricalDtype([30, 7, 12])
    frame = FRAME[["a", "town"]].assign(zone=np.resize([7, 12, 30, 7], 60))
    frame = frame.astype({"town": towns, "zone": zones})
    y = (FULL.a + (frame.zone == 12) - (frame.town == "NA") > 0).astype(int)
    model = booster(library).fit(frame, y)
    frame.assign(label=y).to_csv(tmp_path / "t.csv", index=False)
    right = []
    for town, zone in itertools.product(TOWNS, zones.categories):
        rows = frame.copy()
        rows.loc[frame.town.notna(), "town"], rows.loc[:, "zone"] = town, zone
        right.append(model.predict(rows) == y)
    result = feint.audit(model, tmp_path / "t.csv", eps=0.1, fixed="a", **QUICK)
    assert result.clean.tolist() == (model.predict(frame) == y).tolist()
    assert result.robust.tolist() == np.all(right, 0).tolist() != result.clean.tolist()


def test_words_are_matched_to_the_models_or_named(tmp_path):
    towns = pd.DataFrame({"town": ["St Ives", "Côte", "007", "ayr", "Ayr"] * 4})
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression(C=100))
    model.fit(towns, [0, 1, 2, 3, 4] * 4)
    rows = f"town,label\nST\u00a0 IVES.,0\n{normalize('NFD', 'côte')}\u200b,1\n7,2\nayr,3\nAyr,4\n"
    (file := tmp_path / "t.csv").write_text(rows, "utf-8")
    assert feint.audit(model, file, eps=0, fixed="town", **QUICK).clean_accuracy == 1
    file.write_text(rows + "AYR,4\n", "utf-8")
    with pytest.raises(feint.FeintError, match="'AYR' in row 7 of town could be"):
        feint.audit(model, file, eps=0)
    file.write_text(rows + "Ayr\n", "utf-8")
    with pytest.raises(feint.FeintError, match=r"Line 7 .* ends before the column label"):
        feint.audit(model, file, eps=0)


def test_a_spreadsheets_error_is_no_missing_value(tmp_path):
    frame = FRAME.assign(b=FRAME.b.astype(object).mask(FRAME.index == 4, "#DIV/0!"), label=Y)
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    with pytest.raises(feint.FeintError, match=r"Row 6 of .* has an error"):
        feint.audit(LINEAR, tmp_path / "t.xlsx", eps=0.1)
