"""`feint.compare`: whether a model got worse between two audits, input by input."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from feint.errors import FeintError
from feint.evaluation.evidence import Change, Comparison, PixelChange
from feint.evaluation.paired_test import CHANCE, real_losses
from feint.evaluation.report import transforms
from feint.evaluation.result import Result
from feint.evaluation.storage import load_result
from feint.options import PathLike
from feint.runs.fingerprints import digest
from feint.runs.threats import threat_record, threat_tensors

_CLEAN = "Clean accuracy"


def _conditions(result: Result) -> dict[str, Any]:
    """What must be the same for two runs' figures to mean the same."""
    threat, tensors = threat_record(result.threat), threat_tensors(result.threat)
    own = "text", *result.task.model_specific
    return {
        "threat": (
            threat["norm"],
            threat["eps"],
            dict(threat.get("limits", {})),
            [dict(threat.get(name, {})) for name in ("sides", "ranges")],
            digest(tensors.values()),
        ),
        "goal": {key: value for key, value in result.goal.items() if key not in own},
        "labels": result.labels.shape[1:] if result.task.several_labels else None,
        "attacker": (result.settings["knowledge"], result.settings["method"]),
        "effort": result.settings["effort"],
        "inputs": (digest([result.indices]), result.labelled and digest([result.labels])),
    }


class Run(Protocol):
    """What pairing needs of any kind of result."""

    cut_short: bool
    files: Sequence[str] | None
    fingerprints: Mapping[str, Any]


R = TypeVar("R", bound=Run)


def unpaired(old: R, new: R, conditions: Callable[[R], dict[str, Any]]) -> Comparison | None:
    """An inconclusive comparison if a run was cut short; an error if their `conditions` differ."""
    if old.cut_short or new.cut_short:
        doubt = f"The {'new' if new.cut_short else 'old'} run was cut short; finish it."
        return Comparison({}, False, [doubt])
    before, after = conditions(old), conditions(new)
    differs = [name for name in before if before[name] != after[name]]
    data = [run.fingerprints.get("data") for run in (old, new)]
    # Models that take other sizes get other pixels from the same files.
    if all(data) and data[0] != data[1] and not (old.files and old.files == new.files):
        differs.append("data")
    if differs:
        raise FeintError(
            f"The runs differ in their {differs[0]}, so they cannot be paired; repeat one with the "
            "other's data and options."
        )
    return None


def paired_counts(indices: Tensor, total: int, before: Tensor, after: Tensor, among: int) -> Change:
    """The change in a count that each input adds to, as one `among` so many measures."""
    lost, gained = (indices[moved].tolist() for moved in (after < before, after > before))
    found = PixelChange(max(total, 1), int(before.sum()), lost, gained)
    found.differences = (after - before).tolist()
    found.worse = found.chance < CHANCE / among
    return found


def compare(old: Result | PathLike, new: Result | PathLike) -> Comparison:
    """The paired change between two audits of the same inputs, as results or as run folders."""
    old, new = load_result(old), load_result(new)
    if (was := transforms.limits(old)) != (now := transforms.limits(new)):
        raise FeintError(
            f"The runs differ in their everyday changes ({was} against {now}), so they cannot "
            "be paired; repeat one with the other's --change and --fill."
        )
    if (unfinished := unpaired(old, new, _conditions)) is not None:
        return unfinished
    if old.format != new.format and min(old.search["draws"], new.search["draws"]) > 1:
        doubt = "Format 1 judged a random model by a vote, not by one call; audit that one again."
        return Comparison({}, False, [doubt])
    if new.task.unit == "pixels":
        return _compare_pixels(old, new)
    measures = _measures(old, new)
    worsened = _worsened(measures.values())
    changes = {
        name: Change(
            len(new),
            int(before.sum()),
            new.indices[before & ~after].tolist(),
            new.indices[after & ~before].tolist(),
            worse,
        )
        for (name, (before, after)), worse in zip(measures.items(), worsened, strict=True)
    }
    return Comparison(changes, new.alarmed and not old.alarmed, _doubts(new, measures))


def _compare_pixels(old: Result, new: Result) -> Comparison:
    name = "Robust pixel accuracy" if new.labelled else "Stable pixels"
    measures = {name: (old.counts.robust, new.counts.robust)}
    if not old.counts.clean.equal(new.counts.clean):
        measures["Pixel accuracy"] = old.counts.clean, new.counts.clean

    def change(before: Tensor, after: Tensor) -> Change:
        return paired_counts(new.indices, new.total, before, after, len(measures))

    doubts = new.doubts * new.constant
    if not new.few_unsettled and change(old.counts.robust, new.counts.settled).worse:
        doubts = ["The new run's unsettled pictures could hide a regression.", *new.doubts]
    return Comparison({name: change(*pair) for name, pair in measures.items()}, False, doubts)


def _measures(old: Result, new: Result) -> dict[str, tuple[Tensor, Tensor]]:
    """By name, the inputs that count for each measure in the old run and in the new."""
    name = "Robust accuracy" if new.labelled else "Stability"
    measures = {name: (old.robust, new.robust)} if new.radii_given else {}
    for radius in old.radii[: -1 if old.radii_given else None]:
        if radius in new.radii or not new.radii_given:
            pair = old.withstood(radius), new.withstood(radius)
            measures[f"{name} at {new.threat.size_text(radius)}"] = pair
    if new.task.several_labels and new.radii_given and old.radii_given:
        pairs = zip(old.by_label.robust.T, new.by_label.robust.T, strict=True)
        measures |= dict(zip(_label_measures(new), pairs, strict=True))
    if new.labelled and not torch.equal(old.clean, new.clean):
        measures[_CLEAN] = old.clean, new.clean
    return measures


def _label_measures(result: Result) -> list[str]:
    """What the robust share of each label of a multi-label model is called."""
    count, names = result.labels.shape[1], result.class_names
    return [f"Label {at}" + (f", {names[at]}" if names else "") for at in range(count)]


def _worsened(pairs: Collection[tuple[Tensor, Tensor]]) -> list[bool]:
    """For each measure's flags before and after, whether it dropped by more than chance."""
    flips = [now.to(torch.int8) - was.to(torch.int8) for was, now in pairs]
    return real_losses(torch.stack(flips, 1).numpy()) if flips else []


def _doubts(new: Result, measures: dict[str, tuple[Tensor, Tensor]]) -> list[str]:
    """Why a pass is not earned: above all, that the unsettled inputs could hide a regression."""
    if new.constant or new.format == 1:
        return new.doubts
    unsettled = {_CLEAN: torch.zeros_like(new.unsettled)}
    if new.task.several_labels:
        unsettled |= dict(zip(_label_measures(new), new.by_label.unsettled.T, strict=True))
    at_worst = [
        (was, now & ~unsettled.get(name, new.unsettled)) for name, (was, now) in measures.items()
    ]
    if new.few_unsettled or not any(_worsened(at_worst)):
        return []
    count = int((new.unsettled | torch.stack(list(unsettled.values())).any(0)).sum())
    hiding = f"The new run's {count:,} unsettled inputs could hide a regression."
    one_method = "One method can show a regression but not rule one out; compare two audits."
    return [hiding, *new.doubts, *[one_method] * new.one_method]
