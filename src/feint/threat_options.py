"""The threat that an audit's options name, given its model and data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from feint import parsing
from feint.data.column_threat import ColumnRules
from feint.data.masks import with_mask
from feint.data.readers.tables import Table
from feint.data.value_threat import Statistics, value_threat
from feint.errors import FeintError
from feint.loading import Inputs
from feint.options import ThreatOptions
from feint.threats.audio import Psychoacoustic, Snr
from feint.threats.lp import make_threat
from feint.threats.threat import Threat
from feint.threats.transforms import Changes

#: With no radius, a table is searched up to this many standard deviations.
_WIDEST_SD = 8
#: Inputs with fewer axes are rows or series, which have no range beside radii of their own.
_PICTURE_AXES = 3


class Threats(NamedTuple):
    """The threat at the largest radius, and all radii in ascending order. There may be none."""

    threat: Threat
    radii: list[float]
    #: Everyday changes, on top of which `threat` allows noise. Alone, they have a radius of zero.
    changes: Changes | None = None

    def fitted(self, mask: Any, shape: tuple[int, ...]) -> Threat:
        """The threat for inputs of this shape. With no radii, it allows any change."""
        if self.changes is not None:
            self.changes.check(shape)
        threat = with_mask(self.threat, mask, shape)
        if not self.radii:
            return replace(threat, eps=threat.widest(shape))
        threat.check_radius(shape)
        return threat


def requested_threat(job: Inputs, options: ThreatOptions, norm: str) -> Threats:
    """The threat that the options name: a norm, everyday changes, or one on top of the other."""
    if not options.change:
        return _norm_threat(job, options, norm)
    if job.table is not None or job.source.rate is not None:
        kind, radius = (
            ("a table", "--eps 0.1sd") if job.table is not None else ("sound", "--snr 30")
        )
        raise FeintError(
            f"--change is for pictures, and the data is {kind}; leave it out, and give a limit "
            f"such as {radius}."
        )
    if job.several is not None:
        raise FeintError("--change takes one input; wrap the model in a function of the picture.")
    bounds = black_and_white(options.input_range, "--change")
    eps = options.eps if parsing.several(options.eps) else 0
    threat, radii, _ = _norm_threat(job, replace(options, eps=eps, input_range=bounds), norm)
    if len(radii) != 1:
        raise FeintError("--change gives no curve; give one --eps, or none for no noise.")
    limits: Any = options.change
    return Threats(threat, radii, Changes.of(limits, threat.bounds, options.fill))


def black_and_white(input_range: Any, asker: str) -> Any:
    """The range of pictures under everyday changes, which must be the same for every value."""
    bounds = (0, 1) if input_range is None else input_range
    if parsing.is_shaped_range(bounds) or parsing.by_name(bounds) or str(bounds).lower() == "none":
        raise FeintError(
            f"{asker} needs the values of black and white; give --range LOW HIGH, and any "
            "normalisation as --mean and --std or as --normalised."
        )
    return bounds


def _norm_threat(job: Inputs, options: ThreatOptions, norm: str) -> Threats:
    """Pixels lie between 0 and 1, and sound between -1 and 1. Tables have no range."""
    eps = options.eps
    bounds: Any = options.input_range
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
    given, norm = parsing.several(eps), make_threat(norm, 0.0).name
    first = next(job.source.read(None), None) if _needs_input(job, options) else None
    shape = tuple(first[0].shape[1:]) if first else ()
    if len(given) > 1 and tuple(getattr(eps, "shape", ())) == shape != ():
        given = [eps]  # a flat array that is laid out like an input
    unbounded = isinstance(bounds, str) and bounds.strip().lower() == "none"
    bounds = None if unbounded else bounds
    if job.table is not None:
        return _for_table(job, given, norm, bounds, kinds)
    if any(map(parsing.by_name, [*given, bounds])) or any(kinds.values()):
        raise FeintError(
            "Radii, ranges and kinds of columns need a table; give a DataFrame or a table's file, "
            "or one plain --eps."
        )
    unbounded |= bounds is None and job.loaded.estimator is not None
    in_levels = first is not None and "uint8" in str(first[0].dtype)
    if in_levels and (unbounded or parsing.is_shaped_range(bounds)):
        raise FeintError("The inputs are uint8; give the model's own range with --range LOW HIGH.")
    if any(map(_is_own, given)) or parsing.is_shaped_range(bounds):
        if norm != "linf":
            raise FeintError("Radii and ranges for channels or values need --norm linf.")
        if bounds is None and not unbounded and (in_levels or len(shape) >= _PICTURE_AXES):
            bounds = (0, 1)
        return Threats(*value_threat(job.source, shape, given, bounds))
    threat, radii, _ = _plain(given, norm, bounds)
    return Threats(_unbounded(job, threat) if unbounded else threat, radii)


def _needs_input(job: Inputs, options: ThreatOptions) -> bool:
    """Whether the threat may depend on the inputs' shape or type."""
    own = hasattr(options.eps, "shape") or any(map(_is_own, parsing.several(options.eps)))
    return own or options.input_range is not None or job.loaded.estimator is not None


