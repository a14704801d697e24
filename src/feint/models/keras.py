"""Keras 3 models and their `.keras` files, and what to do with TensorFlow's other files."""

from __future__ import annotations

import json
import os
import pickle
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint import limits
from feint.data.readers.images import InputSpec, centre_crop
from feint.errors import FeintError, explained, extra
from feint.graph.recording import record
from feint.graph.replay import Replay
from feint.models import refusals
from feint.models.functions import Function, as_array

#: The first release of Keras whose safe mode is relied on.
_SAFE_FROM = (3, 16)
_TO_ONNX = "convert it with python -m tf2onnx.convert {} --output model.onnx"
_FROM_HDF5 = (
    "an HDF5 file of Keras; if you trust it, convert it with keras.saving.load_model(FILE, "
    'compile=False).save("model.keras"). If it holds weights alone, give file.py:factory, with a '
    "factory that builds the model and loads them"
)
_SAVED_MODEL = "a TensorFlow SavedModel; " + _TO_ONNX.format("--saved-model FOLDER")
_OTHER_FILES = {
    ".h5": _FROM_HDF5,
    ".hdf5": _FROM_HDF5,
    ".pb": "a TensorFlow graph; "
    + _TO_ONNX.format("--graphdef FILE --inputs IN:0 --outputs OUT:0"),
    ".tflite": "a TensorFlow Lite file; " + _TO_ONNX.format("--tflite FILE"),
}


def refuse_other_formats(path: Path) -> None:
    """Name the conversion for a file or folder of TensorFlow's that Feint does not read."""
    if path.is_file() and path.name != "saved_model.pb":
        kind = _OTHER_FILES.get(path.suffix.lower())
    else:
        kind = _SAVED_MODEL if path.is_file() or (path / "saved_model.pb").is_file() else None
    if kind:
        raise FeintError(f"{path} is {kind}.")


def _import_keras(backend: str = "torch") -> Any:
    """Keras, on this backend unless it has been imported already. Its default needs TensorFlow."""
    before = os.environ.get("KERAS_BACKEND")
    os.environ["KERAS_BACKEND"] = backend
    try:
        return extra("keras", "keras")
    finally:
        if before is None:
            del os.environ["KERAS_BACKEND"]
        else:
            os.environ["KERAS_BACKEND"] = before


def _lambda_layers(config: Any) -> Iterator[str]:
    """The names of the Lambda layers anywhere in a model's configuration."""
    if isinstance(config, dict) and config.get("class_name") == "Lambda":
        yield str(config["config"].get("name"))
    if isinstance(config, dict | list):
        for part in config.values() if isinstance(config, dict) else config:
            yield from _lambda_layers(part)


def read(path: Path, trust: bool) -> Any:
    """The model in a `.keras` file, loaded in safe mode unless it is trusted."""
    with explained(f"{path} is not a Keras 3 file", "save it again with model.save in Keras 3"):
        limits.require_file(path, limits.MODEL_BYTES)
        with zipfile.ZipFile(path) as archive:
            lambdas = list(_lambda_layers(json.loads(archive.read("config.json"))))
    if lambdas and not trust:
        raise FeintError(
            f"{path} has a Lambda layer, {lambdas[0]}, which can run any code; add --trust if you "
            "trust the file, or replace it with a built-in layer such as Rescaling."
        )
    keras = _import_keras()
    if not trust and tuple(map(int, re.findall(r"\d+", keras.__version__)[:2])) < _SAFE_FROM:
        raise FeintError(
            f"Keras {keras.__version__} is too old for Feint to rely on its safe mode; run pip "
            "install --upgrade keras, or add --trust if you trust the file."
        )
    fix = "for layers of your own, give file.py:factory, with a factory that loads the model"
    with explained(f"{path} cannot be loaded", fix), tempfile.TemporaryDirectory() as folder:
        if path.suffix != ".keras":  # Keras reads no other spelling
            path = Path(shutil.copy(path, Path(folder, "model.keras")))
        try:
            return keras.saving.load_model(path.absolute(), compile=False, safe_mode=not trust)
        except TypeError as error:  # Keras wraps the cause once for each model around the layer
            while isinstance(error.__context__, TypeError):
                error = error.__context__
            raise error from None


def is_keras(model: Any) -> bool:
    """Whether it is a model or a layer of Keras 3."""
    kind = getattr(sys.modules.get("keras"), "Layer", None)
    return kind is not None and isinstance(model, kind)


