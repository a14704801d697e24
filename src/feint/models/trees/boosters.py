"""The models of XGBoost, LightGBM and CatBoost, as estimators, as Boosters and in their files."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from feint.errors import FeintError, extra
from feint.models.trees import Unreadable, from_catboost, from_lightgbm, from_xgboost
from feint.models.trees.categories import Known
from feint.models.trees.nodes import Reading

#: How each library's own files begin.
_MARKS = {
    "xgboost": rb'binf|\{\s*"(learner"|version"\s*:\s*\[)|\{.{2,9}learner',
    "lightgbm": rb"tree\s+version=",
    "catboost": rb'CBM1|\{\s*"(ctr_data|features_info|model_info|oblivious_trees|scale_and_bias)"',
}
#: From version 3.1, XGBoost saves its intercept as a list, in JSON or UBJSON. Older ones take 0.5.
_LISTED_INTERCEPT = rb'base_score("\s*:\s*"|SL.{8})\['


def library(model: Any) -> str | None:
    """The library whose own class this is. A subclass may do anything, and has none."""
    if isinstance(model, Booster):
        return library(model.booster)
    name = type(model).__module__.partition(".")[0]
    return name if name in _MARKS else None


class Booster:
    """A Booster of XGBoost or LightGBM as a fitted estimator. It still makes every prediction."""

    def __init__(self, booster: Any, rounds: int | None = None, regressor: bool = False) -> None:
        self.booster = booster
        #: For XGBoost, the rounds of boosting to use, if not all.
        self.rounds = rounds
        if library(booster) == "xgboost":
            config = json.loads(booster.save_config())["learner"]
            self.objective, shape = config["objective"]["name"], config["learner_model_param"]
            classifies = self.objective.startswith(("binary:", "multi:")) and not regressor
            classes, self.multilabel_ = int(shape["num_class"]), int(shape["num_target"]) > 1
            self.is_linear = config["gradient_booster"]["name"] == "gblinear"
            self.n_features_in_, names = booster.num_features(), booster.feature_names
        else:
            self.objective = from_lightgbm.header(booster).get("objective", "custom").split()[0]
            classifies = self.objective in from_lightgbm.CLASSIFYING
            classes = booster.num_model_per_iteration()
            self.n_features_in_, names = booster.num_feature(), booster.feature_name()
        if classifies:
            self.classes_ = np.arange(max(2, classes))
        if names:
            self.feature_names_in_ = names

    def get_params(self) -> dict[str, Any]:
        return {}

    def _outputs(self, rows: Any, margins: bool = False) -> Any:
        if library(self) == "lightgbm":
            return self.booster.predict(rows)
        if self.is_linear:
            return self.booster.predict(
                extra("xgboost", "trees").DMatrix(rows), output_margin=margins
            )
        kind = "margin" if margins else "value"
        return self.booster.inplace_predict(
            rows, iteration_range=(0, self.rounds or 0), predict_type=kind
        )

    def predict_proba(self, rows: Any) -> Any:
        """Rows × classes. For an objective that gives no probabilities, scores in their place."""
        out = self._outputs(rows, margins=self.objective == "multi:softmax")
        if self.objective == "binary:logitraw" and not self.cuts_at_half:
            return np.stack([-out, out], 1)
        return np.stack([1 - out, out], 1) if out.ndim == 1 else out

    @property
    def cuts_at_half(self) -> bool:
        """Whether `XGBClassifier` saved it, which takes even raw scores for probabilities."""
        return library(self) == "xgboost" and self.booster.attr("scikit_learn") is not None

    def predict(self, rows: Any) -> Any:
        classifies = hasattr(self, "classes_")
        return self.predict_proba(rows).argmax(1) if classifies else self._outputs(rows)


def as_estimator(model: Any) -> Any:
    """A Booster as an estimator; anything else as it is."""
    is_booster = library(model) and type(model).__name__ == "Booster"
    return Booster(model) if is_booster and not isinstance(model, Booster) else model


def native(model: Any) -> Any:
    """The library's Booster inside a model of XGBoost or LightGBM."""
    if isinstance(model, Booster):
        return model.booster
    return model.get_booster() if library(model) == "xgboost" else model.booster_


