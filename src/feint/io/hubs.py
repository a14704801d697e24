"""Pretrained models by name, from timm and Hugging Face, with their own preprocessing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from feint.core.errors import explained, extra
from feint.io.classes import Classes, imagenet_classes
from feint.io.images import ImageNeeds
from feint.io.weights import load_weights

Pretrained = tuple[nn.Module, ImageNeeds, Classes]


class Normalised(nn.Module):
    """A network behind its own `(x - mean) / std`."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        out = self.network((x - self.mean) / self.std)
        return getattr(out, "logits", out)


def from_timm(name: str, state: Mapping[str, Any] | None) -> Pretrained:
    timm, data = extra("timm", "timm"), extra("timm.data", "timm")
    with explained(f"timm could not load {name}", "check the name with timm.list_pretrained()"):
        network = timm.create_model(name, pretrained=state is None)
        if state is not None:
            head = f"{network.pretrained_cfg.get('classifier')}.weight"
            rows = [
                len(value) for key, value in state.items() if key.removeprefix("module.") == head
            ]
            if rows and rows[0] != network.num_classes:
                network.reset_classifier(rows[0])
            load_weights(network, state)
    config = data.resolve_model_data_config(network)
    # Without normalisation, timm's pipeline is its resize and crop, then one step to a tensor.
    steps = data.create_transform(**config, normalize=False)
    channels, *size = config["input_size"]
    classes = Classes(network.pretrained_cfg.get("label_names") or ())
    if not classes.names and (subset := data.infer_imagenet_subset(network)):
        classes = imagenet_classes(subset)
    needs = ImageNeeds(channels, type(steps)(steps.transforms[:-1]), tuple(size))
    return Normalised(network, config["mean"], config["std"]), needs, classes


def from_hugging_face(name: str, state: Mapping[str, Any] | None, trust: bool) -> Pretrained:
    transformers = extra("transformers", "hf")
    transformers.logging.disable_progress_bar()
    fix = "check that it names an image classifier; one that brings its own code needs --trust"
    with explained(f"transformers could not load {name}", fix):
        options = {"trust_remote_code": trust}
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name, weights_only=not trust, output_loading_info=True, **options
        )
        if state is not None:
            load_weights(network, state)
        elif missing := [key for key in loading["missing_keys"] if "num_batches" not in key]:
            raise ValueError(f"it has no weights for {sorted(missing)[0]}")
        processor = transformers.AutoImageProcessor.from_pretrained(name, **options)
        channels = getattr(network.config, "num_channels", 3)

        def resize(image: Image.Image) -> Image.Image:
            pixels = processor(image, do_normalize=False, do_rescale=False, return_tensors="pt")
            values = pixels["pixel_values"][0].float().round().clamp(0, 255).byte()
            return Image.fromarray(np.asarray(values.permute(1, 2, 0).squeeze(2)))

        size = resize(Image.new("RGB" if channels == 3 else "L", (320, 240))).size[::-1]
        # Its rescaling and normalisation together are one line through black and white.
        black, white = (
            processor(
                Image.new("RGB" if channels == 3 else "L", (64, 64), colour), return_tensors="pt"
            )["pixel_values"][0, :, size[0] // 2, size[1] // 2]
            for colour in ("black", "white")
        )
    labels = network.config.id2label
    names = [str(labels[at]).split(",")[0] for at in range(len(labels))]
    module = Normalised(network, (black / (black - white)).tolist(), (1 / (white - black)).tolist())
    return module, ImageNeeds(channels, resize, size), Classes(names)
