"""An audit's section on tampering."""

from __future__ import annotations

from collections.abc import Callable

from feint.errors import brief
from feint.models.model import Cost, Model
from feint.stealth.exposure_by_layer import exposure_of
from feint.stealth.result import Exposure, Scan, Tampering
from feint.stealth.scanner import scan_of
from feint.stealth.subject import Subject
from feint.stealth.weight_diff import fingerprint
from feint.threats.threat import Threat

_GAMMA = 0.9
#: An audit runs on every commit, so it tries fewer triggers in convolutions than `exposure` does.
_BUDGET = 2_000_000


def scanned(model: Model, subject: Callable[[], Subject]) -> Scan:
    """The scan, or the reason that there could be none."""
    try:
        return scan_of(subject())
    except Exception as error:
        doubt = f"The model's units could not be read ({brief(error)})."
        return Scan([], 0, 0, 0, fingerprint(model.module), Cost(), doubt)


def check(model: Model, subject: Callable[[], Subject], threat: Threat) -> Tampering:
    """Scan, and measure exposure. Nothing that goes wrong here may cost the audit its result."""
    scan = scanned(model, subject)
    try:
        exposure = exposure_of(subject(), None, _GAMMA, threat, _BUDGET)
    except Exception as error:
        doubt = f"The model's layers could not be read ({brief(error)})."
        exposure = Exposure([], 0, 0, _GAMMA, Cost(), doubt=doubt)
    return Tampering(scan, exposure, model.cost)
