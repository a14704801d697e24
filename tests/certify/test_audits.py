"""Audits with proofs. Inputs have two values that change, so that a fine grid gives the truth."""

import itertools
import json
import warnings
from html import unescape

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from small_models import Wrapped
from torch import nn
from typer.testing import CliRunner

import feint
from feint.certify import encoding, prover
from feint.cli import app
from feint.data import shards
from feint.evaluation.result import COLUMNS
from feint.evaluation.shard_loop import ShardLoop
from feint.search import proofs
from feint.search.scheduler import SearchStats

EPS = 0.12
X = torch.rand(24, 2, generator=torch.Generator().manual_seed(0))
GRID = EPS * torch.cartesian_prod(*[torch.linspace(-1, 1, 41)] * 2)
QUICK = {"effort": "quick", "skip": ["tampering"], "prove": True}


def network(outputs=3, inputs=X, width=12):
    """A random one, whose outputs are standardised on these inputs."""
    torch.manual_seed(3)
    parts = nn.Linear(inputs.shape[1], width), nn.Linear(width, width), nn.Linear(width, outputs)
    net = nn.Sequential(parts[0], nn.ReLU(), parts[1], nn.ReLU(), parts[2]).requires_grad_(False)
    parts[0].weight /= inputs.std(0)
    for end in (1, 3, 5):
        spread, mean = torch.std_mean(net[:end](inputs), 0)
        net[end - 1].weight /= spread[:, None]
        net[end - 1].bias.sub_(mean).div_(spread)
    return net


NET, ONE = network(), network(1)
Y = NET(X).argmax(1)


def around(model, grid=GRID):
    """The outputs on the grid around each input: inputs × points × outputs."""
    return model((X[:, None] + grid).clamp(0, 1).flatten(0, 1)).unflatten(0, (len(X), -1))


def holds(grid=GRID):
    return (around(NET, grid).argmax(2) == Y[:, None]).all(1)


def audit(model, data=(X, Y), **options):
    return feint.audit(model, data, **{"eps": EPS, **QUICK, **options})


@pytest.fixture
def no_search(monkeypatch):
    """The prover gets every input, and no example can be confirmed."""
    monkeypatch.setattr("feint.evaluation.strategies.search_radius", lambda *_: SearchStats())
    monkeypatch.setattr("feint.search.state.AttackState.confirm", lambda *_: None)
    monkeypatch.setattr("feint.search.state.AttackState.search_from", lambda *_: None)


def check(result, truth):
    assert 0 < truth.sum() < len(truth)
    assert result.proved.tolist() == truth.tolist(), result.search["no_proofs_because"]


def exported(free):
    shapes = ({0: torch.export.Dim.AUTO},) if free else None
    model = Wrapped(NET, lambda x: x.to(torch.float32).view(len(x) if not free else -1, 2))
    return torch.export.export(model, (X[:4],), dynamic_shapes=shapes)


def scripted(model):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(model, X)


def saved(folder, model):
    with warnings.catch_warnings(action="ignore"):
        if isinstance(model, torch.jit.ScriptModule):
            model.save(file := folder / "model.pt")
        else:
            torch.export.save(model, file := folder / "model.pt2")
    return str(file)


