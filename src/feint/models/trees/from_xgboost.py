"""XGBoost's trees, from the JSON that it writes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache, partial
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from feint.errors import extra
from feint.models.trees import Unreadable
from feint.models.trees.categories import LOST, Known, as_codes
from feint.models.trees.nodes import Reading, Tree, in_float32, log, logistic_score, logit

_LINKS = {"reg:logistic": logit, "binary:logistic": logit}
_LINKS |= dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie"), log)
_LINKS |= dict.fromkeys(("survival:cox", "survival:aft"), log)
_UNLINKED = {"reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:linear"}
_UNLINKED |= {"reg:absoluteerror", "reg:quantileerror", "rank:ndcg", "rank:map", "rank:pairwise"}
_UNLINKED |= {"multi:softmax", "multi:softprob"}
#: The score above which `XGBClassifier` gives the second class. Even a raw one must pass 0.5.
_CUTS = {"binary:logistic": 0.0, "reg:logistic": 0.0, "binary:hinge": 0.0, "binary:logitraw": 0.5}


def learner(booster: Any) -> dict[str, Any]:
    """All that a Booster saves."""
    text = bytes(booster.save_raw("json"))
    try:
        return msgspec.json.decode(text)["learner"]
    except (msgspec.DecodeError, UnicodeDecodeError):  # it has NaN, which JSON proper lacks
        return json.loads(text.decode(errors="replace"))["learner"]


def _model(saved: Mapping[str, Any]) -> dict[str, Any]:
    return saved["gradient_booster"].get("gbtree", saved["gradient_booster"])["model"]


def categories(booster: Any) -> Known:
    """The pandas categories that it was trained on. XGBoost saves them from version 3.1."""
    return _categories(learner(booster)) if "c" in (booster.feature_types or ()) else {}


def _categories(saved: Mapping[str, Any]) -> Known:
    known = {}
    for at, column in enumerate(_model(saved).get("cats", {}).get("enc", ())):
        values, ends = column["values"], column.get("offsets")
        values = _names(bytes(byte % 256 for byte in values), ends) if ends else values
        if values and len(set(values)) == len(values):
            known[at] = values
    return known


def _names(joined: bytes, ends: list[int]) -> list[str]:
    if joined.isascii() or not _counts_characters():
        return [joined[start:end].decode(errors="replace") for start, end in pairwise(ends)]
    text = joined.decode(errors="ignore").ljust(ends[-1], LOST)
    return [text[start:end] for start, end in pairwise(ends)]


@cache
def _counts_characters() -> bool:
    """Whether this XGBoost takes a name's characters for its bytes, and so loses the last ones."""
    import xgboost

    frame = extra("pandas", "tables").DataFrame({"name": ["é"]}, dtype="category")
    booster = xgboost.train({}, xgboost.DMatrix(frame, [0], enable_categorical=True), 1)
    return _model(learner(booster))["cats"]["enc"][0]["offsets"][-1] == 1


def read(
    booster: Any, rounds: int | None, missing: float | None, classifies: bool
) -> Reading | None:
    """The trees of the first `rounds` of boosting, or of all of them. None if it is linear."""
    saved = learner(booster)
    objective, shape = saved["objective"]["name"], saved["learner_model_param"]
    if saved["gradient_booster"]["name"] == "gblinear":
        return None
    scores = max(int(shape["num_class"]), int(shape.get("num_target", 1)))
    two = classifies and scores == 1
    if objective not in (_CUTS if two else _UNLINKED | _LINKS.keys()):
        raise Unreadable(
            f"Feint does not know what its objective {objective} predicts here; train it with "
            "a usual one, such as binary:logistic or reg:squarederror"
        )
    link, model = _LINKS.get(objective), _model(saved)
    start = np.array(shape["base_score"].strip("[]").split(","), np.float32).astype(float)
    base = np.broadcast_to(link(start) if link else start, scores)
    count = model["iteration_indptr"][rounds] if rounds else len(model["trees"])
    weights = saved["gradient_booster"].get("weight_drop") or [1] * count
    parts = zip(model["trees"][:count], model["tree_info"], weights, strict=False)
    trees = [_tree(tree, at + two, scores + two, weight) for tree, at, weight in parts]
    absent = {}
    if missing is not None and not np.isnan(missing):
        number = np.float32(missing)
        interval = float(in_float32(number, strict=True)), float(in_float32(number))
        absent = dict.fromkeys(range(int(shape["num_feature"])), interval)
    return Reading(
        trees,
        np.array([_CUTS[objective], *base]) if two else base,
        None if classifies else link,
        partial(as_codes, known=_categories(saved)),
        missing=absent,
        sparse_is_missing=True,
        score_at=logistic_score if link is logit else None,
    )


def _tree(tree: Mapping[str, Any], score: int, scores: int, weight: float) -> Tree:
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    conditions = np.array(tree["split_conditions"], np.float32)  # for a leaf, its value
    missing_left, values = np.array(tree["default_left"], bool), np.zeros((len(left), scores))
    if int(tree["tree_param"]["size_leaf_vector"]) <= 1:
        values[:, score] = conditions
    elif "leaf_weights" in tree:  # a leaf's right child is its row in these
        values[left < 0] = np.float32(tree["leaf_weights"]).reshape(-1, scores)[right[left < 0]]
    else:
        values[:] = np.float32(tree["base_weights"]).reshape(-1, scores)
    sets = {}
    spans = (tree[f"categories_{part}"] for part in ("nodes", "segments", "sizes"))
    for node, first, size in zip(*spans, strict=True):
        if left[node] >= 0:  # XGBoost lists the categories that go right
            sets[node] = tree["categories"][first : first + size]
            left[node], right[node], missing_left[node] = (
                right[node],
                left[node],
                ~missing_left[node],
            )
    thresholds = in_float32(conditions, strict=True)
    features = np.array(tree["split_indices"])
    return Tree(left, right, features, thresholds, missing_left, weight * values, sets)
