"""The bounds of Tyukin, Higham and Gorban (2020), "On adversarial examples and stealth attacks in
artificial intelligence systems", with their inverses, exact forms and simulations; and the bound
of Sutton et al. (2024) for language models."""

from feint.theory.adversarial import (
    adversarial_bound,
    adversarial_dimension,
    adversarial_samples,
    adversarial_threshold,
    adversarial_vacuity,
)
from feint.theory.caps import log10_ball_overlap, log10_sphere_overlap
from feint.theory.selectivity import false_positive_bound, intrinsic_dimension, separation_threshold
from feint.theory.simulation import simulate_adversarial, simulate_stealth
from feint.theory.stealth import (
    log10_stealth_failure,
    stealth_bound,
    stealth_dimension,
    stealth_vacuity,
    stealth_validation_size,
)

__all__ = [
    "adversarial_bound",
    "adversarial_dimension",
    "adversarial_samples",
    "adversarial_threshold",
    "adversarial_vacuity",
    "false_positive_bound",
    "intrinsic_dimension",
    "log10_ball_overlap",
    "log10_sphere_overlap",
    "log10_stealth_failure",
    "separation_threshold",
    "simulate_adversarial",
    "simulate_stealth",
    "stealth_bound",
    "stealth_dimension",
    "stealth_vacuity",
    "stealth_validation_size",
]
