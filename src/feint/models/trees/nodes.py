"""Trees as each library's reader gives them, and the joining of those into one ensemble."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from feint.models.sklearn_steps import dense
from feint.models.trees.ensemble import Ensemble, Flags, Floats, Integers

#: Categories are whole numbers from 0, and less than this.
_CATEGORIES = 2**31
#: The numbers above the first, up to and including the second.
Interval = tuple[float, float]


class Tree(NamedTuple):
    """Arrays with an entry for each node, the root first. A leaf's `left` is negative."""

    left: Integers
    right: Integers
    feature: Integers
    #: The highest float64 that goes left; and whether NaN does.
    threshold: Floats
    missing_left: Flags
    #: Nodes × scores. Only the leaves' rows are read.
    values: Floats
    #: For each node that tests for categories, those that go left.
    categories: Mapping[Any, Any] = {}


@dataclass(frozen=True)
class Reading:
    """A library's trees, and how it uses them."""

    trees: Sequence[Tree]
    base: Floats
    link: Callable[[Floats], Floats] | None = None
    #: The numbers (rows × features) that the trees test, from what the model is handed.
    numbers: Callable[[Any], Floats] = dense
    #: For each of those, its place in what the model is handed, if that differs.
    order: Sequence[int] | None = None
    #: Numbers that the model takes as missing, by feature; and whether it takes so the entries
    #: that a sparse matrix leaves out.
    missing: Mapping[int, Interval] = field(default_factory=dict)
    sparse_is_missing: bool = False
    #: For two classes, the second's score at which the given class has the given probability.
    score_at: Callable[[int, float], float] | None = None
    #: Which category a number stands for, if it is a fraction too. A negative one is none.
    as_category: Callable[[Floats], Floats] = np.floor


def in_float32(threshold: Any, strict: bool = False) -> Floats:
    """The highest float64 that, once rounded to float32, is at most (or under) the threshold."""
    threshold = np.asarray(threshold, float)
    with np.errstate(over="ignore", invalid="ignore"):
        last = threshold.astype(np.float32)
        too_high = last >= threshold if strict else last > threshold
        last = np.where(too_high, np.nextafter(last, np.float32(-np.inf)), last)
        pair = np.array([last, np.nextafter(last, np.float32(np.inf))], float)
        middle = pair.clip(-(2.0**128), 2.0**128).mean(0)  # where float32 would go on
        middle = np.where(middle.astype(np.float32) > last, np.nextafter(middle, -np.inf), middle)
    return np.where(last == np.inf, np.inf, middle)


def one_score(values: Any, score: int, scores: int) -> Floats:
    """Nodes × scores, for a tree that adds to one of them."""
    spread = np.zeros((len(values), scores))
    spread[:, score] = values
    return spread


def bits_set(words: Any) -> Any:
    """The members of a bitset that is stored in 32-bit words."""
    return np.flatnonzero(np.unpackbits(np.array(words, "<u4").view(np.uint8), bitorder="little"))


def log(outputs: Any) -> Floats:
    """The link of a model whose outputs are positive."""
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(outputs, 0))


def logit(outputs: Any) -> Floats:
    """The link of a model whose outputs lie between 0 and 1."""
    return log(outputs) - log(1 - outputs)


def logistic_score(label: int, probability: float, slope: float = 1) -> float:
    """`Reading.score_at` for a probability that is the sigmoid of `slope` times the score."""
    return float(logit(probability)) / (slope if label else -slope)


def join(reading: Reading) -> Ensemble:
    """All of the trees in one set of arrays."""
    trees = reading.trees
    sizes = [len(tree.left) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]], dtype=np.intp)
    left, right, feature, threshold, missing_left, values = (
        np.concatenate([tree[at] for tree in trees]) for at in range(6)
    )
    leaf, start = left < 0, np.repeat(roots, sizes)
    missing_left, by_category = missing_left.astype(bool), np.zeros(len(leaf), bool)
    sets = [np.array([-1])]
    for root, tree in zip(roots, trees, strict=True):
        for node, members in tree.categories.items():
            by_category[root + node] = True
            sets.append((root + node) * _CATEGORIES + np.asarray(members, np.int64))
    listed, as_category = np.sort(np.concatenate(sets)), reading.as_category

    any_sets = by_category.any()

    def goes_left(nodes: Integers, x: Floats) -> Flags:
        answer = x <= threshold[nodes]
        if any_sets and (tested := by_category[nodes]).any():
            codes = as_category(x[tested])
            valid = (codes >= 0) & (codes < _CATEGORIES)
            keys = nodes[tested] * _CATEGORIES + np.where(valid, codes, 0).astype(np.int64)
            answer[tested] = valid & (listed[np.searchsorted(listed, keys, "right") - 1] == keys)
        return np.where(np.isnan(x), missing_left[nodes], answer)

    return Ensemble(
        roots,
        np.where(leaf, -1, left + start),
        np.where(leaf, -1, right + start),
        np.where(leaf, 0, feature).astype(np.intp),
        goes_left,
        by_category,
        np.where(leaf[:, None], values.astype(float), 0),
        np.asarray(reading.base, float),
        reading.link,
    )
