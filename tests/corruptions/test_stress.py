"""The stress test, on models whose answers under a change are known without Feint."""

import json
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from typer.testing import CliRunner

import feint
from feint import FeintError, schema
from feint.cli import app
from feint.corruptions import evaluator
from feint.corruptions.storage import load_stress, write_stress
from feint.runs.folder import RunFolder
from feint.threats.transforms import CHANGES

#: Plain grey pictures. Those over 0.6 are class 1; none lies on a tie under any brightening.
GREYS = (torch.arange(40) + 0.5) / 40
X, Y = GREYS.view(-1, 1, 1, 1).expand(-1, 1, 12, 12).clone(), (GREYS > 0.6).long()
FEW = ["brightness", "shift"]


class Bright(nn.Module):
    """Class 1 if the mean is over a level."""

    def __init__(self, level=0.6):
        super().__init__()
        self.register_buffer("level", torch.tensor(level))

    def forward(self, x):
        lead = x.flatten(1).mean(1) - self.level
        return torch.stack([-lead, lead], 1)


def brightened(level=0.6):
    """The accuracy of `Bright` at each strength, by arithmetic."""
    steps = CHANGES["brightness"].strengths(12, 12)
    return pytest.approx([float(((GREYS + by > level) == Y).double().mean()) for by in steps])


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(evaluator, "_PART_VALUES", 10 * X[0].numel())


def test_the_table_and_the_gate_follow_from_arithmetic(device):
    found = feint.stress(Bright().to(device), (X, Y))
    assert list(found.accuracy) == list(CHANGES) and found.clean_accuracy == 1
    assert found.accuracy["brightness"] == brightened()
    assert found.accuracy["defocus"] == found.accuracy["resolution"] == (1,) * 5
    assert found.costs_ten_points("brightness") == 0.1 and not found.costs_ten_points("defocus")
    assert found.lowest_accuracy == min(five[2] for five in found.accuracy.values())
    for gate, verdict in ((None, "measured"), (70, "pass"), (70.1, "fail")):
        assert (
            feint.stress(Bright(), (X, Y), change="brightness", fail_under=gate).verdict == verdict
        )


def test_other_forms_of_the_same_model_and_data_agree():
    forms = [
        (Bright(), (X.permute(0, 2, 3, 1), Y), {}),
        (Bright(), (X[:, 0], Y), {}),
        (Bright(), X, {}),
        (Bright(0.2), (X, Y), {"mean": 0.5, "std": 0.5}),
        (Bright(0.2), (2 * X - 1, Y), {"input_range": (-1, 1)}),
        (lambda x: (np.asarray(x).mean((1, 2, 3)) > 0.6).astype(int), (X, Y), {}),
    ]
    for model, data, options in forms:
        found = feint.stress(model, data, change="brightness", **options)
        assert found.accuracy["brightness"] == brightened()


def test_results_do_not_depend_on_batches_parts_or_the_copy(monkeypatch):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(800, 4)
    net, x = nn.Sequential(*layers).eval(), torch.rand(12, 3, 12, 12)
    usual = feint.stress(net, x)
    assert "copy" in usual.settings["ran_on"] and 0 < usual.right.float().mean() < 1
    monkeypatch.setattr(evaluator, "_PART_VALUES", 5 * x[0].numel())
    other = feint.stress(net, x, batch_size=7, fast=False)
    assert other.right.equal(usual.right) and "copy" not in other.settings["ran_on"]
    assert not feint.stress(net, x, change="noise", seed=1).right.equal(
        usual.counts("noise")[0][:, None]
    )


def test_close_calls_are_the_models_own(monkeypatch):
    monkeypatch.setattr("feint.engine.fast_copy.copy.deepcopy", lambda *_: Bright(0.6001))
    x = torch.cat([X, torch.full_like(X[:1], 0.60005)])
    found = feint.stress(Bright(), (x, torch.cat([Y, Y[-1:]])), change="defocus")
    assert "copy" in found.settings["ran_on"] and found.lowest_accuracy == 1


def test_quantities_and_several_labels():
    mean = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    found = feint.stress(mean, X[:16], tolerance=0.25, change="brightness")
    assert found.accuracy["brightness"] == (1, 1, 0, 0, 0)
    levels = torch.tensor([0.2, 0.6])
    labels = (GREYS[:, None] > levels).long()
    found = feint.stress(lambda x: 9 * (mean(x) - levels), (X, labels), change="brightness")
    right = [
        ((GREYS[:, None] + by > levels) == labels).all(1) for by in found.strengths["brightness"]
    ]
    assert found.goal["task"] == "multilabel" and found.right[:, 0].equal(
        torch.stack(right, 1).int()
    )


