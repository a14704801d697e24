"""What every job reads and writes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import nn

from feint.core import options
from feint.core.model import pick_device
from feint.core.tampering import Scan
from feint.io.classes import read_classes
from feint.io.data import open_data
from feint.io.images import centre_crop
from feint.io.models import Loaded, load_model
from feint.io.run_folder import RunFolder
from feint.io.source import Source
from feint.report.record import as_json
from feint.report.section import Section, Tone

PathLike = str | os.PathLike[str]


class Opened(NamedTuple):
    """A model and its data, ready to use."""

    loaded: Loaded
    source: Source
    device: torch.device


@dataclass(frozen=True)
class Inputs:
    """A model and its data as the user named them. See `feint.audit`."""

    model: nn.Module | str
    data: Any
    weights: PathLike | None = None
    classes: PathLike | Sequence[str] | None = None
    size: int | None = None
    device: str | torch.device | None = None
    trust: bool = False

    def open(self, labelled: bool = True) -> Opened:
        loaded = load_model(self.model, self.weights, self.trust)
        if self.classes is not None:
            loaded.classes = read_classes(self.classes)
        if self.size is not None:
            side = options.whole("--size", self.size, 1)
            loaded.needs = replace(loaded.needs, resize=centre_crop(side), size=(side, side))
        source = open_data(self.data, loaded.needs, labelled)
        default = None if self.model is loaded.module else "auto"
        return Opened(loaded, source, pick_device(self.device or default, loaded.module))

    def folder(
        self, out: PathLike | None, overwrite: bool, plans: Sequence[str] = (), *also: Any
    ) -> AbstractContextManager[RunFolder | None]:
        """The run folder, if wanted. It never replaces these inputs, or the files in `also`."""
        named = (self.model, self.data, self.weights, *also)
        files = [Path(name).expanduser() for name in named if isinstance(name, str | os.PathLike)]
        return nullcontext() if out is None else RunFolder(out, overwrite, plans, files)


class Outcome(NamedTuple):
    """What a job has to say: to a script, to a person, and as `report.json`."""

    verdict: Tone
    sections: list[Section]
    record: dict[str, Any]


def write_report(
    folder: RunFolder, title: str, sections: Sequence[Section], record: dict[str, Any]
) -> None:
    """Add `report.html` and `report.json` to a run."""
    from feint.report.page import page  # Jinja takes as long to import as a small audit to run

    folder.write("report.html", page(title, sections))
    folder.write("report.json", as_json(record))


def write_triggers(folder: RunFolder, scan: Scan) -> None:
    """Add the inputs that fire the alarms, each under its alarm's position."""
    found = {str(at): a.trigger for at, a in enumerate(scan.alarms) if a.trigger is not None}
    if found:
        folder.write("triggers.safetensors", save(found))
