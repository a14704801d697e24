"""Poisoned training data: what it could do, and whether there is any."""

from feint.poisoning.api import drill, screen
from feint.poisoning.poisons import poison
from feint.poisoning.result import Drill, Screen

__all__ = ["Drill", "Screen", "drill", "poison", "screen"]
