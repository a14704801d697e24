"""A classifier with its labelled data in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from feint.data.classes import Classes, name_classes
from feint.data.in_memory import InMemoryData, load_in_memory
from feint.data.shards import labelled, sample, shards
from feint.data.source import Source
from feint.errors import FeintError
from feint.models.calling import probe_model
from feint.models.model import Model
from feint.models.readout import two_class_readout


class Prepared(NamedTuple):
    model: Model
    data: InMemoryData
    classes: int
    names: Sequence[str] | None


def prepared(
    model: Model, source: Source, known: Classes, bounds: tuple[float, float] | None,
    limit: int | None = None, seed: int = 0,
) -> Prepared:  # fmt: skip
    """The model set up for the data, and that with the model's own class numbers."""
    if not source.labelled:
        raise FeintError(f"{source.name} has no labels, and training needs them; add them.")
    rows = sample(source, limit, seed)
    first = next(shards(source, rows, bounds, model.input_dtype))
    model = probe_model(model, first.x, first.y)
    with torch.no_grad():
        few = first.x[[0] * max(2, model.least)].to(model.device)
        if model.output(few).shape[1] == 1:
            model.readout = two_class_readout(model.raw, few, few.new_full((1,), 2.0))
        classes = model.output(few).shape[1]
    names, folders = name_classes(known, source, classes)
    values = known.names if known.by_value else ()
    stream = (
        labelled(s, folders, classes, values)
        for s in shards(source, rows, bounds, model.input_dtype)
    )
    return Prepared(model, load_in_memory(stream, bounds or (0, 1)), classes, names)
