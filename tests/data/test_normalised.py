"""Data that a transform has normalised is audited in pixels, and normalised once."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
from truth import linear_problem, worst_margins
from typer.testing import CliRunner

import feint
from feint.cli import app
from feint.data.classes import Classes
from feint.data.normalised import Normalisation, find_normalisation
from feint.data.readers.images import InputSpec
from feint.models import timm

torchvision = pytest.importorskip("torchvision")
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")

MEAN, STD, EPS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 4 / 255
NORMALISE = v1.Normalize(MEAN, STD)
PLAIN, X, _ = linear_problem(3, (3, 6, 6), 100, seed=0)
X = (X * 255).round() / 255
Y = PLAIN(X).argmax(1)
ROBUST = worst_margins(PLAIN, X, Y, EPS, "linf") > 0
# The same function, for normalised inputs.
MODEL = nn.Sequential(nn.Flatten(), nn.Linear(108, 3))
MODEL[1].weight.data = PLAIN[1].weight.data * torch.tensor(STD).repeat_interleave(36)
MODEL[1].bias.data = PLAIN(torch.tensor(MEAN).repeat_interleave(36)[None]).data[0]


class Pictures(Dataset):
    def __init__(self, transform, rows=slice(None)):
        self.x, self.y, self.prepare = X[rows], Y[rows], transform

    def __len__(self):
        return len(self.x)

    def __getitem__(self, at):
        return self.prepare(self.x[at]), self.y[at]


def audit(data, model=MODEL, **more):
    return feint.audit(model, data, **{"eps": EPS, "skip": ["tampering"]} | more)


TWICE = v1.Compose(
    [v1.Normalize(0.5, 0.5), v2.Normalize([2 * m - 1 for m in MEAN], [2 * s for s in STD])]
)
HALVES = Pictures(NORMALISE, slice(30)), Pictures(v2.Normalize(MEAN, STD), slice(30, None))


@pytest.mark.parametrize(
    ("data", "more"),
    [
        (Pictures(v1.Compose([v1.CenterCrop(6), NORMALISE])), {}),
        (Pictures(v2.Compose([v2.Normalize(MEAN, STD), v2.CenterCrop(6)])), {}),
        (Pictures(nn.Sequential(NORMALISE)), {"mean": MEAN, "std": STD}),
        (Pictures(TWICE), {"input_range": (0, 1)}),
        (DataLoader(Subset(ConcatDataset(HALVES), range(100)), 7, shuffle=True), {}),
        ((NORMALISE(X), Y), {"normalised": "imagenet"}),
        ((NORMALISE(X), Y), {"normalised": NORMALISE}),
        (Pictures(lambda x: NORMALISE(x)), {"normalised": (MEAN, STD)}),
        (Pictures(v1.Normalize(0.5, 0.5)), {"mean": MEAN, "std": STD}),
        (Pictures(NORMALISE), {"eps": [[[EPS]]] * 3, "input_range": "3x1x1:0..1"}),
    ],
)
def test_eps_stays_in_pixels(data, more):
    result = audit(data, **more)
    assert 10 < ROBUST.sum() < 90
    assert result.robust.tolist() == ROBUST.tolist()
    assert all((example - X[at]).abs().max() <= EPS for at, example in result.examples.items())


def test_eight_bit_values_come_back_exactly_and_others_within_rounding():
    found, smooth = Normalisation(MEAN, STD), torch.linspace(0, 1, 10800).view(-1, 3, 6, 6)
    assert torch.equal(found.undo(NORMALISE(X)), X)
    assert torch.equal(found.undo(NORMALISE(X).permute(0, 2, 3, 1)), X.permute(0, 2, 3, 1))
    assert torch.equal(found.undo(NORMALISE(X).half()), X)
    assert (found.undo(NORMALISE(smooth)) - smooth).abs().max() < 1e-6


def test_the_transforms_of_published_weights_are_found():
    transform = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    data = torchvision.datasets.FakeData(transform=transform, target_transform=v1.Normalize(1, 2))
    assert find_normalisation(data) == (MEAN, STD)


def test_a_hubs_model_normalises_once(monkeypatch):
    found = timm.Normalised(MODEL, MEAN, STD), InputSpec(3), Classes()
    monkeypatch.setattr(timm, "from_timm", lambda *_: found)
    assert audit(Pictures(NORMALISE), "timm:net").robust.tolist() == ROBUST.tolist()


def test_a_range_in_normalised_units_keeps_them():
    radii = [[[EPS / std]] for std in STD]
    ends = [
        [[[(end - m) / s + slack]] for m, s in zip(MEAN, STD, strict=True)]
        for end, slack in ((0, -1e-6), (1, 1e-6))
    ]
    result = audit(Pictures(NORMALISE), eps=radii, input_range=ends)
    assert result.settings["loading"]["normalised"] == "none"
    assert result.robust.tolist() == ROBUST.tolist()


def test_it_is_stored_for_verify_whatever_form_the_data_then_has(tmp_path):
    result = audit(Pictures(NORMALISE), out=tmp_path)
    assert "mean 0.485, 0.456, 0.406" in result.settings["data"]
    assert feint.verify(tmp_path, MODEL, Pictures(NORMALISE))
    assert feint.verify(tmp_path, MODEL, (NORMALISE(X), Y))


def test_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=NORMALISE(X), y=Y)
    torch.save(MODEL, "model.pt")
    typed = ["model.pt", "data.npz", "--trust", "--eps", "4/255", "--out", "run", "--normalised"]
    said = CliRunner().invoke(app, ["audit", *typed, "0.485,0.456,0.406:0.229,0.224,0.225"])
    assert said.exit_code == 0, said.output
    assert feint.load_run("run").robust.tolist() == ROBUST.tolist()


def test_the_other_jobs_see_what_pixels_with_mean_and_std_show(tmp_path):
    def jobs(data, **more):
        hard = feint.hardening(MODEL, data, eps=EPS, epochs=1, **more)
        feint.stealth.scan(MODEL, data, out=tmp_path, overwrite=True, **more)
        assert feint.verify(tmp_path, MODEL, data)
        return (
            hard.before.robust.tolist(),
            hard.kept.model[1].weight.tolist(),
            feint.patch(MODEL, data, steps=2, area=0.3, **more).patch.tolist(),
            json.loads((tmp_path / "report.json").read_text())["settings"]["sample"],
            feint.poisoning.screen(MODEL, data, **more).scores.tolist(),
        )

    assert jobs(Pictures(NORMALISE)) == jobs(Pictures(lambda x: x), mean=MEAN, std=STD)


@pytest.mark.parametrize(
    ("data", "more", "words"),
    [
        (ConcatDataset([Pictures(NORMALISE), Pictures(v1.CenterCrop(6))]), {}, "several ways"),
        (Pictures(v1.RandomApply([NORMALISE])), {}, "by chance"),
        (Pictures(NORMALISE), {"normalised": "none"}, "outside the range"),
        ((X, Y), {"normalised": True}, "needs the mean and the std"),
        ((X, Y), {"normalised": "0.5:0"}, "needs the mean and the std"),
        ((X, Y), {"normalised": "0.5,0.5:0.2"}, "does not seem normalised"),
        (((X * 255).byte(), Y), {"normalised": "imagenet"}, "does not seem normalised"),
    ],
)
def test_mistakes_are_named(data, more, words):
    with pytest.raises(feint.FeintError, match=words):
        audit(data, **more)
