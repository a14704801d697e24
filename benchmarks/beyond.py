"""Where the search goes past AutoAttack."""

from __future__ import annotations

import json
import sys
from functools import partial

import feint
from benchmarks import cases, reference
from benchmarks.cases import Outcome

#: AutoAttack's passes for an input that it cannot break, and its robust inputs of the first 1,000.
PASSES, ROUGH = 9700, {"mnist_fast_fgsm": 797, "mnist_madry_tiny": 795, "mnist_cnn_a_adv": 707}
audit = partial(feint.audit, eps=0.3, skip=["tampering"])


def hard() -> Outcome:
    """The inputs that a solver can break, and that gradient attacks mostly miss."""
    (x, y), zoo = reference.arrays("mnist_test.npz"), reference.zoo()
    listed = json.loads(reference.path("hard_instances.json").read_text())
    results = {n: audit(zoo.load(n), (x[at], y[at]), effort="thorough") for n, at in listed.items()}
    broken = {name: int((~result.robust).sum()) for name, result in results.items()}
    passes = max(result.cost.passes / len(result) for result in results.values())
    text = f"{sum(broken.values())} of 40 broken, {broken}, at up to {passes:,.0f} passes an input"
    return sum(broken.values()) >= 34 and passes <= PASSES, text


def thorough(name: str) -> Outcome:
    result = audit(
        reference.zoo().load(name), reference.arrays("mnist_test.npz", 1000), effort="thorough"
    )
    robust, passes = int(result.robust.sum()), result.cost.passes / 1000
    return robust < ROUGH[
        name
    ] and passes <= PASSES, f"{robust} against {ROUGH[name]}, at {passes:,.0f} passes an input"


def whole_test_set() -> Outcome:
    result = audit(reference.zoo().load("mnist_fast_fgsm"), reference.arrays("mnist_test.npz"))
    text = (
        f"{result.robust_accuracy:.2%} against the published 82.93%, in {result.cost.seconds:.0f} s"
    )
    return result.robust_accuracy <= 0.8293, text


CASES = {
    "hard instances": hard,
    "whole test set": whole_test_set,
    **{f"thorough {name}": partial(thorough, name) for name in ROUGH},
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
