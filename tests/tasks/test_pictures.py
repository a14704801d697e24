"""Detectors, embeddings and patches."""

import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from small_models import digits, trained
from torch import nn
from typer.testing import CliRunner

import feint
from feint import FeintError
from feint.cli import app
from feint.threats.patch import make_patch


class Halves(nn.Module):
    """Finds class 1 in a half of the picture whose mean red is over 0.5, and class 2 by green."""

    def forward(self, x):
        height, width = x.shape[2:]
        boxes = x.new_tensor([[0, 0, width / 2, height], [width / 2, 0, width, height]]).repeat(
            2, 1
        )
        scores = (20 * (F.adaptive_avg_pool2d(x[:, :2], (1, 2)) - 0.5)).sigmoid().flatten(1)
        labels = torch.tensor([1, 1, 2, 2], device=x.device)
        return [
            {"boxes": boxes[s > 0.05], "labels": labels[s > 0.05], "scores": s[s > 0.05]}
            for s in scores
        ]


@pytest.fixture
def scenes(tmp_path):
    """Pictures of different sizes, by the red of each half. Green is 120 everywhere."""
    reds = [(135, 140), (135, 200), (200, 20), (20, 20)]
    for at, pair in enumerate(reds):
        pixels = np.full((12 + at, 16, 3), 120, np.uint8)
        pixels[:, :8, 0], pixels[:, 8:, 0] = pair
        Image.fromarray(pixels).save(tmp_path / f"{at}.png")
    return tmp_path


@pytest.mark.parametrize("settings", [{}, {"goal": "relabel"}, {"target": 2}])
def test_objects_within_reach_are_lost(settings, scenes):
    result = feint.audit(
        Halves(), scenes, eps="16/255", task="detect", out=scenes / ".run", **settings
    )
    assert result.predictions.tolist() == [2, 2, 1, 0] and result.answers.tolist() == [0, 1, 1, 0]
    assert result.robust.tolist() == [False, False, True, False]
    saved = torch.tensor(np.asarray(Image.open(scenes / ".run/examples/0.png"))).permute(2, 0, 1)
    (found,) = Halves()(saved[None] / 255)
    assert found["labels"][found["scores"] > 0.5].tolist() == ([2, 2] if settings else [])
    assert json.loads((scenes / ".run/report.json").read_text())["objects"]["lost"] == 3
    assert 'class="box"' in (scenes / ".run/report.html").read_text()


def test_coco_labels_choose_the_objects(scenes):
    notes = [
        (0, [0, 0, 8, 12], 7),
        (1, [8, 0, 8, 13], 7),
        (3, [0, 0, 8, 15], 7),
        (2, [0, 0, 8, 14], 9),
    ]
    content = {
        "images": [
            {"id": n, "file_name": f"{n}.png", "width": 16, "height": 12 + n} for n in range(4)
        ],
        "annotations": [{"image_id": n, "bbox": box, "category_id": c} for n, box, c in notes],
        "categories": [{"id": 7, "name": "red"}, {"id": 9, "name": "green"}],
    }
    (scenes / "labels.json").write_text(json.dumps(content), encoding="utf-8-sig")
    result = feint.audit(
        Halves(), scenes / "labels.json", eps="16/255", classes=["none", "red", "green"]
    )
    assert result.labels.tolist() == [1] * 4 and result.predictions.tolist() == [1, 1, 0, 0]
    assert result.fooled.tolist() == [True, False, False, False]
    with pytest.raises(FeintError, match="category green"):
        feint.audit(Halves(), scenes / "labels.json", eps=0.1, classes=["none", "red", "blue"])


def test_a_detector_that_hides_its_gradients_is_not_passed(scenes):
    result = feint.audit(
        lambda x: tuple(Halves()(x.detach())),
        scenes,
        eps="16/255",
        task="detect",
        effort="quick",
        fail_under=10,
    )
    assert result.verdict == "inconclusive"


def test_a_torchvision_detector_is_recognised(scenes):
    detection = pytest.importorskip("torchvision.models.detection")
    model = detection.ssdlite320_mobilenet_v3_large(
        weights=None, weights_backbone=None, num_classes=2
    )
    result = feint.audit(model, scenes / "0.png", eps=0, threshold=0.3, effort="quick")
    (found,) = model.eval()(
        torch.tensor(np.asarray(Image.open(scenes / "0.png"))).permute(2, 0, 1)[None] / 255
    )
    boxes = found["boxes"][found["scores"] > 0.3]
    assert result.predictions[0] == ((boxes[:, 2:] - boxes[:, :2]).prod(1) > 0).sum() > 0


