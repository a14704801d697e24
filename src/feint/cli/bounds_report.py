"""The theory's answers to one question, with its simulation and plot. Needs no PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feint import theory
from feint.errors import FeintError, explained

#: From a dimension, and whether to simulate, to named probabilities.
Curves = Callable[[int, bool], dict[str, float]]
_NAMES = {
    "bound": "The paper's bound",
    "exponential": "Exponential form",
    "exact": "Exact form",
    "relu": "Bound for a ReLU",
    "relu_exact": "Exact for a ReLU",
    "simulated": "Simulated",
    "simulated_relu": "Simulated, ReLU",
    "simulated_noise": "Simulated, noise",
}


@dataclass
class Answer:
    """A question's parameters, the unknown among them solved for, and what follows."""

    claim: str
    parameters: dict[str, Any]
    solved: str | None
    vacuity: str | None
    curves: Curves

    def record(self, simulate: bool) -> dict[str, Any]:
        values = self.curves(self.parameters["n"], simulate)
        return {**self.parameters, **values, "vacuous": bool(self.vacuity), "why": self.vacuity}

    def lines(self, simulate: bool) -> list[tuple[str, str]]:
        lines = [("Probability that", self.claim)]
        if self.solved:
            lines.append((f"Needs --{self.solved}", f"{self.parameters[self.solved]:,.12g}"))
        values = self.curves(self.parameters["n"], simulate)
        lines += [(_NAMES[key], f"{value:.10g}") for key, value in values.items()]
        return lines + (
            [("Vacuous", f"the paper's bound is 0: {self.vacuity}")] if self.vacuity else []
        )

    def plot(self, path: Path, overwrite: bool) -> None:
        """Draw the bounds and the simulation against dimension."""
        from feint.report.plots import against_dimension

        if path.exists() and not overwrite:
            raise FeintError(f"--plot {path} exists; choose another name, or add --overwrite.")
        top = max(32, 4 * self.parameters["n"])
        dimensions = sorted({round(n) for n in np.geomspace(1, float(top), 40)})
        points = [self.curves(n, True) for n in dimensions]
        curves = {_NAMES[key]: [point[key] for point in points] for key in points[0]}
        with explained(f"--plot {path} cannot be written", "name a .png, .svg or .pdf file"):
            path.write_bytes(
                against_dimension(f"That {self.claim}", dimensions, curves, path.suffix[1:])
            )


_TRIALS = 20_000


def adversarial(
    n: int | None, samples: int | None, probability: float | None, seed: int, **ball: float
) -> Answer:
    """Theorem 1. With `probability`, solves for the dimension or, if that is given, the samples."""
    solved = None
    if n is None:
        wanted = {"samples": 1 if samples is None else samples, "probability": probability or 0}
        n, solved = theory.adversarial_dimension(**ball, **wanted), "n"
    elif probability is not None:
        if samples is not None:
            raise FeintError(
                "With --probability, leave out --n or --samples: the one to solve for."
            )
        samples, solved = theory.adversarial_samples(n, **ball, probability=probability), "samples"
    given: dict[str, Any] = {**ball, "samples": 1 if samples is None else samples}

    def curves(n: int, simulate: bool) -> dict[str, float]:
        values = {
            "bound": theory.adversarial_bound(n, **given),
            "exponential": theory.adversarial_bound(n, **given, exponential=True),
        }
        if simulate:
            found = theory.simulate_adversarial(n, **given, trials=_TRIALS, seed=seed)
            values |= {"simulated": found.crafted, "simulated_noise": found.noise}
        return values

    who = "an input" if given["samples"] == 1 else f"one of {given['samples']:,} inputs"
    vacuity = theory.adversarial_vacuity(n, **{k: v for k, v in given.items() if k != "prior"})
    return Answer(f"{who} has an adversarial example", {"n": n, **given}, solved, vacuity, curves)


def stealth(
    n: int | None, m: float | None, gamma: float, probability: float | None, seed: int
) -> Answer:
    """Theorem 2. With `probability`, solves for whichever of `n` and `m` is left out."""
    solved = None
    if [n, m, probability].count(None) != 1:
        raise FeintError("Give two of --n, --m and --probability, and Feint finds the third.")
    if n is None:
        assert m is not None and probability is not None
        n, solved = theory.stealth_dimension(m, gamma, probability), "n"
    elif m is None:
        assert probability is not None
        m, solved = theory.stealth_validation_size(n, gamma, probability), "m"
        if math.isinf(m):
            raise FeintError(
                f"In {n:,} dimensions that holds for over 1e300 inputs; try a smaller --n."
            )
    size = m

    def curves(n: int, simulate: bool) -> dict[str, float]:
        forms = {
            "bound": (False, False),
            "exact": (False, True),
            "relu": (True, False),
            "relu_exact": (True, True),
        }
        values = {
            key: theory.stealth_bound(n, size, gamma, relu=relu, exact=exact)
            for key, (relu, exact) in forms.items()
        }
        for key, relu in (("simulated", False), ("simulated_relu", True)) if simulate else ():
            values[key] = theory.simulate_stealth(
                n, size, gamma, relu=relu, trials=_TRIALS, seed=seed
            )
        return values

    claim = f"a planted neuron is silent on {m:,.12g} validation inputs"
    parameters = {"n": n, "m": m, "gamma": gamma}
    return Answer(claim, parameters, solved, theory.stealth_vacuity(n, m, gamma), curves)
