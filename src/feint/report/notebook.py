"""Results in a notebook."""

from __future__ import annotations

from typing import Any

import torch

from feint.defences import report as hardening
from feint.defences.result import Hardened
from feint.evaluation.evidence import Comparison, Verification
from feint.evaluation.report import evidence, summary
from feint.evaluation.result import Result
from feint.patches import report as patch
from feint.patches.result import PatchResult
from feint.poisoning import report as poisoning
from feint.poisoning.result import Drill, Screen
from feint.report.page import rendered

_SECTIONS: dict[type, Any] = {
    Result: lambda found: summary.sections(found, brief=True),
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
