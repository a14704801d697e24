"""ONNX graphs that exporters other than PyTorch's write, against ONNX Runtime."""

import copy

import numpy as np
import pytest
import torch
from emulated import emulated
from typer.testing import CliRunner

import feint
from feint.cli import app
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


def weights(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32) / 2


def assert_agrees(file, x):
    """With ONNX Runtime on one input at a time, here and on a device. Returns the module."""
    loaded, session = load_model(file), runtime.InferenceSession(file)
    assert loaded.opaque is None
    expected = np.concatenate([session.run(None, {"x": one[None]})[0] for one in x])
    np.testing.assert_allclose(loaded.module(torch.tensor(x)), expected, atol=1e-5, rtol=1e-4)
    with emulated() as device:
        found = copy.deepcopy(loaded.module).to(device)(torch.tensor(x).to(device)).cpu()
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-4)
    return loaded.module


@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [
        ("LSTM", 4, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("GRU", 3, {"activations": ["HardSigmoid", "Tanh"] * 2, "activation_alpha": [0.1, 0.3]}),
        ("RNN", 1, {"activations": ["Relu", "Tanh"]}),
    ],
)
@pytest.mark.parametrize("lengths", ["", "lengths"])
def test_recurrent_layers_with_unequal_weights(operator, gates, attributes, lengths, tmp_path):
    """The node cases give every gate the same weights, which hides their order."""
    if "activation_alpha" in attributes:
        attributes = attributes | {"activation_beta": [0.4, 0.5]}
    given = ["steps", "w", "r", "b", lengths, "h"]
    nodes = [
        node("Transpose", ["x"], ["steps"], perm=[1, 0, 2]),
        node(
            operator, given, ["all", "last"], hidden_size=4, direction="bidirectional", **attributes
        ),
        node("Add", ["all", "last"], ["both"]),
        node("Transpose", ["both"], ["y"], perm=[2, 0, 1, 3]),
    ]
    fixed = {"w": weights(2, 4 * gates, 5), "r": weights(2, 4 * gates, 4), "h": weights(2, 1, 4)}
    file = saved(
        tmp_path, nodes, [1, 6, 5], b=weights(2, 8 * gates), lengths=np.int32([4]), **fixed
    )
    assert assert_agrees(file, X[0]).fixed_batch is None


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("grid", ["asymmetric", "pytorch_half_pixel", "align_corners"])
def test_a_u_net_for_one_input_takes_any_number(mode, grid, tmp_path):
    how = {"mode": mode, "coordinate_transformation_mode": grid, "nearest_mode": "floor"}
    nodes = [
        node("Conv", ["x", "down"], ["small"], strides=[2, 2]),
        node("ConvTranspose", ["small", "up"], ["large"], strides=[2, 2], pads=[1, 0, 1, 1]),
        node("Resize", ["large", "", "", "sizes"], ["y"], **how),
    ]
    fixed = {"down": weights(4, 3, 2, 2), "up": weights(4, 2, 3, 3), "sizes": [1, 2, 10, 7]}
    assert assert_agrees(saved(tmp_path, nodes, [1, 3, 6, 5], **fixed), X).fixed_batch is None


def test_a_class_token_windows_and_strides_are_freed_of_their_batch_size(tmp_path):
    nodes = [
        node("Concat", ["token", "x"], ["tokens"], axis=1),
        node("Reshape", ["tokens", "by window"], ["windows"]),
        node("Add", ["windows", "mask"], ["masked"]),
        node("Reshape", ["masked", "flat"], ["values"]),
        node("Gather", ["values", "places"], ["picked"]),
        node("Transpose", ["picked"], ["time first"], perm=[1, 0, 2]),
        node("Reshape", ["time first", "by row"], ["rows"]),
        node("Gemm", ["rows", "w"], ["mapped"]),
        node("Reshape", ["mapped", "by time"], ["steps"]),
        node("Transpose", ["steps"], ["y"], perm=[1, 0, 2]),
    ]
    fixed = {"token": weights(1, 2, 5), "mask": weights(2, 4, 5), "w": weights(4, 3)}
    fixed |= {"by window": [2, 4, 5], "flat": [-1], "by row": [10, 4], "by time": [10, 1, 3]}
    fixed["places"] = np.arange(40).reshape(1, 4, 10).transpose(0, 2, 1)
    assert assert_agrees(saved(tmp_path, nodes, [1, 6, 5], **fixed), X[0]).fixed_batch is None


