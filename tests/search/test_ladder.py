"""The ladder spends where gains are to be had, and says how much it may have left."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import poisson
from small_models import bent
from torch import nn
from truth import linear_problem, worst_margins

import feint
from feint.evaluation.report import summary as report
from feint.search import schedule
from feint.stats import at_most


def audit(model, data, **options):
    return feint.audit(model, data, skip=["tampering"], **options)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.floats(0, 3000))
def test_the_estimate_is_a_poisson_quantile(expected):
    assert at_most(expected) == poisson.ppf(0.9, expected) or expected == at_most(expected) == 0


def test_nothing_is_left_and_little_is_spent_where_one_step_is_exact():
    model, x, y = linear_problem(10, (40,), 400, seed=0)
    result = audit(bent(model), (x, y), eps=0.01)
    assert torch.equal(result.robust, worst_margins(model, x, y, 0.01, "linf") > 0)
    assert result.remaining == 0 and result.cost.passes < 40 * len(x)
    assert ("A longer search", "should break no more") in report.sections(result)[0].lines


class Valley(nn.Module):
    """The last class is far, and wins only near a point that lies inside the threat."""

    def __init__(self, linear, centres, eps):
        super().__init__()
        self.linear, self.centres, self.eps = linear, centres, eps

    def forward(self, x):
        away = ((x[:, None] - self.centres) / self.eps).square().mean(2)
        scores = self.linear(x)
        far = scores.amax(1, keepdim=True) - 4 + 4.4 / (1 + 8 * away).amin(1, keepdim=True)
        return torch.cat([scores, far], 1)


def test_a_far_class_that_gives_way_only_to_a_longer_descent_is_found():
    model, x, y = linear_problem(4, (40,), 200, seed=0)
    truth = worst_margins(model, x, y, 0.01, "linf") > 0
    hidden = truth.nonzero()[::12, 0]
    signs = torch.randn(len(hidden), 40, generator=torch.Generator().manual_seed(0)).sign()
    centres = (x[hidden] + 0.005 * signs).clamp(0, 1)
    result = audit(Valley(model, centres, 0.01), (x, y), eps=0.01)
    assert len(hidden) > 5 and torch.equal(result.robust, truth.index_fill(0, hidden, False))


@pytest.mark.parametrize("budget", [1, 230])
def test_inputs_are_unsettled_if_the_budget_ends_while_much_is_left(zoo, monkeypatch, budget):
    monkeypatch.setitem(
        schedule.EFFORTS, "standard", replace(schedule.EFFORTS["standard"], budget=budget)
    )
    model, data, eps = zoo("mnist_fast_fgsm", 400)
    result = audit(model, data, eps=eps)
    if budget == 1:
        assert result.verdict == "inconclusive" and "still gaining" in result.doubts[0]
        assert result.unsettled.sum() == result.remaining > 2
    else:
        assert result.verdict == "measured" and 0 < result.remaining <= 2
        assert "may break up to" in dict(report.sections(result)[0].lines)["A longer search"]


def test_one_method_has_no_estimate():
    model, x, y = linear_problem(3, (8,), 20, seed=0)
    assert audit(model, (x, y), eps=0.01, method="pgd").remaining is None
