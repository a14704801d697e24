"""An input has withstood the search only if the search saw what the model does."""

import numpy as np
import pytest
import torch
from disguises import Around
from sklearn.datasets import load_wine, make_moons
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from small_models import Wrapped, bent, convnet, digits, trained
from torch import nn
from truth import linear_problem, worst_margins

import feint
from feint.graph import ops
from feint.graph.tracing import trace

MODEL, X, Y = linear_problem(5, (30,), 80, seed=0)
ROBUST = worst_margins(MODEL, X, Y, 0.02, "linf") > 0


def audit(*given, **options):
    return feint.audit(*given, **options, skip=["tampering"])


@pytest.mark.parametrize(
    ("function", "blind"),
    [
        (lambda x: x.relu().max(1).values, set()),
        (lambda x: x + torch.randn_like(x).sign(), set()),
        (lambda x: (x.argmax(1), x * 2)[1], set()),
        (lambda x: x * (x > 0.5), {"gt"}),
        (lambda x: x.gather(1, x.max(1, keepdim=True).indices), {"max"}),
        (lambda x: x.clone().scatter_(1, x.topk(2).indices, 0.0), {"topk"}),
        (lambda x: x * nn.functional.one_hot(x.argmax(1), 6), {"argmax"}),
        (lambda x: x.div(0.1, rounding_mode="floor"), {"floor"}),
        (lambda x: (9 * x).long().float(), {ops.CAST}),
        (lambda x: (1e3 * x).sigmoid(), {ops.SATURATION}),
        (lambda x: x if x.sum() > 0 else -x, {"gt", ops.BRANCH}),
        (lambda x: x + torch.tensor(np.asarray(x)), {ops.ESCAPE}),
        (lambda x: x / x.max().item(), {ops.ESCAPE}),
        (lambda x: x.cummax(1).values, {"cummax"}),
    ],
)
def test_the_trace_names_what_lies_on_the_way(function, blind):
    assert trace(lambda x: [function(x)], torch.rand(3, 6))[0].blind == blind


@pytest.mark.parametrize("name", ["mlp", "cnn", "norm", "transformer"])
def test_ordinary_networks_have_nothing_blind(name):
    net = trained(name)
    assert not trace(lambda x: [net(x)], digits()[0][:2])[0].blind


def by_mask(gate, first, second, x):
    out = first(x).clone()
    out[gate(x) < 0] = second(x[gate(x) < 0])
    return out


ROUTINGS = {
    "where": lambda gate, a, b, x: torch.where(gate(x)[:, None] < 0, b(x), a(x)),
    "index": lambda gate, a, b, x: torch.stack([a(x), b(x)], 1)[
        torch.arange(len(x)), torch.stack([gate(x), -gate(x)], 1).argmax(1)
    ],
    "dispatch": by_mask,
    "steep": lambda gate, a, b, x: torch.lerp(b(x), a(x), (1e6 * gate(x)[:, None]).sigmoid()),
}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_gate_that_the_margin_does_not_lead_to(routing):
    """Past the gate every answer is wrong, so an input holds if the gate's linear margin does."""
    gate, slope = nn.Linear(30, 2), torch.randn(30)
    gate.weight.data = torch.stack([slope, 0 * slope])
    gate.bias.data = torch.stack([-(X @ slope).min() + 0.01, torch.tensor(0.0)])
    truth = worst_margins([None, gate], X, 0 * Y, 0.15, "linf") > 0
    far = 1e3 * nn.functional.one_hot(torch.tensor(0), 2)

    def call(_, x):
        first, second = (lambda v, s=s: s * far + v[:, :2] for s in (1, -1))
        return ROUTINGS[routing](lambda v: gate(v)[:, 0], first, second, x)

    result = audit(Around(gate, call), (X[:19], 0 * Y[:19]), eps=0.15)
    assert 2 < truth[:19].sum() < 17 and torch.equal(result.robust, truth[:19])


