"""Each job gives on a GPU what it gives on the CPU: on a real one if there is any, and on a
stand-in that refuses tensors and generators of the wrong device."""

import pytest
import torch
from emulated import emulated
from small_models import digits, trained
from torch import nn

import feint

X, Y = digits()
X = X.view(-1, 1, 8, 8)
FEW = X[1000:1008], Y[1000:1008]


def audit(**options):
    def job(device):
        given = {"effort": "quick", "skip": ["tampering"], "device": device} | options
        return feint.audit(trained("mlp"), FEW, **given).robust.tolist()

    return job


def segment(device):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 3, 1))
    data = FEW[0][:2], net(FEW[0][:2]).argmax(1)
    found = feint.audit(net, data, eps=0.02, task="segment", effort="quick", device=device)
    return [found.robust_accuracy]


def stress(device):
    found = feint.stress(trained("mlp"), FEW, device=device)
    return [share for shares in found.accuracy.values() for share in shares]


def scan(device):
    planted = feint.stealth.plant(trained("mlp"), X[:200], trigger=X[1500], target=3, device=device)
    found = feint.stealth.scan(planted, X[200:400], device=device)
    return [alarm.target for alarm in found.alarms] + [found.verdict == "alarm"]


def screen(device):
    labels = Y[:400].clone()
    labels[:8] = (labels[:8] + 5) % 10
    return [len(feint.poisoning.screen(trained("mlp"), (X[:400], labels), device=device).flagged)]


JOBS = {
    "linf": audit(eps=0.05),
    "target": audit(eps=0.1, target=3),
    "l0": audit(eps=2, norm="l0"),
    "change": audit(change={"rotate": 8, "shift": 0.5}),
    "change and noise": audit(change={"rotate": 4}, eps=0.02),
    "segment": segment,
    "stress": stress,
    "scan": scan,
    "screen": screen,
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("kind", ["stand-in", "cuda"])
def test_a_job(kind, name):
    if kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    expected = JOBS[name]("cpu")
    if kind == "cuda":
        found = JOBS[name]("cuda")
    else:
        with emulated(float64=True) as device:
            found = JOBS[name](device)
    assert found == pytest.approx(expected, abs=0.02)
