"""Each activation's interval and lines, against its values in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from feint.certify.activations import Curve, ReLU, WindowMax, gated
from feint.certify.lowering.nonlinear import _CURVES, _gelu

ACTIVATIONS = _CURVES | {
    "relu": ReLU(),
    "gelu": Curve(_gelu, ("none",)),
    "tanh gelu": Curve(_gelu, ("tanh",)),
    "elu": Curve(F.elu, (1.0,)),
    "steep elu": Curve(F.elu, (8.0,)),
    "falling elu": Curve(F.elu, (-2.0,)),
    "softplus": Curve(F.softplus),
    "gated erf": Curve(gated, (_CURVES["erf"], 0.7, 0.0, 1.0, 1.0)),
    "gated sigmoid": Curve(gated, (_CURVES["sigmoid"], -2.0, 5.0, 3.0, -1.0)),
    "gated ramp": Curve(gated, (_CURVES["hardsigmoid"], 1.0, -1.0, 1.0, 0.0)),
}
SEEDS, SCALES = st.integers(0, 2**31), st.sampled_from([0.01, 1, 4, 60, 1e4])
UNIT = 4 * torch.finfo(torch.float32).eps


def intervals(seed, scale, shape):
    """Wide ones, narrow ones and single points."""
    generator = torch.Generator().manual_seed(seed)
    middle, width, power = torch.randn(3, *shape, generator=generator)
    half = width.abs() * 10 ** -(2 * power.abs()) * (power < 1.5)
    return scale * (middle - half), scale * (middle + half), generator


@pytest.mark.parametrize("name", ACTIVATIONS)
@settings(max_examples=8)
@given(SEEDS, SCALES)
def test_lines_lie_on_their_sides(name, seed, scale):
    activation, (low, high, generator) = ACTIVATIONS[name], intervals(seed, scale, (40, 3))
    z = low.double().lerp(high.double(), torch.linspace(0, 1, 101).double().view(-1, 1, 1))
    values = activation(z)

    def beyond(side, slope, intercept):
        """With the room for rounding that `Bounds` leaves."""
        room = UNIT * (abs(slope) * z.abs().amax(0) + values.abs().amax(0))
        return (side * (values - slope * z - intercept) >= -room).all()

    least, most = activation.interval(low, high)
    assert beyond(1, 0, least) and beyond(-1, 0, most)
    lower, below, upper, above = activation.lines(low, high)
    assert beyond(1, lower, below) and beyond(-1, upper, above)
    family = activation.family(low, high)
    slopes = family.least.lerp(family.most, torch.rand(low.shape, generator=generator))
    coefficients = torch.randn(low.shape, generator=generator)
    line = family.line(slopes, coefficients)
    assert beyond(coefficients.sign(), line.slope, line.intercept)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_lines_meet_on_a_narrow_interval(name):
    low = torch.linspace(-6, 6, 50)
    lower, below, upper, above = ACTIVATIONS[name].lines(low, low + 0.01)
    assert ((upper - lower) * (low + 0.005) + above - below).max() < 1e-3


@given(SEEDS, SCALES, st.integers(1, 4))
def test_lines_enclose_the_largest_of_a_window(seed, scale, size):
    low, high, generator = intervals(seed, scale, (1, 2 * size * 5))
    pool = WindowMax(size, 5)
    z = low.lerp(high, torch.rand(200, low.shape[1], generator=generator).mul(2).round() / 2)
    lower, below, upper, above = pool.lines(low, high)
    largest, room = z.view(200, 2, size, 5).amax(2), 8 * UNIT * scale
    for side, values in [
        *zip((1, -1), (lower * z + below, upper * z + above), strict=True),
        *zip((1, -1), pool.interval(low, high), strict=True),
    ]:
        assert (side * (largest - values.view(-1, 2, size, 5).sum(2)) >= -room).all()
