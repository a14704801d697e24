"""Proofs: that none is false, how many there are, and what they take.

`python -m benchmarks.proofs [WORD ...]`. The figures of α,β-CROWN and auto_LiRPA are given, since
neither can be installed as a package. Time them on your own machine before comparing seconds.
"""

from __future__ import annotations

import json
import resource
import sys
import time
from collections import Counter
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

import feint
from benchmarks import cases, reference, strength
from benchmarks.cases import Outcome
from benchmarks.reference import Data
from feint.certify.prover import Prover
from feint.engine.runtime import setup
from feint.goals import Untargeted
from feint.models.calling import probe_model
from feint.models.load import load_model
from feint.models.model import Model
from feint.search.proofs import Proofs
from feint.search.schedule import EFFORTS
from feint.search.state import AttackState
from feint.threats.lp import Linf

#: Of the first 100 inputs, with 10 seconds for each on one thread: α,β-CROWN's proofs, the inputs
#: that it leaves undecided, and its seconds; then auto_LiRPA's first proofs, and its ms an input.
PEERS = {
    "mnist_wong_kolter": (96, 0, 3.5, 96, 18.6),
    "cifar_oval_base_kw": (60, 0, 9.3, 54, 11.3),
    "cifar_cnn_a_adv": (42, 5, 67.5, 33, 24.7),
    "cifar_eran_convsmall_pgd": (44, 5, 91.2, 34, 28.2),
    "cifar_resnet2b": (39, 21, 330, 23, 232),
    "mnist_cnn_a_adv": (55, 17, 421, 1, 26.8),
}
#: Of each generated network's broken inputs, so many go to the prover: those broken most narrowly.
_NARROWEST = 12
audit = partial(feint.audit, skip=["tampering"])


def _set_up(module: nn.Module, data: Data, eps: float, effort: str) -> tuple[Proofs, AttackState]:
    model = probe_model(Model(module, data[0].device, torch.float32), *data)
    runtime, threat = setup(model, Untargeted(), data[0], None), Linf(eps)
    proofs = Proofs.of(model, runtime.goal, threat, *data, EFFORTS[effort].proof, eps)
    return proofs, AttackState(runtime, threat, *data, 0)


def without_search(module: nn.Module, data: Data, eps: float, effort: str = "standard") -> Tensor:
    """What the prover alone makes of each input."""
    proofs, state = _set_up(module, data, eps, effort)
    proofs.prove(state, state.survivors(), lambda _: None)
    return state.proved


def _instances(truth: str) -> dict[tuple[str, float], Data]:
    """VNN-COMP 2021's, by network and radius."""
    with np.load(reference.path("vnncomp2021/instances.npz")) as file:
        names, radii, x, y, truths = (file[key] for key in ("model", "eps", "x", "y", "truth"))
    groups = sorted(
        {(str(n), float(e)) for n, e, t in zip(names, radii, truths, strict=True) if t == truth}
    )
    chosen = {(n, e): (names == n) & (radii == e) & (truths == truth) for n, e in groups}
    return {key: (torch.tensor(x[at]) / 255, torch.tensor(y[at])) for key, at in chosen.items()}


def _network(name: str, x: Tensor) -> tuple[nn.Module, Tensor]:
    module = load_model(reference.path(f"vnncomp2021/{name}")).module
    return module, x.view(-1, *module.shape)


def violated() -> Outcome:
    false = total = 0
    for (name, eps), (x, y) in _instances("violated").items():
        module, x = _network(name, x)
        false += int(without_search(module, (x, y), eps).sum())
        total += len(x)
    return false == 0, f"{false} of {total} proved, with no search"


def holding() -> Outcome:
    proved, total, started = Counter[str](), 0, time.perf_counter()
    for (name, eps), (x, y) in _instances("holds").items():
        module, x = _network(name, x)
        proved[name] += int(without_search(module, (x, y), eps, "thorough").sum())
        total += len(x)
    seconds = time.perf_counter() - started
    return proved.total() >= 100, f"{proved.total()} of {total} in {seconds:.0f} s: {dict(proved)}"


def hard() -> Outcome:
    (x, y), zoo = reference.arrays("mnist_test.npz"), reference.zoo()
    listed = json.loads(reference.path("hard_instances.json").read_text())
    false = sum(
        int(without_search(zoo.load(n), (x[at], y[at]), 0.3).sum()) for n, at in listed.items()
    )
    return false == 0, f"{false} of 40 proved, with no search"