def test_a_branch_on_an_inputs_values_is_taken_for_each_input(tmp_path):
    def branch(operator):
        result = onnx.helper.make_tensor_value_info(operator, 1, None)
        return onnx.helper.make_graph([node(operator, ["x"], [operator])], operator, [], [result])

    nodes = [
        node("ReduceSum", ["x"], ["total"], keepdims=0),
        node("Greater", ["total", "zero"], ["bright"]),
        node("If", ["bright"], ["y"], then_branch=branch("Identity"), else_branch=branch("Neg")),
    ]
    file, x = saved(tmp_path, nodes, [1, 2], zero=np.float32(0)), np.float32([[2, 9], [-2, 1]])
    assert assert_agrees(file, x).fixed_batch == 1
    result = feint.audit(file, (x, np.array([1, 0])), eps=0.6, input_range=(-9, 9), effort="quick")
    assert result.robust.tolist() == [True, False]


def test_a_guard_against_nan_leaves_the_verdict_measured(tmp_path):
    nodes = [
        node("Tanh", ["x"], ["z"]),
        node("IsNaN", ["z"], ["bad"]),
        node("Where", ["bad", "zero", "z"], ["y"]),
    ]
    file, x = (
        saved(tmp_path, nodes, ["n", 2], zero=np.float32(0)),
        np.float32([[0.8, 0.2], [0.4, 0.5]]),
    )
    result = feint.audit(file, (x, np.array([0, 1])), eps=0.1)
    assert (result.robust.tolist(), result.verdict) == ([True, False], "measured")


@pytest.mark.parametrize("choice", ["ArgMax", "TopK"])
def test_a_choice_of_expert_is_attacked(choice, tmp_path):
    """Only the choice decides the answer, so the model's own gradient is of no use."""
    nodes = [
        node("ArgMax", ["x"], ["at"], axis=1)
        if choice == "ArgMax"
        else node("TopK", ["x", "one"], ["top", "at"]),
        node("Gather", ["experts", "at"], ["chosen"]),
        node("Flatten", ["chosen"], ["y"]),
    ]
    experts = np.float32([[1, 0]] * 299 + [[0, 1]])
    file, x = saved(tmp_path, nodes, ["n", 300], one=[1], experts=experts), np.zeros((2, 300), "f")
    x[:, 0], x[:, -1] = 0.8, [0.65, 0.2]
    result = feint.audit(file, (x, np.array([0, 0])), eps=0.1, effort="quick")
    assert result.robust.tolist() == [False, True]


def test_the_summary_names_every_missing_operator(tmp_path):
    nodes = [node("Hardmax", ["x"], ["hot"]), node("Shrink", ["x"], ["shrunk"])]
    file = saved(tmp_path, [*nodes, node("Add", ["hot", "shrunk"], ["y"])], ["n", 2])
    np.savez(data := tmp_path / "data.npz", x=np.float32([[0.9, 0.1]]), y=[0])
    shown = CliRunner().invoke(app, ["audit", file, str(data), "--eps", "0.01"]).output
    assert "Feint lacks the operators Hardmax, Shrink" in " ".join(shown.split())


def test_a_column_of_values_takes_flat_pictures(tmp_path):
    nodes = [node("Flatten", ["x"], ["flat"]), node("MatMul", ["flat", "w"], ["z"])]
    w, x = weights(16, 2), np.random.default_rng(0).uniform(0.2, 0.8, (30, 1, 4, 4)).astype("f")
    w -= w.mean(0)
    file = saved(tmp_path, [*nodes, node("Identity", ["z"], ["y"])], [1, 16, 1], w=w)
    gaps = x.reshape(30, 16) @ (w[:, 1] - w[:, 0])
    expected = abs(gaps) > 0.03 * abs(w[:, 1] - w[:, 0]).sum()
    result = feint.audit(file, (x, (gaps > 0).astype(int)), eps=0.03, prove=True)
    assert result.proved.tolist() == expected.tolist() and 0 < expected.sum() < 30


def test_weights_that_a_batch_norm_standardises(tmp_path):
    given = ["raw", "gain", "shift", "mean", "variance"]
    nodes = [
        node(
            "BatchNormalization", given, ["standard", "new mean", "new variance"], training_mode=1
        ),
        node("MatMul", ["x", "standard"], ["y"]),
    ]
    fixed = {name: abs(weights(3)) + at for at, name in enumerate(given[1:])}
    assert_agrees(saved(tmp_path, nodes, ["n", 5], raw=weights(5, 3), **fixed), X[0, 0])
