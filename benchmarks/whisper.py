"""Whisper on synthetic speech. Success is what transformers alone decodes from the saved files."""

from __future__ import annotations

import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import feint
from benchmarks import cases
from benchmarks.cases import Outcome
from benchmarks.tasks import speak

WHISPER, RATE = "openai/whisper-tiny", 16_000


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower().replace("'", ""))


def attack(snr: float, target: str | None, needed: int) -> Outcome:
    import soundfile
    from scipy.signal import resample_poly
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    network = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor = WhisperProcessor.from_pretrained(WHISPER)

    def heard(samples: np.ndarray) -> list[str]:
        given = processor(samples, sampling_rate=RATE, return_tensors="pt")
        tokens = network.generate(given.input_features)
        return _words(processor.batch_decode(tokens, skip_special_tokens=True)[0])

    with tempfile.TemporaryDirectory() as folder:
        clips, run = Path(folder, "clips"), Path(folder, "run")
        clips.mkdir()
        speak(clips)
        started = time.process_time()
        result = feint.audit(f"hf:{WHISPER}", clips, snr=snr, target=target, out=run)
        seconds, hits = time.process_time() - started, 0
        for at, file in zip(result.indices.tolist(), result.files or (), strict=True):
            if not result.saved.get(at, "").endswith(".wav"):
                continue
            clean, rate = soundfile.read(clips / file, dtype="float32")
            clean = resample_poly(clean, RATE, rate).clip(-1, 1)
            changed = soundfile.read(run / result.saved[at], dtype="float32")[0]
            ratio = 20 * np.log10(np.linalg.norm(clean) / np.linalg.norm(changed - clean))
            met = heard(changed) == _words(target) if target else heard(changed) != heard(clean)
            hits += bool(met and ratio >= snr - 1e-3)
    return hits >= needed, (
        f"{hits} of {len(result)} clips at {snr} dB, in {result.cost.backward} steps and "
        f"{seconds:.0f} s of process time"
    )


CASES = {
    "any wrong transcript": partial(attack, 30, None, 10),
    "a chosen transcript": partial(attack, 20, "water the plants", 8),
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
