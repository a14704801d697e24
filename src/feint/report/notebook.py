"""Results in a notebook."""

from __future__ import annotations

from typing import Any

import torch

from feint.core.evidence import Comparison, Verification
from feint.core.hardening import Hardened
from feint.core.patches import PatchResult
from feint.core.poisoning import Drill, Screen
from feint.core.result import Result
from feint.report import audit, evidence, hardening, patch, poisoning
from feint.report.page import rendered

_SECTIONS: dict[type, Any] = {
    Result: lambda found: audit.sections(found, brief=True),
    PatchResult: lambda found: [patch.section(found)],
    Hardened: hardening.sections,
    Drill: lambda found: [poisoning.drill_section(found)],
    Screen: lambda found: [poisoning.screen_section(found, torch.empty(0), None)],
    Comparison: lambda found: [evidence.comparison_section(found)],
    Verification: lambda found: [evidence.verification_section(found)],
}


def fragment(found: object) -> str:
    """HTML with no styles of its own that could leak into the notebook's."""
    return rendered("notebook.html", sections=_SECTIONS[type(found)](found))
