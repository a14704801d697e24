"""The folder that `--out` names: staged first, and never written over someone else's files."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

from filelock import FileLock, Timeout

from feint.errors import FeintError, explained
from feint.runs.examples import EXAMPLE_FILE, StoredExamples, example_files
from feint.runs.format import FORMAT, STAGE
from feint.runs.identity import Identity

#: The formats that this Feint reads.
FORMATS = range(1, FORMAT + 1)
CHECKPOINT = "checkpoint.safetensors"
#: In the staging folder: which run it belongs to, and the files already moved out of it.
_KEY, _PLACED = "key.json", "placed.json"
#: The files that make up a Hugging Face tokenizer. None of them is Python.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "chat_template.jinja"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
)
#: The files of a Hugging Face model's folder.
PRETRAINED_FILE = re.compile(
    r"(generation_)?config\.json|model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
    rf"|{'|'.join(map(re.escape, TOKENIZER_FILES))}"
)
#: No other file is ever replaced, whatever a report lists.
_RUN_FILE = re.compile(
    r"report\.(json|html)|(inputs|examples|suspects)\.csv|keep\.txt|figure\.png|patch\.(png|npy|pdf)"
    r"|(inputs|triggers|checkpoint)\.safetensors|model\.(pt2|onnx|safetensors)"
    rf"|{PRETRAINED_FILE.pattern}"
)


def newer_format(folder: Path, found: object) -> FeintError:
    return FeintError(
        f"{folder} holds a run in format {found}, and this Feint knows format {FORMAT}; upgrade it."
    )


def alike(one: Any, other: Any) -> bool:
    """Whether two parts of a key are equal, or for a probe's outputs, equal but for rounding."""
    if not all(isinstance(part, dict) and "outputs" in part for part in (one, other)):
        return bool(one == other)
    ours, theirs = one["outputs"], other["outputs"]
    room = one["rounding"] * max(map(abs, ours), default=0)
    close = (math.isclose(a, b, abs_tol=room) for a, b in zip(ours, theirs, strict=False))
    return len(ours) == len(theirs) and all(close)


def _key_part_name(part: str) -> str:
    """A part of a run's key, in the user's words."""
    words = dict.fromkeys(("weights", "code", "probe"), "model") | {"data": "set of data"}
    words |= {"files": "--png", "seconds": "--minutes", "loading": "way of reading the data"}
    return words.get(part, part.replace("_", "-"))


def _json(file: Path) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(file.read_bytes())


def _earlier_run(folder: Path) -> dict[str, Any]:
    """The content of the folder's report, if Feint wrote that."""
    report = _json(folder / "report.json")
    return report if isinstance(report, dict) and report.get("tool") == "feint" else {}


