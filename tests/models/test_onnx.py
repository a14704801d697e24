"""ONNX graphs that exporters other than PyTorch's write, against ONNX Runtime."""

import numpy as np
import pytest
import torch
from emulated import emulated

import feint
from feint.models.load import load_model

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
node = onnx.helper.make_node
X = np.random.default_rng(0).normal(size=(2, 3, 6, 5)).astype(np.float32)


def saved(folder, nodes, shape, opset=18, dtype=1, **fixed):
    graph = onnx.helper.make_graph(
        nodes,
        "graph",
        [onnx.helper.make_tensor_value_info("x", dtype, shape)],
        [onnx.helper.make_tensor_value_info("y", 1, None)],
        [onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in fixed.items()],
    )
    opsets = [onnx.helper.make_opsetid("", opset)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "m.onnx")
    return str(folder / "m.onnx")


WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}


@pytest.mark.parametrize(
    ("operator", "opset", "fixed", "attributes"),
    [
        ("Softmax", 11, {}, {}),
        ("Softmax", 11, {}, {"axis": -1}),
        ("Softmax", 13, {}, {"axis": 1}),
        ("LogSoftmax", 11, {}, {"axis": 2}),
        ("MaxPool", 22, {}, WINDOW),
        ("AveragePool", 22, {}, WINDOW),
        ("AveragePool", 22, {}, {**WINDOW, "count_include_pad": 1}),
        ("Pad", 11, {"pads": [0, 1, 2, 0, 0, 2, 1, 0]}, {"mode": "reflect"}),
        ("Pad", 19, {"pads": [0, 1, 0, 2, 0, 0, 1, 1]}, {"mode": "wrap"}),
        ("Pad", 18, {"pads": [1, 2, 0, 1], "fill": np.float32(3), "axes": [-1, 1]}, {}),
        ("Pad", 18, {"pads": [1, 2], "fill": np.float32(0), "axes": [2]}, {"mode": "edge"}),
        ("Selu", 18, {}, {}),
        ("Selu", 18, {}, {"alpha": 2.0, "gamma": 3.0}),
        ("ReduceL2", 18, {}, {"noop_with_empty_axes": 1}),
        ("Slice", 18, {"starts": [-99], "ends": [-99], "axes": [2], "steps": [-1]}, {}),
    ],
)
def test_an_operator_follows_the_specification(operator, opset, fixed, attributes, tmp_path):
    nodes = [node(operator, ["x", *fixed], ["y"], **attributes)]
    file = saved(tmp_path, nodes, ["n", 3, 6, 5], opset, **fixed)
    loaded = load_model(file)
    assert loaded.opaque is None
    (expected,) = runtime.InferenceSession(file).run(None, {"x": X})
    np.testing.assert_allclose(loaded.module(torch.tensor(X)), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("reduction", ["ReduceMean", "ReduceMax"])
@pytest.mark.parametrize("offset", [0, 30])
def test_a_graph_for_one_input_never_mixes_several(reduction, offset, tmp_path):
    """It scales each picture by its own brightness. With the offset, noise saturates it."""
    nodes = [
        node(reduction, ["x"], ["level"], keepdims=0),
        node("Div", ["x", "level"], ["scaled"]),
        node("GlobalAveragePool", ["scaled"], ["pooled"]),
        node("Flatten", ["pooled"], ["flat"]),
        node("Add", ["flat", "bias"], ["logits"]),
        node("Softmax", ["logits"], ["y"]),
    ]
    file = saved(tmp_path, nodes, [1, 3, 400, 400], bias=np.float32([offset, 0, 0]))
    x = torch.tensor([[0.1, 0.02, 0.03], [0.9, 0.5, 1]])[..., None, None].expand(2, 3, 400, 400)
    alone = x[:1].mean() if reduction == "ReduceMean" else x[:1].max()
    expected = (x[0, :, 0, 0] / alone + torch.tensor([offset, 0, 0])).log_softmax(0)
    found = load_model(file).module(x.contiguous())[0].log()
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


def test_scores_without_a_batch_axis(tmp_path):
    nodes = [node("Reshape", ["x", "sizes"], ["y"])]
    x = torch.arange(8.0).view(2, 4)
    assert torch.equal(load_model(saved(tmp_path, nodes, [1, 4], sizes=[4])).module(x), x)


def test_dropout_that_was_left_on_stays_on(tmp_path):
    nodes = [node("Dropout", ["x", "ratio", "on"], ["kept"]), node("Add", ["kept", "far"], ["y"])]
    file = saved(tmp_path, nodes, ["n", 200], ratio=np.float32(0.5), on=True, far=np.float32(1e4))
    assert set(load_model(file).module(torch.ones(1, 200))[0].tolist()) == {10_000, 10_002}


def test_a_graph_that_takes_bytes(tmp_path):
    file = saved(tmp_path, [node("Cast", ["x"], ["y"], to=1)], ["n", 2], dtype=2)
    x, y = np.uint8([[100, 103], [100, 120], [200, 100]]), np.array([1, 1, 0])
    with pytest.raises(feint.FeintError, match="--range 0 255"):
        feint.audit(file, x, eps=0.01, effort="quick")
    assert load_model(file).module(torch.tensor([[2.9999, 255.0]])).tolist() == [[3, 255]]
    result = feint.audit(file, (x, y), eps=3, input_range=(0, 255), effort="quick")
    assert result.robust.tolist() == [False, True, True]


def test_a_graph_for_any_size_still_says_its_channels(tmp_path):
    file = saved(tmp_path, [node("Relu", ["x"], ["y"])], ["n", 3, "height", "width"])
    assert load_model(file).input_spec.channels == 3


def test_shapes_and_whole_numbers_meet_tensors_on_a_device(tmp_path):
    """As in a transformer's scale, class token, positions and mask."""
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Slice", ["shape", "two", "three"], ["width"]),
        node("Cast", ["width"], ["size"], to=1),
        node("Div", ["x", "size"], ["scaled"]),
        node("Slice", ["shape", "zero", "one"], ["batch"]),
        node("Concat", ["batch", "one", "width"], ["sizes"], axis=0),
        node("ConstantOfShape", ["sizes"], ["token"]),
        node("Concat", ["token", "scaled"], ["tokens"], axis=1),
        node("Gather", ["table", "places"], ["positions"]),
        node("Add", ["tokens", "positions"], ["placed"]),
        node("Where", ["mask", "placed", "token"], ["masked"]),
        node("MatMul", ["token", "table"], ["bias"]),
        node("Add", ["masked", "bias"], ["y"]),
    ]
    fixed = {"zero": [0], "one": [1], "two": [2], "three": [3], "places": [3, 0, 1, 2]}
    fixed |= {"table": X[0, 0, :5], "mask": [True, False, True, True, False]}
    file, x = saved(tmp_path, nodes, ["n", 3, 5], **fixed), X[:, :, 0].copy()
    loaded = load_model(file)
    assert loaded.opaque is None
    with emulated() as device:
        found = loaded.module.to(device)(torch.tensor(x).to(device)).cpu()
    np.testing.assert_allclose(found, runtime.InferenceSession(file).run(None, {"x": x})[0], 1e-5)
