from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import feint
from feint import FeintError
from feint.threats.lp import L2, Linf, make_threat, norms
from feint.threats.tabular import Columns
from feint.threats.threat import THREATS, per_row

ORDER = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}


@st.composite
def cases(draw, norm):
    """A threat, inputs with values on its bounds, and points that are mostly outside it."""
    low, high = draw(st.sampled_from([(0, 1), (-1, 1), (0, 255), (-0.4242, 2.8215), (0.1, 0.9)]))
    eps = draw(st.integers(0, 5)) if "l0" in norm else draw(st.floats(0, 0.9)) * (high - low)
    threat, ranks = make_threat(norm, eps, (low, high)), (3, 3) if "pixel" in norm else (1, 4)
    shape = (4, *draw(st.lists(st.integers(1, 4), min_size=ranks[0], max_size=ranks[1])))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    if draw(st.booleans()):
        mask = torch.rand(shape[1:], generator=generator) < 0.6
        mask.view(-1)[0] = True
        threat = replace(threat, mask=mask)
    x = (low + (high - low) * (1.4 * torch.rand(shape, generator=generator) - 0.2)).clamp(low, high)
    scale = draw(st.sampled_from([0, 1e-3, 0.3, 30])) * (high - low)
    return threat, x, x + scale * torch.randn(shape, generator=generator), generator


def allowed(threat, x, points):
    change = points.double() - x.double()
    units = (change.abs().sum(1) if threat.name == "l0-pixel" else change).flatten(1).numpy()
    small = np.linalg.norm(units, ORDER.get(threat.name, 0), axis=1) <= threat.eps
    if threat.mask is not None:
        small &= ~change[:, ~threat.mask].numpy().any(1)
    values = points.double().flatten(1).numpy()
    return small & (values.min(1) >= threat.low) & (values.max(1) <= threat.high)


@pytest.mark.parametrize("norm", norms())
class TestEveryThreat:
    @given(data=st.data())
    def test_settled_points_are_strictly_allowed(self, norm, data):
        threat, x, points, generator = data.draw(cases(norm))
        for candidate in (threat.projection(x)(points), threat.sample(x, generator)):
            settled = threat.round_inside(x, candidate)
            assert allowed(threat, x, settled).all()
            assert threat.contains(x, settled).all()
            torch.testing.assert_close(settled, candidate, rtol=0, atol=1e-5 * threat.high)

    @given(data=st.data())
    def test_contains_agrees_with_numpy(self, norm, data):
        threat, x, points, _ = data.draw(cases(norm))
        assert threat.contains(x, points).tolist() == allowed(threat, x, points).tolist()

    @given(data=st.data())
    def test_projection_keeps_allowed_points(self, norm, data):
        threat, x, _, generator = data.draw(cases(norm))
        inside = threat.sample(x, generator)
        projected = threat.projection(x)(inside.clone())
        torch.testing.assert_close(projected, inside, rtol=0, atol=1e-5 * threat.high)

    def test_no_gradient_is_no_step(self, norm):
        assert not make_threat(norm, 0.1).steepest(torch.zeros(2, 3)).any()

    def test_nan_is_outside(self, norm):
        x = torch.full((1, 1, 1, 2), 0.5)
        assert not make_threat(norm, 0.1).contains(x, torch.tensor([[[[0.5, torch.nan]]]]))


@pytest.mark.parametrize("seed", range(5))
def test_l1_projection_is_the_nearest_allowed_point(seed):
    rng = np.random.default_rng(seed)
    x, change = rng.random(12), rng.normal(0, 1, 12)
    amounts = minimize(
        lambda a: ((a - abs(change)) ** 2).sum(),
        np.zeros(12),
        bounds=[(0, room) for room in np.where(change > 0, 1 - x, x)],
        constraints={"type": "ineq", "fun": lambda a: 1.5 - a.sum()},
        tol=1e-12,
    ).x
    projected = make_threat("l1", 1.5).projection(torch.tensor(x)[None])(
        torch.tensor(x + change)[None]
    )
    np.testing.assert_allclose(projected[0], x + np.sign(change) * amounts, atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_l2_projection_is_the_nearest_allowed_point(seed):
    rng = np.random.default_rng(seed)
    x, point = rng.random(12), rng.normal(0.5, 1, 12)
    nearest = minimize(
        lambda p: ((p - point) ** 2).sum(),
        x,
        bounds=[(0, 1)] * 12,
        constraints={"type": "ineq", "fun": lambda p: 0.8**2 - ((p - x) ** 2).sum()},
        tol=1e-12,
    ).x
    projected = L2(0.8).projection(torch.tensor(x)[None])(torch.tensor(point)[None])
    np.testing.assert_allclose(projected[0], nearest, atol=1e-4)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 1), ("linf", 8), ("l2", 128)])
