"""Branch and bound against an exact integer program, and rounding against the model itself."""

import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds as Limits
from scipy.optimize import LinearConstraint, milp
from small_models import Wrapped
from torch import nn

from feint.certify.lowering import Lowering
from feint.certify.prover import Prover
from feint.certify.region import Region
from feint.goals import Moved, Targeted, TopK, Untargeted
from feint.graph.capture import capture

#: More than any margin of these networks.
FAR = 200


def perceptron(*widths, activation=nn.ReLU):
    layers = [
        part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), activation())
    ]
    for layer in layers[::2]:
        layer.weight.data *= 3
    return nn.Sequential(*layers[:-1]).requires_grad_(False)


def exact(model, low, high, pairs):
    """The lowest that the `needed`-th lowest margin gets, with a binary for each ReLU and pair."""
    linear = [(one.weight.double().numpy(), one.bias.double().numpy()) for one in model[::2]]
    real = (pairs.ahead != pairs.behind)[0]
    count = len(low) + 2 * sum(len(bias) for _, bias in linear[:-1]) + int(real.sum()) + 1
    unit, fresh = np.eye(count), iter(range(len(low), count))
    least, most, whole = np.full(count, -np.inf), np.full(count, np.inf), np.zeros(count)
    least[: len(low)], most[: len(low)] = low, high = low.double().numpy(), high.double().numpy()
    values, rows = unit[: len(low)], []

    def binary():
        at = next(fresh)
        least[at], most[at], whole[at] = 0, 1, 1
        return unit[at]

    for weight, bias in linear[:-1]:
        middle, half = weight @ (high + low) / 2 + bias, abs(weight) @ (high - low) / 2
        low, high, outputs = middle - half, middle + half, []
        for z, b, under, over in zip(weight @ values, bias, low, high, strict=True):
            h, on = unit[next(fresh)], binary()
            rows += [(-h, 0), (z - h, -b), (h - over * on, 0), (h - z - under * on, b - under)]
            outputs.append(h)
        values, low, high = np.array(outputs), low.clip(0), high.clip(0)
    scores, biases = np.vstack([linear[-1][0] @ values, 0 * unit[0]]), np.append(linear[-1][1], 0)
    chosen = []
    for ahead, behind, offset in zip(*(part[0, real].tolist() for part in pairs[:3]), strict=True):
        chosen.append(binary())
        margin, constant = scores[ahead] - scores[behind], biases[ahead] - biases[behind] + offset
        rows.append((margin - unit[-1] + FAR * chosen[-1], FAR - constant))
    matrix, tops = zip(*rows, (-sum(chosen), -pairs.needed), strict=True)
    limits = LinearConstraint(np.array(matrix), ub=tops)
    found = milp(unit[-1], constraints=limits, integrality=whole, bounds=Limits(least, most))
    assert found.success
    return found.fun


def goal_pairs(name, scores):
    order = scores.argsort(1, descending=True)
    goal, y = {
        "any": (Untargeted(), order[:, 0]),
        "top 2": (TopK(2), order[:, 0]),
        "target": (Targeted(), order[:, [0, -1]]),
        "target in top 2": (Targeted(2), order[:, [0, -1]]),
        "tolerance": (Moved(0.1), scores),
    }[name]
    return goal.score_pairs(y, scores.shape[1])


def proves(model, region, pairs, by="neurons", work=2e10):
    prover = Prover(Lowering(capture(model, region.x), region.x)(), work, thrifty=False)
    if by == "inputs":
        assert prover.splits_inputs(region)
        return bool(prover.split_inputs(region, pairs)[0])
    margins, _ = prover.first_bounds(region, pairs)
    return bool(pairs.deciding(margins) > 0 or prover.branch(region, pairs, margins)[0])