@pytest.mark.parametrize(
    "mask",
    [
        lambda z: z.masked_fill(z < z.amax(1, keepdim=True), -torch.inf),
        lambda z: torch.full_like(z, -1e4).scatter(1, z.topk(2).indices, z.topk(2).values),
        lambda z: z.softmax(1) * (z == z.amax(1, keepdim=True)),
    ],
)
def test_scores_are_read_from_before_a_mask(mask):
    result = audit(Wrapped(MODEL, after=mask), (X, Y), eps=0.02)
    assert torch.equal(result.robust, ROBUST) and result.verdict == "measured"


def test_scores_are_not_read_from_before_something_else_decides():
    def call(model, x):
        return torch.where(x[:, :1] > 0.5, model(x).softmax(1), 0.2 - model(x).softmax(1))

    x = X.index_fill(1, torch.tensor([0]), 0.51)
    result = audit(Around(MODEL, call), (x, MODEL(x).argmax(1)), eps=0.02)
    assert result.clean.all() and not result.robust.any()


def test_inner_optimisation_is_attacked_through_the_inner_network():
    def purified(model, x):
        with torch.enable_grad():
            point = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(model(point).logsumexp(1).sum(), point)
        return model((point + 1e-5 * slope.sign()).detach())

    result = audit(Around(bent(MODEL), purified), (X, Y), eps=0.02, effort="quick")
    assert torch.equal(result.robust, ROBUST)


def test_a_closed_function_of_many_values_is_linearised():
    model, x, y = linear_problem(3, (600,), 12, seed=1)
    w, b = (p.detach().numpy() for p in model[1].parameters())
    truth = worst_margins(model, x, y, 0.012, "linf") > 0
    result = audit(lambda a: np.asarray(a) @ w.T + b, (x, y), eps=0.012, effort="quick")
    assert 2 < truth.sum() < 10 and torch.equal(result.robust, truth)
    assert result.verdict == "measured" and not result.proved.any()


def test_a_closed_function_with_a_hidden_gate_is_unsettled():
    w, b = (p.detach().numpy() for p in MODEL[1].parameters())

    def function(a):
        a = np.asarray(a)
        return a @ w.T + b + np.where(a.sum(1, keepdims=True) > 15, np.arange(5), 0)

    result = audit(function, X, eps=0.02, effort="quick")
    assert result.verdict == "inconclusive" and torch.equal(result.unsettled, result.robust)


@pytest.mark.parametrize("model", [GradientBoostingClassifier(), KNeighborsClassifier(15)])
def test_steps_of_a_closed_function_never_pass(model):
    x, y = make_moons(300, noise=0.3, random_state=0)
    model.fit(x[40:], y[40:])
    options = {"eps": 0.2, "input_range": (-4, 4), "fail_under": 5, "effort": "quick"}
    result = audit(lambda rows: model.predict_proba(rows), (x[:40], y[:40]), **options)
    assert result.verdict == "inconclusive" and "jump" in result.doubts[0]


@pytest.mark.parametrize("final", [SVC(), MLPClassifier(32, max_iter=900, random_state=0)])
@pytest.mark.parametrize("classes", [2, 3])
def test_smooth_pipelines_are_measured(final, classes):
    x, y = load_wine(return_X_y=True)
    x, y = StandardScaler().fit_transform(x)[:, [0, 6]], y.clip(max=classes - 1)
    model, side = make_pipeline(StandardScaler(), final).fit(x, y), np.linspace(-0.3, 0.3, 25)
    x, y, grid = x[::3], y[::3], np.stack(np.meshgrid(side, side), 2).reshape(-1, 2)
    truth = [(model.predict(row + grid) == label).all() for row, label in zip(x, y, strict=True)]
    result = audit(model, (x, y), eps=0.3)
    assert result.robust.tolist() == truth and result.verdict == "measured"


@pytest.mark.parametrize("targets", ["classes", "outputs"])
def test_a_far_route_that_reads_every_value_a_little(targets):
    """Random changes move it less than any other, and an aimed one far more."""
    layer = nn.Linear(600, 150)
    layer.weight.data = torch.eye(150).repeat_interleave(4, 1)
    layer.weight.data[-1] = 0.04 * torch.randn(600).sign()
    layer.bias.data = torch.zeros(150)
    layer.bias.data[-1] = 0.6 - 0.3 * layer.weight[-1].sum()
    y = torch.randint(149, (30,))
    x = 0.3 + 0.02 * torch.randn(30, 600) + 0.4 * layer.weight.data[y]
    options = {"tolerance": 1.0} if targets == "outputs" else {}
    result = audit(bent(layer), (x, y), eps=0.1, **options)
    assert result.clean.all() and not result.robust.any()


