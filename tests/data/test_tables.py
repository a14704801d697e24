from unicodedata import normalize

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import feint
from feint.data.readers.sheets import as_numbers
from feint.threats.tabular import Columns

pd = pytest.importorskip("pandas")
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "age": RNG.integers(18, 90, 80),
        "income": RNG.normal(40_000, 9_000, 80).round(2),
        "town": RNG.choice(["Ayr", "Bath", "Côte"], 80),
    }
)
SCORE = FRAME.age / 20 + FRAME.income / 9_000 + 0.5 * (FRAME.town == "Bath")
FRAME["repaid"] = np.where(SCORE.gt(SCORE.median()), "yes", "no")
ENCODE = make_column_transformer((StandardScaler(), ["age", "income"]), (OneHotEncoder(), ["town"]))
MODEL = make_pipeline(ENCODE, LogisticRegression()).fit(FRAME.iloc[:, :3], FRAME.repaid)


def brute_force(age, income, towns):
    """A linear model's worst case is at a corner."""
    corners = [
        FRAME.assign(age=FRAME.age + a, income=FRAME.income + i, town=town)
        for a in (-age, age)
        for i in (-income, income)
        for town in towns
    ]
    return np.all([MODEL.predict(corner) == FRAME.repaid for corner in corners], 0).tolist()


def audit(data, **options):
    return feint.audit(MODEL, data, **{"label": "repaid", "effort": "quick", **options})


def test_a_town_that_only_the_model_knows_is_tried():
    rows = FRAME.town != "Bath"
    result = audit(FRAME[rows], eps="0.1sd")
    spread = 0.1 * FRAME[rows][["age", "income"]].std(ddof=0)
    expected, without = (
        np.array(brute_force(*spread, towns))[rows].tolist()
        for towns in (["Ayr", "Bath", "Côte"], ["Ayr", "Côte"])
    )
    assert result.robust.tolist() == expected != without


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("classes", [2, 4])
def test_many_categories_reach_a_linear_models_worst_case(classes, one_hot, tmp_path):
    rng, count = np.random.default_rng(1), 6 if one_hot else 25
    codes, x = rng.permuted(np.arange(200).reshape(2, 100) % count, axis=1), rng.normal(size=100)
    slope, effects = 4 * rng.normal(size=classes), 0.3 * rng.normal(size=(2, count, classes))
    y = (x[:, None] * slope + effects[0, codes[0]] + effects[1, codes[1]]).argmax(1)
    words = {name: [f"v{code}" for code in row] for name, row in zip("pq", codes, strict=True)}
    frame = pd.DataFrame({"x": x, **words})
    frame = pd.get_dummies(frame) if one_hot else frame
    frame.assign(label=y).to_csv(tmp_path / "t.csv", index=False)

    def model(rows):
        if one_hot:
            rows = np.asarray(rows)
            return rows[:, :1] * slope + rows[:, 1:] @ effects.reshape(-1, classes)
        p, q = (rows[name].str[1:].astype(int) for name in "pq")
        return rows[["x"]].to_numpy() * slope + effects[0, p] + effects[1, q]

    kinds = {"categorical": list(frame.columns[1:])} if one_hot else {}
    result = feint.audit(model, tmp_path / "t.csv", eps=0.1, out=tmp_path / "run", **kinds)
    leads = slope[y, None] - slope
    worst = x[:, None] * leads - 0.1 * abs(leads)
    worst += (effects[:, :, y, None] - effects[:, :, None]).min(1).sum(0)
    assert result.robust.tolist() == (worst >= 0).all(1).tolist() and result.verdict == "measured"
    assert feint.verify(tmp_path / "run", model, tmp_path / "t.csv")
    assert not one_hot or all(row[1:].sum() == 2 for row in result.examples.values())