@pytest.mark.parametrize("goal", ["any", "top 2", "target", "target in top 2", "tolerance"])
@pytest.mark.parametrize(("by", "inputs", "radius"), [("neurons", 30, 0.2), ("inputs", 3, 0.6)])
def test_what_is_true_is_proved_and_nothing_else(goal, by, inputs, radius, monkeypatch):
    torch.manual_seed(1)
    model, x = perceptron(inputs, 7, 6, 4), torch.rand(1, inputs)
    reach, pairs = torch.full_like(x, radius), goal_pairs(goal, model(x))
    region, lowest = Region(x, -reach, reach), exact(model, x[0] - radius, x[0] + radius, pairs)

    def with_optimum(value):
        return pairs._replace(offset=pairs.offset - lowest + value)

    assert proves(model, region, with_optimum(0.05), by)
    # With no look for examples, only the bounds stand between the prover and a false proof.
    monkeypatch.setattr(Region, "holds", lambda *_: False)
    monkeypatch.setattr("feint.certify.splitting._corners", lambda _, part, __: x + 0 * part.x)
    assert not proves(model, region, with_optimum(-1e-4), by, 2e9)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.GELU])
@pytest.mark.parametrize("ball", [False, True])
def test_a_deep_tree_proves_nothing_that_a_grid_refutes(activation, ball, monkeypatch):
    hidden = [24] * 3 if activation is nn.ReLU else [8] * 2
    model, x = perceptron(2, *hidden, 2, activation=activation), torch.rand(1, 2)
    grid = torch.cartesian_prod(*[torch.linspace(-0.4, 0.4, 201)] * 2)
    grid = grid[grid.norm(dim=1) <= 0.4] if ball else grid
    reach, pairs = torch.full_like(x, 0.4), goal_pairs("any", model(x))
    region = Region(x, -reach, reach, reach[:, 0] if ball else None)
    lowest = pairs.pick([0] * len(grid)).margins(model(x + grid)).min()
    assert proves(model, region, pairs._replace(offset=pairs.offset - lowest + 0.05))
    monkeypatch.setattr(Region, "holds", lambda *_: False)
    assert not proves(model, region, pairs._replace(offset=pairs.offset - lowest), work=2e9)


def layers(*parts):
    """Linear layers from one value to one, each a weight and a bias, with ReLUs between."""
    model = perceptron(*[1] * (len(parts) + 1))
    for layer, (weight, bias) in zip(model[::2], parts, strict=True):
        layer.weight.fill_(weight), layer.bias.fill_(bias)
    return model


def pooled(x):
    return nn.functional.max_pool2d(x[..., None, None] * -1e36, 2, 1, 1)[..., 0, 0] * -1e-36


#: In exact arithmetic each gives its input back, or more. In float32 they need not.
NEARLY_THE_SAME = {
    "cancelling biases": layers((1, 1e8), (1, -1e8)),
    "cancelling sums": lambda x: (1e8 + x - 1e8).relu(),
    "cancelling branches": lambda x: (1e8 * x + x).relu() - (1e8 * x).relu(),
    "underflow": lambda x: (x * 1e-23 * 1e-23 * 1e23 * 1e23).relu(),
    "overflow": lambda x: x + 0 * ((x - 0.6).relu() * 1e38 * 1e38),
    "padding": lambda x: x + 1e-6 - pooled((x - 0.6).relu() * 9),
}


@pytest.mark.parametrize("name", NEARLY_THE_SAME)
@pytest.mark.parametrize("by", ["neurons", "inputs"])
def test_rounding_is_no_way_round_a_proof(name, by):
    model, x = Wrapped(nn.Identity(), after=NEARLY_THE_SAME[name]), torch.tensor([[0.5]])
    # The claim is that the output stays within 0.25 of the input.
    apart = Wrapped(nn.Identity(), after=lambda z: model(z) - z)
    assert not (apart(torch.linspace(0.3, 0.7, 99)[:, None]).abs() < 0.25).all()
    pairs = Moved(0.25).score_pairs(0 * x, 1)
    assert not proves(apart, Region(x, x * -0.4, x * 0.4), pairs, by, 1e8)


def test_a_changed_goal_inherits_no_pairs():
    class Confident(Untargeted):
        def margins(self, scores, y):
            return super().margins(scores, y) - 1

    assert Confident().score_pairs(torch.tensor([0]), 3) is None
