"""Exact answers for trees within a run: when there are none, and what is kept and said."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from tree_cells import Cells, audit, audited, classes, training

import feint
from feint.certify.trees import decider
from feint.certify.trees.encoding import TreeEncoding
from feint.data import shards
from feint.evaluation.strategies import FullSearch
from feint.models.load import load_model

X, QUANTITY = training()
LABELS, ROWS = classes(QUANTITY, 2), audited()
OPTIONS = {"eps": 0.5, "input_range": (0, 3)}


def forest():
    return RandomForestClassifier(5, max_depth=4, random_state=0).fit(X, LABELS)


def assert_only_searched(result, words):
    assert result.fooled.any() and result.robust.any() and not result.proved_radii.any()
    assert result.unsettled.equal(result.robust) and result.verdict == "inconclusive"
    assert words in " ".join(result.doubts)


def test_a_model_that_shifts_its_inputs_is_not_its_trees():
    model = forest()
    own = model.predict_proba
    model.predict_proba = lambda rows: own(rows + 1e-3)
    result = audit(model, (ROWS, model.predict(ROWS)), effort="quick", **OPTIONS)
    assert_only_searched(result, "not those of its trees")


def test_a_model_that_goes_against_its_trees_in_a_later_shard_loses_every_proof(monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_INPUTS", 30)
    monkeypatch.setattr(TreeEncoding, "check", lambda *_: None)
    model = forest()
    y, own = model.predict(ROWS), model.predict_proba
    last = np.flatnonzero(~np.array(Cells(model.predict).hold(ROWS, y, 0.5)))[0]
    # The last row is marked by a masked value that no other has, and always gets one answer.
    rows = np.r_[ROWS[:30], ROWS[[last]] + [0, 0, 1e-3]]

    def marked(x):
        return np.where(np.isin(x[:, [2]], rows[-1, 2]), np.eye(2)[y[last]], own(x))

    model.predict_proba = marked
    result = audit(model, (rows, model.predict(rows)), effort="quick", mask=[1, 1, 0], **OPTIONS)
    assert_only_searched(result, "did not do what its trees say")
    assert result.search["unsettled_by"]["misread"] >= result.robust[:30].sum()


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (forest(), {"norm": "l2"}, "only under L∞ and L0"),
        (make_pipeline(PCA(), forest()).fit(X, LABELS), {}, "PCA mixes the columns"),
    ],
)
def test_trees_that_cannot_be_decided_are_searched(model, options, words):
    rows = ROWS[:16]
    result = audit(model, (rows, model.predict(rows)), effort="quick", **OPTIONS, **options)
    assert_only_searched(result, words)


def test_a_row_that_the_solver_does_not_reach_is_unsettled(monkeypatch):
    monkeypatch.setattr(decider, "_ROUNDS", ())
    monkeypatch.setattr(decider, "_USUAL_LEAVES", 0)
    model = forest()
    result = audit(model, (ROWS, y := model.predict(ROWS)), **OPTIONS)
    truth = torch.tensor(Cells(model.predict).hold(ROWS, y, 0.5))
    assert result.proved.any() and truth[result.proved].all() and result.unsettled.any()
    assert result.verdict == "inconclusive" and "budget" in result.doubts[0]


def test_no_radius_changes_nothing():
    result = audit(model := forest(), (ROWS, model.predict(ROWS)), eps=0)
    assert result.robust.all() and result.verdict == "measured"


def test_a_run_that_is_stopped_in_the_solver_goes_on_to_the_same_result(monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "_SHARD_INPUTS", 20)
    monkeypatch.setattr(decider, "_ROUNDS", ())
    model, solve, solved, shown = forest(), decider.Decider.solve, [], []
    data, options = (ROWS, model.predict(ROWS)), {**OPTIONS, "eps": [0.25, 0.5]}

    def counted(*given):
        solved.append(given)
        if len(solved) == stop:
            raise KeyboardInterrupt
        solve(*given)

    monkeypatch.setattr(decider.Decider, "solve", counted)
    stop = 0
    whole = audit(model, data, progress=lambda now: shown.append(now.done), **options)
    assert shown == sorted(shown) and shown[-1] == len(ROWS)
    total, stop = len(solved), 2 * len(solved) - 2
    assert audit(model, data, out=tmp_path, **options).interrupted
    resumed = audit(model, data, out=tmp_path, **options)
    assert len(solved) == 2 * total + 1
    assert resumed.sizes.equal(whole.sizes) and resumed.proved_radii.equal(whole.proved_radii)
    assert feint.verify(tmp_path, model, data)


def test_a_claimed_proof_is_decided_again(monkeypatch, tmp_path):
    data = ROWS, (model := forest()).predict(ROWS)
    with monkeypatch.context() as patch:
        patch.setattr(decider.Decider, "bound", lambda self, _: self.safe.fill(True))
        audit(model, data, out=tmp_path, **OPTIONS)
    assert not feint.verify(tmp_path, model, data)


def test_a_worker_is_sent_no_trees(monkeypatch):
    searches, prepare = [], FullSearch.prepare
    monkeypatch.setattr(FullSearch, "prepare", lambda *a: searches.append(a[0]) or prepare(*a))
    audit(model := forest(), (ROWS, model.predict(ROWS)), **OPTIONS)
    assert searches[0].trees and pickle.loads(pickle.dumps(searches[0])).trees is None


@pytest.mark.parametrize("eps", [3000, [1000, 3000]])
def test_examples_end_on_round_values(eps):
    random = np.random.default_rng(0)
    x = random.normal(40_000, 10_000, (400, 8))
    y = (x.sum(1) > 320_000).astype(int)
    model = GradientBoostingClassifier(n_estimators=30, random_state=0).fit(x, y)
    result = audit(model, (x[:100], y[:100]), eps=eps)
    values = np.concatenate([p.numpy()[p.numpy() != x[at]] for at, p in result.examples.items()])
    assert len(values) > 30 and (values % 1 == 0).mean() > 0.95 and (values % 10 == 0).mean() > 0.8


def test_the_tied_votes_of_an_onnx_forest_all_round_alike(monkeypatch, tmp_path):
    rows = np.unique(X, axis=0)
    model = RandomForestClassifier(100, random_state=0).fit(rows, np.arange(len(rows)) % 2)
    x = np.random.default_rng(0).uniform(0, 3, (2000, 3)).astype(np.float32)
    graph = pytest.importorskip("skl2onnx").to_onnx(model, x)
    (tmp_path / "m.onnx").write_bytes(graph.SerializeToString())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    tied = x[model.predict_proba(x)[:, 1] == 0.5]
    scores = load_model(tmp_path / "m.onnx").module(torch.from_numpy(tied))
    assert len(tied) > 5 and len(scores.unique(dim=0)) == 1