def test_a_column_of_names_does_not_make_the_cost_quadratic():
    def model(rows):
        return np.stack([rows.x, -rows.x], 1)

    def cost(count):
        frame = pd.DataFrame({"x": 1.0 + np.arange(count), "name": [f"n{n}" for n in range(count)]})
        frame["x"] *= np.where(np.arange(count) % 2, -1, 1)
        data = frame, np.arange(count) % 2
        return feint.audit(model, data, eps=0.1, limit=30, effort="quick").cost.passes

    assert cost(4000) < 1.5 * cost(400)


def test_columns_stay_valid_and_examples_are_in_the_users_units(tmp_path):
    result = audit(FRAME, eps="age=2.5, *=0.2sd", integer="age", out=tmp_path)
    income = 0.2 * FRAME.income.std(ddof=0)
    assert result.robust.tolist() == brute_force(2, income, ["Ayr", "Bath", "Côte"])
    assert result.verdict == "measured"
    examples = pd.read_csv(tmp_path / "examples.csv", index_col="index", encoding="utf-8-sig")
    before = FRAME.loc[examples.index]
    assert len(examples) == result.fooled.sum() > 5 and examples.age.dtype.kind == "i"
    assert (examples.age - before.age).abs().max() <= 2
    assert (examples.income - before.income).abs().max() <= income + 1e-9
    assert (MODEL.predict(examples) == examples.fooled_into).all()
    assert (examples.fooled_into != before.repaid).all()


def titled(frame, path):
    path.write_text("Loans, 2026\n\n" + frame.to_csv(index=False) + ",,,\n", "utf-8")


SAVERS = {
    "plain.csv": lambda f, p: f.to_csv(p, index=False),
    "indexed.tsv": lambda f, p: f.to_csv(p, sep="\t"),
    "european.CSV": lambda f, p: f.to_csv(
        p, sep=";", decimal=",", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "reordered.csv": lambda f, p: (
        f[f.columns[::-1]].rename(columns=str.upper).to_csv(p, index=False)
    ),
    "grouped.csv": lambda f, p: f.assign(income=f.income.map("{:,.2f}".format)).to_csv(
        p, index=False
    ),
    "titled.csv": titled,
    "book.xlsx": lambda f, p: f.to_excel(p, index=False, startrow=1, startcol=1),
    "table.parquet": lambda f, p: f.to_parquet(p),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_way_to_save_it_gives_the_same_answer(name, tmp_path):
    if name.endswith("xlsx"):
        pytest.importorskip("openpyxl")
    SAVERS[name](FRAME, tmp_path / name)
    result = audit(tmp_path / name, eps={"age": 3, "income": 1000}, fixed=["town"])
    assert result.robust.tolist() == brute_force(3, 1000, [FRAME.town])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"label": None}, "repaid might hold the labels"),
        ({}, {"label": "paid"}, "not a column"),
        ({}, {"eps": "age=1"}, "no radius for income"),
        ({}, {"integer": "income"}, "fractions"),
        ({}, {"norm": "l2"}, "linf"),
        ({"age": ""}, {}, "Row 5 has no value for age"),
        ({"income": "-inf"}, {}, "Row 5 has an infinite value for income"),
        ({"age": "1e999"}, {}, "Row 5 has an infinite value for age"),
        ({"income": "£40k"}, {}, "row 5 of income is not a plain number"),
        ({"age": "1,234"}, {}, "decimal comma or a thousands separator"),
        ({"repaid": "maybe"}, {}, "maybe does not name"),
    ],
)
def test_bad_tables(change, options, message, tmp_path):
    frame = FRAME.astype(object)
    for column, value in change.items():
        frame.loc[3, column] = value
    frame.to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(feint.FeintError, match=message):
        audit(tmp_path / "t.csv", **{"eps": 1, **options})


