"""Every change, by name."""

from __future__ import annotations

import re

from feint.errors import FeintError
from feint.threats.transforms.blur import Defocus, Motion
from feint.threats.transforms.change import Change
from feint.threats.transforms.digital import Jpeg, Resolution
from feint.threats.transforms.geometry import Rotate, Scale, Shift
from feint.threats.transforms.light import Brightness, Contrast, Fog, Occlusion
from feint.threats.transforms.sensor import Noise, Shot

#: In the order in which they are applied, which is the light's way from the scene to the file.
CHANGES: dict[str, Change] = {
    change.name: change
    for change in (
        *(Rotate(), Shift(), Scale(), Occlusion(), Fog()),
        *(Defocus(), Motion(), Brightness(), Contrast()),
        *(Resolution(), Noise(), Shot(), Jpeg()),
    )
}


def find_change(name: str) -> Change:
    """The change with this name, alias or title."""
    word = re.sub(r"[\s_-]+", " ", str(name).strip().lower())
    for change in CHANGES.values():
        if word in (change.name, change.title.lower(), *change.aliases):
            return change
    raise FeintError(f"There is no change called {name}; choose from {', '.join(CHANGES)}.")
