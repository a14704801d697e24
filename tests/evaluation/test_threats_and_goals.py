"""Audits under other threats, goals and knowledge, against exact answers."""

import csv
import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.optimize import linprog
from sklearn.linear_model import LinearRegression, LogisticRegression
from small_models import Watched, Wrapped, digits, trained
from torch import nn
from truth import linear_problem, smallest_changes, worst_margins

import feint
from feint import FeintError


def audit(*args, **settings):
    return feint.audit(*args, skip=["tampering"], **settings)


def lead(model, point, eps, winners, losers):
    """By how much every winner can be put ahead of every loser, by linear programming."""
    weight, bias = (p.detach().double().numpy() for p in model[1].parameters())
    pairs = list(itertools.product(winners, losers))
    return -linprog(
        [0] * len(point) + [-1],
        [[*(weight[b] - weight[a]), 1] for a, b in pairs],
        [bias[a] - bias[b] for a, b in pairs],
        bounds=[(max(0, v - eps), min(1, v + eps)) for v in point.tolist()] + [(None, None)],
    ).fun


def test_a_target_among_many_rivals_is_seldom_missed():
    model, x, y = linear_problem(10, (60,), 400, seed=2)
    target = torch.randint(10, (400,), generator=torch.Generator().manual_seed(2))
    pairs = zip(x, target.tolist(), strict=True)
    best = torch.tensor([lead(model, p, 0.12, [t], set(range(10)) - {t}) for p, t in pairs])
    result = audit(model, (x, y), eps=0.12, target=target)
    assert not result.fooled[best < 0].any()
    assert ((best > 0) & (target != y) & ~result.fooled).sum() <= 7


def test_targets_match_linear_programming():
    model, x, y = linear_problem(5, (20,), 80, seed=4)
    target = torch.randint(5, (80,))
    best = torch.tensor(
        [
            lead(model, p, 0.1, [t], set(range(5)) - {t})
            for p, t in zip(x, target.tolist(), strict=True)
        ]
    )
    result = audit(model, (x, y), eps=0.1, target=target)
    clear = best.abs() > 0.02
    assert 10 < result.fooled.sum() < 60
    assert torch.equal(result.fooled[clear], ((best > 0) & (target != y))[clear])
    assert torch.equal(result.exempt, target == y) and result.verdict == "measured"
    assert all(model(p[None]).argmax() == target[at] for at, p in result.examples.items())


def test_top_k_matches_linear_programming():
    model, x, y = linear_problem(5, (20,), 60, seed=5)
    pairs = [itertools.combinations(set(range(5)) - {label}, 2) for label in y.tolist()]
    best = torch.tensor(
        [max(lead(model, x[at], 0.08, two, [int(y[at])]) for two in pairs[at]) for at in range(60)]
    )
    result, clear = audit(model, (x, y), eps=0.08, top_k=2), best.abs() > 0.02
    assert 10 < result.fooled.sum() < 50
    assert torch.equal(result.fooled[clear], (best > 0)[clear])


def test_a_mask_is_a_model_of_fewer_inputs(tmp_path):
    model, x, y = linear_problem(4, (1, 6, 6), 80, seed=6)
    mask = torch.rand(6, 6) < 0.5
    Image.fromarray(mask.numpy()).save(tmp_path / "mask.png")
    result = audit(model, (x, y), eps=0.1, mask=tmp_path / "mask.png")
    for at in range(80):
        part = nn.Sequential(nn.Flatten(), nn.Linear(int(mask.sum()), 4))
        part[1].weight.data = model[1].weight[:, mask.flatten()]
        part[1].bias.data = model(x[at : at + 1] * ~mask)[0]
        worst = worst_margins(part, x[at, :, mask], y[at : at + 1], 0.1, "linf")
        assert result.robust[at] == (worst > 0)


@pytest.mark.parametrize(
    ("mask", "words"),
    [(torch.zeros(8, 8), "empty"), (torch.ones(5, 8), "5 × 8"), (torch.rand(8, 8), "two values")],
)
def test_a_bad_mask(mask, words):
    with pytest.raises(FeintError, match=words):
        audit(trained("mlp"), digits(), eps=0.1, mask=mask)


