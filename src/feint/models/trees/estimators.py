"""Reads the trees of an estimator, through the pipeline and the threshold around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feint.models.sklearn_steps import Trace, UnknownStep, kind_of, split, trace, transformed
from feint.models.trees import Unreadable, boosters, from_sklearn
from feint.models.trees.categories import Known, with_category_types
from feint.models.trees.ensemble import Floats, Trees
from feint.models.trees.missing import with_plain_splits
from feint.models.trees.nodes import Reading, join

_THRESHOLDS = ("FixedThresholdClassifier", "TunedThresholdClassifierCV")
_TINY = float(np.nextafter(0, 1))


def read_trees(estimator: Any, known: Known) -> Trees | None:
    """Its trees; None if it has none. `known` are its columns of pandas categories."""
    steps, final, wrapper = unwrap(estimator)
    reading = from_sklearn.read(final) or boosters.read(final)
    if reading is None:
        if not boosters.library(final) and any(map(_is_trees, parts(final))):
            raise Unreadable(
                f"a {type(final).__name__} decides what their answers mean; audit the tree model "
                "by itself"
            )
        return None
    if not reading.trees:
        raise Unreadable("it has no trees; train it for at least one round")
    if wrapper is not None:
        reading = _at_threshold(reading, wrapper)
    fix = "audit the trees by themselves, on that step's output"
    try:
        found = trace(steps, _width(steps, final))
    except UnknownStep as step:
        raise Unreadable(f"Feint cannot follow a column through its {step}; {fix}") from None
    if any(feature.source is None for feature in found.features):
        raise Unreadable(f"its {found.mixer} mixes the columns; {fix}")
    for at in boosters.categories(final):  # the order of their codes is not that of their values
        found.features[at] = found.features[at]._replace(ordered=False)
    return with_features(
        reading, found, lambda x: transformed(steps, with_category_types(x, known))
    )


def unwrap(estimator: Any) -> tuple[list[Any], Any, Any]:
    """The preprocessing steps, the final estimator, and what sets its threshold, if anything."""
    steps, final = split(estimator)
    wrapper = final if kind_of(final) in _THRESHOLDS else None
    if wrapper is None and kind_of(final) != "FrozenEstimator":
        return steps, final, None
    more, inner, other = unwrap(_inner(final))
    if wrapper is not None and other is not None:
        return steps, final, None
    return [*steps, *more], inner, other if wrapper is None else wrapper


def _inner(wrapper: Any) -> Any:
    return vars(wrapper).get("estimator_", wrapper.estimator)


def _width(steps: Sequence[Any], final: Any) -> int:
    first = next((one for one in steps if hasattr(one, "n_features_in_")), final)
    return first.n_features_in_ or len(first.feature_names_)  # CatBoost's is 0 once it is loaded


def parts(thing: Any) -> Iterator[Any]:
    """An estimator and all of those inside it."""
    if hasattr(thing, "get_params") or kind_of(thing) == "_CalibratedClassifier":
        if not isinstance(thing, type):
            yield thing
            yield from parts(list(vars(thing).values()))
    elif isinstance(thing, list | tuple):
        for one in thing:
            yield from parts(one)


def _is_trees(model: Any) -> bool:
    homes = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    own = hasattr(model, "tree_") or hasattr(model, "_predictors") or hasattr(model, "train_score_")
    return own or bool(homes & {"xgboost", "lightgbm", "catboost"})


def _at_threshold(reading: Reading, wrapper: Any) -> Reading:
    """The first class's score becomes a constant: the most that the second's is when it loses."""
    inner = _inner(wrapper)
    if hasattr(wrapper, "best_threshold_"):
        threshold, positive = wrapper.best_threshold_, wrapper._curve_scorer._get_pos_label()
    else:
        threshold, positive = wrapper.threshold, wrapper.pos_label
    methods = wrapper._get_response_method()
    methods = [methods] if isinstance(methods, str) else methods
    by_probability = next(one for one in methods if hasattr(inner, one)) == "predict_proba"
    if reading.score_at is None:
        raise Unreadable(
            "its threshold is on a probability that is no sum of trees; audit the tree model by "
            "itself"
        )
    label = 1 if positive is None else list(wrapper.classes_).index(positive)
    if by_probability:
        cut = reading.score_at(label, 0.5 if threshold == "auto" else float(threshold))
    else:
        cut = (0 if threshold == "auto" else float(threshold)) * (1 if label else -1)
    if not np.isfinite(cut):
        raise Unreadable(f"its threshold is {threshold}; set one between 0 and 1")
    # The positive class wins at the threshold itself.
    base = np.array([np.nextafter(cut, -np.inf) if label else cut, reading.base[1]])
    trees = [tree._replace(values=tree.values * [0, 1]) for tree in reading.trees]
    return replace(reading, trees=trees, base=base)


def with_features(reading: Reading, found: Trace, prepare: Callable[[Any], Any]) -> Trees:
    """The trees behind steps that do `prepare`, and that were traced as `found`."""
    features = [found.features[at] for at in reading.order or range(len(found.features))]
    ordered = np.array([feature.ordered for feature in features])
    for tree in reading.trees:
        ordered[tree.feature[list(tree.categories)]] = False
    missing, omits_zeros = dict(reading.missing), found.sparse and reading.sparse_is_missing
    if omits_zeros and any(not low < 0 <= high for low, high in missing.values()):
        raise Unreadable(
            "it takes both its missing value and the zeros of a sparse matrix as missing; set "
            "sparse_threshold=0 or sparse_output=False in its pipeline, and train it again"
        )
    if omits_zeros:
        missing = dict.fromkeys(range(len(features)), (-_TINY, 0.0)) | missing
    # Where there is no order to keep, such numbers simply become NaN.
    blanked = [at for at in missing if not ordered[at]]
    low, high = np.reshape([missing.pop(at) for at in blanked], (-1, 2)).T
    if missing:
        reading = replace(reading, trees=with_plain_splits(reading.trees, missing))
    numbers, minds_sparse = reading.numbers, reading.sparse_is_missing

    def of_batch(batch: Any) -> Floats:
        rows = prepare(batch)
        if minds_sparse and hasattr(rows, "toarray") != omits_zeros:
            raise Unreadable("its steps give a matrix of a kind that Feint did not expect; set "
                             "sparse_threshold=0 in its pipeline, and train it again")  # fmt: skip
        if omits_zeros:  # a zero that is stored is a number
            rows = rows.tocsr().astype(float)
            rows.data[rows.data == 0] = _TINY
        x = np.array(numbers(rows), float)
        x[:, blanked] = np.where(
            (x[:, blanked] > low) & (x[:, blanked] <= high), np.nan, x[:, blanked]
        )
        return x

    sources = np.array([feature.source for feature in features], np.intp)
    return Trees(join(reading), of_batch, sources, ordered)
