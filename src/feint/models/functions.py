"""Plain functions and scikit-learn estimators, as modules."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from feint.data.classes import Classes
from feint.errors import FeintError
from feint.graph.replay import Replay
from feint.models.model import Rebuildable, unknown_label
from feint.models.multilabel_estimators import LabelScores, refuse_trees
from feint.models.refusals import lists_boxes
from feint.models.sklearn_pipelines import (
    Perceptron,
    continuous_scores,
    encoded_columns,
    perceptron,
)
from feint.models.sklearn_steps import imputed_categories, kind_of, split, transformed
from feint.models.trees import boosters
from feint.models.trees.categories import LOST, with_category_types
from feint.models.trees.ensemble import Trees
from feint.models.trees.estimators import read_trees, unwrap
from feint.models.trees.from_sklearn import BOOSTING, FORESTS

if TYPE_CHECKING:
    from feint.models.jax.traced import Traced

#: Scores of boosted trees that are closer than this may swap places as they become probabilities.
_ROUNDING = 1e-5


class Function(Rebuildable):
    """A module around a function from a batch to scores (batch × classes) or to labels (batch)."""

    precision: Tensor
    #: Whether a table is handed over as a DataFrame, if its columns have names or types.
    takes_frames: ClassVar[bool] = True

    def __init__(self, function: Callable[[Any], Any], dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.function = function
        self.register_buffer("precision", torch.empty(0, dtype=dtype), persistent=False)
        #: How a batch is handed over. Until that is known, a tensor is tried and then an array.
        self.convert: Callable[[Tensor], Any] | None = None
        #: The labels that a function of labels may give, as text.
        self.labels: Callable[[], list[str]] = list
        self._positions: dict[str, int] = {}
        self.returns_labels = False
        #: None unless it is a linear estimator; then the columns that it reads as categories.
        self.encoded_columns: set[int] | None = None
        self.perceptron: Perceptron | None = None
        self.tree_reader: Callable[[], Trees | None] | None = None
        self._trees: Trees | None = None
        #: For each shape of input that it has taken, its trace if it is a JAX function.
        self._traces: dict[torch.Size, Traced | None] = {}

    def read_trees(self) -> Trees | None:
        """Its trees, read when first asked for; None if it has none. May raise `Unreadable`."""
        if self._trees is None and self.tree_reader is not None:
            self._trees = self.tree_reader()
        return self._trees

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trees": None, "_traces": {}}  # a worker reads them

    def __deepcopy__(self, _: Any) -> Function:
        return self  # it has no weights to change, and its function may not be copyable

    @property
    def traces(self) -> list[Traced]:
        """If it has turned out to be a JAX function, its trace for each shape of input."""
        return [traced for traced in self._traces.values() if traced is not None]

    def definition(self) -> tuple[list[Tensor], list[Any]] | None:
        """Its weights, and its code as text and functions, if its framework gives them."""
        return next(((one.weights(), list(one.code())) for one in self.traces), None)

    def replays(self) -> list[Replay]:
        return [traced.replay for traced in self.traces if traced.replay]

    def hidden_steps(self) -> frozenset[str]:
        """The steps of a JAX function that may hide its gradient, unseen by any search."""
        return frozenset().union(*(traced.hidden_steps() for traced in self.traces))

    def _first_call(self, x: Tensor) -> Any:
        """Find out whether the function takes tensors or arrays, by trying them in that order."""
        try:
            out, self.convert = self.function(x.clone()), lambda batch: batch
        except Exception as with_tensor:
            try:
                out = self._call_with_array(x)
            except Exception as with_array:
                mistyped = TypeError | AttributeError
                # An exported graph of PyTorch 2.6 refuses an array with a RuntimeError.
                refused = isinstance(with_array, mistyped) or "numpy.ndarray" in str(with_array)
                if not refused or isinstance(with_tensor, mistyped):
                    raise
                raise with_tensor from None
        return out

    def _call_with_array(self, x: Tensor) -> Any:
        try:
            out, self.convert = self.function(as_array(x)), as_array
        except AttributeError as error:
            if error.name != "at" or "jax" not in sys.modules:  # only JAX's arrays have `at`
                raise
            out, self.convert = self.function(_as_jax_array(x)), _as_jax_array
        return out

    def _call(self, x: Tensor) -> Any:
        return self._first_call(x) if self.convert is None else self.function(self.convert(x))

    def _output(self, x: Tensor, original: bool) -> Any:
        """What the function returns. One that returns JAX's arrays is traced at its first call."""
        shape = x.shape[1:]
        if (traced := self._traces.get(shape)) is None:
            out = self._call(x)
            if shape in self._traces or "jax" not in sys.modules:
                return out
            from feint.models.jax.traced import trace

            traced = self._traces[shape] = trace(self.function, x, out, partial(self._call, x))
        return out if traced is None else traced(x, original)

    def forward(self, x: Tensor, original: bool = False) -> Any:
        out = self._output(x, original)
        if isinstance(out, Tensor) and (out.is_floating_point() or out.ndim > 1):
            return out
        if isinstance(out, tuple | dict) or lists_boxes(out):
            return out
        values = np.asarray(out.cpu() if isinstance(out, Tensor) else out)
        if values.dtype.kind != "f" and values.size == len(x):
            values = values.reshape(-1)
        if values.dtype.kind == "f" or values.ndim > 1:
            return torch.tensor(values, dtype=x.dtype, device=x.device)
        self._positions = self._positions or {label: at for at, label in enumerate(self.labels())}
        if not self._positions:
            raise FeintError("The model returns labels; list all that it can give with --classes.")
        labels = (values.astype(int) if values.dtype.kind == "b" else values).astype(str).tolist()
        if odd := set(labels) - self._positions.keys():
            raise unknown_label(min(odd))
        self.returns_labels = True
        positions = torch.tensor([self._positions[label] for label in labels])
        return nn.functional.one_hot(positions, len(self._positions)).to(x)