def test_pairs_of_embeddings():
    x = torch.eye(3).repeat(4, 1).view(12, 3, 1, 1).expand(-1, -1, 8, 8) / 2
    colour = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    given = {"task": "embed", "threshold": 0.7, "change": ["rotate", "fog"]}
    found = feint.stress(colour, (x, torch.arange(12) % 3), **given)
    assert len(found) == 24 and found.accuracy["rotate"] == (1,) * 5
    assert found.record()["counted"] == "pairs"


def squares(folder, sizes):
    """A white square on black for each size, off the centre, and its box in pixels."""
    folder.mkdir(parents=True)
    for at, (height, width) in enumerate(sizes):
        pixels, (left, top) = np.zeros((height, width), np.uint8), (width // 5, height // 4 + at)
        pixels[top : top + 20, left : left + 20] = 255
        Image.fromarray(pixels).save(folder / f"{at}.png")
        yield pixels, [left, top, 20, 20]


SIZES, GEOMETRIC = [(64, 80), (64, 80), (72, 60), (80, 80)], ["rotate", "shift", "scale"]


def test_masks_move_with_their_pictures(tmp_path):
    (tmp_path / "masks").mkdir()
    for at, (pixels, _) in enumerate(squares(tmp_path / "images", SIZES)):
        Image.fromarray(pixels // 255).save(tmp_path / f"masks/{at}.png")
    found = feint.stress(lambda x: x.mean(1, keepdim=True) - 0.5, tmp_path, change=GEOMETRIC)
    assert found.goal["task"] == "segment" and min(map(min, found.accuracy.values())) > 0.99
    for (height, width), totals in zip(SIZES, found.counts("shift")[1].tolist(), strict=True):
        for by, total in zip(CHANGES["shift"].strengths(height, width), totals, strict=True):
            assert total in ((height - by) * width, height * (width - by))
    assert "in proportion" in dict(found.sections()[0].lines)["Strengths"]


def test_a_segmenter_may_give_only_classes():
    x = torch.rand(4, 1, 12, 12)
    data = x, (3 * x[:, 0]).long()
    centres = (torch.arange(3).view(3, 1, 1) + 0.5) / 3
    scores = feint.stress(lambda x: -(x - centres).abs(), data, change=["noise", "rotate"])
    labels = feint.stress(lambda x: (x - centres).abs().argmin(1), data, change=["noise", "rotate"])
    assert labels.clean_accuracy == 1 > labels.lowest_accuracy and labels.right.equal(scores.right)


class Outline(nn.Module):
    """Finds the box around all that is bright."""

    def forward(self, x):
        found = []
        for picture in x.mean(1):
            where = (picture > 0.5).nonzero().flip(1).float()
            boxes = (
                torch.cat([where.amin(0), where.amax(0) + 1])[None]
                if len(where)
                else x.new_zeros(0, 4)
            )
            ones = x.new_ones(len(boxes))
            found.append({"boxes": boxes, "labels": ones.long(), "scores": ones})
        return found


def test_boxes_move_and_objects_that_leave_do_not_count(tmp_path):
    boxes = [box for _, box in squares(tmp_path / "images", SIZES)]
    coco = {
        "images": [
            {"id": at, "file_name": f"{at}.png", "height": height, "width": width}
            for at, (height, width) in enumerate(SIZES)
        ],
        "categories": [{"id": 1, "name": "square"}],
        "annotations": [
            {"image_id": at, "category_id": 1, "bbox": b} for at, b in enumerate(boxes)
        ],
    }
    (file := tmp_path / "coco.json").write_text(json.dumps(coco))
    found = feint.stress(Outline(), file, change=GEOMETRIC, out=tmp_path / "run")
    assert found.right.equal(found.total) and found.total.all()
    assert feint.verify(tmp_path / "run", Outline(), file)

    x = torch.zeros(16, 1, 56, 56)
    x[..., 20:36, :4] = 1  # a shift to the left takes at least half of it out of the frame
    right, total = feint.stress(Outline(), x, task="detect", change="shift").counts("shift")
    assert right.equal(total) and 0 < total[:, -1].sum() < len(x)


@pytest.mark.parametrize(
    ("model", "data", "doubt"),
    [(Bright(), (X, 1 - Y), "near chance"), (Bright(9.0), X, "the same answer")],
)
def test_a_useless_model_is_inconclusive(model, data, doubt):
    found = feint.stress(model, data, change="fog")
    assert found.verdict == "inconclusive" and doubt in found.doubts[0]


def test_a_model_near_chance_is_not_tested_to_the_end(monkeypatch, small_parts):
    monkeypatch.setattr("feint.data.shards._SHARD_INPUTS", 30)
    found = feint.stress(Bright(), (X, 1 - Y), change="fog", fail_under=0)
    assert found.verdict == "inconclusive" and len(found) == 10


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y), {"change": "smoke"}, "rotate, shift"),
        ((X, Y), {"change": "rotate=10"}, "the name alone"),
        ((X.flatten(1), Y), {}, "changes pictures"),
        (X, {"fail_under": 50}, "needs labels"),
    ],
)
def test_bad_input_gets_a_sentence(data, options, message):
    with pytest.raises(FeintError, match=message):
        feint.stress(Bright(), data, **options)


