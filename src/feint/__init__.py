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
    from feint.corruptions.api import stress as stress
    from feint.corruptions.result import StressResult as StressResult
    from feint.defences.api import harden as harden
    from feint.defences.api import hardening as hardening
    from feint.defences.result import Hardened as Hardened
    from feint.errors import FeintError as FeintError
    from feint.evaluation.api import audit as audit
    from feint.evaluation.evidence import Comparison as Comparison
    from feint.evaluation.evidence import Verification as Verification
    from feint.evaluation.result import Result as Result
    from feint.options import Progress as Progress
    from feint.overview.api import review as review
    from feint.overview.result import Review as Review
    from feint.patches.api import patch as patch
    from feint.patches.result import PatchResult as PatchResult
    from feint.stored_runs import compare as compare
    from feint.stored_runs import load_run as load_run
    from feint.stored_runs import verify as verify

__version__ = "0.1.0"

# ONNX Runtime reports to its makers unless this is set before anything imports it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Resolved on first use, so that `import feint` does not import PyTorch.
_HOMES = {
    "FeintError": "feint.errors",
    "Progress": "feint.options",
    "Result": "feint.evaluation.result",
    "Comparison": "feint.evaluation.evidence",
    "Verification": "feint.evaluation.evidence",
    "Hardened": "feint.defences.result",
    "PatchResult": "feint.patches.result",
    "StressResult": "feint.corruptions.result",
    "stress": "feint.corruptions.api",
    "audit": "feint.evaluation.api",
    "compare": "feint.stored_runs",
    "load_run": "feint.stored_runs",
    "verify": "feint.stored_runs",
    "review": "feint.overview.api",
    "Review": "feint.overview.result",
    "harden": "feint.defences.api",
    "hardening": "feint.defences.api",
    "patch": "feint.patches.api",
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
