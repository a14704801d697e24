"""Poisoned training data: what it could do, and whether there is any."""

from feint.poisoning.poisons import poison
from feint.poisoning.ranking import screen
from feint.poisoning.simulation import drill

__all__ = ["drill", "poison", "screen"]
