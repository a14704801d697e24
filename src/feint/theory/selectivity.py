"""How often other text fires a detector neuron (Sutton et al., 2024, "Stealth edits to large
language models").

Features are unit vectors. The detector for a trigger τ fires on z when ⟨τ, z⟩ ≥ 1 − θ. Two
features that both fire it lie in one cap, so they are close to each other; if few pairs of
features are that close, no cap can hold much of the data.
"""

from __future__ import annotations

import math

from feint.theory.domain import require, require_open_share


def separation_threshold(theta: float) -> float:
    """δ = 2 (1 − θ)² − 2: the least ⟨x − y, y⟩ of two features that fire the same detector."""
    require_open_share("theta", theta)
    return -2 * theta * (2 - theta)


def intrinsic_dimension(inseparable: float) -> float:
    """n = −1 − log₂ p, where p is the chance that two features x and y have ⟨x − y, y⟩ ≥ δ.

    At δ = 0, points that are uniform in a ball have the ball's own dimension.
    """
    require("inseparable", inseparable, 0 <= inseparable <= 1, "a share from 0 to 1")
    return -1 - math.log2(inseparable) if inseparable else math.inf


def false_positive_bound(dimension: float) -> float:
    """2^(−(1 + n) / 2): the most often that a feature fires a detector, whatever its trigger.

    `dimension` is the features' `intrinsic_dimension` at the detector's `separation_threshold`.
    """
    if dimension != math.inf:
        require("dimension", dimension, dimension >= -1, "at least -1")
    return math.exp2(-(1 + dimension) / 2)
