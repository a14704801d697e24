"""The commonest first run, a pretrained model on a folder of photos, beside the least it needs.

The least is, for each photo, a clean pass, a noisy one, one gradient and a confirmation, on the
plain model and ready tensors. The time is the whole command's, in processor seconds on one thread,
with Feint's imports, decoding, the section on tampering and the report. The target leaves out what
any script would spend on starting Python, importing timm and loading the weights.
"""

from __future__ import annotations

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks import cases, reference
from benchmarks.cases import Outcome
from benchmarks.overhead import _process, _spent
from feint.models.load import load_model

MODELS = (
    "resnet18.a1_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "mobilenetv3_small_100.lamb_in1k",
)
_AIM, _BATCH, _TIMINGS = 1.5, 8, 5


def _least(name: str) -> float:
    """The seconds that one photo needs."""
    model = load_model(f"timm:{name}").module.eval().requires_grad_(False)
    x = torch.rand(_BATCH, 3, 224, 224, requires_grad=True)
    works = torch.no_grad()(lambda: model(x)), lambda: torch.autograd.grad(model(x).sum(), x)
    forward, gradient = (median(_spent(work) for _ in range(_TIMINGS)) for work in works)
    return (3 * forward + gradient) / _BATCH


def first_run(name: str) -> Outcome:
    photos = reference.path("imagenet").resolve()
    start = _process("-c", f"import timm; timm.create_model({name!r}, pretrained=True)")
    with tempfile.TemporaryDirectory() as home:
        words = "audit", f"timm:{name}", str(photos), "--eps", "4/255", "--out", "run"
        seconds = _process("-m", "feint", *words, home=Path(home))
        report = json.loads(Path(home, "run", "report.json").read_text())
    least, scan = report["inputs"] * _least(name), report["tampering"]["scan"]["verdict"]
    ratio = (seconds - start) / least
    return ratio <= _AIM and scan == "clean", (
        f"{seconds - start:.1f} s against {least:.1f} s: {ratio:.2f}×, or {seconds / least:.2f}× "
        f"with {start:.1f} s to start; {report['robust']['correct']} robust, scan {scan}"
    )


CASES = {name: partial(first_run, name) for name in MODELS}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
