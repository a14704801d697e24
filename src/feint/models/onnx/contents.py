"""What an ONNX file holds, for its fingerprint and for comparing it with another model."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

#: Operators that hand on their first input's values.
_CARRIERS = ("Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze")


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, and the bodies of its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _values(value: object) -> Tensor:
    array = numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)
    if array.dtype.kind in "OSU":  # text, such as the names of classes
        return torch.tensor(list(repr(array.tolist()).encode()), dtype=torch.long)
    # PyTorch cannot take int4, float8 or bfloat16 from NumPy. float32 holds them all exactly.
    return torch.tensor(array if array.dtype.isbuiltin == 1 else array.astype(np.float32))


def constants(proto: ModelProto) -> dict[str, Tensor]:
    """Every fixed value: weights, but also shapes and axes."""
    found = dict[str, Tensor]()
    for graph in _graphs(proto.graph):
        found |= {item.name: _values(item) for item in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant":
                found[node.output[0]] = _values(helper.get_attribute_value(node.attribute[0]))
    return found


def weights(proto: ModelProto) -> dict[str, Tensor]:
    """The constants that are weights, quantised ones and their zero points included, as floats.

    An integer of 32 bits or more is a weight only if quantised arithmetic reads it.
    """
    nodes = [node for graph in _graphs(proto.graph) for node in graph.node]
    sums = {node.output[0] for node in nodes if "Integer" in node.op_type}
    read = set[str]()
    for node in reversed(nodes):
        operator = node.op_type
        adds_bias = operator == "Add" and not sums.isdisjoint(node.input)
        if operator.startswith(("Q", "Dequantize")) or "Integer" in operator or adds_bias:
            read.update(node.input)
        elif operator in _CARRIERS and node.output[0] in read:
            read.add(node.input[0])
    return {
        name: value if value.is_floating_point() else value.to(_exact(value))
        for name, value in constants(proto).items()
        if value.is_floating_point()
        or name in read
        or (value.itemsize <= 2 and value.dtype != torch.bool)
    }


def _exact(integers: Tensor) -> torch.dtype:
    return torch.float32 if integers.itemsize <= 2 else torch.float64


class Node(NamedTuple):
    """One operation of a graph."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    #: A digest of the attributes that are not at their defaults; empty if there are none.
    settings: str

    def __str__(self) -> str:
        mark = f" [{self.settings[:8]}]" if self.settings else ""
        return f"{', '.join(self.outputs)} = {self.operator}({', '.join(self.inputs)}){mark}"


def nodes(proto: ModelProto) -> list[Node]:
    """The graph's nodes in order, those of its functions, and last a node for each output."""
    opset = max((o.version for o in proto.opset_import if not o.domain), default=1)

    def describe(node: NodeProto) -> Node:
        standard = not node.domain and onnx.defs.has(node.op_type, opset)
        known = onnx.defs.get_schema(node.op_type, opset).attributes if standard else {}
        settings = b"".join(
            a.SerializeToString()
            for a in sorted(node.attribute, key=lambda a: a.name)
            if a.name not in known or a != known[a.name].default_value
        )
        digest = hashlib.sha256(settings).hexdigest() if settings else ""
        return Node(node.domain + node.op_type, list(node.input), list(node.output), digest)

    found = [node for node in proto.graph.node if node.op_type != "Constant"]
    found += [node for function in proto.functions for node in function.node]
    outputs = (Node("Output", [out.name], ["output"], "") for out in proto.graph.output)
    return [*map(describe, found), *outputs]
