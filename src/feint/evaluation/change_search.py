"""What is run on each shard when the threat is everyday changes, with or without noise on top."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor

from feint.engine.runtime import Runtime
from feint.errors import FeintError
from feint.options import Knowledge
from feint.search import changes_by_parts, changes_with_noise
from feint.search.causes import Cause
from feint.search.changed_state import ChangedState, pattern_keys
from feint.search.changes import ChangeFindings, fineness, search_changes
from feint.search.schedule import Effort
from feint.search.scheduler import SearchStats
from feint.search.state import AttackState
from feint.threats.threat import Threat
from feint.threats.transforms import Changes

if TYPE_CHECKING:
    from feint.evaluation.strategies import Search


@dataclass
class ChangeSearch:
    """The search over the changes' parameters, then that for noise around the weakest pictures."""

    changes: Changes
    seed: int
    effort: Effort
    #: The one radius of the noise on top, which is zero if there is none; and the search for it.
    radii: Sequence[float]
    noise: Search
    #: Whether a picture has parts, objects or pixels, of which as many as possible are to be lost.
    by_parts: bool = False
    knowledge: Knowledge = "white"
    noisy: bool = True

    def __post_init__(self) -> None:
        if self.by_parts and self.radii[-1]:
            raise FeintError(
                "For detection and segmentation, noise cannot go on top of --change; run one audit "
                "with --eps, and one with --change."
            )

    def state(
        self,
        runtime: Runtime,
        threat: Threat,
        x: Tensor,
        y: Tensor,
        seed: int,
        on_batch: Callable[[AttackState], None],
    ) -> ChangedState:
        """The state in which a shard's search begins."""
        self.changes.check(x.shape[1:])  # a detector's pictures differ in size
        keys = pattern_keys(self.changes, x, self.seed)
        return ChangedState(self.changes, keys, runtime, threat, x, y, seed, on_batch)

    def prepare(self, runtime: Runtime, threat: Threat, x: Tensor, y: Tensor) -> None:
        if runtime.random:
            raise FeintError(
                "The model's outputs differ from call to call, and Feint lacks the worst case of "
                "--change for random models; turn its randomness off, or run feint stress."
            )
        if not self.by_parts:
            self.noise.prepare(runtime, threat, x, y)

    def fineness(self, shape: Sequence[int], graded: bool) -> str:
        """How closely pictures of this shape are searched, in words."""
        if graded:
            return changes_by_parts.fineness(self.changes, shape, self.effort)
        text = fineness(self.changes, shape, self.effort)
        if not self.radii[-1]:
            return text
        return f"{text} {changes_with_noise.coverage(self.changes, shape, self.effort)}"

    def __call__(self, state: AttackState, calibration: SearchStats) -> SearchStats:
        assert isinstance(state, ChangedState)
        findings, doubts = SearchStats(), list[Mapping[Cause | None, Tensor | bool]]()
        if not state.runtime.goal.graded:
            doubts.append((found := self._search_parameters(state)).doubts)
        if self.by_parts:
            doubts.append(changes_by_parts.lose_most(state, self.effort))
        elif state.threat.eps and len(state.survivors()):
            on_top = changes_with_noise.NoiseOnTop(state, self.noise, self.effort)
            findings = on_top.run(found.closest, calibration, self.noise.noisy)
            doubts.append(on_top.doubts)
        merged: dict[Cause | None, Tensor | bool] = {}
        for cause, flags in (pair for part in doubts for pair in part.items()):
            merged[cause] = merged.get(cause, False) | flags
        state.conclude(merged)
        # The ladder's estimate of what is left to find is for one picture, not for all its changes.
        return replace(findings, remaining=None, still_falling="gaining" in state.causes)

    def _search_parameters(self, state: ChangedState) -> ChangeFindings:
        standing, falls = state.alive.clone(), dict(state.falls)
        try:
            found = search_changes(state, self.changes, state.keys, self.effort)
        except KeyboardInterrupt:  # an example without its parameters could not be verified
            state.alive, state.falls = standing, falls
            raise
        fell = standing & ~state.alive
        state.parameters[fell], state.origins[fell] = found.parameters[fell], state.points[fell]
        return found
