"""An ONNX graph as a PyTorch module, so that it has gradients and units that can be read."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from onnx import AttributeProto, ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor, nn

from feint.models.onnx.ops import OPERATORS, TAKE_NUMBERS

_DOMAINS = ("", "ai.onnx")


class Step(NamedTuple):
    """One node. If `layer` is given, the module of that name computes it."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    layer: str | None = None


def tensor(proto: Any) -> Tensor:
    return torch.tensor(numpy_helper.to_array(proto))


def attributes(node: NodeProto) -> dict[str, Any]:
    return {
        a.name: tensor(a.t) if a.type == AttributeProto.TENSOR else helper.get_attribute_value(a)
        for a in node.attribute
    }


def constants(proto: ModelProto) -> dict[str, Tensor]:
    """The graph's weights and other fixed values."""
    found = {item.name: tensor(item) for item in proto.graph.initializer}
    for node in proto.graph.node:
        if node.op_type == "Constant":
            (value,) = attributes(node).values()
            found[node.output[0]] = torch.as_tensor(value)
    return found


def _layer(operator: str, fixed: list[Tensor], given: dict[str, Any]) -> nn.Module | None:
    """The node as an ordinary layer, which the fast copy can tune and the exposure can read."""
    weight, bias = (*fixed, None)[:2]
    assert weight is not None
    pads = given.get("pads", [0] * 4)
    layer: nn.Linear | nn.Conv2d
    if (
        operator == "Conv"
        and weight.ndim == 4
        and pads[:2] == pads[2:]
        and b"SAME" not in given.get("auto_pad", b"")
    ):
        groups = given.get("group", 1)
        layer = nn.Conv2d(
            groups,
            groups,
            1,
            tuple(given.get("strides", (1, 1))),
            tuple(pads[:2]),
            tuple(given.get("dilations", (1, 1))),
            groups,
        )
        layer.in_channels, layer.out_channels = weight.shape[1] * groups, len(weight)
        layer.kernel_size = tuple(weight.shape[2:])
    elif operator in ("Gemm", "MatMul") and weight.ndim == 2:
        plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
        weight = weight if given.get("transB") else weight.T.contiguous()
        if not plain or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        layer = nn.Linear(1, 1)
        layer.out_features, layer.in_features = weight.shape
    else:
        return None
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)  # type: ignore[assignment]
    return layer


def _together(inputs: list[Tensor], device: torch.device) -> list[Tensor]:
    """Shapes and whole numbers are on the CPU, until they meet a tensor that is on `device`."""
    if all(value is None or value.device != device for value in inputs):
        return inputs
    return [value if value is None else value.to(device) for value in inputs]


class Graph(nn.Module):
    """Runs the nodes in order. Raises on an operator that it does not know."""

    def __init__(
        self,
        proto: ModelProto,
        entry: str,
        results: list[str],
        batch: int | None,
        shape: list[int | None],
    ) -> None:
        """`batch` is the batch size that is built into the graph, if one is."""
        super().__init__()
        self.entry, self.results, self.steps = entry, results, list[Step]()
        self.shape = shape
        #: The step that is running.
        self.current: Step | None = None
        fixed, needed = constants(proto), set(results)
        opset = max((o.version for o in proto.opset_import if o.domain in _DOMAINS), default=0)
        for node in reversed(proto.graph.node):
            if needed.isdisjoint(node.output) or node.op_type == "Constant":
                continue
            if node.op_type not in OPERATORS or node.domain not in _DOMAINS:
                raise NotImplementedError(f"it uses the operator {node.op_type}")
            step = Step(node.op_type, list(node.input), list(node.output), attributes(node))
            if step.operator in ("Softmax", "LogSoftmax") and opset < 13:
                step.attributes.update(axis=step.attributes.get("axis", 1), flat=True)
            if step.operator == "Split":
                step.attributes["num_outputs"] = len(step.outputs)
            if (
                step.operator == "Reshape"
                and step.inputs[1] in fixed
                and step.inputs[0] not in fixed
            ):
                sizes = fixed[step.inputs[1]].tolist()
                if sizes[:1] == [batch]:  # let any batch size through
                    step.inputs[1] = f"{step.outputs[0]}/shape"
                    fixed[step.inputs[1]] = torch.tensor([0 if -1 in sizes else -1, *sizes[1:]])
                    step.attributes.pop("allowzero", None)
            if len(step.inputs) > 1 and all(name in fixed for name in step.inputs[1:]):
                layer = _layer(
                    step.operator, [fixed[name] for name in step.inputs[1:]], step.attributes
                )
                if layer is not None:
                    step = step._replace(inputs=step.inputs[:1], layer=self._name(step.inputs[1]))
                    self.add_module(str(step.layer), layer)
            self.steps.insert(0, step)
            needed.update(step.inputs)
        # Whole numbers are shapes and axes, which stay on the CPU.
        self.whole = {n: v for n, v in fixed.items() if n in needed and not v.is_floating_point()}
        self.held = {}
        for name in sorted(needed & fixed.keys() - self.whole.keys()):
            self.held[name] = self._name(name)
            self.register_buffer(self.held[name], fixed[name])

    def _name(self, original: str) -> str:
        name = re.sub(r"\.", "_", original.removesuffix(".weight"))
        while hasattr(self, name):
            name += "_"
        return name

    def forward(self, x: Tensor) -> Any:
        if x.ndim != len(self.shape) + 1 or any(
            n not in (None, m) for n, m in zip(self.shape, x.shape[1:], strict=True)
        ):
            raise ValueError(f"it takes inputs of shape {self.shape}")
        values: dict[str, Any] = {"": None, self.entry: x, **self.whole}
        values.update((name, getattr(self, held)) for name, held in self.held.items())
        for step in self.steps:
            self.current, inputs = step, [values[name] for name in step.inputs]
            if not x.is_cpu and step.operator not in TAKE_NUMBERS:
                inputs = _together(inputs, x.device)
            if step.layer is not None:
                out = getattr(self, step.layer)(inputs[0].to(x.device))
            else:
                out = OPERATORS[step.operator](*inputs, **step.attributes)
            values.update(zip(step.outputs, out if isinstance(out, tuple) else [out], strict=False))
        found = tuple(values[name] for name in self.results)
        return found[0] if len(found) == 1 else found
