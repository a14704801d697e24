"""The named methods beside their peers: time, smallest change and queries."""

from __future__ import annotations

import sys
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import cases, networks, peers, reference, subjects
from benchmarks.cases import Outcome
from benchmarks.peers import Call, adv_lib, art, foolbox, torchattacks
from benchmarks.versus import Counted, timed
from feint import attacks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def subject(name: str, count: int) -> tuple[nn.Module, Tensor, Tensor]:
    """A model, and the first inputs that it gets right."""
    if name == "resnet18":
        recipe = networks.Recipe(networks.resnet18, networks.cifar, 0, subjects.plain, 40, True)
        model = networks.trained("cifar_resnet18_brief", recipe=recipe)
        x, y = networks.cifar("train", 4 * count)
    elif name in networks.RECIPES:
        model, (x, y) = networks.trained(name), networks.RECIPES[name].data("t10k", 2 * count)
    else:
        zoo = reference.zoo()
        data = zoo.DATASET[name].replace("test_1000", "train" if count > 500 else "test_1000")
        model, (x, y) = zoo.load(name), reference.arrays(data, 2 * count)
    model.requires_grad_(False)
    right = (model(x).argmax(1) == y).nonzero()[:count, 0]
    return model.to(DEVICE), x[right].to(DEVICE), y[right].to(DEVICE)


def _rivals(method: str, eps: float, steps: int) -> dict[str, partial[Call]]:
    """Each peer that has the method, with the same steps and step size."""
    size = (1 if method == "mifgsm" else 2.5) * eps / steps
    pgd = {"eps": eps, "alpha": size, "steps": steps}
    box = {"eps": eps, "abs_stepsize": size, "steps": steps}
    arts = {"eps": eps, "eps_step": size, "max_iter": steps}
    lib = {"ε": eps, "steps": steps, "absolute_step_size": size}
    weights = {"binary_search_steps": 5, "initial_const": 1e-2}
    found = {
        "fgsm": [
            partial(torchattacks, "FGSM", eps=eps),
            partial(foolbox, "FGSM", eps),
            partial(art, "FastGradientMethod", eps=eps),
        ],
        "bim": [
            partial(torchattacks, "BIM", **pgd),
            partial(foolbox, "LinfBasicIterativeAttack", **box),
            partial(adv_lib, "pgd_linf", random_init=False, **lib),
            partial(art, "BasicIterativeMethod", **arts),
        ],
        "pgd": [
            partial(torchattacks, "PGD", **pgd),
            partial(foolbox, "LinfPGD", **box),
            partial(adv_lib, "pgd_linf", **lib),
            partial(art, "ProjectedGradientDescent", num_random_init=1, **arts),
        ],
        "mifgsm": [
            partial(torchattacks, "MIFGSM", **pgd),
            partial(foolbox, "MIFGSM", **box),
            partial(art, "MomentumIterativeMethod", **arts),
        ],
        "apgd": [
            partial(torchattacks, "APGD", eps=eps, steps=steps),
            partial(adv_lib, "apgd", eps=eps, norm=torch.inf, n_iter=steps, loss_function="ce"),
        ],
        "deepfool": [
            partial(torchattacks, "DeepFool"),
            partial(foolbox, "L2DeepFoolAttack"),
            partial(adv_lib, "df", steps=50),
        ],
        "carlini_wagner": [
            partial(foolbox, "L2CarliniWagnerAttack", steps=steps, **weights),
            partial(adv_lib, "carlini_wagner_l2", max_iterations=steps, **weights),
        ],
        "ddn": [
            partial(foolbox, "DDNAttack", steps=steps),
            partial(adv_lib, "ddn", steps=steps, levels=None),
        ],
        "fmn": [
            partial(foolbox, "L2FMNAttack", steps=steps),
            partial(adv_lib, "fmn", norm=2, steps=steps),
        ],
        "sigma_zero": [partial(adv_lib, "sigma_zero", num_steps=steps)],
        "jsma": [partial(torchattacks, "JSMA", gamma=0.02)],
    }[method]
    return {rival.func.__name__: rival for rival in found}