def test_one_pixel_matches_trying_them_all():
    model, x, y = linear_problem(3, (3, 5, 5), 60, seed=7)
    trials = [
        (i, j, c)
        for i in range(5)
        for j in range(5)
        for c in itertools.product((0.0, 1.0), repeat=3)
    ]
    falls = torch.zeros(60, dtype=torch.bool)
    for i, j, colour in trials:
        changed = x.clone()
        changed[:, :, i, j] = torch.tensor(colour)
        falls |= model(changed).argmax(1) != y
    assert torch.equal(audit(model, (x, y), eps=1, norm="l0-pixel").fooled, falls)


def test_a_table_under_l0_keeps_to_each_columns_range_and_to_fixed_columns():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(150, 4)) * [1, 10, 100, 1], columns=list("abcd"))
    y = (frame.a + frame.b / 10 + frame.c / 50 + frame.d > 0).astype(int)
    model = LogisticRegression().fit(frame, y)
    result = audit(model, (frame, y), eps=1, norm="l0", fixed="c")
    ends = [frame.assign(**{n: end}) for n in "abd" for end in (frame[n].min(), frame[n].max())]
    robust = np.all([model.predict(changed) == y for changed in [frame, *ends]], 0)
    assert result.robust.tolist() == robust.tolist()


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_quantity(outputs, tmp_path):
    model, x = nn.Linear(10, outputs), torch.rand(70, 10)
    weight = torch.cat([model.weight, -model.weight]).detach()
    most = (torch.where(weight > 0, 1 - x[:, None], x[:, None]).clamp(max=0.3) * weight.abs()).sum(
        2
    )
    tolerance = float(most.amax(1).median()) + 1e-4
    result = audit(
        model, (x, torch.randn(70)), eps=0.3, tolerance=tolerance, out=tmp_path, fail_under=99
    )
    assert torch.equal(result.robust, most.amax(1) <= tolerance) and result.verdict == "fail"


def test_a_regressor():
    x = np.random.default_rng(0).normal(size=(40, 3))
    model = LinearRegression().fit(x, x @ [1, -2, 0.5])
    assert audit(model, x, eps=0.1, tolerance=0.351).robust.all()
    assert audit(model, x, eps=0.1, tolerance=0.349).fooled.all()


def test_a_single_output_is_asked_about():
    model, x = nn.Linear(4, 1), torch.rand(30, 4)
    for data in (x, (x, torch.arange(30))):
        with pytest.raises(FeintError, match="a logit or a quantity"):
            audit(model, data, eps=0.1)
    with pytest.raises(FeintError, match="give --tolerance"):
        audit(model, (x, torch.rand(30)), eps=0.1)
    assert len(audit(model, x, eps=0.1, logit=True)) == 30


@pytest.mark.parametrize(
    ("norm", "radii"),
    [("linf", "0.01,0.03,0.1"), ("l2", [0.4, 0.1]), ("l1", None), ("l0", "1,2,3"), ("linf", None)],
)
def test_a_curve_is_exact_on_a_linear_model(norm, radii):
    model, x, y = linear_problem(4, (30,), 40, seed=8)
    result = audit(model, (x, y), eps=radii, norm=norm)
    assert list(result.curve) == sorted(result.curve) and len(result.curve) > 1
    for radius, accuracy in result.curve.items():
        assert accuracy == int((worst_margins(model, x, y, radius, norm) > 0).sum()) / 40
    if radii is None:
        ratios = result.sizes / smallest_changes(model, x, y, norm)
        assert ratios.min() >= 0.9999 and ratios.median() < 1.01
    for at, example in result.examples.items():
        assert model(example[None]).argmax() != y[at]