def _own_files(folder: Path) -> set[Path]:
    """The files here that Feint wrote, as a report or an unfinished run lists them."""
    report, placed = _earlier_run(folder), _json(folder / STAGE / _PLACED) or []
    listed = [*report.get("files", ()), *placed, *["report.json"] * bool(report)]
    names = [n for n in map(str, listed) if _RUN_FILE.fullmatch(n) or EXAMPLE_FILE.fullmatch(n)]
    return {folder / name for name in names if (folder / name).is_file()}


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
        self.path = Path(path).expanduser()
        self.examples = StoredExamples(self.path)
        self.overwrite, self._resumable = overwrite, resumable
        self._plans, self._inputs = plans, inputs
        #: Set it to put the files in place and yet keep the work for a later run to go on from.
        self.unfinished = False
        #: The content of the report that was here before.
        self.earlier: dict[str, Any] = {}
        #: The model that the run is about, for its report.
        self.identity: Identity | None = None
        self._stage = self.path / STAGE
        self._lock = FileLock(self._stage / "lock", timeout=0)
        self._written: dict[str, None] = {}
        self._key: Any = {}
        self._existed, self._has_progress = True, False

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        fix = "free some space and run it again, or choose another --out"
        return explained(f"--out {self.path} cannot be written", fix)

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
            if not self._resumable:
                self._begin_afresh()
        return self

    def _entries(self) -> set[Path]:
        return {*self.path.iterdir(), *self.path.glob("examples/*")} - {self._stage}

    def refusal(self, why: str = "") -> FeintError:
        return FeintError(
            f"--out {self.path} is not empty{why}; choose another folder, or add --overwrite to "
            "replace Feint's own files in it."
        )

    def _check(self) -> None:
        if not self.path.is_dir():
            raise FeintError(f"--out {self.path} is a file, not a folder; choose another --out.")
        self.earlier, ours = _earlier_run(self.path), _own_files(self.path)
        begun = _json(self._stage / _KEY)
        for stored in filter(None, (self.earlier, begun)):
            if stored.get("format") not in FORMATS:
                raise newer_format(self.path, stored.get("format"))
        if self._stage.is_symlink() or (self.path / "examples").is_symlink():
            raise FeintError(
                f"--out {self.path} holds a link where a run needs a folder; remove it."
            )
        # Whether a folder of our own holds this very run is known only once that has a key.
        others = self._entries() - ours - {self.path / "examples"}
        if not self.overwrite and (others if self._resumable else self._entries() or begun):
            raise self.refusal()
        if not any(name.startswith("model.") for name in self._plans):
            for file in sorted(ours):
                if re.match(r"(model|checkpoint)[.-]", file.name):
                    raise FeintError(f"{file} is a model, and would be lost; choose another --out.")
        resolved = {file.resolve() for file in ours}
        if used := next((file for file in self._inputs if file.resolve() in resolved), None):
            raise FeintError(
                f"{used} is an input of this run and would be replaced; choose another --out."
            )
        self._refuse_others(["report.json", "report.html", *self._plans])

    def _refuse_others(self, names: Sequence[str]) -> None:
        """Refuse to go on if a file that we need to write, or its folder, is someone else's."""
        ours, files = _own_files(self.path), [self.path / name for name in names]
        files += [parent for parent in {file.parent for file in files} if not parent.is_dir()]
        if clash := next((file for file in files if file not in ours and file.exists()), None):
            raise FeintError(f"{clash} was not written by Feint; move it, or choose another --out.")

    def resume(self, key: Mapping[str, Any]) -> bool:
        """Resume any stored run with this key, or else start anew. Returns whether it is done."""
        self._key = key = json.loads(json.dumps(key))
        stored = (_json(self._stage / _KEY) if self._has_progress else self.earlier) or {}
        before = stored.get("key") or {}
        differs = [name for name in {**key, **before} if not alike(key.get(name), before.get(name))]
        if self._has_progress and not differs:
            with self._writing():  # examples that were put in place belong to the work again
                placed = set(_json(self._stage / _PLACED) or ())
                if ours := placed.intersection(example_files(self.path)):
                    (self._stage / "examples").mkdir(exist_ok=True)
                    (self.path / "report.json").unlink(missing_ok=True)
                for name in ours:
                    if (self._stage / name).exists():  # it is an older run's, under the same name
                        (self.path / name).unlink()
                    else:
                        (self.path / name).replace(self._stage / name)
            return False
        if not self.overwrite and (self._has_progress or self._entries()):
            if "format" in differs and "version" in before:  # its shards follow other rules
                state = "an unfinished run" if self._has_progress else "a run"
                raise self.refusal(
                    f": it holds {state} of Feint {before['version']}, in format "
                    f"{stored['format']}, which only that Feint can go on with"
                )
            if differs or self.earlier.get("cut_short"):
                part = _key_part_name(differs[0]) if before and differs else ""
                raise self.refusal(part and f": it holds a different run, with another {part}")
            return True
        with self._writing():
            self._begin_afresh()
        return False

    def _begin_afresh(self) -> None:
        if not self.earlier:  # what an unfinished run put in place goes with it
            for file in _own_files(self.path):
                file.unlink()
        self._clear_stage()

    def _clear_stage(self) -> None:
        (self._stage / _KEY).unlink(missing_ok=True)
        self._has_progress = False
        for entry in set(self._stage.iterdir()) - {self._stage / "lock"}:
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()

    def _store(self, path: Path, content: bytes) -> None:
        """Write a file whole, or not at all."""
        draft = self._stage / "draft"
        draft.unlink(missing_ok=True)
        draft.write_bytes(content)
        path.parent.mkdir(exist_ok=True)
        draft.replace(path)

    def _note_placed(self, names: Sequence[str]) -> None:
        listed = {*(_json(self._stage / _PLACED) or ()), *names}
        self._store(self._stage / _PLACED, json.dumps(sorted(listed)).encode())

    def keep(self, name: str, content: bytes, shown: bool = False) -> None:
        """Store a checkpoint file: in the staging folder, or if `shown`, in the run folder."""
        with self._writing():
            if not self._has_progress:
                begun = {"format": FORMAT, "key": self._key}
                self._store(self._stage / _KEY, json.dumps(begun).encode())
                self._has_progress = True
            if shown and not (self.path / name).exists():
                self._note_placed([name])
            self._store((self.path if shown else self._stage) / name, content)

    def kept(self, name: str) -> Path | None:
        """The file that this run, or the one that it goes on from, kept under this name."""
        return path if self._has_progress and (path := self._stage / name).is_file() else None

    def discard(self) -> None:
        """Give up the work so far, which the same command could never finish."""
        self._has_progress = False

    def staged(self, name: str) -> Path:
        return self._stage / name

    def write(self, name: str, content: str | bytes | None) -> None:
        """Add a file to the run. With no content, it is one that was written before."""
        # A file name that is not valid UTF-8 reaches us with surrogates in it.
        data = content.encode(errors="replace") if isinstance(content, str) else content
        with self._writing():
            if data is not None:
                self._store(self._stage / name, data)
            if name.startswith("examples/"):
                self.examples.add(name, self._stage / name)
        self._written[name] = None

    def names(self) -> list[str]:
        """The files that have been added."""
        return sorted(self._written)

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
            with contextlib.suppress(OSError):
                if finished or not self._has_progress:
                    self._clear_stage()
                    shutil.rmtree(self._stage, ignore_errors=True)
                    if not self._existed:
                        self.path.rmdir()
            self._lock.release()

    def _publish(self) -> None:
        """The new report comes last, so that it never names a file that is not there yet."""
        with self._writing():
            self._refuse_others(list(self._written))
            old = _own_files(self.path)
            self._note_placed([file.relative_to(self.path).as_posix() for file in old])
            for file in sorted(old, key=lambda file: file.name != "report.json"):
                file.unlink()
            self._note_placed(self.names())
            for name in sorted(self._written, key=lambda name: name == "report.json"):
                (self.path / name).parent.mkdir(exist_ok=True)
                (self._stage / name).replace(self.path / name)
