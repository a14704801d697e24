"""What every job reads and writes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from feint import limits, parsing
from feint.data.classes import check_names, read_classes
from feint.data.load import open_data
from feint.data.readers.images import InputSpec, centre_crop, shorter_side
from feint.data.readers.sounds import SoundNeeds
from feint.data.readers.tables import Table
from feint.data.shards import shards
from feint.data.source import Source
from feint.errors import FeintError
from feint.models.calling import normaliser
from feint.models.functions import Function, as_array, known_words
from feint.models.load import Loaded, load_model
from feint.models.model import Model, Prepare, borrow, pick_device
from feint.randomness import derive, seeded
from feint.runs.folder import RunFolder
from feint.tasks import task_named

PathLike = str | os.PathLike[str]


class Opened(NamedTuple):
    """A model and its data, ready to use."""

    loaded: Loaded
    source: Source
    device: torch.device
    table: Table | None
    normalise: Prepare | None

    def borrowed(self, stack: ExitStack, seed: int) -> Model:
        """The model, with its device's generator seeded, until the stack closes."""
        model = stack.enter_context(borrow(self.loaded.module, self.device, self.normalise))
        stack.enter_context(seeded(derive(seed), self.device))
        model.label_count = cache(lambda: max(2, len(_labels(self.loaded, self.source))))
        return model


@dataclass(frozen=True)
class LoadOptions:
    """A model and its data as the user named them. See `feint.audit`."""

    model: Any
    data: Any
    weights: PathLike | None = None
    classes: PathLike | Sequence[str] | None = None
    size: int | None = None
    device: str | torch.device | None = None
    trust: bool = False
    label: str | None = None
    mean: parsing.Numbers | None = None
    std: parsing.Numbers | None = None
    task: str | None = None
    rate: int | None = None
    seconds: float | None = None

    def open(self, stack: ExitStack, seed: int) -> Opened:
        """Load both. Until the stack closes, gradients work and the generators are seeded."""
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(seeded(derive(seed)))
        named = isinstance(self.model, str | os.PathLike)
        wanted = pick_device(self.device or "auto", nn.Identity()) if named else None
        is_coco = isinstance(self.data, str | os.PathLike) and str(self.data).lower().endswith(
            ".json"
        )
        task = self.task or ("detect" if is_coco else None)
        loaded = load_model(
            self.model, self.weights, self.trust, wanted, task and task_named(task).name
        )
        loaded.task = task or loaded.task
        if self.classes is not None:
            own, loaded.classes = loaded.classes.names, read_classes(self.classes)
            if loaded.task == "detect" and own:  # its outputs do not show how many it has
                check_names(loaded.classes.names, len(own))
        loaded.needs = self._needs(loaded)
        columns = list(getattr(loaded.estimator, "feature_names_in_", ()))
        numerals = loaded.classes.numerals
        source, table = open_data(self.data, loaded.needs, self.label, columns, numerals)
        table = table.knowing(known_words(loaded.estimator)) if table and table.texts else table
        source.rate = source.rate or loaded.needs.sound.rate
        if isinstance(loaded.module, Function):
            _connect(loaded, source, table, columns)
        elif table is not None and table.texts:
            raise FeintError(
                f"The column {table.names[min(table.texts)]} holds text but the model takes "
                "numbers; encode it as the model expects, or remove it."
            )
        on_cpu = isinstance(loaded.module, Function)  # arrays would only be copied back
        device = pick_device(self.device or (None if on_cpu else wanted), loaded.module)
        if self.mean is None and self.std is None:
            return Opened(loaded, source, device, table, None)
        if loaded.pretrained:
            raise FeintError(
                f"{loaded.name} has its own normalisation; leave out --mean and --std."
            )
        return Opened(loaded, source, device, table, normaliser(self.mean, self.std))

    def record(self) -> dict[str, Any]:
        """How the model and the data are read, as plain data."""
        scaling = {
            key: parsing.numbers(f"--{key}", v) if v is not None else None
            for key, v in (("mean", self.mean), ("std", self.std))
        }
        names = None if self.classes is None else list(read_classes(self.classes).names)
        size, rate = (None if value is None else int(value) for value in (self.size, self.rate))
        label = None if self.label is None else str(self.label)
        return {
            "size": size,
            "rate": rate,
            "seconds": self.seconds,
            **scaling,
            "label": label,
            "classes": names,
        }

    def _needs(self, loaded: Loaded) -> InputSpec:
        needs, detects = loaded.needs, loaded.task == "detect"
        if self.size is not None:
            side = parsing.whole("--size", self.size, 1)
            needs = replace(needs, resize=centre_crop(side, side), size=(side, side))
            needs = replace(needs, resize=shorter_side(side), size=None) if detects else needs
        if self.rate is not None and needs.sound.rate not in (None, self.rate):
            raise FeintError(f"{loaded.name} takes {needs.sound.rate} Hz; leave out --rate.")
        rate = needs.sound.rate if self.rate is None else parsing.whole("--rate", self.rate, 100)
        seconds = None if self.seconds is None else parsing.positive("--seconds", self.seconds)
        limits.require(
            "--seconds", int((seconds or 0) * (rate or 48_000)), limits.SAMPLES, "samples"
        )
        by_folder = loaded.task not in ("detect", "transcribe")
        return replace(needs, ragged=detects, labels=by_folder, sound=SoundNeeds(rate, seconds))

    def folder(
        self,
        out: PathLike | None,
        overwrite: bool,
        plans: Sequence[str] = (),
        *also: Any,
        resumable: bool = False,
    ) -> AbstractContextManager[RunFolder | None]:
        """The run folder, if wanted. It never replaces these inputs, or the files in `also`."""
        named = (self.model, self.data, self.weights, *also)
        files = [Path(name).expanduser() for name in named if isinstance(name, str | os.PathLike)]
        return nullcontext() if out is None else RunFolder(out, overwrite, plans, files, resumable)


def _connect(loaded: Loaded, source: Source, table: Table | None, columns: Sequence[str]) -> None:
    """Tell a function how to take the data's rows, and which labels it may give."""
    function = loaded.module
    assert isinstance(function, Function)
    if table is not None:
        function.double()
    if table is not None and (columns or table.texts):
        function.convert = lambda x: table.frame(as_array(x))
    elif columns:
        function.convert = lambda x: Table(list(columns), np.empty(0), {}).frame(as_array(x))

    function.labels = partial(_labels, loaded, source)


def _labels(loaded: Loaded, source: Source) -> list[str]:
    """What a model that returns labels may say."""
    names = list(loaded.classes.names or source.folders or ())
    if source.labelled and not source.folders:
        top = max(int(shard.y.max()) for shard in shards(source, None, None, torch.float32))
        return [str(label) for label in range(max(top + 1, len(names), 2))]
    return names
