"""When a comparison fails, passes or cannot tell."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from truth import linear_problem

import feint
from feint.evaluation import paired_test
from feint.evaluation.paired_test import mcnemar, real_losses


def flips(generator, loss, inputs=400, radii=12):
    """Two models' curves on the same inputs. The second one's distances are less by `loss`."""
    shared = generator.normal(size=inputs)
    old, new = (shared + generator.normal(0, 0.7, inputs) - less for less in (0, loss))
    along = np.linspace(-1.5, 1.5, radii)
    return (new[:, None] > along).astype(np.int8) - (old[:, None] > along)


def rates(loss, runs):
    """How often a loss is seen: by each radius on its own, by Bonferroni's bound, and by Feint."""
    generator, seen = np.random.default_rng(0), []
    for _ in range(runs):
        one = flips(generator, loss)
        least = mcnemar((one < 0).sum(0), (one > 0).sum(0)).min()
        seen.append([least < 0.025, least < 0.025 / one.shape[1], any(real_losses(one))])
    return np.mean(seen, 0)


@pytest.fixture
def fewer_swaps(monkeypatch):
    monkeypatch.setattr(paired_test, "_SWAPS", 500)


def test_equal_models_seldom_regress_anywhere_on_a_curve(fewer_swaps):
    alone, bonferroni, ours = rates(0, 1500)
    assert alone > 0.12 and bonferroni < ours < 0.025 + 2 * (0.025 / 1500) ** 0.5


def test_a_real_loss_is_seen_more_often_than_by_bonferroni(fewer_swaps):
    _, bonferroni, ours = rates(0.15, 150)
    assert ours > max(0.5, bonferroni + 0.03)


@pytest.mark.parametrize("copies", [1, 5])
def test_one_measure_is_mcnemars_however_often_it_is_repeated(copies):
    for lost in range(16):
        column = np.array([-1] * lost + [1] * 3 + [0] * 9, np.int8)
        real = binomtest(lost, lost + 3, alternative="greater").pvalue < 0.025
        assert real_losses(np.stack([column] * copies + [0 * column], 1)) == [real] * copies + [0]


@cache
def audited():
    model, x, y = linear_problem(3, (1, 5, 5), 60, seed=0)
    return feint.audit(model, (x, y), eps=0.01, skip=["tampering"])


def with_states(robust, unsettled=0, **more):
    at = torch.arange(60)
    return replace(audited(), robust=at < robust, unsettled=at < unsettled, proved=at < 0, **more)


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ({"robust": 40, "unsettled": 2, "doubts": ["Two are unsettled."]}, "pass"),
        ({"robust": 40, "unsettled": 20}, "inconclusive"),
        ({"robust": 37, "unsettled": 4}, "inconclusive"),
        ({"robust": 20, "unsettled": 20}, "fail"),
        ({"robust": 40, "constant": True, "doubts": ["It is constant."]}, "inconclusive"),
        ({"robust": 40, "format": 1, "doubts": ["The scores are flat."]}, "inconclusive"),
    ],
)
def test_a_pass_must_hold_if_every_unsettled_input_is_lost(new, verdict):
    assert feint.compare(with_states(40), with_states(**new)).verdict == verdict
