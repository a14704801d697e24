"""An ONNX graph as a PyTorch module, so that it has gradients and units that can be read."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, helper, inliner, numpy_helper
from torch import Tensor, nn

from feint.graph import layers
from feint.models.onnx import indexing, ops, recurrent, resize
from feint.models.onnx.ops import TAKE_NUMBERS

_DOMAINS = ("", "ai.onnx")
OPERATORS: dict[str, Callable[..., Any]] = {
    **ops.OPERATORS,
    **indexing.OPERATORS,
    **recurrent.OPERATORS,
    **resize.OPERATORS,
}
#: The conditions of the branches that a node is in, outermost first, each with the value it needs.
Conditions = tuple[tuple[str, bool], ...]


class Step(NamedTuple):
    """One node. If `layer` is given, the module of that name computes it."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    layer: str | None = None
    when: Conditions = ()
    #: For a step that is not in the file, what computes it.
    function: Callable[..., Tensor] | None = None


def tensor(proto: Any) -> Tensor:
    """An ONNX tensor as a PyTorch one."""
    return torch.tensor(numpy_helper.to_array(proto))


def attributes(node: NodeProto) -> dict[str, Any]:
    """The node's attributes by name."""
    return {
        a.name: tensor(a.t) if a.type == AttributeProto.TENSOR else helper.get_attribute_value(a)
        for a in node.attribute
    }


def _nodes(graph: GraphProto, when: Conditions = ()) -> Iterator[tuple[NodeProto, Conditions]]:
    """The graph's nodes, with those of both branches in place of each If."""
    for node in graph.node:
        if node.op_type != "If":
            yield node, when
            continue
        for attribute in node.attribute:
            branch = attribute.g
            inside = (*when, (node.input[0], attribute.name == "then_branch"))
            made = [
                *(helper.make_node("Constant", [], [t.name], value=t) for t in branch.initializer),
                *branch.node,
            ]
            yield from _nodes(GraphProto(node=made), inside)
            for own, result in zip(branch.output, node.output, strict=True):
                yield helper.make_node("Identity", [own.name], [result]), inside


def constants(proto: ModelProto) -> dict[str, Tensor]:
    """The graph's weights and other fixed values."""
    found = {item.name: tensor(item) for item in proto.graph.initializer}
    nodes = [node for node, _ in _nodes(proto.graph)]
    makers = Counter(name for node in nodes for name in node.output)
    for node in nodes:
        if node.op_type == "Constant":
            if makers[node.output[0]] > 1:
                raise NotImplementedError("its branches give different values the same name")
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
    nodes = list(_nodes(proto.graph))
    readers = Counter(name for node, _ in nodes for name in node.input)
    readers.update(out.name for out in proto.graph.output)
    steps, products = [], dict[str, Step]()
    for node, when in nodes:
        operator = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
        given = attributes(node) if operator in OPERATORS else {}
        step = Step(operator, list(node.input), list(node.output), given, when=when)
        if operator == "MatMul" and step.inputs[1] in fixed and readers[step.outputs[0]] == 1:
            products[step.outputs[0]] = step
        adds = operator == "Add" and not when
        for made, bias in (step.inputs, step.inputs[::-1]) if adds else ():
            if made in products and bias in fixed:
                product, weight = products[made], fixed[products[made].inputs[1]]
                if weight.ndim == 2 and weight.shape[1:] == fixed[bias].shape:
                    step = product._replace(inputs=[*product.inputs, bias], outputs=step.outputs)
        steps.append(step)
    return steps


def _in_opset(step: Step, opset: int) -> Step:
    """The step as its function takes it, where that depends on the version or on the outputs."""
    if step.operator in ("Softmax", "LogSoftmax") and opset < 13:
        step.attributes.update(axis=step.attributes.get("axis", 1), flat=True)
    if step.operator == "Split":
        step.attributes["num_outputs"] = len(step.outputs)
    return step._replace(operator="Upsample") if step.operator == "Resize" and opset < 11 else step


