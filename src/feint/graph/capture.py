"""A model as an FX graph of ATen operators with a free batch size, checked against the model.

Tracing is slow at first use, so capture a model only for work that needs a graph. Where there is
none to be had, `intercept` still sees the operators of each forward pass.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from operator import attrgetter, mul
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from feint.graph import ops
from feint.graph.tracing import reads_values

aten = torch.ops.aten
#: The batch sizes that a graph is checked at. It is traced at 2 and 3.
_CHECKED_SIZES = (1, 7)
#: An output may be off by this share of the largest one, or by a few roundings if that is more.
_TOLERANCE = 1e-4


@torch.no_grad()
def capture(module: nn.Module, x: Tensor) -> fx.GraphModule | None:
    """The forward pass of a module in evaluation mode, on inputs like the batch `x`.

    The graph takes any batch size, changes no tensor in place, and shares the module's weights
    under their own names. It has the gradients of its arithmetic, whatever the module's are.

    Returns None if the module branches on its input's values, hands them to other code, cannot be
    traced, or differs from the graph on other inputs.
    """
    try:
        module(_rows(x, 2))  # a first call may set things up
        if reads_values(module, _rows(x, 2)):
            return None
        graph, larger = (_traced(module, _rows(x, size)) for size in (2, 3))
        _free_sizes(graph, larger)
        graph = _with_own_names(graph, module)
        _check(graph, module, x)
    except Exception:  # the user's code may raise anything
        return None
    return graph


@torch.no_grad()
def with_free_batch(
    module: nn.Module, size: int, x: Tensor, outputs: Callable[[Tensor], Tensor]
) -> nn.Module | None:
    """A copy of a graph that was exported for batches of `size`, which takes any; or None.

    It is checked against `outputs`, the original's scores (batch × classes) for any batch like `x`.
    """
    if not isinstance(module, fx.GraphModule):
        return None
    try:
        free = copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
        batch = _batch_size(free.graph)
        for node in list(free.graph.nodes):
            if node.target == "_guards_fn":  # PyTorch's check of the input's shape
                free.graph.erase_node(node)
            elif ops.name_of(node.target) in ops.RESHAPES and node.args[1][0] == size:
                node.update_arg(1, [batch, *node.args[1][1:]])
        free.recompile()
        _check(lambda x: pytree.tree_leaves(free(x))[0].reshape(len(x), -1), outputs, x)
    except Exception:
        return None
    return free


def _rows(x: Tensor, size: int) -> Tensor:
    """A new batch of `size` rows of `x`, repeated if need be."""
    return x[torch.arange(size) % len(x)]


def _traced(module: nn.Module, x: Tensor) -> fx.GraphModule:
    """The operators of one real pass. That works on TorchScript too, unlike a symbolic one."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    # Python may read weights and shapes: `reads_values` has shown that it reads no input.
    graph = make_fx(lambda x: module(x.clone()), _error_on_data_dependent_ops=False)(x)
    if any(_writes(node) for node in graph.graph.nodes):
        graph.graph.eliminate_dead_code()
        graph.recompile()
        graph = make_fx(torch.func.functionalize(graph))(x)
    graph.graph.eliminate_dead_code()
    if any(_writes(node) for node in graph.graph.nodes):
        raise ValueError("the module changes its own state")
    return graph


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _batch_size(graph: fx.Graph) -> fx.Node:
    """A new node for the length of the graph's input."""
    (entry,) = graph.find_nodes(op="placeholder")
    with graph.inserting_after(entry):
        return graph.call_function(aten.sym_size.int, (entry, 0))


def _free_sizes(graph: fx.GraphModule, larger: fx.GraphModule) -> None:
    """Make each size that differs between the traces at 2 and at 3 a multiple of the batch size."""
    pairs = list(zip(graph.graph.nodes, larger.graph.nodes, strict=True))
    batch = _batch_size(graph.graph)

    def free(at_two: Any, at_three: Any) -> Any:
        if isinstance(at_two, fx.Node) or at_two == at_three or at_two != at_two:
            return at_two
        if not isinstance(at_two, int) or 3 * at_two != 2 * at_three:
            raise ValueError("a number is no multiple of the batch size")
        return batch if at_two == 2 else graph.graph.call_function(mul, (batch, at_two // 2))

    for node, twin in pairs:
        if node.target != twin.target:
            raise ValueError("the operators depend on the batch size")
        if node.op == "call_function":
            theirs = iter(pytree.tree_leaves(twin.args))
            with graph.graph.inserting_before(node):
                node.args = pytree.tree_map(lambda a: free(a, next(theirs)), node.args)  # noqa: B023
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # a view would need the traced strides


def _with_own_names(graph: fx.GraphModule, module: nn.Module) -> fx.GraphModule:
    """The graph with its tensors named as in the module."""
    names = {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}
    tensors = {}
    for node in graph.graph.find_nodes(op="get_attr"):
        tensor = attrgetter(node.target)(graph)
        node.target = names.get(id(tensor), node.target)
        tensors[node.target] = tensor
    for node in graph.graph.nodes:
        node.meta.clear()  # it holds the traced shapes
    return fx.GraphModule(tensors, graph.graph).eval()


def _check(graph: Callable[[Tensor], Any], model: Callable[[Tensor], Any], x: Tensor) -> None:
    """Raise unless the two agree at other batch sizes, on inputs that are half noise."""
    generator = torch.Generator().manual_seed(0)
    for size in _CHECKED_SIZES:
        noise = torch.rand(size, *x.shape[1:], generator=generator).to(x)
        other = (_rows(x.flip(0), size) + x.min() + noise * (x.max() - x.min())) / 2
        found, expected = (pytree.tree_leaves(run(other.clone())) for run in (graph, model))
        for ours, theirs in zip(found, expected, strict=True):
            share = max(_TOLERANCE, 8 * torch.finfo(x.dtype).eps) * theirs.is_floating_point()
            room = share * float(theirs.double().nan_to_num(0, 0, 0).abs().max())
            torch.testing.assert_close(ours.to(theirs), theirs, rtol=0, atol=room)
