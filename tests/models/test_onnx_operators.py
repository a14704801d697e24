"""Each operator against the `onnx` package's own node cases, from its conformance suite."""

import copy
import re
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

onnx = pytest.importorskip("onnx")
graph = import_module("feint.models.onnx.graph")
pytestmark = pytest.mark.filterwarnings("ignore")

#: The cases' modules, where they are not named after the operator.
MODULES = {"And": "and_", "If": "if_", "Or": "or_", "Range": "rangeop", "Not": "not_"}
MODULES |= {"BatchNormalization": "batch_normalization"}
MODULES |= {"ReduceLogSum": "reduce_log_sum", "ReduceLogSumExp": "reduce_log_sum_exp"}
NAMES = """Acos Acosh And ArgMax ArgMin Asin Asinh Atan Atanh Attention BatchNormalization
CastLike Celu Clip
ConvTranspose Cosh CumSum DepthToSpace Einsum Expand GRU GatherElements GatherND GridSample
GroupNormalization If IsInf IsNaN LRN LSTM LpNormalization Mean Not OneHot Or RMSNormalization RNN
Range ReduceL1 ReduceLogSum ReduceLogSumExp ReduceProd ReduceSumSquare Resize ScatterElements
ScatterND Sinh Size Softsign SpaceToDepth SplitToSequence Swish Tan Tile TopK Trilu Upsample
Xor"""
TYPES = ("float32", "float64", "int64", "int32", "bool")
#: Words in the names of cases that are left to ONNX Runtime. They may raise, but never be wrong.
REFUSED = {
    "Attention": "past|softcap|qk_matmul|window|nonpad|padded",
    "BatchNormalization": "training",  # they also ask for the new running statistics
    "Clip": "greater_than_max",
    "If": "seq|opt",
    "Resize": "tf_crop",
    "ScatterElements": "mean",
    "ScatterND": "mean|multiply|max|min",
}


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def cases(operator):
    """Those in the usual types. A module makes its cases as it is imported."""
    suite = import_module("onnx.backend.test.case.node")
    pytest.importorskip(f"{suite.__name__}.{MODULES.get(operator, operator.lower())}")
    for case in suite._NodeTestCases:
        if [node.op_type for node in case.model.graph.node] == [operator]:
            data = tree_map(array, tuple(map(tuple, case.data_sets[0])))
            usual = all(np.asarray(value).dtype.name in TYPES for value in tree_leaves(data))
            if usual and "expanded" not in case.name:
                yield case.name, case.model, *data


def rebuilt(model, inputs):
    """The outputs, with every input but the first as a constant."""
    model, (entry, *others) = copy.deepcopy(model), model.graph.input
    for item, value in zip(others, inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), item.name))
    module = graph.Graph(model, entry.name, [out.name for out in model.graph.output], None, [])
    return module._results(torch.tensor(inputs[0]))


@pytest.mark.parametrize("operator", NAMES.split())
def test_node_cases(operator):
    passed = 0
    for name, model, inputs, outputs in cases(operator):
        try:
            found = rebuilt(model, inputs)
        except Exception:
            if operator in REFUSED and re.search(REFUSED[operator], name):
                continue
            raise
        expected = tree_map(torch.tensor, outputs)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5, equal_nan=True, msg=name)
        passed += 1
    assert passed
