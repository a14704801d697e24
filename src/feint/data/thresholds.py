"""A threshold for each of a model's labels, as `--threshold` gives them."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from feint import limits
from feint.data.classes import Classes
from feint.errors import FeintError, explained

_FORMS = "give one number, one for each label as in 0.3,0.5, some by name as in Mass=0.3, or a file"
#: Thresholds as they are given: each with the name of its label, or None if it goes by position.
_Entries = list[tuple[str | None, Any]]
_NUMBER = r"[-+]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][-+]?\d+)?\s*%?"
_LINE = re.compile(rf"""(?:["']?(.*?)["']?\s*[\s=:;,]\s*)??["']?({_NUMBER})["']?[\s;,]*""")


def read_thresholds(given: Any, known: Classes, count: int, probabilities: bool) -> list[float]:
    """The threshold of each of `count` outputs, which are `probabilities` or else logits.

    A number is in the units of the outputs, and a percentage is a probability in either case.
    """
    found = [0.5 if probabilities else 0.0] * count
    entries = [] if given is None else _entries(given)
    named = [name for name, _ in entries if name is not None]
    if given is not None and (0 < len(named) < len(entries) or not entries):
        raise FeintError(f"--threshold {given} cannot be used; {_FORMS}.")
    values = [_value(value, probabilities) for _, value in entries]
    if values and not named:
        if len(values) not in (1, count):
            raise FeintError(
                f"--threshold has {len(values)} values but the model has {count} labels; {_FORMS}."
            )
        return values * (count // len(values))
    places = [_place(name, known, count) for name in named]
    for name, at, value in zip(named, places, values, strict=True):
        if places.count(at) > 1:
            raise FeintError(f"--threshold gives {name} twice; keep one.")
        found[at] = value
    return found


def _entries(given: Any) -> _Entries:
    if isinstance(given, str | os.PathLike):
        text = os.fspath(given).strip()
        if os.path.isfile(path := os.path.expanduser(text)):  # noqa: PTH111, PTH113  (never raise)
            return _from_file(Path(path))
        return [_entry(part) for part in re.split(r"[,;]" if "=" in text else r"[,;\s]+", text)]
    if hasattr(given, "items"):
        return [(str(name), value) for name, value in given.items()]
    given = given.tolist() if hasattr(given, "tolist") else given
    values = given if isinstance(given, list | tuple) else [given]
    return [_entry(one) if isinstance(one, str) else (None, one) for one in values]


def _entry(text: str) -> tuple[str | None, str]:
    name, _, value = text.rpartition("=")
    return name.strip() or None, value


def _from_file(path: Path) -> _Entries:
    """From `.npy`, JSON, or text with a threshold on each line, perhaps after its label's name."""
    fix = "give JSON, .npy, or a line for each label with its name and its threshold"
    with explained(f"--threshold {path} cannot be read", fix):
        limits.require_file(path, limits.TABLE_BYTES)
        if path.suffix.lower() == ".npy":
            return _entries(np.load(path, allow_pickle=False).ravel())
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            if not isinstance(stored := json.loads(text), Mapping | list):
                raise ValueError("it holds neither a list nor names")
            return _entries(stored)
        lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
        lines = [line for line in lines if not line.startswith(("#", "sep="))]
        matches = [_LINE.fullmatch(line) for line in lines]
        # Only a line that names the column of thresholds is a heading; another may be a slip.
        heading = bool(lines) and not matches[0] and re.search("thr|cut|value", lines[0].lower())
        entries: _Entries = []
        for line, match in list(zip(lines, matches, strict=True))[bool(heading) :]:
            if match is None:
                raise ValueError(f"the line {line!r} ends in no number")
            entries.append((match[1] or None, match[2].replace(",", ".")))
        return entries


def _value(given: Any, probabilities: bool) -> float:
    text = str(given).strip()
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(given)
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise FeintError(f"--threshold {text} is neither a number nor a file; {_FORMS}.")
    if (probabilities or text.endswith("%")) and not 0 < value < 1:
        whose = (
            "The model gives probabilities" if probabilities else "A percentage is a probability"
        )
        raise FeintError(
            f"{whose}, so --threshold {text} cannot be used; give one between 0 and 1."
        )
    return math.log(value / (1 - value)) if text.endswith("%") and not probabilities else value


def _place(name: str, known: Classes, count: int) -> int:
    if len(found := known.named(name)) == 1:
        return found[0]
    if not found and name.isdecimal() and int(name) < count:
        return int(name)
    fix = f"some are {', '.join(known.names[:12])}" if known.names else "name them with --classes"
    raise FeintError(f"--threshold names {name}, which is not one of the model's labels; {fix}.")
