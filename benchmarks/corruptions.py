"""Feint's everyday changes beside ImageNet-C's: `python -m benchmarks.corruptions [WORD ...]`.

The peer is `imagecorruptions-imaug`. Its accuracies are kept in FEINT_CACHE.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from benchmarks import reference
from benchmarks.cases import Outcome, main
from benchmarks.networks import CACHE
from feint.models.load import load_model
from feint.threats.transforms import CHANGES, Changes

#: The lengths of motion blur were chosen on the first model, and the second checks them.
_MODELS = {"resnet18": "resnet18.a1_in1k", "mobilenetv3": "mobilenetv3_small_100.lamb_in1k"}
_SIDE, _BATCH = 224, 16
#: The changes that both have, with the peer's name for each.
_SHARED = {
    "noise": "gaussian_noise",
    "shot": "shot_noise",
    "defocus": "defocus_blur",
    "motion": "motion_blur",
    "fog": "fog",
    "brightness": "brightness",
    "contrast": "contrast",
    "resolution": "pixelate",
    "jpeg": "jpeg_compression",
}
_LEVELS = range(5)
_MOST_POINTS, _LEAST_SPEEDUP = 3, 10
_TIMINGS = 3

#: From a change's name, its level and the photos' positions to a batch for the model.
Maker = Callable[[str, int, Tensor], Tensor]


def _photos() -> tuple[np.ndarray, list[str]]:
    """The middles of the reference photos as bytes (count × H × W × 3), and their classes."""
    files, pictures = sorted(reference.path("imagenet").glob("*/*")), []
    for file in files:
        with Image.open(file) as image:
            (width, height), half = image.size, min(image.size) * _SIDE / 256 / 2
            box = width / 2 - half, height / 2 - half, width / 2 + half, height / 2 + half
            pictures.append(np.asarray(image.convert("RGB").resize((_SIDE, _SIDE), box=box)))
    return np.stack(pictures), [file.parent.name for file in files]


def _as_batch(pictures: np.ndarray) -> Tensor:
    return torch.from_numpy(pictures).permute(0, 3, 1, 2).contiguous().float().div_(255)


def _feint(photos: np.ndarray) -> Maker:
    x = _as_batch(photos)

    def make(name: str, level: int, rows: Tensor) -> Tensor:
        changes = Changes.of({name: CHANGES[name].strengths(_SIDE, _SIDE)[level]})
        return changes.apply(x[rows[0] : rows[-1] + 1], changes.at_limit(rows), keys=rows)

    return make


def _peer(photos: np.ndarray) -> Maker:
    try:
        import cv2
        from imagecorruptions import corrupt
    except ImportError as error:
        raise reference.MissingError("pip install imagecorruptions-imaug") from error
    cv2.setNumThreads(torch.get_num_threads())
    np.random.seed(0)

    def make(name: str, level: int, rows: Tensor) -> Tensor:
        return _as_batch(
            np.stack([corrupt(photos[r], level + 1, _SHARED[name]) for r in rows.tolist()])
        )

    return make


@torch.inference_mode()
def _accuracies(model: nn.Module, y: Tensor, make: Maker, name: str) -> list[float]:
    """The percentage that is right at each level."""

    def right(level: int, rows: Tensor) -> int:
        x = make(name, level, rows).contiguous(memory_format=torch.channels_last)
        return int((model(x).argmax(1) == y[rows]).sum())

    batches = torch.arange(len(y)).split(_BATCH)
    return [100 * sum(right(level, rows) for rows in batches) / len(y) for level in _LEVELS]


def accuracy(network: str) -> Outcome:
    """The mean size of the gap between the two, over all changes and levels."""
    loaded = load_model(f"timm:{_MODELS[network]}")
    photos, folders = _photos()
    y = torch.tensor([loaded.classes.ids.index(folder) for folder in folders])
    model = loaded.module.eval().to(memory_format=torch.channels_last)
    file = CACHE / f"imagecorruptions-{network}-{len(y)}.json"
    if not file.exists():
        peer = _peer(photos)
        CACHE.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({name: _accuracies(model, y, peer, name) for name in _SHARED}))
    theirs, make = json.loads(file.read_text()), _feint(photos)
    ours = {name: _accuracies(model, y, make, name) for name in _SHARED}
    gaps = np.array([np.subtract(ours[name], theirs[name]) for name in _SHARED])
    lines = [
        f"{name}: {np.mean(ours[name]):.1f}% against {np.mean(theirs[name]):.1f}%, "
        f"by level {np.round(ours[name]).tolist()} against {np.round(theirs[name]).tolist()}"
        for name in _SHARED
    ]
    apart = float(np.abs(gaps).mean())
    summary = f"{apart:.1f} points apart, {gaps.mean():+.1f} with signs, on {len(y)} photos"
    return apart <= _MOST_POINTS, "\n    ".join([summary, *lines])


def _milliseconds(make: Callable[[int, Tensor], Tensor]) -> float:
    """Processor time for a picture, over all levels, at the best of a few tries."""
    rows, seconds = torch.arange(_BATCH), []
    for _ in range(_TIMINGS):
        start = time.process_time()
        for level in _LEVELS:
            make(level, rows)
        seconds.append(time.process_time() - start)
    return 1000 * min(seconds) / (_BATCH * len(_LEVELS))


def speed() -> Outcome:
    """Each starts from decoded photos in its own form, and ends with a batch for the model."""
    photos, _ = _photos()
    makers = _feint(photos), _peer(photos)
    times = {name: [_milliseconds(partial(make, name)) for make in makers] for name in _SHARED}
    ours, theirs = np.sum(list(times.values()), 0)
    lines = [f"{name}: {own:.2f} ms against {peer:.2f} ms" for name, (own, peer) in times.items()]
    summary = f"{theirs / ours:.1f} times as fast: {ours:.2f} ms against {theirs:.1f} ms for all"
    return theirs / ours >= _LEAST_SPEEDUP, "\n    ".join([summary, *lines])


CASES: dict[str, Callable[[], Outcome]] = {
    "speed": speed,
    **{name: partial(accuracy, name) for name in _MODELS},
}

if __name__ == "__main__":
    sys.exit(main(CASES))
