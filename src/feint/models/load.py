"""Any supported model, as a module with what is known about it."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from feint.data.classes import Classes
from feint.data.readers.images import InputSpec
from feint.errors import FeintError, explained, extra
from feint.models import keras, timm
from feint.models.files import read_model
from feint.models.functions import Function, from_estimator, from_multilabel_estimator, is_estimator
from feint.models.huggingface import from_hugging_face
from feint.models.multilabel_estimators import has_several_labels
from feint.models.torchscript import InterpretedScript
from feint.models.trees import boosters
from feint.models.weights import load_weights, read_weights

_FORMS = "give file.py:factory, package.module:factory, timm:NAME, hf:NAME or a model file"


@dataclass
class LoadedModel:
    """A module that takes inputs in the user's units, and what is known about it."""

    module: nn.Module
    name: str
    input_spec: InputSpec = field(default_factory=InputSpec)
    classes: Classes = field(default_factory=Classes)
    #: Whether it normalises its inputs by what its publisher says.
    pretrained: bool = False
    #: The scikit-learn estimator, or the ONNX model, that it was made from.
    estimator: Any = None
    onnx: Any = None
    #: Why an ONNX graph or a Keras model is run without gradients.
    opaque: str | None = None
    #: The name of its task, as far as the model shows it.
    task: str = "classify"
    #: For a graph with an input for each column of a table, their names.
    columns: Sequence[str] = ()


def load_model(
    model: Any,
    weights: str | os.PathLike[str] | None = None,
    trust: bool = False,
    device: Any = "cpu",
    task: str | None = None,
) -> LoadedModel:
    """Load a model from an object, a factory, a hub's name or a file."""
    if not isinstance(model, str | os.PathLike):
        if weights is not None:
            raise FeintError("Feint does not change your module; load the weights into it first.")
        return _from_object(model, getattr(model, "__name__", type(model).__name__))
    spec, path = str(model), Path(model).expanduser()
    source, _, name = spec.rpartition(":")
    state = None if weights is None else read_weights(weights, trust)
    hub, _, rest = spec.partition(":")
    if hub == "timm" and rest:
        found = timm.from_timm(rest, state, task == "embed")
        return LoadedModel(found[0], spec, *found[1:], pretrained=True)
    if hub == "hf" and rest:
        found, task = from_hugging_face(rest, state, trust, task)
        return LoadedModel(found[0], spec, *found[1:], pretrained=True, task=task)
    keras.refuse_other_formats(path)
    if (path / "config.json").is_file() and any(path.glob("model*.safetensors")):
        raise FeintError(
            f"{spec} was saved by transformers; name it hf:{spec}. A language model takes only "
            "the commands of feint stealth."
        )
    if source and name.isidentifier():
        loaded = _from_object(_call_factory(source, name), spec)
    elif path.suffix.lower() in ("", ".py") or path.is_dir():
        raise FeintError(f"{spec} does not say how to build a model; {_FORMS}.")
    elif not path.is_file():
        raise FeintError(f"{spec} does not exist; check the path to the model.")
    elif path.suffix.lower() == ".keras":
        loaded = _from_object(keras.read(path, trust), spec)
    elif path.suffix.lower() == ".onnx":
        extra("onnx", "onnx"), extra("onnxruntime", "onnx")
        from feint.models.onnx import files, several_inputs, trees

        proto, columns = several_inputs.joined_columns(files.read(path))
        if len(several_inputs.entries(proto)) > 1:
            (module, opaque), input_spec = several_inputs.load(proto, path), InputSpec()
        else:
            module, input_spec, opaque = files.load(proto, path)
        loaded = LoadedModel(module, spec, input_spec, onnx=proto, opaque=opaque, columns=columns)
        loaded.classes = _tree_classes(trees.class_names(proto))
        loaded.task = "measure" if trees.measures(proto) else "classify"
    else:
        loaded = _from_object(read_model(path, trust, device), spec)
    if state is not None:
        if not isinstance(loaded.module, InterpretedScript):
            load_weights(loaded.module, state)
        else:  # its constants are copies, so it is read again
            load_weights(loaded.module.script, state)
            loaded.module = InterpretedScript(loaded.module.script)
    return loaded


def _tree_classes(labels: Sequence[str]) -> Classes:
    """Labels that count from 0 are no names: some libraries are trained on positions alone."""
    named = list(labels) != [str(at) for at in range(len(labels))]
    return Classes(labels, by_value=True) if named else Classes()


def _from_object(model: Any, name: str) -> LoadedModel:
    if keras.is_keras(model):
        wrapped = keras.KerasModel(model)
        return LoadedModel(wrapped, name, wrapped.input_spec, opaque=wrapped.opaque)
    if isinstance(model, torch.jit.ScriptModule):
        return LoadedModel(InterpretedScript(model), name)
    if isinstance(model, nn.Module):
        detects = any(".models.detection." in type(part).__module__ for part in model.modules())
        segments = ".models.segmentation." in type(model).__module__
        task = "detect" if detects else "segment" if segments else "classify"
        return LoadedModel(model, name, InputSpec(_channels(model)), task=task)
    if is_estimator(model := boosters.as_estimator(model)):
        if has_several_labels(model):
            function = from_multilabel_estimator(model)
            return LoadedModel(function, name, estimator=model, task="multilabel")
        function, classes = from_estimator(model)
        task = "classify" if classes.names else "measure"
        classes = Classes() if isinstance(model, boosters.Booster) else classes  # it names none
        return LoadedModel(function, name, classes=classes, estimator=model, task=task)
    if callable(model):
        return LoadedModel(Function(model), name)
    if isinstance(model, dict):
        raise FeintError(
            f"{name} holds weights alone; give file.py:factory, and this with --weights."
        )
    if hasattr(model, "predict"):
        raise FeintError(
            f"The model is a {type(model).__name__}, which cannot be called; pass a function from "
            "a NumPy array to what its predict method gives."
        )
    raise FeintError(f"The model is a {type(model).__name__}; pass an nn.Module, or {_FORMS}.")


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


def named_function(spec: str) -> Any:
    """The function that `file.py:name` or `package.module:name` names."""
    source, _, name = spec.rpartition(":")
    with explained(f"{spec} could not be imported", "give file.py:name, of a function"):
        return getattr(_import(source), name)


def _call_factory(source: str, name: str) -> Any:
    fix = "check that Python can import it without exiting"
    with explained(f"{source} could not be imported", fix):
        factory = getattr(_import(source), name, None)
    if factory is None:
        raise FeintError(f"{source} defines no {name}; name a function that returns the model.")
    with explained(f"{name}() failed", "it must build the model when called with no arguments"):
        built = isinstance(factory, nn.Module) or is_estimator(boosters.as_estimator(factory))
        module = boosters.as_estimator(factory if built or keras.is_keras(factory) else factory())
    if not (callable(module) or is_estimator(module)):
        raise FeintError(
            f"{name}() returned a {type(module).__name__}; return an nn.Module, an estimator or a "
            "function."
        )
    return module
