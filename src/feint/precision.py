"""Float32 arithmetic in full, on hardware that would round it to TF32 or bfloat16."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def _backends() -> list[Any]:
    """The backends that have an `fp32_precision` setting, which came with PyTorch 2.9."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return []
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    return [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]


def _set(matmul: str, cudnn: bool, precisions: list[str]) -> None:
    """The older flags go first, since setting one overwrites the newer ones."""
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = cudnn
    for backend, precision in zip(_backends(), precisions, strict=True):
        backend.fp32_precision = "none"  # it inherits its parent's setting, if that is the same
        if backend.fp32_precision != precision:
            backend.fp32_precision = precision


@contextmanager
def full_float32() -> Iterator[None]:
    """Turn the rounding and any outer `autocast` off, and restore the user's flags afterwards.

    An example that lies just over the boundary in TF32 may not fool the model in float32. Both
    generations of flags are set, because PyTorch raises on reading an older one if they disagree.
    """
    precisions = [backend.fp32_precision for backend in _backends()]
    for backend in _backends():
        backend.fp32_precision = "ieee"
    matmul = torch.get_float32_matmul_precision()
    try:
        cudnn = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with "ieee"
        cudnn = True
    try:
        _set("highest", False, ["ieee"] * len(precisions))
        with ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
                stack.enter_context(torch.autocast(device, enabled=False))
            yield
    finally:
        _set(matmul, cudnn, precisions)
