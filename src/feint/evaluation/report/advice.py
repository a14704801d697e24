"""What to do after an audit: a sentence, and commands that Feint would not refuse."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from feint import limits
from feint.evaluation.report import transforms
from feint.report.calls import READING, Call
from feint.stats import pooled_interval
from feint.threats.threat import radius_text
from feint.threats.transforms.changes import takes_changes

if TYPE_CHECKING:
    from feint.evaluation.result import Result

#: A command's purpose, and its text.
Step = tuple[str, str]
#: The most commands that are given.
_STEPS = 2
#: The options of one named method, which an audit does not take.
_METHOD = ("method", "method_options", "steps", "step_size", "early_stop", "queries", "surrogate")
#: The options that `feint stress` and `feint harden` share with an audit, besides `READING`.
_STRESS = {"task", "threshold", "fmr", "ignore", "top_k", "tolerance", "logit", "input_range"}
_HARDEN = {"norm", "change", "fill", "input_range", "seed"}
#: Training is advised from so many inputs for each class. A large model is given time for so many
#: passes over each, where that is more than `feint harden` takes by default.
_WORTH_TRAINING, _TRAINING_PASSES, _DEFAULT_MINUTES = 10, 30, 2
#: The causes of unsettled inputs that more effort removes, and those that an outsider never meets.
_NEED_EFFORT = {"gaining", "solver", "coarse"}
_KNOWLEDGE = dict.fromkeys(("blind", "jumps", "closed", "masked"), "scores")
_KNOWLEDGE |= dict.fromkeys(("labels", "flat"), "labels")


class Advice(NamedTuple):
    sentence: str
    commands: list[Step]


def advice(result: Result) -> Advice:
    """The commands are built from the run's own; one that is part of another job has none."""
    call = Call.of(result.repeat)
    return Advice(_sentence(result), _commands(result, call)[:_STEPS] if call else [])


def _sentence(result: Result) -> str:
    if result.alarmed:
        return "Do not deploy it. Go back to a trusted copy, or repair it."
    if result.interrupted:
        return "Run it again. With the same --out, it goes on where it stopped."
    if result.one_method and not (result.cut_short or result.constant):
        return "For a figure to rely on, run an audit."
    if result.verdict == "inconclusive":
        return "Do not sign it off. Mend the cause and audit it again."
    if result.verdict == "pass":
        return "Keep this run, and check the next model against it with feint compare."
    if _explores(result):
        return "Decide how large a change the model must withstand, and audit it at that size."
    if result.verdict == "measured" and not result.nearly_all_fell:
        if not _can_gate(result):
            return "To judge a release by this, audit it on data with labels."
        return "Decide what robust share a release needs, and set that as a threshold."
    start = "Do not release it as it is."
    if result.verdict == "measured":
        start = "If such changes can reach it in use, do not release it as it is."
    if not result.tried.any() or 100 * result.clean_accuracy < (result.fail_under or 0):
        return f"{start} It misses the threshold even with no attack."
    too_few = ", on far more data than this" * (_trains(result) and not _enough_to_train(result))
    return f"{start} The usual remedy is to train it on such examples{too_few}."


def _commands(result: Result, call: Call) -> list[Step]:
    if result.alarmed:
        return _repair(result, call)
    if result.interrupted:
        return [("Go on:", result.repeat)]
    if result.cut_short or result.constant:  # only the owner can tell what is set up wrongly
        return []
    if result.one_method:
        threat = result.threat  # a method has its own default norm, and an audit's is L∞
        norm = None if threat.name == "linf" or threat.relative else threat.name
        return [("Audit it:", call.text(drop=_METHOD, norm=norm, out=call.folder("audit")))]
    if result.verdict == "inconclusive":
        return _settle(result, call)
    if result.verdict == "pass":
        return _evidence(result, call)
    if _explores(result):
        return _one_radius(result, call) or _evidence(result, call)
    steps = [*_gate(result, call), *_harden(result, call), *_stress(result, call)]
    return [*steps, *_smaller(result, call)] or _evidence(result, call)


def _explores(result: Result) -> bool:
    """Whether it is a curve, with no threshold to say which of its radii matters."""
    return result.fail_under is None and (len(result.radii) > 1 or not result.radii_given)


def _can_gate(result: Result) -> bool:
    return result.labelled or not result.task.gate_needs_labels


def _plain_norm(result: Result) -> bool:
    """Whether the threat is one number in L∞ or L2, which every command reads alike."""
    return result.threat.kind in ("linf", "l2") and result.threat.mask is None


def plain_classifier(result: Result) -> bool:
    """Whether the commands that have no --task, --rate or --perturb read this model and data."""
    loading = result.settings["loading"]
    return result.task.has_classes and result.rate is None and not loading.get("inputs")


def _repair(result: Result, call: Call) -> list[Step]:
    if not plain_classifier(result):
        return []
    out = call.folder("repaired") or _new_folder(result, "repaired")
    return [
        ("Write a copy with such units disarmed:", call.text("stealth repair", READING, out=out))
    ]


