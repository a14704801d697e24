"""A threat, to and from a run folder. Any dataclass in `THREATS` can be stored, a user's too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_args, get_origin, get_type_hints

import msgspec
import torch
from torch import Tensor

from feint.errors import FeintError
from feint.runs.records import parse
from feint.threats.threat import THREATS, Threat


class ThreatRecord(msgspec.Struct):
    """What all threats store. Each kind adds its own fields, such as a table's limits."""

    norm: str
    eps: float
    range: tuple[float, float]
    kind: str


def _holds(hint: Any, kind: type) -> bool:
    """Whether a type annotation mentions `kind`."""
    return kind in (hint, get_origin(hint)) or any(_holds(part, kind) for part in get_args(hint))


def _own_fields(kind: type[Threat], tensors: bool) -> dict[str, Any]:
    """The types of the fields beyond radius and range: those that hold tensors, or the others."""
    hints = get_type_hints(kind)
    names = (field.name for field in fields(kind) if field.name not in ("eps", "low", "high"))
    return {name: hints[name] for name in names if _holds(hints[name], Tensor) == tensors}


def threat_record(threat: Threat) -> dict[str, Any]:
    """A threat as plain data, apart from its tensors."""
    shared = ThreatRecord(threat.name, threat.eps, threat.bounds, threat.kind)
    own = {name: getattr(threat, name) for name in _own_fields(type(threat), tensors=False)}
    return msgspec.structs.asdict(shared) | own


def threat_tensors(threat: Threat) -> dict[str, Tensor]:
    """A threat's tensors, such as its mask, by field. A tuple of them is stacked."""
    held = {name: getattr(threat, name) for name in _own_fields(type(threat), tensors=True)}
    return {
        name: torch.stack(value) if isinstance(value, tuple) else value
        for name, value in held.items()
        if value is not None
    }


def threat_from(record: dict[str, Any], tensors: Mapping[str, Tensor]) -> Threat:
    """The threat that `threat_record` and `threat_tensors` stored."""
    shared = parse(ThreatRecord, record, "threat")
    if (kind := THREATS.get(shared.kind)) is None:
        raise FeintError(
            f"The run's threat.kind, {shared.kind}, is unknown; if it is a norm of your own, "
            "import it first."
        )
    hints, names = _own_fields(kind, tensors=False), record.keys() - set(shared.__struct_fields__)
    if unknown := names - hints.keys():
        raise ValueError(f"a {shared.kind} threat has no field {min(unknown)}")
    own = {name: parse(hints[name], record[name], f"threat.{name}") for name in names}
    for name, hint in _own_fields(kind, tensors=True).items():
        if name in tensors:
            own[name] = tuple(tensors[name]) if _holds(hint, tuple) else tensors[name]
    return kind(shared.eps, *shared.range, **own)
