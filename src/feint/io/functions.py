"""Plain functions and scikit-learn estimators, as modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.errors import FeintError
from feint.io.classes import Classes


class Function(nn.Module):
    """A function from a batch of inputs to scores or to labels."""

    precision: Tensor

    def __init__(self, function: Callable[[Any], Any], dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.function = function
        self.register_buffer("precision", torch.empty(0, dtype=dtype), persistent=False)
        #: How a batch is handed over. Until that is known, a tensor is tried and then an array.
        self.convert: Callable[[Tensor], Any] | None = None
        #: The labels that a function of labels may give, as text.
        self.labels: Callable[[], list[str]] = list

    def __deepcopy__(self, _: Any) -> Function:
        return self  # it has no weights to change, and its function may not be copyable

    def forward(self, x: Tensor) -> Any:
        if self.convert is None:
            try:
                self.function(x.clone())
                self.convert = lambda batch: batch
            except Exception:
                self.convert = as_array
        out = self.function(self.convert(x))
        if isinstance(out, Tensor) and (out.is_floating_point() or out.ndim > 1):
            return out
        if isinstance(out, tuple | dict):
            return out
        values = np.asarray(out.cpu() if isinstance(out, Tensor) else out)
        if values.dtype.kind != "f" and values.size == len(x):
            values = values.reshape(-1)
        if values.dtype.kind == "f" or values.ndim > 1:
            return torch.tensor(values, dtype=x.dtype, device=x.device)
        labels = self.labels()
        if not labels:
            raise FeintError("The model returns labels; list all that it can give with --classes.")
        values = values.astype(int) if values.dtype.kind == "b" else values
        hits = values.astype(str)[:, None] == np.array(labels)
        if not hits.any(1).all():
            raise FeintError(
                f"The model gave the label {values[~hits.any(1)][0]}, which is not in the data; "
                "list all of its classes with --classes."
            )
        return torch.tensor(hits, dtype=x.dtype, device=x.device)


def as_array(x: Tensor) -> Any:
    return x.detach().cpu().numpy()


def is_estimator(model: Any) -> bool:
    return hasattr(model, "predict") and hasattr(model, "get_params")


def from_estimator(estimator: Any) -> tuple[Function, Classes]:
    """A fitted classifier or pipeline, whose largest score is what it predicts."""
    if not hasattr(estimator, "classes_"):
        raise FeintError(
            f"The {type(estimator).__name__} is not a fitted classifier; fit one first."
        )
    names = [f"{c:g}" if isinstance(c, float) else str(c) for c in estimator.classes_.tolist()]
    rule = next(
        m for m in ("decision_function", "predict_proba", "predict") if hasattr(estimator, m)
    )
    final = getattr(estimator, "best_estimator_", estimator)
    final = final.steps[-1][1] if hasattr(final, "steps") else final
    if getattr(final, "decision_function_shape", "") == "ovo" and len(names) > 2:
        rule = "predict"  # its scores are for pairs of classes
    moved = hasattr(final, "best_threshold_") or hasattr(final, "threshold")

    def scores(x: Any) -> Any:
        x = x if hasattr(x, "columns") else x.reshape(len(x), -1)
        chosen = estimator.predict(x).reshape(-1, 1) == estimator.classes_
        if rule == "predict":
            return chosen.astype(float)
        out = getattr(estimator, rule)(x).astype(float)
        out = np.stack([-out, out], 1) if out.ndim == 1 else out
        if moved:  # the scores still show the way, but not where the answer changes
            return out / (1 + np.abs(out)) + 2 * chosen
        # `predict` has the last word, as where a support vector machine's votes tie.
        return np.where(chosen, np.nextafter(out.max(1, keepdims=True), np.inf), out)

    function = Function(scores, torch.float64)
    function.convert = as_array
    return function, Classes(names, by_value=True)
