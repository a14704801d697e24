"""The audits and stress tests before and after hardening, on as many inputs as time allows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from torch import nn

from feint.corruptions.api import stress
from feint.corruptions.result import StressResult
from feint.data.in_memory import InMemoryData
from feint.data.readers.arrays import from_arrays
from feint.data.shards import shuffled
from feint.deadline import check_deadline
from feint.defences.budget import EXPOSED, EXPOSURE, FEWEST_AUDITED, STRESSED, Budget
from feint.defences.result import Hardened, Trained
from feint.defences.training import TrainingPlan
from feint.evaluation.api import audit
from feint.evaluation.result import Result
from feint.models.model import Model
from feint.stealth.exposure_by_layer import exposure_of
from feint.stealth.result import Exposure
from feint.stealth.subject import FEWEST_INPUTS, Subject

T = TypeVar("T")
#: The stress tests take one picture for so many that training went through, which costs about a
#: tenth of its time, and no fewer than the second number if there is time.
_SEEN_PER_STRESSED, _FEWEST_STRESSED = 200, 100
#: The share of the time for tests that is kept from the audits, if other tests fit in it.
_OTHER_TESTS = 0.25


@dataclass
class Assessment:
    """Tests the model given and those trained. A `budget` cuts their inputs, never their effort."""

    #: The user's own model.
    given: Model
    plan: TrainingPlan
    training: InMemoryData
    #: In a random order, so that its first inputs are a sample.
    testing: InMemoryData
    #: How the model reads the data, as `feint.audit` takes that.
    loading: dict[str, Any]
    budget: Budget | None

    def add_to(self, found: Hardened, exposure: bool) -> None:
        """Run the tests, beginning with the two on which the verdict rests."""
        kept, history = found.kept, found.kept.course["history"]
        others = [one for one in found.tried if one is not kept]
        first, last = (history[0][2], kept.held_out[1]) if history else (0.0, 0.0)
        if self.budget:
            least = FEWEST_AUDITED * 2 * STRESSED if self.plan.changes else FEWEST_INPUTS * EXPOSURE
            fits = least * self.budget.pass_seconds < _OTHER_TESTS * self.budget.audits
            share = 1 - _OTHER_TESTS * bool(fits and (exposure or self.plan.changes))
            old, new = (self.budget.audit_seconds(len(self.testing), s) for s in (first, last))
            total = old + new * len(found.tried)
            after, before = share * min(new / total, 0.8), share * old / (total - new)
        else:
            after = before = 1
        kept.audit = self._audited(kept.model, len(self.testing), last, after)
        if kept.audit is None:
            return
        found.before = self._audited(self.given.module, len(kept.audit), first, before)
        if self.plan.changes:
            self._add_stress(found, 1 / (1 + exposure))
        for at, one in enumerate([kept, *others] if exposure else ()):
            self._add_exposure(one, len(kept.audit), 1 / (len(found.tried) - at))

    def _on_most(
        self, work: Callable[[int], T], most: int, fewest: int, passes: float, share: float
    ) -> T | None:
        if self.budget is None:
            return work(most)
        return self.budget.on_most(work, most, fewest, passes * self.budget.pass_seconds, share)

    def _audited(
        self, module: nn.Module, most: int, surviving: float, share: float
    ) -> Result | None:
        budget = self.budget
        passes = budget.audited_input(surviving) / budget.pass_seconds if budget else 0
        return self._on_most(partial(self._audit, module), most, FEWEST_AUDITED, passes, share)

    def _add_stress(self, found: Hardened, share: float) -> None:
        def both(count: int) -> tuple[StressResult, StressResult]:
            return self._stress(self.given.module, count), self._stress(found.kept.model, count)

        most = max(_FEWEST_STRESSED, found.kept.course["seen"] // _SEEN_PER_STRESSED)
        most = min(most, len(self.testing))
        tests = self._on_most(both, most, FEWEST_AUDITED, 2 * STRESSED, share)
        found.stress_before, found.stress_after = tests or (None, None)

    def _add_exposure(self, one: Trained, audited: int, share: float) -> None:
        if one.audit is None:
            one.audit = self._audited(one.model, audited, one.held_out[1], share / 2)
        work, most = partial(self._exposure, one.model), min(EXPOSED, len(self.training))
        one.exposure = self._on_most(work, most, FEWEST_INPUTS, EXPOSURE, share)

    def _options(self) -> dict[str, Any]:
        """What the audits and the stress tests have in common."""
        return self.loading | {
            "input_range": self.plan.threat.bounds,
            "fill": self.plan.changes.fill if self.plan.changes else None,
            "seed": self.plan.seed,
            # Proofs and CUDA graphs do their work without calling the model.
            "progress": self.budget and (lambda _: check_deadline()),
        }

    def _audit(self, module: nn.Module, count: int) -> Result:
        threat, changes, given = self.plan.threat, self.plan.changes, self._options()
        if threat.eps or not changes:
            given |= {"eps": threat.eps, "norm": threat.name}
        if changes:
            given["change"] = dict(changes.limits)
        data = self.testing.first(count).whole()
        result = audit(module, data, prove=self.plan.provable, skip=["tampering"], **given)
        if result.interrupted:
            raise KeyboardInterrupt
        return result

    def _stress(self, module: nn.Module, count: int) -> StressResult:
        result = stress(module, self.testing.first(count).whole(), **self._options())
        if result.interrupted:
            raise KeyboardInterrupt
        return result

    def _exposure(self, module: nn.Module, count: int) -> Exposure:
        source = from_arrays(self.training.first(count).whole()[0])
        subject = Subject(replace(self.given, module=module), source, shuffled(source, None, 0))
        return exposure_of(subject, None, 0.9, None)
