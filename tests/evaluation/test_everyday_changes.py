"""`audit --change`, against closed forms and brute force; and its runs, stored and forged."""

import csv
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from forging import edit, failed, forge
from PIL import Image
from quantised_models import export, own_runtime
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.ensemble import RandomForestClassifier
from small_models import Watched, Wrapped, digits, trained
from torch import nn
from truth import linear_problem, worst_margins
from typer.testing import CliRunner

import feint
from feint import FeintError
from feint.cli import app
from feint.data import shards
from feint.threats.transforms import Changes

DATA = X, Y = tuple(part[1500:1560] for part in digits())
QUICK = {"effort": "quick", "skip": ["tampering"]}
TURN = {"rotate": 12}


def audit(model=None, data=DATA, **options):
    return feint.audit(model or trained("mlp"), data, **{"change": TURN} | QUICK | options)


def changed(x, limits, count=49):
    """The pictures at evenly spaced values of a change's one parameter."""
    changes = Changes.of(limits)
    values = torch.linspace(float(changes.low), float(changes.high), count, dtype=torch.float64)
    return [changes.apply(x, value.view(1, 1)) for value in values]


def survive(right, x=X, limits=TURN):
    with torch.no_grad():
        return torch.stack([right(pictures) for pictures in changed(x, limits)]).all(0)


def agrees(robust, truth):
    """Whether the audit is as strong as brute force, on a case that has both outcomes."""
    return 0 < truth.sum() < len(truth) and not (robust & ~truth).any() and robust.any()


def test_changes_alone_are_as_strong_as_a_grid_and_give_their_parameters():
    model, result = trained("mlp"), audit()
    assert agrees(result.robust, survive(lambda x: model(x).argmax(1) == Y))
    assert result.verdict == "measured" and result.radii == [0] and not result.unsettled.any()
    assert result.parameters.keys() == result.examples.keys()
    for at, parameters in result.parameters.items():
        assert abs(parameters["rotate"]) <= 12
        again = Changes.of(TURN).apply(X[[at]], torch.tensor([[parameters["rotate"]]]))
        assert torch.allclose(again[0], result.examples[at], atol=1e-6)
        assert model(again).argmax() != Y[at]


@pytest.mark.parametrize("eps", [None, 0.01])
def test_a_linear_model_is_searched_and_never_proved(eps):
    model, x, y = linear_problem(3, (1, 8, 8), 60, seed=0)
    x = F.avg_pool2d(x, 3, 1, 1)
    y = model(x).argmax(1)
    result = audit(model, (x, y), eps=eps, change={"rotate": 5}, effort="standard")
    margins = [worst_margins(model, one, y, eps or 0, "linf") for one in changed(x, {"rotate": 5})]
    assert agrees(result.robust, torch.tensor(np.array(margins)).amin(0) > 0)
    assert not result.proved.any() and result.proved_curve == {eps or 0: 0}
    assert "exact" not in result.sections()[0].note


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.05), ("l2", 0.25), ("l0", 1)])
def test_noise_on_top_leaves_no_input_that_either_fools(norm, eps, tmp_path):
    both = audit(eps=eps, norm=norm, out=tmp_path, png=True)
    either = audit().robust & audit(eps=eps, norm=norm, change=None).robust
    assert not (both.robust & ~either).any() and 0 < both.robust.sum() < either.sum()
    assert (both.sizes[both.fooled] <= eps).all()
    assert "then noise of size" in (tmp_path / "report.html").read_text()
    assert feint.verify(tmp_path, trained("mlp"), DATA)


def test_noise_on_top_is_as_strong_as_a_grid_with_pgd():
    model = trained("mlp")

    def right(x):
        points, safe = x, torch.ones(len(x), dtype=torch.bool)
        for _ in range(10):
            with torch.enable_grad():
                loss = F.cross_entropy(model(points := points.detach().requires_grad_()), Y)
                points = points + 0.01 * torch.autograd.grad(loss, points)[0].sign()
            points = points.clamp(x - 0.04, x + 0.04).clamp(0, 1)
            safe &= model(points).argmax(1) == Y
        return safe

    assert agrees(audit(eps=0.04, effort="standard").robust, survive(right))


def test_noise_goes_on_from_a_wrong_answer_to_the_target(tmp_path):
    model, limits = trained("mlp"), {"rotate": 40}
    result = audit(eps=0.05, target=3, change=limits, out=tmp_path)
    alone = survive(lambda x: model(x).argmax(1) != 3, limits=limits) | (Y == 3)
    assert agrees(result.robust, alone) and (result.answers[result.fooled] == 3).all()
    assert feint.verify(tmp_path, model, DATA)


