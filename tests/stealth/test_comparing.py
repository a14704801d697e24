import copy
import json

import numpy as np
import pytest
import torch
from small_models import digits, trained
from torch import nn
from typer.testing import CliRunner

from feint import stealth
from feint.cli import app
from feint.models.files import exported
from feint.stealth.weight_diff import differences, format_1_fingerprint

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.filterwarnings("ignore")
X = digits()[0][:120]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", x=X)


def scan(*arguments):
    command = ["stealth", "scan", arguments[0], "x.npz", *arguments[1:], "--trust", "--json"]
    run = CliRunner().invoke(app, command, catch_exceptions=False)
    assert run.stdout, run.output
    found = json.loads(run.stdout)
    assert run.exit_code == {"clean": 0, "alarm": 1, "inconclusive": 3}[found["verdict"]]
    return found


def changes(model, trusted):
    return [(d["name"], d["count"]) for d in scan(model, "--against", trusted)["differences"]]


def export(net, file, dynamo=False, **options):
    batch = {"dynamic_shapes": [{0: "n"}]} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(
        net, (X[:2],), file, dynamo=dynamo, input_names=["x"], verbose=False, **batch, **options
    )


def edits(file, wanted):
    """Write edited.onnx for each wanted initialiser in turn, with its largest value changed."""
    for at, item in enumerate(onnx.load(file).graph.initializer):
        values, proto = onnx.numpy_helper.to_array(item).copy(), onnx.load(file)
        if wanted(values):
            flat = values.reshape(-1)
            place = np.abs(flat).argmax()
            flat[place] = flat[place] * 1.0001 if values.dtype.kind == "f" else flat[place] ^ 1
            proto.graph.initializer[at].CopyFrom(onnx.numpy_helper.from_array(values, item.name))
            onnx.save(proto, "edited.onnx")
            yield item.name


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_every_integer_of_a_quantised_onnx_file_counts(form):
    from onnxruntime import quantization as q

    export(trained("mlp"), "float.onnx")
    if form == "dynamic":
        q.quantize_dynamic("float.onnx", "int8.onnx", weight_type=q.QuantType.QUInt8)
    else:
        batches = iter([{"x": X.numpy()}])
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        q.quantize_static("float.onnx", "int8.onnx", reader, quant_format=q.QuantFormat[form])
    prints = [scan("int8.onnx")["fingerprint"]]
    assert stealth.scan("int8.onnx", X).fingerprint == prints[0]
    for name in edits("int8.onnx", lambda v: v.dtype.kind in "iu" and v.dtype != np.int64):
        found = scan("edited.onnx", "--against", "int8.onnx")
        assert [(d["name"], d["count"]) for d in found["differences"]] == [(name, 1)]
        prints.append(found["fingerprint"])
    assert prints.count(prints[0]) == 1 and len(prints) > 6


def test_shapes_and_counters_stay_out_and_four_bit_weights_go_in():
    from onnx import TensorProto, helper

    from feint.models.onnx.contents import weights

    def file(shape, kind, last):
        values = [
            helper.make_tensor("shape", kind, [2], shape),
            helper.make_tensor("w", TensorProto.INT4, [2], [1, last]),
        ]
        nodes = [
            helper.make_node("Cast", ["shape"], ["long"], to=TensorProto.INT64),
            helper.make_node("Reshape", ["x", "long"], ["y"]),
        ]
        graph = helper.make_graph(nodes, "g", [], [], values)
        return stealth.fingerprint(weights(helper.make_model(graph)))

    usual = file([-1, 64], TensorProto.INT64, 3)
    assert file([1, 64], TensorProto.INT32, 3) == usual != file([-1, 64], TensorProto.INT64, 4)
    net = copy.deepcopy(trained("norm"))
    net[1].num_batches_tracked += 5
    net.register_buffer("steps", torch.tensor(7))
    assert stealth.fingerprint(net) == stealth.fingerprint(trained("norm"))
    assert stealth.fingerprint(net) == format_1_fingerprint(net)


@pytest.mark.parametrize("form", ["module", "traced", "frozen"])
def test_the_packed_weights_of_a_quantised_module_count(form):
    net, edited = (torch.ao.quantization.quantize_dynamic(trained("mlp")) for _ in "ab")
    weight = edited[3].weight()
    values = weight.dequantize()
    values[5, 7] += weight.q_scale()
    weight = torch.quantize_per_tensor(values, weight.q_scale(), 0, torch.qint8)
    edited[3].set_weight_bias(weight, edited[3].bias())
    if form != "module":
        finish = torch.jit.freeze if form == "frozen" else lambda script: script
        net, edited = (finish(torch.jit.trace(model, X[:2])) for model in (net, edited))
    if form == "traced":
        net.save("net.pt"), edited.save("edited.pt")
        assert changes("net.pt", "net.pt") == []
        assert [count for _, count in changes("edited.pt", "net.pt")] == [1]
    assert stealth.fingerprint(edited) != stealth.fingerprint(net)
    assert format_1_fingerprint(edited) == format_1_fingerprint(net)
    assert [d.positions.tolist() for d in differences(edited, net)] == [[[5, 7]]]


def test_a_quantised_recurrent_layer_counts():
    a, b = (torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(4, 4))) for _ in "ab")
    assert stealth.fingerprint(a) != stealth.fingerprint(b)
    assert [len(d.positions) for d in differences(a, b)].count(64) == 2


def normed():
    """Batch norms with and without a gain, a bias before them and the usual ε."""
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(1, 8, 1), nn.BatchNorm2d(8, 1e-3), nn.ReLU6()),
        *(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.GELU()),
        *(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, affine=False), nn.Flatten(2), nn.Linear(16, 4)),
        *(nn.Flatten(), nn.Linear(32, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 10)),
    )
    for norm in (net[1], net[4], net[15]):
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    for _ in range(20):
        net(X)
    return net.eval()


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_with_folded_batch_norm_differs_only_where_it_was_edited(dynamo):
    net = normed()
    torch.save(net.state_dict(), "w.pt")
    export(net, "folded.onnx", dynamo)
    operators = [node.op_type for node in onnx.load("folded.onnx").graph.node]
    assert operators.count("BatchNormalization") < 3
    assert changes("folded.onnx", "w.pt") == []
    tried = 0
    for name in edits("folded.onnx", lambda v: v.dtype.kind == "f" and v.size > 1 and v.any()):
        assert name in dict(changes("edited.onnx", "w.pt"))
        tried += 1
    assert tried >= 12

    net[4].running_mean[2] += 0.01
    torch.save(net.state_dict(), "other.pt")
    assert [count for _, count in changes("folded.onnx", "other.pt")] == [1]


def test_a_folded_export_beside_a_program_and_an_unfolded_graph(tmp_path):
    net = normed()
    export(net, "folded.onnx")
    export(net, "whole.onnx", do_constant_folding=False)
    (tmp_path / "net.pt2").write_bytes(exported(net, X[:2]))
    for other in ("whole.onnx", "net.pt2"):
        assert changes("folded.onnx", other) == changes(other, "folded.onnx") == []
    name = next(edits("folded.onnx", lambda v: v.shape == (8, 8, 3, 3)))
    assert changes("edited.onnx", "whole.onnx") == [(name, 1)]

    proto = onnx.load("folded.onnx")
    next(node for node in proto.graph.node if node.op_type == "Relu").op_type = "Abs"
    onnx.save(proto, "rewired.onnx")
    assert any("Abs" in name for name, _ in changes("rewired.onnx", "whole.onnx"))