STEPS = {
    **{"fgsm": 1, "bim": 10, "pgd": 40, "mifgsm": 10, "apgd": 100, "deepfool": 50},
    **{"carlini_wagner": 200, "ddn": 100, "fmn": 100, "sigma_zero": 100, "jsma": 1},
}
_BOUNDED = ("fgsm", "bim", "pgd", "mifgsm", "apgd")


def speed(method: str, name: str, count: int, eps: float) -> Outcome:
    """The best of a few runs of each, after one to warm up where runs are short."""
    model, x, y = subject(name, count)
    steps = STEPS[method] if name != "resnet18" else min(STEPS[method], 20)
    settings: dict[str, float] = {"eps": eps} if method in _BOUNDED else {}
    settings |= {} if method in ("fgsm", "jsma") else {"steps": steps}
    settings |= {"searches": 5, "constant": 1e-2} if method == "carlini_wagner" else {}
    settings |= {"eps": 2 * round(0.01 * x[0].numel())} if method == "jsma" else {}
    norm = "linf" if method in _BOUNDED else "l0" if method in ("jsma", "sigma_zero") else "l2"

    def score(call: Call) -> tuple[float, int, float]:
        points, seconds = timed(lambda: call(model, x, y))
        for _ in range(min(20, int(0.6 / seconds) + (seconds < 1))):
            seconds = min(seconds, timed(lambda: call(model, x, y))[1])
        sizes = peers.sizes(model, x, y, points.detach(), norm)
        return seconds, int(sizes.isfinite().sum()), float(sizes.median())

    ours = partial(attacks.METHODS[method], **settings)
    (plain, *_), (quick, fooled, size) = score(ours), score(partial(ours, early_stop=True))
    rivals = _rivals(method, eps, steps)
    if count > 16:  # these two are many times slower at any size, and would take hours
        rivals = {k: v for k, v in rivals.items() if k != "art" and v.args[0] != "DeepFool"}
    scores = {peer: score(rival()) for peer, rival in rivals.items()}
    peer = min(scores, key=lambda key: scores[key][0])
    seconds, theirs, their_size = scores[peer]
    met = seconds >= plain * (2 if x.is_cuda and steps > 1 else 1)
    met &= fooled >= theirs and seconds >= quick * (1 if method == "fgsm" else 2)
    sizes = "" if method in _BOUNDED else f", median size {size:.4g} against {their_size:.4g}"
    return met, (
        f"{seconds / plain:.2f}× {peer} ({seconds:.3g} s); early stop {seconds / quick:.2f}×, "
        f"fooled {fooled} against {theirs}{sizes}"
    )


def smallest(name: str, norm: str) -> Outcome:
    model, x, y = subject(name, 101)
    order, steps = peers.ORDER[norm], 1000
    rivals = {
        "PDPGD": adv_lib("pdpgd", norm=order, num_steps=steps),
        "FMN": adv_lib("fmn", norm=order, steps=steps, α_init=10.0 if norm == "linf" else 1.0),
    }
    rivals |= {"σ-zero": adv_lib("sigma_zero", num_steps=steps)} if norm == "l0" else {}
    rivals |= {"DDN": adv_lib("ddn", steps=steps, levels=None)} if norm == "l2" else {}
    theirs = {
        key: float(peers.sizes(model, x, y, call(model, x, y), norm).median())
        for key, call in rivals.items()
    }
    cost, best = attacks.Cost(), min(theirs, key=theirs.__getitem__)
    points = attacks.smallest(model, x, y, norm=norm, cost=cost)
    size, passes = float(peers.sizes(model, x, y, points, norm).median()), cost.passes / len(x)
    text = f"{size:.4g} at {passes:.0f} passes an input; {best} {theirs[best]:.4g} at 2,000"
    return size <= theirs[best] and passes <= steps, text