def test_top_k_and_unlabelled_data():
    model, limits = trained("mlp"), {"rotate": 30}
    in_two = survive(lambda x: (model(x).topk(2).indices == Y[:, None]).any(1), limits=limits)
    assert agrees(audit(top_k=2, change=limits).robust, in_two)
    own = model(X).argmax(1)
    assert agrees(audit(data=X).robust, survive(lambda x: model(x).argmax(1) == own))


def test_a_model_that_gives_only_labels(tmp_path):
    model = trained("mlp")

    def labels(x):
        return model(torch.as_tensor(x)).argmax(1).numpy()

    result = audit(labels, out=tmp_path)
    assert agrees(result.robust, survive(lambda x: model(x).argmax(1) == Y))
    assert result.verdict == "measured" and feint.verify(tmp_path, labels, DATA)
    # Noise is another matter: labels show no way to it.
    assert audit(labels, eps=0.01, limit=8).verdict == "inconclusive"


def test_a_quantity(tmp_path):
    model = Wrapped(trained("mlp"), after=lambda out: out[:, :1])
    result = audit(model, X, tolerance=2, out=tmp_path)
    assert agrees(result.robust, survive(lambda x: (model(x) - model(X)).abs()[:, 0] <= 2))
    assert feint.verify(tmp_path, model, X)


def test_pairs(tmp_path):
    result = audit(task="embed", threshold=0.8, change={"rotate": 25}, out=tmp_path)
    assert result.fooled.any() and result.robust.any()
    assert feint.verify(tmp_path, trained("mlp"), DATA)


@pytest.mark.parametrize("eps", [None, 0.02])
def test_each_of_several_labels(eps, tmp_path):
    model = Wrapped(trained("mlp"), after=lambda out: out[:, :4] - out[:, 4:8])
    data = X[:30], (model(X[:30]) > 0).long()
    result = audit(model, data, task="multilabel", eps=eps, out=tmp_path)
    truth = survive(lambda x: (model(x) > 0) == data[1], X[:30])
    assert agrees(result.by_label.robust.flatten(), truth.flatten())
    assert feint.verify(tmp_path, model, data)
    columns = dict(result.parameter_columns)
    assert columns["label_parameters"].any()
    forge(tmp_path, parameter_columns=columns | {"label_parameters": -columns["label_parameters"]})
    assert failed(feint.verify(tmp_path, model, data)) == ["The task's own figures are the model's"]


def test_a_picture_loses_as_many_pixels_as_one_change_can_cost_it(tmp_path):
    model, x = nn.Conv2d(3, 3, 1).requires_grad_(False), torch.rand(4, 3, 12, 12)
    model.bias -= model(x).mean((0, 2, 3))
    y, limits = model(x).argmax(1), {"brightness": 0.2}
    result = audit(model, (x, y), task="segment", change=limits, out=tmp_path)
    right = torch.stack([(model(one).argmax(1) == y).sum((1, 2)) for one in changed(x, limits)])
    assert (result.counts.robust <= right.amin(0) + 1).all() and 0 < result.robust_accuracy < 1
    assert result.proved_accuracy == 0 and feint.verify(tmp_path, model, (x, y))
    with pytest.raises(FeintError, match="only changes that move nothing; choose among occlusion"):
        audit(model, (x, y), task="segment")
    with pytest.raises(FeintError, match="noise cannot go on top"):
        audit(model, (x, y), task="segment", change=limits, eps=0.01)


class Halves(nn.Module):
    """Finds an object in each half of the picture whose mean is over 0.5."""

    def forward(self, x):
        boxes, labels = x.new_tensor([[0, 0, 4, 8], [4, 0, 8, 8]]), torch.ones(2, dtype=torch.long)
        scores = (20 * (F.adaptive_avg_pool2d(x[:, :1], (1, 2)) - 0.5)).sigmoid().flatten(1)
        return [{"boxes": boxes, "labels": labels, "scores": one} for one in scores]


def test_a_detector_loses_every_object_within_reach(tmp_path):
    halves = torch.tensor([[0.52, 0.59], [0.55, 0.8], [0.7, 0.8]])
    x = halves.repeat_interleave(4, 1)[:, None, None].expand(-1, 3, 8, -1).clone()
    result = audit(Halves(), x, task="detect", change="brightness=0.1", out=tmp_path)
    assert result.answers.tolist() == [0, 1, 2] and feint.verify(tmp_path, Halves(), x)


def test_too_many_parameters_earn_no_pass():
    result = audit(change="rotate=3,shift=0.2,scale=2%", fail_under=50, limit=12)
    assert result.verdict == "inconclusive" and result.unsettled.equal(result.robust)


@pytest.fixture
def run(tmp_path):
    audit(out=tmp_path, png=True, change={"rotate": 12, "noise": 0.05})
    return tmp_path