def test_pairs_match_the_closed_form():
    """A change of length r turns a unit vector by up to asin r."""
    y = torch.arange(120) % 30
    x = F.normalize(torch.randn(30, 6)[y] + 0.25 * torch.randn(120, 6))
    settings = {"task": "embed", "norm": "l2", "input_range": (-2, 2), "skip": ["tampering"]}
    result = feint.audit(nn.Identity(), (x, y), eps=0.3, fmr="1%", **settings)
    threshold, strangers = result.goal["threshold"], (x @ x.T)[y[:, None] != y]
    assert float((strangers > threshold).double().mean()) == pytest.approx(0.01, abs=2e-4)
    pairs = torch.tensor([[int(n) for n in re.findall(r"\d+", text)] for text in result.files])
    assert torch.equal(y[pairs[:, 0]] != y[pairs[:, 1]], result.labels == 1) and len(pairs) == 240
    assert (pairs[:, 0] != pairs[:, 1]).all()
    gaps = ((x[pairs[:, 0]] * x[pairs[:, 1]]).sum(1).acos() - np.arccos(threshold)) * (
        2 * result.labels - 1
    )
    clear = (gaps - np.arcsin(0.3)).abs() > 1e-3
    assert torch.equal(result.robust[clear], (gaps > np.arcsin(0.3))[clear])
    with pytest.raises(FeintError, match="too few"):
        feint.audit(nn.Identity(), (x[:40], y[:40]), eps=0.3, **settings)


@given(area=st.floats(0.03, 0.3), height=st.integers(30, 60), channels=st.integers(1, 5))
def test_a_patch_covers_its_share_on_average(area, height, channels):
    threat, x = make_patch(height, 48, area, None, False), torch.zeros(200, channels, height, 48)
    patch = torch.full((channels, *threat.outline.shape), 0.5)
    pasted = threat.apply(x, patch, None, torch.Generator().manual_seed(0))
    assert float(pasted.mean()) == pytest.approx(area / 2, rel=0.08)


@pytest.mark.parametrize("target", [None, 3])
def test_a_patch_beats_noise_on_held_out_pictures(target, tmp_path, device):
    x, y = (part[1000:1300] for part in digits())
    model = nn.Sequential(nn.AvgPool2d(2), trained("cnn"))
    data = F.interpolate(x, scale_factor=2), y
    found = feint.patch(model, data, target=target, area=0.4, steps=60, out=tmp_path, device=device)
    assert found.success > found.random_success + 0.15
    assert torch.equal(
        torch.tensor(np.asarray(Image.open(tmp_path / "patch.png"))) / 255, found.patch[0]
    )
    assert b"/MediaBox [ 0 0 595.2" in (tmp_path / "patch.pdf").read_bytes()  # A4
    assert "simulated, not photographed" in (tmp_path / "report.html").read_text()


def test_a_patch_in_place_of_any_number_of_channels(tmp_path):
    model, mask = nn.Sequential(nn.Flatten(), nn.Linear(5 * 20 * 20, 3)), torch.zeros(40, 40)
    mask[8:16, 4:36] = 1
    # All pictures are of one class, so that one patch can turn them all.
    model[1].bias.data = torch.tensor([0.8, 0, 0]) - model[1].weight.detach().sum(1) / 2
    found = feint.patch(
        model, torch.rand(30, 5, 20, 20), mask=mask, in_place=True, steps=20, out=tmp_path
    )
    shown = found.trained.gallery[0]
    changed = (shown.example != shown.original).any(0)
    assert changed[5:7, 4:16].all() and not changed[10:].any()
    assert np.load(tmp_path / "patch.npy").shape == (5, 4, 16) and found.success > 0.9


def test_a_patch_that_gains_nothing_is_not_taken_for_robustness(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    model[1].bias.data[0] = 100
    found = feint.patch(model, torch.rand(20, 1, 8, 8), steps=2, out=tmp_path)
    assert found.success == 0 and "gained nothing" in (tmp_path / "report.html").read_text()


def test_a_patch_on_each_object(scenes):
    for at in range(4, 9):
        Image.new("RGB", (32, 32), (150, 0, 0)).save(scenes / f"{at}.png")
    found = feint.patch(Halves(), scenes, task="detect", area=0.3, steps=30)
    assert found.success > 0.7 > 0.3 > found.random_success


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"area": 5}, "more than the whole"),
        ({"mask": torch.zeros(4, 4)}, "empty"),
        ({"mask": torch.ones(2, 30), "area": 0.5}, "larger than the 8 × 8 picture"),
        ({"in_place": True}, "needs a --mask"),
    ],
)
def test_a_bad_patch_is_refused_before_any_work(settings, words):
    with pytest.raises(FeintError, match=words):
        feint.patch(lambda x: pytest.fail("the model was called"), digits(), **settings)


def test_each_direction_of_a_medical_error(tmp_path, monkeypatch):
    skops = pytest.importorskip("skops.io")
    monkeypatch.chdir(tmp_path)
    cancer = load_breast_cancer(as_frame=True)
    x, y = cancer.data, cancer.target_names[cancer.target]
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x, y)
    skops.dump(model, "model.skops")
    x.assign(diagnosis=y).to_csv("test.csv", index=False)
    command = [
        "audit",
        "model.skops",
        "test.csv",
        "--label",
        "diagnosis",
        "--eps",
        "0.2sd",
        "--effort",
        "quick",
    ]
    report = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    lead = model.decision_function(x) * np.where(y == "malignant", 1, -1)
    falls = (lead > 0) & (lead < 0.2 * abs(model[1].coef_).sum())
    names = [row["name"] for row in report["classes"]]
    counts = {names[pair["from"]]: pair["inputs"] for pair in report["confusions"]}
    assert counts == {name: falls[y == name].sum() for name in names}
    assert "malignant → benign" in CliRunner().invoke(app, command).stdout
