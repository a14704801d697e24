"""An audit's section on tampering."""

from __future__ import annotations

from feint.core.errors import FeintError
from feint.core.model import Cost
from feint.core.tampering import Exposure, Scan, Tampering
from feint.core.threat import Threat
from feint.stealth.comparing import fingerprint
from feint.stealth.exposing import exposure_of
from feint.stealth.scanning import scan_of
from feint.stealth.subject import Subject

_GAMMA = 0.9
#: An audit runs on every commit, so it tries fewer triggers in convolutions than `exposure` does.
_BUDGET = 2_000_000


def check(subject: Subject, threat: Threat) -> Tampering:
    """Scan, and measure exposure. An unreadable model must not cost the audit its result."""
    try:
        scan = scan_of(subject)
    except (FeintError, RuntimeError) as error:
        doubt = f"The model's units could not be read: {error}"
        scan = Scan([], len(subject), 0, 0, fingerprint(subject.model.module), Cost(), doubt)
    try:
        exposure = exposure_of(subject, None, _GAMMA, threat, _BUDGET)
    except (FeintError, RuntimeError) as error:
        doubt = f"The model's layers could not be read: {error}"
        exposure = Exposure([], len(subject), 0, _GAMMA, Cost(), doubt=doubt)
    return Tampering(scan, exposure, subject.model.cost)
