"""Counts of columns, directions and ranges, against trying every corner."""

import itertools

import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import feint

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
RNG, JOBS = np.random.default_rng(0), ["job_a", "job_b", "job_c"]
FRAME = pd.DataFrame(
    {
        "age": RNG.integers(18, 31, 70),
        "debt": RNG.uniform(0, 900, 70),
        "score": RNG.normal(size=70),
        "town": RNG.choice(["Ayr", "Bath", "Cork"], 70),
        **dict(zip(JOBS, np.eye(3)[RNG.integers(0, 3, 70)].T, strict=True)),
    }
)
LEAD = FRAME.age / 12 - FRAME.debt / 900 + 2 * FRAME.score + (FRAME.town == "Bath") + FRAME.job_b
Y = LEAD.gt(LEAD.median()).to_numpy(int)
FRAME.loc[::9, "debt"] = np.nan
QUICK = {"effort": "quick", "skip": "tampering"}


def fitted(final):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    steps = make_column_transformer((OneHotEncoder(), ["town"]), remainder=numbers)
    return make_pipeline(steps, final).fit(FRAME, Y)


LINEAR = fitted(LogisticRegression(C=10))


def right_at(model, changes):
    """Whether each row is right after every one of these assignments."""
    rows = pd.concat(FRAME.assign(**change).mask(FRAME.isna()) for change in changes)
    return (model.predict(rows).reshape(-1, len(Y)) == Y).all(0).tolist()


@pytest.mark.parametrize("closed", [False, True])
def test_a_count_of_columns(closed, tmp_path):
    units = [
        [{"age": 40}, {"age": FRAME.age}],
        [{"debt": FRAME.debt.min()}, {"debt": FRAME.debt.max()}],
        [{"town": town} for town in FRAME.town.unique()],
        [dict(zip(JOBS, row, strict=True)) for row in np.eye(3)],
    ]
    model = (lambda rows: np.outer(LINEAR.decision_function(rows), [-1, 1])) if closed else LINEAR
    options = {"fixed": "score", "integer": "age", "input_range": "age=..40 up", **QUICK}
    result = feint.audit(model, (FRAME, Y), eps=[1, 2], norm="l0", out=tmp_path, **options)
    for count in (1, 2):
        picks = (
            p for some in itertools.combinations(units, count) for p in itertools.product(*some)
        )
        changes = [{name: v for part in pick for name, v in part.items()} for pick in picks]
        assert result.withstood(count).tolist() == right_at(LINEAR, [{}, *changes])
    assert closed or result.proved.equal(result.robust)
    examples = pd.read_csv(tmp_path / "examples.csv", index_col="index")[FRAME.columns]
    before = FRAME.loc[examples.index]
    changed = ~(examples.eq(before) | before.isna())
    changed["debt"] = (examples.debt - before.debt).abs() > 1e-9
    counts = changed[["age", "debt", "town"]].sum(axis=1) + changed[JOBS].any(axis=1)
    assert counts.tolist() == result.sizes[result.fooled].tolist()
    assert (examples[JOBS].sum(axis=1) == 1).all() and (examples.age >= before.age).all()
    assert examples.age.dtype.kind == "i" and np.allclose(examples.score, before.score)
    assert closed or feint.verify(tmp_path, model, (FRAME, Y))


def corners(age, debt, score, points=2):
    for a, d, s in itertools.product(*(np.linspace(*ends, points) for ends in (age, debt, score))):
        debts = (FRAME.debt + d).clip(lower=0)
        yield {"age": (FRAME.age + a).clip(upper=30), "debt": debts, "score": FRAME.score + s}


BOUNDED = {"fixed": ["town", *JOBS], "input_range": {"age": (18, 30), "debt": "0.."}, **QUICK}


@pytest.mark.parametrize(
    "eps",
    ["age=+5,debt=-2sd,score=-0.05..+0.2", {"age": (0, 5), "debt": "-2sd", "*": (-0.05, 0.2)}],
)
def test_directions_and_ranges(eps, tmp_path):
    result = feint.audit(LINEAR, (FRAME, Y), eps=eps, out=tmp_path, **BOUNDED)
    ends = (0, 5), (-2 * FRAME.debt.std(ddof=0), 0), (-0.05, 0.2)
    assert result.proved.tolist() == result.robust.tolist() == right_at(LINEAR, corners(*ends))
    assert "age may rise by 5, between 18 and 30" in result.threat.describe()
    assert feint.verify(tmp_path, LINEAR, (FRAME, Y))


def test_the_prover_keeps_to_them():
    model = fitted(MLPClassifier((5,), solver="lbfgs", alpha=1, max_iter=60, random_state=0))
    result = feint.audit(model, (FRAME, Y), eps="age=+5,debt=-400,score=0.1", prove=True, **BOUNDED)
    expected = right_at(model, corners((0, 5), (-400, 0), (-0.1, 0.1), 5))
    assert result.proved.tolist() == result.robust.tolist() == expected


def test_a_curve_keeps_to_them():
    options = BOUNDED | {"input_range": "age=18..30 up,debt=0..,score=down"}
    result = feint.audit(LINEAR, (FRAME, Y), eps="0.1sd,0.5sd", **options)
    for radius in (0.1, 0.5):
        age, debt, score = radius * FRAME[["age", "debt", "score"]].std(ddof=0)
        expected = right_at(LINEAR, corners((0, age), (-debt, debt), (-score, 0)))
        assert result.withstood(radius).tolist() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": "age=2..5,*=1"}, "no fall and rise"),
        ({"eps": {"age": -2, "*": 1}}, "is negative"),
        ({"eps": "town=+1,*=1"}, "town is a category"),
        ({"input_range": "town=up"}, "town is a category"),
        ({"input_range": "age=20..100"}, "has 1[89] for age, outside its --range"),
        ({"input_range": "age=18-100"}, "is no range"),
        ({"input_range": "age=up,Age=0.."}, "age twice"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(feint.FeintError, match=message):
        feint.audit(LINEAR, (FRAME, Y), **{"eps": 1, **options})
