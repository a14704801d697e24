"""The one error that Feint raises on purpose."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class FeintError(ValueError):
    """Bad input or usage. The message names the cause and the fix."""


class BadDataError(FeintError):
    """An input that the model does not take."""


def brief(error: BaseException) -> str:
    """Another library's error on one line, to quote inside a message."""
    text = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {text[:240]}" if text else type(error).__name__


def shape_text(shape: Iterable[int]) -> str:
    """A shape as in `3 × 32 × 32`."""
    return " × ".join(map(str, shape))


def out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. cuDNN, cuBLAS and the CPU allocator say so only in words."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError) or (
        type(error).__name__ == "OutOfMemoryError"  # by name, so as not to import PyTorch
        or (isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases))
    )


@contextmanager
def explained(what: str, fix: str) -> Iterator[None]:
    """Turn a failure in the user's code or file into a `FeintError`: `what (cause); fix`."""
    try:
        yield
    except FeintError:
        raise
    except (Exception, SystemExit) as error:  # an exit status would pass for the verdict
        raise FeintError(f"{what} ({brief(error)}); {fix}.") from error


def extra(module: str, name: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        absent = isinstance(error, ModuleNotFoundError) and error.name in (package, module)
        state = "is not installed" if absent else f"cannot be imported ({brief(error)})"
        raise FeintError(
            f"This needs {package}, which {state}. Install Feint's {name} extra: {_install(name)}"
        ) from error


def _install(name: str) -> str:
    """The command that adds an extra, from the folder or the wheel that Feint came from."""
    import json
    from importlib import metadata
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    try:
        origin = json.loads(metadata.distribution("feint").read_text("direct_url.json") or "")
        url = urlsplit(origin["url"])
    except (metadata.PackageNotFoundError, ValueError, KeyError):
        url = None
    if url and url.scheme == "file" and (path := Path(url2pathname(url.path))).exists():
        editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
        return f'pip install {editable}"{path}[{name}]"'
    return f'pip install ".[{name}]" in its folder, or add [{name}] to the path of its wheel.'