def _fooled(model: nn.Module, x: Tensor, y: Tensor, points: Tensor, norm: str, eps: float) -> int:
    return int((peers.sizes(model, x, y, points, norm) <= eps * 1.0001).sum())


def scores_only(name: str, eps: float) -> Outcome:
    model, x, y = subject(name, 200)
    rivals = {
        "torchattacks": torchattacks("Square", eps=eps, n_queries=2000),
        "torchattacks at p=0.05": torchattacks("Square", eps=eps, n_queries=2000, p_init=0.05),
    }
    theirs = max(_fooled(model, x, y, call(model, x, y), "linf", eps) for call in rivals.values())
    counted = Counted(model)
    ours = _fooled(model, x, y, attacks.square(counted, x, y, eps, queries=1000), "linf", eps)
    text = f"{ours} of {len(x)} fooled at 1,000 queries; torchattacks {theirs} at 2,000"
    return ours >= theirs and counted.passes <= 1000 * len(x), text


def labels_only(name: str, norm: str, eps: float) -> Outcome:
    """Foolbox's HopSkipJump takes about 2,100 queries in 9 rounds."""
    model, x, y = subject(name, 100)
    theirs, counted = Counted(model), Counted(model)
    rival = foolbox("HopSkipJumpAttack", steps=9, constraint=norm)
    peer = _fooled(model, x, y, rival(theirs.eval(), x, y), norm, eps)
    method = attacks.rays if norm == "linf" else attacks.hop_skip_jump
    points = method(lambda z: counted(z).argmax(1), x, y, eps, norm=norm, queries=1000)
    ours = _fooled(model, x, y, points, norm, eps)
    text = f"{ours} of 100 fooled at 1,000 queries; Foolbox {peer} at {theirs.passes / 100:,.0f}"
    return ours >= peer and counted.passes <= 1000 * len(x), text


def surrogate() -> Outcome:
    recipe = networks.Recipe(networks.lenet, networks.mnist, 0, subjects.plain)
    model, (x, y) = networks.trained("mnist_lenet", recipe=recipe), networks.mnist("test", 1150)
    seeds, right = x[1000:], (model(x[:1000]).argmax(1) == y[:1000]).nonzero()[:, 0]
    x, y, counted = x[right], y[right], Counted(model)
    points = attacks.surrogate(lambda z: counted(z).argmax(1), x, y, 0.3, seeds=seeds)
    share = _fooled(model, x, y, points, "linf", 0.3) / len(x)
    return share >= 0.8 and counted.passes <= 10_000, f"{share:.1%} from {counted.passes:,} queries"


_SIZES = [("cifar_resnet2b", 16, 4 / 255), ("cifar_resnet2b", 1000, 4 / 255)]
_SIZES += [("resnet18", 16, 1 / 255), ("resnet18", 1000 if DEVICE == "cuda" else 128, 1 / 255)]
CASES = {
    **{
        f"speed {method} {name}/{count}.": partial(speed, method, name, count, eps)
        for name, count, eps in _SIZES
        for method in STEPS
        if method != "jsma" or (name, count) == _SIZES[0][:2]  # the peer takes seconds an input
    },
    **{
        f"smallest {norm} {name}": partial(smallest, name, norm)
        for name in ("mnist_fast_fgsm", "cifar_cnn_a_adv", "fashion_lenet_pgd", "cifar_resnet2b")
        for norm in peers.ORDER
    },
    **{
        f"scores {name}": partial(scores_only, name, eps)
        for name, eps in (("cifar_resnet2b", 4 / 255), ("fashion_lenet_pgd", 0.12))
    },
    **{
        f"labels {norm} {name}": partial(labels_only, name, norm, eps)
        for name, radii in (("cifar_resnet2b", (8 / 255, 1.5)), ("fashion_lenet_pgd", (0.15, 2.5)))
        for norm, eps in zip(("linf", "l2"), radii, strict=True)
    },
    "surrogate": surrogate,
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
