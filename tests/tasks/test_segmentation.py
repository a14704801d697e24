"""Segmentation, against every corner of the threat and against counts made here."""

import copy
import itertools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

import feint
from feint.data.load import open_data
from feint.data.readers.images import InputSpec, centre_crop
from feint.search import pixels

EPS = 0.05


class Around(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def case(kind="network", classes=3, count=4, side=8, channels=3):
    """A model, pictures, and the model's own masks with a row ignored and a pixel changed."""
    torch.manual_seed(0)
    model = {
        "pixel": lambda: nn.Conv2d(channels, classes, 1),
        "window": lambda: nn.Conv2d(channels, classes, 3, padding=1),
        "network": lambda: nn.Sequential(
            nn.Conv2d(channels, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, classes, 1)
        ),
    }[kind]().requires_grad_(False)
    x = torch.randint(256, (count, channels, side, side)) / 255
    [*model.parameters()][-1].sub_(model(x).mean((0, 2, 3)))
    y = model(x).argmax(1) if classes > 1 else (model(x)[:, 0] > 0).long()
    y[:, 0], y[:, 1, 0] = 255, (y[:, 1, 0] + 1) % max(classes, 2)
    return model, x, y


def audit(model, data, **options):
    return feint.audit(model, data, **{"eps": EPS, "task": "segment", "effort": "quick"} | options)


def attacked(result, x):
    return torch.stack([result.examples.get(at, one) for at, one in enumerate(x)])


def test_a_linear_model_of_each_pixel_is_decided_exactly():
    model, x, y = case("pixel", classes=4)
    right = model(x).argmax(1) == y
    for signs in itertools.product((-EPS, EPS), repeat=3):
        right &= model((x + torch.tensor(signs).view(3, 1, 1)).clamp(0, 1)).argmax(1) == y
    for one in (model, Around(model, lambda f, x: f(x).softmax(1))):
        result = audit(one, (x, y))
        assert result.counts.robust.tolist() == right.sum((1, 2)).tolist()
        assert result.robust_accuracy == result.proved_accuracy == right.sum().item() / 224
        assert 0 < result.robust_accuracy < result.clean_accuracy == 220 / 224
        assert "exact" in result.sections()[0].note


def test_pixels_that_share_inputs_are_proved_one_by_one_and_attacked_together():
    model, x, y = case("window", count=12, side=3, channels=1)
    corners = torch.tensor(list(itertools.product((-0.15, 0.15), repeat=9))).view(-1, 1, 1, 3, 3)
    right = model((x + corners).clamp(0, 1).flatten(0, 1)).argmax(1).view(-1, *y.shape) == y
    result = audit(model, (x, y), eps=0.15, effort="standard")
    assert result.counts.proved.tolist() == right.all(0).sum((1, 2)).tolist()
    assert result.counts.robust.sum() <= right.sum((2, 3)).amin(0).sum()
    assert result.proved_accuracy < result.robust_accuracy
    assert "between" in result.sections()[0].note


def test_a_linear_model_that_reads_the_whole_picture_gets_no_proof():
    model, x, y = case("pixel")
    wide = Around(model, lambda f, x: f(x + 1e-3 * x.mean((2, 3), keepdim=True)))
    assert audit(wide, (x, y)).proved_accuracy == 0


def test_the_figures_are_those_of_the_examples_and_the_gate_counts_pixels():
    model, x, y = case()
    result = feint.audit(model, TensorDataset(x, y), eps=EPS)  # masks leave no doubt of the task
    points = attacked(result, x)
    assert (points - x).abs().max() <= EPS + 1e-7
    found, counted = model(points).argmax(1), y != 255
    share = (found == y).sum().item() / 224
    assert result.robust_accuracy == result.curve[EPS] == share < result.clean_accuracy
    ious = [
        ((found == c) & (y == c)).sum() / (((found == c) | (y == c)) & counted).sum()
        for c in range(3)
    ]
    record = result.record()
    assert record["pixels"]["robust_mean_iou"] == pytest.approx(float(sum(ious)) / 3)
    assert record["robust"]["accuracy"] == share and result.verdict == "measured"
    for offset, verdict in ((-0.1, "pass"), (0.1, "fail")):
        result.fail_under = 100 * share + offset
        assert result.verdict == verdict


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: {"aux": -f(x), "out": f(x)},
        lambda f, x: (f(x), x),
        lambda f, x: (200 * f(x)).softmax(1),
        lambda f, x: f(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1),
    ],
)
def test_other_forms_of_one_model_lose_as_many_pixels(call):
    model, x, y = case()
    plain, other = audit(model, (x, y)), audit(Around(model, call), (x, y))
    assert other.clean_accuracy == plain.clean_accuracy
    assert other.robust_accuracy == pytest.approx(plain.robust_accuracy, abs=0.02)