EXAMPLES = "examples follow from parameters within the limits and fool it"


def complaints(folder):
    found = feint.verify(folder, trained("mlp"), DATA)
    return [claim.partition(" ")[2].lstrip("0123456789 ") for claim in failed(found)]


def alter_examples(folder, alter):
    file = folder / "examples/shard-00000.safetensors"
    with safe_open(file, "pt") as opened:
        marks = opened.metadata()
    save_file({name: alter(one.clone()) for name, one in load_file(file).items()}, file, marks)


def test_a_stored_run_has_the_parameters_and_holds(run):
    result = feint.load_run(run)
    rows = list(csv.DictReader((run / "inputs.csv").read_text("utf-8-sig").splitlines()))
    listed = {
        int(row["index"]): {name: float(row[name]) for name in ("rotate", "noise")}
        for row in rows
        if row["rotate"]
    }
    assert listed == result.parameters and listed.keys() == set(result.examples)
    assert "clockwise" in (run / "report.html").read_text() and not complaints(run)
    at, name = next((at, name) for at, name in result.saved.items() if name.endswith(".png"))
    picture = torch.tensor(np.asarray(Image.open(run / name))) / 255
    assert (picture - result.examples[at]).abs().max() <= 0.501 / 255
    assert trained("mlp")(picture[None, None]).argmax() != Y[at]


@pytest.mark.parametrize("factor", [0.99, 1.5, float("nan")])
def test_a_forged_parameter_fails(factor, run):
    columns = feint.load_run(run).parameter_columns
    forge(run, parameter_columns={"parameters": columns["parameters"] * factor})
    assert complaints(run) == [EXAMPLES]


def test_narrower_limits_than_the_examples_need_fail(run):
    narrower = Changes.of({"rotate": 5, "noise": 0.05})
    key = json.loads((run / "report.json").read_text())["key"]
    forge(run, transforms=narrower)
    assert "counts follow from the inputs" in complaints(run)
    forge(run, {"threat": [*key["threat"][:3], narrower.record()]})
    assert EXAMPLES in complaints(run)


def test_a_forged_picture_fails_and_rounding_does_not(run):
    alter_examples(run, lambda x: (x + 1e-5 * torch.randn_like(x).sign()).clamp(0, 1))
    assert not complaints(run)
    alter_examples(
        run, lambda x: x.index_put_(tuple(torch.tensor([[0], [3], [3]])), x[0, 3, 3] / 2 + 0.2)
    )
    assert complaints(run) == [EXAMPLES]


def test_jpeg_may_make_a_small_step_of_rounding(tmp_path):
    audit(out=tmp_path, change="rotate=12,jpeg=50")
    alter_examples(tmp_path, lambda x: (x + (torch.rand_like(x) < 0.1) / 1000).clamp(0, 1))
    found = feint.verify(tmp_path, trained("mlp"), DATA)
    assert found and "A few pixels of" in found.unchecked[0]
    alter_examples(tmp_path, lambda x: x * 0.9)
    assert complaints(tmp_path) == [EXAMPLES]


def test_a_forged_proof_or_a_dropped_threat_fails(run):
    robust = feint.load_run(run).robust
    forge(run, proved=robust)
    assert "counts follow from the inputs" in complaints(run)
    edit(run, change=None)
    assert complaints(run) == ["folder is whole"]


def test_resuming_and_comparing_need_the_same_limits(tmp_path):
    first = audit(out=tmp_path)
    assert audit(out=tmp_path, change="rotate=12deg").parameters == first.parameters
    for other in ({"change": "rotate=13"}, {"fill": "edge"}, {"change": None, "eps": 0}):
        with pytest.raises(FeintError, match="different run"):
            audit(out=tmp_path, **other)
        with pytest.raises(FeintError, match=r"everyday changes \(rotate=12 against"):
            feint.compare(tmp_path, audit(**other))
    assert feint.compare(tmp_path, first).verdict == "pass"
    blurred = Wrapped(trained("mlp"), lambda x: F.avg_pool2d(x, 3, 1, 1))
    assert feint.compare(first, audit(blurred)).regressed