def _on_one_device(inputs: list[Tensor], device: torch.device) -> list[Tensor]:
    """Shapes and whole numbers are on the CPU, until they meet a tensor that is on `device`."""
    if all(value is None or value.device != device for value in inputs):
        return inputs
    return [value if value is None else value.to(device) for value in inputs]


class Graph(nn.Module):
    """Runs the nodes in order. Raises `NotImplementedError` for operators that it does not know."""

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
        #: If set, a batch is run in parts of this size. `batch_size.py` may lift that.
        self.fixed_batch = batch
        #: The step that is running.
        self.current: Step | None = None
        proto = inliner.inline_local_functions(proto) if proto.functions else proto
        fixed, needed, missing = constants(proto), set(results), set[str]()
        opset = max((o.version for o in proto.opset_import if o.domain in _DOMAINS), default=0)
        for step in reversed(_steps(proto, fixed)):
            if needed.isdisjoint(filter(None, step.outputs)) or step.operator == "Constant":
                continue
            if step.operator not in OPERATORS:
                missing.add(step.operator.split(".")[-1])
            step = _in_opset(step, opset)
            if len(step.inputs) > 1 and all(name in fixed for name in step.inputs[1:]):
                layer = _layer(step, *(fixed[name] for name in step.inputs[1:]))
                if layer is not None:
                    step = step._replace(inputs=step.inputs[:1], layer=self._name(step.inputs[1]))
                    self.add_module(str(step.layer), layer)
            self.steps.insert(0, step)
            needed.update(step.inputs, dict(step.when))
        if missing:
            names = ", ".join(sorted(missing))
            raise NotImplementedError(f"Feint lacks the operator{'s' * (len(missing) > 1)} {names}")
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

    def start(self, x: Tensor) -> dict[str, Any]:
        """By name, the values that are known before the first step."""
        held = {name: getattr(self, buffer) for name, buffer in self.held.items()}
        return {"": None, self.entry: x, **self.whole, **held}

    def run(self, step: Step, values: dict[str, Any], device: torch.device) -> bool:
        """Add the step's results to `values`. Returns False if it is in a branch not taken."""
        if step.when and any(bool(values[name]) != taken for name, taken in step.when):
            return False
        self.current, inputs = step, [values[name] for name in step.inputs]
        if device.type != "cpu" and step.operator not in TAKE_NUMBERS and not step.function:
            inputs = _on_one_device(inputs, device)
        if step.layer is not None:
            out = getattr(self, step.layer)(inputs[0].to(device))
        else:
            out = (step.function or OPERATORS[step.operator])(*inputs, **step.attributes)
        values.update(zip(step.outputs, out if isinstance(out, tuple) else [out], strict=False))
        values[""] = None  # the name of an input or output that is left out
        return True

    def _results(self, x: Tensor, others: Mapping[str, Tensor] | None = None) -> tuple[Tensor, ...]:
        values = {**self.start(x), **(others or {})}
        last = {name: step for step in self.steps for name in step.inputs}
        kept = {"", *self.results, *(name for step in self.steps for name, _ in step.when)}
        for step in self.steps:
            self.run(step, values, x.device)
            for name in step.inputs:  # so that memory holds a few layers' values, not all
                if last[name] is step and name not in kept:
                    values.pop(name, None)
        return tuple(values[name] for name in self.results)

    def _in_parts(self, x: Tensor, size: int) -> tuple[Tensor, ...]:
        padded = x[torch.arange(len(x) + -len(x) % size) % len(x)] if len(x) % size else x
        outputs = zip(*map(self._results, padded.split(size)), strict=True)
        return tuple(
            # A batch of one may have lost its axis.
            (torch.cat if parts[0].shape[:1] == (size,) else torch.stack)(parts)[: len(x)]
            for parts in outputs
        )

    def forward(self, x: Tensor) -> Any:
        if x.ndim != len(self.shape) + 1 or any(
            n not in (None, m) for n, m in zip(self.shape, x.shape[1:], strict=True)
        ):
            raise ValueError(f"it takes inputs of shape {self.shape}")
        found = self._in_parts(x, self.fixed_batch) if self.fixed_batch else self._results(x)
        return found[0] if len(found) == 1 else found
