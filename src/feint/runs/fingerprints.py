"""Digests that tell whether a model, or some data, is exactly what a run was made with."""

from __future__ import annotations

import hashlib
import inspect
import linecache
import re
import site
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.data.shards import Shard
from feint.errors import explained
from feint.models.functions import Function, is_estimator
from feint.models.load import LoadedModel
from feint.models.packed import packed_tensors
from feint.runs.format import FORMAT

#: Installed code is covered by its version, and by the probe's outputs.
INSTALLED = (
    *(sysconfig.get_path(kind) for kind in ("purelib", "stdlib")),
    *site.getsitepackages(),
    str(Path(__file__).parents[1]),
)


def digest(parts: Iterable[Tensor | bytes | str]) -> str:
    """A SHA-256 of tensors, with their shapes and types, and of text."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            total.update(f"{part.dtype}{tuple(part.shape)}".encode())
            plain = part.dequantize() if part.is_quantized else part.to_dense()
            total.update(plain.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            content = part if isinstance(part, bytes) else part.encode(errors="replace")
            total.update(hashlib.sha256(content).digest())
    return total.hexdigest()


@cache
def of_feint() -> str:
    """Feint's own code and templates. Equal digests mean equal reports."""
    root = Path(__file__).parents[1]
    files = [*root.rglob("*.py"), *root.glob("report/templates/*")]
    return digest(sorted(file.read_text("utf-8") for file in files))


def of_shard(shard: Shard) -> str:
    return digest([shard.indices, shard.x.float(), shard.y])


def _reached(model: Any) -> Iterator[Any]:
    """The model, or for a plain function, that and the objects that it closes over or names."""
    function = model.function if isinstance(model, Function) else None
    if function is None:
        yield model
        return
    if isinstance(function, partial):
        yield from (*function.args, *function.keywords.values())
        function = function.func
    yield from (function, getattr(function, "__self__", None))
    with suppress(TypeError, ValueError):
        held = inspect.getclosurevars(function)
        yield from (*held.nonlocals.values(), *held.globals.values())


def _weights(things: list[Any]) -> Iterator[Tensor]:
    for thing in things:
        if isinstance(thing, nn.Module):
            loose = (value for part in thing.modules() for value in vars(part).values())
            values = (*thing.parameters(), *thing.buffers(), *loose)
            yield from (value for value in values if isinstance(value, Tensor))
        elif isinstance(thing, np.ndarray) and thing.dtype.kind in "biuf":
            yield torch.frombuffer(bytearray(thing.tobytes() or b"0"), dtype=torch.uint8)
        elif isinstance(thing, Tensor):
            yield thing


def _code(things: list[Any]) -> Iterator[str]:
    """Each module's structure, and the files in which the user's own code stands."""
    files = set()
    for thing in things:
        parts = [thing]
        if isinstance(thing, nn.Module):
            yield re.sub(r" at 0x\w+", "", str(thing))
            parts = [getattr(kind, "forward", None) for kind in set(map(type, thing.modules()))]
        files |= {part.__code__.co_filename for part in parts if inspect.isfunction(part)}
    own = [file for file in files if not file.startswith((*INSTALLED, "<eval_with_key"))]
    for file in own:
        linecache.checkcache(file)
    yield from sorted("".join(linecache.getlines(file)) for file in own)


def _fitted_state(estimator: Any) -> Iterator[Tensor | bytes | str]:
    from feint.models.sklearn_state import parts  # SciPy is slow to import

    with explained("The estimator's state cannot be read", "check that it can be pickled"):
        for part in parts(estimator):
            if isinstance(part, np.ndarray):
                yield from (f"{part.dtype}{part.shape}", part.tobytes())
            elif inspect.isfunction(part):
                yield from (part.__qualname__, *_code([part]))
            else:
                yield part


def of_model(loaded: LoadedModel, format: int = FORMAT, packed: bool = True) -> dict[str, str]:
    """Digests of a model's `weights` and `code` (graph or source files), by this format's rule.

    Without `packed`, the weights of PyTorch's quantised layers are left out.
    """
    if (estimator := loaded.estimator) is not None:
        from feint.models.sklearn_state import pickle_hash

        state = [pickle_hash(estimator)] if format == 1 else _fitted_state(estimator)
        return {"weights": digest(state), "code": digest([type(estimator).__name__])}
    if loaded.onnx is not None:
        parts = {"weights": loaded.onnx.graph.initializer, "code": loaded.onnx.graph.node}
        return {name: digest(one.SerializeToString() for one in parts[name]) for name in parts}
    if isinstance(loaded.module, Function) and (definition := loaded.module.definition()):
        weights, code = definition
        text = [one for one in code if isinstance(one, str)]
        return {"weights": digest(weights), "code": digest(chain(text, _code(code)))}
    things = list(_reached(loaded.module))
    held = [one for one in things if format > 1 and is_estimator(one) and not inspect.isclass(one)]
    fitted = (part for one in held for part in _fitted_state(one))
    modules = [one for one in things if packed and isinstance(one, nn.Module)]
    values = chain(_weights(things), fitted, *map(packed_tensors, modules))
    return {"weights": digest(values), "code": digest(_code(things))}


def as_stored(
    loaded: LoadedModel, stored: str, format: int = FORMAT
) -> tuple[dict[str, Any], list[str]]:
    """The digests to hold against a run's, whose weights' is `stored`; and what they cannot check.

    A run may have been stored with a digest that leaves packed weights out.
    """
    now = of_model(loaded, format)
    if now["weights"] != stored and (bare := of_model(loaded, format, False))["weights"] == stored:
        return bare, ["The packed int8 weights, which this run's fingerprint leaves out."]
    return now, []
