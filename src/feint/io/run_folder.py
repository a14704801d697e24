"""The folder that `--out` names: written aside first, and never over someone else's files."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

from filelock import FileLock, Timeout
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from feint.core.errors import FeintError, explained

FORMAT = 1
#: Every page of ours begins with this.
PAGE_MARK = '<meta name="generator" content="Feint">'
_STAGE, _KEY, CHECKPOINT = ".feint-partial", "key.json", "checkpoint.safetensors"
_RUN_FILE = re.compile(
    r"report\.json|(inputs|examples)\.csv|triggers\.safetensors|model\.(pt2|onnx|safetensors)"
    r"|(suspects|keep)\.(csv|txt)|checkpoint\.safetensors|figure\.png|patch\.(png|npy|pdf)|examples/(shard-\d+\.safetensors|\d+\.(png|wav|npy))"
)


def newer_format(folder: Path, found: object) -> FeintError:
    return FeintError(
        f"{folder} holds a run in format {found}, and this Feint knows format {FORMAT}; upgrade it."
    )


def _earlier_run(folder: Path) -> dict[str, Any]:
    """The content of the folder's report, if Feint wrote that."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if (report := json.loads((folder / "report.json").read_bytes())).get("tool") == "feint":
            return report
    return {}


def _own_files(folder: Path) -> list[Path]:
    """The files here that Feint wrote, told by their content and not only by their name."""
    own = []
    files = [*folder.glob("*"), *folder.glob("examples/*")]
    ours = [file for file in files if _RUN_FILE.fullmatch(file.relative_to(folder).as_posix())]
    if _earlier_run(folder):
        own += ours
    elif (folder / _STAGE / _KEY).exists():  # an unfinished run knows what it has put in place
        staged = (file for file in ours if (folder / _STAGE / file.relative_to(folder)).exists())
        own += [*staged, *folder.glob(CHECKPOINT)]
    with contextlib.suppress(OSError), (folder / "report.html").open("rb") as page:
        own += [folder / "report.html"] * (PAGE_MARK.encode() in page.read(512))
    return own


