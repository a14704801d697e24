"""ONNX exports beside the modules that they came from: `python -m benchmarks.exports [WORD ...]`.

Twenty architectures in tiny configurations, with random weights and their own answers as labels.
Each is exported by both of PyTorch's exporters: by one with a free batch size, and by the other
for one input at a time, which is the default. The files are kept in FEINT_CACHE.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import feint
from benchmarks.cases import Outcome, main
from benchmarks.networks import CACHE

CLASSES, INPUTS, SIDE = 4, 24, 32
EXPORTERS = ("torchscript", "dynamo")


def _timm(name: str, **config: Any) -> nn.Module:
    return import_module("timm").create_model(name, num_classes=CLASSES, **config)


def _vision(name: str, *arguments: Any, **config: Any) -> nn.Module:
    module, _, kind = f"torchvision.models.{name}".rpartition(".")
    return getattr(import_module(module), kind)(*arguments, num_classes=CLASSES, **config)


def _mobilenet() -> nn.Module:
    block = import_module("torchvision.models.mobilenetv3").InvertedResidualConfig
    blocks = [block(8, 3, 16, 8, True, "RE", 2, 1, 1), block(8, 5, 16, 8, True, "HS", 1, 1, 1)]
    return _vision("mobilenetv3.MobileNetV3", blocks, 16)


def _lraspp() -> nn.Module:
    features = {"2": "low", "5": "high"}
    layers = [(nn.Conv2d(n, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish()) for n in (3, 8)]
    getter = import_module("torchvision.models._utils").IntermediateLayerGetter
    backbone = getter(nn.Sequential(*layers[0], *layers[1]), features)
    return _vision("segmentation.LRASPP", backbone, 8, 8, inter_channels=8)


def _hf(name: str, head: str = "ForImageClassification", **config: Any) -> nn.Module:
    library = import_module("transformers")
    settings = getattr(library, f"{name}Config")(num_labels=CLASSES, **config)
    return getattr(library, name + head)(settings)


_ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
_ENCODER |= {"intermediate_size": 32, "image_size": SIDE, "initializer_range": 0.1}
_STAGES = {"depths": (1, 1), "num_heads": (2, 2)}
ARCHITECTURES: dict[str, Callable[[], nn.Module]] = {
    "timm resnet": partial(_timm, "resnet10t", channels=(8, 8, 16, 16), stem_width=8),
    "timm efficientnet": partial(_timm, "test_efficientnet", pad_type="same"),
    "timm convnext": partial(
        _timm, "convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), kernel_sizes=3
    ),
    "timm eva": partial(
        _timm, "eva02_tiny_patch14_224", img_size=SIDE, patch_size=8, embed_dim=24, depth=1
    ),
    "timm swin": partial(
        _timm, "swin_tiny_patch4_window7_224", img_size=SIDE, window_size=4, embed_dim=8, **_STAGES
    ),
    "timm sequencer": partial(
        _timm,
        "sequencer2d_s",
        layers=(1,),
        patch_sizes=(8,),
        embed_dims=(16,),
        hidden_sizes=(8,),
        mlp_ratios=(2,),
    ),
    "timm xcit": partial(
        _timm, "xcit_nano_12_p8_224", img_size=SIDE, embed_dim=16, depth=1, cls_attn_layers=1
    ),
    "torchvision mobilenet": _mobilenet,
    "torchvision shufflenet": partial(_vision, "ShuffleNetV2", [2, 1, 1], [8, 8, 16, 16, 16]),
    "torchvision vit": partial(_vision, "VisionTransformer", SIDE, 8, 1, 2, 16, 32),
    "torchvision swin": partial(_vision, "SwinTransformer", [4, 4], 8, [2], [2], [4, 4]),
    "torchvision maxvit": partial(_vision, "MaxVit", (SIDE, SIDE), 8, 4, [8], [1], 4, 0.0),
    "torchvision lraspp": _lraspp,
    "transformers vit": partial(_hf, "ViT", **_ENCODER),
    "transformers dinov2": partial(_hf, "Dinov2", **_ENCODER | {"image_size": 48}),
    "transformers beit": partial(_hf, "Beit", use_relative_position_bias=True, **_ENCODER),
    "transformers swinv2": partial(
        _hf, "Swinv2", image_size=SIDE, embed_dim=8, window_size=4, depths=[2], num_heads=[2]
    ),
    "transformers segformer": partial(
        _hf,
        "Segformer",
        "ForSemanticSegmentation",
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=8,
    ),
    "transformers cvt": partial(
        _hf, "Cvt", embed_dim=[8, 8, 16], num_heads=[1, 1, 2], depth=[1, 2, 3]
    ),
    "transformers poolformer": partial(
        _hf, "PoolFormer", depths=[1, 1, 1, 1], hidden_sizes=[8, 8, 16, 16], mlp_ratio=2.0
    ),
}


class Scores(nn.Module):
    """A network's logits, or the mean of their map, standardised so that every class occurs."""

    def __init__(self, network: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.network = network.eval()
        for part in network.modules():
            if isinstance(part, nn.Linear) and not part.weight.any():  # a head that starts at zero
                part.reset_parameters()
            if isinstance(part, nn.modules.batchnorm._BatchNorm):
                part.train().momentum = 1.0
        with torch.no_grad():
            self._logits(x)
            logits = self.eval()._logits(x)
        self.register_buffer("mean", logits.mean(0))
        self.register_buffer("std", logits.std(0))

    def _logits(self, x: Tensor) -> Tensor:
        out = self.network(x)
        out = next(iter(out.values())) if isinstance(out, dict) else out
        return out.mean((2, 3)) if out.ndim == 4 else out

    def forward(self, x: Tensor) -> Tensor:
        return (self._logits(x) - self.mean) / self.std


def source(name: str) -> tuple[nn.Module, tuple[Tensor, Tensor], float]:
    """The module, its data, and the radius at which half would fall if it were linear."""
    torch.manual_seed(0)
    x = F.interpolate(torch.rand(INPUTS, 3, 4, 4), size=SIDE, mode="bilinear").requires_grad_()
    model = Scores(ARCHITECTURES[name](), x)
    scores, classes = model(x).topk(2)
    margins = scores[:, 0] - scores[:, 1]
    slopes = torch.autograd.grad(margins.sum(), x)[0].flatten(1).abs().sum(1)
    return model, (x.detach(), classes[:, 0]), float(f"{(margins / slopes).median():.2g}")


def exported(name: str, exporter: str, model: nn.Module, x: Tensor) -> Path:
    """The file. The exporters take turns at having the free batch size."""
    free = EXPORTERS[list(ARCHITECTURES).index(name) % 2] == exporter
    file = CACHE / "exports" / f"{name} {exporter} {'free' if free else 'fixed'}.onnx"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        options: dict[str, Any] = {"dynamo": exporter == "dynamo", "external_data": False}
        if free and exporter == "dynamo":
            options["dynamic_shapes"] = ({0: "batch"},)
        elif free:
            options["dynamic_axes"] = {"x": {0: "batch"}}
        torch.onnx.export(
            model, (x[: 1 + free],), file, input_names=["x"], verbose=False, **options
        )
    return file


def _audit(model: object, data: tuple[Tensor, Tensor], eps: float) -> tuple[feint.Result, str]:
    started = time.process_time()
    result = feint.audit(model, data, eps=eps, skip=["tampering"], device="cpu")
    seconds = time.process_time() - started
    return result, f"{int(result.robust.sum())} {result.verdict} {seconds:.1f} s"


def matches(name: str) -> Outcome:
    """Both files must have gradients, the module's verdict, and its count within one input."""
    model, data, eps = source(name)
    twin, text = _audit(model, data, eps)
    met, texts = True, [f"robust of {INPUTS}: module {text}"]
    for exporter in EXPORTERS:
        result, text = _audit(exported(name, exporter, model, data[0]), data, eps)
        lacking = result.search["no_gradients_because"]
        met &= not lacking and result.verdict in (twin.verdict, "measured")
        met &= abs(int(result.robust.sum()) - int(twin.robust.sum())) <= 1
        texts.append(f"{exporter} {text} {lacking or ''}".strip())
    return met, "; ".join(texts)


CASES: dict[str, Callable[[], Outcome]] = {name: partial(matches, name) for name in ARCHITECTURES}

if __name__ == "__main__":
    sys.exit(main(CASES))
