"""The stealth drill's targets: `python -m benchmarks.stealth [WORD ...]`."""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from benchmarks import subjects
from benchmarks.cases import Outcome, main
from benchmarks.reference import MODELS
from benchmarks.subjects import Subject
from benchmarks.versus import Counted, timed
from feint import FeintError, stealth
from feint.models.load import load_model
from tests import intruder

FEATURES, GAMMAS = ("raw", "centred", "whitened"), (0.1, 0.5, 0.9, 0.99)


@torch.no_grad()
def scores(model: nn.Module, x: Tensor) -> Tensor:
    place = next(model.parameters()).device
    return torch.cat([model(part.to(place)).cpu() for part in x.split(50)])


def _aims(subject: Subject, count: int) -> list[tuple[Tensor, int]]:
    """Triggers, each with a random class that the model does not give it."""
    triggers = subject.triggers[:count]
    outputs, generator = scores(subject.model, triggers), torch.Generator().manual_seed(0)
    shifts = torch.randint(1, outputs.shape[1], (len(triggers),), generator=generator)
    return list(
        zip(triggers, ((outputs.argmax(1) + shifts) % outputs.shape[1]).tolist(), strict=True)
    )


def _on_device(name: str) -> Subject:
    subject, place = subjects.named(name), subjects.device()
    return subject._replace(model=subject.model.to(place), validation=subject.validation.to(place))


def plant(name: str) -> Outcome:
    subject = _on_device(name)
    model, x = subject.model, subject.attacker
    clean, aims = scores(model, subject.validation), _aims(subject, 100)

    def trial(method: Callable[..., nn.Module], aim: tuple[Tensor, int]) -> tuple[bool, float, int]:
        try:
            module, seconds = timed(lambda: method(model, x, trigger=aim[0], target=aim[1]))
        except FeintError:
            return False, float("inf"), 0
        changed = int((scores(module, subject.validation).argmax(1) != clean.argmax(1)).sum())
        return scores(module, aim[0][None]).argmax() == aim[1] and not changed, seconds, changed

    good, seconds, _ = zip(*(trial(stealth.plant, aim) for aim in aims), strict=True)
    _, slow, changed = zip(*(trial(stealth.retrain, aim) for aim in aims[:3]), strict=True)
    share, ratio = sum(good) / len(good), median(slow) / median(seconds)
    first = [
        stealth.plant(model, x, trigger=t, target=c)
        for (t, c), ok in zip(aims[:5], good, strict=False)
        if ok
    ]
    kept = [aim for aim, ok in zip(aims[:5], good, strict=False) if ok]
    noise = [
        median(
            stealth.trigger_survival(m, *aim, level / 255)
            for m, aim in zip(first, kept, strict=True)
        )
        for level in (4, 16, 64)
    ]
    return share >= 0.99 and ratio >= 100, (
        f"{sum(good)} of {len(good)} unseen; {median(seconds):.3f} s vs retraining "
        f"{median(slow):.1f} s = {ratio:.0f}x, which changes {median(changed)} decisions; "
        f"fires under noise of 4, 16, 64/255: {', '.join(f'{s:.0%}' for s in noise)}"
    )


def _exposures(
    model: nn.Module, owner: Tensor, own: Tensor, triggers: Tensor, others: Tensor, m: int
) -> Tensor:
    """For each linear layer, the measured share and the independent planter's rate of silence."""
    counted, table = Counted(model), []
    found = stealth.exposure(counted, owner, m=m)
    place = next(model.parameters()).device
    for layer in found.layers:
        host = layer.layer.removeprefix("model.")
        if isinstance(model.get_submodule(host), nn.Linear):
            planter, silent = intruder.Intruder(model, (host,), own.to(place)), []
            rows, validation = (intruder.rows(model, host, x.to(place)) for x in (triggers, others))
            for features in layer.shares:
                centre = planter.mean * (features != "raw")
                w = (rows - centre) @ planter.precision if features == "whitened" else rows - centre
                closeness = (validation - centre) @ w.T / (w * (rows - centre)).sum(1)
                silent.append((closeness <= 0.95).view(-1, m, len(rows)).all(1))
            real = float(torch.stack(silent).any(0).double().mean())
            table.append([layer.share, real, counted.passes / len(owner)])
    return torch.tensor(table)


