"""CatBoost's trees on numeric columns, from the JSON that it writes."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from feint.models.trees import Unreadable
from feint.models.trees.nodes import Reading, Tree, in_float32, log, logistic_score

_LINKED = ("Poisson", "Tweedie")


def saved(model: Any) -> dict[str, Any]:
    """All that the model saves."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(str(path := Path(folder, "model.json")), format="json")
        return json.loads(path.read_text("utf-8"))


def read(model: Any, classifies: bool) -> Reading:
    """Its trees, each of which has one test for each level."""
    kinds = ("cat", "text", "embedding")
    if any(getattr(model, f"get_{kind}_feature_indices")() for kind in kinds):
        raise Unreadable(
            "Feint reads CatBoost's numeric columns only; put a OneHotEncoder before it"
        )
    loss, found = model.get_all_params().get("loss_function", ""), saved(model)
    if "oblivious_trees" not in found or loss.startswith("RMSEWithUncertainty"):
        raise Unreadable(
            "Feint reads only CatBoost's symmetric trees, without uncertainty; train it with "
            'grow_policy="SymmetricTree" and a plain loss'
        )
    scale, base = found["scale_and_bias"]
    columns = found["features_info"]["float_features"]
    nan_left = np.array([column["nan_value_treatment"] != "AsTrue" for column in columns])
    two = classifies and len(base) == 1
    trees = [_tree(tree, nan_left, scale, two) for tree in found["oblivious_trees"]]
    if two:
        base = [logistic_score(1, model.get_probability_threshold()), *base]
    link = log if loss.startswith(_LINKED) else None
    return Reading(trees, np.array(base, float), link, score_at=logistic_score)


def _tree(tree: Mapping[str, Any], nan_left: Any, scale: float, two: bool) -> Tree:
    splits = (tree["splits"] or [])[::-1]  # the last gives the highest bit of a leaf's number
    leaves = scale * np.reshape(tree["leaf_values"], (2 ** len(splits), -1))
    widths = 2 ** np.arange(len(splits) + 1)
    features = np.repeat([*(split["float_feature_index"] for split in splits), 0], widths)
    borders = np.repeat(np.array([*(split["border"] for split in splits), 0], np.float32), widths)
    inner, nodes = len(leaves) - 1, np.arange(len(features))
    left = np.where(nodes < inner, 2 * nodes + 1, -1)
    values = np.pad(leaves, ((inner, 0), (int(two), 0)))
    return Tree(left, left + 1, features, in_float32(borders), nan_left[features], values)