class StoredExamples(Mapping[int, Tensor]):
    """Examples that are read from a run folder when they are asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self.files: dict[int, str] = {}
        #: Tells this run's files from those of a later run in the same folder.
        self.mark = {"run": uuid.uuid4().hex}

    def __getitem__(self, index: int) -> Tensor:
        path = self._folder / self.files[int(index)]
        with explained(f"{path} is gone", "keep each run in its own folder"):
            file = safe_open(path, framework="pt")
        with file:
            if file.metadata() != self.mark:
                raise FeintError(f"{path} was replaced; keep each run in its own folder.")
            return file.get_tensor(str(int(index))).clone()

    def __iter__(self) -> Iterator[int]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


class RunFolder:
    """Collects a run's files, and puts them in place if the `with` block ends without an error."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        overwrite: bool,
        plans: Sequence[str] = (),
        inputs: Sequence[Path] = (),
        resumable: bool = False,
    ) -> None:
        """`plans` are files that the run expects to write, and `inputs` files that it reads."""
        self._plans, self._inputs, self._resumable = plans, inputs, resumable
        self._earlier: dict[str, Any] = {}
        #: Whether the stage holds work that a later run can go on from, and whether this one is.
        self._has_progress, self.unfinished = False, False
        self.path = Path(path).expanduser()
        self.examples = StoredExamples(self.path)
        self._overwrite = overwrite
        self._stage = self.path / _STAGE
        self._lock = FileLock(self._stage / "lock", timeout=0)
        self._written: list[str] = []
        self._existed = True

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return explained(
            f"--out {self.path} cannot be written",
            "free some space or choose another folder, and run it again",
        )

    def __enter__(self) -> RunFolder:
        with self._writing():
            self._existed = self.path.exists()
            if self._existed:
                self._check()
            self._stage.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise FeintError(
                    f"Another run is writing to {self.path}; wait, or choose another --out."
                ) from None
            self._has_progress = (self._stage / _KEY).exists()
            if self._has_progress and not self._resumable:
                try:
                    self.resume({})
                except FeintError:
                    self._lock.release()
                    raise
        return self

    def resume(self, key: Mapping[str, Any]) -> bool:
        """Say which run this is. Returns whether the folder holds that run, finished."""
        key, stored = json.loads(json.dumps(key)), self._stage / _KEY
        with self._writing():
            before = (
                json.loads(stored.read_bytes()) if stored.exists() else self._earlier.get("key")
            )
            if not self._overwrite and (stored.exists() or self._entries()):
                if before != key:
                    differs = [name for name in key if (before or {}).get(name) != key[name]]
                    why = f", with another {differs[0]}" if before and differs else ""
                    raise self._not_empty(f"is not empty: it holds a different run{why}")
                if not stored.exists():
                    return True
            elif stored.exists():
                for entry in set(self._stage.iterdir()) - {Path(self._lock.lock_file)}:
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
                self._has_progress = False
        self._key = key
        return False

    def keep(self, name: str, content: bytes, shown: bool = False) -> None:
        """Store work for a later run to go on from; if `shown`, also where the user looks."""
        with self._writing():
            if not self._has_progress:
                self._store(self._stage / _KEY, json.dumps(self._key).encode())
                self._has_progress = True
            self._store((self.path if shown else self._stage) / name, content)

    def kept(self, name: str) -> Path | None:
        """The file that this run, or the one that it goes on from, kept under this name."""
        return path if (path := self._stage / name).exists() and self._has_progress else None

    def _store(self, path: Path, content: bytes) -> None:
        """Write a file whole, or not at all."""
        (draft := self._stage / "draft").write_bytes(content)
        path.parent.mkdir(exist_ok=True)
        draft.replace(path)

    def _entries(self) -> set[Path]:
        return {
            f for f in (*self.path.iterdir(), *self.path.glob("examples/*")) if f != self._stage
        }

    def _not_empty(self, holds: str) -> FeintError:
        return FeintError(
            f"--out {self.path} {holds}; choose another folder, or add --overwrite to replace "
            "Feint's own files in it."
        )

    def _check(self) -> None:
        self._earlier = _earlier_run(self.path)
        if (stored := self._earlier.get("format", FORMAT)) != FORMAT:
            raise newer_format(self.path, stored)
        # Whether a folder of our own holds this very run is known only once that has a key.
        ours_only = self._entries() <= {*_own_files(self.path), self.path / "examples"}
        if not self._overwrite and self._entries() and not (self._resumable and ours_only):
            raise self._not_empty("is not empty")
        ours = {file.resolve() for file in _own_files(self.path)}
        if used := next((file for file in self._inputs if file.resolve() in ours), None):
            raise FeintError(
                f"{used} is an input of this run and would be replaced; choose another --out."
            )
        self._refuse_others(["report.json", "report.html", *self._plans])

    def _refuse_others(self, names: list[str]) -> None:
        """Refuse to go on if a file that we need to write, or its folder, is someone else's."""
        ours, files = _own_files(self.path), [self.path / name for name in names]
        files += [file.parent for file in files if not file.parent.is_dir()]
        if clash := next((file for file in files if file.exists() and file not in ours), None):
            raise FeintError(f"{clash} was not written by Feint; move it, or choose another --out.")

    def write(self, name: str, content: str | bytes) -> None:
        """Add a file to the run."""
        # A file name that is not valid UTF-8 reaches us with surrogates in it.
        data = content.encode(errors="replace") if isinstance(content, str) else content
        with self._writing():
            self._store(self._stage / name, data)
        self._written.append(name)

    def write_examples(self, shard: int, examples: Mapping[int, Tensor]) -> None:
        """Add one shard's examples, each under its input's position in the data."""
        name = f"examples/shard-{shard:05d}.safetensors"
        self.write(
            name,
            save({str(index): example for index, example in examples.items()}, self.examples.mark),
        )
        self.examples.files.update(dict.fromkeys(examples, name))

    def staged_examples(self) -> Iterator[dict[str, Tensor]]:
        """Each shard's examples, before the run has been put in place."""
        return (
            load_file(self._stage / name) for name in dict.fromkeys(self.examples.files.values())
        )

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        finished = False
        try:
            if error is None and self._written:
                self._publish()
                finished = not self.unfinished
        finally:
            if finished or not self._has_progress:
                (self._stage / _KEY).unlink(missing_ok=True)
                shutil.rmtree(self._stage, ignore_errors=True)
                if not self._existed:
                    with contextlib.suppress(OSError):
                        self.path.rmdir()
            self._lock.release()

    def _publish(self) -> None:
        with self._writing():
            self._refuse_others(self._written)
            # The report comes last, so that it never names a file that is not there yet.
            old = set(_own_files(self.path))
            for file in sorted(old, key=lambda file: file.name == "report.json"):
                file.unlink()
            for name in sorted(set(self._written), key=lambda name: name == "report.json"):
                (self.path / name).parent.mkdir(exist_ok=True)
                if self._has_progress:  # the stage stays whole, should this be cut short
                    shutil.copyfile(self._stage / name, self._stage / "draft")
                (self._stage / ("draft" if self._has_progress else name)).replace(self.path / name)
