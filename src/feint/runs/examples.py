"""The examples in a run folder."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load, save
from torch import Tensor

from feint.errors import FeintError, explained

#: A shard's examples, its further ones for single labels, or one example in a file of its own.
EXAMPLE_FILE = re.compile(
    r"examples/((shard|(?P<labels>labels))-\d+\.safetensors|(?P<index>\d+)\.(png|wav|npy))"
)


def own_file(folder: Path, name: str) -> Path:
    """A plain file inside the folder. A link could lead anywhere, so none is followed."""
    file = folder / name
    if file.resolve() != folder.resolve() / name or not file.is_file():
        raise FeintError(f"{file} is missing, or is a link; restore the run's own file.")
    return file


def example_files(folder: Path) -> list[str]:
    names = (f"examples/{file.name}" for file in folder.glob("examples/*"))
    return sorted(filter(EXAMPLE_FILE.fullmatch, names))


def label_file(shard: int) -> str:
    return f"examples/labels-{shard:05d}.safetensors"


def save_label_examples(examples: Mapping[tuple[int, int], Tensor]) -> bytes:
    """The content of a `label_file`, from examples by position in the data and label."""
    return save({f"{index}/{label}": point for (index, label), point in examples.items()})


class StoredExamples(Mapping[int, Tensor]):
    """Examples that are read from a run folder when they are asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        #: By position in the data: the shard's file, and the example's own if it has one.
        self.files: dict[int, str] = {}
        self.singles: dict[int, str] = {}
        #: Tells each file from that of another run, later put in the same folder.
        self.marks: dict[str, dict[str, str] | None] = {}
        self._label_files: set[str] = set()
        self._last: tuple[object, dict[str, Tensor]] = None, {}

    @classmethod
    def found_in(cls, folder: Path, names: Iterable[str]) -> StoredExamples:
        """The examples among the files that a report lists."""
        examples = cls(folder)
        for name in filter(EXAMPLE_FILE.fullmatch, names):
            examples.add(name, own_file(folder, name))
        return examples

    def add(self, name: str, content: Path) -> None:
        """Index a file of examples that is at `content` now, and will be moved to `name`."""
        if (match := EXAMPLE_FILE.fullmatch(name)) and match["index"]:
            self.singles[int(match["index"])] = name
            return
        if match and match["labels"]:
            self._label_files.add(name)
            return
        with safe_open(content, framework="pt") as file:
            self.files.update(dict.fromkeys(map(int, file.keys()), name))
            self.marks[name] = file.metadata()

    def for_labels(self, shard: int) -> dict[tuple[int, int], Tensor]:
        """A shard's further examples, by position in the data and a label that each makes wrong."""
        if (name := label_file(shard)) not in self._label_files:
            return {}
        with explained(f"{self.folder / name} is damaged", "restore it"):
            stored = load(own_file(self.folder, name).read_bytes())
            keys = (key.split("/") for key in stored)
            return {(int(at), int(label)): stored[f"{at}/{label}"] for at, label in keys}

    def __getitem__(self, index: int) -> Tensor:
        path = self.folder / (name := self.files[int(index)])
        with explained(f"{path} is gone", "keep each run in its own folder"):
            now = path.stat()
            # Opening a shard reads its whole index, so the last one is kept, in memory.
            if self._last[0] != (state := (name, now.st_ino, now.st_mtime_ns)):
                with safe_open(path, framework="pt") as file:
                    if file.metadata() != self.marks[name]:
                        raise FeintError(f"{path} was replaced; keep each run in its own folder.")
                self._last = state, load(path.read_bytes())
        return self._last[1][str(int(index))].clone()

    def __contains__(self, index: object) -> bool:
        return hasattr(index, "__index__") and index.__index__() in self.files

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self.files))

    def __len__(self) -> int:
        return len(self.files)
