"""The threat that an audit's options name, given its model and data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from feint import parsing
from feint.data.column_threat import column_threat, listed_columns
from feint.data.masks import with_mask
from feint.data.readers.tables import Table
from feint.data.shards import shards
from feint.errors import FeintError
from feint.loading import Inputs
from feint.options import ThreatOptions
from feint.threats.audio import Psychoacoustic, Snr
from feint.threats.lp import make_threat
from feint.threats.tabular import Columns
from feint.threats.threat import Threat

#: With no radius, a table is searched up to this many standard deviations.
_WIDEST_SD = 8


class Threats(NamedTuple):
    """The threat at the largest radius, and all radii in ascending order. There may be none."""

    threat: Threat
    radii: list[float]

    def fitted(self, mask: Any, shape: tuple[int, ...]) -> Threat:
        """The threat for inputs of this shape. With no radii, it allows any change."""
        threat = with_mask(self.threat, mask, shape)
        if not self.radii:
            return replace(threat, eps=threat.widest(shape))
        threat.check_radius(shape)
        return threat


def requested_threat(job: Inputs, options: ThreatOptions, norm: str) -> Threats:
    """Pixels lie between 0 and 1, and sound between -1 and 1. Tables have no range."""
    eps, bounds = options.eps, options.input_range
    kinds = {name: getattr(options, name) for name in ("fixed", "integer", "categorical")}
    if bounds is None and (job.source.rate is not None or options.snr is not None):
        bounds = (-1, 1)
    if options.snr is not None:
        ratio, (low, high) = parsing.decibels(options.snr), make_threat("l2", 0, bounds).bounds
        if not options.masking:
            return Threats(Snr(ratio, low, high), [ratio])
        if job.source.rate is None:
            raise FeintError("--masking needs the sound's rate; give --rate.")
        return Threats(Psychoacoustic(ratio, low, high, job.source.rate), [ratio])
    given, plain = parsing.several(eps), make_threat(norm, 0.0, bounds)
    bounds = None if bounds is None else parsing.value_range(bounds)
    if len(given) > 1 and (shape := getattr(eps, "shape", None)):
        first = next(job.source.read(None), None)
        if first and tuple(first[0].shape[1:]) == tuple(shape):
            raise parsing.radii_by_value()
    if job.table is not None and norm.lower() == "linf":
        if len(given) == 1:
            return Threats(
                column_threat(job.table, given[0], bounds and plain.bounds, **kinds), [1]
            )
        return _by_column(job, given, bounds and plain.bounds, kinds)
    by_column = any(
        isinstance(one, Mapping) or "=" in str(one) or "sd" in str(one) for one in given
    )
    by_column |= any(value for kind, value in kinds.items() if kind != "fixed" or job.table is None)
    if by_column or (job.table is not None and job.table.texts):
        raise FeintError(
            "Radii and kinds of columns need a table and --norm linf; give those, or one plain "
            "--eps."
        )
    radii = sorted({parsing.radius(one) for one in given})
    threat = make_threat(norm, max(radii, default=0.0), bounds)
    if plain.whole and any(radius % 1 for radius in radii):
        raise FeintError(f"--norm {plain.name} counts changes; give whole numbers as --eps.")
    if bounds is None and (job.table is not None or job.loaded.estimator is not None):
        threat = _unbounded(job, threat)
    if job.table is not None:
        threat = _holding(job.table, threat, listed_columns(job.table, "fixed", kinds["fixed"]))
    return Threats(threat, radii)


def _holding(table: Table, threat: Threat, fixed: set[int]) -> Threat:
    """The threat of a plain norm without the fixed columns, which one-hot ones must be among."""
    for group in table.groups():
        if group.sure and (moving := [at for at in group.columns if at not in fixed]):
            raise FeintError(
                f"The columns {table.naming(moving)} are one-hot, which --norm {threat.name} "
                "cannot keep them; use --norm linf, or list them in --fixed."
            )
    free = [at not in fixed for at in range(len(table.names))]
    return replace(threat, mask=torch.tensor(free)) if fixed else threat


def _by_column(
    job: Inputs, given: list[Any], bounds: tuple[float, float] | None, kinds: Mapping[str, Any]
) -> Threats:
    """A curve for a table, in the columns' own units or in their standard deviations."""
    assert job.table is not None
    texts = [str(one).strip() for one in given]
    units = {"sd" * text.endswith("sd") for text in texts} or {"sd"}
    if len(units) > 1 or any("=" in text or ":" in text for text in texts):
        raise FeintError("A curve needs radii of one kind, such as --eps 0.1sd,0.2sd,0.5sd.")
    radii = sorted({parsing.radius(text.removesuffix("sd")) for text in texts})
    top, unit = max(radii, default=_WIDEST_SD), units.pop()
    widest = column_threat(job.table, f"{top}{unit}", bounds, **kinds)
    limits = column_threat(job.table, f"{int(top > 0)}{unit}", bounds, **kinds).limits
    threat: Columns = replace(widest, eps=top, limits=limits, unit=unit)
    return Threats(threat, radii)


def _unbounded(job: Inputs, threat: Threat) -> Threat:
    """The threat with a range that no change reaches; under L0, each value's range in the data."""
    if (first := next(job.source.read(None), None)) and "uint8" in str(first[0].dtype):
        raise FeintError("The inputs are uint8; give the model's own range with --range LOW HIGH.")
    parts = (shard.x.aminmax(dim=0) for shard in shards(job.source, None, None, torch.float64))
    lows, highs = map(torch.stack, zip(*parts, strict=True))
    low, high = float(lows.min()), float(highs.max())
    reach = 0 if threat.whole else threat.eps or high - low
    wide = make_threat(threat.name, 0, (low - reach - 1, high + reach + 1))
    return replace(wide, eps=threat.eps).within_data(lows.amin(0), highs.amax(0))
