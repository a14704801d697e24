"""From a captured graph of ATen operators to a `Network`.

The graph is read at a batch of one, so that every tensor in it belongs to a single input.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx

from feint.certify.lowering import linear, nonlinear  # noqa: F401  (they register their rules)
from feint.certify.lowering.builder import Builder, NoBound, Value
from feint.certify.network import Network

__all__ = ["Lowering", "NoBound"]


class Lowering:
    """Call it for the network with the graph's present weights, through which gradients flow.

    With `classes`, only the order of the outputs matters, so a last softmax or sigmoid is left out.
    """

    def __init__(self, graph: fx.GraphModule, x: Tensor, classes: bool = True) -> None:
        self.graph, self.classes, self.x = graph, classes, x[:1]
        run = fx.Interpreter(graph, garbage_collect_values=False)
        with torch.no_grad():
            run.run(self.x)
        self._examples = run.env

    def __call__(self) -> Network:
        builder, known = Builder(self.x), dict[fx.Node, Any]()
        for node in self.graph.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "placeholder":
                known[node] = Value(0, self.x.shape)
            elif node.op == "get_attr":
                known[node] = attrgetter(node.target)(self.graph)
            elif node.op == "output":
                return builder.finish(args[0], self.classes)
            else:
                builder.operands = fx.map_arg(node.args, self._examples.__getitem__)
                known[node] = builder.lower(node.target, args, kwargs, self._examples[node])
        raise AssertionError("a graph has an output")
