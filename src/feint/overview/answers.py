"""The question that each kind of run answers, and its answer in a sentence or two."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from textwrap import shorten
from typing import Any, NamedTuple

from feint.corruptions.record import MIDDLE
from feint.corruptions.report import in_sentence, measure
from feint.corruptions.result import StressResult
from feint.defences.report import HardenRecord
from feint.errors import FeintError
from feint.evaluation.report import states
from feint.evaluation.result import Result
from feint.evaluation.storage import scan_from
from feint.evaluation.verify_language import stored_scan
from feint.overview.runs import Run
from feint.patches.report import PatchRecord
from feint.poisoning.report import DrillRecord, ScreenRecord
from feint.report.section import Section, Verdict
from feint.report.words import percent
from feint.runs.records import parse
from feint.stealth.language.result import LanguageScan
from feint.stealth.report import TONES
from feint.stealth.result import Scan
from feint.threats.transforms import CHANGES


class Question(NamedTuple):
    """As a row asks it; and what was found if its run fails, as a clause."""

    text: str
    failure: str = "one of its runs failed"


_FOOLED, _UNRELIABLE = "crafted changes fool it too often", "everyday changes fool it too often"
#: By name, in the order of the page.
QUESTIONS = {
    "audit": Question("Can a crafted change fool it?", _FOOLED),
    "proofs": Question("How much of that is proved?", _FOOLED),
    "change": Question("Can the worst everyday change fool it?", _UNRELIABLE),
    "stress": Question("Does it survive blur, fog or a tilted camera?", _UNRELIABLE),
    "scan": Question("Has a neuron been planted in it?", "it may have been tampered with"),
    "screen": Question("Is there poison in its training data?", "its training data looks poisoned"),
    "outsider": Question("Can someone without its weights fool it?", _FOOLED),
    "attack": Question("What does one published method do?", _FOOLED),
    "patch": Question("Can a sticker fool it?"),
    "poison drill": Question("Could bad training data hijack it?"),
    "stealth exposure": Question("Could one neuron hijack it?"),
    "stealth plant": Question("Was a planted neuron rehearsed?"),
    "stealth repair": Question("Was it repaired?", "a repair left an alarm standing"),
    "harden": Question("Was it hardened?", "hardening it failed"),
}
#: The questions that only a full search, with the model in hand, answers.
AUDITS = ("audit", "proofs", "change")
#: A table's threat names every column. A row has so many characters of it, and the details all.
_LONGEST_THREAT = 110
_A_COPY = "That copy is another model, which this page does not cover."


@dataclass(frozen=True)
class Answer:
    """What one run says to one of the `QUESTIONS`."""

    question: str
    run: Run
    verdict: Verdict
    text: str
    #: The share that held up, and the same as a clause for the page's first sentence.
    held: tuple[float, str] | None = None
    #: The run's own figures and settings, for the lower part of the page.
    details: Section | None = None

    @property
    def is_audit(self) -> bool:
        """Whether it comes from a full search that was allowed to change something."""
        found = self.run.result
        changes = isinstance(found, Result) and (found.threat.eps or found.transforms is not None)
        return self.question in AUDITS and bool(changes)


def answers_of(run: Run) -> Iterator[Answer]:
    """An audit answers a second question if its scan for tampering came to a decision."""
    if isinstance(run.result, Result):
        yield _audit(run, run.result)
        if (tampering := run.result.tampering) and tampering.scan.verdict != "inconclusive":
            yield _scan(run, tampering.scan)
    elif isinstance(run.result, StressResult):
        yield _stress(run, run.result)
    elif run.command == "stealth scan":
        scan = stored_scan(run.report) if run.language else scan_from(None, run.report)
        if TONES[scan.verdict] != run.verdict:
            raise ValueError(f"its findings make its verdict {scan.verdict}")
        yield _scan(run, scan)
    elif run.command == "poison screen":
        yield _screen(run, parse(ScreenRecord, run.report))
    elif run.command == "patch":
        yield _patch(run, parse(PatchRecord, run.report))
    elif run.command in _LINES:
        yield Answer(run.command, run, run.verdict, _LINES[run.command](run.report))
    else:
        raise FeintError(f"{run.path} holds a run of feint {run.command}, which is unknown here.")


def _capital(clause: str) -> str:
    return clause[0].upper() + clause[1:]


def _question(result: Result) -> str:
    if result.one_method:
        return "attack"
    if result.settings["knowledge"] != "white" or result.settings["method"]:
        return "outsider"
    return "change" if result.transforms is not None else "proofs" if result.proving else "audit"


def is_exact(result: Result) -> bool:
    """Whether nothing is left to prove: all that no attack was found on is proved."""
    return not result.cut_short and result.counts.robust.equal(result.counts.proved)


def _allowed(result: Result) -> str:
    """The threat, and whatever else narrows what the figure speaks for."""
    threats = [] if result.transforms is None else [result.transforms.describe()]
    if result.threat.eps or not threats:
        limit = result.threat.describe().partition("; values ")[0]
        threats.append(shorten(limit, _LONGEST_THREAT, placeholder=" and so on"))
    limits = [f"Allowed: {', then '.join(threats)}."] * result.radii_given
    if result.goal["task"] != "classify" or result.goal.get("target") is not None:
        limits.append(f"The attacker's goal: {result.goal['text']}.")
    elif result.goal.get("top_k", 1) > 1:
        limits.append(f"Any of its first {result.goal['top_k']} answers counts.")
    if held := (result.settings["loading"].get("inputs") or {}).get("held"):
        limits.append(f"Not changed: {', '.join(held)}.")
    return " ".join(limits)


def _robust(result: Result, question: str) -> tuple[str, tuple[float, str]]:
    """The audit's figure as a sentence, and as `Answer.held`."""
    counts, total, unit = result.counts, result.total, result.task.unit
    clean, robust, proved = (
        percent(int(column.sum()), total) for column in (counts.clean, counts.robust, counts.proved)
    )
    if not result.radii_given:
        median, threat = result.median_size, result.threat
        clause = "the search fooled under half of its right answers"
        if median is not None:
            size = f"{threat.size_text(median)} ({threat.name})"
            clause = f"a change of {size} overturns half of its answers"
        return f"{_capital(clause)}, on {total:,} {unit}.", (0.5, clause)
    stay = "stay right" if result.labelled else "keep their answer"
    against = "the worst everyday change" if question == "change" else "attack"
    exact = question in AUDITS and is_exact(result)
    most = "" if exact or not counts.robust.any() else "at most "
    clause = f"{most}{robust} of {total:,} {unit} {stay} under {against}"
    text = _capital(clause)
    text += f", against {clean} with no change." if result.labelled else "; there were no labels."
    if exact and counts.robust.any():
        text += " That is exact: each of them is proved."
    elif result.proving and counts.robust.any():
        text += f" {proved} are proved: no allowed change fools it there."
    return text, (result.robust_accuracy, clause)