@pytest.mark.parametrize("eps", [None, 0.03])
def test_a_run_that_is_cut_short_holds_and_goes_on(eps, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_INPUTS", 30)
    options = {"change": "rotate=12,fog=0.2", "eps": eps}

    def stop(progress):
        if progress.done > 33:
            raise KeyboardInterrupt

    assert audit(out=tmp_path, progress=stop, **options).interrupted
    assert feint.verify(tmp_path, trained("mlp"), DATA)
    whole, resumed = audit(**options), audit(out=tmp_path, **options)
    assert resumed.parameters == whole.parameters and resumed.robust.equal(whole.robust)


@pytest.mark.parametrize("eps", [None, 0.03])
def test_a_warm_start_tries_the_earlier_parameters(eps):
    first = audit(eps=eps)
    again = audit(eps=eps, change="rotate=12,shift=0.1", warm_start=first)
    assert not (again.robust & ~first.robust).any()
    fooled_by = again.search["fooled_by"]
    assert fooled_by["warm start"] + fooled_by.get("a random change", 0) >= first.fooled.sum()
    narrower = audit(eps=eps, change="rotate=4", warm_start=first)
    assert all(abs(one["rotate"]) <= 4 for one in narrower.parameters.values())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prove": True}, "prove the noise alone"),
        ({"method": "pgd"}, "take no --change"),
        ({"knowledge": "labels"}, "leave out --knowledge"),
        ({"mask": torch.ones(8, 8), "eps": 0.1}, "leave out --mask"),
        ({"eps": "0.1,0.2"}, "gives no curve"),
        ({"snr": 30}, "--snr for sound"),
        ({"norm": "l2"}, "give --eps too"),
        ({"input_range": "none"}, "black and white"),
        ({"change": "twist=3"}, "rotate, shift"),
        ({"change": "rotate"}, "like rotate=10"),
        ({"change": ["rotate=1", "rotate=2"]}, "twice"),
        ({"change": "shift=100"}, "too much"),
        ({"change": None, "fill": "edge"}, "--fill needs"),
        ({"fill": "pink"}, "black, white"),
        ({"data": (X.flatten(1), Y)}, "for pictures"),
        ({"data": (X.flatten(1), Y), "rate": 8000}, "the data is sound"),
    ],
)
def test_refusals_say_what_would_work(options, words):
    model = Watched(trained("mlp"))
    with pytest.raises(FeintError, match=words):
        audit(model, **options)
    assert model.forwards == 0


def test_a_random_model_is_refused():
    with pytest.raises(FeintError, match="turn its randomness off"):
        audit(Wrapped(trained("mlp"), lambda x: x + torch.randn_like(x) / 10))


@pytest.mark.parametrize("setting", ['["rotate=12"]', '"rotate=12"', "{ rotate = 12 }"])
def test_the_command_reads_its_changes_from_the_project(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X.numpy(), y=Y.numpy())
    (tmp_path / "net.py").write_text(
        "from small_models import trained\ndef make():\n    return trained('mlp')\n"
    )
    (tmp_path / "pyproject.toml").write_text(f"[tool.feint.audit]\nchange = {setting}\n")
    words = "audit net.py:make data.npz --effort quick --skip tampering --fail-under 99"
    done = CliRunner().invoke(app, [*words.split(), "--markdown", "a.md", "--junit", "a.xml"])
    assert done.exit_code == 1, done.output
    for text in (done.output, (tmp_path / "a.md").read_text(), (tmp_path / "a.xml").read_text()):
        assert "rotation by up to 12°" in text


def test_pixels_in_another_range_fall_alike(tmp_path):
    model, data = Wrapped(trained("mlp"), lambda x: x / 255), (X * 255, Y)
    result = audit(model, data, input_range=(0, 255), fill="white", out=tmp_path, png=True)
    assert result.robust.equal(audit(fill="white").robust) and feint.verify(tmp_path, model, data)


def test_a_radius_for_each_value_on_top(tmp_path):
    result = audit(eps=torch.full((1, 8, 8), 0.03), out=tmp_path)
    assert agrees(result.robust, audit().robust) and feint.verify(tmp_path, trained("mlp"), DATA)


@pytest.mark.parametrize("eps", [None, 0.02])
def test_a_quantised_onnx_file(eps, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    export(trained("mlp"), X, tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", file := tmp_path / "int8.onnx")
    result, run = audit(file, (X[:20], Y[:20]), eps=eps, out=tmp_path / "run"), own_runtime(file)
    examples = torch.stack(list(result.examples.values()))
    assert (run(examples).argmax(1) != Y[list(result.examples)]).all() and result.robust.any()
    assert feint.verify(tmp_path / "run", file, (X[:20], Y[:20]))


@pytest.mark.parametrize("eps", [None, 0.01])
def test_trees_are_searched_and_never_proved(eps):
    x, y = (part[:600] for part in digits())
    forest = RandomForestClassifier(5, max_depth=6, random_state=0).fit(x.flatten(1), y)
    result = audit(forest, (X[:20], Y[:20]), eps=eps, change={"rotate": 5})
    truth = survive(
        lambda x: torch.tensor(forest.predict(x.flatten(1))) == Y[:20], X[:20], {"rotate": 5}
    )
    assert agrees(result.robust, truth) and not result.proved.any()
