import numpy as np
import pytest
import torch
from torch import nn

import feint
from feint import FeintError
from feint.parsing import numbers, percent, radius, several


@pytest.mark.parametrize(
    ("text", "value"), [("8/255", 8 / 255), (" 8 / 255 ", 8 / 255), ("0.03", 0.03), (0, 0)]
)
def test_radius(text, value):
    assert radius(text) == value


@pytest.mark.parametrize("text", ["-1/255", "8/0", "nan", "inf", "", "0,03", "1/2/3", None, -0.1])
def test_bad_radius(text):
    with pytest.raises(FeintError, match="--eps"):
        radius(text)


@pytest.mark.parametrize(("text", "value"), [(80, 80), ("80%", 80), ("0.8%", 0.8), ("0", 0)])
def test_percent(text, value):
    assert percent(text) == value


@pytest.mark.parametrize("text", [0.8, "0.8", 1, "101", "-3", "nan", "most"])
def test_bad_percent(text):
    with pytest.raises(FeintError, match="--fail-under"):
        percent(text)


X = torch.rand(8, 3, 4, 4, generator=torch.Generator().manual_seed(0))
MODEL, Y = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), X.mean((2, 3)).argmax(1)
CALLS = {
    "audit": lambda **options: feint.audit(MODEL, (X, Y), **{"eps": 0.1, **options}),
    "attack": lambda **options: feint.attacks.pgd(MODEL, X, Y, **{"eps": 0.1, **options}),
    "harden": lambda **options: feint.harden(MODEL, (X, Y), **{"eps": 0.1, **options}),
    "patch": lambda **options: feint.patch(MODEL, (X, Y), **options),
}


@pytest.mark.parametrize("call", ["attack", "harden"])
@pytest.mark.parametrize("eps", [X[0] / 9, np.full((3, 1, 1), 0.1), [[[0.1]], [[0.2]], [[0.3]]]])
def test_radii_for_channels_or_values_are_refused(call, eps):
    with pytest.raises(FeintError, match="only an audit takes a radius for each channel or value"):
        CALLS[call](eps=eps)


def test_only_a_flat_list_or_an_array_unlike_an_input_is_a_curve():
    data, radii = (X.mean((2, 3)), Y), [0.01, 0.02, 0.03]
    assert several(np.array(radii)) == radii == feint.audit(nn.Identity(), data, eps=radii).radii
    assert feint.audit(nn.Identity(), data, eps=np.array(radii)).threat.limits.tolist() == radii


@pytest.mark.parametrize("call", ["attack", "harden", "patch"])
@pytest.mark.parametrize(
    "ends", [(torch.zeros(3), torch.ones(3)), ([0, 0, 0], 1), (0, X[0].numpy())]
)
def test_ranges_for_channels_or_values_are_refused(call, ends):
    with pytest.raises(FeintError, match="only an audit takes a range for each channel or value"):
        CALLS[call](input_range=ends)


@pytest.mark.parametrize("form", [np.array, torch.tensor, lambda v: torch.tensor(v).view(-1, 1, 1)])
def test_mean_std_and_range_as_arrays(form):
    mean, std = [0.5, 0.25, 0.375], [0.5, 1.0, 0.75]
    result = CALLS["audit"](mean=form(mean), std=form(std), input_range=form([0.0, 1.0]))
    scores = (X.mean((2, 3)) - torch.tensor(mean)) / torch.tensor(std)
    assert result.predictions.tolist() == scores.argmax(1).tolist()
    assert numbers("--std", torch.tensor(0.5)) == numbers("--std", np.array(0.5)) == [0.5]
