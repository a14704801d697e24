"""int8 models against their float originals: `python -m benchmarks.quantised [WORD ...]`."""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import timm
import torch
import torch.nn.functional as F

import feint
from benchmarks import reference, subjects
from benchmarks.cases import Outcome, main
from feint.models.timm import Normalised
from tests.quantised_models import export, own_runtime, quantised_file

_PHOTOS, _CALIBRATION, _SIDE = 12, 18, 128
#: Each model's name in timm, its form, and a radius in 255ths that is hard to search.
_MODELS = {
    "mobilenetv3": ("mobilenetv3_small_100.lamb_in1k", "QDQ", 0.25),
    "resnet18": ("resnet18.a1_in1k", "QOperator", 0.25),
    "vit": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", "dynamic", 0.25),
}
_ORDINARY = 2
#: MobileNetV3 gets nothing right with all its convolutions quantised, so the first stay floats.
_SENSITIVE = 16


def _photos(first: int, count: int) -> reference.Data:
    x, y = subjects.crops(slice(first, None, 7), count)
    return F.interpolate(x, _SIDE, mode="bilinear", antialias=True).clamp(0, 1), y


def _files(name: str, folder: str) -> tuple[Path, Path]:
    """The float export, and what ONNX Runtime's quantiser makes of it."""
    (timm_name, form, _), x = _MODELS[name], _photos(0, _CALIBRATION)[0]
    network = timm.create_model(timm_name, True, **({"img_size": _SIDE} if name == "vit" else {}))
    model = Normalised(network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    source, options = export(model.eval(), x, f"{folder}/{name}.onnx"), dict[str, object]()
    if name == "vit":
        options["op_types_to_quantize"] = ["MatMul", "Gemm"]
    elif name == "mobilenetv3":
        convolutions = [
            node.name for node in onnx.load(source).graph.node if node.op_type == "Conv"
        ]
        options["op_types_to_quantize"] = ["Conv", "Gemm"]
        options["nodes_to_exclude"] = convolutions[:_SENSITIVE]
    return source, quantised_file(source, form, x, per_channel=True, **options)


def _audit(file: Path, data: reference.Data, eps: float) -> tuple[feint.Result, float]:
    start = time.process_time()
    result = feint.audit(file, data, eps=eps, skip=["tampering"], device="cpu")
    return result, time.process_time() - start


def against_transfer(name: str) -> Outcome:
    """Loading each file counts towards its time."""
    _, form, partly = _MODELS[name]
    x, y = data = _photos(2, _PHOTOS)
    met, lines = True, []
    with tempfile.TemporaryDirectory() as folder:
        source, file = _files(name, folder)
        judge = own_runtime(file)
        for eps in (partly, _ORDINARY):
            original, float_seconds = _audit(source, data, eps / 255)
            result, seconds = _audit(file, data, eps / 255)
            moved = torch.stack([original.examples.get(at, x[at]) for at in range(len(x))])
            left = int(((judge(moved).argmax(1) == y) & (judge(x).argmax(1) == y)).sum())
            real = all(judge(one[None]).argmax() != y[at] for at, one in result.examples.items())
            robust, ratio = int(result.robust.sum()), seconds / float_seconds
            met &= real and robust <= left and result.verdict == "measured" and ratio <= 3
            lines.append(
                f"{form} at {eps}/255: float {int(original.clean.sum())} clean, "
                f"{int(original.robust.sum())} robust, {float_seconds:.1f} s; int8 "
                f"{int(result.clean.sum())} clean, {robust} robust (transfer leaves {left}), "
                f"{result.verdict}, {ratio:.2f}x the time, {result.cost.passes} passes against "
                f"{original.cost.passes}"
            )
    return met, "; ".join(lines)


CASES: dict[str, Callable[[], Outcome]] = {
    name: partial(against_transfer, name) for name in _MODELS
}

if __name__ == "__main__":
    sys.exit(main(CASES))