@pytest.mark.parametrize(
    "call", [lambda f, x: f(x)[:, 0], lambda f, x: f(x).sigmoid(), lambda f, x: f(x).sigmoid() + 0]
)
def test_a_single_map_with_masks_in_black_and_white(call):
    model, x, _ = case("pixel", classes=1)
    y = model(x)[:, 0] > 0
    weights, low, high = model.weight[0], (x - EPS).clamp(min=0), (x + EPS).clamp(max=1)
    lowest, highest = (model(a.where(weights > 0, b))[:, 0] for a, b in ((low, high), (high, low)))
    result = audit(Around(model, call), (x.permute(0, 2, 3, 1), 255 * y.byte()))
    assert result.total == y.numel() and result.clean_accuracy == 1
    assert result.counts.robust.sum() == ((lowest > 0) | (highest <= 0)).sum()


def test_a_smaller_map_is_scaled_up_and_no_labels_mean_stability():
    model, x, _ = case()
    small = Around(model, lambda f, x: F.avg_pool2d(f(x), 2))
    result = audit(small, x)
    before, after = (
        F.interpolate(small(one), 8, mode="bilinear").argmax(1) for one in (x, attacked(result, x))
    )
    assert not result.labelled
    assert result.robust_accuracy == (before == after).double().mean() < 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda f, x: (8 * f(x)).round(), "blind"),
        (lambda f, x: f(x + 1e-3 * (1e6 * x).sin()), "masked"),
        (lambda f, x: torch.from_numpy(np.sin(9 * x.detach().numpy())), "blind"),
    ],
)
def test_hidden_gradients_earn_no_pass(call, cause):
    model, x, y = case()
    result = audit(Around(model, call), (x, y), fail_under=5)
    assert result.verdict == "inconclusive" and cause in result.search["unsettled_by"]
    assert result.counts.settled.sum() == 0


@pytest.mark.parametrize(
    "call", [lambda f, x: f(x.detach()), lambda f, x: torch.from_numpy(f(x).detach().numpy())]
)
def test_a_detached_model_is_searched_like_the_plain_one(call):
    model, x, y = case()
    hidden = audit(Around(model, call), (x, y))
    assert hidden.robust_accuracy == pytest.approx(audit(model, (x, y)).robust_accuracy, abs=0.02)


def test_a_search_that_was_still_gaining_is_unsettled(monkeypatch):
    monkeypatch.setattr(pixels, "_RUNS", (pixels._Run(2, 0.99), pixels._Run(8, 0.0)))
    model, x, y = case()
    result = audit(model, (x, y), fail_under=5)
    assert result.unsettled.all() and result.search["unsettled_by"] == {"gaining": 4}
    assert result.verdict == "inconclusive"


def test_a_model_that_sees_only_background_does_not_pass():
    model, x, y = case()
    model[2].bias[0] += 100
    assert audit(model, (x, y), fail_under=5).verdict == "inconclusive"


def folder(root, x, y):
    """Pictures with a palette mask and a grey one in turn."""
    for name in ("images", "masks"):
        (root / name).mkdir(parents=True)
    for at, (picture, mask) in enumerate(zip(x, y, strict=True)):
        levels = (255 * picture).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(levels).save(root / f"images/{at}.png")
        image = Image.fromarray(mask.byte().numpy())
        if at % 2:
            image.putpalette([(37 * n) % 256 for n in range(768)])
        image.save(root / f"masks/{at}{'_mask' * (at == 2)}.png")
    return root


def test_a_folder_gives_what_its_arrays_give_and_its_run_verifies(tmp_path):
    model, x, y = case()
    data, run = folder(tmp_path / "data", x, y), tmp_path / "run"
    result = feint.audit(model, data, eps=EPS, out=run, png=True)
    assert result.counts.robust.equal(audit(model, (x, y), effort="standard").counts.robust)
    assert feint.load_run(run).robust_accuracy == result.robust_accuracy
    assert "True mask" in (run / "report.html").read_text()
    assert json.loads((run / "report.json").read_text())["pixels"]["total"] == 224
    assert feint.verify(run, model, data)

    file = run / "examples/shard-00000.safetensors"
    examples = load_file(file)
    save_file(examples | {"0": x[0].lerp(examples["0"], 0.5)}, file)
    checks = feint.verify(run, model, data).checks
    assert checks["The task's own figures are the model's"] == ["input 0"]


