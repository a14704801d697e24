"""Numbers as people type them. Needs no PyTorch, so that a typing mistake is answered at once."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from feint.errors import FeintError, explained

Numbers = float | str | Iterable[float]
#: The mean and std of ImageNet's pixels, by channel.
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _is_array(given: Any) -> bool:
    """Whether it is a list, an array, a tensor or the like, rather than one number or text."""
    many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return many and getattr(given, "ndim", 1) > 0


def _flat(given: Any) -> list[Any]:
    """Every value, however deeply it is nested."""
    if not _is_array(given):
        return [given]
    parts = given.tolist() if hasattr(given, "tolist") else given
    return [value for part in parts for value in _flat(part)]


def radius(eps: float | str, option: str = "--eps") -> float:
    """A radius from a number, or from text such as `0.03` or `8/255`."""
    if len(values := _flat(eps)) > 1:
        raise FeintError(
            f"{option} has {len(values):,} values, but only an audit takes a radius for each "
            "channel or value; give one number."
        )
    eps = values[0] if values else eps
    try:
        top, slash, bottom = eps.partition("/") if isinstance(eps, str) else (eps, "", "")
        value = float(top) / (float(bottom) if slash else 1)
    except (TypeError, ValueError, ZeroDivisionError):
        value = math.nan
    if not math.isfinite(value):
        raise FeintError(f"{option} {eps} is not a number; write it like 8/255 or 0.03.")
    if value < 0:
        raise FeintError(f"{option} {eps} is negative; give the size of the change, such as 8/255.")
    return value


def positive(option: str, value: float | str) -> float:
    """A number above zero."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise FeintError(f"{option} {value} cannot be used; give a number above 0.")
    return number


