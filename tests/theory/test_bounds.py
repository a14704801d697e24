import json
import math

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feint import FeintError, theory

NAMES = {"P_A": "prior", "C": "c", "r_A": "radius", "N": "samples", "M": "m", "norm_x": "norm"}
CHECKS = {
    "theorem1": {"bound": theory.adversarial_bound},
    "remark2": {"bound": theory.adversarial_bound},
    "theorem1_exponential": {"bound": lambda **k: theory.adversarial_bound(**k, exponential=True)},
    "remark1": {
        "threshold": theory.adversarial_threshold,
        "smallest_integer_n": theory.adversarial_dimension,
    },
    "theorem2": {
        "success_bound": theory.stealth_bound,
        "log10_failure_unclamped": theory.log10_stealth_failure,
        "vacuous": lambda **k: theory.stealth_vacuity(**k) is not None,
    },
    "exact_ball_per_point": {"log10_p": theory.log10_ball_overlap},
    "exact_sphere_per_point": {"log10_p": theory.log10_sphere_overlap},
    "exact_ball_per_point_actual_relu_threshold": {
        "log10_p": lambda gamma, **k: theory.log10_ball_overlap(gamma=(1 + gamma) / 2, **k)
    },
}


@pytest.mark.parametrize("table", CHECKS)
def test_against_the_high_precision_reference(reference, table):
    for row in json.loads((reference / "theory_reference.json").read_text())[table]:
        arguments = {NAMES.get(key, key): value for key, value in row["in"].items()}
        for field, function in CHECKS[table].items():
            expected = float(row[field])
            # An error of 4e-10 in a base-10 logarithm is one of 1e-9 in the value.
            close = {"abs": 4e-10, "rel": 0} if field == "log10_p" else {"rel": 1e-9, "abs": 0}
            assert function(**arguments) == pytest.approx(expected, **close), row


@given(n=st.sampled_from([2, 7, 300, 900, 2500]), gamma=st.floats(0.05, 0.999))
def test_caps_against_mpmath(n, gamma):
    with mpmath.workdps(40):
        share = mpmath.betainc((n - 1) / 2, 0.5, 0, 1 - mpmath.mpf(gamma) ** 2, regularized=True)
        expected = float(mpmath.log10(share / 2))
    assert theory.log10_sphere_overlap(n, gamma) == pytest.approx(expected, abs=4e-10)


@given(n=st.integers(1, 10**6), m=st.integers(1, 10**9), gamma=st.floats(0.01, 0.999))
def test_the_sharper_forms_are_sharper(n, m, gamma):
    paper, exact, relu, both = (
        theory.log10_stealth_failure(n, m, gamma, relu=r, exact=e) for r in (0, 1) for e in (0, 1)
    )
    assert (
        math.isfinite(both) and both <= min(exact, relu) + 1e-9 and max(exact, relu) <= paper + 1e-9
    )


@given(p=st.floats(0.01, 0.999), gamma=st.floats(0.55, 0.99), m=st.integers(1, 10**6))
def test_stealth_inverses(p, gamma, m):
    n = theory.stealth_dimension(m, gamma, p)
    assert n == max(1, math.ceil(math.log(m / (1 - p)) / math.log(2 * gamma)))
    assert theory.stealth_validation_size(n, gamma, p) == math.floor((1 - p) * (2 * gamma) ** n)


def test_adversarial_inverses():
    ball = {"eps": 0.01, "radius": 0.5, "nu": 0.9, "c": 2, "prior": 0.1}
    # 0.1 (0.9 - 2 * 0.98^n) >= 0.08 from n = ln 0.05 / ln 0.98 = 148.3
    assert theory.adversarial_dimension(**ball, probability=0.08) == 149
    # 1 - (1 - 0.0634761)^N >= 0.99 from N = 70.2
    assert theory.adversarial_samples(100, **ball, probability=0.99) == 71
    with pytest.raises(FeintError, match=r"only approaches 0\.09"):
        theory.adversarial_dimension(**ball, probability=0.5)
    assert "at least 40" in theory.adversarial_vacuity(39, 0.01, 0.5, 0.9, 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda: theory.stealth_bound(0, 1, 0.9),
        lambda: theory.stealth_bound(5, 1, 1.0),
        lambda: theory.stealth_bound(5, math.nan, 0.9),
        lambda: theory.stealth_dimension(10, 0.5, 0.9),
        lambda: theory.adversarial_bound(5, 0.6, 0.5),
        lambda: theory.adversarial_bound(5, 0.1, 0.5, nu=0.9, c=0.5),
    ],
)
def test_outside_the_assumptions(call):
    with pytest.raises(FeintError):
        call()


def ball(rng, count, n, surface=False):
    points = rng.normal(size=(*np.atleast_1d(count), n))
    points /= np.linalg.norm(points, axis=-1, keepdims=True)
    return points if surface else points * rng.random((count, 1)) ** (1 / n)


@pytest.mark.parametrize("n", [1, 3, 8])
def test_the_simulations_agree_with_whole_vectors(n):
    rng = np.random.default_rng(0)
    x, validation = ball(rng, 20_000, n), ball(rng, (20_000, 5), n, surface=True)
    silent = np.einsum("tn,tmn->tm", x, validation) < 0.8 * (x * x).sum(1, keepdims=True)
    assert theory.simulate_stealth(n, 5, 0.8) == pytest.approx(silent.all(1).mean(), abs=0.015)
    assert 10 ** theory.log10_ball_overlap(n, 0.8) == pytest.approx(1 - silent.mean(), abs=0.01)
    noisy = np.linalg.norm(x + 0.1 * validation[:, 0], axis=1) > 1
    assert theory.simulate_adversarial(n, 0.1, 1).noise == pytest.approx(noisy.mean(), abs=0.01)


@pytest.mark.parametrize("n", [30, 100, 10**6])
def test_theorem_1_is_tight(n):
    given = n, 0.01, 0.5, 0.9, 2, 0.5
    assert theory.simulate_adversarial(*given).crafted == pytest.approx(
        theory.adversarial_bound(*given), abs=0.006
    )
