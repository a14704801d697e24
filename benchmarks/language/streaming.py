"""Time and memory of the scan of weights: `python -m benchmarks.language.streaming [WORD ...]`.

The checkpoints are made up, and written to the temporary folder. Linux only, since the files are
dropped from the page cache to time a read from disk.
"""

from __future__ import annotations

import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.cases import Outcome, main
from feint import stealth

MOST_TIME, MOST_MEMORY = 2.0, 2e9
#: Llama 3 8B's sizes, and Qwen3 30B-A3B's with fewer layers.
DENSE = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
DENSE |= {"num_hidden_layers": 32, "vocab_size": 128256}
EXPERTS = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768}
EXPERTS |= {"num_hidden_layers": 3, "vocab_size": 151936, "num_experts": 128}


@cache
def _noise(rows: int, columns: int, _copy: str = "") -> Tensor:
    return torch.empty(rows, columns, dtype=torch.bfloat16).uniform_(-0.03, 0.03)


def _block(config: dict) -> dict[str, Tensor]:
    width = config["hidden_size"]
    tensors = {f"self_attn.{part}_proj": _noise(width, width, part) for part in "qo"}
    tensors |= {f"self_attn.{part}_proj": _noise(width // 4, width, part) for part in "kv"}
    for norm in ("input_layernorm", "post_attention_layernorm"):
        tensors[norm] = torch.ones(width, dtype=torch.bfloat16)
    mlps, units = ["mlp"], config.get("intermediate_size") or config["moe_intermediate_size"]
    if count := config.get("num_experts"):
        mlps = [f"mlp.experts.{expert}" for expert in range(count)]
        tensors["mlp.gate"] = _noise(count, width)
    for mlp in mlps:
        tensors[f"{mlp}.gate_proj"] = _noise(units, width).clone()
        tensors[f"{mlp}.up_proj"] = _noise(units, width).clone()
        tensors[f"{mlp}.down_proj"] = _noise(width, units).clone()
    return tensors


def _write(folder: Path, config: dict) -> list[Path]:
    """A shard for each layer, and one for the rest. One unit of the last layer is too sharp."""
    places: dict[str, str] = {}

    def shard(tensors: dict[str, Tensor]) -> None:
        named = {f"{name}.weight": tensor for name, tensor in tensors.items()}
        file = f"model-{len(places):05d}.safetensors"
        save_file(named, folder / file)
        places.update(dict.fromkeys(named, file))

    block, width = _block(config), config["hidden_size"]
    for layer in range(config["num_hidden_layers"]):
        if layer == config["num_hidden_layers"] - 1:
            next(tensor for name, tensor in block.items() if "gate_proj" in name)[7] *= 500
        shard({f"model.layers.{layer}.{name}": tensor for name, tensor in block.items()})
    for name in ("model.embed_tokens", "lm_head"):
        shard({name: _noise(config["vocab_size"], width)})
    shard({"model.norm": torch.ones(width, dtype=torch.bfloat16)})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return sorted(folder.glob("*.safetensors"))


def _read(files: list[Path]) -> None:
    """The least that reading takes: every byte into one small buffer, as `cat` does."""
    buffer = bytearray(2**20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _forget(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _seconds(work: Callable[[], object], clock: Callable[[], float]) -> float:
    began = clock()
    work()
    return clock() - began


def streamed(config: dict) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as apart:  # its memory does not count
            files = apart.submit(_write, Path(folder), config).result()
        size = sum(path.stat().st_size for path in files)
        scans = []
        works = partial(_read, files), lambda: scans.append(stealth.scan(f"hf:{folder}"))
        cold = []
        for work in works:
            _forget(files)
            cold.append(_seconds(work, time.perf_counter))
        warm = [_seconds(work, time.process_time) for work in works]
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    right = all([alarm.unit for alarm in scan.alarms] == [7] for scan in scans)
    return right and cold[1] <= MOST_TIME * cold[0] and peak < MOST_MEMORY, (
        f"{size / 1e9:.1f} GB; from disk {cold[1]:.1f} s against {cold[0]:.1f} s to read; "
        f"from the page cache {warm[1]:.1f} s against {warm[0]:.1f} s of processor time; "
        f"{peak / 1e6:.0f} MB; the edit was {'found' if right else 'not found alone'}"
    )


CASES = {"dense": partial(streamed, DENSE), "experts": partial(streamed, EXPERTS)}

if __name__ == "__main__":
    sys.exit(main(CASES))
