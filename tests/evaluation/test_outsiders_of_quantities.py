"""An attacker who cannot see into a model of quantities."""

import pytest
import torch
from torch import nn

import feint

MODEL, X = nn.Linear(4, 1), 0.2 + 0.6 * torch.rand(10, 4, generator=torch.Generator())
MODEL.weight.data = torch.tensor([[1.0, -1.0, 0.5, -0.5]])  # it moves by up to 3 times the radius


@pytest.mark.parametrize(("tolerance", "robust"), [(0.25, 0), (0.35, 1)])
def test_answers_alone_find_what_the_closed_form_allows(tolerance, robust):
    given = {"task": "measure", "tolerance": tolerance, "knowledge": "labels", "queries": 200}
    assert feint.audit(MODEL, X, eps=0.1, **given).robust_accuracy == robust


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"knowledge": "labels", "norm": "l1"}, "^--knowledge labels .* or another --knowledge"),
        ({"knowledge": "transfer"}, "^--knowledge transfer .* give a --surrogate"),
    ],
)
def test_a_refusal_is_in_the_words_of_the_options_given(given, message):
    with pytest.raises(feint.FeintError, match=message):
        feint.audit(MODEL, X, eps=0.1, task="measure", tolerance=0.1, **given)
