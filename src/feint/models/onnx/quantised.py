"""A quantised ONNX graph, rewritten as its float twin.

The twin has the dequantised weights, and saturates where the file does, but rounds nothing. Each
quantised value keeps its name, and holds the real number that it stands for. This reads the QDQ
form, the operator form with ONNX Runtime's own operators, and the dynamic form.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from feint.models.quantised import limits

Array = NDArray[Any]
#: They take their scales from the whole batch.
_DYNAMIC = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_MARKS = _DYNAMIC | {"QuantizeLinear", "DequantizeLinear"}
#: They hand on values of their first input, so those stay on its grid.
_CARRIERS = {"Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "MaxPool"}
_CARRIERS |= {"Gather", "Slice", "Split", "Resize", "Expand", "Tile", "DepthToSpace"}
#: They make scales and zero points, and are worked out at once if their inputs are constants.
_FOLDED = {"Constant", "ConstantOfShape", "Identity", "Cast", "Mul", "Reshape", "Transpose"}
#: For each `QLinear` operator: where its operands are, and where its output's scale is.
_LAYOUTS = {
    **dict.fromkeys(("Add", "Mul", "MatMul", "Conv"), ((0, 3), 6)),
    **dict.fromkeys(("Sigmoid", "LeakyRelu", "Softmax", "ReduceMean"), ((0,), 3)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), ((0,), 3)),
    "Gemm": ((0, 3), 7),
    "Where": ((1, 4), 7),
}
#: The least and the greatest of each type of integer.
_LEVELS = {f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (2, 4, 8, 16, 32)}
_LEVELS |= {f"uint{bits}": (0, 2**bits - 1) for bits in (2, 4, 8, 16)}


class Grid(NamedTuple):
    """The integer `q` stands for `scale * (q - zero)`."""

    scale: Array
    zero: Array

    def node(self, kind: str, name: str, out: str, proto: ModelProto) -> NodeProto:
        """A `QuantizeLinear` or `DequantizeLinear` on this grid, which is stored in `proto`."""
        parts = {f"{out}/{field}": part for field, part in self._asdict().items()}
        proto.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in parts.items())
        return helper.make_node(kind, [name, *parts], [out])


def _levels(integers: Array) -> tuple[int, int]:
    if integers.dtype.name not in _LEVELS:
        raise NotImplementedError(f"it is quantised to {integers.dtype.name}")
    return _LEVELS[integers.dtype.name]


def _spread(values: Array, like: Array, axis: int, block: int = 0) -> Array:
    """Scales or zero points, for a tensor, an axis or its blocks, shaped to broadcast on `like`."""
    values = values.astype(np.float32)
    if block:
        return values.repeat(block, axis).take(range(like.shape[axis]), axis)
    if values.size == 1:
        return values.reshape(())
    return values.reshape([-1 if at == axis % like.ndim else 1 for at in range(like.ndim)])


def is_quantised(proto: ModelProto) -> bool:
    return any(node.op_type in _MARKS for node in proto.graph.node)


def is_dynamic(proto: ModelProto) -> bool:
    """Whether its scales come from the batch, so that each answer depends on the other inputs."""
    return any(node.op_type in _DYNAMIC for node in proto.graph.node)


class FloatGraph:
    """Rewrites the graph node by node. Raises on quantised arithmetic that it does not know."""

    def __init__(self, quantised: ModelProto) -> None:
        whole = quantised.graph
        self._opsets = {one.domain: one.version for one in quantised.opset_import}
        self._fixed = {item.name: numpy_helper.to_array(item) for item in whole.initializer}
        #: The input, and what merely moves its values about.
        self._inputs = {entry.name for entry in whole.input}
        self._nodes: list[NodeProto] = []
        #: Products of integers, each waiting for the scale that turns it into real numbers.
        self._sums: dict[str, NodeProto] = {}
        #: The limits that values are known to lie within.
        self._limits: dict[str, tuple[float, float]] = {}
        #: The grid of each value that the file holds as integers.
        self.grids: dict[str, Grid] = {}
        #: For each dequantised weight, its step, shaped to broadcast on it, and its bits.
        self.steps: dict[str, tuple[Array, int]] = {}
        #: For each value that the file has only inside a quantised node, that node's output.
        self.inside: dict[str, str] = {}
        for node in whole.node:
            self._rewrite(node)
        outputs = {out.name for out in whole.output}
        if not outputs.isdisjoint(self.grids.keys() | self._sums.keys()):
            raise NotImplementedError("it returns quantised integers")
        read = {name for node in self._nodes for name in node.input} | outputs
        held = [numpy_helper.from_array(v, name) for name, v in self._fixed.items() if name in read]
        graph = helper.make_graph(self._nodes, whole.name, whole.input, whole.output, held)
        self.proto = helper.make_model(
            graph,
            ir_version=max(quantised.ir_version, 4),
            opset_imports=quantised.opset_import,
            functions=quantised.functions,
        )

    def last_squash(self, output: str) -> tuple[str, str] | None:
        """If the output is a quantised softmax or sigmoid: that operator, and its input."""
        rounded = False
        for node in reversed(self._nodes):
            if node.output[0] == output and node.op_type in ("Identity", "Clip"):
                output = node.input[0]
                rounded |= node.output[0] in self.grids
            elif node.output[0] == output and node.op_type in ("Softmax", "Sigmoid") and rounded:
                return node.op_type, node.input[0]
        return None

    def in_floats(self, quantised: ModelProto, name: str) -> tuple[str, ModelProto]:
        """A name for the real numbers in this value, and a copy of the file that computes them."""
        if name not in self.grids:
            return name, quantised
        proto, out = copy.deepcopy(quantised), f"{name}/real"
        proto.graph.node.append(self.grids[name].node("DequantizeLinear", name, out, proto))
        return out, proto

    def _rewrite(self, node: NodeProto) -> None:
        kind, inputs, out = node.op_type, [*node.input, *[""] * 9], node.output[0]
        given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        plain = "Gemm" if kind == "QGemm" else kind.removeprefix("QLinear")
        if kind == "QuantizeLinear":
            self._quantise(inputs, out, given)
        elif kind == "DequantizeLinear":
            axis, block = given.get("axis", 1), given.get("block_size", 0)
            self._alias(self._real(inputs[0], self._grid(*inputs[1:3]), axis, block), out)
        elif kind == "DynamicQuantizeLinear":  # it never saturates, so any grid will do
            self._alias(inputs[0], out)
            self.grids[out] = Grid(np.ones((), np.float32), np.zeros((), np.uint8))
            self._fixed.update(zip(node.output[1:], self.grids[out], strict=True))
        elif kind in ("MatMulInteger", "ConvInteger"):
            self._sums[out] = node
        elif kind == "DynamicQuantizeMatMul":
            weight = self._real(inputs[1], self._grid(*inputs[2:4]), -1)
            self._affine(inputs[0], weight, inputs[4], out)
        elif kind == "MatMulIntegerToFloat":
            pair = (
                self._real(inputs[at], self._grid(*inputs[at + 2 :: 2][:2]), -1) for at in (0, 1)
            )
            self._affine(next(pair), next(pair), inputs[6], out)
        elif plain != kind and (plain in _LAYOUTS or plain == "Concat"):
            self._unfuse(node, plain, given)
        elif not self._sums.keys().isdisjoint(node.input):
            self._scale_sum(node)
        elif kind in _FOLDED and all(n in self._fixed and n not in self.steps for n in node.input):
            feed = {name: self._fixed[name] for name in node.input}
            (self._fixed[out],) = ReferenceEvaluator(node, self._opsets).run(None, feed)  # type: ignore[assignment]
        else:
            self._keep(node, given)

    def _keep(self, node: NodeProto, given: dict[str, Any]) -> None:
        """Keep an ordinary node, which may move quantised values about."""
        kind, first = node.op_type, next(iter(node.input), "")
        if first in self.grids and kind == "Cast" and self._is_own_type(first, given["to"]):
            node, kind = helper.make_node("Identity", node.input, node.output), "Identity"
        if kind in _CARRIERS and first in self.grids:
            self.grids.update(dict.fromkeys(node.output, self.grids[first]))
        elif kind != "Shape" and not self.grids.keys().isdisjoint(node.input):
            raise NotImplementedError(f"it uses the operator {kind} on quantised values")
        if kind in _CARRIERS and first in self._limits:
            self._limits.update(dict.fromkeys(node.output, self._limits[first]))
        if kind in _CARRIERS and first in self._inputs:
            self._inputs.update(node.output)
        self._nodes.append(node)

    def _is_own_type(self, name: str, data_type: int) -> bool:
        return helper.tensor_dtype_to_np_dtype(data_type) == self.grids[name].zero.dtype

    def _add(self, kind: str, inputs: Sequence[str], out: str, **given: Any) -> str:
        self._nodes.append(helper.make_node(kind, inputs, [out], **given))
        return out

    def _alias(self, name: str, out: str) -> None:
        if name in self._fixed:
            self._fixed[out] = self._fixed[name]
            self.steps[out] = self.steps[name]
            return
        self._add("Identity", [name], out)
        if name in self._limits:
            self._limits[out] = self._limits[name]

    def _grid(self, scale: str, zero: str, *, data_type: int = 0) -> Grid:
        if not {scale, zero or scale} <= self._fixed.keys():
            raise NotImplementedError("it computes its own scales")
        dtype = helper.tensor_dtype_to_np_dtype(data_type or TensorProto.UINT8)
        scales = self._fixed[scale]
        return Grid(scales, self._fixed[zero] if zero else np.zeros(scales.shape, dtype))

    def _quantise(self, inputs: list[str], out: str, given: dict[str, Any]) -> None:
        grid = self._grid(inputs[1], inputs[2], data_type=given.get("output_dtype", 0))
        if (weight := self._fixed.get(inputs[0])) is None:
            self._saturate(inputs[0], grid, out)
            return
        axis, block = given.get("axis", 1), given.get("block_size", 0)
        scale, zero = (_spread(part, weight, axis, block) for part in grid)
        integers = (np.rint(weight / scale) + zero).clip(*_levels(grid.zero))
        self._fixed[out] = integers.astype(grid.zero.dtype)

    def _saturate(self, name: str, grid: Grid, out: str) -> None:
        """Quantise without rounding. A ReLU that the quantiser has fused is such a clamp too."""
        if grid.scale.size > 1:
            raise NotImplementedError("its activations have a scale for each channel")
        rectifies, known = name not in self._inputs, self._limits.get(name)
        low, high = limits(grid.scale.item(), grid.zero.item(), _levels(grid.zero), rectifies)
        if known and low <= known[0] and known[1] <= high:
            self._alias(name, out)
        else:
            self._clip(name, {"min": low, "max": high}, grid.scale.dtype, out)
            self._limits[out], self.inside[out] = (low, high), out
        self.grids[out] = grid

    def _clip(self, name: str, ends: dict[str, float], dtype: Any, out: str) -> None:
        if self._opsets.get("", 0) < 11:
            self._add("Clip", [name], out, **ends)
            return
        held = {f"{out}/{end}": np.array(value, dtype) for end, value in ends.items()}
        self._fixed |= held
        self._add("Clip", [name, *held], out)

    def _real(self, name: str, grid: Grid, axis: int, block: int = 0) -> str:
        """The name of the real numbers that the integers `name` stand for on this grid."""
        out = f"{name}/real"
        while out in self._fixed:
            out += "_"
        if (integers := self._fixed.get(name)) is not None:
            scale, zero = (_spread(part, integers, axis, block) for part in grid)
            self._fixed[out] = np.asarray((integers.astype(np.float32) - zero) * scale)
            low, high = _levels(integers)
            self.steps[out] = scale, (high - low).bit_length()
            return out
        own = self.grids.get(name)
        if own is None or any(a.item() != b.item() for a, b in zip(own, grid, strict=True)):
            raise NotImplementedError("it reads integers on another grid than they were made on")
        return name

    def _affine(self, x: str, weight: str, bias: str, out: str) -> None:
        product = self._add("MatMul", [x, weight], f"{out}/product" if bias else out)
        if bias:
            self._add("Add", [product, bias], out)

    def _unfuse(self, node: NodeProto, kind: str, given: dict[str, Any]) -> None:
        """A `QLinear` operator is the float one on its operands' real numbers, and saturation."""
        inputs, out = [*node.input, "", "", ""], node.output[0]
        operands, result = _LAYOUTS.get(kind, (range(2, len(node.input), 3), 0))
        if given.pop("channels_last", 0):
            raise NotImplementedError("it was optimised for one processor")
        given.pop("opset", None)
        axis = 0 if kind == "Conv" or given.get("transB") else -1
        grids = [self._grid(*inputs[at + 1 : at + 3]) for at in operands]
        real = [self._real(inputs[at], g, axis) for at, g in zip(operands, grids, strict=True)]
        if kind in ("Conv", "Gemm") and (bias := inputs[8 if kind == "Conv" else 6]):
            scale = np.asarray(grids[0].scale * grids[1].scale * given.get("alpha", 1))
            real.append(self._real(bias, Grid(scale, np.zeros(())), -1))
        real = [inputs[0], *real] if kind == "Where" else real
        if not inputs[result]:  # a QGemm may return floats
            self._add(kind, real, out, **given)
            return
        self.inside[f"{out}/float"] = out
        self._add(kind, real, f"{out}/float", **given)
        self._saturate(f"{out}/float", self._grid(*inputs[result : result + 2]), out)

    def _scale_sum(self, node: NodeProto) -> None:
        """A product of integers is cast to floats and scaled. The scale goes into its weights."""
        out, (name, *rest) = node.output[0], sorted(node.input, key=self._fixed.__contains__)
        if node.op_type == "Cast":
            self._sums[out] = self._sums[name]
            return
        if node.op_type != "Mul" or rest[0] not in self._fixed:
            raise NotImplementedError(f"it uses the operator {node.op_type} on sums of integers")
        product = self._sums[name]
        kind, (x, weight, *zeros) = product.op_type.removesuffix("Integer"), product.input
        x_zero, zero = (self._fixed[n] if n else np.zeros(()) for n in [*zeros, "", ""][:2])
        if x not in self.grids:
            raise NotImplementedError("it multiplies integers that have no scale")
        own = self.grids[x].scale
        grid = Grid(np.asarray(self._fixed[rest[0]] / own), zero)
        real = self._real(x, Grid(own, x_zero), -1), self._real(weight, grid, -(kind == "MatMul"))
        self._add(kind, real, out)
        attributes: Sequence[AttributeProto] = product.attribute
        self._nodes[-1].attribute.extend(attributes)
