"""LightGBM's trees, from the text that it writes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from feint.models.trees import Unreadable
from feint.models.trees.categories import Known, as_codes
from feint.models.trees.ensemble import Floats
from feint.models.trees.nodes import (
    Reading,
    Tree,
    bits_set,
    log,
    logistic_score,
    logit,
    one_score,
)

_LINKS = {"cross_entropy": logit} | dict.fromkeys(("poisson", "gamma", "tweedie"), log)
_UNLINKED = {"regression", "regression_l1", "huber", "fair", "quantile", "mape", "custom"}
_UNLINKED |= {"lambdarank", "rank_xendcg"}
CLASSIFYING = {"binary", "multiclass", "multiclassova"}
#: LightGBM takes a number no further than this from zero for zero.
_ZERO = float(np.float32(1e-35))
#: The bits of a node's `decision_type`. With neither of the last two, NaN counts as zero.
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8


def _fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def header(booster: Any) -> dict[str, str]:
    """What a Booster saves before its trees, such as its `objective`."""
    return _fields(booster.model_to_string(num_iteration=1).partition("\nTree=")[0])


def categories(booster: Any) -> Known:
    """The pandas categories that it was trained on. It does not save which columns had them."""
    if not (lists := booster.pandas_categorical):
        return {}
    text = booster.model_to_string(num_iteration=1)
    ranges = header(booster)["feature_infos"].split()
    columns = {at for at, seen in enumerate(ranges) if seen != "none" and seen[0] != "["}
    if listed := re.search(r"\[categorical_feature: ([\d,]+)\]", text):
        columns |= set(map(int, listed[1].split(",")))
    # An ordered category is split as a number. Its range is then that of its codes.
    coded = [at for at, seen in enumerate(ranges) if re.fullmatch(r"\[0:\d+\]", seen)]
    tops = {f"[0:{len(one) - 1}]" for one in lists}
    if len(columns) < len(lists):
        columns |= {at for at in coded if ranges[at] in tops}
    return dict(zip(sorted(columns), lists, strict=True)) if len(columns) == len(lists) else {}


def read(booster: Any, classifies: bool) -> Reading:
    """The trees that it predicts with: up to its best iteration, if it has one."""
    first, *blocks = booster.model_to_string().partition("\nend of trees")[0].split("\nTree=")
    head, blocks = _fields(first), [_fields(block) for block in blocks]
    objective, *settings = head.get("objective", "custom").split()
    if objective not in (CLASSIFYING if classifies else _UNLINKED | _LINKS.keys()):
        raise Unreadable(
            f"Feint does not know what its objective {objective} predicts here; train it with "
            "a usual one, such as binary or regression"
        )
    if booster.pandas_categorical and not categories(booster):
        raise Unreadable(
            "it does not show which of its columns are ordered categories; train it on "
            "categories that are not ordered"
        )
    if any(block.get("is_linear") == "1" for block in blocks):
        raise Unreadable("its leaves hold linear models; train it without linear_tree")
    each = int(head["num_tree_per_iteration"])
    two, weight = classifies and each == 1, each / len(blocks) if "average_output" in head else 1
    trees, zero_is_missing = [], set()
    for at, block in enumerate(blocks):
        tree, kinds = _tree(block, at % each + two, each + two, weight)
        trees.append(tree)
        zero_is_missing.update(tree.feature[kinds & _ZERO_IS_MISSING > 0].tolist())
    slope = next((float(one[8:]) for one in settings if one.startswith("sigmoid:")), 1.0)
    return Reading(
        trees,
        np.zeros(each + two),
        _signed_root if "sqrt" in settings else _LINKS.get(objective),
        partial(_numbers, lists=booster.pandas_categorical or []),
        missing=dict.fromkeys(zero_is_missing, (np.nextafter(-_ZERO, -1), _ZERO)),
        score_at=partial(logistic_score, slope=slope) if objective == "binary" else None,
        as_category=np.trunc,
    )


def _numbers(rows: Any, lists: list[list[Any]]) -> Floats:
    """It gives its lists of categories, in order, to the columns that have that type."""
    columns = [at for at, kind in enumerate(getattr(rows, "dtypes", ())) if kind.name == "category"]
    return as_codes(rows, dict(zip(columns, lists, strict=False)))


def _signed_root(outputs: Floats) -> Floats:
    return np.sign(outputs) * np.sqrt(np.abs(outputs))


def _tree(block: Mapping[str, str], score: int, scores: int, weight: float) -> tuple[Tree, Any]:
    """The tree, with its leaves after its splits, and each node's `decision_type`."""
    leaves = np.array(block["leaf_value"].split(), float)

    def nodes(name: str, kind: type, leaf: int = 0) -> Any:
        return np.concatenate([np.array(block[name].split(), kind), np.full(len(leaves), leaf)])

    splits = len(leaves) - 1
    left, right = (nodes(name, int) for name in ("left_child", "right_child"))
    left, right = (np.where(child < 0, splits + ~child, child) for child in (left, right))
    left[splits:] = -1
    kinds, thresholds, sets = nodes("decision_type", int), nodes("threshold", float), {}
    ends, words = (block.get(name, "").split() for name in ("cat_boundaries", "cat_threshold"))
    for node in np.flatnonzero(by_category := kinds & _CATEGORICAL > 0):
        at = int(thresholds[node])
        sets[node] = bits_set([int(word) for word in words[int(ends[at]) : int(ends[at + 1])]])
    has_default = kinds & (_ZERO_IS_MISSING | _NAN_IS_MISSING) > 0
    missing_left = np.where(has_default, kinds & _DEFAULT_LEFT > 0, thresholds >= 0) & ~by_category
    near_zero = np.where(thresholds < 0, np.nextafter(-_ZERO, -1), _ZERO)
    thresholds = np.where(np.abs(thresholds) <= _ZERO, near_zero, thresholds)
    values = one_score(np.concatenate([np.zeros(splits), weight * leaves]), score, scores)
    tree = Tree(left, right, nodes("split_feature", int), thresholds, missing_left, values, sets)
    return tree, np.where(by_category, 0, kinds)
