import math

import numpy as np
import pytest

from feint import FeintError, theory


def on_sphere(count, n):
    points = np.random.default_rng(0).normal(size=(count, n))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def inseparable(points, delta):
    gaps = points @ points.T - (points**2).sum(1)
    return (gaps >= delta)[~np.eye(len(points), dtype=bool)].mean()


@pytest.mark.parametrize("n", [2, 3, 5])
def test_a_uniform_ball_has_its_own_dimension(n):
    # Dropping two coordinates of a uniform sphere leaves a uniform ball.
    ball = on_sphere(1500, n + 2)[:, :n]
    assert theory.intrinsic_dimension(inseparable(ball, 0)) == pytest.approx(n, abs=0.2)


@pytest.mark.parametrize("theta", [0.005, 0.1, 0.6])
def test_the_threshold_is_that_of_opposite_edges_of_the_cap(theta):
    angle = math.acos(1 - theta)
    x, y = (np.array([math.cos(angle), side * math.sin(angle)]) for side in (1, -1))
    assert theory.separation_threshold(theta) == pytest.approx((x - y) @ y)


@pytest.mark.parametrize("theta", [0.02, 0.1, 0.3])
def test_on_a_sphere_the_bound_has_archimedes_closed_form_and_holds(theta):
    # A cap of height h holds h / 2 of an ordinary sphere.
    share = inseparable(on_sphere(1500, 3), theory.separation_threshold(theta))
    bound = theory.false_positive_bound(theory.intrinsic_dimension(share))
    assert bound == pytest.approx(math.sqrt(1 - (1 - theta) ** 2), rel=0.02)
    assert theta / 2 < bound


def test_one_tight_cluster_meets_the_bound():
    points = on_sphere(1000, 50)
    points[:300] = points[0]
    share = inseparable(points, theory.separation_threshold(0.005))
    bound = theory.false_positive_bound(theory.intrinsic_dimension(share))
    assert bound == pytest.approx(0.3, abs=0.001)


def test_the_ends_of_the_range():
    assert theory.false_positive_bound(theory.intrinsic_dimension(0)) == 0
    assert theory.false_positive_bound(theory.intrinsic_dimension(1)) == 1
    for function in (theory.separation_threshold, theory.intrinsic_dimension):
        with pytest.raises(FeintError, match="cannot be used"):
            function(1.5)
    with pytest.raises(FeintError, match="cannot be used"):
        theory.false_positive_bound(math.nan)
