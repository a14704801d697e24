"""Whether hardening gained anything, and if not, the likely cause."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from torch import Tensor

from feint import limits
from feint.defences.provable import radius_share
from feint.errors import FeintError
from feint.evaluation.paired_test import CHANCE, mcnemar
from feint.evaluation.result import Result
from feint.evaluation.sanity import near_chance

if TYPE_CHECKING:
    from feint.defences.result import Hardened

#: "unclear" is a gain that chance could explain, and "unaudited" a run whose audits did not fit
#: its budget. "trained" is a run that sought no gain, or asked for no audit.
Outcome = Literal["gain", "unclear", "no gain", "collapse", "unaudited", "trained"]
#: Clean accuracy has collapsed under this share of what it was.
_COLLAPSE = 0.5
#: With fewer inputs for each class, or fewer epochs, that is a likely cause of a poor result.
_AMPLE_PER_CLASS, AMPLE_EPOCHS = 50, 10
#: A model has nothing to gain if this share of its right answers withstand the threat already.
_ALREADY = 0.9


def data_notes(labels: Tensor, classes: int) -> list[str]:
    """Why these labels (inputs) are too few for a model of so many classes; or a refusal."""
    present, found = len(labels.unique()), []
    if reason := limits.too_few_to_train(len(labels), present):
        raise FeintError(f"{reason}; give the model's training set.")
    if present < classes:
        found.append(
            f"The data has only {present:,} of the model's {classes:,} classes, and training will "
            "make it forget the others; give its whole training set."
        )
    if len(labels) < _AMPLE_PER_CLASS * present:
        found.append(
            f"The data has only {len(labels) // present} inputs for each class, which a model "
            "learns by heart; give hundreds for each."
        )
    return found


def _change(before: Tensor, after: Tensor) -> tuple[int, bool]:
    """On the inputs that both cover: the net number gained, and whether it is beyond chance."""
    old, new = before[: len(after)], after[: len(before)]
    lost, gained = int((old & ~new).sum()), int((new & ~old).sum())
    return gained - lost, bool(mcnemar(max(lost, gained), min(lost, gained)) < CHANCE)


def _sought(result: Result) -> Tensor:
    """Whether each input is proved, or without proofs robust. Unsearched ones count if right."""
    if result.proving:
        return result.proved
    return result.clean if result.cut_short else result.robust


def outcome(found: Hardened) -> Outcome:
    """The two audits are compared input by input."""
    before, after = found.before, found.kept.audit
    if before is None or after is None:
        return "unaudited" if found.audited else "trained"
    lost, real = _change(after.clean, before.clean)
    if real and lost > _COLLAPSE * int(before.clean[: len(after)].sum()):
        return "collapse"
    if not found.has_threat:
        return "trained"
    gained, real = _change(_sought(before), _sought(after))
    # A model that guesses, or has a single answer, is robust to no purpose.
    if gained <= 0 or after.constant or near_chance(after.labels, after.predictions, found.classes):
        return "no gain"
    return "gain" if real and not after.cut_short else "unclear"


def causes(found: Hardened) -> list[str]:
    """Sentences on why training gained little, each with its remedy."""
    before, epochs = found.before, found.epochs
    if before is not None and not (before.cut_short or before.constant):
        right = int(before.clean.sum())
        if int(_sought(before).sum()) >= _ALREADY * right > 0:
            return ["The model given withstands this threat already; keep it, or set a larger one."]
    named = list(found.shortages)
    if epochs < AMPLE_EPOCHS:
        longer = f"--epochs {AMPLE_EPOCHS}"
        if seconds := found.settings["seconds"]:
            longer += f", which takes about {max(1, seconds / 60 * AMPLE_EPOCHS / epochs):,.0f} min"
        named.append(f"Training went over the data only {epochs:.2g} times; give {longer}.")
    if named:
        return named
    if found.settings["recipe"] == "provable" and radius_share(found.kept.course["warmth"]) < 1:
        return ["The bounds stayed too loose; choose a shallower model or a smaller --eps."]
    return ["The threat is too large for this model; choose a smaller one, or a wider model."]
