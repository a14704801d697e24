"""Every method's state is declared, and loses its rows with the batch."""

from dataclasses import fields

import pytest
import torch
from truth import linear_problem

import feint
from feint.search.batch import Batch

SETTINGS = {
    "carlini_wagner": {"steps": 20, "searches": 1, "constant": 3, "step_size": 0.2},
    "square": {"queries": 60},
    "audit": {"skip": ["tampering"]},
}


@pytest.mark.parametrize(
    "name", ["pgd", "mifgsm", "apgd", "ddn", "fmn", "sigma_zero", "jsma", "deepfool", *SETTINGS]
)
def test_state_keeps_in_step_with_the_batch(name, monkeypatch):
    keep, sizes = Batch.keep, []

    def checked(batch, kept):
        keep(batch, kept)
        sizes.append(len(kept))
        for state in batch._states:
            assert vars(state).keys() <= {field.name for field in fields(state)}
            assert all(len(value) == len(kept) for value in vars(state).values())

    monkeypatch.setattr(Batch, "keep", checked)
    linear, x, _ = linear_problem(4, (12,), 24, seed=0)
    model = torch.nn.Sequential(torch.nn.Tanh(), linear)
    y, settings = model(x).argmax(1), SETTINGS.get(name, {})
    if name == "audit":
        feint.audit(model, (x, y), eps=0.05, **settings)
    else:
        eps = 2 if name in ("sigma_zero", "jsma") else 0.1
        feint.attacks.METHODS[name](model, x, y, eps, early_stop=True, **settings)
    assert sizes
