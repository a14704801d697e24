"""The one way to open a model, its data, the device, the seed and the run folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint import limits
from feint.data import unsupported
from feint.data.classes import read_classes
from feint.data.load import open_data
from feint.data.normalised import Normalisation, find_normalisation
from feint.data.readers.images import InputSpec, centre_crop, shorter_side
from feint.data.readers.sounds import AudioSpec
from feint.data.readers.tables import Expected, Table
from feint.data.several_inputs import SeveralInputs
from feint.data.shards import shards
from feint.data.source import Chunk, Indices, Source
from feint.errors import FeintError
from feint.models.calling import normaliser
from feint.models.functions import Function, as_array, column_names, encoder_categories
from feint.models.load import LoadedModel, load_model
from feint.models.model import Model, Prepare, pick_device, wrap_module
from feint.models.quantised import any_quantised
from feint.models.several_inputs import parameters_of
from feint.models.sklearn_steps import split
from feint.models.weights import split_part
from feint.options import LoadOptions, OutputOptions
from feint.randomness import derive, seeded
from feint.runs.fingerprints import of_model
from feint.runs.folder import RunFolder
from feint.runs.identity import Identity
from feint.tasks import Task, task_named
from feint.tasks.classification import Classification
from feint.tasks.detection import Detection


@dataclass(frozen=True)
class Inputs:
    """A model and its data, ready to use."""

    #: The user's module and what is known about it; and the same, borrowed on its device.
    loaded: LoadedModel
    model: Model
    source: Source
    #: The data's columns, if it is a table.
    table: Table | None
    #: How they were read, as plain data.
    loading: dict[str, Any]
    folder: RunFolder | None
    #: For a model of several inputs; `source` then has those that may change.
    several: SeveralInputs | None = None

    @property
    def task(self) -> type[Task]:
        return task_named(self.loaded.task).for_module(self.loaded.module)

    def identify(self, x: Tensor, prints: Mapping[str, Any] | None = None) -> None:
        """Have the run folder, if there is one, say which model the run is about.

        `x` is a batch of the inputs. The model is hashed, unless its fingerprints are given.
        """
        if self.folder is not None:
            prints = prints or of_model(self.loaded)
            form: Any = "function" if isinstance(self.loaded.module, Function) else "network"
            form = form if self.loaded.estimator is None else "estimator"
            data: Any = "sound" if self.source.rate else "arrays" if self.table is None else "table"
            kind = self.loaded.task, form, data, list(x.shape[1:])
            self.folder.identity = Identity(prints["weights"], prints["code"], *kind)

    @property
    def trainable(self) -> bool:
        """Whether the model is a PyTorch classifier with weights that can be trained."""
        module = self.loaded.module
        if isinstance(module, Function) or self.loaded.onnx or any_quantised(module.modules()):
            return False
        return issubclass(self.task, Classification) and bool([*module.parameters()])


@contextmanager
def open_inputs(
    model: Any,
    data: Any,
    options: LoadOptions,
    seed: int,
    output: OutputOptions | None = None,
    *,
    writes: Sequence[str] = (),
    reads: Sequence[Any] = (),
    resumable: bool = False,
    takes_several: bool = False,
) -> Iterator[Inputs]:
    """Load both. Inside the block, gradients work and the generators are seeded.

    The run folder, if one is wanted, is claimed first for the files in `writes`. It never replaces
    the model, the data, or the other files that the job `reads`.
    """
    with ExitStack() as stack:
        folder = None
        if output is not None and output.out is not None:
            named: list[Any] = [
                model,
                data,
                options.weights and split_part(options.weights)[0],
                *reads,
            ]
            files = [Path(name).expanduser() for name in named if _is_name(name)]
            folder = RunFolder(output.out, output.overwrite, writes, files, resumable)
            stack.enter_context(folder)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(seeded(derive(seed)))
        wanted = pick_device(options.device or "auto", nn.Identity()) if _is_name(model) else None
        loaded = _load_model(model, data, options, wanted)
        source, table, several = _load_data(data, loaded, options)
        if several is not None and not takes_several:
            raise FeintError(
                "Only feint audit and feint attack take a model of several inputs; wrap it in a "
                "module that takes one."
            )
        source, options = _in_pixels(source, data, loaded, options, several)
        on_cpu = isinstance(loaded.module, Function)  # arrays would only be copied back
        on_cpu |= any_quantised(loaded.module.modules())  # its kernels are a CPU's
        device = pick_device(options.device or (None if on_cpu else wanted), loaded.module)
        wrapped = stack.enter_context(
            wrap_module(loaded.module, device, _normaliser(loaded, options))
        )
        stack.enter_context(seeded(derive(seed), device))
        wrapped.label_count = cache(lambda: max(2, len(_labels(loaded, source))))
        names = None if options.classes is None else list(loaded.classes.names)
        loading = options.stored() | {"classes": names}
        yield Inputs(loaded, wrapped, source, table, loading, folder, several)


def _is_name(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _is_text(data: Any) -> bool:
    if _is_name(data):
        return str(data).lower().endswith((".txt", ".jsonl"))
    return isinstance(data, list | tuple) and any(isinstance(one, str) for one in data[:1])


def _load_model(
    model: Any, data: Any, options: LoadOptions, device: torch.device | None
) -> LoadedModel:
    """The model, with the task, class names and form of input that the options give it."""
    if getattr(model, "main_input_name", None) == "input_ids" and _is_text(data):
        raise unsupported.text(f"{type(model).__name__} is a model of text")
    is_coco = _is_name(data) and str(data).lower().endswith(".json")
    name = options.task or (Detection.name if is_coco else None)
    head = task_named(name).pretrained_head if name else None
    loaded = load_model(model, options.weights, options.trust, device, head)
    task, classes = task_named(name or loaded.task), loaded.classes
    if options.classes is not None:
        classes = task.named_classes(classes, read_classes(options.classes))
    input_spec = _input_spec(loaded, task, options)
    if task.several_labels:
        input_spec = replace(input_spec, several_labels=classes.names)
    return replace(loaded, task=task.name, classes=classes, input_spec=input_spec)


def _input_spec(loaded: LoadedModel, task: type[Task], options: LoadOptions) -> InputSpec:
    spec, side = loaded.input_spec, options.size
    if side is not None and task.ragged:
        spec = replace(spec, resize=shorter_side(side), size=None)
    elif side is not None:
        spec = replace(spec, resize=centre_crop(side, side), size=(side, side))
    if options.rate is not None and spec.sound.rate not in (None, options.rate):
        raise FeintError(f"{loaded.name} takes {spec.sound.rate} Hz; leave out --rate.")
    sound = AudioSpec(options.rate or spec.sound.rate, options.seconds)
    samples = int((sound.seconds or 0) * (sound.rate or 48_000))
    limits.require("--seconds", samples, limits.SAMPLES, "samples")
    spec = replace(spec, ragged=task.ragged or task.reads_masks, masks=task.reads_masks)
    return replace(spec, labels=task.reads_labels, sound=sound)


def _load_data(
    data: Any, loaded: LoadedModel, options: LoadOptions
) -> tuple[Source, Table | None, SeveralInputs | None]:
    columns = column_names(loaded.estimator)
    # Where no encoder comes first, the estimator itself tells categories by their type.
    typed = encoder_categories(split(loaded.estimator)[1]).keys()
    expected = Expected(columns or loaded.columns, encoder_categories(loaded.estimator), typed)
    wanted = replace(parameters_of(loaded.module), perturb=options.perturb or ())
    given = data, loaded.input_spec, options.label, expected, loaded.classes.numerals
    source, table = open_data(*given, wanted)
    if wanted.perturb and table is not None:
        raise FeintError("A table is one input; in place of --perturb, hold columns with --fixed.")
    several = SeveralInputs.of(source, wanted.perturb) if wanted.perturb else None
    source = source if several is None else several.free()
    source.rate = source.rate or loaded.input_spec.sound.rate
    if isinstance(loaded.module, Function) and loaded.module.takes_frames:
        _connect(loaded, source, table, columns)
    elif table is not None and table.texts:
        raise FeintError(
            f"The column {table.names[min(table.texts)]} holds text but the model takes "
            "numbers; encode it as the model expects, or remove it."
        )
    return source, table, several


def _in_pixels(
    source: Source,
    data: Any,
    loaded: LoadedModel,
    options: LoadOptions,
    several: SeveralInputs | None,
) -> tuple[Source, LoadOptions]:
    """The data with any normalisation undone, and options that put one inside the model."""
    given, found = options.normalised, None
    if several is not None and not several.layout.pictures:
        if options.mean or options.std or given not in (None, "none"):
            raise FeintError(
                "The pictures are held, and reach the model as they are; leave out --mean, --std "
                "and --normalised."
            )
    elif given != "none":
        found = Normalisation(*given) if given else find_normalisation(data)
    if found is None:
        return source, options
    undo = found.undo if several is None else partial(several.layout.on_pictures, found.undo)

    def read(rows: Indices | None) -> Iterator[Chunk]:
        return ((undo(x), y) for x, y in source.read(rows))

    options = replace(options, normalised=[list(found.mean), list(found.std)])
    if options.mean is None and options.std is None and not loaded.pretrained:
        options = replace(options, mean=list(found.mean), std=list(found.std))
    name = f"{source.name}, as it was before its normalisation with {found}"
    return replace(source, name=name, read=read), options


def _normaliser(loaded: LoadedModel, options: LoadOptions) -> Prepare | None:
    if options.mean is None and options.std is None:
        return None
    if loaded.pretrained:
        raise FeintError(f"{loaded.name} has its own normalisation; leave out --mean and --std.")
    return normaliser(options.mean, options.std)


def _connect(
    loaded: LoadedModel, source: Source, table: Table | None, columns: Sequence[str]
) -> None:
    """Tell a function how to take the data's rows, and which labels it may give."""
    function = loaded.module
    assert isinstance(function, Function)
    if table is not None:
        function.double()
    if table is not None and (columns or table.texts or table.dtypes):
        function.convert = lambda x: table.frame(as_array(x))
    elif columns:
        function.convert = lambda x: Table(list(columns), np.empty(0), {}).frame(as_array(x))

    function.labels = partial(_labels, loaded, source)


def _labels(loaded: LoadedModel, source: Source) -> list[str]:
    """What a model that returns labels may say."""
    names = list(loaded.classes.names or source.folders or ())
    if source.labelled and not source.folders:
        top = max(int(shard.y.max()) for shard in shards(source, None, None, torch.float32))
        return [str(label) for label in range(max(top + 1, len(names), 2))]
    return names
