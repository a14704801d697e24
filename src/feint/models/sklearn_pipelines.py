"""What the structure of a scikit-learn estimator says about its scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

#: Steps that scale or fill each column on its own, and steps that mix or drop columns linearly.
_BY_COLUMN = {"StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "SimpleImputer"}
_MIXING = {"PCA", "IncrementalPCA", "TruncatedSVD", "FastICA", "FactorAnalysis", "SelectKBest"}
_MIXING |= {"SelectPercentile", "VarianceThreshold", "SelectFromModel", "RFE", "RFECV"}
_MIXING |= {"GaussianRandomProjection", "SparseRandomProjection", "LinearDiscriminantAnalysis"}
_ENCODERS = {"OneHotEncoder", "OrdinalEncoder", "TargetEncoder"}
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
    "logistic": lambda z: (1 + np.tanh(z / 2)) / 2,
}


class _NonlinearError(Exception):
    """A step is not known to be linear."""


def _kind(step: Any) -> str:
    """The name of one of scikit-learn's own classes. A subclass may do anything, and has none."""
    return type(step).__name__ if type(step).__module__.startswith("sklearn.") else ""


def _is_passthrough(step: Any) -> bool:
    return step is None or isinstance(step, str)


def split(estimator: Any) -> tuple[list[Any], Any]:
    """The preprocessing steps and the final estimator. A grid search stands for its best model."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    if _kind(estimator) != "Pipeline":
        return [], estimator
    *first, last = (step for _, step in estimator.steps)
    more, final = split(last)
    return [*first, *more], final


def encoded_columns(estimator: Any) -> set[int] | None:
    """For an estimator that is linear in its other columns, those that it encodes as categories.

    Each of those adds a constant for each of its values. None if the estimator is not linear.
    """
    return _encoded(estimator) if _is_linear(split(estimator)[1]) else None


def _encoded(estimator: Any) -> set[int] | None:
    """The same for the steps before the final estimator."""
    if not hasattr(estimator, "n_features_in_"):
        return None
    encoded: set[int] = set()
    try:
        _trace_columns(split(estimator)[0], range(estimator.n_features_in_), encoded)
    except _NonlinearError:
        return None
    return encoded


def _is_linear(final: Any) -> bool:
    kind, home = _kind(final), type(final).__module__
    if kind in ("SVC", "NuSVC", "SVR", "NuSVR"):  # several classes are decided by votes
        return final.kernel == "linear" and len(getattr(final, "classes_", ())) <= 2
    if home.startswith("sklearn.linear_model.") and "._glm" not in home:
        return hasattr(final, "coef_")
    return kind in ("LinearSVC", "LinearSVR", "LinearDiscriminantAnalysis")


def _trace_columns(steps: Sequence[Any], columns: Sequence[int] | None, encoded: set[int]) -> None:
    """Add to `encoded` the input columns that these steps encode.

    `columns` are the input's that reach the first step, or None once columns have been mixed.
    """
    for at, step in enumerate(steps):
        kind = _kind(step)
        if _is_passthrough(step) or (kind == "FunctionTransformer" and not step.func):
            continue
        if kind == "Pipeline":
            _trace_columns([*(part for _, part in step.steps), *steps[at + 1 :]], columns, encoded)
            return
        if kind in _BY_COLUMN:
            missing = getattr(step, "missing_values", np.nan)
            jumps = isinstance(missing, int | float) and not math.isnan(missing)
            if jumps or getattr(step, "clip", False):
                raise _NonlinearError
            if columns is not None and len(step.get_feature_names_out()) != len(columns):
                columns = None
            continue
        if kind == "ColumnTransformer":
            for name, part, _ in step.transformers_:
                if own := step._transformer_to_input_indices[name]:
                    _trace_columns([part], columns and [columns[place] for place in own], encoded)
        elif kind in _ENCODERS and columns is not None:
            encoded.update(columns)
        elif kind not in _MIXING:
            raise _NonlinearError
        columns = None


def _prepared(steps: Sequence[Any], rows: Any) -> Any:
    for step in steps:
        rows = rows if _is_passthrough(step) else step.transform(rows)
    return rows


class Perceptron(NamedTuple):
    """One of scikit-learn's MLPs, with the steps before it."""

    steps: Sequence[Any]
    #: The columns that those encode as categories; None unless they are linear in the others.
    encoded: set[int] | None
    #: Each layer's weights (inputs × outputs) and biases, and the name of the activation.
    layers: list[tuple[Any, Any]]
    activation: str

    def features(self, rows: Any) -> Any:
        """What the first layer gets, as an array."""
        rows = rows if hasattr(rows, "columns") else rows.reshape(len(rows), -1)
        found = _prepared(self.steps, rows)
        return np.asarray(found.toarray() if hasattr(found, "toarray") else found, float)

    def logits(self, rows: Any) -> Any:
        z = self.features(rows)
        for at, (weights, biases) in enumerate(self.layers):
            z = (_ACTIVATIONS[self.activation](z) if at else z) @ weights + biases
        return z[:, 0] if z.shape[1] == 1 else z


def perceptron(estimator: Any) -> Perceptron | None:
    """The estimator as an MLP whose last layer gives its logits or its quantities, if it is one."""
    steps, final = split(estimator)
    if _kind(final) not in ("MLPClassifier", "MLPRegressor") or final.out_activation_ == "exp":
        return None
    layers = list(zip(final.coefs_, final.intercepts_, strict=True))
    return Perceptron(steps, _encoded(estimator), layers, final.activation)


def continuous_scores(estimator: Any) -> Callable[[Any], Any] | None:
    """A function from rows to smooth scores, for an MLP or a multi-class SVM; otherwise None."""
    steps, final = split(estimator)
    kind, classes = _kind(final), len(estimator.classes_)

    def one_vs_one_margins(rows: Any) -> Any:
        margins = final._decision_function(_prepared(steps, rows))  # one for each pair of classes
        scores = np.full((len(margins), classes), np.inf)
        for margin, (first, second) in zip(margins.T, combinations(range(classes), 2), strict=True):
            scores[:, first] = np.minimum(scores[:, first], margin)
            scores[:, second] = np.minimum(scores[:, second], -margin)
        return scores

    if network := perceptron(estimator):
        return network.logits
    return one_vs_one_margins if kind in ("SVC", "NuSVC") and classes > 2 else None