def generated() -> Outcome:
    """Each input goes to the prover at the radius at which the search only just broke it."""
    false = total = networks = 0
    for seed in strength.generated():
        model, (x, y), eps = strength.subject(seed)
        found = audit(model, (x[:100], y[:100]), eps=[eps / 4, eps], effort="quick")
        sizes, rows = found.sizes.where(found.fooled, torch.inf).sort()
        if not len(rows := rows[sizes.isfinite()][:_NARROWEST]):
            continue
        proofs, state = _set_up(model, (x[rows], y[rows]), eps, "quick")
        if proofs.encoding is not None:
            state.radii = found.sizes[rows]
            proofs.prove(state, state.survivors(), lambda _: None)
            false, total, networks = (
                false + int(state.proved.sum()),
                total + len(rows),
                networks + 1,
            )
    return false == 0, f"{false} of {total} proved on {networks} networks, with no search"


def _first_hundred(name: str) -> tuple[nn.Module, Data, float]:
    zoo = reference.zoo()
    return zoo.load(name), reference.arrays(zoo.DATASET[name], 100), zoo.EPS[name]


def standard(name: str) -> Outcome:
    """The whole audit is timed, with its search, but not PyTorch's import of its tracer."""
    (model, data, eps), (theirs, _, seconds, *_) = _first_hundred(name), PEERS[name]
    _set_up(model, data, eps, "quick")
    result = audit(model, data, eps=eps, prove=True)
    proved, ours = int(result.proved.sum()), result.cost.seconds
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    robust = int(result.robust.sum())
    text = f"{proved} of {robust} against {theirs}, in {ours:.1f} s against {seconds}"
    return proved >= theirs and 3 * ours <= seconds and gigabytes < 2, f"{text}; {gigabytes:.2f} GB"


def thorough() -> Outcome:
    left, started = {}, time.perf_counter()
    for name in PEERS:
        model, data, eps = _first_hundred(name)
        result = audit(model, data, eps=eps, prove=True, effort="thorough")
        left[name] = int((result.robust & ~result.proved).sum())
    ours, theirs = sum(left.values()), sum(row[1] for row in PEERS.values())
    seconds = time.perf_counter() - started
    return 2 * ours <= theirs, f"{ours} undecided against {theirs}, in {seconds:.0f} s: {left}"


@torch.no_grad()
def first_bounds(name: str) -> Outcome:
    (model, (x, y), eps), (*_, theirs, their_time) = _first_hundred(name), PEERS[name]
    with torch.enable_grad():
        robust = audit(model, (x, y), eps=eps).robust
    proofs, state = _set_up(model, (x[robust], y[robust]), eps, "standard")
    assert proofs.encoding is not None
    prover, region = (
        Prover(proofs.encoding.network, proofs.work),
        proofs.encoding.region(state.x, state.radii),
    )
    pairs, started = proofs.encoding.pairs(state.y, state.scores), time.perf_counter()
    parts = torch.arange(len(region)).split(prover.batch_size(region))
    margins = torch.cat([prover.first_bounds(region[at], pairs.pick(at))[0] for at in parts])
    ours, proved = (
        1000 * (time.perf_counter() - started) / len(region),
        int((margins > 0).all(1).sum()),
    )
    text = f"{proved} against {theirs}, at {ours:.1f} ms an input against {their_time}"
    return proved >= theirs and 3 * ours <= their_time, text


def memory() -> Outcome:
    result = audit(
        reference.zoo().load("mnist_wong_kolter"),
        reference.arrays("mnist_test.npz"),
        eps=0.1,
        prove=True,
    )
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    ends = f"between {result.proved_accuracy:.2%} and {result.robust_accuracy:.2%}"
    return gigabytes < 2, f"{ends} of 10,000, in {result.cost.seconds:.0f} s and {gigabytes:.2f} GB"


CASES = {
    "no false proof: violated": violated,
    "no false proof: hard": hard,
    "no false proof: generated": generated,
    "holding": holding,
    **{f"first bounds {name}": partial(first_bounds, name) for name in PEERS},
    **{f"standard {name}": partial(standard, name) for name in PEERS},
    "thorough": thorough,
    "memory": memory,
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
