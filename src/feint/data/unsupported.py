"""Errors for tasks that Feint lacks. Each `sign` is a clause that says what shows the task."""

from __future__ import annotations

from feint.errors import FeintError


class HasMasks(FeintError):
    """The labels are masks. An audit that was given no task then takes them for segmentation."""


def segmentation(sign: str) -> HasMasks:
    return HasMasks(
        f"{sign}, which only feint audit and feint stress take, with --task segment; for this, "
        "give a model and data with one class an input."
    )


def several_inputs(sign: str) -> FeintError:
    return FeintError(
        f"{sign}, and Feint lacks models of several inputs as hf:NAME; give file.py:factory, and "
        "name the inputs that may change with --perturb."
    )


def text(sign: str) -> FeintError:
    return FeintError(
        f"{sign}, and Feint lacks attacks on text and token ids; give the embeddings as inputs, "
        "with the part of the model that follows them. To see whether a language model was "
        "edited, use feint stealth scan."
    )


def language_model(name: str) -> FeintError:
    return FeintError(
        f"{name} is a model of text, and Feint lacks attacks on text; to see whether it was "
        f"edited, run: feint stealth scan hf:{name}"
    )


def batch_axis(shape: str) -> FeintError:
    return FeintError(
        f"The data, of shape {shape}, is a single input with no batch axis; add one, as x[None] "
        "does, and give any label in a list."
    )
