"""The fields that every `report.json` begins with."""

from __future__ import annotations

import platform
from typing import Any

import numpy as np
import torch

from feint import __version__
from feint.runs.fingerprints import of_feint
from feint.runs.format import FORMAT


def stamped(command: str, content: dict[str, Any]) -> dict[str, Any]:
    """The content of `report.json`, for any command."""
    return {
        "tool": "feint",
        "format": FORMAT,
        "version": __version__,
        "source": of_feint(),
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "numpy": np.__version__,
        },
        "command": command,
        **content,
    }
