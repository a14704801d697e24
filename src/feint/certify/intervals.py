"""Interval bounds (IBP; Gowal et al., 2018): the cheapest, and those that training follows."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from feint.certify.network import Affine, Network, Nonlinear, differences
from feint.certify.rows import Rows, dot
from feint.goals import ScorePairs

#: The middle of each value's interval and half of its width, each batch × values.
Interval = tuple[Tensor, Tensor]


def between(low: Tensor, high: Tensor) -> Interval:
    return (high + low) / 2, (high - low) / 2


def through(node: Affine, known: Callable[[int], Interval]) -> Interval:
    """The interval of a node, from those of the earlier ones."""
    return node(lambda at: known(at)[0]), node.product(lambda at: known(at)[1], absolute=True)


def interval_margins(
    network: Network,
    low: Tensor,
    high: Tensor,
    pairs: ScorePairs,
    visit: Callable[[Nonlinear, Interval], Interval] = lambda _, interval: interval,
) -> Tensor:
    """Lower bounds (batch × pairs) on the margins, for inputs between `low` and `high`.

    They have gradients, and leave no room for rounding. The margins are bounded as functions of the
    last activations, which is tighter than bounding each score. `visit` gets each activation with
    the interval of its input, and may return a narrower one.
    """
    known = [between(low.flatten(1), high.flatten(1))]
    for node in network.nodes[1:]:
        if isinstance(node, Nonlinear):
            middle, radius = visit(node, known[node.source])
            known.append(between(*node.activation.interval(middle - radius, middle + radius)))
        elif node is not None:
            known.append(through(node, known.__getitem__))
    scores = known[-1][0]
    falls = list[Tensor]()

    def stop(at: int, rows: Rows) -> None:
        falls.append(dot(rows.values.abs(), known[at][1]))

    rows = Rows(differences(pairs.ahead, pairs.behind, scores), torch.arange(len(low)))
    network.pull(len(known) - 1, rows, stop)
    return pairs.margins(scores) - sum(falls)