def test_a_radius_that_covers_everything_is_refused(norm, eps):
    with pytest.raises(FeintError, match=f"--eps {eps}/255"):
        make_threat(norm, eps).check_radius((3, 32, 32))


def test_the_threat_in_words():
    assert "8/255" in make_threat("linf", 8 / 255).describe()
    assert "0.03 " in make_threat("Linf", 0.03).describe()
    assert "0.2 " in make_threat("linf", 0.2).describe()


def test_l2_keeps_points_that_lie_on_the_sphere():
    threat, x = L2(0.05), 0.1 + 0.8 * torch.rand(20_000, 2)
    on_sphere = x + 0.05 * torch.nn.functional.normalize(torch.randn(20_000, 2))
    torch.testing.assert_close(threat.projection(x)(on_sphere.clone()), on_sphere)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@given(data=st.data(), scale=st.sampled_from([1e-30, 1, 1e30]))
def test_steepest_step_reaches_the_dual_norm(norm, data, scale):
    threat, x, _, generator = data.draw(cases(norm))
    gradient = torch.randn(x.shape, generator=generator)
    step = threat.steepest(gradient * scale)
    dual = np.linalg.norm(gradient.flatten(1), {"linf": 1, "l2": 2}[norm], axis=1)
    np.testing.assert_allclose((step * gradient).flatten(1).sum(1), dual, rtol=1e-4)
    np.testing.assert_allclose(threat.norm(step), 1, rtol=1e-5)


def test_a_subclass_with_another_projection_inherits_no_proof(monkeypatch):
    monkeypatch.setitem(THREATS, "half", None)  # so that it is gone after the test

    class Half(Linf):
        """It allows twice as much as L∞ does at the same radius."""

        name = "half"

        def norm(self, change):
            return super().norm(change) / 2

        def _nearest(self, x, radii):
            return super()._nearest(x, 1.999 * radii)

        def round_inside(self, x, points, radii=None):
            reach = 1.998 * per_row(self.radii(x, radii), x).to(x)
            return points.clamp(x - reach, x + reach)

    model = torch.nn.Linear(2, 2, bias=False)
    model.weight.data = torch.eye(2)
    data = torch.tensor([[0.65, 0.35]]), torch.tensor([0])  # fooled once each value moves by 0.15
    quick = {"eps": 0.1, "effort": "quick", "skip": ["tampering"]}
    assert feint.audit(model, data, **quick).robust_accuracy == 1
    assert feint.audit(model, data, norm="half", **quick).robust_accuracy == 0
    assert not (Half.closed_form or Half.box or Half.bounded_by_noise)


def test_a_name_is_taken_once_and_only_plain_norms_are_offered():
    with pytest.raises(FeintError, match="called l2 already"):
        type("Mine", (Linf,), {"name": "l2", "__module__": __name__})
    assert THREATS["l2"] is L2
    with pytest.raises(FeintError, match="derive from ThreatModel"):
        type("Turned", (Linf,), {"apply": lambda self, x, parameters: x.flip(-1)})
    with pytest.raises(FeintError, match="is unknown"):
        make_threat("columns", 0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("eps", [0.5, 0.7, 1.0])
def test_the_ends_of_a_box_are_the_last_numbers_inside_it(dtype, eps):
    x = torch.tensor([[1.0], [0.3], [-0.7], [1e-9], [41.2]], dtype=dtype)
    for threat in (Linf(eps, -99, 99), Columns(1.0, -99, 99, {"a": eps})):
        for side, end in zip((-1, 1), threat.ends(x), strict=True):
            beyond = end.nextafter(end + side)
            assert threat.contains(x, end).all() and not threat.contains(x, beyond).any()
            for start, last, out in torch.cat([x, end, beyond], 1).tolist():
                start = Fraction(start)
                assert abs(Fraction(last) - start) <= eps < abs(Fraction(out) - start)
