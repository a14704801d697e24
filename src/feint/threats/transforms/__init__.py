"""Everyday changes to pictures, such as rotation, blur, fog and JPEG, as a threat."""

from feint.threats.transforms.catalogue import CHANGES, find_change
from feint.threats.transforms.change import Change
from feint.threats.transforms.changes import Changes

__all__ = ["CHANGES", "Change", "Changes", "find_change"]
