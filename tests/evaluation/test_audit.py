"""The audit's invariants, verdicts and run folder."""

import copy
import csv
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from small_models import Watched, Wrapped, convnet, own_labels
from truth import linear_problem, worst_margins

import feint
from feint.data import shards as data_module


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(data_module, "_SHARD_INPUTS", 40)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("norm", "eps", "order"), [("linf", 0.02, np.inf), ("l2", 0.3, 2)])
def test_every_example_is_inside_the_threat_and_fools_the_model(norm, eps, order, dtype, device):
    net = convnet()
    x, y = own_labels(net, 60)
    y[:5] = (y[:5] + 1) % 5
    result = feint.audit(net.to(device, dtype), (x, y), eps=eps, norm=norm, effort="quick")
    assert not result.clean[:5].any() and not (result.robust & ~result.clean).any()
    fooled = (result.clean & ~result.robust).nonzero()[:, 0].tolist()
    assert sorted(result.examples) == fooled and len(fooled) > 10
    examples = torch.stack([result.examples[i] for i in fooled])
    change = (examples.double() - x[fooled].double()).flatten(1)
    assert np.linalg.norm(change, order, axis=1).max() <= eps
    assert examples.min() >= 0 and examples.max() <= 1
    scores, true = net(examples.to(device, dtype)).cpu(), y[fooled][:, None]
    rival = scores.scatter(1, true, -torch.inf).amax(1, keepdim=True)
    # In another batch, the last bit of a bfloat16 score may round the other way.
    assert (scores.gather(1, true) - rival < (2**-7 if dtype == torch.bfloat16 else 0)).all()


@pytest.mark.parametrize("fast", [True, False])
def test_everything_is_left_as_it_was(fast, device):
    class Busy(Wrapped):
        def forward(self, x):
            self.calls += 1
            random.random(), np.random.rand(), torch.rand(1, device=x.device)
            return self.model(x.sub_(0.5).add_(0.5))

    net = convnet()
    x, y = own_labels(net, 30)
    model = Busy(net).train()
    model.register_buffer("calls", torch.zeros(()))
    model.to(device)
    net[1].eval()
    net[0].weight.grad = torch.ones_like(net[0].weight)
    net[0].bias.requires_grad_(False)

    def state():
        gpu = torch.cuda.get_rng_state().tolist() if device == "cuda" else None
        return copy.deepcopy([
            {key: (value.tolist(), value.stride()) for key, value in model.state_dict().items()},
            [(p.requires_grad, p.grad is None or p.grad.tolist()) for p in model.parameters()],
            [(part.training, len(part._forward_hooks)) for part in model.modules()],
            [x.tolist(), y.tolist(), x.requires_grad],
            [random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist(), gpu],
            [torch.backends.cudnn.deterministic, torch.is_grad_enabled(), torch.get_num_threads()],
        ])  # fmt: skip

    before = state()
    result = feint.audit(model, (x, y), eps=0.01, fast=fast, effort="quick")
    assert state() == before
    assert result.clean.all()  # so dropout and batch norm ran in evaluation mode


def test_a_seed_repeats_exactly(device):
    net = convnet()
    data = own_labels(net, 100)
    first, again = (feint.audit(net, data, eps=0.02, seed=3, device=device) for _ in range(2))
    assert torch.equal(first.robust, again.robust) and first.cost.passes == again.cost.passes
    assert all(torch.equal(first.examples[i], again.examples[i]) for i in first.examples)
    assert next(net.parameters()).is_cpu


def test_the_batch_size_hardly_matters():
    net = convnet()
    data = own_labels(net, 400)
    counts = [feint.audit(net, data, eps=0.01, batch_size=n).robust.sum() for n in (30, 500)]
    assert abs(counts[0] - counts[1]) <= 2


def test_a_shard_depends_on_the_pilot_alone(small_shards):
    net = convnet()
    x, y = own_labels(net, 120)
    other_x, other_y = x.clone(), y.clone()
    other_x[40:80], other_y[40:80] = own_labels(net, 40)
    first, second = (feint.audit(net, data, eps=0.02) for data in ((x, y), (other_x, other_y)))
    assert torch.equal(first.robust[80:], second.robust[80:])
    last = [i for i in first.examples if i >= 80]
    assert last and all(torch.equal(first.examples[i], second.examples[i]) for i in last)