def test_a_tree_against_a_grid():
    x = RNG.integers(0, 30, (150, 2)).astype(float)
    y = ((x[:, 0] // 8 + x[:, 1] // 11) % 2).astype(int)
    tree = DecisionTreeClassifier(random_state=0).fit(x, y)
    steps = np.linspace(-2.2, 2.2, 23)
    exact = np.all([tree.predict(x + np.array([a, b])) == y for a in steps for b in steps], 0)
    assert feint.audit(tree, (x, y), eps=2.2).robust.tolist() == exact.tolist()


@given(seed=st.integers(0, 2**31), radius=st.floats(0, 5), scale=st.sampled_from([0.1, 30]))
def test_the_column_threat_keeps_rows_valid(seed, radius, scale):
    radii = {"free": radius, "whole": radius, "kind": 7.0, "fixed": 0.0}
    threat = Columns(1.0, -99, 99, radii, (1,), {2: (0.0, 2.5, 7.0)})
    generator = torch.Generator().manual_seed(seed)
    x = torch.tensor([[0.3, 4, 2.5, 1.1], [-7.7, -2, 7, 0]])
    moved = x + scale * torch.randn(x.shape, generator=generator)
    for candidate in (threat.projection(x)(moved), threat.sample(x, generator)):
        point = threat.round_inside(x, candidate)
        assert threat.contains(x, point).all()
        assert (point.double() - x.double())[:, :2].abs().max() <= radius
        assert not (point[:, 1] % 1).any() and torch.equal(point[:, 3], x[:, 3])
        assert set(point[:, 2].tolist()) <= {0, 2.5, 7}
    assert not threat.contains(x, x + torch.tensor([0, 0, 0.1, 0])).any()


@pytest.mark.parametrize("cells", [["1.234,5", "7"], ["1,234.5", "7"], ["1\u00a0234,5", "7,0"]])
def test_separators_of_thousands(cells):
    assert as_numbers(pd.Series(cells, dtype=object)).tolist() == [1234.5, 7]


def test_an_estimator_is_judged_by_its_predict():
    x = RNG.normal(size=(80, 2))
    y = (x[:, 0] > 0).astype(int)
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.9).fit(x, y)
    corners = [x + np.array([a, b]) for a in (-0.2, 0.2) for b in (-0.2, 0.2)]
    exact = np.all([model.predict(corner) == y for corner in corners], 0)
    assert feint.audit(model, (x, y), eps=0.2, effort="quick").robust.tolist() == exact.tolist()


def test_an_output_that_is_misread_is_not_called_stable():
    x = RNG.random((40, 2))
    assert (
        feint.audit(lambda a: 100 * a[:, 0] + 1, x, eps=0.1, logit=True).verdict == "inconclusive"
    )
    with pytest.raises(feint.FeintError, match="labels as floats"):
        feint.audit(lambda a: (3 * a[:, 0]).floor(), x, eps=0.1, logit=True)


def test_infinity_in_a_frame():
    with pytest.raises(feint.FeintError, match="Row 7 has an infinite value for income"):
        audit(FRAME.assign(income=FRAME.income.mask(FRAME.index == 7, np.inf)), eps=1)


def test_a_series_gives_each_column_its_radius():
    result = audit(FRAME, eps=pd.Series({"income": 1000, "age": 3}), fixed="town")
    assert result.robust.tolist() == brute_force(3, 1000, [FRAME.town])


@pytest.mark.parametrize("fitted", ["Côte", " Côte", normalize("NFD", "Côte")])
def test_a_category_reaches_the_model_as_its_encoder_spells_it(fitted, tmp_path):
    towns = pd.DataFrame({"région": ["Ayr", "Ayr", fitted] * 4})
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression(C=100))
    model.fit(towns, [0, 0, 1] * 4)
    rows = f"Ayr,0\nCôte,1\n{normalize('NFD', 'Côte')},1\n"
    (tmp_path / "t.csv").write_text(normalize("NFD", "région,label\n") + rows, "utf-8")
    result = feint.audit(model, tmp_path / "t.csv", eps=0, fixed="région", effort="quick")
    assert result.clean_accuracy == 1
