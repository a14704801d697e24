"""A robustness gate in pytest. Copy it, and put your own model and data in the fixture."""

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import feint


@pytest.fixture(scope="session")
def subject():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = x.float() / 16
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return feint.harden(model, (x[:1400], y[:1400]), eps=0.05, epochs=20), (x[1400:], y[1400:])


def test_robust_accuracy(subject, tmp_path):
    result = feint.audit(*subject, eps=0.05, fail_under=60, out=tmp_path)
    assert result.verdict == "pass", f"{result}; see {tmp_path / 'report.html'}"
