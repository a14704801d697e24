"""Pretrained models by name, from timm, with their own preprocessing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from feint.data.classes import Classes, imagenet_classes
from feint.data.readers.images import InputSpec
from feint.errors import explained, extra
from feint.models.weights import load_weights, networks

Pretrained = tuple[nn.Module, InputSpec, Classes]


class Normalised(nn.Module):
    """A network of pictures behind its own `(x - mean) / std`. If `flipped`, it takes BGR."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, mean: Sequence[float], std: Sequence[float], flipped: bool = False
    ) -> None:
        super().__init__()
        self.network, self.flipped = network, flipped
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def outputs(self, x: Tensor) -> Any:
        x = x.flip(1) if self.flipped else x
        return self.network(((x - self.mean) / self.std).to(x.dtype))

    def forward(self, x: Tensor) -> Tensor:
        out = self.outputs(x)
        return getattr(out, "logits", out)


def from_timm(name: str, state: Mapping[str, Any] | None, embed: bool) -> Pretrained:
    timm, data = extra("timm", "timm"), extra("timm.data", "timm")
    with explained(f"timm could not load {name}", "check the name with timm.list_pretrained()"):
        network = timm.create_model(name, pretrained=state is None)
        if state is not None:
            heads = network.pretrained_cfg.get("classifier")  # a distilled model has two
            head = f"{heads[0] if isinstance(heads, tuple | list) else heads}.weight"
            rows = [len(part[head]) for part in networks(state, network).values() if head in part]
            if rows and rows[0] != network.num_classes:
                network.reset_classifier(rows[0])
            load_weights(network, state)
    if embed:
        network.reset_classifier(0)
    config = data.resolve_model_data_config(network)
    # Without normalisation, timm's pipeline is its resize and crop, then one step to a tensor.
    steps = data.create_transform(**config, normalize=False)
    channels, *size = config["input_size"]
    classes = Classes(network.pretrained_cfg.get("label_names") or ())
    if not (classes.names or embed) and (subset := data.infer_imagenet_subset(network)):
        classes = imagenet_classes(subset)
    input_spec = InputSpec(channels, type(steps)(steps.transforms[:-1]), tuple(size))
    return Normalised(network, config["mean"], config["std"]), input_spec, classes
