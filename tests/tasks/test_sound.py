"""Clips, the threats for sound, and recognisers."""

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import feint
from feint import FeintError
from feint.data.load import open_data
from feint.data.readers.images import InputSpec
from feint.data.readers.sounds import AudioSpec
from feint.data.shards import shards
from feint.threats.audio import Psychoacoustic, Rooms


def tone(hertz, seconds=0.25, rate=8000, level=0.3):
    return level * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


class Pitch(nn.Module):
    """Linear: the clip's correlation with each of two tones."""

    def forward(self, x):
        waves = torch.tensor(np.stack([tone(f, x.shape[1] / 8000, level=1) for f in (400, 800)]))
        return x @ waves.T.to(x) / x.shape[1] * 100


def read(path, **needs):
    source, _ = open_data(path, InputSpec(sound=AudioSpec(**needs)))
    return [clip for shard in shards(source, None, (-1, 1), torch.float32) for clip in shard.x]


@pytest.mark.parametrize(
    ("name", "rate", "width", "channels"),
    [
        ("a.wav", 8000, "PCM_U8", 1),
        ("a.WAV", 44100, "PCM_24", 2),
        ("a.wav", 11025, "FLOAT", 6),
        ("a.flac", 48000, "PCM_16", 2),
        ("a.ogg", 22050, "VORBIS", 1),
    ],
)
def test_any_kind_of_clip_reads_the_same(name, rate, width, channels, tmp_path):
    soundfile.write(tmp_path / name, np.tile(tone(400, 0.4, rate)[:, None], channels), rate, width)
    (clip,) = read(tmp_path, rate=8000)
    np.testing.assert_allclose(clip[100:-100], tone(400, 0.4)[100:-100], atol=0.02)
    assert len(read(tmp_path / name, rate=8000, seconds=1)[0]) == 8000


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: path.write_bytes(b"RIFF nonsense"), "b.wav cannot be read"),
        (lambda path: soundfile.write(path, np.zeros(99), 8000), "b.wav is empty, silent"),
        (lambda path: soundfile.write(path, tone(400), 16000), "--rate"),
    ],
)
def test_a_bad_clip_is_refused_before_any_work(write, words, tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(400), 8000)
    write(tmp_path / "b.wav")
    with pytest.raises(FeintError, match=words):
        feint.audit(lambda x: pytest.fail("the model was called"), tmp_path, snr=30)


@pytest.fixture
def clips(tmp_path):
    """A tone with a share `r` of its rival falls at a ratio of (1 - r) / √(2 + 2r²)."""
    for at, share in enumerate((0.5, 0.8, 0.9, 0.97)):
        for label, (own, rival) in enumerate(((400, 800), (800, 400))):
            (folder := tmp_path / "clips" / str(label)).mkdir(exist_ok=True, parents=True)
            seconds = 0.2 + 0.1 * at
            soundfile.write(
                folder / f"{at}.wav", tone(own, seconds) + share * tone(rival, seconds), 8000
            )
    return tmp_path / "clips"


@pytest.mark.parametrize(("snr", "robust"), [(30, 3), (22, 2), (15, 1)])
def test_the_closed_form_and_the_saved_clips(snr, robust, clips, tmp_path):
    result = feint.audit(Pitch(), clips, eps=f"{snr}dB", out=tmp_path / "run", effort="quick")
    assert result.robust.tolist() == ([True] * robust + [False] * (4 - robust)) * 2
    for at in result.examples:
        file = tmp_path / "run" / result.saved[at]
        changed, original = soundfile.read(file)[0], soundfile.read(clips / result.files[at])[0]
        assert soundfile.info(file).subtype == "PCM_16"
        assert Pitch()(torch.tensor(changed)[None]).argmax() != result.labels[at]
        assert 10 * np.log10((original**2).sum() / ((changed - original) ** 2).sum()) >= snr - 1e-6
    page = (tmp_path / "run/report.html").read_text()
    assert page.count("<audio") == page.count("Spectrogram") == 3 * len(result.examples)


