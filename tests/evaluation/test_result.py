import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from feint.evaluation.result import COLUMNS, Result
from feint.stats import interval


@given(total=st.integers(1, 10**6), share=st.floats(0, 1))
def test_interval_is_wilsons(total, share):
    count = round(share * total)
    wilson = binomtest(count, total).proportion_ci(method="wilson")
    assert interval(count, total) == pytest.approx(tuple(wilson), abs=1e-12)


def result_of(states, command="audit", **more):
    """A result with one letter for each input: proved, withstood, unsettled, fooled or x, wrong."""

    def among(letters):
        return torch.tensor([state in letters for state in states])

    columns = dict.fromkeys(COLUMNS, among(""))
    columns |= {"clean": among("pwuf"), "robust": among("pwu")}
    columns |= {"proved": among("p"), "unsettled": among("u")}
    return Result(
        None,
        {"task": "classify"},
        **columns,
        examples={},
        cost=None,
        settings={"command": command},
        **{"search": {}, **more},
    )


@pytest.mark.parametrize(
    ("states", "given", "verdict"),
    [
        ("wwff", {"fail_under": 90, "cut_short": True}, "inconclusive"),
        ("wwff", {"fail_under": 90, "constant": True}, "inconclusive"),
        ("pufx", {"fail_under": 50.1}, "fail"),
        ("pufx", {"fail_under": 50}, "inconclusive"),
        ("pwux", {"fail_under": 50, "doubts": ["One is unsettled."]}, "pass"),
        ("u" + "w" * 199, {"doubts": ["One is unsettled."]}, "measured"),
        ("u" + "w" * 198, {}, "inconclusive"),
        ("uuff", {"command": "attack"}, "measured"),
        ("uuff", {"command": "attack", "fail_under": 51}, "fail"),
        ("uuff", {"command": "attack", "fail_under": 0}, "inconclusive"),
        ("wwff", {"command": "attack", "fail_under": 50, "format": 1}, "pass"),
        ("wwff", {"doubts": ["The scores are flat."], "format": 1}, "inconclusive"),
    ],
)
def test_the_verdict_is_earned(states, given, verdict):
    assert result_of(states, **given).verdict == verdict