def test_an_interrupted_run_goes_on_and_is_read_back(tmp_path, small_parts):
    def stop(now):
        if now.done > 20:
            raise KeyboardInterrupt

    seen, given = [], {"change": FEW, "out": tmp_path / "run", "fail_under": 10}
    first = feint.stress(Bright(), (X, Y), progress=stop, **given)
    assert (len(first), first.verdict) == (20, "inconclusive")
    assert feint.verify(given["out"], Bright(), (X, Y))
    assert feint.compare(first, first).verdict == "inconclusive"
    again = feint.stress(Bright(), (X, Y), progress=lambda now: seen.append(now.done), **given)
    assert seen[:3] == [10, 20, 25] and again.verdict == "pass" and len(again.strips) == 2
    assert again.right.equal(feint.stress(Bright(), (X, Y), change=FEW).right)
    assert feint.load_run(given["out"]).record() == again.record()
    assert feint.stress(Bright(), (X, Y), **given).cost == again.cost
    with pytest.raises(FeintError, match="another change"):
        feint.stress(Bright(), (X, Y), **given | {"change": "fog"})


def test_verify_finds_another_model_other_data_and_forgeries(tmp_path):
    def failed(model=None, data=(X, Y)):
        checks = feint.verify(run, model or Bright(), data).checks
        return [claim for claim, problems in checks.items() if problems]

    found = feint.stress(Bright(), (X, Y), change=FEW, out=(run := tmp_path / "run"), fail_under=90)
    assert found.verdict == "fail" and failed() == []
    assert failed(Bright(0.5)) == ["The model is the same"]
    assert failed(data=(X.flip(0), Y.flip(0))) != []

    tensors = load_file(run / "inputs.safetensors")
    save_file(tensors | {"right": tensors["total"].clone()}, run / "inputs.safetensors")
    assert "The counts follow from the inputs" in failed()
    # A forger who writes all of the files again.
    forged, key = load_stress(run), json.loads((run / "report.json").read_text())["key"]
    with RunFolder(run, overwrite=True) as folder:
        write_stress(folder, forged, key, "")
    assert feint.load_run(run).verdict == "pass" and failed() == ["Every figure comes out again"]


def test_compare_names_the_change_that_got_worse():
    keep = (GREYS < 0.4) | (GREYS > 0.6)  # so that both models are right on all of them
    data = X[keep], Y[keep]
    old, new = (feint.stress(Bright(level), data, change=FEW) for level in (0.6, 0.4))
    worse = [name for name, one in feint.compare(old, new).changes.items() if one.worse]
    assert worse == ["Accuracy under brightness"] and feint.compare(old, old).verdict == "pass"
    with pytest.raises(FeintError, match="differ in their changes"):
        feint.compare(old, feint.stress(Bright(), data, change="fog"))
    with pytest.raises(FeintError, match="Only one"):
        feint.compare(old, feint.audit(Bright(), data, eps=0.01, skip=["tampering"]))


def test_the_command_writes_for_ci(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X, y=Y)
    Path("model.py").write_text(f"from {__name__} import Bright\ndef build(): return Bright()")
    Path("pyproject.toml").write_text("[tool.feint]\nchange = { rotate = 10 }")  # an audit's
    words = "stress model.py:build data.npz --fail-under 99 --out run --json"
    done = CliRunner().invoke(app, f"{words} --markdown s.md --junit j.xml")
    assert done.exit_code == 1, done.output
    report = json.loads(done.stdout)
    jsonschema.validate(report, json.loads(schema.FILE.read_text()))
    assert report["changes"]["brightness"]["accuracy"] == brightened()
    assert "| Brightness | 90.0% at 10% |" in Path("s.md").read_text()
    assert ElementTree.parse("j.xml").find(".//failure") is not None
    assert Path("run/report.html").read_text().count('class="plot"') == len(CHANGES)
    assert CliRunner().invoke(app, "compare run run").exit_code == 0
    done = CliRunner().invoke(
        app, "stress model.py:build data.npz --change fog --change zoom --json"
    )
    assert list(json.loads(done.stdout)["changes"]) == ["scale", "fog"]
