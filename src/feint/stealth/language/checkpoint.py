"""The tensors of a Hugging Face checkpoint, read when asked for. None of its code is run.

The files are those that `from_pretrained` would load. Where it could load anything else, or
fail, `Checkpoint.unread` says so.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from io import FileIO
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from feint.errors import FeintError, brief, explained, extra

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_config.json"

#: How many numbers are read at a time: few enough to stay in the processor's cache.
CHUNK = 2**19

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}

#: Entries of config.json that make the model something other than its tensors show.
_BEYOND_TENSORS = {
    "auto_map": "it comes with code of its own (auto_map), which may do anything",
    "custom_pipelines": "it comes with code of its own (custom_pipelines), which may do anything",
    "configuration_files": "its configuration depends on the version of transformers",
    "quantization_config": "its weights are quantised; scan the model that it was made from",
}

#: Settings by which a folder sends `from_pretrained` to code, or to files of its own choice.
_POINTERS = (
    *("auto_map", "custom_pipelines", "transformers_weights"),
    *("attn_implementation", "_attn_implementation", "_attn_implementation_internal"),
    *("experts_implementation", "_experts_implementation", "_experts_implementation_internal"),
)

#: The path of one of a checkpoint's files by its name, or None if there is no such file.
_Fetch = Callable[[str], Path | None]


class Unreadable(Exception):
    """Why the weights cannot be read."""


@dataclass
class Checkpoint:
    """A model's configuration and tensors, in safetensors files or in memory."""

    name: str
    config: dict[str, Any]
    #: The folder that holds config.json; None for a model in memory.
    folder: Path | None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    #: Why these tensors may not be the whole model, as a clause; None if they are.
    unread: str | None = None
    #: Each tensor's file, and the position of its first byte there.
    stored: dict[str, tuple[Path, int]] = field(default_factory=dict, repr=False)
    #: The path of any other of its files, downloaded if need be; None if there is no such file.
    fetch: _Fetch = field(default=lambda _: None, repr=False, compare=False)
    _in_memory: Mapping[str, Tensor] = field(default_factory=dict, repr=False)

    @property
    def files(self) -> list[Path]:
        """The safetensors files; none for a model in memory."""
        return sorted({path for path, _ in self.stored.values()})

    def without_code(self) -> Checkpoint:
        """The same tensors, as a model of transformers' own architecture and nothing more."""
        config = without_pointers(self.config)
        unread = self.unread
        if self.shapes and unread == _beyond_tensors(self.config):
            unread = _beyond_tensors(config)
        return replace(self, config=config, unread=unread)

    def tensor(self, name: str, rows: slice | None = None) -> Tensor:
        """A tensor as stored, or a run of `rows` along its first axis, on the CPU.

        For a model in memory it may be the model's own tensor: copy it before writing to it.
        """
        if name in self._in_memory:
            whole = self._in_memory[name]
            return (whole if rows is None else whole[rows]).cpu()
        shape, dtype = self.shapes[name], self.dtypes[name]
        path, offset = self.stored[name]
        if rows is not None:
            start, stop, _ = rows.indices(shape[0])
            offset += start * math.prod(shape[1:]) * dtype.itemsize
            shape = (max(stop - start, 0), *shape[1:])
        values = torch.empty(shape, dtype=dtype)
        with _opened(path, offset) as file:
            _fill(values, file)
        return values

    def chunks(self, name: str, start: int = 0, stop: int | None = None) -> Iterator[Tensor]:
        """A tensor's rows from `start` to `stop`, a few at a time (rows × the last axis).

        All axes but the last count as rows. Each chunk is overwritten by the next.
        """
        *leading, length = self.shapes[name] or (1,)
        if not length:
            return
        stop = math.prod(leading) if stop is None else stop
        step = max(CHUNK // length, 1)
        runs = ((at, min(at + step, stop)) for at in range(start, stop, step))
        if name in self._in_memory:
            whole = self._in_memory[name].reshape(-1, length)
            yield from (whole[first:last].cpu() for first, last in runs)
            return
        buffer = torch.empty(min(step, stop - start), length, dtype=self.dtypes[name])
        path, offset = self.stored[name]
        with _opened(path, offset + start * length * buffer.itemsize) as file:
            for first, last in runs:
                yield _fill(buffer[: last - first], file)


@contextmanager
def _opened(path: Path, offset: int) -> Iterator[FileIO]:
    with explained(f"{path} could not be read", "try again"), FileIO(path) as file:
        file.seek(offset)
        yield file


def _fill(values: Tensor, file: FileIO) -> Tensor:
    """Read into a tensor. The pages of a memory map would add up to the size of the file."""
    left = values.view(-1).view(torch.uint8).numpy().data if values.numel() else memoryview(b"")
    while len(left):
        count = file.readinto(left)
        if not count:
            raise FeintError(f"{file.name} was cut short while it was read; try again.")
        left = left[count:]
    return values


def open_checkpoint(source: str | Path | nn.Module | Checkpoint) -> Checkpoint:
    """Open `hf:NAME`, `hf:FOLDER`, a folder, or a transformers model in memory.

    Of a model on the Hub, only the configuration and the safetensors weights are downloaded.
    """
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, nn.Module):
        return _of_module(source)
    return _of_files(str(source), _fetcher(source))


def config_of(source: str) -> dict[str, Any] | None:
    """The configuration alone, of a model in a folder or on the Hub. None if it is an adapter."""
    fetch = _fetcher(source)
    path = fetch(CONFIG)
    return None if path is None and fetch(ADAPTER) else _config(source, path)


