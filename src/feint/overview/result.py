"""What several runs say about one model, for a person and as data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec import Struct

from feint.overview.answers import QUESTIONS, Answer
from feint.overview.gaps import Gap
from feint.overview.runs import Run
from feint.report import dates
from feint.report.envelope import stamped
from feint.report.reportable import Reportable
from feint.report.section import Section, Verdict
from feint.stealth.language.report import visible

_WORST_FIRST: tuple[Verdict, ...] = ("fail", "inconclusive", "measured", "pass")
_UNVERIFIED = "This page repeats what the runs say. It has not verified them: see feint verify."


class AnswerRecord(Struct):
    """One row of the page. `kind` names its question, and `run` is a folder."""

    kind: str
    question: str
    answer: str
    verdict: Verdict
    run: str


class RunRecord(Struct):
    """One run, and whether a fingerprint or only the model's name ties it to the others."""

    path: str
    command: str
    format: int
    date: str | None
    verdict: Verdict
    matched_by: Literal["fingerprint", "name"]


class ReviewRecord(Struct):
    """Several runs of one model. `audited` says that one of them is a full audit."""

    verdict: Verdict
    sentence: str
    model: str
    audited: bool
    verified: Literal[False]
    answers: list[AnswerRecord]
    untested: list[Gap]
    runs: list[RunRecord]


@dataclass(repr=False)
class Review(Reportable):
    """What several stored runs say about one model, and what they leave untested."""

    runs: list[Run]
    #: One or two for each run: its `question`, `text` and `verdict`.
    answers: list[Answer]
    #: Each has `what` was not tested, and the `command` that would test it, or None.
    untested: list[Gap]
    #: The runs that are tied to the others by the model's name alone.
    by_name: list[Run]

    def __repr__(self) -> str:
        return f"Review(runs={len(self.runs)}, verdict={self.verdict!r})"

    @property
    def audited(self) -> bool:
        """Whether there is a full audit; or for a language model, which has none, a scan."""
        if self.runs[0].language:
            return any(answer.question == "scan" for answer in self.answers)
        return any(answer.is_audit for answer in self.answers)

    @property
    def verdict(self) -> Verdict:
        """The worst of the runs' verdicts. Without a full audit it is never "pass"."""
        found = {one.verdict for one in (*self.runs, *self.answers)}  # type: ignore[attr-defined]
        found |= set() if self.audited else {"measured"}
        return next(verdict for verdict in _WORST_FIRST if verdict in found)

    @property
    def sentence(self) -> str:
        """The verdict and its reason."""
        deciding = [one for one in self.answers if one.verdict == self.verdict]
        if self.verdict == "fail":
            reasons = dict.fromkeys(QUESTIONS[one.question].failure for one in deciding)
            return f"Fail: {', and '.join(reasons)}."
        if self.verdict == "inconclusive":
            first = QUESTIONS[deciding[0].question].text
            more = f", and {len(deciding) - 1} more" * (len(deciding) > 1)
            return f"Inconclusive: the runs could not settle “{first}”{more}."
        if self.verdict == "pass":
            rest = ", though some things were not tested" * bool(self.untested)
            return f"Pass: the model passed every test that was run on it{rest}."
        figures = [one.held for one in deciding if one.held]
        if not self.audited:
            missing = "scan" if self.runs[0].language else "full audit"
            lowest = f", and {min(figures)[1]}" if figures else ""
            return f"Not signed off: these runs hold no {missing}{lowest}."
        if figures:
            return f"Measured, not passed: {min(figures)[1]}, and no threshold was set for that."
        return "Measured: no run failed, but some of them only measure, and cannot pass."

    def _context(self) -> str:
        said = [_UNVERIFIED]
        if self.by_name:
            folders = ", ".join(str(run.path) for run in self.by_name)
            said.append(f"Matched by the model's name only, with no fingerprint: {folders}.")
        return " ".join(said)

    def _overview(self) -> Section:
        rows = [
            [QUESTIONS[one.question].text, one.verdict.capitalize(), one.text, *_made(one.run)]
            for one in self.answers
        ]
        return Section(
            self.answers[0].run.model,
            self.verdict,
            self.sentence,
            context=self._context(),
            table=[["Question", "Verdict", "Answer", "Date", "Run"], *rows],
            row_tones=[one.verdict for one in self.answers],
        )

    def _gaps(self) -> Section:
        beyond = [gap.what.lower() for gap in self.untested if gap.command is None]
        larger = "larger changes than they allowed, or of " * (not self.runs[0].language)
        return Section(
            "Not tested",
            "measured",
            f"The runs say nothing of {larger}data unlike theirs."
            + f" Feint cannot test this model for {', or for '.join(beyond)}." * bool(beyond),
            commands=[(gap.what, gap.command) for gap in self.untested if gap.command],
        )

    def sections(self, brief: bool = False) -> list[Section]:
        details = [] if brief else [_details(one) for one in self.answers if one.details]
        return [*map(_printable, (self._overview(), self._gaps(), *details))]

    def record(self) -> dict[str, Any]:
        answers = [
            AnswerRecord(
                one.question, QUESTIONS[one.question].text, one.text, one.verdict, str(one.run.path)
            )
            for one in self.answers
        ]
        loose = {run.path for run in self.by_name}
        runs = [
            RunRecord(
                str(run.path),
                run.command,
                run.report["format"],
                run.report.get("date"),
                run.verdict,
                "name" if run.path in loose else "fingerprint",
            )
            for run in self.runs
        ]
        head = self.verdict, self.sentence, self.answers[0].run.model, self.audited
        return stamped("report", ReviewRecord(*head, False, answers, self.untested, runs))


def _made(run: Run) -> tuple[str, str]:
    return run.report.get("date", "")[:10] or "undated", str(run.path)


def _details(answer: Answer) -> Section:
    """A run's own figures and settings, without the advice that other runs may have followed."""
    run, own = answer.run, answer.details
    assert own is not None
    made = [
        ("Date", dates.shown(run.report.get("date"))),
        ("Command", run.report.get("repeat", "")),
    ]
    return Section(
        QUESTIONS[answer.question].text,
        answer.verdict,
        answer.text,
        figures=own.figures,
        lines=[*own.lines, *(line for line in made if line[1])],
        table=own.table,
        note=own.note,
        fold=f"Settings and details of {run.path}",
    )


def _printable(section: Section) -> Section:
    """The section with nothing in it that a terminal would obey, or that would hide other text."""

    def rows(table: Sequence[Sequence[str]]) -> Any:
        return [type(row)(map(visible, row)) for row in table]  # type: ignore[call-arg]

    texts: Any = {n: visible(getattr(section, n)) for n in ("title", "verdict", "context", "fold")}
    tables = {n: rows(getattr(section, n)) for n in ("figures", "lines", "table", "commands")}
    return replace(section, **texts, **tables)
