"""Ordinary layer modules for the weights of an exported graph.

Batch norm folding and the stealth tools find layers as modules, of which a graph has none.
"""

from __future__ import annotations

import copy
from operator import attrgetter, getitem
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from feint.graph import ops


class FrozenBatchNorm(nn.modules.batchnorm._BatchNorm):
    """Batch norm by its running statistics, in any mode, on batch × channels × ..."""

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


def _holding(layer: Any, weight: Tensor | None, bias: Tensor | None) -> nn.Module:
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None and not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        setattr(layer, name, value)
    return layer.eval()


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Module:
    """An `nn.Linear` that holds these tensors: outputs × inputs, and outputs."""
    return _holding(nn.Linear(weight.shape[1], len(weight), device="meta"), weight, bias)


def convolution(weight: Tensor, bias: Tensor | None = None, **window: Any) -> nn.Module:
    """A convolution that holds these tensors, with `stride`, `padding`, `dilation` and `groups`."""
    kind: Any = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[weight.ndim - 3]
    for name, value in window.items():
        if isinstance(value, list):  # one number may stand for every axis
            window[name] = tuple(value * ((weight.ndim - 2) // len(value)))
    sizes = weight.shape[1] * window["groups"], len(weight), tuple(weight.shape[2:])
    return _holding(kind(*sizes, **window, device="meta"), weight, bias)


def batch_norm(
    weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> nn.Module:
    """A batch norm that holds these tensors, each with a value for every channel."""
    layer = FrozenBatchNorm(len(mean), eps, affine=weight is not None)
    layer.running_mean, layer.running_var, layer.num_batches_tracked = mean, variance, None
    return _holding(layer, weight, bias)


def with_layer_modules(module: nn.Module) -> nn.Module:
    """A copy in which graphs call their layers as modules; or `module`, if it holds no graph.

    The copy shares the weights, under the same names, so its state dict fits the original.
    """
    if not any(isinstance(part, fx.GraphModule) for part in module.modules()):
        return module
    module = copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
    for graph in [part for part in module.modules() if isinstance(part, fx.GraphModule)]:
        for node in list(graph.graph.nodes):
            if isinstance(node.target, torch._ops.OpOverload):
                _call_as_module(graph, node)
        graph.recompile()
    return module


def _arguments(node: Any) -> dict[str, Any]:
    """An ATen node's arguments by name. A product with transposed weights gets `linear`'s names."""
    defaults = {a.name: a.default_value for a in node.target._schema.arguments}
    given = defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs
    if ops.name_of(node.target) not in ("addmm", "mm"):
        return given
    turned, scaled = given["mat2"], (given.get("alpha", 1), given.get("beta", 1)) != (1, 1)
    name = ops.name_of(turned.target)
    if scaled or not (name == "t" or (name == "permute" and list(turned.args[1]) == [1, 0])):
        return {}
    *bias, features, _ = node.args
    return {"input": features, "weight": turned.args[0], "bias": bias[0] if bias else None}


def _call_as_module(graph: fx.GraphModule, node: fx.Node) -> None:
    """Replace the node by a module, if it is a layer that alone reads one submodule's tensors."""
    name, given = ops.name_of(node.target), _arguments(node)
    roles = ("weight", "bias", "running_mean", "running_var")
    read = {role: given[role] for role in roles if isinstance(given.get(role), fx.Node)}
    if name not in ops.LAYERS | ops.BATCH_NORMS or not read:
        return
    owner = str(next(iter(read.values())).target).rpartition(".")[0]
    prefix = f"{owner}." if owner else ""
    held = [n for n in graph.graph.find_nodes(op="get_attr") if n.target.startswith(prefix)]
    if (
        any(given.get(flag) for flag in ("training", "transposed"))
        or any(len(user.users) > 1 for n in held for user in n.users if user is not node)
        or {n for n in held if n.users} != set(read.values())
        or any(n.target != prefix + role or len(n.users) > 1 for role, n in read.items())
    ):
        return
    weight, bias, mean, variance = (
        attrgetter(prefix + role)(graph) if role in read else None for role in roles
    )
    result: Any = node
    if name in ops.BATCH_NORMS:
        if name != "batch_norm":  # the others return their statistics too
            result = next(iter(node.users), None)
            if len(node.users) != 1 or (result.target, result.args[1:]) != (getitem, (0,)):
                return
        layer = batch_norm(weight, bias, mean, variance, given["eps"])  # type: ignore[arg-type]
    elif weight is None or weight.ndim < 2:
        return
    elif name in ops.CONVOLUTIONS:
        window = {key: given[key] for key in ("stride", "padding", "dilation", "groups")}
        layer = convolution(weight, bias, **window)
    else:
        layer = linear(weight, bias)
    if owner:  # it may hold a counter that nothing reads
        layer._buffers.update(graph.get_submodule(owner)._buffers)
    graph.add_submodule(owner or "layer", layer)
    with graph.graph.inserting_before(node):
        result.replace_all_uses_with(graph.graph.call_module(owner or "layer", (given["input"],)))
    for old in dict.fromkeys([result, node, *(user for n in held for user in n.users), *held]):
        graph.graph.erase_node(old)
