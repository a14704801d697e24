"""The search at one radius."""

from dataclasses import replace

from feint.search import schedule
from feint.search.scheduler import Scheduler, SearchStats
from feint.search.smallest_change import SmallestExamples
from feint.search.state import AttackState

#: Survivors whose gap is under this, times the effort's caution, are worth shrinking.
_NEAR = 0.25
#: In radii: the largest change that is shrunk, and the size at which shrinking starts.
_WIDEST, _GUESS = 3, 1.3


def is_erratic(state: AttackState) -> bool:
    """Whether one descent says little about the next."""
    return bool(state.threat.memory) or state.runtime.goal.several_rivals


def search_radius(
    state: AttackState, effort: schedule.Effort, calibration: SearchStats
) -> SearchStats:
    """Run the scheduler. A sparse change is often found only by shrinking a larger one."""
    threat = state.threat
    findings = Scheduler(
        state, effort.widened() if is_erratic(state) else effort, calibration
    ).run()
    if threat.memory and threat.eps and len(inputs := state.survivors()):
        near = inputs[state.nearest_gaps(inputs) < _NEAR * effort.caution]
        wide = replace(threat, eps=min(_WIDEST * threat.eps, threat.widest(state.x.shape[1:])))
        smallest = SmallestExamples(state.runtime, wide, state.x, state.y, state.generator)
        smallest.search(near, _GUESS * threat.eps, effort.stages)
        small = (smallest.sizes <= state.radii).nonzero()[:, 0]
        state.points[small] = smallest.points[small]
        state.confirm(small, "shrinking descent")
        state.causes = {cause: flags & state.alive for cause, flags in state.causes.items()}
    return findings
