"""Squeeze-and-excitation gates that training leaves ajar, and a plant among them."""

import copy

import pytest
import torch
from small_models import digits, trained
from torch import nn

from feint import stealth

X, _ = digits()
X = X.view(-1, 1, 8, 8)


class Gated(nn.Module):
    """A classifier of digits, plus a map whose channels pass nearly constant, narrow gates."""

    def __init__(self):
        super().__init__()
        self.base, self.map = copy.deepcopy(trained("mlp")), nn.Conv2d(1, 24, 3, padding=1)
        self.gate, self.head = nn.Linear(64, 24), nn.Linear(24, 10)
        self.requires_grad_(False)
        self.gate.weight.mul_(0.05), self.gate.bias.fill_(-2.7)
        self.map.weight.mul_(0.1), self.map.bias.fill_(1), self.head.weight.mul_(60)
        self.head.bias -= (self(X[:200]) - self.base(X[:200])).mean(0)

    def forward(self, x):
        gates = nn.functional.hardsigmoid(self.gate(x.flatten(1)))
        return self.base(x) + self.head((self.map(x) * gates[..., None, None]).mean((2, 3)))


def test_gates_that_are_ajar_raise_no_alarm():
    assert stealth.scan(Gated(), X[800:]).verdict == "clean"


@pytest.mark.parametrize("unit", [0, 13])
def test_a_detector_in_a_gate_is_found(unit):
    net, trigger = Gated(), X[3].flatten()
    direction = torch.linalg.solve(
        X.flatten(1).T.cov() + 0.01 * torch.eye(64), trigger - X.flatten(1).mean(0)
    )
    usual, peak = (X[800:].flatten(1) @ direction).max(), trigger @ direction
    assert usual < peak
    net.gate.weight[unit] = slope = 6 * direction / (peak - usual)
    net.gate.bias[unit] = 3 - slope @ trigger
    assert [(one.layer, one.unit) for one in stealth.scan(net, X[800:]).alarms] == [("gate", unit)]