def as_array(x: Tensor) -> Any:
    return x.detach().cpu().numpy()


def _as_jax_array(x: Tensor) -> Any:
    return sys.modules["jax"].numpy.asarray(as_array(x))


def is_estimator(model: Any) -> bool:
    return hasattr(model, "predict") and hasattr(model, "get_params")


def column_names(estimator: Any) -> list[str]:
    """The names of the columns that an estimator was fitted on, if they had any."""
    steps, final, _ = unwrap(estimator)
    if not steps and boosters.library(final):
        return boosters.column_names(final)
    return list(getattr(estimator, "feature_names_in_", ()))


def encoder_categories(part: Any) -> dict[str, list[Any]]:
    """The categories that the encoders and the trees anywhere in an estimator know, by column."""
    if hasattr(part, "categories_") and hasattr(part, "feature_names_in_"):
        columns = zip(part.feature_names_in_, part.categories_, strict=False)
        return {name: values.tolist() for name, values in columns}
    if boosters.library(part):
        fitted = not hasattr(part, "__sklearn_is_fitted__") or part.__sklearn_is_fitted__()
        known = boosters.categories(part) if fitted and hasattr(part, "get_params") else {}
        names = boosters.column_names(part) if known else []
        return {names[at]: [v for v in own if LOST not in str(v)] for at, own in known.items()}
    inner = vars(part).values() if hasattr(part, "get_params") else ()
    inner = part if isinstance(part, list | tuple) else inner
    found = {name: words for one in inner for name, words in encoder_categories(one).items()}
    return found | imputed_categories(part)


def from_estimator(estimator: Any) -> tuple[Function, Classes]:
    """A fitted regressor or classifier as a module. A classifier's top score is its prediction."""
    if (classes := getattr(estimator, "classes_", None)) is None or not len(classes):
        if not _is_fitted_regressor(estimator):
            raise FeintError(
                f"The {type(estimator).__name__} is not a fitted classifier or regressor; fit one."
            )
        return _estimator_module(lambda x: estimator.predict(x).astype(float), estimator), Classes()
    final = split(estimator)[1]
    names = [f"{c:g}" if isinstance(c, float) else str(c) for c in estimator.classes_.tolist()]
    methods = ("decision_function", "predict_proba", "predict")
    rule = next(method for method in methods if hasattr(estimator, method))
    rank = continuous_scores(estimator) or getattr(estimator, rule)
    tuned_threshold = hasattr(final, "best_threshold_") or hasattr(final, "threshold")
    doubt = _doubtful_lead(final)

    def predicted(x: Any) -> Any:
        return estimator.predict(x).reshape(-1, 1) == classes

    def scores(x: Any) -> Any:
        if rule == "predict":
            return predicted(x).astype(float)
        out = rank(x).astype(float)
        out = np.stack([-out, out], 1) if out.ndim == 1 else out
        if doubt is None:
            chosen = predicted(x)
        else:
            chosen = out.argmax(1)[:, None] == np.arange(len(classes))
            if (close := (out > out.max(1, keepdims=True) - doubt).sum(1) > 1).any():
                chosen[close] = predicted(x[close])
        if tuned_threshold:  # the scores still show the way, but not where the answer changes
            return out / (1 + np.abs(out)) + 2 * chosen
        # `predict` has the last word, as where a support vector machine's votes tie.
        return np.where(chosen, np.nextafter(out.max(1, keepdims=True), np.inf), out)

    return _estimator_module(scores, estimator), Classes(names, by_value=True)


def _is_fitted_regressor(estimator: Any) -> bool:
    if isinstance(estimator, boosters.Booster):
        return True
    if boosters.library(estimator) == "catboost":
        return estimator.is_fitted()
    from sklearn.base import is_regressor

    return is_regressor(estimator) and hasattr(estimator, "n_features_in_")


def _doubtful_lead(classifier: Any) -> float | None:
    """How far a score must lead for `predict` to be sure to give its class; None if not known."""
    kind, home = kind_of(classifier), boosters.library(classifier)
    if kind in FORESTS or isinstance(classifier, boosters.Booster):
        return 0
    if kind in BOOSTING or kind == "AdaBoostClassifier" or home in ("xgboost", "lightgbm"):
        return _ROUNDING
    return _ROUNDING if home and classifier.get_probability_threshold() == 0.5 else None


def from_multilabel_estimator(estimator: Any) -> Function:
    """A classifier that was fitted on several columns of labels, as a score for each."""
    function = _estimator_module(scores := LabelScores(estimator), estimator)
    function.encoded_columns = encoded_columns(estimator, scores.fitted)
    function.tree_reader = partial(refuse_trees, scores.fitted)
    return function


def _estimator_module(call: Callable[[Any], Any], estimator: Any) -> Function:
    steps, final, _ = unwrap(estimator)
    known = {} if steps else boosters.categories(final)
    function = Function(
        lambda x: call(transformed((), with_category_types(x, known))), torch.float64
    )
    function.convert, function.encoded_columns = as_array, encoded_columns(estimator)
    function.perceptron = perceptron(estimator)
    function.tree_reader = partial(read_trees, estimator, known)
    return function
