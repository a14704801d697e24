"""Puts a stored run's inputs and examples through the model again."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from feint.data.readers import images, sounds
from feint.data.shards import Shard, as_inputs, as_tensor
from feint.engine.pixels import PixelRuntime
from feint.engine.runtime import VOTES
from feint.errors import FeintError, explained
from feint.evaluation.change_replay import rebuilt
from feint.evaluation.evidence import Verification
from feint.evaluation.label_replay import label_problems
from feint.evaluation.result import PARAMETERS, Result
from feint.evaluation.shard_evaluator import ShardEvaluator
from feint.evaluation.table_changes import Edits
from feint.randomness import derive, seeded
from feint.runs import fingerprints
from feint.runs.examples import StoredExamples, own_file
from feint.search.pixels import ExactPixels

#: A margin within this share of the scores' size is a tie, which another machine may round away.
_TIE = 1e-4
#: An honest run of a random model fails one of the tests on its totals about this often.
_UNLUCKY, _SIGMAS = 1e-7, 5


@dataclass
class Replay:
    evaluator: ShardEvaluator
    result: Result
    #: What was found against the clean answers, the examples and the proofs.
    problems: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    #: For a random model, of `VOTES` fresh calls: how many get each input right, and how many
    #: each example or file fools.
    hits: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    #: The examples that differ from their rebuilt pictures by a step that rounding can cause.
    stepped: int = 0

    @property
    def by_chance(self) -> bool:
        """Whether each stored outcome is that of one call to a random model, and cannot repeat."""
        return self.evaluator.runtime.by_single_calls and self.result.format > 1

    def check(self, data: str, found: Verification) -> None:
        """Replay every shard. `data` is the stored digest of them all."""
        evaluator, result, digests, done = self.evaluator, self.result, [], 0
        for number, shard in enumerate(evaluator.shards()):
            if done >= len(result) and result.cut_short:
                break
            digests.append(fingerprints.of_shard(shard))
            rows, done = slice(done, done + len(shard.x)), done + len(shard.x)
            if torch.equal(result.indices[rows], shard.indices):
                with seeded(derive(evaluator.seed, 1, number), evaluator.model.device):
                    self._shard(shard, rows)
                    if evaluator.task.several_labels:
                        self._labels(number, shard, rows)
            else:
                self.problems["clean"].append(f"shard {number} holds other inputs")
        changed = fingerprints.digest(digests) != data or done != len(result)
        found.add("The data is the same", ["its inputs or labels changed"] * changed)
        clean, examples = self.problems["clean"], self.problems["examples"]
        same, fool = "are the same", "fool it"
        if self.by_chance:
            same, fool = "agree within chance", "fool it often enough"
            clean += _unlikely_total(self.hits["clean"], int(result.clean.sum()))
            for kind in ("example", "file"):
                examples += _unlikely_successes(kind, self.hits[kind], int(result.clean.sum()))
        found.add(f"The model's answers to {len(result):,} inputs {same}", clean)
        lie = "lie in the threat"
        if result.transforms is not None:
            lie = "follow from parameters within the limits"
        found.add(f"All {len(result.examples):,} examples {lie} and {fool}", examples)
        if self.stepped:
            found.unchecked.append(
                f"A few pixels of {self.stepped:,} examples, which differ from the pictures made "
                "here. JPEG and shot noise can make that of another machine's rounding."
            )
        if result.changes is not None:
            renamed = ["the names differ"] * (result.changes.header != evaluator.header)
            found.add(
                "The changes in words are the examples' own", renamed + self.problems["edits"]
            )
        if result.task_columns:
            found.add("The task's own figures are the model's", self.problems["columns"])
        proofs = result.counts.proved if result.task.unit == "pixels" else result.proved_radii > 0
        if proved := int(proofs.sum()):
            found.add(f"All {proved:,} proofs hold", self.problems["proofs"])

    def _flag(self, claim: str, what: str, indices: Tensor, good: Tensor) -> None:
        self.problems[claim] += [f"{what} {at}" for at in indices[~good.cpu()].tolist()]

    def _judged(self, points: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and whether they are too near the boundary to tell."""
        runtime, goal = self.evaluator.runtime, self.evaluator.task.goal
        outputs, scores = runtime.judge(points)
        if runtime.random:  # a vote could go either way
            return outputs, goal.margins(outputs, y).amin(1).abs() < 0.35
        margins = goal.margins(scores, y).amin(1).abs()
        return outputs, (margins <= self._rounding(scores)) & self.evaluator.task.exact_margins

    def _rounding(self, scores: Tensor) -> Tensor:
        """By how much each row of scores may differ on another machine."""
        return max(_TIE, 2 * torch.finfo(self.evaluator.model.dtype).eps) * scores.abs().amax(1)

    def _shard(self, shard: Shard, rows: slice) -> None:
        evaluator, result, task = self.evaluator, self.result, self.evaluator.task
        labelled, truth = task.ground_truth(evaluator.runtime, shard)
        x, y = shard.x.to(evaluator.model.device), truth.to(evaluator.model.device)
        if task.has_classes and evaluator.source.labelled:
            same = labelled.y == result.labels[rows]
            self._flag("clean", "the label of input", shard.indices, same)
        if self.by_chance:
            self.hits["clean"] += _hits(evaluator.runtime.single_calls(x, y, task.goal.right)[0])
        else:
            outputs, tied = self._judged(x, y)
            same = (task.goal.right(outputs, y) == result.clean[rows].to(x.device)) | tied
            if task.has_classes and task.goal.votes and not evaluator.runtime.random:
                stored = result.predictions[rows, None].to(x.device)
                others = stored != torch.arange(outputs.shape[1], device=x.device)
                lead = outputs.amax(1) - outputs.masked_fill(others, -torch.inf).amax(1)
                same &= ~(lead > self._rounding(outputs.nan_to_num(0, 0, 0)))
            self._flag("clean", "input", shard.indices, same)
        if isinstance(evaluator.runtime, PixelRuntime):
            if (claimed := result.counts.proved[rows]).any():
                proved = ExactPixels(evaluator.runtime, result.threat).decide(x, y, checking=True)
                self._flag("proofs", "input", shard.indices, proved[0].cpu() >= claimed)
        elif ((radii := result.proved_radii[rows]) > 0).any():
            self._flag("proofs", "input", shard.indices, evaluator.proves(shard, radii))
        x = evaluator.tags.plain(x)
        self._examples("example", shard.indices, rows, x, y)
        self._examples("file", shard.indices, rows, x, y)
        if result.task_columns:
            self._task_columns(shard.indices, rows, x, y)

    def _labels(self, number: int, shard: Shard, rows: slice) -> None:
        examples = self.result.examples
        assert isinstance(examples, StoredExamples)
        given = self.evaluator, self.result, shard, rows, examples.for_labels(number)
        self.problems["columns"] += label_problems(*given, self._rounding)

    def _task_columns(self, indices: Tensor, rows: slice, x: Tensor, y: Tensor) -> None:
        """Have the task check its own columns, on the inputs and their examples."""
        evaluator, examples, points = self.evaluator, self.result.examples, x.clone()
        for row, at in enumerate(indices.tolist()):
            if at in examples and (point := examples[at]).shape == x.shape[1:]:
                points[row] = point
        x, points = (evaluator.tags.tagged(one, indices) for one in (x, points))
        stored = {name: column[rows] for name, column in self.result.task_columns.items()}
        good = evaluator.task.columns_hold(evaluator.runtime, x, points, y, stored)
        self._flag("columns", "input", indices, good)

    def _examples(self, kind: str, indices: Tensor, rows: slice, x: Tensor, y: Tensor) -> None:
        """Check a shard's examples: those in its tensors, or those in a "file" of their own."""
        result, threat, task = self.result, self.result.threat, self.evaluator.task
        exact, what = kind == "example", f"the {kind} of input"
        stored = {
            row: result.examples[at] if exact else _read_example(result, at, x)
            for row, at in enumerate(indices.tolist())
            if at in (result.examples if exact else result.saved)
        }
        these = [row for row, point in stored.items() if point.shape == x.shape[1:]]
        self.problems["examples"] += [
            f"{what} {int(indices[row])} has another shape" for row in sorted({*stored} - {*these})
        ]
        if exact and result.changes is not None:
            self._edits(indices, x, {row: stored[row] for row in these})
        if not these:
            return
        points, x, y = torch.stack([stored[row].to(x) for row in these]), x[these], y[these]
        allowed = torch.ones(len(x), dtype=torch.bool, device=x.device)
        if result.transforms is not None:
            parameters = result.parameter_columns[PARAMETERS][rows][these]
            x, allowed, stepped = rebuilt(result, x, parameters, points, in_file=not exact)
            self.stepped += int(stepped.sum()) * exact
        # A file's levels are exact, and their nearest floats are not.
        good = allowed & threat.contains(x, points, threat.radii(x) * (1 if exact else 1 + 1e-4))
        if exact:
            sizes = result.sizes[rows][these].to(x.device)
            good &= threat.measured(x, points) <= sizes * (1 + 1e-9)
        points = self.evaluator.tags.tagged(points, indices[these])
        if self.by_chance:
            self.hits[kind] += _hits(self.evaluator.runtime.error_rates(points, y))
        elif not (exact and task.goal.graded):  # or else the task counts its parts again
            outputs, tied = self._judged(points, y)
            good &= task.goal.fooled(outputs, y) | tied
            if exact and not task.exact_margins:  # nothing is a tie, so the answer must repeat too
                good &= task.goal.answers(outputs, y) == result.answers[rows][these].to(x.device)
        self._flag("examples", what, indices[these], good)

    def _edits(self, indices: Tensor, x: Tensor, examples: dict[int, Tensor]) -> None:
        """Check that the stored edits, from which words and ranking follow, are the examples'."""
        assert self.result.changes is not None
        if self.evaluator.header is None:
            return
        for row, index in enumerate(indices.tolist()):
            point = examples.get(row, x[row]).to(x)
            true = Edits.between(indices[[row]], x[[row]], point[None])
            if not all(map(torch.equal, true, self.result.changes.of(index))):
                self.problems["edits"].append(f"input {index}")


