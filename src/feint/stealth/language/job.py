"""What the commands for language models share: how they start and finish."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from feint.errors import FeintError
from feint.options import TOKENS, OutputOptions, SampleOptions, TextOptions
from feint.randomness import derive, seeded
from feint.report.envelope import stamped
from feint.report.output import write_report
from feint.report.section import Section
from feint.runs.fingerprints import digest
from feint.runs.folder import RunFolder
from feint.runs.identity import Identity
from feint.stealth.job import Finished, titled
from feint.stealth.language.checkpoint import Checkpoint, open_checkpoint
from feint.stealth.language.layout import Layout, layout_of
from feint.stealth.language.report import UNTESTED, visible
from feint.stealth.language.running import LanguageModel, running
from feint.stealth.language.text import Texts, read_text

T = TypeVar("T")


@dataclass
class LanguageJob:
    """A checkpoint and its text, for as long as `start`'s block lasts."""

    checkpoint: Checkpoint
    layout: Layout
    #: None if no data was given.
    texts: Texts | None
    #: The most tokens to run the model on.
    tokens: int
    seed: int
    folder: RunFolder | None
    #: The command's arguments.
    given: Mapping[str, Any]
    _stack: ExitStack

    @property
    def in_memory(self) -> nn.Module | None:
        """The user's own module, if they gave one. It must be left as it was."""
        return self.given["model"] if isinstance(self.given["model"], nn.Module) else None

    @cached_property
    def model(self) -> LanguageModel:
        """The model that can be run. It is built, and transformers imported, on first use."""
        chosen = self.given.get("tokenizer"), self.given.get("device")
        opened = running(self.checkpoint, self.layout, self.in_memory, *chosen)
        return self._stack.enter_context(opened)

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the checkpoint's settings and tensors."""
        checkpoint = self.checkpoint
        settings = {k: v for k, v in checkpoint.config.items() if k != "transformers_version"}
        tensors = (part for n in sorted(checkpoint.shapes) for part in (n, checkpoint.tensor(n)))
        return digest(chain([json.dumps(settings, sort_keys=True, default=str)], tensors))

    @property
    def _about(self) -> dict[str, Any]:
        return {"model": self.checkpoint.name, "data": self.texts and self.texts.name}

    def completed(self, command: str, section: Section) -> Section:
        return completed(command, section, self._about)

    def finish(
        self, command: str, value: T, section: Section, content: Mapping[str, Any]
    ) -> Finished[T]:
        """Complete the report, and write it if there is a folder."""
        settings = TextOptions.of(self.given).stored() | {"seed": self.seed}
        section = self.completed(command, section)
        head = {**self._about, "verdict": section.tone, "settings": settings}
        record = stamped(command, {**head, **content, "language": True})
        if self.folder is not None:
            self.folder.identity = Identity(self.fingerprint, "", "", "network", "text", [])
            repeat = self.given.get("repeat", "")
            write_report(self.folder, f"Feint {command}", [section], record, repeat)
        return Finished(value, section, record)


def completed(command: str, section: Section, about: Mapping[str, Any]) -> Section:
    """The section with the names of the model and any text, fit for a terminal."""
    names = {key: about[key] for key in ("model", "data") if about[key] is not None}
    section = titled(command, replace(section, untested=section.untested or UNTESTED), names)
    return replace(
        section,
        verdict=visible(section.verdict),
        lines=[(visible(heading), visible(text)) for heading, text in section.lines],
        table=[[*map(visible, row)] for row in section.table],
    )


@contextmanager
def start(
    given: Mapping[str, Any],
    writes: Sequence[str] = (),
    reads: Sequence[Any] = (),
    tokens: int = TOKENS,
) -> Iterator[LanguageJob]:
    """Open the model and any text. Inside the block, gradients work and the generators are seeded.

    The run folder, if one is wanted, is claimed first for the files in `writes`. It never replaces
    the model, the data, or what else the job `reads`. `tokens` is the command's default.
    """
    text, output = TextOptions.of(given), OutputOptions.of(given)
    seed, tokens, data = SampleOptions.of(given).seed, text.tokens or tokens, given.get("data")
    with ExitStack() as stack:
        folder = None
        if output.out is not None:
            files = _files([given["model"], data, *reads])
            folder = stack.enter_context(RunFolder(output.out, output.overwrite, writes, files))
        texts = None
        if data is not None:  # before a download that a mistake here would waste
            texts = read_text(data, text.column, given.get("label"), tokens, seed)
        checkpoint = open_checkpoint(given["model"])
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(seeded(derive(seed)))
        layout = layout_of(checkpoint)
        yield LanguageJob(checkpoint, layout, texts, tokens, seed, folder, given, stack)


def refuse_without_text(given: Mapping[str, Any]) -> None:
    """Refuse the options that say how to read or run text, if there is none."""
    if given.get("data") is None:
        for name in (*TextOptions.specs(), "label", "device"):
            if given.get(name) is not None and (name, str(given[name])) != ("device", "cpu"):
                raise FeintError(
                    f"--{name} applies only with text; give a file of it, or leave that out."
                )


def _files(named: Sequence[Any]) -> list[Path]:
    """The files among these, and those in any folder among them."""
    names = [os.fspath(one) for one in named if isinstance(one, str | os.PathLike)]
    paths = [Path(name.removeprefix("hf:")).expanduser() for name in names]
    return [file for path in paths for file in (path.iterdir() if path.is_dir() else [path])]
