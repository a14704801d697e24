"""Models from a module, a Python factory or timm."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from feint.core.errors import FeintError, explained
from feint.io.classes import Classes
from feint.io.images import ImageNeeds

_FORMS = "give file.py:factory, package.module:factory, timm:NAME or a .pt2 file"


@dataclass
class Loaded:
    """A module that takes inputs in the user's units, and what is known about it."""

    module: nn.Module
    name: str
    needs: ImageNeeds = field(default_factory=ImageNeeds)
    classes: Classes = field(default_factory=Classes)


def load_model(
    model: nn.Module | str, weights: str | os.PathLike[str] | None = None, trust: bool = False
) -> Loaded:
    """The model that `model` is or names."""
    if isinstance(model, nn.Module):
        if weights is not None:
            raise FeintError("Feint does not change your module; load the weights into it first.")
        return Loaded(model, type(model).__name__, ImageNeeds(_channels(model)))
    if not isinstance(model, str | os.PathLike):
        raise FeintError(f"The model is a {type(model).__name__}; pass an nn.Module, or {_FORMS}.")
    spec = str(model)
    source, _, name = spec.rpartition(":")
    state = None if weights is None else read_weights(Path(weights).expanduser())
    if spec.startswith("timm:"):
        return _from_timm(spec.removeprefix("timm:"), state)
    if spec.lower().endswith(".pt2"):
        module = _load_exported(Path(spec).expanduser(), trust)
    elif not source or not name.isidentifier():
        raise FeintError(f"{spec} does not say how to build a model; {_FORMS}.")
    else:
        module = _build(source, name)
    if state is not None:
        _load_weights(module, state)
    return Loaded(module, spec, ImageNeeds(_channels(module)))


def _channels(module: nn.Module) -> int | None:
    first = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)
    return first.in_channels if first is not None and first.in_channels in (1, 3) else None


def _import(source: str) -> ModuleType:
    """Import a file or a module, which may import its neighbours as it would if run by Python."""
    path = Path(source).expanduser()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise FeintError(f"{source} does not exist; check the path to the model's Python file.")
    home = str(path.resolve().parent if is_file else Path.cwd())
    if home not in sys.path:
        sys.path.insert(0, home)
    if not is_file:
        return importlib.import_module(source)
    spec = importlib.util.spec_from_file_location(f"_feint_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _build(source: str, name: str) -> nn.Module:
    with explained(
        f"{source} could not be imported", "check that Python can import it without exiting"
    ):
        factory = getattr(_import(source), name, None)
    if factory is None:
        raise FeintError(f"{source} defines no {name}; name a function that returns the model.")
    with explained(f"{name}() failed", "it must build the model when called with no arguments"):
        module = factory if isinstance(factory, nn.Module) else factory()
    if not isinstance(module, nn.Module):
        raise FeintError(f"{name}() returned a {type(module).__name__}; return an nn.Module.")
    return module


def _load_exported(path: Path, trust: bool) -> nn.Module:
    if not path.is_file():
        raise FeintError(f"{path} does not exist; check the path to the model.")
    if not trust:
        raise FeintError(
            f"{path} is in PyTorch's export format, which can run code as it loads; add --trust "
            "if you trust the file."
        )
    with explained(f"{path} cannot be loaded", "save it again with torch.export.save"):
        module = torch.export.load(path).module()
    for refusal in ("train", "eval"):  # an exported graph has no modes, and raises if asked
        vars(module).pop(refusal, None)
    return module


def exported(module: nn.Module, x: Tensor) -> bytes:
    """The module as a `.pt2` file for any batch size, which `torch.export.load` opens."""
    module, out = copy.deepcopy(module).cpu().eval(), io.BytesIO()
    with explained("The model cannot be exported", "use Feint from Python, which returns a module"):
        example = x.new_zeros(2, *x.shape[1:], device="cpu")  # stored in the file, so not real data
        batch = ({0: torch.export.Dim.AUTO},)
        program = torch.export.export(module, (example,), dynamic_shapes=batch, strict=False)
        torch.export.save(program, out)
    return out.getvalue()


def read_weights(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise FeintError(f"--weights {path} does not exist; check the path.")
    fix = "save the model's state_dict() with torch.save or as .safetensors"
    with explained(f"--weights {path} is not a file of plain tensors", fix):
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)  # runs no code
        return dict(state.get("state_dict", state))


def _load_weights(module: nn.Module, state: Mapping[str, Any]) -> None:
    if state.keys() != module.state_dict().keys():
        state = {str(key).removeprefix("module."): value for key, value in state.items()}
    with explained("The weights do not fit the model", "give the file saved from this model"):
        module.load_state_dict(state)


class Normalised(nn.Module):
    """A network behind its own `(x - mean) / std`."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.network((x - self.mean) / self.std)


def _from_timm(name: str, state: Mapping[str, Any] | None) -> Loaded:
    with explained("timm is needed for this model", "install it with: pip install timm"):
        import timm
        import timm.data
    with explained(f"timm could not load {name}", "check the name with timm.list_pretrained()"):
        network = timm.create_model(name, pretrained=state is None)
        if state is not None:
            head = f"{network.pretrained_cfg.get('classifier')}.weight"
            rows = [
                len(value) for key, value in state.items() if key.removeprefix("module.") == head
            ]
            if rows and rows[0] != network.num_classes:
                network.reset_classifier(rows[0])
            _load_weights(network, state)
    config = timm.data.resolve_model_data_config(network)
    # Without normalisation, timm's pipeline is its resize and crop, then one step to a tensor.
    steps = timm.data.create_transform(**config, normalize=False)
    resize = type(steps)(steps.transforms[:-1])
    channels, *size = config["input_size"]

    classes = Classes(network.pretrained_cfg.get("label_names") or ())
    if not classes.names and (subset := timm.data.infer_imagenet_subset(network)):
        info = timm.data.ImageNetInfo(subset)
        classes = Classes(
            [text.split(",")[0] for text in info.label_descriptions()], info.label_names()
        )
    module = Normalised(network, config["mean"], config["std"])
    return Loaded(module, f"timm:{name}", ImageNeeds(channels, resize, tuple(size)), classes)