FORMS = {
    "module": lambda _: NET,
    "function": lambda _: lambda x: NET(x),
    "softmax": lambda _: Wrapped(NET, after=nn.Softmax(1)),
    "log softmax": lambda _: Wrapped(NET, after=nn.LogSoftmax(1)),
    "float64": lambda _: network().double(),
    "free batch": lambda folder: saved(folder, exported(True)),
    "fixed batch": lambda folder: saved(folder, exported(False)),
    "script": lambda folder: saved(folder, scripted(Wrapped(NET, after=nn.Softmax(1)))),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.load`")
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_model(form, tmp_path):
    check(audit(FORMS[form](tmp_path), trust=True), holds())


@pytest.mark.parametrize("by_neurons", [False, True])
@pytest.mark.parametrize("case", ["linf", "l2", "mask", "target", "top 2", "tolerance"])
def test_each_threat_and_goal(case, by_neurons, no_search, monkeypatch):
    if by_neurons:
        monkeypatch.setattr(prover.Prover, "splits_inputs", lambda *_: False)
    outputs, ball = around(NET), GRID * (EPS / GRID.norm(dim=1, keepdim=True)).clamp(max=1)
    options, truth = {
        "linf": ({}, holds()),
        "l2": ({"norm": "l2"}, holds(ball)),
        "mask": ({"mask": np.array([False, True])}, holds(GRID * torch.tensor([0, 1]))),
        "target": ({"target": 1}, (outputs.argmax(2) != 1).all(1) | (Y == 1)),
        "top 2": ({"top_k": 2}, (outputs.argmin(2) != Y[:, None]).all(1)),
        "tolerance": ({"tolerance": 1}, (outputs - NET(X)[:, None]).abs().amax((1, 2)) < 1),
    }[case]
    result = audit(NET, X if case == "tolerance" else (X, Y), **options)
    # Splitting neurons may give up on the thinnest margin.
    assert not (result.proved & ~truth).any() and (truth & ~result.proved).sum() <= by_neurons
    assert 0 < truth.sum() < len(truth)


@pytest.mark.parametrize("form", ["logit", "sigmoid", "script", "share"])
def test_a_single_output(form, no_search):
    after = {"logit": nn.Identity(), "share": nn.Hardsigmoid()}.get(form, nn.Sigmoid())
    model, y = Wrapped(ONE, after=after), (ONE(X)[:, 0] > 0).long()
    truth = ((around(ONE)[..., 0] > 0) == y[:, None]).all(1)
    check(audit(scripted(model) if form == "script" else model, (X, y)), truth)


def test_pictures_with_channels_last_and_a_normalisation(no_search):
    first = nn.Sequential(nn.Conv2d(3, 2, 5), nn.Flatten()).requires_grad_(False)
    first[0].weight.zero_()[[0, 1], [2, 0], [1, 4], [3, 0]] = torch.tensor([0.2, 0.5])
    first[0].bias.copy_(torch.tensor([0.3, 0.1]))
    pictures, mask = torch.rand(len(X), 5, 5, 3), np.zeros((5, 5, 3), bool)
    pictures[:, [1, 4], [3, 0], [2, 0]], mask[[1, 4], [3, 0], [2, 0]] = X, True
    given = {"mean": (0.1, 0.2, 0.3), "std": (0.5, 1, 0.2), "mask": mask}
    check(audit(nn.Sequential(first, NET), (pictures, Y), **given), holds())


def test_clips_of_different_lengths(tmp_path):
    from scipy.io import wavfile

    for at, length in enumerate([400, 400, 800, 800, 520]):
        (tmp_path / str(at % 2)).mkdir(exist_ok=True)
        clip = (at % 2 - 0.5 + 0.1 * np.sin(np.arange(length))) * 2**14
        wavfile.write(tmp_path / f"{at % 2}/{at}.wav", 16000, clip.astype(np.int16))
    layer = nn.Conv1d(1, 2, 8, 8, bias=False).requires_grad_(False)
    layer.weight[0], layer.weight[1] = -1, 1
    model = Wrapped(layer, lambda x: x.reshape(len(x), 1, -1), lambda z: z.relu().mean(2))
    assert audit(model, str(tmp_path), eps=None, snr=20, rate=16000).proved.all()


# Tables

TOWNS, RANDOM = ["a", "b", "c"], np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RANDOM.integers(20, 60, 30),
        "pay": RANDOM.normal(size=30),
        "kind": RANDOM.choice([1, 4, 5], 30),
        "town": RANDOM.choice(TOWNS, 30),
    }
)
COLUMN_LIMITS = {"eps": {"age": 2, "pay": 0.2}, "integer": "age", "label": "y"}


def enumerated(predict, towns=TOWNS):
    """The predictions for each allowed change, as rows × changes. Rows of other towns stay."""
    changes = itertools.product(range(-2, 3), np.linspace(-0.2, 0.2, 21), [1, 4, 5], towns)
    changes = pd.DataFrame(changes, columns=TABLE.columns)
    rows = TABLE.merge(changes, how="cross", suffixes=("_before", ""))
    rows["age"] += rows.age_before
    rows["pay"] += rows.pay_before
    rows["town"] = rows.town.where(rows.town_before.isin(towns), rows.town_before)
    return np.asarray(predict(rows[TABLE.columns])).reshape(len(TABLE), -1)


def one_hot(table):
    towns = {f"town_{name}": (table.town == name).astype(int) for name in TOWNS}
    return table.drop(columns="town").assign(**towns)


@pytest.mark.parametrize("fixed", [[], ["town_a"]])
@pytest.mark.parametrize("by_neurons", [False, True])
def test_a_network_on_a_table(fixed, by_neurons, no_search, monkeypatch):
    def numbers(table):
        return torch.tensor(one_hot(table).to_numpy(np.float32))

    def predict(table):
        return net(numbers(table)).argmax(1).numpy()

    if by_neurons:
        monkeypatch.setattr(prover.Prover, "splits_inputs", lambda *_: False)
    net = network(2, numbers(TABLE))
    net[0].bias += 0.8 * net[0].weight[:, 2:] @ numbers(TABLE)[:, 2:].mean(0)
    net[0].weight[:, 2:] *= 0.2
    y = predict(TABLE)
    truth = (enumerated(predict, TOWNS[len(fixed) :]) == y[:, None]).all(1)
    categorical = ["kind", *(f"town_{name}" for name in TOWNS[len(fixed) :])]
    given = {"categorical": categorical, "fixed": fixed, **COLUMN_LIMITS}
    check(audit(net, one_hot(TABLE).assign(y=y), **given), truth)


def pipeline(final, target, numbers=StandardScaler):
    steps = make_column_transformer(
        (OneHotEncoder(), ["kind", "town"]), (numbers(), ["age", "pay"])
    )
    final.set_params(
        hidden_layer_sizes=(6, 5), solver="lbfgs", max_iter=20, random_state=0, alpha=1
    )
    with warnings.catch_warnings(action="ignore"):
        return make_pipeline(steps, final).fit(TABLE, target)


LEVEL = TABLE.pay + (TABLE.age - 40) / 15 + 0.4 * (TABLE.town == "b") - 0.3 * (TABLE.kind == 4)


@pytest.mark.parametrize(("activation", "edges"), [("relu", [0]), ("tanh", [-0.7, 0.7])])
def test_a_pipeline_with_text_columns(activation, edges, no_search):
    names = np.array(["low", "high", "top"])[np.digitize(LEVEL, edges)]
    model = pipeline(MLPClassifier(activation=activation), names)
    y = model.predict(TABLE)
    truth = (enumerated(model.predict) == y[:, None]).all(1)
    check(audit(model, TABLE.assign(y=y), categorical=["kind", "town"], **COLUMN_LIMITS), truth)


def test_a_regressor(no_search):
    model = pipeline(MLPRegressor(), LEVEL)
    moves = abs(enumerated(model.predict) - model.predict(TABLE)[:, None]).max(1)
    ordered = np.sort(moves)[5:-5]
    tolerance = ordered[np.diff(ordered).argmax() :][:2].mean()
    given = {"categorical": ["kind", "town"], "tolerance": tolerance, **COLUMN_LIMITS}
    check(audit(model, TABLE.assign(y=LEVEL), **given), moves < tolerance)


def test_an_estimator_on_normalised_arrays(no_search):
    with warnings.catch_warnings(action="ignore"):
        model = MLPClassifier(8, solver="lbfgs", max_iter=30, random_state=0).fit(2 * X - 1, Y)
    found = around(lambda x: torch.tensor(model.predict(2 * x.numpy() - 1)))
    given = {"mean": 0.5, "std": 0.5, "input_range": (0, 1)}
    check(audit(model, (X, Y), **given), (found == Y[:, None]).all(1))


# Refusals


def branching(x):
    return NET(x) if x.max() < 2 else -NET(x)


OBSTACLES = {
    "operators: sin": (Wrapped(NET, after=lambda z: z + 1e-3 * z.sin()), {}),
    "operators: a cast to bfloat16": (network().bfloat16(), {}),
    "operators: softmax": (Wrapped(NET, after=nn.Softmax(1)), {"top_k": 2}),
    "as a fixed graph": (branching, {}),
    "one input at a time": (Wrapped(NET, lambda x: x + 0.01 * x.mean(0)), {}),
    "only under L∞ and L2": (NET, {"norm": "l1"}),
}


@pytest.mark.parametrize("words", OBSTACLES)
def test_an_obstacle_is_named(words):
    model, options = OBSTACLES[words]
    result = audit(model, fail_under=5, **options)
    assert result.clean.any() and not result.proved.any() and result.verdict == "inconclusive"
    assert words in result.search["no_proofs_because"]
    assert words in unescape(result._repr_html_())


def test_the_search_gives_an_encoder_only_its_own_categories():
    model = pipeline(MLPClassifier(), LEVEL > 0)
    predictions = enumerated(model.predict)
    given = {"categorical": ["kind", "town"], **COLUMN_LIMITS}
    result = audit(model, TABLE.assign(y=model.predict(TABLE)), limit=3, **given)
    assert result.robust.tolist() == (predictions.std(1) == 0)[result.indices].tolist()


def test_a_pipeline_that_is_not_linear_is_refused(no_search):
    model = pipeline(MLPClassifier(), LEVEL > 0, PolynomialFeatures)
    result = audit(
        model, TABLE.assign(y=model.predict(TABLE)), fixed=["kind", "town"], **COLUMN_LIMITS
    )
    assert not result.proved.any() and "not linear" in result.search["no_proofs_because"]


@pytest.mark.parametrize("limit", ["MOST_WEIGHTS", "MOST_NEURONS", "_COEFFICIENT"])
def test_a_model_that_is_too_large_is_told_so_first_and_keeps_its_audit(limit, monkeypatch):
    monkeypatch.setattr(*((prover, limit, 1e12) if limit[0] == "_" else (encoding, limit, 10)))
    told = []
    result = audit(NET, eps=0.2, progress=told.append)
    assert "too large" in told[0].note and not told[0].done
    assert result.robust.equal(audit(NET, eps=0.2, prove=False).robust) and result.robust.any()


# Results


def test_only_proved_inputs_earn_a_pass(monkeypatch):
    share = 100 * float(holds().double().mean())
    verdicts = [audit(NET, fail_under=least).verdict for least in (None, share - 1, share + 1)]
    assert verdicts == ["measured", "pass", "fail"]
    monkeypatch.setattr(proofs.Proofs, "prove", lambda *_: None)
    assert audit(NET, fail_under=share - 1).verdict == "inconclusive"
    assert audit(NET, fail_under=share - 1, prove=False).verdict == "pass"


@pytest.mark.parametrize("eps", [[EPS / 4, EPS / 2, EPS], None])
def test_a_curve_has_both_ends(eps, tmp_path):
    result = audit(NET, eps=eps, out=tmp_path)
    for radius in result.radii:
        assert result.proved_at(radius).equal(holds(GRID * radius / EPS)), radius
    assert result.proved_curve == result.curve and feint.verify(tmp_path, NET, (X, Y))
    stored = json.loads((tmp_path / "report.json").read_text())["curve"]
    assert [point["proved"] for point in stored] == [
        int(result.withstood(radius).sum()) for radius in result.radii
    ]


@pytest.mark.parametrize("eps", [EPS, [EPS / 4, EPS / 2, EPS]])
def test_a_forged_proof_is_caught(eps, tmp_path, monkeypatch, no_search):
    def forged(*given, honest=ShardLoop.result, **more):
        result = honest(*given, **more)
        at = int((~holds(GRID / 2)).nonzero()[0])
        result.proved_radii[at] = claimed = EPS if eps == EPS else EPS / 2
        result.proved[at], result.unsettled[at] = claimed == EPS, False
        return result

    monkeypatch.setattr(ShardLoop, "result", forged)
    audit(NET, eps=eps, out=tmp_path)
    checks = feint.verify(tmp_path, NET, (X, Y)).checks
    assert [len(problems) for claim, problems in checks.items() if "proofs hold" in claim] == [1]


def same(one, other):
    columns = all(getattr(one, name).equal(getattr(other, name)) for name in COLUMNS)
    return columns and one.cost.passes == other.cost.passes


def test_a_run_repeats_and_resumes(tmp_path, monkeypatch):
    calls, stop = [], [0]

    def branch(*given, honest=prover.Prover.branch):
        calls.append(1)
        if len(calls) == stop[0]:
            raise KeyboardInterrupt
        return honest(*given)

    monkeypatch.setattr(shards, "_SHARD_INPUTS", 12)
    monkeypatch.setattr(prover.Prover, "splits_inputs", lambda *_: False)
    monkeypatch.setattr(prover.Prover, "branch", branch)
    model, eps = network(width=40), [EPS / 2, EPS]
    data = X, model(X).argmax(1)
    whole = audit(model, data, eps=eps)
    count = len(calls)
    assert count > 3 and same(audit(model, data, eps=eps), whole)
    calls.clear()
    stop[0] = count - 1
    assert audit(model, data, eps=eps, out=tmp_path).cut_short
    assert same(audit(model, data, eps=eps, out=tmp_path), whole) and len(calls) == count + 1


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X, y=Y)
    given = [saved(tmp_path, exported(True)), "data.npz", "--trust"]
    options = f"--eps {EPS} --prove --effort quick --fail-under 10 --out run --skip tampering"
    ran = CliRunner().invoke(app, ["audit", *given, *options.split()], catch_exceptions=False)
    assert ran.exit_code == 0 and "Proved" in ran.output, ran.output
    check(feint.load_run("run"), holds())
    ran = CliRunner().invoke(app, ["verify", "run", *given], catch_exceptions=False)
    assert ran.exit_code == 0 and f"All {int(holds().sum())} proofs hold" in ran.output
