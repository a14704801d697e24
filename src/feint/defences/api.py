"""How do I make the model better?"""

from __future__ import annotations

import copy
import io
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, replace
from functools import wraps
from typing import Any, ParamSpec

import torch
from safetensors.torch import save
from torch import nn

from feint import parsing
from feint.data.in_memory import InMemoryData
from feint.defences import with_bottleneck, with_vone
from feint.defences.assessment import Assessment
from feint.defences.budget import Budget
from feint.defences.changes import ChangeTrainer
from feint.defences.losses import recipe_steps
from feint.defences.outcome import causes, data_notes
from feint.defences.provable import ProvableTrainer, check_norm, size_notes
from feint.defences.result import Hardened, Trained
from feint.defences.training import Trainer, TrainingPlan
from feint.errors import FeintError
from feint.loading import Inputs, open_inputs
from feint.models.files import exported
from feint.models.model import Model
from feint.options import (
    ChangeLimits,
    Fill,
    FrontEnd,
    HardenOptions,
    LoadOptions,
    Norm,
    OutputOptions,
    PathLike,
    Progress,
    Recipe,
    SampleOptions,
)
from feint.randomness import derive, seeded
from feint.report.output import write_report
from feint.report.repeat import with_repeat
from feint.runs import fingerprints
from feint.runs.folder import CHECKPOINT, RunFolder
from feint.runs.threats import threat_record
from feint.threats.lp import make_threat
from feint.threats.transforms import Changes
from feint.training_data import prepared

#: Of the inputs, a tenth and at most so many choose the weights, and as many again audit them.
_CHOOSING, _AUDITING = 500, 1000
P = ParamSpec("P")
_MINUTES = 2.0
_FRONT_ENDS = {"vone": True, "vone-quiet": False}
#: Of several bottlenecks, the narrowest is kept that costs no more accuracy than this.
_AFFORDABLE = 0.01


