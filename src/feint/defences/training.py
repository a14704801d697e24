"""Adversarial training within a budget, with validation checks that keep the best weights."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from feint.adam import Adam
from feint.data.in_memory import InMemoryData
from feint.defences.augmentation import RandomShift, is_pictures, mirrored
from feint.defences.losses import evaluating, recipe_steps, training_loss, worst_points
from feint.defences.precision import MixedPrecision
from feint.defences.remedies import Lipschitz, features_of, scatter
from feint.defences.validation import accuracy, robust_accuracy
from feint.defences.vone import fit_range
from feint.engine.batching import Batches
from feint.engine.engine import Engine
from feint.engine.runtime import Runtime, measure
from feint.errors import FeintError
from feint.goals import Untargeted
from feint.models.model import Model
from feint.randomness import derive
from feint.threats.threat import Threat, per_row
from feint.threats.transforms import Changes

#: The shares of a run over which the learning rate rises, it falls, and the radius rises.
_RATE_WARMUP, _RATE_DECAY, _RADIUS_WARMUP = 0.03, 0.7, 0.3
#: Training attacks are weaker than an audit, so their radius ends up larger by this factor.
_RADIUS_FACTOR = 1.1
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.05
#: The weights are averaged over about this share of the steps so far, every so many steps.
_AVERAGE_WINDOW, _AVERAGE_EVERY = 0.05, 4
CHECKS, _MAX_ATTACK_STEPS, _SAVE_SECONDS = 10, 7, 20
#: The share of attacks that start from the last epoch's perturbation, and their first step size.
_WARM_STARTS, _STEP_SIZE = 0.9, 0.4
#: Runs of so many epochs have time for several steps of attack, and gain from augmentation.
_LONG_EPOCHS = 12
#: They take one step for this share of the run: overfitting to it needs a large radius.
_ONE_STEP = _RADIUS_WARMUP / 2
#: Augmentation starts once training accuracy leads held-out accuracy by this much.
_OVERFITTING_GAP = 0.03
#: A batch's activations fit in so many bytes.
_BATCH_BYTES = 2**31
State = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingPlan:
    """What to train for. It has either `seconds` or `epochs`."""

    threat: Threat
    seconds: float | None
    epochs: float | None
    recipe: str | None = None
    concentrate: float = 0.0
    lipschitz: float | None = None
    seed: int = 0
    #: Everyday changes to withstand. The threat's noise then goes on the changed picture.
    changes: Changes | None = None

    @property
    def provable(self) -> bool:
        return self.recipe == "provable"


@dataclass
class TrainingLog:
    """A run's progress and history, as plain data."""

    #: Steps of attack for each batch.
    steps: int
    step: int = 0
    seen: int = 0
    seconds: float = 0.0
    rate: float = 1.0
    augment: bool = False
    mirror: bool = False
    #: For training on bounds, how far through its warm-up the radius is, from 0 to 1.
    warmth: float = 0.0
    #: The best held-out score so far.
    best: float = -1.0
    #: The clean and the robust accuracy that gave it.
    chosen: list[float] = field(default_factory=list)
    #: At each check: the share of the run, and the clean and robust held-out accuracy. That is
    #: under a short attack, or under bounds if it trains on those.
    history: list[list[float]] = field(default_factory=list)
    events: list[str] = field(default_factory=list)


def _state(module: nn.Module) -> State:
    return {name: value.detach().clone() for name, value in module.state_dict().items()}


