"""A network as the prover sees it: linear maps and activations, on flat values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from feint.certify.activations import Activation
from feint.certify.maps import Map
from feint.certify.rows import Rows


class Affine(NamedTuple):
    """The sum of maps of earlier nodes, plus an offset (a number, or one for each value)."""

    terms: Sequence[tuple[int, Map]]
    offset: Tensor | None = None

    def product(self, value_of: Callable[[int], Tensor], absolute: bool = False) -> Tensor:
        """Without the offset; and if `absolute`, with the sizes of the weights."""
        first, *more = ((m.absolute if absolute else m)(value_of(at)) for at, m in self.terms)
        return sum(more, first)

    def __call__(self, value_of: Callable[[int], Tensor]) -> Tensor:
        total = self.product(value_of)
        return total if self.offset is None else total + self.offset


class Nonlinear(NamedTuple):
    source: int
    activation: Activation
    #: Channels, height and width, if the values are pictures.
    pictures: tuple[int, ...] | None = None


#: None stands for the input.
Node = Affine | Nonlinear | None


@dataclass(frozen=True)
class Network:
    """Each node reads only earlier ones. The first is the input, and the last gives the scores."""

    nodes: Sequence[Node]
    #: Whether the model goes on to a softmax or a sigmoid, which keeps the order of the scores.
    squashed: bool = False
    #: Where `Bounds.width` keeps its answers, which hold for any region.
    widths: dict[int, int] = field(default_factory=dict, init=False)

    @property
    def activations(self) -> list[int]:
        """Their nodes' numbers."""
        return [at for at, node in enumerate(self.nodes) if isinstance(node, Nonlinear)]

    def activation(self, at: int) -> Nonlinear:
        node = self.nodes[at]
        assert isinstance(node, Nonlinear)
        return node

    def values(self, x: Tensor) -> list[Tensor]:
        """Each node's, as batch × values."""
        found = [x.flatten(1)]
        for node in self.nodes[1:]:
            if isinstance(node, Nonlinear):
                found.append(node.activation(found[node.source]))
            elif node is not None:
                found.append(node(found.__getitem__))
        return found

    def __call__(self, x: Tensor) -> Tensor:
        return self.values(x)[-1]

    def pull(self, start: int, rows: Rows, visit: Callable[[int, Rows], Rows | None]) -> None:
        """Carry linear functions of the node `start` back towards the input.

        `visit` gets them at each activation and at the input. For an activation it returns what
        they become before it, or None to carry them no further.
        """
        pending = {start: rows}
        while pending:
            rows, node = pending.pop(at := max(pending)), self.nodes[at]
            if isinstance(node, Affine):
                onward = [(source, one.pull(rows)) for source, one in node.terms]
            else:
                before = visit(at, rows)
                onward = [] if node is None or before is None else [(node.source, before)]
            for source, rows in onward:
                pending[source] = pending[source] + rows if source in pending else rows

    def pruned(self, last: int) -> Network:
        """Only the nodes that `last` depends on."""
        needed = {0, last}
        for at in range(last, 0, -1):
            if at in needed and (node := self.nodes[at]) is not None:
                needed |= {s for s, _ in node.terms} if isinstance(node, Affine) else {node.source}
        return replace(self, nodes=self._renumbered({at: n for n, at in enumerate(sorted(needed))}))

    def after(self, first: Affine) -> Network:
        """The network whose input first goes through this node."""
        moved = self._renumbered({at: at + 1 for at in range(len(self.nodes))})
        return replace(self, nodes=[None, first, *moved[1:]])

    def _renumbered(self, numbers: dict[int, int]) -> list[Node]:
        nodes = list[Node]()
        for node in (self.nodes[at] for at in numbers):
            if isinstance(node, Affine):
                node = node._replace(terms=[(numbers[at], one) for at, one in node.terms])
            elif node is not None:
                node = node._replace(source=numbers[node.source])
            nodes.append(node)
        return nodes


def differences(ahead: Tensor, behind: Tensor, scores: Tensor) -> Tensor:
    """`scores[ahead] - scores[behind]` as coefficients; the position after the last is zero."""
    rows = scores.new_zeros(*ahead.shape, scores.shape[1] + 1)
    one = torch.ones_like(rows[..., :1])
    return rows.scatter_(-1, ahead[..., None], one).scatter_add_(-1, behind[..., None], -one)[
        ..., :-1
    ]