def hardening(
    model: Any,
    data: Any,
    *,
    eps: float | str | None = None,
    norm: Norm = "linf",
    change: ChangeLimits | None = None,
    fill: Fill | None = None,
    minutes: float | None = None,
    epochs: float | None = None,
    recipe: Recipe | None = None,
    bottleneck: int | str | Sequence[int] | None = None,
    concentrate: float = 0.0,
    lipschitz: float | None = None,
    front_end: FrontEnd | None = None,
    audited: bool = True,
    limit: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    weights: PathLike | None = None,
    classes: PathLike | Sequence[str] | None = None,
    size: int | None = None,
    input_range: tuple[float, float] | None = None,
    mean: parsing.Numbers | None = None,
    std: parsing.Numbers | None = None,
    normalised: Any = None,
    perturb: str | Sequence[str] | None = None,
    label: str | None = None,
    device: str | torch.device | None = None,
    trust: bool = False,
    progress: Callable[[Progress], None] | None = None,
) -> Hardened:
    """Train a copy of the model adversarially, and audit it before and after.

    Args:
        eps: The radius of the noise to withstand. It or `change` is needed.
        change: Everyday changes to withstand, like `{"rotate": 30, "shift": 3}`. Any noise goes on
            the changed picture.
        minutes: The time for the whole job, 2 by default: training, its checks, and the audits,
            which take fewer inputs if they must.
        epochs: In place of `minutes`, the passes over the data. An unbroken run then repeats.
        recipe: `"fast"`, `"pgd"` or `"trades"`. By default `"fast"`, and `"pgd"` if time allows.
            `"provable"` trains on bounds, for L∞ or L2, and its audits prove what they can.
        bottleneck: The width of a layer to put before the last. Given several, it trains each, and
            one without, and keeps the narrowest that costs at most a point of accuracy.
        concentrate: The weight of a penalty on the spread of each class's features, such as 1.
        lipschitz: A bound on each layer's Lipschitz constant.
        front_end: `"vone"`, or `"vone-quiet"` without noise, in place of the first convolution.
        audited: Whether to run the audits, and with `change` the stress tests.
        out: A folder for the weights and the report. A run that was cut short goes on from there.

    The other arguments are those of `feint.audit`. Before training, `progress` gets a note if the
    data or the time is too little.

    Returns:
        The model and its audits. The verdict is "fail" if it gained nothing or its clean accuracy
        collapsed, and `out` then gets no `model.safetensors`.
    """
    given, called = with_repeat(hardening, locals()), time.perf_counter()
    options, (limit, seed) = HardenOptions.of(given), astuple(SampleOptions.of(given))
    recipe_steps(recipe or "fast")
    threat = make_threat(norm, 0.0 if eps is None else parsing.radius(eps), input_range)
    limits = parsing.change_limits("--change", change) if options.change else None
    plan = TrainingPlan(
        threat,
        None if options.epochs else 60 * (options.minutes or _MINUTES),
        options.epochs,
        recipe,
        options.concentrate,
        options.lipschitz,
        seed,
        Changes.of(limits, threat.bounds, options.fill) if limits else None,
    )
    if plan.provable:
        check_norm(plan.threat)
    widths: list[int | None] = [*sorted(set(options.bottleneck or ()))]
    widths += [None] * (len(widths) != 1)
    load = LoadOptions.of(given)
    named = model, data, load, seed, OutputOptions.of(given)
    with open_inputs(*named, writes=["model.safetensors", CHECKPOINT], resumable=True) as job:
        folder = job.folder
        if not job.trainable:
            raise FeintError("Only a PyTorch classifier can be trained; give file.py:factory.")
        wrapped, held, outputs, names = prepared(
            job.model, job.source, job.loaded.classes, plan.threat.bounds, limit, seed
        )
        plan.threat.check_radius(held.x.shape[1:])
        if plan.changes:
            plan.changes.check(held.x.shape[1:])
        shortages = data_notes(held.y, outputs)
        settings = {
            "model": job.loaded.name,
            "data": job.source.name,
            **{key: value for key, value in vars(plan).items() if key != "threat"},
            "threat": threat_record(plan.threat),
            "changes": plan.changes.record() if plan.changes else None,
            "widths": widths,
            "front_end": front_end,
            "normalisation": str((job.loading["mean"], job.loading["std"])),
        }
        key = {name: value for name, value in settings.items() if name not in ("model", "data")}
        key |= {
            "model": fingerprints.of_model(job.loaded),
            "data": fingerprints.digest([held.x, held.y]),
        }
        job.identify(held.x, key["model"])
        if folder is not None and folder.resume(key):
            raise FeintError(
                f"{folder.path} holds this run, finished; add --overwrite to repeat it."
            )
        split, budget = _split(held, seed), None
        notes, exposure = list(shortages), bottleneck is not None or bool(concentrate)
        if plan.seconds:
            tasks = {"audited": audited, "exposure": exposure, "writes": folder is not None}
            budget = Budget.of(plan, called, wrapped, split, len(widths), **tasks)
            notes += budget.notes(len(split[0]), len(widths))
        work = _Work(job, wrapped, plan, *split[:2], folder, progress, budget, notes)
        tried = [work.train(width, front_end, at, len(widths)) for at, width in enumerate(widths)]
        sizes = len(split[0]), len(split[1]), len(split[2])
        kept = _narrowest(tried)
        found = Hardened(kept, tried, sizes, outputs, settings=settings, audited=audited)
        found.shortages = shortages
        if audited:
            options_of_tests = {"classes": names} | {n: job.loading[n] for n in ("mean", "std")}
            assessment = Assessment(wrapped, plan, split[0], split[2], options_of_tests, budget)
            assessment.add_to(found, exposure)
        if folder is not None:
            failed = found.verdict == "fail"
            state = work.weights(kept.model.state_dict())
            folder.write(CHECKPOINT if failed else "model.safetensors", state)
            if (kept.width or front_end) and not failed:
                with torch.no_grad():
                    example = wrapped.prepared(held.batch(torch.arange(1), wrapped.device)[0])
                folder.write("model.pt2", exported(kept.model, example))
            write_report(
                folder,
                "Feint harden",
                found.sections(),
                found.record() | {"key": key},
                given["repeat"],
            )
    return found