def _fetcher(source: str | Path) -> _Fetch:
    name = str(source).removeprefix("hf:")
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return _in_folder(folder)
    if folder.is_file():
        raise FeintError(f"{name} is a file; give the folder that holds it and {CONFIG}.")
    if not str(source).startswith("hf:") or folder.is_absolute() or name.startswith("."):
        raise FeintError(f"There is no folder {name}; a model on the Hub is named hf:OWNER/NAME.")
    return _on_hub(name)


def _of_module(module: nn.Module) -> Checkpoint:
    settings = getattr(module, "config", None)
    if settings is None or not hasattr(settings, "to_dict"):
        raise FeintError(f"{type(module).__name__} has no `config`; give a model of transformers.")
    tensors = {k: v for k, v in module.state_dict().items() if isinstance(v, Tensor)}
    config = settings.to_dict()
    unread = _beyond_tensors(config)
    if not type(module).__module__.startswith("transformers."):
        unread = f"its class, {type(module).__name__}, is not one of transformers' own"
    if any(tensor.is_meta for tensor in tensors.values()):
        tensors, unread = {}, "some of its weights are not in memory; scan its folder"
    return Checkpoint(
        name=type(module).__name__,
        config=config,
        folder=None,
        shapes={name: tuple(tensor.shape) for name, tensor in tensors.items()},
        dtypes={name: tensor.dtype for name, tensor in tensors.items()},
        unread=unread,
        _in_memory=tensors,
    )


def _in_folder(folder: Path) -> _Fetch:
    return lambda file: folder / file if (folder / file).is_file() else None


def _on_hub(name: str) -> _Fetch:
    """Download files one by one, all from the commit that the first came from."""
    hub, errors = extra("huggingface_hub", "hf"), extra("huggingface_hub.errors", "hf")
    commit: str | None = None

    def fetch(file: str) -> Path | None:
        nonlocal commit
        with explained(f"{name} could not be downloaded", "check the name, or give a folder"):
            try:
                path = Path(hub.hf_hub_download(name, file, revision=commit))
            except errors.EntryNotFoundError as error:
                if isinstance(error, errors.LocalEntryNotFoundError) and file == CONFIG:
                    raise
                return None
        commit = commit or path.parent.name
        return path

    return fetch


def _config(name: str, path: Path | None) -> dict[str, Any]:
    if path is None:
        raise FeintError(f"{name} has no {CONFIG}; give a model as `save_pretrained` writes it.")
    with explained(f"{path} could not be read", "it must be a JSON object, in UTF-8"):
        return {**json.loads(path.read_text(encoding="utf-8-sig"))}


def _of_files(name: str, fetch: _Fetch) -> Checkpoint:
    path, adapter = fetch(CONFIG), fetch(ADAPTER)
    if adapter is not None and path is None:
        return Checkpoint(name, {}, adapter.parent, unread="it is an adapter; merge it first")
    config = _config(name, path)
    assert path is not None
    checkpoint = Checkpoint(name, config, path.parent, unread=_beyond_tensors(config), fetch=fetch)
    if adapter is not None:
        checkpoint.unread = "it holds an adapter, which changes the weights; merge it first"
    try:
        for file in _weight_files(config, fetch):
            _list_tensors(file, checkpoint)
    except Unreadable as reason:
        return Checkpoint(name, config, path.parent, unread=checkpoint.unread or str(reason))
    return checkpoint


def without_pointers(settings: Any) -> Any:
    """Settings from a JSON file, without those that point to code or to other files."""
    if not isinstance(settings, dict):
        return settings
    return {key: without_pointers(part) for key, part in settings.items() if key not in _POINTERS}


def _beyond_tensors(config: Mapping[str, Any]) -> str | None:
    return next((why for key, why in _BEYOND_TENSORS.items() if config.get(key)), None)


def _weight_files(config: Mapping[str, Any], fetch: _Fetch) -> list[Path]:
    """The files that `from_pretrained` would load, by its order of preference."""

    def needed(file: object, ending: str) -> Path:
        parts = PurePosixPath(str(file).replace("\\", "/"))
        if parts.is_absolute() or ".." in parts.parts or ":" in str(file):
            raise Unreadable(f"it names a file outside its folder, {file}")
        if not str(file).endswith(ending):
            raise Unreadable(f"it loads {file}, which is not a safetensors file")
        path = fetch(str(file))
        if path is None:
            raise Unreadable(f"{file} is missing")
        return path

    named = config.get("transformers_weights")
    if named is not None:
        if not str(named).endswith(".index.json"):
            return [needed(named, ".safetensors")]
        index: Path | None = needed(named, ".safetensors.index.json")
    elif single := fetch(WEIGHTS):
        return [single]
    else:
        index = fetch(INDEX)
    if index is None:
        raise Unreadable(f"it has no {WEIGHTS}, and weights in a pickle are not opened")
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Unreadable(f"{index.name} is damaged ({brief(error)})") from error
    return [needed(shard, ".safetensors") for shard in shards]


def _list_tensors(path: Path, checkpoint: Checkpoint) -> None:
    """Add all that a file holds: `from_pretrained` also loads tensors that the index omits."""
    try:
        with safe_open(path, "numpy"):  # checks that the tensors fill the file, with no overlap
            pass
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, ValueError, SafetensorError) as error:
        raise Unreadable(f"{path.name} is damaged or cut short ({brief(error)})") from error
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if name in checkpoint.shapes:
            raise Unreadable(f"two of its files hold {name}")
        if not isinstance(entry, dict) or entry["dtype"] not in _DTYPES:
            raise Unreadable(f"{name} is stored in a number format that Feint does not read")
        checkpoint.shapes[name] = tuple(entry["shape"])
        checkpoint.dtypes[name] = _DTYPES[entry["dtype"]]
        checkpoint.stored[name] = (path, 8 + length + entry["data_offsets"][0])
