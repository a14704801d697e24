"""What `feint stress` costs beyond the model's own passes, in time, decoding and memory.

The target is at most 1.2 times the bare passes on ResNet-18, for the whole command with its imports
and its report. Times are the CPU's, so that other work on the machine counts for little.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch
from PIL import Image, ImageFile
from torch import Tensor, nn

import feint
from benchmarks import cases, reference
from feint.threats.transforms import CHANGES

RESNET, PHOTOS, DIGITS = "resnet18.a1_in1k", 16, 2000
#: Each picture as it is, and under each change at five strengths.
PASSES = 1 + 5 * len(CHANGES)
MOST_OVERHEAD = 1.2
#: Ten times the pictures may take so much more memory.
MOST_GROWTH = 1.1
_SMALL = """
from torch import nn
def build():
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 10))
"""


def command(*words: object) -> tuple[float, float]:
    """The CPU seconds and the peak megabytes of one `feint stress`, in a process of its own."""
    with tempfile.TemporaryDirectory() as out:
        line = [sys.executable, "-m", "feint", "stress", *map(str, words), "--out", out]
        threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        process = subprocess.Popen(line, stdout=subprocess.DEVNULL, env=os.environ | threads)
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 3):
            raise RuntimeError(f"{line} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


@torch.no_grad()
def bare(net: nn.Module, x: Tensor, batch_sizes: tuple[int, ...]) -> float:
    """The CPU seconds for one pass of each input, at the best of these batch sizes."""

    def once(size: int) -> float:
        started = time.process_time()
        for part in x.split(size):
            net(part)
        return time.process_time() - started

    return min(sorted(once(size) for _ in range(3))[1] for size in batch_sizes)


def resnet() -> cases.Outcome:
    net = timm.create_model(RESNET, pretrained=True).eval()
    passes = PASSES * bare(net, torch.rand(PHOTOS, 3, 224, 224), (1, 4, 16))
    whole, _ = command(f"timm:{RESNET}", reference.path("imagenet"), "--limit", PHOTOS)
    text = f"{whole:.1f} s against {passes:.1f} s of bare passes: {whole / passes:.2f} times"
    return whole <= MOST_OVERHEAD * passes, text


def mnist() -> cases.Outcome:
    """A model so small that making the pictures is much of the work. It has no target."""
    net, data = (
        reference.zoo().load("mnist_wong_kolter"),
        reference.arrays("mnist_test.npz", DIGITS),
    )
    passes, started = PASSES * bare(net, data[0], (64, 256)), time.process_time()
    feint.stress(net, data)
    whole = time.process_time() - started
    return True, f"{whole:.1f} s against {passes:.1f} s of bare passes for {DIGITS:,} digits"


def decoding() -> cases.Outcome:
    decoded, load = [], ImageFile.ImageFile.load

    def counted(image: ImageFile.ImageFile) -> object:
        decoded.extend([image.size] * bool(image.tile))  # it has no tiles left once it is decoded
        return load(image)

    with mock.patch.object(ImageFile.ImageFile, "load", counted):
        feint.stress(f"timm:{RESNET}", reference.path("imagenet"), change="fog,shift", limit=4)
    return len(decoded) == 4, f"{len(decoded)} decodings of 4 photos"


def memory() -> cases.Outcome:
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, "model.py")).write_text(_SMALL)
        (photos := Path(folder, "photos")).mkdir()
        small = np.random.default_rng(0).integers(256, size=(2000, 7, 7, 3), dtype=np.uint8)
        for at, pixels in enumerate(small):
            Image.fromarray(pixels).resize((224, 224)).save(photos / f"{at}.jpg")
        for count in (200, 2000):
            words = f"{model}:build", photos, "--change", "brightness", "--limit", count
            peaks.append(command(*words)[1])
    text = f"{peaks[0]:.0f} MB for 200 photos, and {peaks[1]:.0f} MB for 2,000"
    return peaks[1] <= MOST_GROWTH * peaks[0], text


CASES = {"resnet": resnet, "mnist": mnist, "decoding": decoding, "memory": memory}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
