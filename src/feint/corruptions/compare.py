"""Whether a model got worse under any change between two stress tests, picture by picture."""

from __future__ import annotations

from typing import Any

from feint.corruptions.report import in_sentence, measure
from feint.corruptions.result import StressResult
from feint.evaluation.compare import paired_counts, unpaired
from feint.evaluation.evidence import Comparison
from feint.runs.fingerprints import digest


def _conditions(result: StressResult) -> dict[str, Any]:
    """What must be the same for two runs' figures to mean the same."""
    own = "text", *result.task.model_specific
    return {
        "changes": list(result.strengths),
        "fill": result.settings["fill"],
        "seed": result.settings["seed"],
        "goal": {key: value for key, value in result.goal.items() if key not in own},
        "inputs": (digest([result.indices]), result.labelled and digest([result.labels])),
        f"counts of {result.task.scored}": digest([result.clean_total, result.total]),
    }


def compare_stress(old: StressResult, new: StressResult) -> Comparison:
    """One measure for each change: its five strengths together, with pictures as the sample.

    The measure that fell furthest comes first.
    """
    if (unfinished := unpaired(old, new, _conditions)) is not None:
        return unfinished
    measures: dict[str, tuple[Any, ...]] = {
        f"{measure(new)} under {in_sentence(name)}": (
            int(new.counts(name)[1].sum()),
            *(run.counts(name)[0].sum(1) for run in (old, new)),
        )
        for name in new.strengths
    }
    if new.labelled:
        measures[f"Clean {measure(new).lower()}"] = int(new.clean_total.sum()), old.clean, new.clean
    changes = {
        name: paired_counts(new.indices, total, before, after, len(measures))
        for name, (total, before, after) in measures.items()
    }
    ordered = dict(sorted(changes.items(), key=lambda item: item[1].difference))
    return Comparison(ordered, False, new.doubts)