def test_cost_equals_a_count_taken_outside():
    net = convnet()
    data, model = own_labels(net, 80), Watched(net)
    cost = feint.audit(model, data, eps=0.01, fast=False, skip=["tampering"]).cost
    # One check takes 4 gradients in a way that the model's own hooks do not see.
    assert (cost.forward, cost.backward) == (model.forwards, model.backwards + 4)
    assert cost.backward > 0 and cost.seconds > 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_called_with_gradients_off(mode):
    model, x, y = linear_problem(3, (20,), 50, seed=0)
    with mode():
        result = feint.audit(model, (x.clone(), y), eps=0.03)
    assert torch.equal(result.robust, worst_margins(model, x, y, 0.03, "linf") > 0)
    assert result.verdict == "measured"


def test_importing_feint_does_not_import_pytorch():
    code = "import sys, feint, feint.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("threshold", "verdict"), [(None, "measured"), (57, "pass"), (57.1, "fail")]
)
def test_the_threshold_is_exact(threshold, verdict):
    model, x, y = linear_problem(2, (5,), 100, seed=0)
    y[57:] = 1 - y[57:]  # 0.57 * 100 is 56.99999999999999 in floating point
    assert feint.audit(model, (x, y), eps=0, fail_under=threshold).verdict == verdict


def test_progress_rises_to_the_total(small_shards):
    model, x, y = linear_problem(3, (20,), 100, seed=0)
    seen = []
    result = feint.audit(model, (x, y), eps=0.03, progress=seen.append)
    done = [step.done for step in seen]
    assert done == sorted(done) and done[0] < 40 and done[-1] == seen[-1].total == 100
    assert seen[-1].robust_accuracy == result.robust_accuracy


def test_the_run_folder(tmp_path, small_shards):
    model, x, y = linear_problem(3, (20,), 100, seed=0)
    y[3] = (y[3] + 1) % 3
    held = feint.audit(model, (x, y), eps=0.03)
    stored = feint.audit(model, (x, y), eps=0.03, out=tmp_path / "new" / "run")
    folder = tmp_path / "new" / "run"
    assert list(stored.examples) == list(held.examples) and 3 not in stored.examples
    assert all(torch.equal(stored.examples[i], held.examples[i]) for i in held.examples)
    report = json.loads((folder / "report.json").read_text())
    robust = int((worst_margins(model, x, y, 0.03, "linf") > 0).sum())
    assert (report["format"], report["inputs"], report["verdict"]) == (2, 100, "measured")
    assert (report["clean"]["correct"], report["robust"]["correct"]) == (99, robust)
    with (folder / "inputs.csv").open(encoding="utf-8-sig") as file:
        outcomes = [row["outcome"] for row in csv.DictReader(file)]
    assert outcomes[3] == "wrong" and outcomes.count("robust") == robust


def test_ctrl_c_keeps_what_was_finished(tmp_path, small_shards):
    model, x, y = linear_problem(3, (20,), 200, seed=0)

    def interrupt(now):
        if now.done > 80:
            raise KeyboardInterrupt

    result = feint.audit(model, (x, y), eps=0.03, out=tmp_path, fail_under=0, progress=interrupt)
    truly = worst_margins(model, x, y, 0.03, "linf") > 0
    assert (result.verdict, len(result)) == ("inconclusive", 120)
    assert torch.equal(result.robust[:80], truly[:80])
    assert not result.robust[80:].any() and result.unfinished[80:][truly[80:120]].all()
    assert max(result.examples) >= 80
    assert all(model(example[None]).argmax() != y[i] for i, example in result.examples.items())
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "inconclusive"


def test_accuracy_under_noise_is_the_binomial_tail():
    # The margin is 3.5 eps and each of 9 values moves it by eps, so 7 or more must go against it.
    model = torch.nn.Linear(9, 2)
    model.weight.data[0], model.weight.data[1] = 1, 0
    model.bias.data = torch.tensor([-4.5 + 0.35, 0])
    result = feint.audit(model, (torch.full((3000, 9), 0.5), [0] * 3000), eps=0.1)
    assert result.noisy.double().mean().item() == pytest.approx(1 - 46 / 512, abs=0.015)
    assert not result.robust.any()
