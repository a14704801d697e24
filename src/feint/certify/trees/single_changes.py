"""The scores after every change of one variable: exact for L0 at 1, and a greedy step beyond."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from feint.certify.trees.forest import Forest, spans
from feint.certify.trees.reach import Boxes, covering
from feint.models.trees.ensemble import Floats, Integers


class Changes(NamedTuple):
    """For each change, in the order of the rows. Each row's first change leaves it as it is."""

    rows: Integers
    variables: Integers
    values: Floats
    #: As changes × scores, with a last score of zero.
    scores: Floats


def _own_child(forest: Forest, boxes: Boxes, rows: Integers, nodes: Integers) -> Integers:
    ensemble = forest.ensemble
    left = ensemble.goes_left(nodes, boxes.features[rows, ensemble.feature[nodes]])
    return np.where(left, ensemble.left[nodes], ensemble.right[nodes])


def single_changes(forest: Forest, boxes: Boxes) -> Changes:
    """One for each run of slots that a row's trees do not tell apart."""
    ensemble, (count, width), slots = forest.ensemble, boxes.own.shape, len(forest.slot_low)
    trees, every = len(ensemble.roots), np.arange(count)
    # A category may take any of its slots, and a pinned variable none.
    lows, highs = (
        np.where(boxes.pinned, np.nan, np.where(np.arange(width) < forest.columns, end, any_slot))
        for end, any_slot in ((boxes.low, -np.inf), (boxes.high, np.inf))
    )
    # First each row's own paths, since only a test on one that can go both ways changes its leaf.
    ends, going, tested = np.tile(ensemble.roots, count), np.arange(count * trees), [every[:0]]
    while len(going := going[ensemble.left[ends[going]] >= 0]):
        nodes = ends[going]
        at = going // trees, forest.variable[nodes]
        cuts = np.where(at[1] < forest.columns, forest.threshold[nodes], 0)
        tested.append((going * width + at[1])[(lows[at] <= cuts) & (cuts < highs[at])])
        ends[going] = _own_child(forest, boxes, at[0], nodes)
    own = forest.values[forest.first_leaf[ends]]
    scores = own.reshape(count, trees, -1).sum(1) + np.r_[ensemble.base, 0]
    paths, variables = np.divmod(np.unique(np.concatenate(tested)), width)

    # Then each of those down its tree again, with its slots cut up wherever it is tested.
    first = np.searchsorted(forest.slot_variable, np.arange(width + 1))
    walk = np.stack(
        [
            ensemble.roots[paths % trees],
            paths,
            variables,
            first[variables],
            first[variables + 1] - 1,
        ]
    )
    arrived = [walk[:, :0]]
    while walk.shape[1]:
        inner = ensemble.left[walk[0]] >= 0
        arrived.append(walk[:, ~inner])
        counts = np.diff(forest.run_first)[forest.children[walk[0]]]
        cut = inner & (forest.variable[walk[0]] == walk[2]) & counts.any(1)
        onward, parts = walk[:, inner & ~cut], list[Integers]()
        onward[0] = _own_child(forest, boxes, onward[1] // trees, onward[0])
        for side in (0, 1):  # what one branch rules out, the other takes
            part = walk[:, cut].repeat(counts[cut, side], 1)
            runs = spans(forest.run_first[forest.children[walk[0, cut], side]], counts[cut, side])
            part[0] = forest.children[part[0], 1 - side]
            part[3] = np.maximum(part[3], forest.run_start[runs])
            part[4] = np.minimum(part[4], forest.run_stop[runs])
            part = part[:, part[3] < part[4]]
            at = part[1] // trees, part[2]
            ranges = forest.slot_low[part[3]], forest.slot_high[part[4] - 1]
            parts.append(part[:, (ranges[0] <= highs[at]) & (ranges[1] >= lows[at])])
        walk = np.concatenate([onward, *parts], 1)

    walk = np.concatenate(arrived, 1)
    leaves, paths = walk[:2]
    edges, places = np.unique(walk[3:] + paths // trees * slots, return_inverse=True)
    moved, (start, stop) = (
        forest.values[forest.first_leaf[leaves]] - own[paths],
        places.reshape(2, -1),
    )
    moves = np.stack([covering(start, stop, one, len(edges)) for one in moved.T], 1)[:-1]
    (rows, low), high = np.divmod(edges[:-1], slots), edges[1:] % slots - 1
    variables = forest.slot_variable[low]
    values = np.clip(boxes.own[rows, variables], forest.slot_low[low], forest.slot_high[high])
    allowed = (values >= lows[rows, variables]) & (values <= highs[rows, variables])
    unchanged = every, 0 * every, boxes.own[:, 0], scores
    changed = rows, variables, values, scores[rows] + moves
    found: list[Any] = [
        np.concatenate([a, b[allowed]]) for a, b in zip(unchanged, changed, strict=True)
    ]
    order = np.argsort(found[0], kind="stable")
    return Changes(*(part[order] for part in found))
