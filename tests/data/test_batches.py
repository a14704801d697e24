"""Batches that are dicts, for a model of one input."""

import pytest
import torch
from torch.utils.data import DataLoader
from truth import linear_problem, worst_margins

import feint

MODEL, X, Y = linear_problem(3, (3, 4, 4), 24, seed=0)
ROBUST = (worst_margins(MODEL, X, Y, 0.02, "linf") > 0).tolist()


def items(**columns):
    return [{name: column[at] for name, column in columns.items()} for at in range(len(X))]


def audit(data, model=MODEL, **more):
    return feint.audit(model, data, eps=0.02, skip=["tampering"], **more)


@pytest.mark.parametrize(
    ("data", "more"),
    [
        (items(image=X, label=Y, index=range(24), path=["a.png"] * 24), {}),
        (DataLoader(items(pixel_values=X, labels=Y), 5, shuffle=True), {}),
        (items(scan=X, target=Y), {}),
        (items(scan=X, thumbnail=X[:, 0], grade=Y), {"perturb": "scan", "label": "grade"}),
        (items(image=X), {"label": "none"}),
        ({"img": X.numpy(), "y": Y.numpy(), "weight": torch.ones(24)}, {}),
        ([(x, {"label": y, "area": 3}) for x, y in zip(X, Y, strict=True)], {}),
    ],
)
def test_the_input_and_the_labels_are_found(data, more):
    result = audit(data, **more)
    assert result.robust.tolist() == ROBUST
    assert result.labelled == (more.get("label") != "none")


def test_the_models_own_name_for_its_input_comes_first():
    def model(scan, labels=None):
        assert labels is None
        return MODEL(scan)

    assert audit(items(image=X * 0, scan=X, labels=Y), model).robust.tolist() == ROBUST


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (items(scan=X, thumbnail=X, label=Y), "say which with --perturb"),
        (items(image=X, grade=Y), "which holds the labels"),
        (items(image=X, label=Y, target=Y), "which holds the labels"),
        (items(image=X, label=["cat"] * 24), "not numbers"),
    ],
)
def test_what_is_ambiguous_is_asked(data, words):
    with pytest.raises(feint.FeintError, match=words):
        audit(data)
