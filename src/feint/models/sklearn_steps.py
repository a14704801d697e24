"""Follows the user's columns through the steps of a scikit-learn pipeline."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

_SCALERS = {"StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler"}
#: Steps that keep the order of each column's values, but are not linear.
_MONOTONE = {"Binarizer", "QuantileTransformer", "PowerTransformer", "KBinsDiscretizer"}
_SELECTORS = {"SelectKBest", "SelectPercentile", "SelectFpr", "SelectFdr", "SelectFwe", "RFE"}
_SELECTORS |= {"RFECV", "VarianceThreshold", "SelectFromModel", "GenericUnivariateSelect"}
_SELECTORS |= {"SequentialFeatureSelector"}
#: Steps that mix columns linearly.
_MIXING = {"PCA", "IncrementalPCA", "TruncatedSVD", "FastICA", "FactorAnalysis"}
_MIXING |= {"GaussianRandomProjection", "SparseRandomProjection", "LinearDiscriminantAnalysis"}
_ENCODERS = {"OneHotEncoder", "OrdinalEncoder", "TargetEncoder"}


class UnknownStep(Exception):
    """What a step does to each column is not known. Its text is the name of the step's class."""


def kind_of(step: Any) -> str:
    """The name of one of scikit-learn's own classes. A subclass may do anything, and has none."""
    return type(step).__name__ if type(step).__module__.startswith("sklearn.") else ""


def _is_passthrough(step: Any) -> bool:
    return step is None or isinstance(step, str)


def imputed_categories(part: Any) -> dict[str, list[Any]]:
    """By column, the categories of an encoder that follows an imputer, and so knows no names.

    A constant that only stands for a missing value is none of them.
    """
    found = {}
    steps = [step for _, step in part.steps] if kind_of(part) == "Pipeline" else []
    for imputer, encoder in pairwise(steps):
        named = kind_of(imputer) == "SimpleImputer" and hasattr(imputer, "feature_names_in_")
        if named and kind_of(encoder) in _ENCODERS:
            fills = dict(zip(imputer.feature_names_in_, imputer.statistics_, strict=True))
            names = imputer.get_feature_names_out()
            for name, values in zip(names, encoder.categories_, strict=True):
                fill = fills.get(name) if imputer.strategy == "constant" else None
                found[name] = [v for v in values.tolist() if not isinstance(v, str) or v != fill]
    return found


def split(estimator: Any) -> tuple[list[Any], Any]:
    """The preprocessing steps and the final estimator. A grid search stands for its best model."""
    if hasattr(estimator, "best_estimator_"):
        return split(estimator.best_estimator_)
    if kind_of(estimator) != "Pipeline":
        return [], estimator
    *first, last = (step for _, step in estimator.steps)
    more, final = split(last)
    return [*first, *more], final


def transformed(steps: Sequence[Any], rows: Any) -> Any:
    """The rows after these steps: an array, a sparse matrix or a DataFrame."""
    rows = rows if hasattr(rows, "columns") else rows.reshape(len(rows), -1)
    for step in steps:
        rows = rows if _is_passthrough(step) else step.transform(rows)
    return rows


def dense(rows: Any) -> Any:
    return np.asarray(rows.toarray() if hasattr(rows, "toarray") else rows, float)


class Feature(NamedTuple):
    """One column of a step's output."""

    #: The user's column that it is made from, or None if it mixes several.
    source: int | None
    #: Whether it only rises, or only falls, as that column rises.
    ordered: bool = True


@dataclass
class Trace:
    """What some steps make of the user's columns."""

    features: list[Feature] = field(default_factory=list)
    #: The columns that are encoded as categories, and whether all is linear in the others.
    encoded: set[int] = field(default_factory=set)
    linear: bool = True
    #: The name of a step that mixes columns, if there is one.
    mixer: str | None = None
    #: Whether the output is a sparse matrix.
    sparse: bool = False


def trace(steps: Sequence[Any], columns: int) -> Trace:
    """Follow this many columns through the steps, or raise `UnknownStep`."""
    found = Trace()
    found.features = _through(steps, [Feature(at) for at in range(columns)], found)
    return found


def _through(steps: Sequence[Any], features: list[Feature], found: Trace) -> list[Feature]:
    for step in steps:
        features = features if _is_passthrough(step) else _after(step, features, found)
    return features


def _after(step: Any, features: list[Feature], found: Trace) -> list[Feature]:
    """The step's outputs, given its inputs. What else it shows is noted in `found`."""
    kind = kind_of(step)
    if kind == "FunctionTransformer" and not step.func:
        return features
    if kind == "Pipeline":
        return _through([part for _, part in step.steps], features, found)
    if kind == "ColumnTransformer":
        outputs = []
        for name, part, _ in step.transformers_:
            if (own := step._transformer_to_input_indices[name]) and part != "drop":
                outputs += _through([part], [features[at] for at in own], found)
        found.sparse = step.sparse_output_
        return outputs
    if kind in _SCALERS:
        found.linear &= not getattr(step, "clip", False)
        return features
    if kind == "SimpleImputer":
        return _imputed(step, features, found)
    if kind in _SELECTORS:
        return [features[at] for at in step.get_support(indices=True)]
    if kind in _MIXING:
        found.mixer, found.sparse = kind, False
        return [Feature(None)] * len(step.get_feature_names_out())
    if kind in _ENCODERS:
        found.encoded |= {one.source for one in features if one.source is not None}
        found.linear &= all(one.source is not None for one in features)
        found.sparse = getattr(step, "sparse_output", False)
        each = len(step.get_feature_names_out()) // len(features)
        return _by_value(features, step._n_features_outs if kind == "OneHotEncoder" else each)
    found.linear = False
    if kind == "KBinsDiscretizer" and step.encode != "ordinal":
        found.sparse = step.encode == "onehot"
        return _by_value(features, step.n_bins_)
    if kind in _MONOTONE and getattr(step, "method", None) != "box-cox":
        return features
    # These are not defined for every number, as a logarithm is not, or need not keep the order.
    if kind in _MONOTONE or (kind == "FunctionTransformer" and isinstance(step.func, np.ufunc)):
        return _by_value(features, 1)
    raise UnknownStep(type(step).__name__)


def _by_value(features: list[Feature], widths: Any) -> list[Feature]:
    """Outputs that follow no order, so many for each input."""
    return [Feature(features[at].source, False) for at in np.repeat(range(len(features)), widths)]


def _imputed(step: Any, features: list[Feature], found: Trace) -> list[Feature]:
    if isinstance(missing := step.missing_values, int | float) and not math.isnan(missing):
        found.linear, features = False, _by_value(features, 1)  # it jumps at that number
    # A column that was empty in training is dropped, and its statistic is NaN.
    pairs = zip(features, step.statistics_, strict=True)
    kept = [one for one, filling in pairs if step.keep_empty_features or filling == filling]
    return kept + [features[at] for at in (step.indicator_.features_ if step.add_indicator else ())]
