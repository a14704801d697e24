"""Quantised models: their float twins, and audits that their own runtimes agree with."""

import pytest
import torch
from quantised_models import (
    ONNX_FORMS,
    TORCH_FORMS,
    export,
    own_runtime,
    quantised_file,
    quantised_module,
)
from small_models import digits, trained
from torch import nn

import feint
from feint.models.load import load_model
from feint.models.model import wrap_module

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")
X, Y = digits()
DATA, FORMS = (X[1000:1040], Y[1000:1040]), ONNX_FORMS + TORCH_FORMS


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quantised(net, form, **options):
    if form in TORCH_FORMS:
        return quantised_module(net, form, X[:700])
    return quantised_file(export(net, X, "float.onnx"), form, X[:700], **options)


def audit(model, eps=0.06, **options):
    return feint.audit(model, DATA, eps=eps, skip=["tampering"], **options)


class Branches(nn.Module):
    """Has most of the operators that quantisers fuse."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 8, 3, 1, 1, groups=4)
        self.gate, self.head = nn.Conv2d(8, 8, 1), nn.Linear(16 * 4, 10)
        self.leaky, self.swish = nn.LeakyReLU(0.2), nn.Hardswish()

    def forward(self, x):
        a = self.leaky(self.first(x))
        b = (a + self.second(a)).relu() * self.gate(
            nn.functional.adaptive_avg_pool2d(a, 1)
        ).sigmoid()
        both = nn.functional.max_pool2d(torch.cat([self.swish(a), b], 1), 2)
        return self.head(nn.functional.avg_pool2d(both, 2).flatten(1))


@pytest.mark.parametrize("form", [form for form in FORMS if form != "eager"])
def test_the_twin_has_the_float_models_scores_and_gradients(form):
    torch.manual_seed(0)
    net, x = Branches().eval(), X[:16].clone().requires_grad_()
    options = {"per_channel": True} if form in ("QDQ", "QOperator") else {}
    module = load_model(quantised(net, form, **options)).module
    with wrap_module(module, x.device) as model:
        model(x.detach())
        ours, theirs = model.quantisation.twin(x), net(x)
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
    slopes = (torch.autograd.grad(scores[:, 0].sum(), x)[0].flatten() for scores in (ours, theirs))
    assert torch.cosine_similarity(*slopes, dim=0) > 0.97


@pytest.mark.parametrize(("form", "softmax"), [*((f, False) for f in FORMS), ("QOperator", True)])
def test_an_audit_beats_transfer_and_the_models_own_runtime_agrees(form, softmax):
    net, (x, y) = trained("mlp"), DATA
    model = quantised(nn.Sequential(net, nn.Softmax(1)) if softmax else net, form)
    judge, result, examples = own_runtime(model), audit(model, out="run"), audit(net).examples
    assert result.verdict == "measured" and "float copy" in result.search["gradients"]
    assert torch.equal(result.clean, judge(x).argmax(1) == y)
    assert all(judge(one[None]).argmax() != y[at] for at, one in result.examples.items())
    moved = torch.stack([examples.get(at, x[at]) for at in range(len(x))])
    assert result.robust.any() and not (result.robust & (judge(moved).argmax(1) != y)).any()
    assert feint.verify("run", model, DATA)


@pytest.mark.parametrize("form", ["QOperator", "dynamic"])
def test_a_file_for_one_batch_size_has_a_twin_too(form):
    torch.onnx.export(trained("cnn"), (X[:1],), "one.onnx", dynamo=False, input_names=["x"])
    file = quantised_file("one.onnx", form, X[:50], batch=1)
    result = feint.audit(file, (X[:8], Y[:8]), eps=0.3, skip=["tampering"])
    assert result.clean.all() and not result.robust.any() and result.cost.backward


@pytest.mark.parametrize("form", ["dynamic", "dynamic module"])
def test_an_input_does_not_change_the_scales_of_the_others(form):
    model, x = quantised(trained("mlp"), form), torch.cat([X[:3], 50 * X[3:4]])
    with wrap_module(load_model(model).module, x.device) as wrapped:
        assert torch.equal(wrapped.output(x), own_runtime(model)(x))


class Cancelling(nn.Module):
    """Two copies of a sum cancel, but for their rounding, which alone can close the margin."""

    def __init__(self):
        super().__init__()
        self.sums, self.head = nn.Linear(64, 2), nn.Linear(2, 2)
        self.sums.weight.data[:], self.sums.bias.data = torch.randn(64), torch.tensor([0, 0.008])
        self.head.weight.data = torch.tensor([[0.0, 0.0], [1.0, -1.0]])
        self.head.bias.data = torch.tensor([0.0, 0.02])

    def forward(self, x):
        return self.head(self.sums(x.flatten(1)))


def test_a_model_that_only_its_rounding_fools_is_not_called_robust():
    torch.manual_seed(0)
    net, data = Cancelling().eval(), (X[:20], torch.ones(20).long())
    options = {"eps": 0.1, "skip": ["tampering"]}  # 25.5 steps, so the last bit matters
    assert torch.allclose(net(torch.rand(99, 1, 8, 8)).diff(), torch.tensor(0.012), atol=1e-4)
    result = feint.audit(quantised(net, "QDQ"), data, **options)
    assert result.clean.sum() >= 15 and not result.robust.any()


def test_a_twin_that_does_not_follow_its_model_settles_nothing():
    from onnxruntime.quantization import CalibrationMethod

    source = export(trained("mlp"), X, "float.onnx")
    file = quantised_file(source, "QDQ", 150 * X[:100], calibrate_method=CalibrationMethod.MinMax)
    result = audit(file, eps=0.005, effort="quick")
    assert result.robust.any() and torch.equal(result.unsettled, result.robust)
    assert "coarse quantisation" in result.search["blind"]


@pytest.mark.parametrize("form", ["QDQ", "dynamic module"])
def test_no_proof_about_the_twin_is_taken_for_the_model(form):
    model = quantised(trained("mlp"), form)
    result = feint.audit(model, (X[:4], Y[:4]), eps=0.01, prove=True, skip=["tampering"])
    assert result.robust.all() and not result.proved.any()


@pytest.mark.parametrize("form", ["QDQ", "fx"])
def test_named_attacks_and_curves_have_gradients(form):
    model, (x, y) = quantised(trained("mlp"), form), DATA
    assert (own_runtime(model)(feint.attacks.pgd(model, x, y, eps=0.3)).argmax(1) != y).all()
    curve = feint.audit(model, (x[:12], y[:12]), eps=[0.01, 0.3], skip=["tampering"]).curve
    assert curve[0.01] > 0.8 and curve[0.3] == 0


@pytest.mark.parametrize("form", ["optimised", "16 bits", "4 bits"])
def test_other_files_have_twins_that_follow_them(form):
    import onnx
    import onnxruntime as ort
    from onnxruntime.quantization import QuantType

    source = export(trained("mlp"), X, "float.onnx")
    if form == "optimised":
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = file = "optimised.onnx"
        ort.InferenceSession(str(quantised_file(source, "dynamic", X)), options)
        assert "DynamicQuantizeMatMul" in {node.op_type for node in onnx.load(file).graph.node}
    else:
        kind = QuantType.QInt16 if form == "16 bits" else QuantType.QInt4
        file = quantised_file(source, "QDQ", X[:200], weight_type=kind, reduce_range=False)
    twin, scores = load_model(file).module.quantisation.twin, own_runtime(file)(X[:20])
    assert (twin(X[:20]) - scores).norm() < 0.03 * scores.norm()
