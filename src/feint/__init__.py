"""Feint shows the owner of a machine-learning model how it can be fooled."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feint import attacks as attacks
    from feint import defences as defences
    from feint import poisoning as poisoning
    from feint import stealth as stealth
    from feint import theory as theory
    from feint.core.errors import FeintError as FeintError
    from feint.core.result import Result as Result
    from feint.io.results import load_run as load_run
    from feint.jobs.audit import audit as audit
    from feint.jobs.compare import compare as compare
    from feint.jobs.harden import harden as harden
    from feint.jobs.harden import hardening as hardening
    from feint.jobs.patch import patch as patch
    from feint.jobs.verify import verify as verify

__version__ = "0.1.0"

# ONNX Runtime reports to its makers unless this is set before anything imports it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Resolved on first use, so that `import feint` does not import PyTorch.
_HOMES = {
    "FeintError": "feint.core.errors",
    "Result": "feint.core.result",
    "audit": "feint.jobs.audit",
    "compare": "feint.jobs.compare",
    "load_run": "feint.io.results",
    "verify": "feint.jobs.verify",
    "harden": "feint.jobs.harden",
    "hardening": "feint.jobs.harden",
    "patch": "feint.jobs.patch",
}
_PACKAGES = ("attacks", "defences", "poisoning", "stealth", "theory")
__all__ = [*_HOMES, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"feint.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'feint' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