def _required(fail_under: float | None) -> list[str]:
    return [] if fail_under is None else [f"Required: {fail_under:g}%."]


def _audit(run: Run, result: Result) -> Answer:
    question, held, said = _question(result), None, []
    verdict = replace(result, tampering=None).verdict  # an alarm has a row of its own
    if not (result.cut_short or result.constant):
        text, held = _robust(result, question)
        said.append(text)
    if verdict == "inconclusive":
        said += states.why_inconclusive(result)
    said += [_allowed(result), *_required(result.fail_under)]
    if question not in AUDITS:
        name = (result.settings["method"] or {"name": "one method"})["name"]
        said.append(f"Only {name} was tried, so this is not an audit.")
    text = " ".join(filter(None, said))
    return Answer(question, run, verdict, text, held, result.sections(brief=True)[0])


def _stress(run: Run, result: StressResult) -> Answer:
    weakest, total = result.weakest, len(result.strengths)
    lowest = percent(*(int(counts[:, MIDDLE].sum()) for counts in result.counts(weakest)))
    clause = f"{measure(result).lower()} is {lowest} at worst ({in_sentence(weakest)})"
    tried = total if total == len(CHANGES) else f"only {total} of the {len(CHANGES)}"
    clean = percent(int(result.clean.sum()), int(result.clean_total.sum()))
    said = [
        _capital(clause) + f", against {clean} with no change" * result.labelled + ".",
        f"Tried: {tried} changes at middle strength, on {len(result):,} pictures.",
        *result.doubts,
        *_required(result.fail_under),
    ]
    held, details = (result.lowest_accuracy, clause), result.sections(brief=True)[0]
    return Answer("stress", run, run.verdict, " ".join(said), held, details)