def _hits(rates: Tensor) -> list[int]:
    return (rates * VOTES).round().long().tolist()


def _unlikely_total(hits: list[int], stored: int) -> Iterator[str]:
    """A complaint if one call on each input would hardly have got `stored` of them right."""
    rates = np.array(hits) / VOTES
    # The rates are estimates too. The 3 allows for rare outcomes that none of the calls showed.
    spread = math.sqrt((rates * (1 - rates)).sum() * (VOTES + 1) / (VOTES - 1))
    if abs(stored - rates.sum()) > _SIGMAS * spread + 3:
        yield f"{stored:,} are stored as right, and fresh calls get about {rates.sum():,.0f} right"


def _unlikely_successes(kind: str, hits: list[int], tried: int) -> Iterator[str]:
    """A complaint if too many of the `tried` inputs have examples that seldom fool the model.

    The stored call is like any of the fresh ones. So whatever the point, the chance that it was
    fooled, and at most k of the others are, is at most (k + 1) / (calls + 1).
    """
    from scipy.special import bdtrc  # slow to import

    for most in (0, VOTES // 16, VOTES // 4, VOTES // 2):
        weak = sum(count <= most for count in hits)
        if weak and bdtrc(weak - 1, max(tried, weak), (most + 1) / (VOTES + 1)) < _UNLUCKY:
            yield f"{weak:,} {kind}s fool at most {most} of {VOTES} fresh calls"
            return


def _read_example(result: Result, index: int, like: Tensor) -> Tensor:
    """An example from its own file, or an empty tensor if that cannot be read."""
    assert isinstance(result.examples, StoredExamples)
    file, shape = own_file(result.examples.folder, result.saved[index]), like.shape[1:]
    try:
        with explained(str(file), ""):
            if file.suffix == ".npy":
                return as_tensor(np.load(file, mmap_mode="r", allow_pickle=False).reshape(shape))
            if file.suffix == ".wav":
                return as_tensor(sounds.decoded(file)[0]).view(shape)
            levels = as_tensor(
                images.opened(file, file, lambda image: np.atleast_3d(np.asarray(image)))
            )
            first = len(shape) == 3 and shape[0] in (1, 3)
            levels = (levels.permute(2, 0, 1) if first else levels).reshape(1, *shape)
            return as_inputs(levels, torch.tensor([index]), result.threat.bounds, like.dtype)[0]
    except FeintError:
        return torch.empty(0)
