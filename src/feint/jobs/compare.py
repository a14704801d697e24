"""Did it get worse?"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from feint.core.errors import FeintError
from feint.core.evidence import Change, Comparison
from feint.core.result import Result
from feint.io.fingerprints import digest
from feint.io.results import load_result, threat_record
from feint.jobs.files import PathLike


def _terms(result: Result) -> dict[str, Any]:
    """What must be the same for two runs' figures to mean the same."""
    threat, mask = threat_record(result.threat), result.threat.mask
    # Each embedding model sets its own threshold, at the same false-match rate.
    own = ("text", "logit", "threshold" if result.goal["task"] == "embed" else "")
    return {
        "threat": (
            threat["norm"],
            threat["eps"],
            dict(threat.get("limits", {})),
            None if mask is None else digest([mask]),
        ),
        "goal": {key: value for key, value in result.goal.items() if key not in own},
        "attacker": (result.settings["knowledge"], result.settings["method"]),
        "effort": result.settings["effort"],
        "inputs": (digest([result.indices]), result.labelled and digest([result.labels])),
    }


def compare(old: Result | PathLike, new: Result | PathLike) -> Comparison:
    """The paired change between two audits of the same inputs, as results or as run folders."""
    old, new = load_result(old), load_result(new)
    if old.cut_short or new.cut_short:
        return Comparison(
            {}, False, [f"The {'new' if new.cut_short else 'old'} run was cut short; finish it."]
        )
    before, after = _terms(old), _terms(new)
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

    def change(was: Tensor, now: Tensor) -> Change:
        lost, gained = (new.indices[flips].tolist() for flips in (was & ~now, now & ~was))
        return Change(len(new), int(was.sum()), lost, gained)

    name = "Robust accuracy" if new.labelled else "Stability"
    changes = {name: change(old.robust, new.robust)} if new.radii_given else {}
    for radius in old.radii[: -1 if old.radii_given else None]:
        if radius in new.radii or not new.radii_given:
            changes[f"{name} at {new.threat.size_text(radius)}"] = change(
                old.withstood(radius), new.withstood(radius)
            )
    if new.labelled and not torch.equal(old.clean, new.clean):
        changes["Clean accuracy"] = change(old.clean, new.clean)
    return Comparison(changes, new.alarmed and not old.alarmed, new.doubts)
