"""What differs on a GPU, tested without one."""

import copy
import itertools

import pytest
import torch
from disguises import Around
from emulated import emulated
from torch import nn

import feint
from feint.models import model as models
from feint.precision import full_float32

BACKENDS = torch.backends
NEWER = hasattr(BACKENDS, "fp32_precision")
OLDER_FLAGS = [
    lambda: None,
    lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    lambda: setattr(BACKENDS.cudnn, "allow_tf32", False),
    lambda: torch.set_float32_matmul_precision("medium"),
]
NEWER_FLAGS = [
    lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    lambda: setattr(BACKENDS.cudnn, "fp32_precision", "tf32"),
    lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
]


def flags():
    """Each flag's value, or None for one that PyTorch refuses to read."""

    def read(holder, name):
        try:
            return getattr(holder, name) if name else holder()
        except RuntimeError:
            return None

    matmul, cudnn = BACKENDS.cuda.matmul, BACKENDS.cudnn
    found = [read(matmul, "allow_tf32"), read(cudnn, "allow_tf32")]
    found.append(read(torch.get_float32_matmul_precision, ""))
    newer = (matmul, cudnn.conv, cudnn.rnn, BACKENDS.mkldnn.matmul) if NEWER else ()
    return found + [holder.fp32_precision for holder in newer]


OFF = [False, False, "highest", *["ieee"] * 4 * NEWER]


@pytest.fixture
def own_flags():
    with full_float32():
        torch.set_float32_matmul_precision("highest")
        BACKENDS.cudnn.allow_tf32 = True
        if NEWER:
            BACKENDS.cuda.matmul.fp32_precision = BACKENDS.mkldnn.matmul.fp32_precision = "none"
        yield
        if NEWER:
            BACKENDS.fp32_precision = BACKENDS.cudnn.fp32_precision = "none"


@pytest.mark.parametrize(
    "choices", list(itertools.permutations(OLDER_FLAGS + NEWER_FLAGS * NEWER, 2))
)
def test_any_flags_are_turned_off_and_restored(choices, own_flags):
    for choose in choices:
        choose()
    before = flags()
    with full_float32():
        assert flags() == OFF
    assert flags() == before


def test_examples_fool_the_model_in_full_float32(own_flags):
    def rounding(net, x):  # to TF32's ten bits, which float16 has too
        rounded = x + (x.half().float() - x).detach()
        return net(x if flags() == OFF else rounded)

    BACKENDS.cuda.matmul.allow_tf32 = True
    net, x, before = nn.Linear(20, 3), torch.rand(40, 20), flags()
    model, y = Around(net, rounding), net(x).argmax(1)
    assert (net(feint.attacks.fmn(model, x, y, steps=30)).argmax(1) != y).all()
    examples = feint.audit(model, (x, y), effort="quick", skip=["tampering"]).examples
    assert (net(torch.stack(list(examples.values()))).argmax(1) != y[list(examples)]).all()
    assert flags() == before


@pytest.fixture
def apple(monkeypatch):
    monkeypatch.setattr(models, "NO_FLOAT64", {"meta"})
    with emulated() as device:
        yield device


@pytest.mark.parametrize("method", ["fgsm", "apgd", "fmn", "square", "rays"])
def test_a_method_on_a_device_without_float64(method, apple):
    net, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)), torch.rand(4, 6)
    short = {"fgsm": {}, "square": {"queries": 20}, "rays": {"queries": 20}}.get(
        method, {"steps": 5}
    )
    attack, y = feint.attacks.METHODS[method], net(x).argmax(1)
    expected = attack(net, x, y, eps=0.3, **short)
    found = attack(copy.deepcopy(net).to(apple), x.to(apple), y.to(apple), eps=0.3, **short)
    assert found.device == apple
    torch.testing.assert_close(found.cpu(), expected)