def _is_own(radius: Any) -> bool:
    """Whether it gives channels or values a radius of their own."""
    return parsing.is_shaped(radius) or str(radius).endswith("sd")


def _plain(given: list[Any], norm: str, bounds: Any) -> Threats:
    """One norm and one range for all values."""
    radii = sorted({parsing.radius(one) for one in given})
    threat = make_threat(norm, max(radii, default=0.0), bounds)
    if threat.whole and any(radius % 1 for radius in radii):
        raise FeintError(f"--norm {threat.name} counts changes; give whole numbers as --eps.")
    return Threats(threat, radii)


def _for_table(
    job: Inputs, given: list[Any], norm: str, bounds: Any, kinds: Mapping[str, Any]
) -> Threats:
    table = job.table
    assert table is not None
    if any(map(parsing.is_shaped, given)) or parsing.is_shaped_range(bounds):
        raise FeintError(
            "A table's radii and ranges go by the columns' names; write them like age=2,*=0.1sd, "
            "or give a mapping."
        )
    ranges, bounds = (bounds, None) if parsing.by_name(bounds) else (None, bounds)
    whole = None if bounds is None else make_threat(norm, 0.0, bounds).bounds
    rules = ColumnRules(table, job.source, ranges, whole, **kinds)
    if norm == "linf":
        return Threats(rules.box(given[0]), [1]) if len(given) == 1 else _curve(rules, given)
    if any(parsing.by_name(one) or _is_own(one) for one in given):
        raise FeintError("Radii by column need --norm linf; give that, or one plain --eps.")
    threat, radii, _ = _plain(given, norm, bounds)
    if norm == "l0":
        return Threats(rules.sparse(threat.eps), radii)
    categories = (table.texts | table.levels).keys() | rules.categorical
    if ranges or rules.integer or categories - rules.fixed:
        raise FeintError(
            f"--norm {norm} cannot keep categories, whole numbers or a column's own range; use "
            "--norm linf or l0, or list those columns in --fixed."
        )
    threat = _unbounded(job, threat) if bounds is None else threat
    return Threats(_holding(table, threat, rules.fixed), radii)


def _holding(table: Table, threat: Threat, fixed: set[int]) -> Threat:
    """The threat of a plain norm without the fixed columns, which one-hot ones must be among."""
    for group in table.groups():
        if group.sure and (moving := [at for at in group.columns if at not in fixed]):
            raise FeintError(
                f"The columns {table.naming(moving)} are one-hot, which --norm {threat.name} "
                "cannot keep them; use --norm linf or l0, or list them in --fixed."
            )
    free = [at not in fixed for at in range(len(table.names))]
    return replace(threat, mask=torch.tensor(free)) if fixed else threat


def _curve(rules: ColumnRules, given: list[Any]) -> Threats:
    """A curve for a table, in the columns' own units or in their standard deviations."""
    texts = [str(one).strip() for one in given]
    units = {"sd" * text.endswith("sd") for text in texts} or {"sd"}
    if len(units) > 1 or any("=" in text or ":" in text for text in texts):
        raise FeintError("A curve needs radii of one kind, such as --eps 0.1sd,0.2sd,0.5sd.")
    radii = sorted({parsing.radius(text.removesuffix("sd")) for text in texts})
    top, unit = max(radii, default=_WIDEST_SD), units.pop()
    widest, one = rules.box(f"{top}{unit}"), rules.box(f"{int(top > 0)}{unit}")
    return Threats(replace(widest, eps=top, limits=one.limits, sides=one.sides, unit=unit), radii)


def _unbounded(job: Inputs, threat: Threat) -> Threat:
    """The threat with a range that no change reaches; under L0, each value's range in the data."""
    found = Statistics.of(job.source)
    low, high = float(found.lows.min()), float(found.highs.max())
    reach = 0 if threat.whole else threat.eps or high - low
    wide = make_threat(threat.name, 0, (low - reach - 1, high + reach + 1))
    return replace(wide, eps=threat.eps).within_data(found.lows, found.highs)
