"""A threat, to and from its record in `report.json`."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from torch import Tensor

from feint.threats.audio import Psychoacoustic, Snr
from feint.threats.lp import THREATS
from feint.threats.tabular import Columns
from feint.threats.threat import Threat

_KINDS: dict[str, type[Threat]] = {
    **THREATS,
    "columns": Columns,
    "snr": Snr,
    "masked": Psychoacoustic,
}


def threat_record(threat: Threat) -> dict[str, Any]:
    """A threat as plain data, apart from its tensors."""
    skipped = ("eps", "low", "high", "mask", "spans")
    more = {f.name: getattr(threat, f.name) for f in fields(threat) if f.name not in skipped}
    kind = next(name for name, one in _KINDS.items() if type(threat) is one)
    return {
        "norm": threat.name,
        "eps": threat.eps,
        "range": list(threat.bounds),
        "kind": kind,
        **more,
    }


def threat_from(record: dict[str, Any], tensors: dict[str, Tensor]) -> Threat:
    more = {
        key: value for key, value in record.items() if key not in ("norm", "eps", "range", "kind")
    }
    if "categories" in more:
        more["categories"] = {int(at): tuple(values) for at, values in more["categories"].items()}
        more["integers"] = tuple(more["integers"])
        more["groups"] = tuple(map(tuple, more.get("groups", ())))
    if "spans" in tensors:
        more["spans"] = tuple(tensors["spans"])
    return _KINDS[record["kind"]](record["eps"], *record["range"], mask=tensors.get("mask"), **more)
