"""A model for another task, or for one that Feint lacks, is told just that."""

import numpy as np
import pytest
import torch
from disguises import Around
from torch import nn

import feint

QUICK = {"eps": 0.05, "effort": "quick", "skip": ["tampering"]}
PICTURES = torch.rand(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))
ROWS = PICTURES.view(-1, 6)[:40]


def refused(model, x, words, y=None):
    with pytest.raises(feint.FeintError, match=words):
        feint.audit(model, x if y is None else (x, y), **QUICK)
    with pytest.raises(feint.FeintError, match=words):
        feint.attacks.fgsm(model, x, y, eps=0.05)


def sigmoids():
    return nn.Sequential(nn.Linear(6, 3), nn.Sigmoid())


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m(x),
        lambda m, x: 1 / (1 + (-m[0](x)).exp()),
        lambda m, x: (m(x) + m(1 - x)) / 2,
        lambda m, x: (m[0](x) - 5).sigmoid(),
        lambda m, x: torch.tensor(1 / (1 + np.exp(-20 * m[0](x - 0.5).detach().numpy()))),
    ],
)
def test_independent_probabilities(call):
    refused(Around(sigmoids(), call), ROWS, "--task multilabel")


def test_one_class_against_the_rest():
    net, x = sigmoids(), ROWS * 0.8 + 0.1
    y = net(x).argmax(1)
    slopes = (net[0].weight[y][:, None] - net[0].weight).abs().sum(2)
    margins = net[0](x).gather(1, y[:, None]) - net[0](x)
    assert torch.equal(feint.audit(net, (x, y), **QUICK).robust, (margins >= 0.05 * slopes).all(1))


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m(x).softmax(1),
        lambda m, x: m(x) / m(x).sum(1, keepdim=True),
        lambda m, x: torch.cosine_similarity(x[:, None], ROWS[:3], dim=2) / 2,
    ],
)
def test_other_scores_from_0_to_1_need_no_labels(call):
    assert feint.audit(Around(sigmoids(), call), ROWS, **QUICK).clean.all()


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_estimators_for_other_tasks():
    from sklearn import linear_model, multiclass, multioutput, neural_network, pipeline, tree

    x, findings = ROWS.numpy(), (ROWS[:, :3] > 0.5).long().numpy()
    for model in (
        tree.DecisionTreeClassifier(),
        multioutput.MultiOutputClassifier(linear_model.LogisticRegression()),
        multiclass.OneVsRestClassifier(linear_model.LogisticRegression()),
        pipeline.make_pipeline(neural_network.MLPClassifier(max_iter=2)),
        linear_model.RidgeClassifier(),
    ):
        found = feint.audit(model.fit(x, findings), x[:4], eps=0)
        assert (found.predictions.numpy() == model.predict(x[:4])).all()
    for values in (x[:, 0], x[:, :2]):
        model = linear_model.LinearRegression().fit(x, values)
        refused(model, x, "needs --tolerance")
        refused(model, x, "needs --tolerance", values)
        assert not feint.audit(model, x, tolerance=0.01, **QUICK).robust.any()


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m(x),
        lambda m, x: {"out": m(x), "aux": m(x)},
        lambda m, x: m(x)[:, :1, ::2, ::2],
        lambda m, x: m(x).argmax(1),
    ],
)
def test_segmentation(call):
    refused(Around(nn.Conv2d(3, 4, 1), call), PICTURES, "with --task segment")


class Pair(nn.Module):
    def forward(self, x, other):
        return x + other


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "form",
    [
        lambda m: m,
        lambda m: m.forward,
        lambda m: torch.jit.trace(m, (ROWS, ROWS)),
        lambda m: torch.export.export(m, (ROWS, ROWS.clone())).module(),
    ],
)
def test_several_inputs(form):
    refused(form(Pair()), ROWS, "more than one input.*--perturb")


@pytest.mark.parametrize("call", [lambda m, x: m(x).mean(1), lambda m, x: m(x.long()).mean(1)])
@pytest.mark.parametrize("vocabulary", [2, 500])
def test_token_ids(call, vocabulary):
    ids = torch.randint(vocabulary, (8, 5))
    refused(Around(nn.Embedding(vocabulary, 3), call), ids, "takes token ids", ids[:, 0] % 2)


def test_token_ids_as_floats():
    refused(nn.EmbeddingBag(2, 3), ROWS.round(), "takes token ids")


def test_an_embedding_of_positions_takes_no_tokens():
    model = Around(nn.Embedding(6, 3), lambda m, x: x @ m(torch.arange(6)))
    assert feint.audit(model, ROWS.round().long(), **QUICK).clean.all()


def detector(count):
    def detect(_, pictures):
        boxes, labels = torch.tensor([[0.0, 0, 4, 4]] * count), torch.ones(count, dtype=torch.long)
        return [{"boxes": boxes, "labels": labels, "scores": labels * p.max()} for p in pictures]

    return Around(None, detect)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_detector_with_no_task(count):
    refused(detector(count), PICTURES, "--task detect")
    refused(detector(count).forward, PICTURES, "--task detect")


def test_a_detector_with_several_targets():
    with pytest.raises(feint.FeintError, match="one --target for all"):
        feint.audit(detector(1), PICTURES[:2], task="detect", target=[1, 2], **QUICK)
    result = feint.audit(detector(1).forward, PICTURES[:2], task="detect", target=[2, 2], **QUICK)
    assert result.goal["target"] == 2


@pytest.mark.parametrize(
    ("name", "start", "library"),
    [
        ("m.json", b'{"learner":{"attributes":{}', "XGBoost"),
        ("m.json", b'\xef\xbb\xbf{\r\n  "learner": {', "XGBoost"),
        ("m.ubj", b"{L\0\0\0\0\0\0\0\x07learner{L", "XGBoost"),
        ("m.txt", b"tree\nversion=v4\nnum_class=1\n", "LightGBM"),
        ("m.cbm", b"CBM1\x10\x0b\0\0", "CatBoost"),
        ("m.json", b'{\n  "features_info":\n    {', "CatBoost"),
    ],
)
@pytest.mark.parametrize("trust", [False, True])
def test_a_file_of_boosted_trees_that_is_cut_short(name, start, library, trust, tmp_path):
    (tmp_path / name).write_bytes(start)
    with pytest.raises(
        feint.FeintError,
        match=rf"{name} (cannot be loaded|ends before)|needs {library.lower()}",
    ):
        feint.audit(tmp_path / name, ROWS, trust=trust, **QUICK)


@pytest.mark.parametrize(
    ("content", "words"), [("", "is empty"), ("// trees", "is text"), ('{"version": 3}', "is JSON")]
)
def test_a_file_that_cannot_be_a_pickle(content, words, tmp_path):
    (tmp_path / "m.json").write_text(content)
    with pytest.raises(feint.FeintError, match=words):
        feint.audit(tmp_path / "m.json", ROWS, **QUICK)
