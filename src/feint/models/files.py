"""Files that hold a whole model. Loading one runs no code from it unless it is trusted."""

from __future__ import annotations

import copy
import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from feint import limits
from feint.errors import FeintError, explained, extra
from feint.models.eval_mode import allow_modes
from feint.models.trees import boosters


def _refuse_text(path: Path) -> None:
    """Refuse JSON, text and empty files, which would be mistaken for pickles."""
    start = boosters.beginning(path)[:1]
    kind = {b"": "empty", b"{": "JSON", b"[": "JSON"}.get(start)  # no pickle begins so
    if kind or (path.suffix.lower() in (".json", ".txt") and start.isascii()):
        raise FeintError(
            f"{path} is {kind or 'text'}, and holds no model that Feint can read; "
            "save boosted trees with save_model, or give file.py:factory, with a factory that "
            "loads the model with its own library."
        )


def file_format(path: Path) -> str:
    """Whether a model file is a pickle, an exported program or TorchScript, in those words."""
    if not zipfile.is_zipfile(path):
        return "a pickle"
    with zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    if path.suffix.lower() == ".pt2":
        return "an exported program"
    return "TorchScript" if "constants.pkl" in names else "a pickle"


def read_model(path: Path, trust: bool, device: torch.device | str) -> Any:
    """The module or estimator in a file, or a dict if it holds weights alone."""
    fix = "check that it is a whole model, saved by its library"
    with explained(f"{path} cannot be loaded", fix):
        limits.require_file(path, limits.MODEL_BYTES)
        if path.suffix.lower() == ".safetensors":
            return {}
        if path.suffix.lower() == ".skops":
            skops = extra("skops.io", "skops")
            unknown = skops.get_untrusted_types(file=path)
            if unknown and not trust:
                raise FeintError(
                    f"{path} holds {unknown[0]}, which skops cannot vouch for; add --trust if you "
                    "trust the file."
                )
            return skops.load(path, trusted=unknown)
        if (trees := boosters.read_file(path)) is not None:
            return trees
        _refuse_text(path)
        kind = file_format(path)
        if not trust and path.suffix.lower() == ".ckpt":
            raise FeintError(
                f"{path} is named like a checkpoint, which holds no model's code; give "
                f"file.py:factory or file.py:Class, and --weights {path}. If it is a pickled model "
                "that you trust, add --trust."
            )
        if not trust:
            raise FeintError(
                f"{path} is {kind}, which can run code as it loads; add --trust if you trust the "
                "file, or if it holds weights alone, give file.py:factory with --weights."
            )
        if kind == "TorchScript":
            return torch.jit.load(path, map_location=device)
        if kind == "an exported program":
            from torch.export.passes import move_to_device_pass  # its graph may name a device

            module = move_to_device_pass(torch.export.load(path), device).module()
            allow_modes(module)
            return module
        if path.suffix.lower() in (".pkl", ".pickle", ".joblib") and not zipfile.is_zipfile(path):
            import joblib

            return joblib.load(path)
        return torch.load(path, map_location="cpu", weights_only=False)


def exported(module: nn.Module, x: Tensor, fixed: int | None = None) -> bytes:
    """The module as a `.pt2` file, for any batch size unless one is `fixed`."""
    module, out = copy.deepcopy(module).cpu(), io.BytesIO()
    with explained("The model cannot be exported", "use Feint from Python, which returns a module"):
        example = x.new_zeros(fixed or 2, *x.shape[1:], device="cpu")  # stored, so not real data
        batch = None if fixed else ({0: torch.export.Dim.AUTO},)
        program = torch.export.export(module, (example,), dynamic_shapes=batch, strict=False)
        torch.export.save(program, out)
    return out.getvalue()