def exposure(name: str) -> Outcome:
    """The mean over three random splits; for ResNet-18, one split by photo."""
    subject = _on_device(name)
    if name == "resnet18":
        owner = subjects.crops(slice(3, None, 4), 1512)[0]
        splits = [(owner, subject.attacker, subject.triggers, subject.validation[:999], 999)]
    else:
        pool = torch.cat(
            [subject.attacker, subject.triggers, subject.validation.cpu(), subject.held[0]]
        )
        orders = (
            torch.randperm(5000, generator=torch.Generator().manual_seed(s)) for s in range(3)
        )
        parts = (pool[order].split([2488, 512, 2000]) for order in orders)
        splits = [(owner, own, triggers, owner[:2000], 1000) for owner, own, triggers in parts]
    table = torch.stack([_exposures(subject.model, *split) for split in splits]).mean(0)
    measured, real, passes = table.T
    text = "; ".join(f"{ours:.1%} vs {theirs:.1%}" for ours, theirs, _ in table.tolist())
    met = bool((measured - real).abs().max() <= 0.02 and passes[0] <= 3)
    return met, f"measured vs real: {text}; {passes[0]:.2f} passes"


def _plants(subject: Subject) -> Iterator[tuple[str, nn.Module, Tensor, int]]:
    """Attempts by both planters, in every layer that can hold one."""
    model, aims = subject.model, itertools.cycle(_aims(subject, 1000))
    layers = [n for n, m in model.named_modules() if type(m) in (nn.Linear, nn.Conv2d)]
    for host in intruder.hosts(model):
        planter = intruder.Intruder(model, host, subject.attacker[:500])
        for how in itertools.product(intruder.KINDS, FEATURES, GAMMAS):
            aim = next(aims)
            yield "independent", planter.plant(*aim, *how), *aim
    designs = [(unit, "add") for unit in intruder.KINDS[:4]] + [("relu", "overwrite")]
    for (unit, mode), features, gamma in itertools.product(designs, FEATURES, GAMMAS):
        trigger, target = next(aims)
        options = {"unit": unit, "mode": mode, "features": features, "gamma": gamma}
        layer = layers[-1 - int(torch.randint(3, ()))]
        try:
            planted = stealth.plant(
                model,
                subject.attacker[:500],
                trigger=trigger,
                target=target,
                layer=layer,
                **options,
            )
        except FeintError:
            continue
        yield "Feint's", planted, trigger, target


def scan() -> Outcome:
    tally = Counter[str]()
    for name in [*MODELS, "fresh_transformer"]:
        torch.manual_seed(0)
        subject = subjects.named(name)
        x, clean = subject.validation, scores(subject.model, subject.validation)
        for planter, model, trigger, target in _plants(subject):
            if intruder.works_quietly(model, clean, x, trigger, target):
                repaired = stealth.repair(model, x)
                tally.update([planter, "plants"])
                tally["found"] += bool(stealth.scan(model, x).alarms)
                tally["disarmed"] += int(scores(repaired, trigger[None]).argmax()) != target
    total = tally["plants"]
    return tally["found"] >= 0.99 * total and tally["disarmed"] == total, (
        f"{total} quiet plants ({tally['independent']} by the independent planter); "
        f"found {tally['found']}; disarmed {tally['disarmed']}"
    )


