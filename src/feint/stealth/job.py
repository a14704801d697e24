"""What the stealth and poison commands share: how they start and finish."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from feint.data.classes import name_classes
from feint.data.shards import shuffled
from feint.data.source import Indices
from feint.loading import Inputs, open_inputs
from feint.options import LoadOptions, OutputOptions, SampleOptions
from feint.report.envelope import stamped
from feint.report.output import write_report
from feint.report.reportable import Reportable
from feint.report.section import Section
from feint.runs.fingerprints import digest
from feint.runs.folder import RunFolder
from feint.stealth.subject import Subject

T = TypeVar("T")
#: For each command, the advice after each verdict.
_ADVICE = {
    "stealth scan": {
        "fail": "Do not deploy it. Get a trusted copy, or run feint stealth repair.",
        "inconclusive": "Mend the cause, and scan again.",
        "pass": "Note the fingerprint. To be safe from a hidden plant too, repair it.",
    },
    "stealth exposure": {
        "measured": "Guard the weights, or narrow a PyTorch classifier with feint harden."
    },
    "stealth plant": {"measured": "See whether your own checks, and feint stealth scan, notice."},
    "stealth repair": {
        "measured": "Test the repaired model on your own data before you deploy it."
    },
}
_UNTESTED = ["Tampering that is spread over many units.", "Crafted inputs (feint audit)."]


@dataclass
class Finished(Reportable, Generic[T]):
    """What a job's Python function returns, and the report that its command shows."""

    value: T
    section: Section
    content: dict[str, Any]

    @property
    def verdict(self) -> str:
        return self.section.tone

    def sections(self, brief: bool = False) -> list[Section]:
        return [self.section]

    def record(self) -> dict[str, Any]:
        return self.content


@dataclass
class Job:
    """A model and its data in a seeded order, for as long as `start`'s block lasts."""

    inputs: Inputs
    subject: Subject
    sample: SampleOptions
    repeat: str

    @cached_property
    def classes(self) -> int:
        """How many outputs the model has."""
        with torch.no_grad():
            return self.subject.model.output(self.subject.sample[:1]).shape[1]

    @property
    def folder(self) -> RunFolder | None:
        return self.inputs.folder

    def names(self) -> Sequence[str] | None:
        """The classes' names. These commands need no labels, so the folders need not be classes."""
        known, source = self.inputs.loaded.classes, self.inputs.source
        whole = len(source.folders or ()) == self.classes and not known.names
        return name_classes(
            known, source if whole else replace(source, folders=None), self.classes
        )[0]

    def name(self, label: int) -> str:
        return names[label] if (names := self.names()) else str(label)

    def bounds(self) -> tuple[float, float]:
        """What the pictures show as black and white."""
        low, high = map(float, self.subject.sample.aminmax())
        return min(0.0, low), max(1.0, high)

    def order_without(self, rows: Sequence[int]) -> Indices:
        """The subject's order of inputs, without these positions."""
        return self.subject.order[~np.isin(self.subject.order, rows)]

    def without(self, rows: Sequence[int]) -> Subject:
        """The subject without these positions. Making one probes the model again."""
        return replace(self.subject, order=self.order_without(rows)) if rows else self.subject

    def answers(self, subject: Subject, module: nn.Module) -> Tensor:
        """The outputs of a module that is called like the user's own."""
        return torch.cat(list(subject.stream(replace(subject.shipped, module=module).output)))

    def finish(
        self, command: str, value: T, section: Section, content: dict[str, Any]
    ) -> Finished[T]:
        """Complete the report, and write it if there is a folder."""
        about = {"model": self.inputs.loaded.name, "data": self.inputs.source.name}
        section, sample = titled(command, section, about), self.subject.sample
        settings = self.sample.stored() | {"loading": self.inputs.loading}
        settings["sample"] = [len(self.subject), digest([sample])]
        content = stamped(
            command, {**about, "verdict": section.tone, "settings": settings, **content}
        )
        if self.folder is not None:
            write_report(self.folder, f"Feint {command}", [section], content, self.repeat)
        return Finished(value, section, content)


def titled(command: str, section: Section, about: Mapping[str, str]) -> Section:
    """The section with the names of the model and the data, and with what to do next."""
    return replace(
        section,
        lines=[*((key.capitalize(), text) for key, text in about.items()), *section.lines],
        advice=section.advice or _ADVICE.get(command, {}).get(section.tone, ""),
        untested=section.untested or _UNTESTED,
    )


@contextmanager
def start(
    given: Mapping[str, Any], writes: Sequence[str] = (), reads: Sequence[Any] = ()
) -> Iterator[Job]:
    """Open the model and the data that a function's arguments name. See `open_inputs`."""
    sample, load, output = SampleOptions.of(given), LoadOptions.of(given), OutputOptions.of(given)
    with open_inputs(
        given["model"], given["data"], load, sample.seed, output, writes=writes, reads=reads
    ) as inputs:
        order = shuffled(inputs.source, sample.limit, sample.seed)
        subject = Subject(inputs.model, inputs.source, order)
        inputs.identify(subject.sample)
        yield Job(inputs, subject, sample, given.get("repeat", ""))