def test_verify_repeats_proofs_and_compare_counts_pixels(tmp_path):
    model, x, y = case("pixel", count=8)
    old = audit(model, (x, y), out=tmp_path)
    assert feint.verify(tmp_path, model, (x, y))
    worse = copy.deepcopy(model)
    worse.bias[0] += 0.2
    comparison = feint.compare(old, new := audit(worse, (x, y)))
    change = comparison.changes["Robust pixel accuracy"]
    assert change.difference == pytest.approx(new.robust_accuracy - old.robust_accuracy)
    assert comparison.verdict == "fail" and feint.compare(old, old).verdict == "pass"


def test_masks_are_scaled_and_cropped_with_their_pictures(tmp_path):
    blocks = torch.arange(8).view(1, 2, 4) * 30
    y = blocks.repeat_interleave(8, 1).repeat_interleave(8, 2)
    x = y[:, None].expand(-1, 3, -1, -1).byte()
    spec = InputSpec(3, centre_crop(6, 6), (6, 6), masks=True)
    for data in (folder(tmp_path, x / 255, y), (x, y)):
        [(picture, mask)] = open_data(data, spec)[0].read(None)
        expected = blocks[:, :, 1:3].repeat_interleave(3, 1).repeat_interleave(3, 2)
        assert np.array_equal(mask, expected)
        assert np.array_equal(picture[0, 0, 1::3, 1::3], expected[0, 1::3, 1::3])


def test_a_hugging_face_model_brings_its_task_size_and_numbering(tmp_path):
    library = pytest.importorskip("transformers")
    _, x, y = case(count=1, side=16)
    sizes = {"depths": [1] * 4, "hidden_sizes": [4] * 4, "num_attention_heads": [1] * 4}
    config = library.SegformerConfig(num_labels=2, decoder_hidden_size=4, **sizes)
    library.SegformerForSemanticSegmentation(config).save_pretrained(tmp_path / "model")
    processor = library.SegformerImageProcessor(size=32, do_reduce_labels=True)
    processor.save_pretrained(tmp_path / "model")
    result = feint.audit(f"hf:{tmp_path / 'model'}", folder(tmp_path / "data", x, y), eps=0)
    assert result.task_columns["labelled"].tolist() == [[4 * int((y == c).sum()) for c in (1, 2)]]


def test_one_picture_has_a_run_too(tmp_path):
    model, x, y = case(count=1)
    audit(model, (x, y), out=tmp_path)
    assert (tmp_path / "figure.png").exists()


def test_pictures_may_differ_in_size(tmp_path):
    model, x, y = case("pixel", count=2)
    data = folder(tmp_path, [x[0], x[1, :, :6]], [y[0], y[1, :6]])
    result = audit(model, data)
    assert result.counts.total.tolist() == [56, 40]
    assert result.robust_accuracy == result.proved_accuracy


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: (root / "masks/0.png").unlink(), "has no mask"),
        (lambda root: (root / "images/0.png").unlink(), "has no picture"),
        (lambda root: Image.new("L", (4, 4)).save(root / "masks/0.png"), "of its own size"),
        (lambda root: Image.new("RGB", (8, 8), "red").save(root / "masks/0.png"), "in colour"),
        (lambda root: Image.new("L", (8, 8), 7).save(root / "masks/0.png"), "--ignore 7"),
        (lambda root: (root / "masks/0.png").write_text("no"), "cannot be read"),
    ],
)
def test_a_bad_folder_is_explained(tmp_path, change, message):
    model, x, y = case()
    change(folder(tmp_path, x, y))
    with pytest.raises(feint.FeintError, match=message):
        audit(model, tmp_path)


def test_bad_arrays_models_and_options_are_explained():
    model, x, y = case()
    for one, data, options, message in [
        (model, (x, y / 255), {}, "fractions"),
        (model, (x, y[:, 0, 0]), {}, "not masks"),
        (model, (x, y), {"ignore": "none"}, "label 255"),
        (model, (x, y), {"ignore": "void"}, "not a label"),
        (model, (x, y), {"eps": [0.1, 0.2]}, "one radius"),
        (model, (x, y), {"prove": True}, "search of its own"),
        (Around(model, lambda f, x: f(x).argmax(1)), (x, y), {}, "before the argmax"),
        (Around(model, lambda f, x: f(x).mean((2, 3))), (x, y), {}, "must return"),
        (Around(model, lambda f, x: f(x + torch.rand_like(x))), (x, y), {}, "random models"),
    ]:
        with pytest.raises(feint.FeintError, match=message):
            audit(one, data, **options)
