import pytest

from feint import FeintError
from feint.core.options import percent, radius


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
