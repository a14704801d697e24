"""Shares a budget of minutes between training, its checks and the audits, from a timed pass."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch

from feint.data.in_memory import InMemoryData
from feint.deadline import OutOfTime, deadline
from feint.defences.changes import CHECK_TRIALS, MOST_TRIALS
from feint.defences.losses import recipe_steps
from feint.defences.training import CHECKS, Trainer, TrainingPlan
from feint.engine.batching import Batches
from feint.errors import FeintError
from feint.models.model import Model
from feint.search.schedule import EFFORTS

T = TypeVar("T")
#: Reading the model and the data counts for at most this share of the budget.
_LOADING = 0.25
#: Writing the weights and the report is left so many seconds, or this share if that is less.
_WRITING_SECONDS, _WRITING = 2.0, 0.1
#: The audits get this share of the budget at most, or up to the second for their fewest inputs.
_AUDITS, _SMALLEST_AUDITS = 0.25, 0.5
#: The checks get this share of the training's time.
_CHECKING = 0.2
#: A pass is timed on ever larger batches, until one takes so long or has so many inputs.
_TIMED_SECONDS, _TIMED_INPUTS = 0.1, 64

# Work is counted in forward passes of one input.
#: A gradient at the input; a step of the weights; the same on bounds; an attack in a check.
_GRADIENT, _UPDATE, _BOUNDED_UPDATE, _CHECK_ATTACK = 2.5, 3.5, 10, 25
#: An audit's set-up, an input that falls at once, one that survives, and a picture under stress.
_AUDIT_SETUP, _FALLING, _SURVIVING, STRESSED = 150, 10, 500, 150
#: The most inputs on which exposure is measured, and its work for each.
EXPOSED, EXPOSURE = 3000, 20
#: Whatever the model's size, an audit takes about so many seconds, and an input's proof so many.
_AUDIT_SECONDS, _PROOF_SECONDS = 1.0, 0.05

#: The fewest inputs in a batch, and in an audit.
_SMALLEST_BATCH, FEWEST_AUDITED = 8, 8
#: Batches shrink so that a run has the first number of steps. Under the second it is refused.
_USUAL_STEPS, _FEWEST_STEPS = 100, 5
#: Checks become fewer before they use under the first number of inputs. Under the second, they
#: would choose weights by chance.
_USUAL_CHECKED, _FEWEST_CHECKED = 100, 32
#: An audit of fewer inputs than this can show only a very large gain.
_TELLING = 30
#: A first sample is sized for this share of its time, and a larger one for this share of the rest.
#: That is tried only if it is so many times larger.
_FIRST_TRY, _NEXT_TRY, _WORTH_GROWING = 0.5, 0.8, 1.3


def time_a_pass(model: Model, data: InMemoryData) -> float:
    """The seconds that a forward pass takes for each input of a batch."""
    batches, count, quickest = Batches(_TIMED_INPUTS), 2, math.inf

    def forward(rows: torch.Tensor) -> None:
        model.output(data.batch(rows, model.device)[0]).cpu()  # the copy waits for a GPU

    with torch.no_grad():
        while True:
            for _ in range(2):  # the first call with a shape also chooses its kernels
                began = time.perf_counter()
                rows, _ = batches.first(torch.arange(min(count, len(data))), forward)
                took = time.perf_counter() - began
            quickest = min(quickest, took / len(rows))
            if took >= _TIMED_SECONDS or count >= _TIMED_INPUTS:
                return max(quickest, 1e-9)
            count *= 2


class Checks(NamedTuple):
    """How many checks follow the one at the start, and on how many held-out inputs."""

    later: int
    inputs: int


@dataclass(frozen=True)
class Budget:
    """The time that hardening has, and what that buys on this model."""

    plan: TrainingPlan
    #: By `time.perf_counter()`, when the last audit must have ended.
    end: float
    pass_seconds: float
    #: The seconds for each model that is trained, with its checks; and for all audits.
    training: float = 0.0
    audits: float = 0.0
    #: None if there is time for none.
    checks: Checks | None = None

    @classmethod
    def of(
        cls, plan: TrainingPlan, called: float, model: Model, split: Sequence[InMemoryData],
        models: int, *, audited: bool, exposure: bool, writes: bool,
    ) -> Budget:  # fmt: skip
        """For a job that was `called` at this time and trains so many `models`.

        `split` is the data that trains, chooses weights and audits. A hopeless budget is refused.
        """
        assert plan.seconds is not None
        began = max(called, time.perf_counter() - _LOADING * plan.seconds)
        end = began + plan.seconds - min(_WRITING_SECONDS, _WRITING * plan.seconds) * writes
        budget = cls(plan, end, time_a_pass(model, split[0]))
        left, tests = end - time.perf_counter(), (models + 1) * audited
        fewest, whole = (
            tests * (_AUDIT_SECONDS + budget.audit_seconds(*case))
            for case in ((FEWEST_AUDITED, 0), (len(split[2]), 1))
        )
        whole += models * audited * exposure * EXPOSED * EXPOSURE * budget.pass_seconds
        audits = max(min(whole, _AUDITS * left), min(fewest, _SMALLEST_AUDITS * left))
        budget = replace(budget, training=(left - audits) / models, audits=audits)
        # Without checks only an audit stands between the user and worse weights.
        budget = replace(budget, checks=budget._checks(len(split[1]), not audited or models > 1))
        if budget.inputs_trained < _FEWEST_STEPS * _SMALLEST_BATCH:
            raise FeintError(
                f"--minutes {plan.seconds / 60:g} is too short to train this model, which takes "
                f"{budget._step_seconds:.2g} s for each input on {model.device}; "
                f"{budget._one_epoch(len(split[0]), models)}, or use a quicker --device."
            )
        return budget

    @property
    def _step_seconds(self) -> float:
        """Of training, for each input."""
        plan = self.plan
        attack = _GRADIENT * recipe_steps(plan.recipe or "fast") * bool(plan.threat.eps)
        update = _BOUNDED_UPDATE if plan.provable else _UPDATE * (1 + (plan.recipe == "trades"))
        return self.pass_seconds * (attack + update + MOST_TRIALS / 2 * bool(plan.changes))

    @property
    def _check_seconds(self) -> float:
        """Of a check, for each input."""
        attack = _CHECK_ATTACK * bool(self.plan.threat.eps)
        return self.pass_seconds * (2 + attack + CHECK_TRIALS * bool(self.plan.changes))

    def _checks(self, held_out: int, needed: bool) -> Checks | None:
        affordable = int(_CHECKING * self.training / self._check_seconds)
        inputs = min(held_out, max(_USUAL_CHECKED, affordable // (CHECKS + 1)))
        if affordable >= 2 * inputs:
            return Checks(min(CHECKS, affordable // inputs - 1), inputs)
        if affordable >= 2 * _FEWEST_CHECKED or needed:
            return Checks(1, min(held_out, max(FEWEST_AUDITED, affordable // 2)))
        return None

    @property
    def inputs_trained(self) -> float:
        """About how many inputs each model's training goes through."""
        checked = (self.checks.later + 1) * self.checks.inputs if self.checks else 0
        return (self.training - checked * self._check_seconds) / self._step_seconds

    def _one_epoch(self, inputs: int, models: int) -> str:
        seconds = models * inputs * self._step_seconds / (1 - _AUDITS) / (1 - _CHECKING)
        return f"give at least --minutes {math.ceil(seconds / 60):,} for one pass over the data"

    def notes(self, inputs: int, models: int) -> list[str]:
        """Why the time cannot be enough to train on so many `inputs`, or to audit."""
        found = []
        if self.inputs_trained < inputs:
            found.append(
                f"The time allows about {self.inputs_trained:,.0f} of the {inputs:,} training "
                f"inputs, so expect little gain; {self._one_epoch(inputs, models)}, and ten times "
                "that to harden well."
            )
        if 0 < self.audits < self.audit_seconds(_TELLING, 0.5):
            found.append(
                f"The time allows a robust model to be audited on fewer than {_TELLING} inputs, so "
                "the result may be inconclusive; then run feint audit on the new weights."
            )
        return found

    def fit(self, trainer: Trainer, began: float) -> None:
        """Size the batches, checks and schedule of a trainer whose set-up `began` at this time."""
        size = max(_SMALLEST_BATCH, int(self.inputs_trained / _USUAL_STEPS))
        size = trainer.batches.size = min(trainer.batches.size, size)
        closing = size * self._step_seconds / 2  # the last step ends late, and a check follows
        if self.checks is None or trainer.held_out is None:
            trainer.held_out = None
        else:
            if self.checks.later < CHECKS or self.checks.inputs < len(trainer.held_out):
                trainer.overfitting_sample = min(trainer.overfitting_sample, self.checks.inputs)
            trainer.checks = self.checks.later
            trainer.held_out = trainer.held_out.first(self.checks.inputs)
            closing += self.checks.inputs * self._check_seconds
        seconds = self.training - (time.perf_counter() - began) - closing
        trainer.plan = replace(trainer.plan, seconds=max(seconds, self.training / 4))

    def audit_seconds(self, inputs: int, surviving: float) -> float:
        """About how long an audit takes, if this share of its inputs survives."""
        return self.pass_seconds * _AUDIT_SETUP + inputs * self.audited_input(surviving)

    def audited_input(self, surviving: float) -> float:
        """The same for each input, after the set-up."""
        plan = self.plan
        search = _SURVIVING * bool(plan.threat.eps)
        search += EFFORTS["standard"].trials * bool(plan.changes)
        proof = _PROOF_SECONDS * plan.provable
        return self.pass_seconds * (_FALLING + surviving * search) + surviving * proof

    def on_most(
        self, work: Callable[[int], T], most: int, fewest: int, each: float, share: float
    ) -> T | None:
        """`work(count)` for the largest count that ends within this `share` of the time left.

        It is expected to take `each` seconds an input. Work that overruns is dropped whole, so
        the result is a full test of fewer inputs, or None if even the `fewest` take too long.
        """
        now, fewest = time.perf_counter(), min(fewest, most)
        end, found = now + share * (self.end - now), None
        count = min(most, int(_FIRST_TRY * (end - now) / each))
        if count < 2 * fewest:  # a second try would be hardly quicker
            count = fewest
        while (began := time.perf_counter()) < end:
            retry = found is None and count > fewest  # then time is kept back for a smaller count
            try:
                with deadline(began + (end - began) * (_NEXT_TRY if retry else 1)):
                    found = work(count)
            except OutOfTime:
                if not retry:
                    break
                count = fewest
                continue
            now = time.perf_counter()
            more = min(most, int(count * _NEXT_TRY * (end - now) / max(now - began, 1e-9)))
            if count == most or more < min(most, _WORTH_GROWING * count):
                break
            count = more
        return found
