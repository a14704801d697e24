"""Stored runs, as far as a review needs them, and the check that they are about one model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feint.corruptions.result import StressResult
from feint.errors import FeintError, explained
from feint.evaluation.result import Result
from feint.evaluation.storage import StoredRun, read_report
from feint.report.envelope import Envelope
from feint.report.section import Verdict
from feint.runs.identity import Identity
from feint.runs.records import parse
from feint.stealth.language.report import visible
from feint.stealth.report import TONES
from feint.stored_runs import load_run

#: The commands whose folders are not about one model, and what to give in their place.
_REFUSED = {
    "demo": "the demo, which is about several models; give runs of your own model",
    "report": "a review; give the runs that it was made from",
}
#: How much of a digest is shown.
_DIGITS = 12


@dataclass(frozen=True)
class Run:
    """A run folder. All of its text may be a stranger's."""

    path: Path
    #: The content of `report.json`.
    report: dict[str, Any]
    result: Result | StressResult | StoredRun
    verdict: Verdict
    #: The model's name, as it was typed.
    model: str
    identity: Identity | None
    #: The model's digests, by the rule that made them, the most telling rule first.
    digests: dict[str, tuple[str, ...]]

    @property
    def command(self) -> str:
        return self.report["command"]

    @property
    def language(self) -> bool:
        return bool(self.report.get("language"))


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Inside the block, whatever goes wrong is put down to this folder, which the error names."""
    try:
        with explained(f"The run in {folder} is damaged", "restore it, or run it again"):
            yield
    except FeintError as error:
        named = re.search(rf"(^|\s){re.escape(str(folder))}[\s/\\]", str(error))
        raise FeintError(visible(str(error) if named else f"{folder}: {error}")) from error


def read_run(folder: Path) -> Run:
    """Open a run without its model. No code, path or link that it names is opened."""
    with reading(folder):
        report = read_report(folder)
        if why := _REFUSED.get(report["command"]):
            raise FeintError(f"{folder} holds {why}.")
        result, stored = load_run(folder), report["verdict"]
        verdict: Verdict = parse(Verdict, TONES.get(stored, stored), "verdict")  # type: ignore[arg-type]
        if not isinstance(result, StoredRun) and result.verdict != verdict:
            raise ValueError(f"its inputs make its verdict {result.verdict}, not {verdict}")
        model = parse(str, report.get("model") or report["settings"]["model"], "model")
        identity = parse(Envelope, report).identity or None
        return Run(folder, report, result, verdict, model, identity, _digests(report))


def _digests(report: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """Runs without an `identity` keep theirs in several places, or have none."""
    own = report.get("identity") or report.get("fingerprints") or report.get("key", {}).get("model")
    scan = (report.get("tampering") or {}).get("scan", report)
    found: dict[str, Any] = {}
    if own:
        found = {"model": (own["weights"], own["code"]), "code": ("", own["code"])}
        if report["command"] == "poison drill":  # it trains the model anew, often from no weights
            del found["model"]
    elif "digests" in report:
        found["model"] = report["digests"]["model"], ""
    if "fingerprint" in scan and scan["units"]:  # all models with no weights to read share one
        found[f"values in format {report['format']}"] = (scan["fingerprint"],)
    return parse(dict[str, tuple[str, ...]], found, "fingerprints")


def _alike(one: Run, other: Run) -> bool:
    """Whether fingerprints show that two runs are about one model. Two models are refused."""
    rule = next((rule for rule in one.digests if rule in other.digests), None)
    if one.language != other.language:
        why = "only one is a language model"
    elif rule is None or one.digests[rule] == other.digests[rule]:
        return rule is not None
    elif (weights := one.digests[rule][0]) == (others := other.digests[rule][0]):
        why = "their code or graph differs"
    else:
        why = f"the weights' fingerprints begin {weights[:_DIGITS]} and {others[:_DIGITS]}"
    advice = "review each model on its own"
    if one.report["format"] != other.report["format"]:
        advice += ", or repeat the run of format 1, where an estimator had another fingerprint"
    raise FeintError(
        visible(f"{one.path} and {other.path} are runs of different models ({why}); {advice}.")
    )


def matched_by_name(runs: Sequence[Run]) -> list[Run]:
    """The runs that no fingerprint ties to the others. Runs of different models are refused."""
    tied = {one.path: {one.path} for one in runs}
    for at, one in enumerate(runs):
        for other in runs[:at]:
            if _alike(other, one):
                joined = tied[one.path] | tied[other.path]
                tied |= dict.fromkeys(joined, joined)
    main = tied[max(runs, key=lambda run: (len(tied[run.path]), len(run.digests))).path]
    names = {run.model for run in runs if run.path in main}
    loose = [run for run in runs if run.path not in main]
    for run in loose:
        if run.model not in names:
            raise FeintError(
                visible(
                    f"{run.path} names the model {run.model}, not {min(names)}, and has no "
                    "fingerprint to show that they are one; repeat that run, or leave it out."
                )
            )
    return loose
