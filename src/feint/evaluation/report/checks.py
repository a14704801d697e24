"""What an audit checked of itself, and what it did not test."""

from __future__ import annotations

from typing import TYPE_CHECKING

from feint.evaluation.report import transforms
from feint.evaluation.report.advice import plain_classifier
from feint.report.section import Section

if TYPE_CHECKING:
    from feint.evaluation.result import Result

_CHECKS = {
    "unbounded_failed": "With no limit on the change, the search succeeds",
    "flat": "The scores move when the input does",
    "still_falling": "Inputs had stopped falling by the end",
    "masked": "Random search does no better than gradients",
    "copy_strayed": "The quicker copy agrees with the model",
}
_ANSWERED = {
    "masked": "so survivors got a long random search",
    "copy_strayed": "so the model itself was searched",
}


def section(result: Result) -> Section:
    """The self-checks of the search, such as those for gradient masking."""
    search, table = result.search, [["Check", "Outcome"]]
    descends = result.task.full_search and not transforms.alone(result)
    for key, claim in _CHECKS.items():
        if descends or key in ("flat", "still_falling"):
            failed = f"no, in {search['checks'][key]:,} of {search['shards']:,} shards"
            outcome = ", ".join(filter(None, (failed, _ANSWERED.get(key))))
            table.append([claim, outcome if search["checks"][key] else "no sign otherwise"])
    if blind := search.get("blind"):
        outcome = "no" if search["unsettled_by"].keys() & {"blind", "jumps", "closed"} else "yes"
        table.append([f"Gradients show what it does, despite {', '.join(blind)}", outcome])
    fooled_by = ", ".join(f"{name} {count:,}" for name, count in search["fooled_by"].items())
    lines = [
        ("Searched on", search["ran_on"]),
        ("Gradients", "none are needed" if transforms.alone(result) else search["gradients"]),
        ("Fooled by", fooled_by or "nothing"),
    ]
    verdict = " ".join(result.doubts) or "No check gives a reason to doubt the search."
    return Section(
        "Self-checks",
        "inconclusive" if result.verdict == "inconclusive" else "measured",
        verdict,
        lines=lines,
        table=table,
        fold="Each check",
    )


def untested(result: Result) -> list[str]:
    """The risks that this audit says nothing about."""
    settings = result.settings
    pictures = result.rate is None and result.changes is None
    kinds = "other norms" + ", patches, rotation, new light" * pictures
    no_units = result.tampering is not None and not result.tampering.scan.units
    readable = plain_classifier(result) and not no_units
    gaps = {
        f"Larger changes, or other kinds: {kinds}.": result.transforms is None,
        **dict.fromkeys(transforms.untested(result), True),
        "Any attack but this one method.": result.one_method,
        "An attacker who has the model's weights.": settings["knowledge"] != "white",
        "Wrong answers other than the target.": result.goal.get("target") is not None,
        "Changes to the inputs that were held.": (settings["loading"].get("inputs") or {}).get(
            "held"
        ),
        "Changes outside the mask.": result.threat.mask is not None,
        f"The inputs beyond this sample of {len(result):,}.": settings["limit"] is not None,
        "Whether the answers are right, as there were no labels.": not result.labelled,
        f"A planted neuron{' (feint stealth scan)' * readable}.": result.tampering is None
        or result.tampering.scan.doubt is not None,
        f"Poison in the training data{' (feint poison screen)' * readable}.": True,
    }
    return [gap for gap, applies in gaps.items() if applies]
