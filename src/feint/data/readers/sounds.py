"""Data from sound files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from feint import limits
from feint.data.labels import read_labels
from feint.data.source import Chunk, Indices, Source
from feint.errors import FeintError, explained, extra

SUFFIXES = {".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"}
#: Lossy codecs overshoot 1 a little. Far past it, a file of floats is on another scale.
_MAX_PEAK = 2


@dataclass(frozen=True)
class AudioSpec:
    """The sample rate in Hz, and the length, that a model is known to need."""

    rate: int | None = None
    seconds: float | None = None


def decoded(path: Path) -> tuple[Any, int]:
    """A clip's samples, with its channels averaged, and its rate."""
    soundfile = extra("soundfile", "audio")
    with (
        explained(f"{path} cannot be read", "replace or remove it"),
        soundfile.SoundFile(path) as file,
    ):
        limits.require(path, file.frames * file.channels, limits.SAMPLES, "samples")
        # Telephone codecs cannot seek, and must be told how much to read.
        samples = file.read(file.frames, dtype="float32", always_2d=True).mean(1)
        rate = file.samplerate
    if not np.isfinite(samples).all() or not samples.any():
        raise FeintError(f"{path} is empty, silent or holds NaN; replace or remove it.")
    if (peak := np.abs(samples).max()) > _MAX_PEAK:
        fix = "scale them to lie from -1 to 1"
        raise FeintError(f"{path} has samples as large as {peak:g}; {fix}.")
    return samples, rate


def from_files(root: Path, files: list[str], y: Any, input_spec: AudioSpec, name: str) -> Source:
    """The clips at these paths under `root`, each at its own length unless one is asked for."""
    labels, names = read_labels(y, len(files))
    # Decoding is cheap beside a search, and a broken clip is better found now than in an hour.
    rates = {decoded(root / file)[1]: file for file in files}
    if input_spec.rate is None and len(rates) > 1:
        (one, first), (other, second) = list(rates.items())[:2]
        raise FeintError(
            f"{first} is at {one:,} Hz but {second} is at {other:,}; give the model's own rate "
            "with --rate."
        )
    rate = input_spec.rate or next(iter(rates))

    def read(rows: Indices | None) -> Iterator[Chunk]:
        for row in range(len(files)) if rows is None else rows:
            samples, own = decoded(root / files[row])
            if own != rate:
                from scipy.signal import resample_poly  # slow to import

                samples = resample_poly(samples, rate, own)
            if input_spec.seconds is not None:
                length = max(1, round(input_spec.seconds * rate))
                samples = np.pad(samples[:length], (0, max(0, length - len(samples))))
            yield samples.clip(-1, 1)[None], labels[row : row + 1]

    source = Source(name, len(files), read, labelled=y is not None, folders=names)
    return replace(source, files=files, ragged=True, rate=rate)
