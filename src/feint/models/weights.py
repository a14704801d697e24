"""Files of weights."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from feint import limits
from feint.errors import FeintError, explained

#: The keys under which training checkpoints keep the state dict.
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net")


def read_weights(path: Path, trust: bool = False) -> Mapping[str, Any]:
    """A state dict. No code in the file is run unless it is trusted."""
    if not path.is_file():
        raise FeintError(f"--weights {path} does not exist; check the path.")
    fix = "save the model's state_dict() alone, or add --trust to let the file run code"
    with explained(f"--weights {path} is not a file of plain tensors", fix):
        limits.require_file(path, limits.MODEL_BYTES)
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=not trust)
        if isinstance(state, nn.Module):
            return state.state_dict()
        nested = (state[key] for key in _CHECKPOINT_KEYS if isinstance(state.get(key), Mapping))
        return dict(next(nested, state))


def plain_key(key: object) -> str:
    """A weight's name, less any prefix from `DataParallel` or `torch.compile`."""
    return str(key).removeprefix("module.").removeprefix("_orig_mod.")


def load_weights(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Load all of the weights."""
    if state.keys() != module.state_dict().keys():
        state = {plain_key(key): value for key, value in state.items()}
    with explained("The weights do not fit the model", "give the file saved from this model"):
        module.load_state_dict(state)
