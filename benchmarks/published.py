"""The named methods beside their authors' code, at one budget, on smooth and on rough models.

Where the authors' code is not on PyPI, the peer is a library that follows it. A method that looks
for the smallest change is counted within the median size of its peer's changes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import cases, peers
from benchmarks.attacks import subject
from benchmarks.cases import Outcome
from benchmarks.peers import ORDER, Call, adv_lib, foolbox, library, torchattacks
from benchmarks.versus import Counted
from feint import attacks

_MNIST, _CIFAR = {"linf": 0.3, "l2": 1.5, "l1": 8.0}, {"linf": 4 / 255, "l2": 0.5, "l1": 6.0}
#: Three smooth models and three rough ones, with their radii.
MODELS = {
    "mnist_wong_kolter": _MNIST | {"linf": 0.15},
    "cifar_cnn_a_adv": _CIFAR,
    "cifar_oval_base_kw": _CIFAR,
    "mnist_fast_fgsm": _MNIST,
    "mnist_madry_tiny": _MNIST,
    "mnist_cnn_a_adv": _MNIST,
}
#: Of so many inputs, a method may fool this many fewer than its peer.
COUNT, SLACK = 100, 2
QUERIES = 1000
_NAMES = {"linf": "Linf", "l2": "L2", "l1": "L1"}


def _autoattack(module: str, kind: str, norm: str, eps: float, **settings: Any) -> Call:
    attack = getattr(library(f"pyautoattack.{module}"), kind)
    return lambda model, x, y: attack(model, norm=_NAMES[norm], eps=eps, **settings).perturb(x, y)


def _outcome(
    compare: Callable[[str], tuple[int, int]], names: list[str], count: int = COUNT
) -> Outcome:
    counts = [compare(name) for name in names]
    met = all(ours >= theirs - SLACK * count // COUNT for ours, theirs in counts)
    return met, "  ".join(f"{ours}/{theirs}" for ours, theirs in counts)


def side_by_side(
    method: str, norm: str, peer: Callable[[float], Call], bounded: bool = True, **settings: Any
) -> Outcome:
    """Feint's count and the peer's, on each model. `peer` is made from the radius."""

    def compare(name: str) -> tuple[int, int]:
        (model, x, y), eps = subject(name, COUNT), MODELS[name].get(norm, 0.0)
        torch.manual_seed(0)
        theirs = peers.sizes(model, x, y, peer(eps)(model, x, y).detach(), norm)
        points = attacks.METHODS[method](
            model, x, y, eps if bounded else None, norm=norm, **settings
        )
        ours = peers.sizes(model, x, y, points, norm)
        limit = 1.0001 * (eps if bounded else theirs.median().clamp(max=1e30))
        return int((ours <= limit).sum()), int((theirs <= limit).sum())

    return _outcome(compare, list(MODELS))


def jsma() -> Outcome:
    """Towards the runner-up, with 60 values. The peer builds every pair, so it gets MNIST alone."""

    def compare(name: str) -> tuple[int, int]:
        model, x, y = subject(name, COUNT // 2)
        target = model(x).topk(2).indices[:, 1]
        theirs = torchattacks("JSMA", target=True, gamma=59.5 / x[0].numel())(model, x, target)
        ours = attacks.jsma(model, x, y, 60, target=target)
        return tuple(int((model(z).argmax(1) == target).sum()) for z in (ours, theirs))

    return _outcome(compare, [name for name in MODELS if name.startswith("mnist")], COUNT // 2)


def hop_skip_jump() -> Outcome:
    """Feint gets as many queries as Foolbox takes in 5 rounds."""

    def compare(name: str) -> tuple[int, int]:
        model, x, y = subject(name, COUNT)
        torch.manual_seed(0)
        counted: nn.Module = Counted(model).eval()
        found: Tensor = foolbox("HopSkipJumpAttack", steps=5)(counted, x, y)
        points = attacks.hop_skip_jump(model, x, y, queries=counted.passes // len(x))
        ours, theirs = (peers.sizes(model, x, y, z, "l2") for z in (points, found))
        return int((ours <= theirs.median()).sum()), int((theirs <= theirs.median()).sum())

    return _outcome(compare, list(MODELS))


def _stepping(name: str, steps: int, reach: float) -> Callable[[float], Call]:
    return lambda eps: torchattacks(name, eps=eps, alpha=reach * eps / steps, steps=steps)


def _smallest(method: str, norm: str, name: str, theirs: dict[str, Any], **ours: Any) -> Outcome:
    return side_by_side(method, norm, lambda _: adv_lib(name, **theirs), bounded=False, **ours)


_APGD = partial(_autoattack, "autopgd_base", "APGDAttack")
_SQUARE = partial(_autoattack, "square", "SquareAttack", n_queries=QUERIES)
CASES = {
    "fgsm": partial(side_by_side, "fgsm", "linf", lambda eps: torchattacks("FGSM", eps=eps)),
    "bim": partial(side_by_side, "bim", "linf", _stepping("BIM", 10, 2.5)),
    "pgd linf": partial(side_by_side, "pgd", "linf", _stepping("PGD", 40, 2.5)),
    "mifgsm": partial(side_by_side, "mifgsm", "linf", _stepping("MIFGSM", 10, 1)),
    **{
        f"apgd {norm}": partial(
            side_by_side, "apgd", norm, partial(_APGD, norm, use_largereps=norm == "l1")
        )
        for norm in _NAMES
    },
    **{
        f"square {norm}": partial(
            side_by_side, "square", norm, partial(_SQUARE, norm), queries=QUERIES
        )
        for norm in _NAMES
    },
    "deepfool": partial(_smallest, "deepfool", "l2", "df", {"steps": 50}),
    "carlini_wagner": partial(
        _smallest, "carlini_wagner", "l2", "carlini_wagner_l2",
        {"max_iterations": 200, "binary_search_steps": 3, "initial_const": 1.0,
         "learning_rate": 0.1},
        steps=200, searches=3, constant=1.0, step_size=0.1,
    ),
    "ddn": partial(_smallest, "ddn", "l2", "ddn", {"steps": 100, "levels": None}),
    **{
        f"fmn {norm}": partial(
            _smallest, "fmn", norm, "fmn",
            {"norm": order, "steps": 100, "α_init": 10.0 if norm == "linf" else 1.0},
        )
        for norm, order in ORDER.items()
    },
    "sigma_zero": partial(
        _smallest, "sigma_zero", "l0", "sigma_zero", {"num_steps": 300}, steps=300
    ),
    "jsma": jsma,
    "hop_skip_jump": hop_skip_jump,
}  # fmt: skip


def _case(name: str) -> Outcome:
    """A case by its name, since a process cannot be handed a lambda."""
    return CASES[name]()


if __name__ == "__main__":
    print(f"Feint/peer on {', '.join(MODELS)}")
    sys.exit(cases.main({name: partial(_case, name) for name in CASES}))