def test_masking_and_rooms(clips, tmp_path):
    plain = feint.audit(Pitch(), clips, snr=6, effort="quick")
    masked = feint.audit(Pitch(), clips, snr=6, masking=True, effort="quick", out=tmp_path / "run")
    assert plain.fooled.all() and 0 < masked.fooled.sum() < 8
    assert all(name.endswith(".wav") for name in masked.saved.values())
    heard = feint.audit(Pitch(), clips, snr=6, rooms=True, limit=2, effort="quick")
    assert heard.search["draws"] == 64 and not heard.robust.any()


@given(length=st.integers(600, 3000), seed=st.integers(0, 99))
def test_a_masked_change_stays_near_the_pitch_that_hides_it(length, seed):
    threat, x = (
        Psychoacoustic(0.5, -1, 1, 8000),
        torch.tensor(tone(500, length / 8000))[None].float(),
    )
    points = threat.sample(x, torch.Generator().manual_seed(seed))
    assert threat.contains(x, points) and not threat.contains(x, x + 0.01 * torch.randn_like(x))
    torch.testing.assert_close(threat.projection(x)(points.clone()), points)
    power = np.abs(np.fft.rfft((points - x)[0].numpy())) ** 2
    assert power[np.fft.rfftfreq(length, 1 / 8000) < 1200].sum() > 0.9 * power.sum() > 0


def test_a_room_keeps_the_power_and_adds_a_fading_tail():
    click = torch.zeros(50, 8000)
    click[:, 0] = 1
    power = Rooms(8000, 1).apply(click, click).square()
    torch.testing.assert_close(power.sum(1), torch.ones(50))
    below = 10 * (power[:, 0] / power[:, 1:].sum(1)).log10()
    assert below.min() > 4.9 and below.max() < 15.1
    assert (power[:, 1:800].sum(1) > 3 * power[:, 800:].sum(1)).all()


LETTERS = ["_", "|", "a", "b", "c"]


def recogniser():
    class Frames(nn.Conv1d):
        def forward(self, x):
            return 20 * super().forward(x[:, None]).transpose(1, 2)

    return Frames(1, 5, 160, 160, bias=False)


def reading(model, file):
    path = model(torch.tensor(soundfile.read(file, dtype="float32")[0])[None])[0].argmax(1)
    letters = [LETTERS[n] for n in path.unique_consecutive() if n]
    return " ".join("".join(letters).replace("|", " ").split())


@pytest.mark.parametrize("target", [None, "Cab  ba"])
def test_a_recogniser(target, clips, tmp_path):
    model = recogniser()
    given = {"task": "transcribe", "classes": LETTERS, "target": target, "limit": 3}
    result = feint.audit(model, clips, snr=10, out=tmp_path / "run", **given)
    assert result.fooled.all()
    for row, at in enumerate(result.indices.tolist()):
        before, after = (
            reading(model, clips / result.files[row]),
            reading(model, tmp_path / "run" / result.saved[at]),
        )
        assert result.texts[row][0] == before != after and (target is None or after == "cab ba")


def test_a_recogniser_in_rooms_and_out_of_reach(clips):
    given = {"task": "transcribe", "classes": LETTERS, "limit": 2, "effort": "quick"}
    assert feint.audit(recogniser(), clips, snr=10, rooms=True, **given).fooled.all()
    assert feint.audit(recogniser(), clips, snr=80, target="cab ba", **given).robust.all()
    for target, words in (("d", "cannot write 'd'"), ("ab" * 40, "too short")):
        with pytest.raises(FeintError, match=words):
            feint.audit(recogniser(), clips, snr=10, target=target, **given)


def test_clips_of_one_length_share_a_batch_in_rooms():
    """A loud clip is an a, and a faint one a b, in any room."""

    def loudness(x):
        lead = x.square().mean(1).log() + 6
        return (lead[:, None] * torch.tensor([0, 0, 1.0, -1, 0]))[:, None].expand(-1, 4, -1)

    x = torch.randn(3, 1600) * torch.tensor([[0.2], [0.002], [0.06]])
    given = {"task": "transcribe", "classes": LETTERS, "rate": 2000, "effort": "quick"}
    result = feint.audit(loudness, x, snr=10, rooms=True, **given)
    assert result.clean.all() and result.robust.tolist() == [True, True, False]
