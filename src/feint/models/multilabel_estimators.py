"""scikit-learn's classifiers that were fitted on several columns of labels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.errors import FeintError
from feint.models.sklearn_pipelines import is_linear, perceptron
from feint.models.sklearn_steps import dense, kind_of, split, transformed
from feint.models.trees import SEVERAL_LABELS, Unreadable, boosters
from feint.models.trees.from_sklearn import BOOSTING, FORESTS

#: The logit of a label that was the same in all of the training data.
_CERTAIN = 30.0
#: `predict` is compared with the scores on this many rows, but for scores this near a threshold.
_COMPARED, _TIE = 2048, 1e-6
_LOGISTIC = ("LogisticRegression", "LogisticRegressionCV", "LinearDiscriminantAnalysis")
#: Those whose `predict` does not go by their probabilities.
_BY_MARGIN = ("SVC", "NuSVC")


def has_several_labels(estimator: Any) -> bool:
    """Whether it is a classifier that was fitted on several columns of labels."""
    classifier = split(estimator)[1]
    if not len(getattr(classifier, "classes_", ())):
        return False
    if boosters.library(classifier) == "xgboost" and hasattr(classifier, "get_booster"):
        return boosters.Booster(classifier.get_booster()).multilabel_
    target = getattr(getattr(classifier, "_label_binarizer", None), "y_type_", "")
    return bool(
        np.ndim(classifier.classes_[0]) > 0
        or target.startswith("multilabel")
        or getattr(classifier, "multilabel_", False)
    )


def _for_each_label(final: Any) -> list[Any]:
    """The classifiers that it holds, one for each label, if they are independent of each other."""
    separate = kind_of(final) in ("OneVsRestClassifier", "MultiOutputClassifier")
    return list(final.estimators_) if separate else []


def _is_logistic(part: Any) -> bool:
    """Whether its probabilities are the sigmoid of its decision function."""
    return kind_of(part) in _LOGISTIC or (
        is_linear(part) and getattr(part, "loss", "") == "log_loss"
    )


def _is_constant(part: Any) -> bool:
    return kind_of(part) == "_ConstantPredictor"


def refuse_trees(parts: list[Any]) -> None:
    """Trees are decided for classes and quantities alone. Their steps mislead any other search."""
    for final in (split(part)[1] for part in parts):
        if boosters.library(final) or kind_of(final) in (*FORESTS, *BOOSTING):
            raise Unreadable(SEVERAL_LABELS)


@dataclass
class LabelScores:
    """A function from rows to each label's probability, or else its decision function."""

    estimator: Any
    _compared: int = 0

    def __post_init__(self) -> None:
        self._steps, final = split(self.estimator)
        self._final, self._parts = final, _for_each_label(final)
        for classes in final.classes_ if np.ndim(final.classes_[0]) else ():
            if not set(classes.tolist()) <= {0, 1}:
                raise FeintError(
                    f"One of the {type(final).__name__}'s outputs has the classes "
                    f"{classes.tolist()[:6]}; audit a classifier for each output in turn, or fit "
                    "it on columns of 0 and 1."
                )
        #: The classifiers whose scores depend on the input.
        self.fitted = [part for part in self._parts if not _is_constant(part)] or [final]
        parts = [split(part)[1] for part in self.fitted]
        self._network = perceptron(self.estimator)
        self._logistic = bool(self._network) or all(map(_is_logistic, parts))
        self._by_margin = not self._logistic and any(
            kind_of(part) in _BY_MARGIN or is_linear(part) or not hasattr(part, "predict_proba")
            for part in parts
        )

    def __call__(self, rows: Any) -> Tensor:
        """As rows × labels."""
        if self._network:
            out = torch.tensor(self._network.logits(rows), dtype=torch.float64)
        else:
            by_margin = self._logistic or self._by_margin
            out = self._scores(transformed(self._steps, rows), _margins if by_margin else _shares)
        if self._compared < _COMPARED:
            self._compare(rows, out.numpy() - (0 if self._logistic or self._by_margin else 0.5))
        # In PyTorch, so that the search finds the logits behind it.
        return out.sigmoid() if self._logistic else out

    def _scores(self, features: Any, score: Callable[[Any, Any], Any]) -> Tensor:
        parts = self._parts or [self._final]
        return torch.tensor(
            np.column_stack([score(part, features) for part in parts]).astype(float)
        )

    def _compare(self, rows: Any, leads: Any) -> None:
        self._compared += len(leads)
        predicted = dense(self.estimator.predict(rows)) > 0
        if predicted.shape != leads.shape or (predicted != (leads > 0))[abs(leads) > _TIE].any():
            raise FeintError(
                f"The {type(self._final).__name__}'s predict does not follow from its scores and "
                "their usual threshold; give a function that returns each label's score, with "
                "--task multilabel and --threshold."
            )


def _margins(part: Any, features: Any) -> Any:
    if _is_constant(part):
        return np.where(part.predict(features) > 0, _CERTAIN, -_CERTAIN)
    if hasattr(part, "decision_function"):
        return part.decision_function(features)
    return 2.0 * dense(part.predict(features)) - 1


def _shares(part: Any, features: Any) -> Any:
    """The probability of a 1, for each label that this classifier gives."""
    found = part.predict_proba(features)
    if isinstance(found, list):  # rows × classes for each label, which may have had just one
        return np.column_stack([p @ c for p, c in zip(found, part.classes_, strict=True)])
    if _is_constant(part):
        return found[:, 1]
    return found if has_several_labels(part) else found @ part.classes_
