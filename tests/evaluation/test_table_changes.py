"""A table's examples in words, and the ranking of its columns."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from forging import edit, failed, forge
from sklearn.linear_model import LinearRegression, LogisticRegression

import feint
from feint import FeintError
from feint.evaluation.report.table_changes import _numbers
from feint.evaluation.table_changes import Edits, Header, TableChanges

NAMES = ["refused", "<b>approved</b>"]
TABLE = pd.DataFrame(
    {
        "=income": [41_200, 43_000, 20_000, 90_000, 30_000, 41_900],
        "age": [30, 40, 50, 60, 35, 45],
        "home": ["rent", "rent", "rent", "own", "own", "rent"],
        "label": [0, 1, 0, 1, 1, 0],
    }
)
OPTIONS = {"eps": {"=income": 2000, "age": 3}, "classes": NAMES, "effort": "quick"}


def bank(rows):
    owner = (rows["home"] == "own") & (rows["=income"] > 25_000) & (rows["=income"] < 35_000)
    score = np.maximum((rows["=income"] - 41_999.5) / 1000, 9.0 * owner - 99 * ~owner)
    return np.stack([-score, score], 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return feint.audit(bank, TABLE, out=folder, **OPTIONS), folder


@pytest.fixture
def folder(run, tmp_path):
    return shutil.copytree(run[1], tmp_path / "run")


def test_examples_are_put_in_the_users_words(run):
    result, folder = run
    for one in (result, feint.load_run(folder)):
        assert one.explain(0) == "=income 41,200 → 42,000 turns refused into <b>approved</b>"
        assert one.explain(4) == "home own → rent turns <b>approved</b> into refused"
        assert [(c.name, c.examples, c.alone) for c in one.ranking] == [
            ("=income", 3, 3),
            ("home", 1, 1),
        ]
    with pytest.raises(FeintError, match="Input 2 was not fooled"):
        result.explain(2)
    lines = dict(result.sections(brief=True)[0].lines)
    assert lines["Example"] == f"input 0: {result.explain(0)}"
    assert lines["Columns changed most"] == "=income in 75.0%, home in 25.0% of the examples"


def test_names_stay_text_in_the_page_and_the_spreadsheet(run):
    result, folder = run
    page = (folder / "report.html").read_text()
    assert "42,000 turns refused into &lt;b&gt;approved" in page and "<b>approved" not in page
    assert "<article" not in page and "Columns that turn decisions" in page
    words = pd.read_csv(folder / "examples.csv", index_col="index", encoding="utf-8-sig").in_words
    assert words[0] == f"'{result.explain(0)}" and words[4] == result.explain(4)
    report = json.loads((folder / "report.json").read_text())
    assert report["ranking"][0] == {"name": "=income", "examples": 3, "alone": 3}
    assert feint.verify(folder, bank, TABLE)


def test_a_ranking_that_was_edited_does_not_verify(folder):
    edit(folder, ranking=[{"name": "age", "examples": 4, "alone": 4}])
    assert failed(feint.verify(folder, bank, TABLE)) == ["The counts follow from the inputs"]


@pytest.mark.parametrize("part", ["names", "places"])
def test_nor_does_one_that_was_forged_in_every_file(part, folder):
    changes = feint.load_run(folder).changes
    if part == "names":
        changes = replace(changes, header=replace(changes.header, names=["age", "=income", "home"]))
    else:
        changes.edits.places[:, 1].clamp_(min=1)
    assert forge(folder, changes=changes).ranking[0].name == "age"
    assert failed(feint.verify(folder, bank, TABLE)) == [
        "The changes in words are the examples' own"
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"eps": {"=income": 1, "age": 1}, "fixed": "home"},
        {"fixed": "age,home"},
        {"knowledge": "scores", "queries": 100},
    ],
)
def test_nothing_is_ranked_without_simplified_examples_or_a_choice(options):
    result = feint.audit(bank, TABLE, **OPTIONS | options)
    assert result.ranking == [] and "ranking" not in result.record()
    assert "Columns" not in str(result.sections())


def test_a_regressors_flat_rows_have_words_too(tmp_path):
    x = np.random.default_rng(0).integers(0, 50, (20, 2)) * 100.0
    model = LinearRegression().fit(x, x @ [0.001, 1])
    x[0] = 1000, 2000
    result = feint.audit(model, x, eps=450, task="measure", tolerance=390, out=tmp_path)
    assert result.explain(0) in (
        "column 1 2,000 → 2,400 moves the output from 2,001 to 2,401",
        "column 1 2,000 → 1,600 moves the output from 2,001 to 1,601",
    )
    assert result.explain(0) in (tmp_path / "examples.csv").read_text()


def test_a_resumed_run_has_the_changes_of_its_earlier_shards(tmp_path):
    x = np.random.default_rng(0).normal(size=(1100, 3))
    model = LogisticRegression().fit(x, y := (x @ [3, 1, 0.1] > 0).astype(int))

    def stop(now):
        if now.done > 1024:
            raise KeyboardInterrupt

    assert feint.audit(model, (x, y), eps=0.2, out=tmp_path, progress=stop).ranking == []
    resumed = feint.audit(model, (x, y), eps=0.2, out=tmp_path)
    moved = sum(point.numpy() != x[index] for index, point in resumed.examples.items())
    assert [one.examples for one in resumed.ranking] == sorted(moved[moved > 0], reverse=True)
    assert resumed.ranking[0].name == "column 0" and feint.verify(tmp_path, model, (x, y))


def test_one_hot_columns_are_named_as_one(run):
    header = Header(["job_clerk", "job_cook", "red", "blue"])
    x, points = torch.tensor([[[1.0, 0, 1, 0]], [[0, 1, 0, 0]]])
    changes = TableChanges(header, [(0, 1), (2, 3)], Edits.between(torch.tensor([0]), x, points))
    text = replace(run[0], changes=changes).explain(0)
    assert text.startswith("job clerk → cook and red/blue red → (other) turn refused")


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        (np.float32(0.1), np.float32(-0.3), ("0.1", "-0.3")),
        (1 / 3, 0.5000000000001, ("0.333333", "0.500001")),
        (1 / 3, 1 / 3 - 1e-9, ("0.3333333333", "0.3333333323")),
        (1.7e9 + 0.25, 0.0, ("1,700,000,000", "0")),
    ],
)
def test_numbers_are_short_and_stay_past_a_threshold(before, after, text):
    assert _numbers(before, after) == text
