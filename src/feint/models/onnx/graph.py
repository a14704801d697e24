"""An ONNX graph as a PyTorch module, so that it has gradients and units that can be read."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

import torch
from onnx import AttributeProto, ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor, nn

from feint.graph import layers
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
    """An ONNX tensor as a PyTorch one."""
    return torch.tensor(numpy_helper.to_array(proto))


def attributes(node: NodeProto) -> dict[str, Any]:
    """The node's attributes by name."""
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


def _layer(step: Step, weight: Tensor, *more: Tensor) -> nn.Module | None:
    """The node as an ordinary layer, given its inputs after the first, if it is one."""
    given, rank = step.attributes, weight.ndim - 2
    if step.operator == "Conv":
        pads = given.get("pads", [0] * 2 * rank)
        if pads[:rank] == pads[rank:] and b"SAME" not in given.get("auto_pad", b""):
            window = {"stride": given.get("strides", 1), "dilation": given.get("dilations", 1)}
            groups = given.get("group", 1)
            return layers.convolution(weight, *more, padding=pads[:rank], groups=groups, **window)
    elif step.operator in ("Gemm", "MatMul") and rank == 0:
        plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
        weight = weight if given.get("transB") else weight.T.contiguous()
        if plain and all(bias.shape == weight.shape[:1] for bias in more):
            return layers.linear(weight, *more)
    elif step.operator == "BatchNormalization" and not given.get("training_mode"):
        bias, mean, variance = (t.clone() for t in more)  # an exporter stores equal ones once
        return layers.batch_norm(weight, bias, mean, variance, given.get("epsilon", 1e-5))
    return None


def _steps(proto: ModelProto, fixed: dict[str, Tensor]) -> list[Step]:
    """The graph's nodes, with each MatMul and the Add of its bias as one step."""
    readers = Counter(name for node in proto.graph.node for name in node.input)
    readers.update(out.name for out in proto.graph.output)
    steps, products = [], dict[str, Step]()
    for node in proto.graph.node:
        operator = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
        given = attributes(node) if operator in OPERATORS else {}
        step = Step(operator, list(node.input), list(node.output), given)
        if operator == "MatMul" and step.inputs[1] in fixed and readers[step.outputs[0]] == 1:
            products[step.outputs[0]] = step
        for made, bias in (step.inputs, step.inputs[::-1]) if operator == "Add" else ():
            if made in products and bias in fixed:
                product, weight = products[made], fixed[products[made].inputs[1]]
                if weight.ndim == 2 and weight.shape[1:] == fixed[bias].shape:
                    step = product._replace(inputs=[*product.inputs, bias], outputs=step.outputs)
        steps.append(step)
    return steps


def _on_one_device(inputs: list[Tensor], device: torch.device) -> list[Tensor]:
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
        for step in reversed(_steps(proto, fixed)):
            if needed.isdisjoint(step.outputs) or step.operator == "Constant":
                continue
            if step.operator not in OPERATORS:
                raise NotImplementedError(f"it uses the operator {step.operator.split('.')[-1]}")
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
                layer = _layer(step, *(fixed[name] for name in step.inputs[1:]))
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
                inputs = _on_one_device(inputs, x.device)
            if step.layer is not None:
                out = getattr(self, step.layer)(inputs[0].to(x.device))
            else:
                out = OPERATORS[step.operator](*inputs, **step.attributes)
            values.update(zip(step.outputs, out if isinstance(out, tuple) else [out], strict=False))
        found = tuple(values[name] for name in self.results)
        return found[0] if len(found) == 1 else found
