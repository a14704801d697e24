"""Models of several inputs: those that are named change, and each row keeps its own others."""

import re
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import skl2onnx
import torch
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from typer.testing import CliRunner

import feint
from feint.cli import app
from feint.data import shards
from feint.evaluation.report import summary
from feint.models.onnx.graph import OPERATORS

COUNT, EPS = 48, 8 / 255
_random = torch.Generator().manual_seed(0)
IMAGE = torch.randint(256, (COUNT, 3, 5, 5), generator=_random) / 255
AGE = 18 + 60 * torch.rand(COUNT, 1, generator=_random)
SITE = torch.randint(4, (COUNT,), generator=_random)


class Clinic(nn.Module):
    """Linear in the picture and the age, with other weights for each site."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Embedding.from_pretrained(torch.randn(4, 75, generator=_random))

    def forward(self, image, age, site):
        score = (self.weights(site) * (image.flatten(1) - 0.5)).sum(1, keepdim=True)
        score = score + (age - 48) / 10
        return torch.cat([-score, score], 1)


MODEL = Clinic()
Y = MODEL(IMAGE, AGE, SITE).argmax(1)
NAMED = {"site": SITE, "image": IMAGE, "age": AGE, "label": Y}


def truth(eps=EPS, years=0.0):
    """Each value goes to the end of its interval."""
    side = 2 * Y[:, None] - 1
    worst = (IMAGE - eps * (side * MODEL.weights(SITE)).sign().view_as(IMAGE)).clamp(0, 1)
    robust = MODEL(worst, AGE - years * side, SITE).argmax(1) == Y
    assert 4 < robust.sum() < COUNT - 4
    return robust.tolist()


def audit(model=MODEL, data=NAMED, **more):
    return feint.audit(model, data, **{"eps": EPS, "perturb": "image", "effort": "quick"} | more)


def check_examples(result):
    assert len(result.examples) == int(result.fooled.sum()) > 0
    for at, example in result.examples.items():
        assert (example.double() - IMAGE[at]).abs().max() <= EPS
        assert MODEL(example[None], AGE[[at]], SITE[[at]]).argmax() != Y[at]


def traced():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(MODEL, (IMAGE, AGE, SITE))


def in_numpy(image, age, site):
    given = (torch.from_numpy(one) for one in (image, age, site))
    return MODEL(*given).numpy()


def on_normalised(image, age, site):
    return MODEL(image / 4 + 0.5, age, site)


class Whole(nn.Module):
    def forward(self, x):
        return MODEL(**x) if isinstance(x, dict) else MODEL(*x)


ITEMS = [{k: v[at] for k, v in NAMED.items()} | {"file": "a.png", "id": at} for at in range(COUNT)]
INPUTS = IMAGE, AGE, SITE


@pytest.mark.parametrize(
    ("model", "data", "more"),
    [
        (MODEL, NAMED, {}),
        (MODEL, (*INPUTS, Y), {"perturb": 0}),
        (MODEL, (INPUTS, Y), {"eps": [[[EPS]]] * 3, "input_range": "3x1x1:0..1"}),
        (MODEL, DataLoader(TensorDataset(*INPUTS, Y, SITE), 7, shuffle=True), {}),
        (MODEL, ITEMS, {}),
        (Whole(), (INPUTS, Y), {"perturb": "0"}),
        (Whole(), ({"image": IMAGE, "age": AGE, "site": SITE}, Y), {}),
        (lambda **given: MODEL(**given), NAMED, {}),
        (in_numpy, NAMED, {}),
        (traced(), NAMED, {}),
        (lambda image, *, age, site: MODEL(image, age, site), (INPUTS, Y.tolist()), {}),
        (on_normalised, NAMED | {"image": 4 * IMAGE - 2}, {"normalised": "0.5:0.25"}),
    ],
)
def test_the_count_is_the_true_one(model, data, more):
    result = audit(model, data, **more)
    assert result.robust.tolist() == truth()
    assert result.verdict == "measured" and not result.proved.any()
    check_examples(result)


def test_a_run_is_stored_resumed_and_verified(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_INPUTS", 16)
    result = audit(out=tmp_path, png=True, limit=40, prove=True)
    assert result.robust.tolist() == [truth()[at] for at in result.indices]
    assert not result.proved.any() and "held" in result.search["no_proofs_because"]
    check_examples(feint.load_run(tmp_path))
    assert {Image.open(tmp_path / name).size for name in result.saved.values()} == {(5, 5)}
    assert result.gallery[0].example.shape == (3, 5, 5) and result.threat.mask is None
    assert "image may change; held: age, site" in (tmp_path / "report.html").read_text()
    assert feint.verify(tmp_path, MODEL, NAMED)
    other = NAMED | {"age": AGE + 1e-4}
    assert not feint.verify(tmp_path, MODEL, other)
    assert audit(out=tmp_path, png=True, limit=40, prove=True).cost == result.cost
    with pytest.raises(feint.FeintError, match="different run"):
        audit(data=other, out=tmp_path, png=True, limit=40, prove=True)
    warm = audit(warm_start=tmp_path, limit=40).search["fooled_by"]
    assert warm["warm start"] + warm.get("random noise", 0) == len(result.examples)


def test_two_inputs_change_each_by_its_own_radius(tmp_path):
    result = audit(perturb="image,age", eps="image=4/255,age=5", out=tmp_path)
    assert result.robust.tolist() == truth(4 / 255, 5) != truth(4 / 255)
    title, (before, *_) = summary.cards_of(result)[0]
    assert re.fullmatch(r"Input \d+: image; age [\d.]+ → [\d.]+", title)
    assert before[0].shape == (3, 5, 5)
    for at in result.examples:
        changed = {name: one[None] for name, one in result.example_inputs(at).items()}
        assert (changed["age"] - AGE[at]).abs() <= 5
        assert MODEL(**changed, site=SITE[[at]]).argmax() != Y[at]
    assert feint.verify(tmp_path, MODEL, NAMED)


def test_a_number_changes_and_the_picture_is_held():
    result = audit(perturb="age", eps=10, input_range="none")
    assert result.robust.tolist() == truth(0, 10)


def test_rounding_hides_nothing():
    def rounding(image, age, site):
        return MODEL((image * 255).round() / 255, age, site)

    result = audit(rounding, eps=8.2 / 255)
    assert result.robust.tolist() == truth() and result.verdict == "measured"


def test_held_inputs_may_decide_what_the_last_layers_scores_mean():
    swapped = torch.arange(COUNT) % 12 > 6  # the rows that the model is probed on are not

    def swapping(image, age, site, swap):
        shares = MODEL(image, age, site).softmax(1)
        return torch.where(swap[:, None], shares.flip(1), shares)

    result = audit(swapping, NAMED | {"swap": swapped, "label": Y ^ swapped})
    assert result.robust.tolist() == truth() and result.verdict == "measured"


def test_with_nothing_held_a_linear_model_is_proved():
    def pair(left, right):
        return torch.stack([left.sum(1), right.sum(1)], 1)

    left, right = IMAGE[:, 0, 0] / 2 + 0.25, IMAGE[:, 1, 0] / 2 + 0.25
    lead = (right - left).sum(1)
    result = audit(pair, (left, right, lead > 0), perturb="left,right")
    assert result.proved.tolist() == (lead.abs() > 10 * EPS).tolist()


@pytest.mark.parametrize("more", [{"norm": "l2", "eps": 0.3}, {"norm": "l0-pixel", "eps": 1}])
def test_other_norms_agree_with_an_audit_of_each_row_alone(more):
    robust = audit(**more).robust
    for at in [*robust.nonzero()[:3, 0], *(~robust).nonzero()[:3, 0]]:
        alone = partial(MODEL, age=AGE[at], site=SITE[at])
        result = audit(
            alone, (IMAGE[at, None], Y[at, None]), perturb=None, skip="tampering", **more
        )
        assert result.robust.tolist() == [robust[at]]


@pytest.mark.parametrize(("free_batch", "rebuilt"), [(True, True), (False, True), (True, False)])
def test_an_onnx_graph(free_batch, rebuilt, tmp_path, monkeypatch):
    names, path = ["image", "age", "site"], tmp_path / "model.onnx"
    axes = {name: {0: "batch"} for name in names} if free_batch else None
    with warnings.catch_warnings(action="ignore"):
        example = tuple(one[:20] for one in INPUTS)
        torch.onnx.export(MODEL, example, path, input_names=names, dynamic_axes=axes, dynamo=False)
    if not rebuilt:
        monkeypatch.delitem(OPERATORS, "Gather")
    result = audit(path, out=tmp_path / "run")
    assert result.robust.tolist() == truth() and result.verdict == "measured"
    assert (result.search["no_gradients_because"] is None) == rebuilt
    assert feint.verify(tmp_path / "run", path, NAMED)
    with pytest.raises(feint.FeintError, match="the data lacks age, site"):
        feint.audit(path, (IMAGE, Y), eps=EPS)


def test_onnx_trees_with_an_input_for_each_column_are_decided(tmp_path):
    frame = pd.DataFrame({"age": AGE[:, 0], "dose": IMAGE[:, 0, 0, 0], "site": SITE})
    columns = make_column_transformer(("passthrough", ["dose", "age"]), ("passthrough", ["site"]))
    labels = (frame.age / 60 + frame.dose + frame.site / 4 > 1.7).astype(int)
    model = make_pipeline(columns, DecisionTreeClassifier(random_state=0)).fit(frame, labels)
    (path := tmp_path / "model.onnx").write_bytes(
        skl2onnx.to_onnx(model, frame[:1]).SerializeToString()
    )
    given = {"eps": {"age": 3, "dose": 0.05, "site": 1}, "integer": "site"}
    result = feint.audit(path, (frame[["site", "dose", "age"]], labels), **given)
    expected = feint.audit(model, (frame, labels), **given)
    assert 0 < result.proved.sum() < COUNT
    assert result.proved.tolist() == result.robust.tolist() == expected.robust.tolist()


def test_several_labels_each_follow_their_row(tmp_path):
    def findings(image, age, site):
        return torch.stack([MODEL(image, age, (site + at) % 4)[:, 1] for at in (0, 1)], 1)

    data = NAMED | {"label": (findings(*INPUTS) > 0).long()}
    result = audit(findings, data, task="multilabel", out=tmp_path)
    assert result.task_columns["robust"][:, 0].tolist() == truth()
    assert feint.verify(tmp_path, findings, data)


def test_from_a_file_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **NAMED)
    torch.save(MODEL, "model.pt")
    given = ["model.pt", "data.npz", "--trust"]
    asked = CliRunner().invoke(app, ["audit", *given, "--eps", "8/255"])
    assert asked.exit_code == 2 and "--perturb image" in " ".join(asked.output.split())
    for command in ("audit", "attack"):
        more = ["--eps", "8/255", "--perturb", "image", "--out", command]
        assert CliRunner().invoke(app, [command, *given, *more]).exit_code == 0
        assert feint.load_run(command).robust.tolist() == truth()
        assert CliRunner().invoke(app, ["verify", command, *given]).exit_code == 0


class Shuffling(IterableDataset):
    def __iter__(self):
        return (ITEMS[at] for at in torch.randperm(COUNT))


@pytest.mark.parametrize(
    ("data", "more", "words"),
    [
        (NAMED, {"perturb": None}, r"\(image, age, site\); name those that may change"),
        (NAMED, {"perturb": "photo"}, "and no photo"),
        ((*INPUTS, Y), {"perturb": "photo"}, "inputs are image, age, site, and not photo"),
        (NAMED, {"perturb": "site"}, "whole numbers, which can only be held"),
        ({"image": IMAGE, "years": AGE, "site": SITE, "y": Y}, {}, "also takes age"),
        ((IMAGE, AGE, Y), {}, "takes 3 inputs"),
        (NAMED | {"age": AGE[1:]}, {}, "not arrays of one length"),
        (NAMED | {"site": SITE.float()}, {}, r"failed on the inputs image \(3 × 5 × 5\)"),
        (NAMED | {"target": Y}, {}, "which holds the labels"),
        (NAMED, {"perturb": "image,age", "eps": {"image": EPS}}, "no radius for age"),
        (NAMED, {"eps": {"age": 1}}, "inputs that may change are image"),
        (NAMED, {"perturb": "age", "mean": 0.5}, "pictures are held"),
        (NAMED, {"task": "embed"}, "takes a model of one input"),
        (NAMED, {"knowledge": "transfer"}, "transfer attack takes a model of one input"),
        (Shuffling(), {}, "differs each time"),
    ],
)
def test_mistakes_are_named(data, more, words):
    with pytest.raises(feint.FeintError, match=words):
        audit(data=data, **more)


def test_other_commands_say_that_they_take_one_input():
    with pytest.raises(feint.FeintError, match="Only feint audit and feint attack"):
        feint.harden(MODEL, NAMED, eps=EPS, perturb="image")