class Trainer:
    """Trains `model.module` in place. With no `held_out` inputs, it makes no checks."""

    _max_gradient_norm = 5.0
    #: The checks after the first, and the training inputs on which each looks for overfitting.
    checks, overfitting_sample = CHECKS, 128

    def __init__(
        self, model: Model, plan: TrainingPlan, data: InMemoryData, held_out: InMemoryData | None
    ) -> None:
        self.model, self.module, self.plan = model, model.module, plan
        self.data, self.held_out = data, held_out
        self.course = TrainingLog(recipe_steps(plan.recipe or "fast"))
        warm_starts = plan.threat.eps and self.course.steps and plan.changes is None
        device, count = model.device, len(data) if warm_starts else 0
        #: Each input's last perturbation, scaled to a byte (Zheng et al., 2020).
        self._perturbations = torch.zeros(count, *data.x.shape[1:], dtype=torch.int8)
        #: The recent accuracy under the training attack.
        self._train_accuracy = torch.zeros((), device=device)
        self.generator = torch.Generator(device).manual_seed(derive(plan.seed, 1))
        self.weights = [p for p in self.module.parameters() if p.requires_grad]
        if not self.weights:
            raise FeintError("The model has no weights to train; give a PyTorch module.")
        self.optimiser = Adam(self._groups(), weight_decay=_WEIGHT_DECAY)
        self._rate = _LEARNING_RATE * min(1, (1e6 / sum(p.numel() for p in self.weights)) ** 0.5)
        engine, two = Engine(model, Untargeted()), data.first(2).whole()[0]
        fit_range(self.module, model, two, plan.threat.bounds)
        with evaluating(self.module):
            footprint = measure(Runtime(engine, engine, Batches(2)), two)
        on_gpu = device.type == "cuda"
        fitting = max(8, _BATCH_BYTES // footprint)
        self.batches = Batches(min(len(data), 256 if on_gpu else 64, fitting))
        self._mixed = MixedPrecision(model, footprint)
        self.lipschitz = None if plan.lipschitz is None else Lipschitz(self.module, plan.lipschitz)
        if self.lipschitz:
            with self.lipschitz.watching(), evaluating(self.module), torch.no_grad():
                model(data.batch(torch.arange(1), device)[0])
            self.lipschitz.enforce(50)
        self._checking = False
        self.average, self.best = _state(self.module), _state(self.module)
        self._last_good, self._order = self._snapshot(), (-1, torch.empty(0))

    def _groups(self) -> list[dict[str, Any]]:
        """The optimiser's groups of weights."""
        return [
            {"params": [p for p in self.weights if p.ndim > 1]},
            {"params": [p for p in self.weights if p.ndim <= 1], "weight_decay": 0.0},
        ]

    def _peak_rate(self, group: dict[str, Any]) -> float:
        return self._rate

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        if self.plan.seconds:
            return self.course.seconds / self.plan.seconds
        return self.course.seen / (self.plan.epochs or 1) / len(self.data)

    def _snapshot(self) -> dict[str, Any]:
        parts = {"weights": self.module.state_dict(), "average": self.average}
        return copy.deepcopy({**parts, "optimiser": self.optimiser.state_dict()})

    def _restore(self, snapshot: dict[str, Any]) -> None:
        snapshot = copy.deepcopy(snapshot)
        self.module.load_state_dict(snapshot["weights"])
        self.optimiser.load_state_dict(snapshot["optimiser"])
        self.average = snapshot["average"]

    def state(self) -> dict[str, Any]:
        """A checkpoint, from which `load` resumes."""
        sound = all(weight.isfinite().all() for weight in self.weights) and not self._checking
        now = self._snapshot() if sound else self._last_good
        kept = {"now": now, "good": self._last_good, "best": self.best}
        return {**kept, "course": asdict(self.course), "generator": self.generator.get_state()}

    def load(self, state: dict[str, Any]) -> None:
        self._restore(state["now"])
        self._last_good, self.best = state["good"], state["best"]
        self.course = TrainingLog(**state["course"])
        if len(kept := state["generator"].cpu()) == len(self.generator.get_state()):
            self.generator.set_state(kept)  # else it was another kind of device's

    def run(
        self, on_step: Callable[[], None] = lambda: None, save: Callable[[], None] = lambda: None
    ) -> None:
        """Train until the budget is spent, and leave the best weights in the module."""
        course = self.course
        began = saved = time.perf_counter()
        began, saved = began - course.seconds, saved - _SAVE_SECONDS
        self.module.train()
        if self.held_out and not course.history:
            self._check(self.held_out)
        while self.progress < 1:
            self._step()
            if self.held_out and 1 > self.progress >= len(course.history) / self.checks:
                self._check(self.held_out)
            course.seconds = (now := time.perf_counter()) - began
            if now - saved > _SAVE_SECONDS:
                save()
                saved = now
            on_step()
        if self.held_out and course.history[-1][0] < 1:
            self._check(self.held_out)
        self.module.load_state_dict(self.best if self.held_out else self.average)
        if self.lipschitz:
            self.lipschitz.enforce(100)
        self.module.zero_grad()

    def _threat(self) -> Threat:
        threat = self.plan.threat
        eps = threat.eps * _RADIUS_FACTOR * min(1, self.progress / _RADIUS_WARMUP)
        return replace(threat, eps=min(threat.eps, math.ceil(eps)) if threat.whole else eps)

    def _next_batch(self) -> Tensor:
        """The next inputs of this epoch's order, which depends on the epoch alone."""
        epoch, at = divmod(self.course.seen, len(self.data))
        if self._order[0] != epoch:
            generator = torch.Generator().manual_seed(derive(self.plan.seed, 2, epoch))
            self._order = epoch, torch.randperm(len(self.data), generator=generator).repeat(2)
        return self._order[1][at : at + self.batches.size]

    def _step(self) -> None:
        course, progress = self.course, self.progress
        rate = min((progress + 0.003) / _RATE_WARMUP, 1.0, 0.01 + (1 - progress) / _RATE_DECAY)
        for group in self.optimiser.param_groups:
            group["lr"] = self._peak_rate(group) * course.rate * rate
        rows, loss = self.batches.first(self._next_batch(), self._backward)
        course.step, course.seen = course.step + 1, course.seen + len(rows)
        length = nn.utils.clip_grad_norm_(self.weights, self._max_gradient_norm)
        # A GPU is asked only now and then, and the checks catch what slips by.
        if (loss.is_cpu or course.step % 16 == 0) and not (loss + length).isfinite():
            self._recover_from_nan()
            return
        self.optimiser.step()
        if self.lipschitz:
            self.lipschitz.enforce()
        if course.step % _AVERAGE_EVERY == 1 or self.progress >= 1:
            share = min(1.0, _AVERAGE_EVERY / (_AVERAGE_WINDOW * course.step))
            now = self.module.state_dict()
            for name, kept in self.average.items():
                value = now[name]
                kept.lerp_(value, share) if value.is_floating_point() else kept.copy_(value)

    def _augmented(self, rows: Tensor) -> tuple[Tensor, Tensor, RandomShift | None]:
        """The inputs at `rows` (batch × ...), their labels, and the shift that they were given."""
        x, y = self.data.batch(rows, self.model.device)
        shift = RandomShift(x, self.course.mirror, self.generator) if self.course.augment else None
        return shift(x) if shift else x, y, shift

    def _attacked(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs at `rows` (batch × ...), their labels, and their adversarial examples."""
        x, y, shift = self._augmented(rows)
        course, threat = self.course, self._threat()
        if not threat.eps:
            return x, y, x
        last = self._perturbations[rows].to(x)
        last = shift(last) if shift else last
        warm = torch.rand(len(x), generator=self.generator, device=x.device) < _WARM_STARTS
        sizes, level = threat.norm(last), (threat.high - threat.low) / 127
        scale = torch.full_like(sizes, level) if threat.whole else threat.eps / sizes.clamp(min=1)
        previous = threat.projection(x)(x.addcmul(last, per_row(scale, x)))
        start = previous.where(per_row(warm & (sizes > 0), x), threat.sample(x, self.generator))
        recipe, stride = self.plan.recipe or "pgd", _STEP_SIZE / math.sqrt(course.steps)
        worst = worst_points(self.model, recipe, threat, x, y, start, course.steps, stride)
        change = shift(worst - x, undo=True) if shift else worst - x
        change *= per_row(127 / change.flatten(1).abs().amax(1).clamp(min=1e-30), x)
        self._perturbations[rows] = change.round_().to("cpu", torch.int8)
        return x, y, worst

    def _loss(self, rows: Tensor) -> Tensor:
        return self._mixed(lambda: self._loss_under_attack(rows))

    def _loss_under_attack(self, rows: Tensor) -> Tensor:
        plan = self.plan
        with ExitStack() as stack:
            x, y, worst = self._attacked(rows)
            seen = stack.enter_context(features_of(self.module)) if plan.concentrate else []
            loss, scores = training_loss(self.model, plan.recipe or "pgd", x, worst, y)
            self._note(rows, scores.detach(), y)
            return loss + plan.concentrate * scatter(seen[-1], y) if plan.concentrate else loss

    def _note(self, rows: Tensor, scores: Tensor, y: Tensor) -> None:
        """Keep track of how the model did on the batch that it is trained on."""
        self._train_accuracy.lerp_((scores.argmax(1) == y).float().mean(), 0.1)

    def _backward(self, rows: Tensor) -> Tensor:
        self.optimiser.zero_grad()
        with torch.enable_grad():
            loss = self._loss(rows)
        if not loss.requires_grad:
            raise FeintError("The model gives no gradients, so it cannot be trained.")
        loss.backward()
        self.model.cost.backward += len(rows)
        return loss.detach()

    def _recover_from_nan(self) -> None:
        course = self.course
        self._restore(self._last_good)
        if course.rate < 0.1:
            raise FeintError(
                f"The loss keeps turning NaN, now at step {course.step:,}; look for a division, a "
                "root or a logarithm in the model."
            )
        course.rate /= 4
        course.events.append(
            f"at {self.progress:.0%} the loss turned NaN, so it went back a check at a lower rate"
        )

    def _check(self, held_out: InMemoryData) -> None:
        """Validate the averaged weights, and roll back after NaNs or catastrophic overfitting."""
        course, now = self.course, _state(self.module)
        if not all(value.isfinite().all() for value in now.values() if value.is_floating_point()):
            self._recover_from_nan()
            now = _state(self.module)
        if self._overfitted_to_its_attack():
            self._restore(self._last_good)
            course.steps, now = 2 * course.steps + 1, _state(self.module)
            course.events.append(
                f"at {self.progress:.0%} it had overfitted to its attack, so it went back a check "
                f"and took {course.steps} steps"
            )
        self._checking = True
        self.module.load_state_dict(self.average)
        clean = accuracy(self.model, held_out, self.batches)
        robust, score = self._judged(held_out, clean)
        course.history.append([min(1.0, self.progress), clean, robust])
        # Later weights win a near tie, since a few hundred inputs cannot tell them apart.
        if (score := score + 0.02 * self.progress) > course.best:
            course.best, course.chosen, self.best = score, [clean, robust], _state(self.module)
        self._adapt(held_out, clean)
        self.module.load_state_dict(now)
        self._last_good, self._checking = self._snapshot(), False

    def _robust_accuracy(self, data: InMemoryData, threat: Threat) -> float:
        return robust_accuracy(self.model, data, self.batches, threat)

    def _judged(self, held_out: InMemoryData, clean: float) -> tuple[float, float]:
        """The robust accuracy, and the score by which weights are chosen."""
        robust = self._robust_accuracy(held_out, self.plan.threat)
        return robust, robust + clean / 2

    def _overfitted_to_its_attack(self) -> bool:
        """Catastrophic overfitting: the training attack fails where a stronger one succeeds."""
        threat, course, weak = self._threat(), self.course, float(self._train_accuracy)
        # While the radius still rises, a gap is usual and closes by itself.
        if (
            not threat.eps
            or self.progress < _RADIUS_WARMUP + 0.05
            or not 0 < course.steps < _MAX_ATTACK_STEPS
        ):
            return False
        strong = self._robust_accuracy(self.data.first(self.overfitting_sample), threat)
        return weak - strong > max(0.2, 0.4 * weak)

    def _adapt(self, held_out: InMemoryData, clean: float) -> None:
        course, progress = self.course, self.progress
        epochs = course.seen / len(self.data)
        long = self.plan.threat.eps and epochs >= progress * _LONG_EPOCHS
        if self.plan.recipe is None and course.steps == 1 and long and progress >= _ONE_STEP:
            course.steps = recipe_steps("pgd")
        sample = self.data.first(len(held_out))
        if course.augment or epochs < 2 or not is_pictures(sample.x):
            return
        # Chance alone sets two small samples apart, by less as the error rate falls.
        lead = accuracy(self.model, sample, self.batches) - clean
        noise = 1.5 * math.sqrt(clean * (1 - clean) / len(held_out))
        if lead > max(_OVERFITTING_GAP, noise) and epochs / progress > _LONG_EPOCHS:
            course.augment = True
            course.mirror = accuracy(self.model, held_out, self.batches, mirrored) > 0.9 * clean
            kinds = "shifts and mirror images" if course.mirror else "shifts"
            course.events.append(f"at {progress:.0%} it began to overfit, so {kinds} were added")
