import pytest
import torch
from small_models import Wrapped
from torch import nn
from truth import linear_problem, worst_margins

import feint
from feint.models.readout import Readout, find_readout

MODEL, X, Y = linear_problem(4, (30,), 120, seed=0)
ROBUST = worst_margins(MODEL, X, Y, 0.03, "linf") > 0


@pytest.mark.parametrize(
    "after",
    [
        nn.Sigmoid(),
        nn.Softmax(1),
        nn.LogSoftmax(1),
        torch.exp,
        lambda z: (z / 4).tanh(),
        lambda z: (1e4 * z).softmax(1),
        lambda z: (1e4 * z).softmax(-1).log(),
        lambda z: 100 * z.softmax(1),
        lambda z: nn.functional.one_hot(z.argmax(1), 4).float(),
    ],
)
def test_a_squashed_output_changes_nothing(after):
    result = feint.audit(Wrapped(MODEL, after=after), (X, Y), eps=0.03)
    assert torch.equal(result.robust, ROBUST) and result.verdict == "measured"


def test_one_member_of_an_ensemble_is_not_taken_for_the_whole():
    other, _, _ = linear_problem(4, (30,), 1, seed=1)

    class Ensemble(nn.Module):
        def forward(self, x):
            return (other(x / 50 + 0.49).softmax(1) + (20 * MODEL(x)).softmax(1)) / 2

    assert find_readout(Ensemble(), X[:4]) == Readout(log=True)


def test_a_gradient_that_is_undefined_on_the_bound():
    result = feint.audit(Wrapped(MODEL, lambda x: x.sqrt() ** 2), (X, Y), eps=0.03)
    assert torch.equal(result.robust, ROBUST)
