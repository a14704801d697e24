"""The audit's strength and cost on networks that it was not tuned on.

`python -m benchmarks.strength [WORD ...]`. What other searches found is cached. With
`FEINT_TUNING=1`, the generated networks are those that the search may be tuned on.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from statistics import geometric_mean, mean, median

import torch
from torch import Tensor, nn

import feint
from benchmarks import cases, generator, peers, reference, rivals, versus
from benchmarks.cases import Outcome
from benchmarks.reference import Data
from feint.models.load import load_model

#: Two networks on which one step says little: their radius and their inputs' positions.
ROUGH = {"fashion_wide_radius": (0.2, 0, 500), "fashion_strided_fast": (0.15, 1000, 1400)}
#: Where in the generated networks each norm's ten begin. It moves on when that norm is tuned again.
_TENS = {"l2": 0, "l1": 10, "l0": 0}
Name = int | str


@cache
def subject(name: Name, norm: str = "linf") -> tuple[nn.Module, Data, float]:
    """A network, its inputs and the radius. Other norms' radii follow from that under L∞."""
    if isinstance(name, int):
        model, data, eps = generator.network(name)
    elif name in ROUGH:
        (eps, first, last), (x, y) = ROUGH[name], reference.fashion("t10k")
        model = load_model(
            reference.path(f"../cases/networks/{name}.onnx")
        ).module  # the peers need a module
        data = x[first:last], y[first:last]
    else:
        zoo = reference.zoo()
        model, eps = zoo.load(name), zoo.EPS[name]
        data = reference.arrays(zoo.DATASET[name], generator.INPUTS)
    values = data[0][0].numel()
    radii = {"linf": eps, "l2": eps * values**0.5 / 2.5, "l1": eps * values / 12, "l0": 2}
    return model.requires_grad_(False), data, radii[norm]


@cache
def generated() -> list[int]:
    """The first thirty seeds, but for any past the sixth whose network is at most 20% robust.

    Plain PGD decides that, with two points to spare, so that Feint has no say in the choice.
    A network whose training failed, so that it gives one answer to everything, is left out.
    """
    if os.environ.get("FEINT_TUNING"):
        return list(generator.TUNING)

    def standing(seed: int) -> dict[str, Tensor]:
        model, data, eps = subject(seed)
        return {"pgd": rivals.every_class(model, data, eps, rivals.correct(model, *data))}

    seeds, frail = [], 0
    for seed in generator.REPORTED:
        model, (x, _), _ = subject(seed)
        if len(model(x).argmax(1).unique()) == 1:
            continue
        weak = rivals.cached(f"{seed}-pgd", partial(standing, seed))["pgd"].float().mean() <= 0.22
        frail += bool(weak)
        seeds += [seed] * (not weak or frail <= 6)
        if len(seeds) == 30:
            break
    return seeds


def audit(name: Name, norm: str = "linf", **options: object) -> feint.Result:
    model, data, eps = subject(name, norm)
    return feint.audit(model, data, eps=eps, norm=norm, skip=["tampering"], **options)


def others(name: Name, norm: str, standing: Tensor) -> dict[str, Tensor]:
    """What survives the peer and all searches together, and the peer's passes.

    AutoAttack runs only on inputs that another search broke. The rest count as surviving it, at
    the passes that it spends on an input which it cannot break.
    """
    model, (x, y), eps = subject(name, norm)
    correct = rivals.correct(model, x, y)
    if norm == "l0":
        points = peers.adv_lib("sigma_zero", num_steps=1000)(model, x[correct], y[correct])
        peer = correct.clone()
        peer[correct] = peers.sizes(model, x[correct], y[correct], points, norm) > eps
        return {"peer": peer, "best": standing & peer, "passes": 2000 * correct.sum()}
    if norm == "linf":
        standing = standing & audit(name, effort="thorough", seed=3).robust
        standing = rivals.every_class(model, (x, y), eps, standing)
    broken, peer, passes = correct & ~standing, correct.clone(), 0
    if broken.any():
        peer[broken], passes = rivals.autoattack(model, (x[broken], y[broken]), eps, norm)
    spared = standing.sum() * rivals.autoattack_cost(model(x[:1]).shape[1], norm)
    return {"peer": peer, "best": standing & peer, "passes": passes + spared}


