"""scikit-learn's trees, forests and boosting."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from feint.models.sklearn_steps import kind_of
from feint.models.trees import Unreadable
from feint.models.trees.ensemble import Floats
from feint.models.trees.nodes import (
    Reading,
    Tree,
    bits_set,
    in_float32,
    log,
    logistic_score,
    one_score,
)

_BOTH = ("Classifier", "Regressor")
_TREES = {name + end for name in ("DecisionTree", "ExtraTree") for end in _BOTH}
FORESTS = _TREES | {name + end for name in ("RandomForest", "ExtraTrees") for end in _BOTH}
BOOSTING = {name + end for name in ("GradientBoosting", "HistGradientBoosting") for end in _BOTH}
#: Sums of votes that differ by less than this differ only by rounding.
_VOTE_ROUNDING = 1e-9


def read(model: Any) -> Reading | None:
    """The trees of one of scikit-learn's own ensembles; None for any other estimator."""
    kind = kind_of(model)
    if kind in FORESTS:
        return _forest(model, getattr(model, "estimators_", [model]))
    if kind in BOOSTING:
        return _histogram_boosting(model) if kind.startswith("Hist") else _boosting(model)
    if kind not in ("AdaBoostClassifier", "BaggingClassifier", "BaggingRegressor"):
        return None
    if any(kind_of(member) not in _TREES for member in model.estimators_):
        return None
    return _adaboost(model) if kind == "AdaBoostClassifier" else _bagging(model)


def _tree(member: Any, values: Floats) -> Tree:
    tree = member.tree_
    if np.any(getattr(member, "is_categorical_", None)):
        raise Unreadable("its trees split on categories; put a OneHotEncoder before them")
    return Tree(
        tree.children_left,
        tree.children_right,
        tree.feature,
        in_float32(tree.threshold),
        tree.missing_go_to_left,
        values,
    )


def _forest(model: Any, members: Any) -> Reading:
    """A classifier's scores are sums of votes, not means, so that a tie stays exact."""
    count = len(members)
    if not hasattr(model, "classes_"):
        trees = [_tree(member, member.tree_.value[:, :, 0] / count) for member in members]
        return Reading(trees, np.zeros(trees[0].values.shape[1]))
    trees = [_tree(member, member.tree_.value[:, 0]) for member in members]
    return Reading(trees, np.zeros(len(model.classes_)), score_at=partial(_votes, count))


def _votes(trees: int, label: int, probability: float) -> float:
    """The votes for the second class at which class `label` has just this probability."""
    least = probability * trees
    if abs(least - (whole := round(least))) < _VOTE_ROUNDING:
        least = whole if whole / trees >= probability else whole + _VOTE_ROUNDING
    return least if label else trees - least


def _bagging(model: Any) -> Reading:
    """Each tree sees some of the columns, and perhaps only some of the classes."""
    reading, trees = _forest(model, model.estimators_), []
    members = zip(model.estimators_, model.estimators_features_, reading.trees, strict=True)
    for member, columns, tree in members:
        values = np.zeros((len(tree.left), len(reading.base)))
        values[:, getattr(member, "classes_", slice(None))] = tree.values
        trees.append(tree._replace(feature=columns[tree.feature.clip(0)], values=values))
    return replace(reading, trees=trees)


def _adaboost(model: Any) -> Reading:
    if getattr(model, "algorithm", None) == "SAMME.R":
        raise Unreadable('it was boosted by SAMME.R; train it with algorithm="SAMME"')
    trees = []
    for member, weight in zip(model.estimators_, model.estimator_weights_, strict=False):
        answers = member.classes_[member.tree_.value[:, 0].argmax(1)]
        trees.append(_tree(member, weight * (answers[:, None] == model.classes_)))
    return Reading(trees, np.zeros(len(model.classes_)))


def _boosting(model: Any) -> Reading:
    constant = kind_of(model.init_).startswith("Dummy") and model.init_.strategy != "stratified"
    if not (constant or model.init_ == "zero"):
        raise Unreadable(
            f"its boosting starts from a {type(model.init_).__name__}; train it without init"
        )
    base = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
    if two := len(getattr(model, "classes_", ())) == 2:
        base = np.array([np.nextafter(0, -1), *base])  # a score of 0 means the second class
    trees = [
        _tree(member, one_score(model.learning_rate * member.tree_.value[:, 0, 0], at, len(base)))
        for stage in model.estimators_
        for at, member in enumerate(stage, two)
    ]
    slope = 2 if model.loss == "exponential" else 1
    return Reading(trees, base, score_at=partial(logistic_score, slope=slope))


def _histogram_boosting(model: Any) -> Reading:
    two = len(getattr(model, "classes_", ())) == 2
    base = np.array([0.0] * two + model._baseline_prediction.ravel().tolist())
    trees = []
    for stage in model._predictors:
        for at, predictor in enumerate(stage, two):
            nodes, bitsets = predictor.nodes, predictor.raw_left_cat_bitsets
            tested = np.flatnonzero(nodes["is_categorical"] & ~nodes["is_leaf"])
            tree = Tree(
                np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.intp)),
                nodes["right"].astype(np.intp),
                nodes["feature_idx"],
                nodes["num_threshold"],
                nodes["missing_go_to_left"],
                one_score(nodes["value"], at, len(base)),
                {node: bits_set(bitsets[nodes["bitset_idx"][node]]) for node in tested},
            )
            trees.append(tree)
    link = type(model._loss.link).__name__
    if not hasattr(model, "classes_") and link not in ("IdentityLink", "LogLink"):
        raise Unreadable("it has a loss of its own; train it with one of scikit-learn's")
    order = None
    if (encoder := model._preprocessor) is not None:  # it puts the categories first
        sides = (encoder._transformer_to_input_indices[name] for name, *_ in encoder.transformers_)
        order = [at for side in sides for at in side]
    return Reading(
        trees,
        base,
        log if link == "LogLink" else None,
        partial(model._preprocess_X, reset=False),
        order,
        score_at=logistic_score,
    )