class _Inference:
    """Calls a model in inference mode."""

    def __init__(self, model: Any) -> None:
        self.model, self.backend = model, sys.modules["keras"].backend.backend()

    def __call__(self, x: Any) -> Any:
        return self.model(x, training=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_worker, (self.backend, pickle.dumps(self.model))


def _in_worker(backend: str, model: bytes) -> _Inference:
    """What the first process pickled, which can be read only once the backend is chosen."""
    _import_keras(backend)
    return _Inference(pickle.loads(model))


def _layers(layer: Any) -> Iterator[Any]:
    yield layer
    for inner in getattr(layer, "layers", ()):
        yield from _layers(inner)


def _without_names(config: Any) -> Any:
    """Keras numbers the names of layers in the order in which a process makes them."""
    if isinstance(config, dict):
        return {key: _without_names(value) for key, value in config.items() if key != "name"}
    return [_without_names(one) for one in config] if isinstance(config, list | tuple) else config


class KerasModel(Function):
    """A Keras model in inference mode. It has gradients on the torch and JAX backends."""

    function: _Inference
    takes_frames = False

    def __init__(self, model: Any) -> None:
        super().__init__(_Inference(model))
        inputs = getattr(model, "inputs", None) or []
        if len(inputs) > 1:
            raise FeintError(
                f"The Keras model takes {len(inputs)} inputs; wrap it in a function with a "
                "parameter for each, and name those that may change with --perturb."
            )
        embeds = any(type(layer).__name__ == "Embedding" for layer in _layers(model))
        if embeds and inputs and "int" in inputs[0].dtype and len(inputs[0].shape) == 2:
            raise refusals.token_ids()
        #: The shape of one input, with None for a free size; or None if the model declares none.
        self.shape: tuple[int | None, ...] | None = inputs[0].shape[1:] if inputs else None
        if inputs and inputs[0].dtype == "float64":
            self.double()
        weights = model.parameters() if isinstance(model, nn.Module) else iter(())
        #: The device that Keras computes on.
        self._home = next(weights, self.precision).device
        self.to(self._home)
        self.convert = as_array
        #: On the torch backend, for each shape of input, its recording if one could be made.
        self._recorded: dict[torch.Size, Replay | None] = {}

    @property
    def opaque(self) -> str | None:
        """Why it has no gradients, if it has none."""
        if (backend := self.function.backend) in ("torch", "jax"):
            return None
        return f"Keras is on its {backend} backend; for gradients, set KERAS_BACKEND=torch"

    @property
    def input_spec(self) -> InputSpec:
        """What it wants of pictures."""
        shape = (*self.shape, 1) if self.shape and len(self.shape) == 2 else self.shape or ()
        if len(shape) != 3 or not {shape[0], shape[2]} & {1, 3}:
            return InputSpec()
        channels, height, width = (shape[2], *shape[:2]) if shape[2] in (1, 3) else shape
        return InputSpec(channels, centre_crop(height, width) if height and width else None)

    def replays(self) -> list[Replay]:
        return [*super().replays(), *filter(None, self._recorded.values())]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_recorded": {}}

    def _output(self, x: Tensor, original: bool) -> Any:
        """On the torch backend a recording runs, as Keras spends long in Python on each layer."""
        shape, model = x.shape[1:], self.function.model
        if self.shape is not None and (
            len(shape) != len(self.shape)
            or any(n not in (None, m) for n, m in zip(self.shape, shape, strict=True))
        ):
            raise ValueError(f"it takes inputs of shape {self.shape}")
        if not isinstance(model, nn.Module):
            return super()._output(x, original)
        x = x.to(self._home)
        if shape not in self._recorded:
            self.function(x)  # it may build itself, or refuse this shape
            last = "channels_first" not in {
                getattr(one, "data_format", "") for one in _layers(model)
            }
            self._recorded[shape] = record(self.function, x.detach(), last)
        replay = None if original else self._recorded[shape]
        return replay(x)[0] if replay else self.function(x)

    def definition(self) -> tuple[list[Tensor], list[Any]]:
        model, code = self.function.model, list[Any]()
        for layer in _layers(model):
            code += [type(layer).__name__, type(layer).call]
            if not hasattr(layer, "layers"):
                with suppress(NotImplementedError):  # a user's layer need not have a configuration
                    config = _without_names(layer.get_config())
                    code.append(json.dumps(config, default=lambda one: type(one).__name__))
        return [torch.tensor(np.asarray(one, np.float64)) for one in model.get_weights()], code
