"""What every method promises."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from small_models import Watched, Wrapped, digits, trained
from torch import nn
from truth import linear_problem, smallest_changes

from feint import FeintError, attacks

ORDER = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}
EPS = {"linf": 0.25, "l2": 1.5, "l1": 5.0, "l0": 8}
DENSE = ("linf", "l2", "l1")
#: Each method's norms, and settings that keep the test short.
METHODS = {
    "fgsm": (DENSE, {}),
    "bim": (DENSE, {}),
    "pgd": (DENSE, {"steps": 10}),
    "mifgsm": (DENSE, {}),
    "apgd": (DENSE, {"steps": 15}),
    "jsma": (["l0"], {}),
    "deepfool": (["l2", "linf"], {}),
    "carlini_wagner": (["l2"], {"steps": 40, "searches": 2, "constant": 3, "step_size": 0.2}),
    "ddn": (["l2"], {"steps": 25}),
    "fmn": (ORDER, {"steps": 25}),
    "sigma_zero": (["l0"], {"steps": 40}),
    "smallest": (ORDER, {"effort": "quick"}),
    "square": (ORDER, {"queries": 150}),
    "rays": (["linf"], {"queries": 250}),
    "hop_skip_jump": (["l2", "linf"], {"queries": 250}),
    "surrogate": (["linf"], {"queries": 300}),
    "transfer": (ORDER, {"steps": 10}),
}
CASES = [(name, norm) for name, (norms, _) in METHODS.items() for norm in norms]


def test_every_method_is_under_contract():
    assert METHODS.keys() == attacks.METHODS.keys()


def method(name, norm=None):
    norm = norm or next(iter(METHODS[name][0]))
    settings = {"surrogates": trained("cnn")} if name == "transfer" else {}
    settings |= {"seeds": digits()[0][:150]} if name == "surrogate" else {}
    call = attacks.METHODS[name]
    return functools.partial(call, eps=EPS[norm], norm=norm, **METHODS[name][1], **settings)


def held_out(model, count):
    x, y = (part[1000:1100] for part in digits())
    right = (model(x).argmax(1) == y).nonzero()[:count, 0]
    return x[right], y[right]


def inside(x, points, norm):
    sizes = np.linalg.norm((points.double() - x.double()).flatten(1), ORDER[norm], axis=1)
    return (sizes <= EPS[norm]).all() and points.min() >= 0 and points.max() <= 1


@pytest.mark.parametrize("early_stop", [False, True])
@pytest.mark.parametrize(("name", "norm"), CASES)
def test_it_fools_inside_the_threat(name, norm, early_stop, device):
    model = copy.deepcopy(trained("mlp"))
    x, y = held_out(model, 20)
    points = method(name, norm)(model.to(device), x.to(device), y, early_stop=early_stop).cpu()
    assert points.shape == x.shape and points.dtype == x.dtype and not points.requires_grad
    assert inside(x, points, norm)
    assert (model.cpu()(points).argmax(1) != y).sum() >= 6


@pytest.mark.parametrize("name", METHODS)
def test_it_repeats_and_leaves_everything_as_it_was(name):
    model = copy.deepcopy(trained("norm"))
    x, y = held_out(model, 6)
    before = copy.deepcopy(model.train().state_dict()), x.clone(), y.clone()
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    call = method(name)
    assert torch.equal(torch.get_rng_state(), states[0]) or name == "transfer"
    states = torch.get_rng_state(), *states[1:]
    first = call(model, x, y)
    with torch.inference_mode():
        assert torch.equal(call(model, x.clone(), y.clone()), first)
    assert all(part.training for part in model.modules())
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    assert all(torch.equal(value, model.state_dict()[key]) for key, value in before[0].items())
    assert torch.equal(x, before[1]) and torch.equal(y, before[2])
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all() and random.getstate() == states[2]


@pytest.mark.parametrize("name", METHODS)
def test_a_batch_of_one_under_a_mask(name):
    model, mask = trained("mlp"), torch.ones(8, 8, dtype=torch.bool)
    mask[:, :3] = False
    x, _ = held_out(model, 1)
    points = method(name)(model, x, mask=mask)
    assert points.shape == x.shape and inside(x, points, next(iter(METHODS[name][0])))
    assert torch.equal(points[..., :3], x[..., :3])


@pytest.mark.parametrize("name", [name for name in METHODS if name != "rays"])
def test_it_reaches_a_target(name):
    model = trained("mlp")
    x, y = held_out(model, 30)
    target = model(x).topk(2).indices[:, 1]
    points = method(name)(model, x, y, target=target)
    assert (model(points).argmax(1) == target).sum() >= 8


MINIMAL = [
    *(("deepfool", norm, {}) for norm in ("l2", "linf")),
    ("carlini_wagner", "l2", {"steps": 300, "constant": 0.1, "searches": 7}),
    ("ddn", "l2", {}),
    *(("fmn", norm, {"steps": 200}) for norm in ORDER),
    ("sigma_zero", "l0", {"steps": 300}),
    *(("smallest", norm, {}) for norm in ORDER),
    ("rays", "linf", {"queries": 1500}),
]


@pytest.mark.parametrize(("name", "norm", "settings"), MINIMAL)
def test_the_smallest_change_of_a_linear_model(name, norm, settings):
    """Most published methods follow the runner-up, which with two classes is the only rival."""
    classes = 7 if name in ("smallest", "deepfool") else 2
    model, x, _ = linear_problem(classes, (24,), 10, seed=3)
    x = 0.2 + 0.6 * x
    y = model(x).argmax(1)
    points = attacks.METHODS[name](model, x, y, norm=norm, **settings)
    assert (model(points).argmax(1) != y).all()
    sizes = torch.linalg.vector_norm((points - x).double(), ORDER[norm], dim=1)
    ratios = sizes / smallest_changes(model, x, y, norm)
    assert ratios.min() >= 0.9999 and ratios.max() <= (1.02 if name == "rays" else 1.01)


def test_early_stop_makes_up_for_a_run_too_short_for_some():
    model = trained("mlp")
    x, y = held_out(model, 30)
    plain, hasty = (
        attacks.fmn(model, x, y, steps=3, step_size=0.4, early_stop=e) for e in (False, True)
    )
    assert (model(plain).argmax(1) != y).sum() < 25
    assert (model(hasty).argmax(1) != y).all()


def test_deepfool_does_not_push_against_the_range():
    model, x, y = linear_problem(5, (24,), 10, seed=3)
    sizes = (attacks.deepfool(model, x, y) - x).norm(dim=1)
    assert (sizes / smallest_changes(model, x, y, "l2") - 1).abs().median() < 0.01


@pytest.mark.parametrize(("name", "steps"), [("FGSM", {}), ("BIM", {"steps": 10})])
def test_equal_to_a_peer(name, steps):
    peer = pytest.importorskip("foolbox")
    model = trained("cnn")
    x, y = (part[1000:1060] for part in digits())
    kind = (
        peer.attacks.FGSM()
        if name == "FGSM"
        else peer.attacks.LinfBasicIterativeAttack(abs_stepsize=0.02, **steps)
    )
    theirs = kind.run(peer.PyTorchModel(model, (0, 1), "cpu"), x, y, epsilon=0.1)
    model.zero_grad()
    settings = {**steps, "step_size": 0.02} if steps else {}
    ours = attacks.METHODS[name.lower()](model, x, y, 0.1, **settings)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize("queries", [3, 7, 60])
@pytest.mark.parametrize("name", ["square", "rays", "hop_skip_jump"])
def test_the_budget_is_kept_and_counted(name, queries):
    model, cost = Watched(trained("mlp")), attacks.Cost()
    x, y = held_out(model.model, 5)
    seen = (lambda z: model(z).softmax(1)) if name == "square" else (lambda z: model(z).argmax(1))
    attacks.METHODS[name](seen, x, y, 0.01, norm="linf", queries=queries, cost=cost)
    assert queries * 5 - 5 <= model.forwards == cost.forward <= queries * 5
    assert model.backwards == cost.backward == 0


@pytest.mark.parametrize("name", ["square", "rays", "hop_skip_jump"])
def test_inputs_are_pooled_but_no_call_is_larger_than_a_batch(name):
    model, rows = trained("mlp"), []
    x, y = held_out(model, 14)

    def seen(points):
        rows.append(len(points))
        return model(points)

    attacks.METHODS[name](seen, x, y, 0.01, norm="linf", queries=30, batch_size=4)
    assert max(rows) == 4 and sum(rows) <= 30 * 14


def test_rays_gives_an_input_the_same_example_in_any_company():
    model = trained("mlp")
    x, y = held_out(model, 6)
    together = attacks.rays(model, x, y, queries=80)
    assert (model(together).argmax(1) != y).any()
    assert torch.equal(together[3:], attacks.rays(model, x[3:], y[3:], queries=80))


def test_a_surrogate_keeps_its_budget_and_transfer_needs_none():
    model = Watched(trained("mlp"))
    x, y = held_out(model.model, 30)
    attacks.surrogate(Wrapped(model, after=lambda z: z.argmax(1)), x, y, 0.2, queries=100)
    assert model.forwards == 100
    attacks.transfer(model, x, y, 0.2, surrogates=[trained("cnn"), trained("norm")])
    assert model.forwards == 102  # a look at its classes


def test_a_softmax_or_huge_scores_do_not_stop_the_gradient():
    model = trained("mlp")
    x, y = held_out(model, 20)
    for after in (lambda z: (50 * z).softmax(1), lambda z: 1e4 * z):
        assert (model(attacks.pgd(Wrapped(model, after=after), x, y, 0.25)).argmax(1) != y).all()


def test_a_quantity_moves_as_far_as_its_weights_allow():
    model, x = nn.Linear(12, 1), 0.3 + 0.4 * torch.rand(9, 12)
    points = attacks.fgsm(model, x, eps=0.1, tolerance=0.01)
    expected = 0.1 * model.weight.abs().sum()
    found = attacks.hop_skip_jump(model, x, tolerance=0.01, queries=200)
    assert ((model(found) - model(x)).abs() > 0.01).all()
    torch.testing.assert_close((model(points) - model(x)).abs(), expected.expand(9, 1))


@pytest.mark.parametrize(
    ("name", "after", "settings", "words"),
    [
        ("pgd", lambda z: z.argmax(1), {"eps": 0.1}, "only labels; use the method rays"),
        ("fmn", lambda z: z.detach(), {}, "no gradients; use the method square"),
        ("square", lambda z: z.argmax(1), {"eps": 0.1}, "use the method rays"),
        ("pgd", lambda z: z, {"eps": 0.1, "target": 10}, "target 10 .* from 0 to 9"),
        ("pgd", lambda z: z, {"eps": 0.1, "target": [1, 2]}, "give one each"),
        ("pgd", lambda z: z, {}, "give --eps"),
        ("pgd", lambda z: z, {"eps": 0.1, "stpes": 3}, "takes no stpes"),
        ("pgd", lambda z: z, {"eps": 0.1, "top_k": 10}, "covers all 10 classes"),
        ("ddn", lambda z: z, {"norm": "linf"}, "choose l2, or use the method fmn"),
        ("rays", lambda z: z, {"target": 1}, "use the method hop_skip_jump"),
        ("pgd", lambda z: z[:, 0], {"eps": 0.1}, "a logit or a quantity"),
        ("transfer", lambda z: z, {"eps": 0.1}, "needs --surrogate"),
        ("square", lambda z: z, {"eps": 0.1, "queries": 1}, "too few to search with"),
    ],
)
def test_an_impossible_request_says_what_would_work(name, after, settings, words):
    with pytest.raises(FeintError, match=words):
        attacks.METHODS[name](Wrapped(trained("mlp"), after=after), digits()[0][:4], **settings)
