"""The search over parameters, on models that read a change off the picture and so have a known
worst case, and on a network beside a grid that torchvision makes."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.transforms.v2 import functional as pictures

from feint.engine.runtime import setup
from feint.goals import Untargeted
from feint.models.model import Model
from feint.search import changes as searching
from feint.search.changes import fineness, search_changes
from feint.search.lattice import Lattice
from feint.search.schedule import EFFORTS
from feint.search.state import AttackState
from feint.threats.lp import Linf
from feint.threats.transforms import Changes

SIDE = 32
AXIS = torch.arange(SIDE) - (SIDE - 1) / 2


def blob(across, down):
    return (-((AXIS - across) ** 2 + (AXIS[:, None] - down) ** 2) / 4).exp()


#: Two spots whose places give the rotation and the shift away.
SPOTS = torch.stack([blob(-6, 0), blob(6, 0), torch.zeros(SIDE, SIDE)])[None]


class ReadsPose(nn.Module):
    """Its margin is any function of the degrees, and the pixels to the right and down."""

    def __init__(self, margin):
        super().__init__()
        self.margin = margin

    def forward(self, x):
        weights = x[:, :2] / x[:, :2].sum((2, 3), keepdim=True)
        across, down = weights.sum(2) @ AXIS, weights.sum(3) @ AXIS
        angle = torch.atan2(-down.diff(), across.diff())[:, 0].rad2deg()
        margin = self.margin(angle, across.mean(1), down.mean(1))
        return torch.stack([margin, torch.zeros_like(margin)], 1)


def search(module, limits, x=SPOTS, y=None, effort="standard"):
    y = torch.zeros(len(x), dtype=torch.long) if y is None else y
    runtime = setup(Model(module, torch.device("cpu"), torch.float32), Untargeted(), x, None)
    state = AttackState(runtime, Linf(0.0), x, y, 0)
    found = search_changes(state, Changes.of(limits), torch.arange(len(x)), EFFORTS[effort])
    state.conclude(found.doubts)
    return state, found


def bowl(centre, depth):
    def margin(angle, right, down):
        away = torch.stack([angle / 3, right, down], 1) - torch.tensor(centre) / torch.tensor(
            [3, 1, 1]
        )
        return away.square().sum(1) - depth

    return ReadsPose(margin)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(8, 29), st.floats(-3, 3), st.floats(-3, 3))
def test_a_small_hole_between_the_coarse_points_is_found(angle, right, down):
    state, found = search(bowl([angle, right, down], 0.1), {"rotate": 30, "shift": 3})
    assert not state.alive.any()
    assert found.parameters[0].tolist() == pytest.approx([angle, right, down], abs=1)
    rebuilt = Changes.of({"rotate": 30, "shift": 3}).apply(SPOTS, found.parameters)
    assert torch.equal(rebuilt, state.points)


def test_a_hole_outside_the_limits_is_withstood_for_a_fifth_of_the_grid():
    state, found = search(bowl([45.0, 0.0, 0.0], 1), {"rotate": 30, "shift": 3})
    assert state.withstood.all() and state.runtime.model.cost.forward < 775 / 5
    assert found.parameters[0].tolist() == [30, 0, 0] == found.closest[0, 0].tolist()


def test_scores_that_give_no_hint_get_a_denser_lattice():
    def margin(angle, right, down):
        inside = ((angle - 11).abs() < 1.3) & ((right - 1.5).abs() < 0.5) & (down.abs() < 0.5)
        return 1 - 2 * inside.float()

    assert not search(ReadsPose(margin), {"rotate": 30, "shift": 3})[0].alive.any()


def test_one_parameter_is_covered_finely_whatever_the_scores():
    model = ReadsPose(lambda angle, *_: torch.where((angle - 7.4).abs() < 0.35, -1, 5 + angle / 9))
    assert not search(model, {"rotate": 10})[0].alive.any()


def test_no_answer_counts_as_a_wrong_one():
    model = ReadsPose(lambda angle, *_: torch.where(angle > 9, torch.nan, 1.0))
    assert not search(model, {"rotate": 10})[0].alive.any()


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"rotate": 5, "shift": 1, "scale": 0.1}, "parameters"),
        ({"rotate": 180, "shift": 9}, "coarse"),
    ],
)
def test_what_cannot_be_covered_is_unsettled(limits, cause):
    state, _ = search(ReadsPose(lambda angle, *_: 999 + angle), limits, effort="quick")
    assert state.unsettled.all() and list(state.causes) == [cause]


def test_many_parameters_are_still_searched():
    state, _ = search(bowl([13.0, 1.0, -2.0], 0.3), {"rotate": 20, "shift": 3, "scale": 0.1})
    assert not state.alive.any()


def test_a_margin_that_stays_near_zero_uses_up_the_trials_and_is_unsettled():
    model = ReadsPose(lambda a, right, down: 1.001 + (7 * a + 11 * right + 13 * down).sin())
    state, _ = search(model, {"rotate": 30, "shift": 3})
    assert list(state.causes) == ["gaining"]
    assert state.runtime.model.cost.forward < EFFORTS["standard"].trials + 200


def test_a_network_is_left_no_more_robust_than_by_the_grid(monkeypatch):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 4, 5, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 36, 2)).eval()
    x = nn.functional.interpolate(torch.rand(60, 1, 4, 4), size=16, mode="bilinear")
    with torch.no_grad():
        net[3].bias[0] -= net(x).diff().neg().quantile(0.1)
        y = net(x).argmax(1)
        left, shifts = torch.ones(60, dtype=torch.bool), [-1, -0.5, 0, 0.5, 1]
        for angle, *shift in itertools.product(range(-10, 11, 2), shifts, shifts):
            moved = pictures.affine(x, angle, shift, 1, 0, pictures.InterpolationMode.BILINEAR)
            left &= net(moved).argmax(1) == y
    alive = search(net, {"rotate": 10, "shift": 1}, x, y)[0].alive
    assert 5 < left.sum() < 55 and not (alive & ~left).any()
    monkeypatch.setattr(searching, "_HELD", 6000)
    assert search(net, {"rotate": 10, "shift": 1}, x, y)[0].alive.equal(alive)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(0, 9), st.floats(0, 9), st.floats(0.1, 2), st.integers(1, 20))
def test_halving_ends_with_every_value_and_keeps_both_limits(below, above, step, spacing):
    ends = (torch.tensor([one], dtype=torch.float64) for one in (-below, 0, above, step))
    lattice = Lattice.of(*ends, torch.tensor([spacing * step], dtype=torch.float64))
    for one in (lattice, finest := lattice.filled(10**6)):
        values = one.parameters(torch.arange(one.size))[:, 0].tolist()
        assert [values[0], values[-1]] == pytest.approx([-below, above], abs=1e-5) and 0 in values
    assert finest.spacing[0] <= step + 1e-9


def test_the_fineness_is_in_units_that_people_know():
    text = fineness(Changes.of({"rotate": 30, "shift": 3}), (1, 28, 28), EFFORTS["standard"])
    assert "8° (rotate) and 3 pixels (shift)" in text and "0.25 pixels" in text
