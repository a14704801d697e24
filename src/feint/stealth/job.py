"""What the stealth and poison commands share: their options, and how they start and finish."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from feint import parsing
from feint.data.classes import name_classes
from feint.data.shards import shuffled
from feint.evaluation.report import record
from feint.loading import LoadOptions, Opened
from feint.report.output import Outcome, write_report
from feint.report.section import Section
from feint.runs.fingerprints import digest
from feint.runs.folder import RunFolder
from feint.stealth.subject import Subject

_ADVICE = {
    ("stealth scan", "fail"): "Do not deploy it. Get a trusted copy, or run feint stealth repair.",
    ("stealth scan", "inconclusive"): "Mend the cause, and scan again.",
    (
        "stealth scan",
        "pass",
    ): "Note the fingerprint. To be safe from a hidden plant too, repair it.",
    ("stealth exposure", "measured"): "Guard the weights, or narrow the model with feint harden.",
    ("stealth plant", "measured"): "See whether your own checks, and feint stealth scan, notice.",
    (
        "stealth repair",
        "measured",
    ): "Test the repaired model on your own data before you deploy it.",
}
_UNTESTED = ["Tampering that is spread over many units.", "Crafted inputs (feint audit)."]


@dataclass(frozen=True)
class Request:
    """The options that they all take."""

    inputs: LoadOptions
    limit: int | None
    seed: int
    out: Path | None
    overwrite: bool

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Request:
        """From the values of a command's options, by name."""
        inputs = {name: given[name] for name in LoadOptions.__dataclass_fields__ if name in given}
        rest = given.get("limit"), given["seed"], given["out"], given["overwrite"]
        return cls(LoadOptions(**inputs), *rest)


@dataclass
class Job:
    opened: Opened
    subject: Subject
    folder: RunFolder | None
    classes: int
    settings: dict[str, Any]

    def names(self) -> Sequence[str] | None:
        """The classes' names. These commands need no labels, so the folders need not be classes."""
        known, source = self.opened.loaded.classes, self.opened.source
        whole = len(source.folders or ()) == self.classes and not known.names
        return name_classes(
            known, source if whole else replace(source, folders=None), self.classes
        )[0]

    def name(self, label: int) -> str:
        return names[label] if (names := self.names()) else str(label)

    def bounds(self) -> tuple[float, float]:
        """What the pictures show as black and white."""
        return min(0.0, float(self.subject.sample.min())), max(
            1.0, float(self.subject.sample.max())
        )

    def answers(self, subject: Subject, module: nn.Module) -> Tensor:
        return torch.cat(list(subject.stream(subject.using(module).output)))

    def finish(self, command: str, section: Section, content: dict[str, Any]) -> Outcome:
        about = {"model": self.opened.loaded.name, "data": self.opened.source.name}
        section.lines[:0] = [(key.capitalize(), text) for key, text in about.items()]
        section.advice = section.advice or _ADVICE.get((command, section.tone), "")
        section.untested = section.untested or _UNTESTED
        stamped = record.stamped(
            command, {**about, "verdict": section.tone, "settings": self.settings, **content}
        )
        if self.folder is not None:
            write_report(self.folder, f"Feint {command}", [section], stamped)
        return Outcome(section.tone, [section], stamped)


@contextmanager
def start(request: Request, plans: Sequence[str] = (), *also: Any) -> Iterator[Job]:
    limit = request.limit if request.limit is None else parsing.whole("--limit", request.limit, 1)
    with ExitStack() as stack:
        folder = stack.enter_context(
            request.inputs.folder(request.out, request.overwrite, plans, *also)
        )
        opened = request.inputs.open(stack, request.seed)
        model = opened.borrowed(stack, request.seed)
        subject = Subject(model, opened.source, shuffled(opened.source, limit, request.seed))
        with torch.no_grad():
            classes = subject.model.output(subject.sample[:1]).shape[1]
        yield Job(
            opened,
            subject,
            folder,
            classes,
            {
                "limit": limit,
                "seed": request.seed,
                "loading": request.inputs.record(),
                "sample": [len(subject), digest([subject.sample])],
            },
        )
