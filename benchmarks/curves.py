"""A whole curve beside an audit at each of its radii."""

from __future__ import annotations

import sys
from functools import partial
from statistics import median

import feint
from benchmarks import cases, networks, reference
from benchmarks.cases import Outcome


def curve(name: str, norm: str, radii: str | None, count: int = 1000) -> Outcome:
    """The cost is set against that of the median radius's own audit, in passes."""
    if name in networks.RECIPES:
        model, data = networks.trained(name), networks.RECIPES[name].data("t10k", count)
    else:
        zoo = reference.zoo()
        model, data = zoo.load(name), reference.arrays(zoo.DATASET[name], count)
    audit = partial(feint.audit, model, data, norm=norm, skip=["tampering"])
    whole = audit(eps=radii)
    singles = [audit(eps=radius) for radius in whole.radii]
    gaps = [100 * (whole.curve[one.threat.eps] - one.robust_accuracy) for one in singles]
    costs = [one.cost.passes for one in singles]
    ratio = whole.cost.passes / median(costs)
    text = (
        f"{len(singles)} radii for {ratio:.1f}× the median one "
        f"({whole.cost.passes / max(costs):.1f}× "
        f"the dearest); {min(gaps):+.1f} to {max(gaps):+.1f} points"
    )
    return ratio <= 5 and max(map(abs, gaps)) <= 0.5 + 1e-9, text


CASES = {
    f"{name} {norm} {'given' if radii else 'chosen'}": partial(curve, name, norm, radii, count)
    for name, norm, radii, count in [
        ("cifar_cnn_a_adv", "linf", "1/255,2/255,4/255,6/255,8/255", 1000),
        ("cifar_resnet2b", "linf", None, 1000),
        ("cifar_oval_base_kw", "l2", None, 1000),
        ("fashion_lenet_pgd", "linf", "0.025,0.05,0.075,0.1,0.125,0.15", 1000),
        ("mnist_madry_tiny", "linf", "0.1,0.2,0.25,0.3,0.35", 1000),
        ("cifar_cnn_a_adv", "l1", "1,2,4,8", 400),
        ("cifar_cnn_a_adv", "l0", "1,2,4,8", 400),
        ("mnist_madry_tiny", "l1", "1,2,3,4", 400),
        ("mnist_madry_tiny", "l0", "1,2,4,6", 400),
    ]
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
