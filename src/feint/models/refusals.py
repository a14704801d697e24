"""Errors for a model that fails when called, or that is for another task."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from feint.errors import FeintError, brief, shape_text

#: How Python, TorchScript and an exported graph say that a call lacks an argument.
_ARGUMENT = re.compile(
    r"missing \d+ required (positional|keyword-only) argument|is missing value for argument"
    r"|flatten user inputs with exported input tree spec"
)
_INDICES = re.compile(r"'indices' to have one of the following scalar types.*embedding", re.DOTALL)


class WrongTask(FeintError):
    """The model is for another task, so no other layout or batch size is worth trying."""


def token_ids() -> WrongTask:
    return WrongTask(
        "The model takes token ids, and Feint lacks attacks on text; to move their embeddings "
        "instead, give the layers after the embedding as the model, and the vectors as the data. "
        "For a language model of transformers, feint stealth scan tells whether it was edited."
    )


def several_labels() -> WrongTask:
    return WrongTask(
        "The model seems to answer several yes-or-no questions at once; audit it with --task "
        "multilabel. If its largest output is its one answer, give labels."
    )


def no_tolerance() -> WrongTask:
    return WrongTask(
        "A model of quantities needs --tolerance; give the most that an output may move."
    )


def detector() -> WrongTask:
    return WrongTask(
        "The model returns boxes, as an object detector does; audit it with --task detect."
    )


def lists_boxes(out: Any) -> bool:
    """Whether an output follows torchvision's convention for detectors."""
    first = out[0] if isinstance(out, list | tuple) and out else None
    return isinstance(first, Mapping) and "boxes" in first


def failed_call(error: BaseException, x: Tensor) -> FeintError:
    """For a model that raised `error` on the batch `x`."""
    if _ARGUMENT.search(str(error)):
        return WrongTask(
            f"The model needs more than one input ({brief(error)}); give data with all of its "
            "several inputs, and name those that may change with --perturb."
        )
    if _INDICES.search(str(error)):
        return token_ids()
    return FeintError(
        f"The model failed on inputs of shape {shape_text(x.shape[1:])} ({brief(error)}); "
        "give it data of the size and channel order that it was trained on."
    )


def no_scores(out: Any, x: Tensor) -> FeintError:
    """For a model whose output `out` for the batch `x` holds no row of scores for each input."""
    if isinstance(out, Mapping) and {"boxes", "pred_boxes"} & out.keys():
        return detector()
    parts = pytree.tree_leaves(dict(out) if isinstance(out, Mapping) else out)
    for part in (p for p in parts if isinstance(p, Tensor) and p.shape[:1] == x.shape[:1]):
        if x.ndim > 2 and (part.ndim > 3 or (part.ndim == 3 and part.shape[1:] == x.shape[-2:])):
            return FeintError(
                f"The model returns a map of shape {shape_text(part.shape[1:])} for each input, "
                "as for segmentation; audit it with --task segment, or wrap it to return one row "
                "of scores, such as their mean over a region."
            )
    what = f"shape {tuple(out.shape)}" if isinstance(out, Tensor) else f"a {type(out).__name__}"
    return FeintError(
        f"The model returned {what} for {len(x)} inputs; it must return one row for each "
        "input, with a score for each class. For other models, give --task."
    )