def test_a_tables_curve_is_in_standard_deviations():
    frame = pd.DataFrame(
        np.random.default_rng(1).normal(size=(60, 2)) * [1, 50], columns=["a", "b"]
    )
    y = (frame.a + frame.b / 50 > 0).astype(int)
    model = LogisticRegression().fit(frame, y)
    curve = audit(model, (frame, y), eps="0.1sd,0.5sd").curve
    assert curve == {r: audit(model, (frame, y), eps=f"{r}sd").robust_accuracy for r in (0.1, 0.5)}


@pytest.mark.parametrize("knowledge", ["scores", "labels", "transfer"])
def test_knowledge_is_kept_to_and_stated(knowledge, tmp_path):
    model, data = Watched(trained("mlp")), tuple(part[1000:1050] for part in digits())
    seen = model if knowledge == "scores" else Wrapped(model, after=lambda z: z.argmax(1))
    result = audit(seen, data, eps=0.2, knowledge=knowledge, queries=300, out=tmp_path)
    assert model.backwards == 0 and model.forwards <= 300 * 50
    assert result.fooled.sum() > 10 and result.settings["knowledge"] == knowledge
    assert "knows only" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("method", "norm", "eps"),
    [
        (None, "linf", 18 / 255),  # between levels, some inputs have no such picture
        (None, "l2", 0.4),
        ("fmn", "l1", 2),
        ("ddn", "l2", None),
        (None, "l0", 2),
    ],
)
def test_pictures_fool_the_model_when_read_back(method, norm, eps, tmp_path):
    model, (x, y) = trained("cnn"), (part[1000:1080] for part in digits())
    levels = (x * 255).round()
    data = levels.to(torch.uint8), y
    result = audit(model, data, eps=eps, norm=norm, method=method, out=tmp_path, png=True)
    with (tmp_path / "inputs.csv").open(encoding="utf-8-sig") as file:
        names = {
            int(row["index"]): row["saved_as"] for row in csv.DictReader(file) if row["saved_as"]
        }
    pictures = {at: name for at, name in names.items() if name.endswith(".png")}
    assert names.keys() == result.examples.keys() and len(pictures) >= 0.9 * len(names) > 5
    for at, name in pictures.items():
        read = torch.tensor(np.asarray(Image.open(tmp_path / name)))[None, None]
        assert model(read / 255).argmax() != y[at]
        order = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}[norm]
        size = np.linalg.norm((read - levels[at]).flatten(), order) / (255 if order else 1)
        assert size <= (eps or np.inf)


def test_a_change_finer_than_a_level_is_saved_as_floats(tmp_path):
    model, x, _ = linear_problem(3, (1, 30, 30), 60, seed=9)
    x = (x * 255).round() / 255
    y = model(x).argmax(1)
    result = audit(model, (x, y), eps="0.9/255", out=tmp_path, png=True)
    assert result.examples and not list(tmp_path.glob("examples/*.png"))
    for at in result.examples:
        assert model(torch.tensor(np.load(tmp_path / f"examples/{at}.npy"))[None]).argmax() != y[at]
    assert "they are .npy arrays" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"method": "pdg"}, "choose one of apgd"),
        ({"method": "fgsm", "method_options": {"steps": 3}}, "fgsm takes no --steps"),
        ({"target": 12}, "a number from 0 to 9"),
        ({"target": "tree", "classes": ["three", *"abcdefghi"]}, "a name such as three"),
        ({"target": [1, 2]}, "2 targets for"),
        ({"knowledge": "grey"}, "choose one of white"),
        ({"queries": 5}, "need --knowledge"),
        ({"eps": "0,3"}, "decimal comma"),
        ({"eps": None, "fail_under": 50}, "needs a radius"),
        ({"eps": 1.5, "norm": "l0"}, "whole number"),
        ({"eps": "0.1,0.2", "knowledge": "scores"}, "give one --eps"),
        ({"tolerance": 1, "target": 1}, "give one kind"),
    ],
)
def test_impossible_requests(settings, words):
    with pytest.raises(FeintError, match=words):
        audit(trained("mlp"), digits(), **{"eps": 0.1, **settings})
