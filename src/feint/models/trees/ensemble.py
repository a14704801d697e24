"""A model that adds up trees, as arrays with an entry for each node."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.intp]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Ensemble:
    """Its scores are `base` plus the values of the leaves that a row reaches, one in each tree.

    For classes there is a score for each, and the first of the highest is the answer.
    """

    roots: Integers
    #: Each node's children, or -1 for a leaf; and the feature that it tests.
    left: Integers
    right: Integers
    feature: Integers
    #: Whether nodes send these values of their features left, exactly as the library decides it:
    #: in its precision, for NaN, and for categories. Both arrays have one shape.
    goes_left: Callable[[Integers, Floats], Flags]
    #: Whether a node tests for a set of categories. If not, the values that go left are the lower.
    by_category: Flags
    #: As nodes × scores, zero but for leaves; and for each score.
    values: Floats
    base: Floats
    #: For quantities, the rising function from the model's outputs to these scores, if they differ.
    link: Callable[[Floats], Floats] | None = None

    def scores(self, features: Floats) -> Floats:
        """Rows × scores, from rows × features."""
        nodes = np.tile(self.roots, len(features))
        rows, going = np.arange(len(nodes)) // len(self.roots), np.arange(len(nodes))
        while len(going := going[self.left[nodes[going]] >= 0]):
            at = nodes[going]
            left = self.goes_left(at, features[rows[going], self.feature[at]])
            nodes[going] = np.where(left, self.left[at], self.right[at])
        return self.base + self.values[nodes].reshape(len(features), len(self.roots), -1).sum(1)


@dataclass(frozen=True)
class Trees:
    """An ensemble, and the steps that make its features from the user's columns."""

    ensemble: Ensemble
    #: Rows × features, by the model's own steps, from a batch as its function takes one.
    features: Callable[[Any], Floats]
    #: For each feature, the one column that it depends on.
    sources: Integers
    #: For each feature, whether it only rises, or only falls, as its column rises. If not, it
    #: encodes a category, or is otherwise known only value by value.
    ordered: Flags