@dataclass
class Row:
    """One network's figures. Feint's are medians over three seeds."""

    name: Name
    inputs: int
    robust: int
    remaining: int
    measured: bool
    peer: int
    best: int
    fewer_passes: float

    @property
    def excess(self) -> float:
        """Points above the best known."""
        return 100 * (self.robust - self.best) / self.inputs


def measure(name: Name, norm: str) -> Row:
    results = [audit(name, norm, seed=seed) for seed in versus.SEEDS]
    standing = torch.stack([result.robust for result in results]).all(0)
    known = rivals.cached(f"{name}-{norm}", partial(others, name, norm, standing))
    row = Row(
        name,
        len(standing),
        median(int(result.robust.sum()) for result in results),
        median(result.remaining or 0 for result in results),
        median(result.verdict == "measured" for result in results),
        int(known["peer"].sum()),
        int((known["best"] & standing).sum()),
        int(known["passes"]) / median(result.cost.passes for result in results),
    )
    print(f"  {norm} {row} {generator.design(name) if isinstance(name, int) else ''}", flush=True)
    return row


def _names(rows: list[Row], wrong: Callable[[Row], bool]) -> list[Name]:
    return [row.name for row in rows if wrong(row)]


def linf() -> Outcome:
    rows = [measure(name, "linf") for name in (*generated(), *ROUGH, *reference.zoo().NAMES)]
    fresh, robust = rows[: len(generated())], [r for r in rows if r.robust > r.inputs / 5]
    weaker = _names(rows, lambda row: row.robust > row.peer or not row.measured)
    dear = _names(robust, lambda row: row.fewer_passes < 30)
    excess, ratio = [r.excess for r in rows], geometric_mean(r.fewer_passes for r in rows)
    covered = mean(row.robust - row.remaining <= row.best for row in fresh)
    sturdy = sum(row in robust for row in fresh)
    met = mean(excess) <= 0.25 and max(excess) <= 0.75 and ratio >= 100 and covered >= 0.9
    return met and not weaker and not dear and sturdy >= 0.8 * len(fresh), (
        f"{sturdy} generated networks over 20% robust; weaker than AutoAttack or not measured: "
        f"{weaker}; above the best known by {mean(excess):.2f} points, at worst {max(excess):.2f}; "
        f"{ratio:.0f}x fewer passes, under 30x: {dear}; the estimate covers {covered:.0%}"
    )


def other_norm(norm: str) -> Outcome:
    rows = [measure(name, norm) for name in generated()[_TENS[norm] :][:10]]
    weaker = _names(rows, lambda row: row.robust > row.peer)
    dear = _names(rows, lambda row: row.fewer_passes < 20 and norm != "l0")
    ratio = geometric_mean(row.fewer_passes for row in rows)
    return not weaker and not dear, (
        f"robust {sum(r.robust for r in rows)} against {sum(r.peer for r in rows)}, weaker: "
        f"{weaker}; {ratio:.0f}x fewer passes, under 20x: {dear}"
    )


def time() -> Outcome:
    """AutoAttack in full, on the first three generated networks, a smooth and a rough one."""
    ratios = {}
    for name in (*generated()[:3], "cifar_cnn_a_adv", "mnist_madry_tiny"):
        model, data, eps = subject(name)
        ours = median(versus.timed(partial(audit, name, seed=seed))[1] for seed in versus.SEEDS)
        (peer, passes), seconds = versus.timed(partial(rivals.autoattack, model, data, eps, "linf"))
        print(f"  {name}: {ours:.2f} s against {seconds:.0f} s for {int(peer.sum())} at {passes:,}")
        ratios[name] = round(seconds / ours)
    ratio = geometric_mean(ratios.values())
    return ratio >= 100, f"{ratio:.0f}x less time: {ratios}"


CASES = {"linf": linf, **{norm: partial(other_norm, norm) for norm in ("l2", "l1", "l0")}}
CASES["time"] = time

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
