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

from filelock import FileLock, Timeout
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from feint.core.errors import FeintError, explained

FORMAT = 1
#: Every page of ours begins with this.
PAGE_MARK = '<meta name="generator" content="Feint">'
_STAGE = ".feint-partial"
_RUN_FILE = re.compile(
    r"report\.json|(inputs|examples)\.csv|triggers\.safetensors|model\.(pt2|onnx|safetensors)"
    r"|figure\.png|patch\.(png|npy|pdf)|examples/(shard-\d+\.safetensors|\d+\.(png|wav|npy))"
)


def _own_files(folder: Path) -> list[Path]:
    """The files here that Feint wrote, told by their content and not only by their name."""
    own = []
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if json.loads((folder / "report.json").read_bytes()).get("tool") == "feint":
            files = [*folder.glob("*"), *folder.glob("examples/*")]
            own += [f for f in files if _RUN_FILE.fullmatch(f.relative_to(folder).as_posix())]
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
    ) -> None:
        """`plans` are files that the run expects to write, and `inputs` files that it reads."""
        self._plans, self._inputs = plans, inputs
        self.path = Path(path).expanduser()
        self.examples = StoredExamples(self.path)
        self._overwrite = overwrite
        self._stage = self.path / _STAGE
        self._lock = FileLock(self._stage / "lock", timeout=0)
        self._written: list[str] = []
        self._existed = True

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return explained(f"--out {self.path} cannot be written", "choose a folder that can")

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
        return self

    def _check(self) -> None:
        if not self._overwrite and any(entry != self._stage for entry in self.path.iterdir()):
            raise FeintError(
                f"--out {self.path} is not empty; choose another folder, or add --overwrite to "
                "replace Feint's own files in it."
            )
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
        with self._writing():
            file = self._stage / name
            file.parent.mkdir(exist_ok=True)
            # A file name that is not valid UTF-8 reaches us with surrogates in it.
            file.write_bytes(
                content.encode(errors="replace") if isinstance(content, str) else content
            )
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
        try:
            if error is None:
                self._publish()
        finally:
            self._lock.release()
            shutil.rmtree(self._stage, ignore_errors=True)
            if error is not None and not self._existed:
                with contextlib.suppress(OSError):
                    self.path.rmdir()

    def _publish(self) -> None:
        with self._writing():
            self._refuse_others(self._written)
            for file in set(_own_files(self.path)):
                file.unlink()
            for name in dict.fromkeys(self._written):
                (self.path / name).parent.mkdir(exist_ok=True)
                (self._stage / name).replace(self.path / name)
