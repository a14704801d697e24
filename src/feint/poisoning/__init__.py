"""Poisoned training data: what it could do, and whether there is any."""

from feint.poisoning.drilling import drill
from feint.poisoning.poisons import poison
from feint.poisoning.screening import screen

__all__ = ["drill", "poison", "screen"]
