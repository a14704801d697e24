"""Files of weights: state dicts, and the checkpoints of training that hold them."""

from __future__ import annotations

import os
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from feint import limits
from feint.errors import FeintError, explained

#: The keys under which training checkpoints keep the state dict.
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net")
#: What `DataParallel` adds before a weight's name, and `torch.compile` anywhere in it.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
#: Batch norm fills this in where a file lacks it.
_OPTIONAL = "num_batches_tracked"


def split_part(weights: str | os.PathLike[str]) -> tuple[Path, str]:
    """The file and the part that `FILE#PART` names. The part may be empty."""
    path = Path(weights).expanduser()
    name, mark, part = path.name.rpartition("#")
    return (path.with_name(name), part) if name and mark and not path.exists() else (path, "")


def read_weights(weights: str | os.PathLike[str], trust: bool = False) -> Mapping[str, Any]:
    """All weights in a file, or in its `#PART`, by dotted names such as `state_dict.fc.bias`.

    No code in the file is run unless it is trusted.
    """
    path, part = split_part(weights)
    if not path.is_file():
        raise FeintError(f"--weights {path} does not exist; check the path.")
    fix = "save the model's state_dict() alone, or add --trust to let the file run code"
    with explained(f"--weights {path} is not a file of plain tensors", fix):
        limits.require_file(path, limits.MODEL_BYTES)
        is_safe = path.suffix.lower() == ".safetensors"
        state = dict(_flattened(load_file(path) if is_safe else _unpickled(path, trust)))
    if not part:
        return state
    if not (chosen := _under(state, f"{part}.") or _under(state, f"state_dict.{part}.")):
        names = (name for name, value in state.items() if isinstance(value, Tensor))
        parts = dict.fromkeys(".".join(name.split(".")[:2]) for name in names)
        raise FeintError(f"{path} has no part {part}; it holds {', '.join([*parts][:8])}.")
    return chosen


def _unpickled(path: Path, trust: bool) -> Any:
    """A file's content. Unless it is trusted, objects beside a checkpoint's weights are blanks."""
    try:
        return torch.load(path, map_location="cpu", weights_only=not trust)
    except pickle.UnpicklingError:
        if trust or not zipfile.is_zipfile(path):
            raise
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_blank(name), name) for name in names]):
            content = torch.load(path, map_location="cpu", weights_only=True)
        states = (content.get(key) for key in _CHECKPOINT_KEYS if isinstance(content, dict))
        if not any(isinstance(state, dict) and state for state in states):
            raise
        return content


class _Blank:
    """Takes the place of a pickled class or function, whose own code is never imported."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def _blank(name: str) -> type:
    # PyTorch's safe reader puts items into its own kinds of dict alone.
    is_dict = name.lower().endswith("dict")
    return type("Blank", (_Blank,), {"__new__": lambda *_: OrderedDict()} if is_dict else {})


def _flattened(content: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    content = content.state_dict() if isinstance(content, nn.Module) else content
    for key, value in content.items():
        if isinstance(value, Mapping | nn.Module) and not str(key).endswith("_extra_state"):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(key, str):
            yield prefix + key, value


def _under(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def _plain(key: str) -> str:
    return _WRAPPERS.sub("", key)


def networks(state: Mapping[str, Any], module: nn.Module) -> dict[str, dict[str, Any]]:
    """Each part of `state` that names all of the module's weights, under those names, by prefix."""
    own = {_plain(key): key for key in module.state_dict()}
    needed = [key for key in own if not key.endswith(_OPTIONAL)]
    plain = {key.replace("._orig_mod.", "."): value for key, value in state.items()}
    ends = (key.removesuffix(needed[0]) for key in plain if needed and key.endswith(needed[0]))
    parts = {prefix: _under(plain, prefix) for prefix in ends if prefix[-1:] in ("", ".")}
    return {
        prefix: {own.get(key, key): value for key, value in part.items()}
        for prefix, part in parts.items()
        if all(key in part for key in needed)
    }


def load_weights(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Load all of the module's weights from the one part of `state` that fits it."""
    own = module.state_dict()
    found = networks(state, module)
    fitting = {prefix: part for prefix, part in found.items() if _same_shapes(part, own)} or found
    if fitting:
        prefix, part = next(iter(fitting.items()))
        if not all(_same_values(part, other, own) for other in fitting.values()):
            names = [_shown(one) for one in fitting if one]
            raise FeintError(
                f"The file holds {len(fitting)} different networks that fit the model "
                f"({', '.join(names)}), such as trained weights and their moving average; name "
                f"the one that you deploy, as in --weights FILE#{names[-1]}."
            )
        _require_whole(state, prefix, fitting.keys() - {prefix})
        # What belongs to none of the module's parts, and is no layer, serves a loss or a metric.
        children = {key.partition(".")[0] for key in own}
        state = {
            k: v for k, v in part.items() if k.partition(".")[0] in children or _is_layer(k, v)
        }
    else:
        nested = (_under(state, f"{key}.") for key in _CHECKPOINT_KEYS)
        state = {_plain(key): value for key, value in next(filter(None, nested), state).items()}
    with explained("The weights do not fit the model", "give the file saved from this model"):
        module.load_state_dict(state)


def _shown(prefix: str) -> str:
    return prefix.removeprefix("state_dict.").removesuffix(".") or "state_dict"


def _is_layer(key: str, value: Any) -> bool:
    """Whether it is a layer's matrix or kernel, unlike the class weights of a loss."""
    return key.rpartition(".")[2] == "weight" and isinstance(value, Tensor) and value.ndim > 1


def _require_whole(state: Mapping[str, Any], prefix: str, twins: set[str]) -> None:
    """Refuse to drop layers that lie beside the network at `prefix`, such as a separate head."""
    home = "state_dict." * prefix.startswith("state_dict.")
    if prefix.removesuffix(".") in _CHECKPOINT_KEYS and not home:
        return  # beside it lie the checkpoint's other entries
    for key, value in state.items():
        inside = key.replace("._orig_mod.", ".").startswith((prefix, *twins))
        if key.startswith(home) and not inside and _is_layer(key, value):
            raise FeintError(
                f"The model fits the part {_shown(prefix)} of the file, which has other layers "
                f"too, such as {key.removeprefix(home)}; build the whole network, or if that part "
                f"is all that you deploy, give --weights FILE#{_shown(prefix)}."
            )


def _same_shapes(part: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    pairs = ((part.get(key, value), value) for key, value in own.items())
    return all(getattr(a, "shape", None) == b.shape for a, b in pairs if type(b) is Tensor)


def _same_values(one: Mapping[str, Any], other: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    pairs = ((one.get(key), other.get(key)) for key in own if one is not other)
    return all(a.equal(b) for a, b in pairs if isinstance(a, Tensor) and isinstance(b, Tensor))