def column_names(model: Any) -> list[str]:
    """The names of the columns that a model of these libraries was trained on, if they had any."""
    home = library(model)
    names = model.feature_names_ if home == "catboost" else getattr(model, "feature_names_in_", ())
    names, prefix = [str(name) for name in names], "" if home == "catboost" else "Column_"
    numbered = names == [f"{prefix}{at}" for at in range(len(names))]
    return [] if numbered and not categories(model) else names


def categories(model: Any) -> Known:
    """The pandas categories that a model of XGBoost or LightGBM was trained on."""
    reader = {"xgboost": from_xgboost, "lightgbm": from_lightgbm}.get(library(model) or "")
    return reader.categories(native(model)) if reader else {}


def read(model: Any) -> Reading | None:
    """The trees of a model from one of these libraries; None for any other."""
    home, classifies = library(model), len(getattr(model, "classes_", ())) > 0
    if home == "lightgbm":
        if model.get_params().get("pred_early_stop"):
            raise Unreadable("it may stop before its last tree; set pred_early_stop=False")
        return from_lightgbm.read(native(model), classifies)
    if home == "catboost":
        return from_catboost.read(model, classifies)
    if home is None:
        return None
    if not isinstance(model, Booster):
        return from_xgboost.read(native(model), _best(native(model)), model.missing, classifies)
    reading = from_xgboost.read(model.booster, model.rounds, None, classifies)
    if reading and model.objective == "binary:logitraw" and not model.cuts_at_half:
        reading.base[0] = 0
    return reading


def _best(booster: Any) -> int | None:
    """The rounds that XGBoost's estimators use after stopping early. A Booster uses them all."""
    best = booster.attr("best_iteration")
    return None if best is None else int(best) + 1


def beginning(path: Path) -> bytes:
    """The first bytes of a file, by which to tell its format."""
    with path.open("rb") as file:
        return file.read(256).removeprefix(codecs.BOM_UTF8).lstrip()


def read_file(path: Path) -> Any:
    """The model in one of these libraries' own files, which hold no code; None for other files."""
    start = beginning(path)
    home = next((name for name, mark in _MARKS.items() if re.match(mark, start, re.DOTALL)), None)
    if home is None:
        return None
    module = extra(home, "catboost" if home == "catboost" else "trees")
    if home == "lightgbm":
        return Booster(module.Booster(model_str=_lightgbm_text(path)))
    if home == "catboost":
        kind = "cbm" if start.startswith(b"CBM1") else "json"
        if not (plain := module.CatBoost().load_model(str(path), kind)).tree_count_:
            raise FeintError(f"{path} ends before its first tree; save the model again.")
        classifies = len(plain.classes_) > 0
        model = module.CatBoostClassifier() if classifies else module.CatBoostRegressor()
        return model.load_model(str(path), kind)
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip()
    if re.match(rb'\{\s+"', content):  # XGBoost tells JSON from UBJSON by the second byte
        content = b"{" + content[1:].lstrip()
    version = tuple(map(int, module.__version__.split(".")[:2]))
    if version < (3, 1) and re.search(_LISTED_INTERCEPT, content, re.DOTALL):
        raise FeintError(
            f"{path} is from XGBoost 3.1 or later, and XGBoost {module.__version__} would lose its "
            "intercept and give other answers; upgrade XGBoost."
        )
    booster = module.Booster(model_file=bytearray(content))
    saved_by = booster.attr("scikit_learn")
    return Booster(booster, saved_by and _best(booster), "regressor" in (saved_by or ""))


def _lightgbm_text(path: Path) -> str:
    """The file without its trees' sizes in bytes. LightGBM aborts the process if they are off."""
    text = path.read_text("utf-8-sig").lstrip()
    if "\nend of trees" not in text:
        raise FeintError(f"{path} ends before its last tree; save the model again.")
    return re.sub(r"\ntree_sizes=.*", "", text, count=1)