def share(option: str, value: float | str) -> float:
    """A share above 0 and up to 1, from `0.05` or `5%`."""
    text = str(value).strip()
    number = positive(option, text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if number > 1:
        raise FeintError(f"{option} {text} is more than the whole; write it like 0.05 or 5%.")
    return number


def decibels(snr: float | str) -> float:
    """The ratio of a change's length to the signal's, from `30` or `30dB`."""
    return 10 ** (-positive("--snr", str(snr).lower().removesuffix("db")) / 20)


def is_npy(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and str(given).lower().endswith(".npy")


def is_shaped(given: Any) -> bool:
    """Whether it has an entry for each channel or value: an array, its file, or `3x1x1:a,b,c`."""
    typed = isinstance(given, str) and re.match(r"\s*\d+([x×]\d+)*\s*:", given)
    return bool(typed) or is_npy(given) or _is_array(given)


def is_shaped_range(given: Any) -> bool:
    """The same for a range, whose two ends are then arrays."""
    if _is_array(given):
        return len(_flat(given)) > 2 and any(map(_is_array, given))
    return is_shaped(given)


def by_name(given: Any) -> bool:
    """Whether it has an entry for each of some columns: a mapping, or `name=entry` pairs."""
    return isinstance(given, Mapping) or (isinstance(given, str) and "=" in given)


def several(eps: Any) -> list[Any]:
    """Each radius that `eps` lists, as it was given. Radii laid out like an input count as one."""
    if hasattr(eps, "to_dict") and all(isinstance(key, str) for key in eps.to_dict()):
        return [eps.to_dict()]  # a pandas Series by column, such as `frame.std()`
    if _is_array(eps):
        parts = list(eps)
        if any(map(_is_array, parts)) and (len(values := _flat(parts)) > 1 or "sd" in str(values)):
            return [eps if hasattr(eps, "shape") else parts]
        return [one for part in parts for one in several(part)]
    if not isinstance(eps, str):
        return [] if eps is None else [eps]
    if re.fullmatch(r"\s*0,\d+(sd)?\s*", eps):
        raise FeintError(f"--eps {eps} has a decimal comma; write {eps.replace(',', '.')}.")
    return [eps] if "=" in eps or is_shaped(eps) else [part.strip() for part in eps.split(",")]


def change_limits(option: str, given: Any) -> dict[str, Any] | None:
    """Each everyday change's limit by its name, from a mapping or from `rotate=10,shift=2`.

    Which names and limits there are is for the changes themselves to say.
    """
    pairs: list[tuple[Any, Any]] = []
    for entry in _flat(given):
        if isinstance(entry, Mapping):
            pairs += entry.items()
        else:
            pairs += [part.partition("=")[::2] for part in str(entry).split(",")]
    limits: dict[str, Any] = {}
    for key, limit in pairs:
        name = str(key).strip().lower()
        if not name or limit is None or not str(limit).strip():
            raise FeintError(
                f"{option} {name or limit} needs a name and a limit; write it like rotate=10."
            )
        if name in limits:
            raise FeintError(f"{option} names {name} twice; give each change one limit.")
        try:
            limits[name] = float(limit)
        except (TypeError, ValueError):
            limits[name] = str(limit).strip()
    return limits or None


def value_range(given: Any) -> tuple[float, float]:
    """The lowest and the highest value of an input."""
    if is_shaped_range(given) or by_name(given):
        raise FeintError(
            "--range has several values at an end, but only an audit takes a range for each "
            "channel or value; give two numbers, and any normalisation as --mean and --std."
        )
    ends = re.split(r"\.\.|[\s,]+", given.strip()) if isinstance(given, str) else _flat(given)
    with explained(f"--range {given} is no range", "give two numbers, lowest first"):
        low, high = map(float, ends)
    if not (math.isfinite(high - low) and low < high):
        raise FeintError(f"--range {low:g} {high:g} is no range; give two numbers, lowest first.")
    return low, high


def percent(threshold: float | str) -> float:
    """A percentage from `80`, `80%` or `0.8%`. A bare `0.8` could be either, and is refused."""
    text = str(threshold).strip()
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value <= 100:
        raise FeintError(f"--fail-under {text} is not a percentage; give one from 0 to 100.")
    if 0 < value <= 1 and not text.endswith("%"):
        raise FeintError(
            f"--fail-under {text} is ambiguous; write {100 * value:g}% or {value:g}%, "
            "whichever you mean."
        )
    return value


def whole(option: str, value: Any, least: int) -> int:
    """A whole number that is at least `least`."""
    if not hasattr(value, "__index__") or value < least:
        raise FeintError(f"{option} {value} cannot be used; give a whole number, {least} or more.")
    return operator.index(value)


def normalisation(option: str, given: Any) -> list[list[float]] | str:
    """A mean and a std, from a pair, a `Normalize`, `MEAN:STD` or `imagenet`; or else "none"."""
    word = given.strip().lower() if isinstance(given, str) else None
    if word == "none" or given is False:
        return "none"
    if word is not None:
        given = _IMAGENET if word == "imagenet" else word.split(":")
    elif not _is_array(given) and hasattr(given, "mean") and hasattr(given, "std"):
        given = given.mean, given.std
    pair = [numbers(option, one) for one in given] if _is_array(given) else []
    if len(pair) != 2 or min(pair[1]) <= 0 or len({*map(len, pair)} - {1}) > 1:
        raise FeintError(
            f"{option} needs the mean and the std that the data was normalised with; give them "
            "like 0.5,0.5,0.5:0.2,0.2,0.2, or imagenet, or none. In Python, also give a pair."
        )
    return pair


def reaches_below_zero(given: Any) -> bool:
    """Whether a range may have a negative end, as one in normalised units has."""
    ends = (str(end).strip().lower() for end in _flat(given) if end is not None)
    return any(end == "none" or is_npy(end) or re.search(r"(?<!e)-[\d.]", end) for end in ends)


def numbers(option: str, given: Numbers) -> list[float]:
    """One number or several, from an array or from text such as `0.485,0.456,0.406`."""
    if sum(length > 1 for length in getattr(given, "shape", ())) > 1:
        raise FeintError(f"{option} has several axes; give a number, or one for each channel.")
    try:
        parts = given.strip("[]() ").replace(",", " ").split() if isinstance(given, str) else given
        values = [float(part) for part in _flat(parts)]
    except (TypeError, ValueError):
        values = []
    if not values or not all(map(math.isfinite, values)):
        raise FeintError(
            f"{option} {given} cannot be used; give a number, or one for each channel."
        )
    return values
