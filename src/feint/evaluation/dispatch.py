"""Hands out the shards of any run, here or to workers, and keeps each one as it is finished."""

from __future__ import annotations

import io
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch

from feint.data.shards import Shard
from feint.engine.journal import Journal, Note
from feint.errors import FeintError, explained
from feint.runs import fingerprints
from feint.runs.folder import RunFolder

if TYPE_CHECKING:
    from feint.evaluation.workers import Workers

#: The result of one shard.
R = TypeVar("R")


class ShardStore(ABC, Generic[R]):
    """Each shard is kept with the digest of its inputs, and used again only for the same ones."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def _keep(self, name: str, content: Any) -> None:
        torch.save(content, file := io.BytesIO())
        self._folder.keep(name, file.getvalue())

    def _kept(self, name: str, digest: str) -> Any:
        if (file := self._folder.kept(name)) is None:
            return None
        with explained(f"The unfinished run in {self._folder.path} is damaged", "remove it"):
            content = torch.load(file, weights_only=True)
        if content["digest"] != digest and not self._folder.overwrite:
            raise self._folder.refusal(": it holds a different run, with other data")
        return content if content["digest"] == digest else None

    @abstractmethod
    def load(self, number: int, digest: str) -> R | None:
        """A shard that is finished already."""

    @abstractmethod
    def save(self, number: int, digest: str, found: R) -> None:
        """Keep a shard's result."""

    def notes(self, number: int, digest: str) -> list[Note] | None:
        """The journal of a shard that was begun; None if this kind of run keeps none."""
        return None

    def note(self, number: int, digest: str, after: int, notes: list[Note]) -> None:
        """Add to a shard's journal, in place of any notes but the first `after`."""
        raise NotImplementedError


def shard_results(
    stream: Iterable[Shard],
    evaluate: Callable[..., R],
    store: ShardStore[R] | None,
    workers: Workers | None,
    more: Callable[[int, Shard], tuple[Any, ...]] = lambda *_: (),
    trim: Callable[[R], None] = lambda _: None,
) -> Iterator[tuple[str, R, bool]]:
    """In order: each shard's digest, its result, and whether an earlier run had finished it.

    `evaluate`, or a worker's evaluator, gets a shard's number, the shard, `more` arguments and a
    journal. The first shard is finished here before any other begins. Each result is passed to
    `trim` and stored as soon as it arrives.
    """
    waiting: dict[int, str] = {}
    ready: dict[int, tuple[R, bool]] = {}

    def arrive(number: int, found: R) -> None:
        trim(found)
        if store:
            store.save(number, waiting[number], found)
        ready[number] = found, False

    def note(number: int, after: int, notes: list[Note]) -> None:
        if store and number in waiting:
            store.note(number, waiting[number], after, notes)

    def oldest() -> tuple[str, R, bool]:
        number = next(iter(waiting))
        while workers and number not in ready:
            workers.collect(arrive, note)
        return waiting.pop(number), *ready.pop(number)

    for number, shard in enumerate(stream):
        digest = waiting[number] = fingerprints.of_shard(shard) if store else ""
        if store and (kept := store.load(number, digest)):
            ready[number] = kept, True
        else:
            given: tuple[Any, ...] = number, shard, *more(number, shard)
            notes = store.notes(number, digest) if store else None
            if workers and number:
                workers.submit(*given, notes=notes)
            else:
                journal = None if notes is None else Journal(notes, partial(note, number))
                arrive(number, evaluate(*given, journal))
        if len(waiting) > (workers.ahead if workers and number else 0):
            yield oldest()
    while waiting:
        yield oldest()


@contextmanager
def discarding(folder: RunFolder | None, kind: type[FeintError]) -> Iterator[None]:
    """Bad data found late leaves nothing behind in a folder that holds an earlier run."""
    try:
        yield
    except kind:
        if folder is not None and folder.earlier and not folder.earlier.get("cut_short"):
            folder.discard()
        raise


def read_for(folder: RunFolder | None, stream: Iterator[Shard]) -> Iterator[Shard]:
    """The shards, with any error in reading them taken as bad data."""
    with discarding(folder, FeintError):
        yield from stream


def require_same_data(folder: RunFolder, stream: Iterator[Shard], stored: str) -> None:
    """Refuse a folder whose finished run has the `stored` digest, unless the data still has it."""
    if fingerprints.digest(map(fingerprints.of_shard, stream)) != stored:
        raise folder.refusal(": it holds a different run, with other data")


def ignore_interrupts(until: ExitStack) -> None:
    """Ignore Ctrl-C until the stack closes, once it could only lose what has been found."""
    if threading.current_thread() is threading.main_thread():
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        until.callback(signal.signal, signal.SIGINT, handler or signal.SIG_DFL)
