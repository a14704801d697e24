"""An audit of a model of several inputs: its threat, its model and what it records."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from feint import parsing
from feint.data import amounts
from feint.data.grid import Grid
from feint.data.value_threat import Statistics
from feint.errors import FeintError
from feint.loading import Inputs
from feint.models.model import Model
from feint.models.several_inputs import Held, RowTags, Tags, with_one_input
from feint.options import ThreatOptions
from feint.runs.example_files import wav_format
from feint.runs.fingerprints import digest
from feint.threats.threat import Threat

_LEVELS = 255


def for_search(inputs: Inputs, threat: Threat, shape: tuple[int, ...]) -> tuple[Model, Tags]:
    """The model as one of one input, which has this `shape` before any tags."""
    if (several := inputs.several) is None:
        return inputs.model, Tags()
    if not several.table:
        return with_one_input(inputs.model, several.layout, None), Tags()
    if threat.relative:
        raise FeintError("--snr cannot be used beside inputs that are held; give --eps.")
    rate, is_sound = inputs.source.rate, threat.bounds == (-1, 1)
    grid = wav_format(rate).grid if rate and is_sound else Grid(*threat.bounds, _LEVELS)
    assert several.rows is not None
    tags = RowTags(several.rows, shape, grid)
    return with_one_input(inputs.model, several.layout, Held(tags, several.table)), tags


def record(inputs: Inputs) -> dict[str, Any] | None:
    """The shapes of the inputs that may change, and the names and a digest of the others."""
    if (several := inputs.several) is None:
        return None
    free = [[name, list(shape)] for name, shape in several.layout.free.items()]
    return {
        "free": free,
        "held": several.layout.held,
        "digest": digest((several.table or {}).values()),
    }


def by_input(inputs: Inputs, options: ThreatOptions) -> ThreatOptions:
    """Options such as `--eps image=8/255,age=0.5`, as a radius and a range for each value.

    An input that `--range` does not name keeps to 0 and 1 if it is a picture, and else has none.
    """
    given, ranges = parsing.several(options.eps), options.input_range
    named = len(given) == 1 and parsing.by_name(given[0])
    if inputs.several is None or not (named or parsing.by_name(ranges)):
        return options
    layout = inputs.several.layout
    if len(given) != 1:
        raise FeintError("A range for each input gives no curve; give one --eps.")
    radii = _entries("--eps", given[0] if named else {"*": given[0]}, layout.free)
    if lacking := [name for name in layout.free if radii[name] is None]:
        raise FeintError(
            f"--eps has no radius for {lacking[0]}; give one for each input that may change."
        )
    ends = _entries("--range", ranges if parsing.by_name(ranges) else {"*": ranges}, layout.free)
    found = Statistics.of(inputs.source)
    sizes = [math.prod(shape) for shape in layout.free.values()]
    reach = torch.tensor([parsing.radius(one) for one in radii.values()], dtype=torch.float64)
    reach = reach.repeat_interleave(torch.tensor(sizes)).view_as(found.lows)
    lows, highs = found.lows - reach - 1, found.highs + reach + 1
    for (name, shape), *sides in zip(
        layout.free.items(), lows.view(-1).split(sizes), highs.view(-1).split(sizes), strict=True
    ):
        default = (0, 1) if len(shape) >= 3 else (None, None)
        own, way = (
            (default, "") if ends[name] in (None, "none") else amounts.bounds(name, ends[name])
        )
        if way:
            raise FeintError("Only a table's columns can be held to one direction.")
        for side, end in zip(sides, (None, None) if ends[name] == "none" else own, strict=True):
            if end is not None:
                side.fill_(end)
    arrays: dict[str, Any] = {"eps": reach.numpy(), "input_range": (lows.numpy(), highs.numpy())}
    return replace(options, **arrays)


def _entries(option: str, given: Any, names: Mapping[str, Any]) -> dict[str, Any]:
    """Each name's entry in a mapping or in `name=entry` pairs, where `*` stands for the rest."""
    if isinstance(given, str):
        pairs = (entry.partition("=") for entry in amounts.split_list(given))
        given = {name.strip(): entry.strip() for name, _, entry in pairs}
    if unknown := [name for name in given if name not in (*names, "*")]:
        raise FeintError(
            f"{option} names {unknown[0]}, but the inputs that may change are {', '.join(names)}; "
            "use those."
        )
    return {name: given.get(name, given.get("*")) for name in names}