def _scan(run: Run, scan: Scan | LanguageScan) -> Answer:
    [section] = scan.sections(brief=True)
    text = section.verdict
    if scan.verdict == "clean" and isinstance(scan, Scan):
        text = f"None of its {scan.units:,} units looks planted, on {scan.inputs:,} inputs."
    if scan.verdict == "clean":
        text += " A plant can be made to evade a scan."
    return Answer("scan", run, section.tone, text, details=section)


def _screen(run: Run, screen: ScreenRecord) -> Answer:
    if screen.verdict != (
        "fail" if screen.alarms else "inconclusive" if screen.doubt else "measured"
    ):
        raise ValueError(f"its findings do not make its verdict {screen.verdict}")
    text = screen.doubt or (
        f"No alarm in {screen.inputs:,} inputs. Poison can be made to evade a screen."
    )
    if screen.alarms:
        text = f"Alarm: {screen.flagged:,} of {screen.inputs:,} inputs look poisoned."
    lines = [
        (alarm.kind.capitalize(), f"{len(alarm.indices):,} inputs: {alarm.evidence}")
        for alarm in screen.alarms
    ]
    details = Section("", screen.verdict, text, lines=[("Data", str(run.report["data"])), *lines])
    return Answer("screen", run, screen.verdict, text, details=details)


def _patch(run: Run, found: PatchRecord) -> Answer:
    works, by_chance = (percent(one.fooled, one.tried) for one in (found.patch, found.random))
    clause = f"a trained patch fools it {works} of the time"
    text = f"In simulation, {clause}, and a random one {by_chance}."
    text += " Its training was cut short." * (found.verdict == "inconclusive")
    return Answer("patch", run, run.verdict, text, (1 - found.patch.success, clause))


def _drill(report: dict[str, Any]) -> str:
    drill = parse(DrillRecord, report)
    lowest = min(one.accuracy for one in drill.runs)
    text = f"Trained on poison, a copy's accuracy was {lowest:.1%} at worst"
    text += f", against {drill.control_accuracy:.1%} without."
    backdoors = [one.success for one in drill.runs if one.success is not None]
    return (
        f"{text} A backdoor worked up to {max(backdoors):.0%} of the time." if backdoors else text
    )


def _exposure(report: dict[str, Any]) -> str:
    if not (shares := [layer["share"] for layer in report["layers"]]):
        return report["doubt"]
    what = "prompts" if report.get("language") else "inputs"
    return (
        f"Whoever can edit its weights could single out {max(shares):.0%} of {what}. Nearly all "
        "networks allow that, and it is no sign of tampering."
    )


def _repair(report: dict[str, Any]) -> str:
    if not report.get("language"):
        changed = f"changed {report['changed']:,} of {report['held_out']:,} held-out decisions"
        return f"A repaired copy {changed}. {_A_COPY}"
    actions = [one["action"] for one in report["treated"]]
    left = actions.count("left")
    return (
        f"A copy was repaired; alarms disarmed: {len(actions) - left:,}, left: {left:,}. {_A_COPY}"
    )


def _harden(report: dict[str, Any]) -> str:
    found = parse(HardenRecord, report)
    if found.verdict == "fail":
        return "Training a copy gained nothing, or cost it its accuracy."
    if not found.after or found.after["cut_short"]:
        return f"A copy was trained, and has no finished audit. {_A_COPY}"
    robust = f"{found.after['robust']['accuracy']:.1%}"
    doubt = ", with no gain that is certain" * (found.verdict == "inconclusive")
    return f"A copy was trained to a robust accuracy of at most {robust}{doubt}. {_A_COPY}"


#: The commands that get one line, from their `report.json`.
_LINES: dict[str, Callable[[dict[str, Any]], str]] = {
    "poison drill": _drill,
    "stealth exposure": _exposure,
    "stealth plant": lambda report: (
        f"As a drill, a neuron was planted in a copy, at layer {report['layer']}. {_A_COPY}"
    ),
    "stealth repair": _repair,
    "harden": _harden,
}
