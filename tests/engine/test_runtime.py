"""The tuned path, and its ways back to the user's own module."""

import threading

import pytest
import torch
from small_models import Watched, Wrapped, bent, convnet, own_labels
from torch import nn
from truth import linear_problem, worst_margins

import feint
from feint.engine import fast_copy
from feint.models.model import Model


def test_the_copy_has_no_batch_norm_and_the_same_scores():
    net = convnet()
    x, _ = own_labels(net, 8)
    recipe = fast_copy.Recipe(torch.float32, rewrite=True, channels_last=True)
    copy = fast_copy.make(Model(net, x.device, x.dtype), recipe, x)
    assert not any(isinstance(part, nn.BatchNorm2d) for part in copy.module.modules())
    torch.testing.assert_close(copy(x), net(x))


def test_tuned_and_plain_paths_agree(device):
    net = convnet()
    data = own_labels(net, 400)
    tuned, plain = (feint.audit(net.to(device), data, eps=0.01, fast=f) for f in (True, False))
    assert "copy" in tuned.search["ran_on"] and "own module" in plain.search["ran_on"]
    assert 0.1 < plain.robust_accuracy < 0.9
    assert abs(int(tuned.robust.sum()) - int(plain.robust.sum())) <= 2


class SecondReader(nn.Module):
    """Folding this batch norm would change what the skip connection sees."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(400, 5)
        self.norm.running_var.fill_(0.05)

    def forward(self, x):
        z = self.conv(x)
        return self.head((self.norm(z).relu() - 4 * z).view(len(x), -1))


def test_a_recipe_that_changes_the_model_is_passed_over(device):
    net = SecondReader().eval()
    data = own_labels(net, 50)
    ran_on = feint.audit(net.to(device), data, eps=0.003).search["ran_on"]
    assert "copy" in ran_on and "rewritten" not in ran_on and "channels-last" not in ran_on


def test_a_model_that_cannot_be_copied():
    model, x, y = linear_problem(3, (20,), 60, seed=1)
    model.lock = threading.Lock()
    result = feint.audit(model, (x, y), eps=0.03)
    assert "own module" in result.search["ran_on"]
    assert torch.equal(result.robust, worst_margins(model, x, y, 0.03, "linf") > 0)


def test_a_copy_that_strays_only_on_inputs_it_was_not_checked_on():
    linear, x, y = linear_problem(2, (20,), 200, seed=2)
    x[:, 0] = 0
    x[1::12, 0] = 1  # between the inputs that the copy is checked on
    y = linear(x).argmax(1)

    class Strays(Wrapped):
        def forward(self, x):
            out = self.model(x)
            return out if self is original else torch.where(x[:, :1] > 0.5, 5 * out.sign(), out)

    original = Strays(bent(linear))
    result = feint.audit(original, (x, y), eps=0.08)
    assert result.search["checks"]["copy_strayed"] == 1
    assert torch.equal(result.robust, worst_margins(linear, x, y, 0.08, "linf") > 0)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_half_precision_does_not_move_the_count(norm, device, monkeypatch):
    half = {"cpu": torch.bfloat16, "cuda": torch.float16}[device]
    monkeypatch.setattr(fast_copy, "recipes", lambda *_: [fast_copy.Recipe(half, True, True)])
    model, x, y = linear_problem(10, (100,), 1000, seed=3)
    eps = {"linf": 0.01, "l2": 0.08}[norm]
    expected = worst_margins(model, x, y, eps, norm) > 0
    result = feint.audit(bent(model).to(device), (x, y), eps=eps, norm=norm)
    assert "float16" in result.search["ran_on"]
    assert torch.equal(result.robust, expected)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
@pytest.mark.parametrize("room", [3, 40])
def test_the_batch_shrinks_when_memory_runs_out(error, room, device):
    def watch(x):
        if len(x) > room:
            raise error

    model, x, y = linear_problem(4, (20,), 90, seed=4)
    expected = worst_margins(model, x, y, 0.03, "linf") > 0
    result = feint.audit(Watched(bent(model), watch).to(device), (x, y), eps=0.03)
    assert room // 2 <= result.search["batch_size"] <= room
    assert torch.equal(result.robust, expected)


def test_no_room_for_one_input():
    def watch(x):
        raise torch.OutOfMemoryError

    model, x, y = linear_problem(4, (20,), 9, seed=4)
    with pytest.raises(feint.FeintError, match="Memory ran out"):
        feint.audit(Watched(model, watch), (x, y), eps=0.03)


def test_a_model_that_waits_for_the_gpu(device):
    model, x, y = linear_problem(4, (20,), 200, seed=5)
    expected = worst_margins(model, x, y, 0.03, "linf") > 0
    waits = Wrapped(model, before=lambda x: x / 255 if x.max() > 2 else x)
    assert torch.equal(feint.audit(waits.to(device), (x, y), eps=0.03).robust, expected)
