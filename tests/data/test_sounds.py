"""Sound files."""

import numpy as np
import pytest

from feint import FeintError
from feint.data.readers.sounds import decoded

soundfile = pytest.importorskip("soundfile")
TONE = np.sin(np.arange(3200) / 9) / 2


@pytest.mark.parametrize("codec", ["PCM_16", "FLOAT", "ULAW", "GSM610", "G721_32"])
def test_every_codec_gives_the_same_clip(codec, tmp_path):
    soundfile.write(tmp_path / "a.wav", TONE, 8000, codec)
    samples, rate = decoded(tmp_path / "a.wav")
    assert rate == 8000 and np.abs(samples[: len(TONE)] - TONE).mean() < 0.05


def test_floats_on_the_scale_of_integers_are_not_clipped(tmp_path):
    soundfile.write(tmp_path / "a.wav", TONE * 32768, 8000, "FLOAT")
    with pytest.raises(FeintError, match="as large as 1638"):
        decoded(tmp_path / "a.wav")
