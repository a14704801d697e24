"""The fields that every command's `report.json` has, around its own content."""

from __future__ import annotations

import platform
from typing import Any, Literal

import numpy as np
import torch
from msgspec import UNSET, Struct, UnsetType

from feint import __version__
from feint.report.dates import Date
from feint.runs.fingerprints import of_feint
from feint.runs.format import FORMAT
from feint.runs.identity import Identity
from feint.runs.records import as_data


class Envelope(Struct, kw_only=True):
    """What every report has.

    `source`, from format 2, is a SHA-256 of the code of the Feint that wrote it. A run folder adds
    its `date`, the model's `identity`, the command to `repeat` it, its other `files`, and the `key`
    that a run must match to resume.
    """

    tool: Literal["feint"]
    format: Literal[1, 2]
    version: str
    source: str | UnsetType = UNSET
    versions: dict[str, str]
    command: str
    verdict: str | UnsetType = UNSET
    date: Date | UnsetType = UNSET
    repeat: str | UnsetType = UNSET
    files: list[str] | UnsetType = UNSET
    key: dict[str, Any] | UnsetType = UNSET
    from_pyproject: str | UnsetType = UNSET
    identity: Identity | UnsetType = UNSET


def stamped(command: str, content: Struct | dict[str, Any]) -> dict[str, Any]:
    """The whole of `report.json` as plain data: the envelope, and a command's content."""
    libraries = {"torch": torch.__version__, "numpy": np.__version__}
    envelope = Envelope(
        tool="feint",
        format=FORMAT,
        version=__version__,
        source=of_feint(),
        versions={"python": platform.python_version(), **libraries},
        command=command,
    )
    return as_data(envelope) | as_data(content)
