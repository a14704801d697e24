"""Training against everyday changes: the worst of k trials (Engstrom et al., 2019)."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from feint.data.in_memory import InMemoryData
from feint.defences.losses import attacked_afresh, evaluating
from feint.defences.training import Trainer, TrainingPlan
from feint.defences.validation import robust_accuracy
from feint.goals import Untargeted
from feint.models.model import Model
from feint.randomness import derive
from feint.threats.threat import Threat
from feint.threats.transforms import CHANGES, Changes

#: The trials for each input rise evenly from one to this many. A check makes the second number.
MOST_TRIALS, CHECK_TRIALS = 4, 12
#: A parameter is drawn from a range this many times its own and clipped, so it is often at an end.
_OVERSHOOT = 1.5
#: This share of the values is no change at all: only an unturned picture is sharp.
_RESTING = 0.1
#: Geometric limits are widened by a random share up to this, so that their ends are not the last
#: thing that the model has seen.
_WIDENING = 0.1
#: From this share of a run on, this share of each batch is hard inputs, drawn from a pool of so
#: many batches.
_REPLAY_FROM, _REPLAYED, _POOL = 0.2, 0.5, 32
#: An input's remembered error fades by this factor at each visit.
_FADING = 0.5
#: The spread of a trial around an input's remembered parameters, as a share of their ranges.
_JITTER = 0.075
#: One input in so many is left as it is: with many changes, no trial comes near the clean picture.
_CLEAN_EVERY = 16
#: Trials keep no activations, so this many batches of them go through the model at once.
_BATCHES_AT_ONCE = 4


def draw_parameters(
    changes: Changes, trials: int, count: int, generator: torch.Generator
) -> Tensor:
    """Trials × count × P parameters within the limits, many on the box's faces and corners."""
    shape = trials, count, len(changes.names)
    centred = torch.rand(shape, generator=generator, dtype=torch.float64) - 0.5
    drawn = changes.low.lerp(changes.high, (0.5 + _OVERSHOOT * centred).clamp_(0, 1))
    return drawn.where(torch.rand(shape, generator=generator) >= _RESTING, changes.identity)


def worst_trial(
    model: Model, changes: Changes, x: Tensor, y: Tensor, parameters: Tensor, keys: Tensor
) -> tuple[Tensor, Tensor]:
    """Each input's changed picture with the lowest margin, and which trial (batch) made it.

    `parameters` are trials × batch × P, and `keys` (batch) fix the random patterns.
    """
    trials, count = parameters.shape[:2]
    with torch.no_grad():
        copies = x.repeat(trials, 1, 1, 1)
        pictures = changes.apply(copies, parameters.flatten(0, 1), keys=keys.repeat(trials))
        if trials == 1:
            return pictures, torch.zeros(count, dtype=torch.int64)
        with evaluating(model.module):
            scores = torch.cat([model(part) for part in pictures.split(_BATCHES_AT_ONCE * count)])
        torch.clear_autocast_cache()  # older versions keep weights there with no gradient
    worst = Untargeted().nearest(scores, y.repeat(trials)).view(trials, count).argmin(0).cpu()
    return pictures[worst * count + torch.arange(count)], worst


def _keys(count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(2**62, (count,), generator=generator)


class ChangeTrainer(Trainer):
    """Trains on each input's worst of a few changes, with any noise on the changed picture."""

    def __init__(
        self, model: Model, plan: TrainingPlan, data: InMemoryData, held_out: InMemoryData | None
    ) -> None:
        super().__init__(model, plan, data, held_out)
        assert plan.changes is not None
        self.changes = changes = plan.changes
        #: For each input, the probability lately given to wrong classes, and the parameters then.
        self._errors = torch.zeros(len(data))
        self._worst = changes.identity.repeat(len(data), 1)
        #: The parameters of the batch in hand, before widening: batch × P.
        self._chosen = self._worst[:0]
        moving = tuple(name for name, change in CHANGES.items() if change.geometric)
        self._widening = _WIDENING * torch.tensor([n.startswith(moving) for n in changes.names])
        self._draws = torch.Generator()

    def _next_batch(self) -> Tensor:
        """Most inputs are soon right under every change, so the others come up more often."""
        rows = super()._next_batch()
        self._draws.manual_seed(derive(self.plan.seed, 4, self.course.step))
        if self.progress < _REPLAY_FROM or not (count := int(_REPLAYED * len(rows))):
            return rows
        pool = torch.randint(len(self.data), (_POOL * len(rows),), generator=self._draws)
        hard = torch.multinomial(self._errors[pool] + 1e-6, count, generator=self._draws)
        return torch.cat([rows[:-count], pool[hard]])

    def _trials(self, rows: Tensor) -> Tensor:
        """Trials × batch × P. Of several trials, the first is near each input's worst so far."""
        changes, trials = self.changes, min(MOST_TRIALS, 1 + int(MOST_TRIALS * self.progress))
        parameters = draw_parameters(changes, trials, len(rows), self._draws)
        if trials > 1:
            jitter = torch.randn(parameters.shape[1:], generator=self._draws) * _JITTER
            near = self._worst[rows] + jitter * (changes.high - changes.low)
            known = self._errors[rows, None] > 0
            parameters[0] = near.clamp(changes.low, changes.high).where(known, parameters[0])
        clean = torch.randint(_CLEAN_EVERY, rows.shape, generator=self._draws) == 0
        parameters[:, clean] = changes.identity
        return parameters

    def _attacked(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, y, _ = self._augmented(rows)
        parameters, threat = self._trials(rows), self._threat()
        extra = self._widening * torch.rand(parameters.shape, generator=self._draws)
        wider = parameters + extra * (parameters - self.changes.identity)
        keys = _keys(len(rows), self._draws)
        changed, trial = worst_trial(self.model, self.changes, x, y, wider, keys)
        self._chosen = parameters[trial, torch.arange(len(rows))]
        if not threat.eps:
            return x, y, changed
        # The last epoch's noise was made for another picture, and is no start for this one.
        recipe, steps = self.plan.recipe or "pgd", self.course.steps
        noisy = attacked_afresh(self.model, recipe, threat, changed, y, steps, self.generator)
        return changed, y, noisy

    def _note(self, rows: Tensor, scores: Tensor, y: Tensor) -> None:
        super()._note(rows, scores, y)
        errors = (1 - scores.softmax(1).gather(1, y[:, None])[:, 0]).nan_to_num(0).float().cpu()
        faded = _FADING * self._errors[rows]
        self._worst[rows] = self._chosen.where((errors > faded)[:, None], self._worst[rows])
        self._errors[rows] = errors.maximum(faded)

    def _robust_accuracy(self, data: InMemoryData, threat: Threat) -> float:
        """The accuracy at each input's worst of some fixed trials, the first being no change."""
        generator = torch.Generator().manual_seed(0)
        parameters = draw_parameters(self.changes, CHECK_TRIALS, len(data), generator)
        parameters[0], keys = self.changes.identity, _keys(len(data), generator)

        def worst(at: Tensor) -> Tensor:
            x, y = data.batch(at, self.model.device)
            return worst_trial(self.model, self.changes, x, y, parameters[:, at], keys[at])[0].cpu()

        pictures = self.batches.map(rows := torch.arange(len(data)), worst)
        changed = replace(data, x=pictures, y=data.y[data.rows], rows=rows)
        return robust_accuracy(self.model, changed, self.batches, threat)
