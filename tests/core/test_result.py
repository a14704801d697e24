import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from feint.core.result import interval


@given(total=st.integers(1, 10**6), share=st.floats(0, 1))
def test_interval_is_wilsons(total, share):
    count = round(share * total)
    wilson = binomtest(count, total).proportion_ci(method="wilson")
    assert interval(count, total) == pytest.approx(tuple(wilson), abs=1e-12)