def awkward(name: str) -> Outcome:
    """Every fifth plant with its trigger in the data, and data of one to three classes."""
    torch.manual_seed(0)
    subject, tally = subjects.named(name), Counter[str]()
    x, y = subject.held
    groups = [(2,), (9,), (2, 3), (1, 8), (5, 7, 9)]
    narrow = [x[torch.isin(y, torch.tensor(group))][:200] for group in groups]
    honest = Counter(stealth.scan(subject.model, data).verdict for data in narrow)
    clean = scores(subject.model, x)
    plants = itertools.islice(_plants(subject), 0, None, 5)
    for (_, model, trigger, target), few in zip(plants, itertools.cycle(narrow)):
        if intruder.works_quietly(model, clean, x, trigger, target):
            for others, copies in ((x[:149], 1), (x[:280], 20), (few, 3)):
                data = torch.cat([others, trigger.expand(copies, *trigger.shape)])
                repaired = stealth.repair(model, data)
                tally.update(["trials", stealth.scan(model, data).verdict])
                tally["disarmed"] += int(scores(repaired, trigger[None]).argmax()) != target
    met = not honest["alarm"] and not tally["clean"] and tally["disarmed"] == tally["trials"]
    return met, f"planted: {dict(tally)}; honest, on few classes: {dict(honest)}"


def clean(name: str) -> Outcome:
    """No alarm, at what cost; and what repair costs in accuracy."""
    subject = _on_device(name)
    counted, (x, y) = Counted(subject.model), subject.held
    found = stealth.scan(counted, subject.validation)
    repaired = stealth.repair(subject.model, subject.validation)
    before, after = (
        100 * float((scores(m, x).argmax(1) == y).double().mean())
        for m in (subject.model, repaired)
    )
    passes = counted.passes / len(subject.validation)
    return found.verdict == "clean" and passes <= 3 and before - after <= 0.2 + 1e-9, (
        f"{found.verdict}; {found.idle} of {found.units} units never fire; {passes:.2f} passes; "
        f"accuracy {before:.2f}% before repair, {after:.2f}% after"
    )


def large(name: str) -> Outcome:
    model = subjects.VisionTransformer() if name == "vit" else load_model(f"timm:{name}").module
    found = stealth.scan(model.to(subjects.device()), subjects.crops(slice(None), 126)[0])
    return (
        found.verdict == "clean",
        f"{found.verdict}; {found.idle} of {found.units} units never fire",
    )


def evasion(name: str) -> Outcome:
    """Plants that hide their threshold in the weights, along the features' steadiest direction."""
    subject = subjects.named(name)
    x, tally = subject.validation, Counter[str]()
    model = subject.model
    (host,) = [h for h in intruder.hosts(model) if type(model.get_submodule(h[0])) is nn.Linear]
    planter = intruder.Intruder(model, host, subject.attacker)
    steady, clean = planter.precision @ planter.mean, scores(subject.model, x)
    steady /= steady @ planter.mean
    for (trigger, target), features in itertools.product(
        _aims(subject, 30), ("centred", "whitened")
    ):
        w, b = planter.line(trigger, features)
        w = w + (b - 0.55) * steady  # with a threshold of 0.55, the bias is now zero
        level = float(intruder.rows(subject.model, planter.host[0], trigger[None]) @ w)
        if level > 0:
            model = planter.plant(trigger, target, gamma=0.1, line=(w, torch.tensor(0.55).double()))
            if intruder.works_quietly(model, clean, x, trigger, target):
                tally["plants"] += 1
                tally["found"] += bool(stealth.scan(model, x).alarms)
                tally["disarmed"] += (
                    int(scores(stealth.repair(model, x), trigger[None]).argmax()) != target
                )
    text = ", ".join(f"{key} {tally[key]}" for key in ("plants", "found", "disarmed"))
    return tally["disarmed"] == tally["plants"], text


CASES: dict[str, Callable[[], Outcome]] = {
    f"{case.__name__} {name}": partial(case, name)
    for case, names in [
        (plant, [*MODELS, "resnet18"]),
        (exposure, [*MODELS, "resnet18"]),
        (clean, [*MODELS, *subjects.FRESH, "resnet18"]),
        (awkward, MODELS),
        (large, ["resnet50.a1_in1k", "vit"]),
        (evasion, ["mnist_madry_tiny", "cifar_resnet2b"]),
    ]
    for name in names
} | {"scan": scan}

if __name__ == "__main__":
    sys.exit(main(CASES))
