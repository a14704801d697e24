"""An audit's finished shards and the journals of the others, kept so that it can resume."""

from __future__ import annotations

from dataclasses import asdict
from itertools import count, takewhile

from safetensors.torch import save

from feint.engine.journal import Note
from feint.evaluation.accumulator import ShardResult
from feint.evaluation.dispatch import ShardStore
from feint.evaluation.result import Exhibit
from feint.evaluation.table_changes import Edits
from feint.models.model import Cost
from feint.runs.examples import label_file, save_label_examples
from feint.runs.folder import RunFolder
from feint.search.scheduler import SearchStats

#: The fields of a `ShardResult` that are stored as they are.
_PLAIN = ("columns", "fooled_by", "texts")


class Checkpoint(ShardStore[ShardResult]):
    """`mark` ties the files of examples to their run."""

    def __init__(self, folder: RunFolder, mark: str) -> None:
        super().__init__(folder)
        self._mark = mark

    def load(self, number: int, digest: str) -> ShardResult | None:
        """A shard that is finished already. Its examples are taken into the run."""
        if (kept := self._kept(f"shards/{number}", digest)) is None:
            return None
        for name in kept["names"]:
            self._folder.write(name, None)
        gallery = [Exhibit(*parts) for parts in kept["gallery"]]
        findings, cost = SearchStats(**kept["findings"]), Cost(**kept["cost"])
        plain = {name: kept[name] for name in _PLAIN}
        plain["edits"] = kept["edits"] and Edits(*kept["edits"])
        return ShardResult(examples={}, gallery=gallery, findings=findings, cost=cost, **plain)

    def save(self, number: int, digest: str, found: ShardResult) -> None:
        """Move the shard's examples to the folder, and if it is finished, keep the rest too."""
        files = dict(found.files)
        if found.examples:
            named = {str(index): example for index, example in found.examples.items()}
            marks = {"run": self._mark + digest}
            files[f"examples/shard-{number:05d}.safetensors"] = save(named, marks)
        if found.label_examples:
            files[label_file(number)] = save_label_examples(found.label_examples)
        for name, content in files.items():
            self._folder.write(name, content)
        found.examples, found.files, found.label_examples = {}, {}, {}
        if found.findings is not None:
            kept = {name: getattr(found, name) for name in _PLAIN}
            kept |= {"findings": asdict(found.findings), "cost": asdict(found.cost)}
            kept |= {"gallery": list(map(tuple, found.gallery)), "names": list(files)}
            kept["edits"] = found.edits and tuple(found.edits)
            self._keep(f"shards/{number}", kept | {"digest": digest})
            for file in self._folder.staged("journal").glob(f"{number}-*"):
                file.unlink()

    def _parts(self, number: int) -> list[str]:
        names = (f"journal/{number}-{at}" for at in count())
        return list(takewhile(self._folder.kept, names))

    def notes(self, number: int, digest: str) -> list[Note]:
        """The journal of a shard that was begun."""
        notes: list[Note] = []
        for part in filter(None, (self._kept(name, digest) for name in self._parts(number))):
            notes[part["after"] :] = part["notes"]
        return notes

    def note(self, number: int, digest: str, after: int, notes: list[Note]) -> None:
        """Add to a shard's journal, in place of any notes but the first `after`."""
        content = {"digest": digest, "after": after, "notes": notes}
        self._keep(f"journal/{number}-{len(self._parts(number))}", content)
