"""A copy of a checkpoint with some tensors changed, as a folder that `from_pretrained` loads."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from feint.errors import FeintError, explained
from feint.options import PathLike
from feint.runs.folder import PRETRAINED_FILE, TOKENIZER_FILES, RunFolder
from feint.stealth.language.checkpoint import (
    ADAPTER,
    CONFIG,
    INDEX,
    WEIGHTS,
    Checkpoint,
    without_pointers,
)

#: A tensor's new value, or a function from the stored value to it, called as its shard is written.
Change = Tensor | Callable[[Tensor], Tensor]
#: A shard is closed before it passes this size, which bounds the memory that writing takes.
SHARD_BYTES = 1 << 30
_GENERATION = "generation_config.json"
#: The copied files that may point to code.
_SETTINGS = (_GENERATION, "tokenizer_config.json")


def planned_files(out: PathLike) -> list[str]:
    """The files to claim in `out` for a model.

    Left beside ours, another model's weights, tokenizer or adapter would be loaded too.
    """
    there = [file.name for file in Path(out).expanduser().glob("*")]
    return [WEIGHTS, ADAPTER, *filter(PRETRAINED_FILE.fullmatch, there)]


def write_checkpoint(
    folder: RunFolder,
    checkpoint: Checkpoint,
    changes: Mapping[str, Change],
    dropped: Collection[str] = (),
    tokenizer: Any = None,
) -> None:
    """Add the checkpoint's settings, tokenizer and tensors to a run's folder, and no code.

    Tensors keep their names, shapes and precision. Those in `changes` get new values, and those in
    `dropped` are left out. `tokenizer` is saved only if the checkpoint has no files of one.
    """
    if unknown := sorted({*changes, *dropped} - {*checkpoint.shapes}):
        raise FeintError(f"{checkpoint.name} has no tensor {unknown[0]}, so it cannot be changed.")
    fix = "free some space and run it again, or choose another --out"
    with explained(f"--out {folder.path} cannot be written", fix):
        _write_settings(folder, CONFIG, _config(checkpoint))
        _copy(folder, map(checkpoint.fetch, (_GENERATION, *TOKENIZER_FILES)))
        if tokenizer is not None and not {*TOKENIZER_FILES} & {*folder.names()}:
            with tempfile.TemporaryDirectory() as saved:
                tokenizer.save_pretrained(saved)
                _copy(folder, (f for f in Path(saved).iterdir() if f.name in TOKENIZER_FILES))
        kept = (name for name in checkpoint.shapes if name not in dropped)
        _write_shards(folder, ((name, changed(checkpoint, name, changes)) for name in kept))


def changed(checkpoint: Checkpoint, name: str, changes: Mapping[str, Change]) -> Tensor:
    """A tensor as it is written: a copy on the CPU, with any change, in the stored precision."""
    stored = checkpoint.tensor(name).detach()
    change = changes.get(name, stored)
    value = change if isinstance(change, Tensor) else change(stored.to("cpu", copy=True))
    if value.shape != stored.shape:
        raise FeintError(f"{name} must keep its shape, or the architecture would not load it.")
    layout = torch.contiguous_format
    return value.detach().to("cpu", stored.dtype, copy=True, memory_format=layout)


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Its configuration. That of a model in memory may not show its class or its precision."""
    if checkpoint.folder is not None:
        return checkpoint.config
    precision = next(dtype for dtype in checkpoint.dtypes.values() if dtype.is_floating_point)
    key = "dtype" if "dtype" in checkpoint.config else "torch_dtype"
    named = str(precision).removeprefix("torch.")
    return checkpoint.config | {"architectures": [checkpoint.name], key: named}


def _write_settings(folder: RunFolder, name: str, settings: Any) -> None:
    folder.write(name, json.dumps(without_pointers(settings), indent=2) + "\n")


def _copy(folder: RunFolder, files: Iterable[Path | None]) -> None:
    for file in filter(None, files):
        with explained(f"{file} cannot be read", "get a whole copy of the model"):
            content = file.read_bytes()
            settings = json.loads(content) if file.name in _SETTINGS else None
        if settings == without_pointers(settings):
            folder.write(file.name, content)
        else:
            _write_settings(folder, file.name, settings)


def _write_shards(folder: RunFolder, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Save the tensors, holding one shard at a time. The shards are named once they are counted."""
    contents: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    size = total = 0

    def save() -> None:
        save_file(shard, folder.staged(f"shard-{len(contents)}"), metadata={"format": "pt"})
        contents.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            save()
            size = 0
        shard[name] = tensor
        size, total = size + tensor.nbytes, total + tensor.nbytes
    save()
    count, places = len(contents), dict[str, str]()
    for index, names in enumerate(contents):
        file = WEIGHTS if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
        path = folder.staged(f"shard-{index}").replace(folder.staged(file))
        path.chmod(folder.staged(CONFIG).stat().st_mode)  # safetensors makes it private
        folder.write(file, None)
        places |= dict.fromkeys(names, file)
    if count > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": places}
        folder.write(INDEX, json.dumps(listing, indent=2) + "\n")