def _settle(result: Result, call: Call) -> list[Step]:
    """What would settle an inconclusive run, where an option can."""
    causes, steps = result.search.get("unsettled_by", {}), []
    unproved = result.proving and result.fail_under is not None
    provable = unproved and not result.search.get("no_proofs_because")
    if result.settings["effort"] != "thorough" and (provable or causes.keys() & _NEED_EFFORT):
        steps.append(("Try harder:", call.text(effort="thorough", out=call.folder("thorough"))))
    if unproved:
        searched = call.text(drop=["prove"], out=call.folder("searched"))
        steps.append(("Judge it by the search, without proofs:", searched))
    knowledge = next((_KNOWLEDGE[cause] for cause in causes if cause in _KNOWLEDGE), None)
    plain = plain_classifier(result) and _plain_norm(result) and result.goal.get("top_k", 1) == 1
    outside = plain and len(result.radii) == 1 and result.radii_given and not result.transforms
    if knowledge and outside and result.settings["method"] is None:
        text = call.text(drop=["prove"], knowledge=knowledge, out=call.folder(knowledge))
        steps.append((f"Measure what an outsider can do with its {knowledge}:", text))
    return steps


def _new_folder(result: Result, name: str) -> str:
    """For a run that has no folder, a name that its date keeps apart from other runs'."""
    return f"feint-{name}-{''.join(filter(str.isdigit, result.date or ''))}"


def _evidence(result: Result, call: Call) -> list[Step]:
    if call.out is None:
        return [("Keep the report and the examples:", call.text(out=_new_folder(result, "audit")))]
    text = call.text("verify", {"weights", "label", "trust", "device"}, run=call.out)
    return [("Anyone with the model and the data can check this run:", text)]


def _gate(result: Result, call: Call) -> list[Step]:
    """A threshold at the low end of the 95% interval, which this model meets."""
    if result.fail_under is not None or result.nearly_all_fell or not _can_gate(result):
        return []
    counts = result.counts
    earned = counts.proved if result.proving else counts.settled
    if not (least := int(100 * pooled_interval(earned.tolist(), counts.total.tolist())[0])):
        return []
    text = call.text(fail_under=f"{least}%", out=call.folder("gate"))
    return [("Fail any model that is clearly worse than this one:", text)]


def _trains(result: Result) -> bool:
    """Whether `feint harden` takes this model, this kind of data and this threat."""
    taken = plain_classifier(result) and _plain_norm(result) and result.labelled
    return taken and result.settings.get("trainable", False)


def _enough_to_train(result: Result) -> bool:
    inputs, classes = len(result), len(result.labels.unique())
    return inputs >= _WORTH_TRAINING * classes and not limits.too_few_to_train(inputs, classes)


def _harden(result: Result, call: Call) -> list[Step]:
    if not (_trains(result) and _enough_to_train(result) and result.fooled.any()):
        return []
    eps = None if transforms.alone(result) else radius_text(result.threat.eps)
    pace = result.cost.seconds / max(result.cost.passes, 1)
    needed = math.ceil(pace * _TRAINING_PASSES * len(result) / 60)
    minutes, out = needed if needed > _DEFAULT_MINUTES else None, call.folder("hardened")
    text = call.text("harden", READING | _HARDEN, eps=eps, minutes=minutes, out=out)
    purpose = "Train a copy against such changes, best with your training set as the data:"
    return [(purpose, "hardened = " * call.python + text)]


def _round_radius(result: Result, size: float) -> str:
    """A radius of one digit near this size, as it is typed."""
    levels = result.threat.levels(size)
    return f"{float(f'{size * levels:.1g}'):g}" + "/255" * (levels == 255)


def _one_radius(result: Result, call: Call) -> list[Step]:
    """After a curve, an audit that a threshold can be added to."""
    if not (_plain_norm(result) and result.median_size):
        return []
    text = call.text(eps=_round_radius(result, result.median_size / 2), out=call.folder("radius"))
    return [("Audit it at one size, here about half of the median:", text)]


def _smaller(result: Result, call: Call) -> list[Step]:
    if not (_plain_norm(result) and result.half_size):
        return []
    radii = ",".join(_round_radius(result, result.half_size / part) for part in (8, 4, 2))
    text = call.text(drop=["fail_under"], eps=radii, out=call.folder("smaller"))
    return [("Find the size of change that it does withstand:", text)]


def _stress(result: Result, call: Call) -> list[Step]:
    pictures = takes_changes(result.settings.get("shape", ())) and result.threat.kind != "values"
    if not pictures or result.settings["loading"].get("inputs") or result.rate is not None:
        return []
    text = call.text("stress", READING | _STRESS | {"limit", "seed"}, out=call.folder("stress"))
    return [("See how it copes with blur, fog and the like, with no attacker:", text)]
