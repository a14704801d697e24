"""Notices a clean accuracy near chance, which is nearly always a mistake in the set-up."""

from __future__ import annotations

import torch
from torch import Tensor

_FEWEST = 20


def near_chance(labels: Tensor, predictions: Tensor, classes: int) -> str | None:
    """The likely cause, if the model is right hardly more often than a guess."""
    accuracy = float((labels == predictions).double().mean())
    if len(labels) < _FEWEST or accuracy >= 0.1 + 0.9 / classes:
        return None
    pairs, counts = torch.stack([labels, predictions], 1).unique(dim=0, return_counts=True)
    best = torch.zeros(classes, dtype=torch.long).scatter_reduce(0, pairs[:, 0], counts, "amax")
    shifts = [s for s in (1, -1) if (labels + s == predictions).double().mean() > 0.5]
    if predictions.bincount().max() > 0.7 * len(labels) and len(labels.unique()) > 1:
        cause = (
            "It gives nearly every input one class, so it probably lacks its normalisation "
            "(--mean and --std) or its weights (--weights), or expects another --range"
        )
    elif shifts and classes > 2:
        cause = (
            f"Its answers are the labels {shifts[0]:+}, so the labels are probably shifted by one"
        )
    elif best.sum() > 0.6 * len(labels) and len(labels) >= 3 * len(labels.unique()):
        cause = (
            "It answers consistently, so its classes are probably in another order: give --classes "
            "a file with each name on a line, in the model's order"
        )
    else:
        cause = (
            "Check that the labels belong to the inputs, that the weights are loaded (--weights), "
            "and the normalisation (--mean and --std)"
        )
    return (
        f"Clean accuracy is {accuracy:.1%}, below or near chance for {classes:,} classes. {cause}."
    )


def one_answer(labels: Tensor, predictions: Tensor, labelled: bool) -> str | None:
    """A doubt if the model gives every input the same class, which is robust and useless."""
    varied = len(labels.unique()) > 1 or not labelled
    if len(labels) < _FEWEST or not varied or len(predictions.unique(dim=0)) > 1:
        return None
    return (
        "The model gives every input the same answer; check its weights and normalisation, and "
        "that a single output is a logit or a probability."
    )