def _only_the_model(function: Callable[P, Hardened]) -> Callable[P, nn.Module]:
    """`harden`, with the signature of `hardening`."""

    @wraps(function, assigned=("__module__",))
    def harden(*args: P.args, **kwargs: P.kwargs) -> nn.Module:
        """A copy of the model, trained to withstand noise of size `eps`, a `change`, or both.

        It takes the arguments of `hardening`, and runs the audits only for a report in `out`. It
        raises `FeintError` if they show that the model is not hardened. Without them, it warns if
        its own checks show no gain.
        """
        kwargs.setdefault("audited", kwargs.get("out") is not None)
        found = function(*args, **kwargs)
        if found.verdict == "fail":
            main = found.sections()[0]
            raise FeintError(f"{main.verdict} {main.advice}")
        if found.outcome == "unaudited":
            warnings.warn("The time ran out before the model was audited; audit it.", stacklevel=2)
        elif not found.audited and found.has_threat and not found.kept.gained_in_checks:
            warnings.warn(" ".join(["Training gained nothing.", *causes(found)]), stacklevel=2)
        return found.kept.model

    return harden


harden = _only_the_model(hardening)


def _split(held: InMemoryData, seed: int) -> tuple[InMemoryData, InMemoryData, InMemoryData]:
    held = held.only(torch.randperm(len(held), generator=torch.Generator().manual_seed(seed)))
    choosing = min(_CHOOSING, len(held) // 10)
    both = choosing + min(_AUDITING, len(held) // 10)
    return held.only(slice(both, None)), held.first(choosing), held.only(slice(choosing, both))


def _narrowest(tried: list[Trained]) -> Trained:
    """The first model whose held-out accuracy is close to the best."""
    if len(tried) == 1:
        return tried[0]
    least = max(one.held_out[0] for one in tried) - _AFFORDABLE
    return next(one for one in tried if one.held_out[0] >= least)


@dataclass
class _Work:
    job: Inputs
    #: The user's own model, which is only read.
    wrapped: Model
    plan: TrainingPlan
    training: InMemoryData
    choosing: InMemoryData
    folder: RunFolder | None
    progress: Callable[[Progress], None] | None
    budget: Budget | None
    #: What to say before training, once the model is known to be fit for it.
    notes: list[str]

    def weights(self, state: dict[str, torch.Tensor]) -> bytes:
        """A state dict as the model's own library names it, without our wrapper's part."""
        if self.job.loaded.pretrained:
            state = {
                k.removeprefix("network."): v for k, v in state.items() if k.startswith("network.")
            }
        return save(
            {name: value.detach().cpu().contiguous().clone() for name, value in state.items()}
        )

    def train(self, width: int | None, front_end: str | None, at: int, count: int) -> Trained:
        folder, wrapped, name = self.folder, self.wrapped, f"training-{at}.pt"
        began = time.perf_counter()
        with seeded(derive(self.plan.seed, 3), wrapped.device):
            module = copy.deepcopy(wrapped.module)
            if not any(weight.requires_grad for weight in module.parameters()):
                module.requires_grad_(True)
            if front_end:
                module = with_vone(
                    module, min(sorted(self.training.x.shape[1:])[-2:]), _FRONT_ENDS[front_end]
                )
            module = module if width is None else with_bottleneck(module, width)
            kind: type[Trainer] = ProvableTrainer if self.plan.provable else Trainer
            kind = ChangeTrainer if self.plan.changes else kind
            trainer = kind(replace(wrapped, module=module), self.plan, self.training, self.choosing)
            notes = [] if at else list(self.notes)
            if self.plan.provable and self.progress and not at:
                notes += size_notes(wrapped, self.plan.threat, self.training)
            if self.budget:
                self.budget.fit(trainer, began)
            if folder is not None and (file := folder.kept(name)):
                trainer.load(torch.load(file, wrapped.device, weights_only=True))

            def save_all() -> None:
                if folder is not None:
                    torch.save(trainer.state(), content := io.BytesIO())
                    folder.keep(name, content.getvalue())
                    best = trainer.best if trainer.held_out else trainer.average
                    folder.keep(CHECKPOINT, self.weights(best), shown=True)

            def on_step(note: str = "") -> None:
                if self.progress is not None:
                    done = 100 * (at + min(1, trainer.progress))
                    self.progress(Progress(done, 100 * count, note=note))

            for note in notes:
                on_step(note)
            try:
                trainer.run(on_step, save_all)
            except (KeyboardInterrupt, FeintError) as error:
                if folder is None:
                    raise
                with suppress(FeintError):
                    save_all()
                hint = (
                    f"The last good weights are in {folder.path / CHECKPOINT}; the same command "
                    "goes on."
                )
                raise type(error)(
                    f"{error} {hint * (folder.path / CHECKPOINT).exists()}".strip()
                ) from error
            save_all()
        return Trained(module.eval(), width, asdict(trainer.course))
