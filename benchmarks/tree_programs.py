"""A row's lowest margin as an integer program, from a library's own dump and none of Feint's code.

The program is that of Kantchelian, Tygar and Joseph (2016), solved by `scipy.optimize.milp`.
"""

from __future__ import annotations

import json
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array


class Split(NamedTuple):
    """Values up to `cut` go left. A leaf is an array with an amount for each class."""

    column: int
    cut: float
    left: Any
    right: Any


def _below(cut: float) -> float:
    return float(np.nextafter(np.float32(cut), np.float32(-np.inf)))


def _sklearn(tree: Any, node: int = 0) -> Any:
    if tree.children_left[node] < 0:
        return tree.value[node, 0]
    sides = (_sklearn(tree, side[node]) for side in (tree.children_left, tree.children_right))
    return Split(tree.feature[node], tree.threshold[node], *sides)


def _xgboost(node: dict[str, Any], score: np.ndarray) -> Any:
    if "leaf" in node:
        return node["leaf"] * score
    by_number = {child["nodeid"]: child for child in node["children"]}
    sides = (_xgboost(by_number[node[side]], score) for side in ("yes", "no"))
    return Split(int(node["split"][1:]), _below(node["split_condition"]), *sides)


def _lightgbm(node: dict[str, Any], score: np.ndarray) -> Any:
    if "leaf_value" in node:
        return node["leaf_value"] * score
    sides = (_lightgbm(node[side], score) for side in ("left_child", "right_child"))
    return Split(node["split_feature"], node["threshold"], *sides)


def _leaf(node: Any, row: np.ndarray) -> np.ndarray:
    while isinstance(node, Split):
        node = node.left if float(row[node.column]) <= node.cut else node.right
    return node


def dumped(model: Any, row: np.ndarray) -> list[Any]:
    """A classifier's trees. XGBoost's base score is a last leaf, measured on this row."""
    if hasattr(model, "estimators_"):
        return [_sklearn(one.tree_) for one in model.estimators_]
    scores = np.eye(count := len(model.classes_))[count == 2 :]
    if hasattr(model, "booster_"):
        dump = enumerate(model.booster_.dump_model()["tree_info"])
        return [_lightgbm(tree["tree_structure"], scores[at % len(scores)]) for at, tree in dump]
    dump = enumerate(model.get_booster().get_dump(dump_format="json"))
    trees = [_xgboost(json.loads(tree), scores[at % len(scores)]) for at, tree in dump]
    raw = model.predict(row[None], output_margin=True).reshape(-1) @ scores
    return [*trees, raw - sum(_leaf(tree, row) for tree in trees)]


def can_lose(trees: list[Any], low: np.ndarray, high: np.ndarray, own: int, rival: int) -> bool:
    """Whether the rival beats a row's own class anywhere in a box. The first class wins a tie."""
    margins, tests = list[float](), list[tuple[tuple[int, float], range, range]]()

    def leaves(node: Any) -> range:
        if not isinstance(node, Split):
            margins.append(node[own] - node[rival])
            return range(len(margins) - 1, len(margins))
        if not low[node.column] <= node.cut < high[node.column]:
            return leaves(node.right if low[node.column] > node.cut else node.left)
        left, right = leaves(node.left), leaves(node.right)
        tests.append((node[:2], left, right))
        return range(left.start, right.stop)

    rows = [(dict.fromkeys(leaves(tree), 1.0), 1, 1) for tree in trees]
    cuts = sorted({cut for cut, _, _ in tests})
    below = {cut: at for at, cut in enumerate(cuts, len(margins))}
    for cut, left, right in tests:
        rows.append((dict.fromkeys(left, 1.0) | {below[cut]: -1}, -np.inf, 0))
        rows.append((dict.fromkeys(right, 1.0) | {below[cut]: 1}, -np.inf, 1))
    rows += [({below[a]: 1, below[b]: -1}, -np.inf, 0) for a, b in pairwise(cuts) if a[0] == b[0]]
    rows.append((dict(enumerate(margins)), -np.inf, 0 if rival < own else -1e-5))
    at, columns, values = zip(
        *((at, *entry) for at, row in enumerate(rows) for entry in row[0].items()), strict=True
    )
    _, lows, highs = zip(*rows, strict=True)
    found = milp(
        np.r_[margins, np.zeros(len(cuts))],
        integrality=np.arange(len(margins) + len(cuts)) >= len(margins),
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(csr_array((values, (at, columns))), lows, highs),
        options={"mip_rel_gap": 1e9},
    )
    assert found.status in (0, 2), found.message
    return bool(found.status == 0)
