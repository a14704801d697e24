"""Trees that take some number, such as 0 or -999, for a missing value, as plain trees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf

import numpy as np

from feint.models.trees import Unreadable
from feint.models.trees.nodes import Interval, Tree

#: Subtrees are repeated, until the ensemble has gained this many nodes.
_MAX_ADDED_NODES = 2_000_000
#: The numbers that can reach a node, for each feature that has been tested on the way.
Reach = dict[int, Interval]


def with_plain_splits(trees: Sequence[Tree], missing: Mapping[int, Interval]) -> list[Tree]:
    """The same trees, with the numbers in each feature's `missing` interval split off in order.

    A node that sends those against its threshold's way becomes up to three splits.
    """
    room, plain = _MAX_ADDED_NODES + sum(len(tree.left) for tree in trees), []
    for tree in trees:
        plain.append(_rewritten(tree, missing, room))
        room -= len(plain[-1].left)
    return plain


def _rewritten(tree: Tree, missing: Mapping[int, Interval], room: int) -> Tree:
    left, right, feature, threshold, missing_left = (array.tolist() for array in tree[:5])
    #: For each new node: the old one that it stands for, its children, threshold and NaN's way.
    made: list[tuple[int, int, int, float, bool]] = []

    def add(node: int, reach: Reach) -> int:
        if left[node] < 0 or node in tree.categories or feature[node] not in missing:
            at = reserve(node)
            if left[node] >= 0:
                children = add(left[node], reach), add(right[node], reach)
                made[at] = (node, *children, threshold[node], missing_left[node])
            return at
        low, high = reach.get(feature[node], (-inf, inf))
        first, last = missing[feature[node]]
        default = left[node] if missing_left[node] else right[node]
        pieces: list[tuple[float, int]] = []  # the top of each stretch, and the child that it takes
        for top in sorted({t for t in (first, last, threshold[node]) if low < t < high} | {high}):
            usual = left[node] if top <= threshold[node] else right[node]
            child = default if first < top <= last else usual
            pieces = [*(pieces[:-1] if pieces and pieces[-1][1] == child else pieces), (top, child)]
        return chain(node, pieces, low, reach)

    def chain(node: int, pieces: list[tuple[float, int]], low: float, reach: Reach) -> int:
        """Splits between the pieces. NaN goes with the numbers that stand for it."""
        (top, child), rest = pieces[0], pieces[1:]
        if not rest:
            return add(child, reach | {feature[node]: (low, top)})
        at, nan_left = reserve(node), missing[feature[node]][1] <= top
        lower = chain(node, pieces[:1], low, reach)
        made[at] = (node, lower, chain(node, rest, top, reach), top, nan_left)
        return at

    def reserve(node: int) -> int:
        if len(made) >= room:
            raise Unreadable(
                "it takes a number, such as 0, for a missing value in too many of its splits; "
                "train it on dense columns, with NaN for missing values"
            )
        made.append((node, -1, -1, 0.0, False))
        return len(made) - 1

    add(0, {})
    old, lefts, rights, thresholds, nan_left = map(np.array, zip(*made, strict=True))
    sets = {at: tree.categories[n] for at, n in enumerate(old.tolist()) if n in tree.categories}
    return Tree(lefts, rights, tree.feature[old], thresholds, nan_left, tree.values[old], sets)
