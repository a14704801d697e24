"""What is run on each shard: the search, a whole curve, or one named method."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from feint.attacks import METHODS
from feint.attacks.problem import Problem
from feint.certify.trees.decider import Misread
from feint.data.shards import as_tensor
from feint.engine.pixels import PixelRuntime
from feint.engine.runtime import Runtime, quicken, tune
from feint.errors import FeintError
from feint.evaluation.change_search import ChangeSearch
from feint.models.load import LoadedModel, load_model
from feint.models.trees import Unreadable
from feint.options import Knowledge
from feint.runs.callables import of_callable
from feint.runs.fingerprints import digest
from feint.search import typical_radius
from feint.search.curve import search_curve
from feint.search.diagnosis import examine, examine_steps
from feint.search.exact_trees import ExactTrees
from feint.search.one_radius import search_radius
from feint.search.pixels import PixelDescent
from feint.search.rounding import LADDER
from feint.search.schedule import Effort
from feint.search.scheduler import SearchStats
from feint.search.single_call import count_single_calls
from feint.search.state import AttackState
from feint.search.steps.adam_pgd import adam_search
from feint.threats.threat import Threat, missing

_FLAGS = {"surrogates": "surrogate"}
#: The knowledge and the kind of the methods that leave a missing value alone.
_TAKE_MISSING = {("white", "within_radius"), ("scores", "within_radius"), ("labels", "min_norm")}


@dataclass
class FullSearch:
    """The audit's own search, at one radius or at several."""

    effort: Effort
    #: Ascending. With none, the calibration shard chooses them.
    radii: Sequence[float]
    fast: bool
    knowledge: Knowledge = "white"
    #: Takes the place of the search, for a tree ensemble.
    trees: ExactTrees | None = None
    _typical: float = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trees": None}  # a worker prepares its own

    @property
    def noisy(self) -> bool:
        """Whether it tries random noise first."""
        return bool(self.radii)

    def prepare(self, runtime: Runtime, threat: Threat, x: Tensor, y: Tensor) -> None:
        runtime.averaged = getattr(runtime.goal, "k", 1) > 1
        try:
            self.trees = (
                ExactTrees.of(runtime, threat, x, y, self.effort.nodes) if threat.eps else None
            )
        except Unreadable as reason:
            runtime.diagnosis.trees = str(reason)
        if self.trees is None:
            self._prepare_search(runtime, threat, x, y)
        else:
            runtime.gradients = "none, since the trees are decided exactly"

    def _prepare_search(self, runtime: Runtime, threat: Threat, x: Tensor, y: Tensor) -> None:
        if self.radii:
            examine(runtime, threat, x, y)
            tune(runtime, threat, x, y, self.fast, any_radius=len(self.radii) > 1)
            self._typical = self.radii[len(self.radii) // 2]
        else:
            self._typical = typical_radius.prepare(runtime, threat, x, y, self.fast)
        if runtime.diagnosis.trees:
            runtime.diagnosis.cause = "trees"

    def __call__(self, state: AttackState, calibration: SearchStats) -> SearchStats:
        if self.trees is not None:
            try:
                return self.trees.search(state, self.radii, calibration)
            except Misread:
                state.proved_radii.zero_()
                self._prepare_search(state.runtime, state.threat, state.x, state.y)
                state.runtime.diagnosis.cause = "misread"
                # The other shards' proofs fall too, even if no input of this one is left.
                state.causes["misread"] = torch.zeros_like(state.alive)
        if len(self.radii) == 1:
            findings = search_radius(state, self.effort, calibration)
        else:
            findings = search_curve(state, self.radii, self._typical, self.effort, calibration)
        if state.runtime.by_single_calls:
            count_single_calls(state, sorted({*findings.radii, state.threat.eps}), deepen=True)
            state.conclude({state.runtime.diagnosis.cause: True, "gaining": findings.still_falling})
        return findings


def _given(key: str, value: Any) -> str:
    """Stands for a setting that is no plain data. A run's key has the surrogates' own digests."""
    if key == "loss":
        return f"{getattr(value, '__name__', type(value).__name__)} {of_callable(value)[:16]}"
    return "given" if key == "surrogates" else digest([as_tensor(value)])[:16]


@dataclass
class SingleMethod:
    """One of `feint.attacks`."""

    name: str
    settings: dict[str, Any]
    radii: Sequence[float]
    fast: bool
    early_stop: bool = False
    noisy: bool = False
    #: Queries of each input that are needed besides the method's.
    reserved: int = 2
    #: Whether the user named it. If not, it stands for all attackers who have its knowledge.
    alone: bool = True
    _kept: dict[str, Any] = field(default_factory=dict)

    @property
    def knowledge(self) -> Knowledge:
        return METHODS[self.name].info.knowledge

    def surrogates(self) -> list[LoadedModel]:
        given = self.settings.get("surrogates") or []
        if given and "surrogates" not in self._kept:
            listed = given if isinstance(given, list | tuple) else [given]
            self._kept["surrogates"] = [load_model(one) for one in listed]
        return self._kept.get("surrogates", [])

    def record(self) -> dict[str, Any]:
        """Its name and settings, as plain data."""
        plain = (bool, int, float, str, type(None))
        shown = {
            key: value if isinstance(value, plain) else _given(key, value)
            for key, value in self.settings.items()
            if key != "loss" or value is not None
        }
        return {"name": self.name, **shown, "early_stop": self.early_stop}

    def prepare(self, runtime: Runtime, threat: Threat, x: Tensor, y: Tensor) -> None:
        self.reserved += -(-runtime.model.cost.forward // len(x))
        if len(self.radii) > 1 and METHODS[self.name].info.kind != "min_norm":
            raise FeintError(
                f"{self.name} works within one radius; give one --eps, or audit with --knowledge "
                "white or labels for a curve."
            )
        # What a method keeps is made from the first shard, wherever the others are searched.
        device = runtime.model.device
        generator = torch.Generator(device).manual_seed(0)
        self._attack(runtime, threat, x.to(device), y.to(device), generator, prepare_only=True)

    def _attack(
        self, runtime: Runtime, threat: Threat, x: Tensor, y: Tensor, generator: torch.Generator,
        prepare_only: bool = False,
    ) -> Tensor:  # fmt: skip
        info = METHODS[self.name].info
        if missing(x) is not None and (info.knowledge, info.kind) not in _TAKE_MISSING:
            raise FeintError(
                f"{self.name} cannot work with missing values; fill them in, use the method pgd, "
                "square or rays, or run a full audit."
            )
        if self.knowledge != "white" and runtime.random:  # a query is one draw
            once = runtime.exact.pursuing(runtime.goal)
            once.model = replace(once.model, draws=1)
            runtime = replace(runtime, exact=once, fast=once)
        switches = self.early_stop, self.fast, self.reserved, self._kept, prepare_only
        problem = Problem(
            self.name, runtime, threat, len(self.radii) == 1, x, y, generator, *switches
        )
        info.check(self.name, threat, problem.goal, problem.has_radius, self.alone)
        return METHODS[self.name].run(problem, **self.settings)

    def __call__(self, state: AttackState, calibration: SearchStats) -> SearchStats:
        if len(inputs := state.survivors()):
            given = state.threat, state.x[inputs], state.y[inputs], state.generator
            state.points[inputs] = self._attack(state.runtime, *given)
            state.confirm(inputs, self.name)
        if state.runtime.by_single_calls:
            count_single_calls(state, [state.threat.eps], deepen=False)
        # Scores that are only labels, or are infinite, give a score-based attack nothing to go by.
        unranked = state.runtime.model.returns_labels | ~state.clean.isfinite().any(1)
        unranked |= ((state.outputs == 0) | (state.outputs == 1)).all(1)
        state.conclude({"method": self.alone, "flat": unranked & (self.knowledge == "scores")})
        return SearchStats()


def _require_one_radius(radii: Sequence[float]) -> None:
    if len(radii) != 1:
        raise FeintError("This task is audited at one radius; give one --eps, or --snr.")


@dataclass
class AdamSearch:
    """Ever longer descents with Adam, for tasks whose margins do not suit the full search."""

    effort: Effort
    radii: Sequence[float]
    fast: bool
    knowledge: Knowledge = "white"
    noisy: bool = False

    def prepare(self, runtime: Runtime, threat: Threat, x: Tensor, y: Tensor) -> None:
        _require_one_radius(self.radii)
        runtime.exact.interior = threat.interior()
        if runtime.prepare is not None:
            runtime.prepare(runtime, x, y, self.fast)
            return
        examine_steps(runtime, x)
        if self.fast:
            quicken(runtime, x, y, half=True, count=1)

    def __call__(self, state: AttackState, calibration: SearchStats) -> SearchStats:
        return adam_search(state, self.effort)


@dataclass
class PixelSearch:
    """For segmentation: the change to each picture that leaves the fewest pixels right."""

    effort: Effort
    radii: Sequence[float]
    fast: bool
    knowledge: Knowledge = "white"
    noisy: bool = False
    _descent: PixelDescent | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descent": None}  # a worker prepares its own

    def prepare(self, runtime: Runtime, threat: Threat, x: Tensor, y: Tensor) -> None:
        assert isinstance(runtime, PixelRuntime)
        _require_one_radius(self.radii)
        self._descent = PixelDescent(runtime, threat, x, y, self.fast)

    def __call__(self, state: AttackState, calibration: SearchStats) -> SearchStats:
        assert self._descent is not None
        return self._descent(state, self.effort)


Search = FullSearch | SingleMethod | AdamSearch | PixelSearch | ChangeSearch


def method_name(given: str) -> str:
    """The key in `METHODS` that this stands for."""
    name = str(given).lower().replace("-", "_")
    for key, method in METHODS.items():
        if name == key or name in method.info.aliases:
            return key
    raise FeintError(f"--method {given} is unknown; choose one of {', '.join(sorted(METHODS))}.")


def defaults(name: str) -> dict[str, Any]:
    """A method's own settings, with their defaults."""
    parameters = inspect.signature(METHODS[name]).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def for_knowledge(knowledge: str, norm: str, targeted: bool, has_surrogates: bool) -> str | None:
    """The method that an attacker with this knowledge would use; None for the search."""
    methods = {
        "white": None,
        "scores": "square",
        "labels": "rays" if norm.lower() == "linf" and not targeted else "hop_skip_jump",
        "transfer": "transfer" if has_surrogates else "surrogate",
    }
    if knowledge not in methods:
        raise FeintError(f"--knowledge {knowledge} is unknown; choose one of {', '.join(methods)}.")
    return methods[knowledge]


def named(
    name: str, given: Mapping[str, Any], radii: Sequence[float], fast: bool, rounds: bool
) -> SingleMethod:
    """The search by this method. If it `rounds` its examples for saving, that takes queries too."""
    own = {key: value for key, value in defaults(name).items() if key != "norm"}
    settings = {key: value for key, value in given.items() if value is not None}
    early_stop = bool(settings.pop("early_stop", False))
    if odd := settings.keys() - own.keys():
        flags = [_FLAGS.get(key, key).replace("_", "-") for key in (min(odd), *own)]
        takes = f"its settings are {', '.join(flags[1:])}" if own else "it has no settings"
        raise FeintError(f"{name} takes no --{flags[0]}; {takes}.")
    reserved = 2 + len(LADDER) * rounds
    return SingleMethod(name, own | settings, radii, fast, early_stop, reserved=reserved)
