"""What the structure of a scikit-learn estimator says about its scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from feint.models.sklearn_steps import UnknownStep, dense, kind_of, split, trace, transformed

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
    "logistic": lambda z: (1 + np.tanh(z / 2)) / 2,
}


def encoded_columns(estimator: Any, parts: Sequence[Any] = ()) -> set[int] | None:
    """For an estimator that is linear in its other columns, those that it encodes as categories.

    Each of those adds a constant for each of its values. None if the estimator is not linear.
    `parts` stand for its last step, if that has a classifier for each label.
    """
    return _encoded(estimator) if all(map(is_linear, parts or [split(estimator)[1]])) else None


def _encoded(estimator: Any) -> set[int] | None:
    """The same for the steps before the final estimator."""
    if not hasattr(estimator, "n_features_in_"):
        return None
    try:
        found = trace(split(estimator)[0], estimator.n_features_in_)
    except UnknownStep:
        return None
    return found.encoded if found.linear else None


def is_linear(final: Any) -> bool:
    """Whether an estimator's decision function, or a regressor's prediction, is linear."""
    kind, home = kind_of(final), type(final).__module__
    if kind in ("SVC", "NuSVC", "SVR", "NuSVR"):  # several classes are decided by votes
        return final.kernel == "linear" and len(getattr(final, "classes_", ())) <= 2
    if home.startswith("sklearn.linear_model.") and "._glm" not in home:
        return hasattr(final, "coef_")
    return kind in ("LinearSVC", "LinearSVR", "LinearDiscriminantAnalysis")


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
        return dense(transformed(self.steps, rows))

    def logits(self, rows: Any) -> Any:
        z = self.features(rows)
        for at, (weights, biases) in enumerate(self.layers):
            z = (_ACTIVATIONS[self.activation](z) if at else z) @ weights + biases
        return z[:, 0] if z.shape[1] == 1 else z


def perceptron(estimator: Any) -> Perceptron | None:
    """The estimator as an MLP whose last layer gives its logits or its quantities, if it is one."""
    steps, final = split(estimator)
    if kind_of(final) not in ("MLPClassifier", "MLPRegressor") or final.out_activation_ == "exp":
        return None
    layers = list(zip(final.coefs_, final.intercepts_, strict=True))
    return Perceptron(steps, _encoded(estimator), layers, final.activation)


def continuous_scores(estimator: Any) -> Callable[[Any], Any] | None:
    """A function from rows to smooth scores, for an MLP or a multi-class SVM; otherwise None."""
    steps, final = split(estimator)
    kind, classes = kind_of(final), len(estimator.classes_)

    def one_vs_one_margins(rows: Any) -> Any:
        margins = final._decision_function(transformed(steps, rows))  # one for each pair of classes
        scores = np.full((len(margins), classes), np.inf)
        for margin, (first, second) in zip(margins.T, combinations(range(classes), 2), strict=True):
            scores[:, first] = np.minimum(scores[:, first], margin)
            scores[:, second] = np.minimum(scores[:, second], -margin)
        return scores

    if network := perceptron(estimator):
        return network.logits
    return one_vs_one_margins if kind in ("SVC", "NuSVC") and classes > 2 else None
