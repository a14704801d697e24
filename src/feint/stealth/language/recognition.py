"""Tells a language model from every other kind, without importing transformers."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from feint.errors import FeintError
from feint.stealth.language.architectures import architecture_of
from feint.stealth.language.checkpoint import ADAPTER, CONFIG, config_of

#: Some models of pictures or sound have a vocabulary too. They have one of these settings.
_PICTURES_OR_SOUND = {"image_size", "patch_size", "num_channels", "backbone_config"}
_PICTURES_OR_SOUND |= {"conv_stride", "num_mel_bins", "feature_projection_input_dim"}


def is_language_model(model: Any, has_data: bool) -> bool:
    """Whether `model` is a transformers model of text: in memory, in a folder or on the Hub."""
    if isinstance(model, nn.Module):
        return getattr(model, "main_input_name", "") == "input_ids" and hasattr(model, "config")
    if not isinstance(model, str | os.PathLike):
        return False
    name = os.fspath(model)
    if not name.startswith("hf:"):
        path = Path(name).expanduser()
        if not any((path / file).is_file() for file in (CONFIG, ADAPTER)):
            if not has_data:
                _explain_mistake(name, path)
            return False
    config = config_of(name)
    return config is None or _is_for_text(config)


def _is_for_text(config: Mapping[str, Any]) -> bool:
    if architecture_of(config) is not None:
        return True
    if config.keys() & _PICTURES_OR_SOUND:
        return False
    writes = re.search("ForCausalLM|ForConditionalGeneration", str(config.get("architectures")))
    return bool(writes) or any("vocab_size" in key for key in config)


def _explain_mistake(name: str, path: Path) -> None:
    """With no data a language model was meant. Say what is wrong with a name that is nearly one."""
    if path.is_file() and (path.parent / CONFIG).is_file():
        raise FeintError(f"{name} is one file of a model; give its folder, {path.parent}.")
    if path.suffix.lower() == ".gguf":
        raise FeintError("Feint does not read GGUF; scan the model that it was made from.")
    if path.is_dir():
        raise FeintError(f"{name} has no {CONFIG}; give a model as `save_pretrained` writes it.")
    if not path.exists() and ":" not in name:
        raise FeintError(f"There is no folder {name}; a model on the Hub is named hf:OWNER/NAME.")