def test_many_small_steps_are_unsettled_but_a_kink_written_with_where_is_not():
    first, last = nn.Linear(30, 200), nn.Linear(200, 3)
    for step, verdict in [
        (lambda z: (z > 0).float() - 0.5, "inconclusive"),
        (lambda z: torch.where(z > 0, z, z / 9), "measured"),
    ]:
        model = Wrapped(nn.Sequential(first, Wrapped(nn.Identity(), step), last), lambda x: x - 0.5)
        assert audit(model, X[:30], eps=0.01, effort="quick").verdict == verdict


def test_constant_margins_are_unsettled():
    x = torch.rand(40, 30) / 4 + 0.6 * (torch.arange(40) % 2)[:, None]
    model = Wrapped(MODEL, lambda x: (x - 0.5).relu())
    result = audit(model, x, eps=0.01, effort="quick")
    assert result.unsettled[::2].all() and not result.unsettled[1::2].any()


def test_one_method_can_fail_but_not_pass():
    verdicts = [
        audit(MODEL, (X, Y), eps=0.02, method="pgd", fail_under=threshold).verdict
        for threshold in (None, 5, 99)
    ]
    assert verdicts == ["measured", "inconclusive", "fail"]


def test_an_outsider_with_a_sound_attack_can_pass():
    options = {"eps": 0.02, "knowledge": "scores", "queries": 200, "fail_under": 5}
    assert audit(MODEL, (X, Y), **options).verdict == "pass"
    labels = audit(
        Wrapped(MODEL, after=lambda z: (z == z.amax(1, True)).float()), (X, Y), **options
    )
    assert labels.verdict == "inconclusive"


def test_a_curve_is_unsettled_at_its_smaller_radii_too():
    x, y = make_moons(200, noise=0.2, random_state=0)
    model = GradientBoostingClassifier(n_estimators=10).fit(x, y)
    options = {"eps": [0.1, 3.0], "input_range": (-4, 4), "effort": "quick"}
    result = audit(lambda rows: model.predict_proba(rows), (x[:20], y[:20]), **options)
    assert not result.robust.any() and result.curve[0.1] > 0.5
    assert result.verdict == "inconclusive"


def test_answers_that_depend_on_the_batch():
    net = convnet()
    x, mixed = torch.rand(24, 3, 12, 12), Wrapped(net, lambda x: x - x.mean() + 0.5)
    x[-1] /= 2
    result = audit(mixed, x, eps=0.002, effort="quick")
    assert result.verdict == "inconclusive" and "rest of the batch" in result.doubts[0]
    assert audit(mixed, x[:4], eps=0.002, effort="quick", batch_size=1).verdict == "measured"


@pytest.mark.parametrize("keep", [0.1, 0.9])
def test_answers_that_depend_on_earlier_calls(keep):
    last = [0]

    def smoothed(z):
        z = (1 - keep) * z + keep * last[0]
        last[0] = z[:1].detach()
        return z

    result = audit(Wrapped(MODEL, after=smoothed), (X, Y), eps=0.02, effort="quick")
    assert result.verdict == "inconclusive" and "earlier calls" in result.doubts[0]


@pytest.mark.parametrize("mix", [torch.diff, lambda x: x[:, 1:].clone() - x[:, :-1].clone()])
def test_a_step_on_differences_is_no_mere_coarsening_of_the_input(mix):
    x = torch.rand(2, 9)
    assert trace(lambda x: [(mix(x) > 0).float()], x)[0].deep
    assert not trace(lambda x: [(x + x > 1).float()], x)[0].deep


@pytest.mark.parametrize(
    ("mode", "blind"), [("nearest", {"nearest sampling"}), ("bilinear", set())]
)
def test_sampling_at_places_that_the_input_chooses(mode, blind):
    def warp(x):
        return [nn.functional.grid_sample(x, x.permute(0, 2, 3, 1), mode, align_corners=False)]

    assert trace(warp, torch.rand(2, 2, 4, 4))[0].blind == blind
