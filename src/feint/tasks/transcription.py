"""Speech recognisers that are trained with CTC, and give scores for each frame and letter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from feint.data.shards import Shard
from feint.engine.runtime import Runtime
from feint.errors import FeintError
from feint.goals import Goal, straight_through
from feint.models.model import Model
from feint.tasks.task import StructuredTask
from feint.threats.audio import Rooms

_ROOMS, _BLANK = 5, "<blank>"


class _Frames(nn.Module):
    """A recogniser with one row of numbers for each clip, heard directly or in several rooms."""

    def __init__(self, recogniser: nn.Module, letters: int, rooms: Rooms | None) -> None:
        super().__init__()
        self.recogniser, self.letters, self.rooms = recogniser, letters, rooms

    def forward(self, x: Tensor) -> Tensor:
        heard = x
        if rooms := self.rooms:  # gradients come from fresh rooms, and verdicts from fixed ones
            fixed = None if x.requires_grad else torch.Generator().manual_seed(0)
            clips = x.repeat_interleave(rooms.count, 0).split(rooms.count)
            heard = torch.cat(
                [rooms.apply(c, c, generator=fixed and fixed.manual_seed(0)) for c in clips]
            )
        out: Any = self.recogniser(heard)
        out = getattr(out, "logits", out[0] if isinstance(out, tuple) else out)
        if out.ndim != 3 or len(out) != len(heard) or out.shape[2] != self.letters:
            raise FeintError(
                f"The recogniser returned shape {tuple(out.shape)}; it must return clips × frames "
                f"× {self.letters} letters."
            )
        return out.reshape(len(x), -1)


@dataclass(frozen=True)
class Transcript(Goal):
    """The transcript is no longer that in `y`, or if `wanted` becomes it. `y` is padded by -1."""

    letters: tuple[str, ...]
    blank: int
    wanted: bool
    rooms: int = 1
    votes = False

    def _frames(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(len(outputs) * self.rooms, -1, len(self.letters))

    def tokens(self, outputs: Tensor) -> list[Tensor]:
        """The greedy reading of each clip, in each room."""
        paths = (path.unique_consecutive() for path in self._frames(outputs).argmax(2).cpu())
        return [path[path != self.blank] for path in paths]

    def text(self, tokens: Tensor) -> str:
        letters = (self.letters[token] for token in tokens.tolist() if token >= 0)
        return " ".join("".join(letters).replace("|", " ").split())

    def fooled(self, outputs: Tensor, y: Tensor) -> Tensor:
        pairs = zip(self.tokens(outputs), y.repeat_interleave(self.rooms, 0), strict=True)
        met = [(self.text(heard) == self.text(meant)) == self.wanted for heard, meant in pairs]
        most = 2 * torch.tensor(met, device=y.device).view(len(y), -1).sum(1) > self.rooms
        return most | outputs.isnan().any(1)

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        frames, meant = self._frames(scores).log_softmax(2), y.repeat_interleave(self.rooms, 0)
        lengths = torch.full((len(frames),), frames.shape[1]), (meant >= 0).sum(1).cpu()
        # On the CPU, where PyTorch's gradient of this loss repeats exactly.
        given = frames.transpose(0, 1).cpu(), meant.clamp(min=0).cpu(), *lengths
        losses = F.ctc_loss(*given, self.blank, "none", zero_infinity=True)
        loss = losses.view(len(y), -1).mean(1).to(scores.device)
        left = loss if self.wanted else 1 / (1 + loss)
        signed = torch.where(self.fooled(scores, y), -1 / (1 + left), left + 1e-6)
        return straight_through(signed, loss if self.wanted else -loss)[:, None]

    def answers(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.fooled(outputs, y).long()

    def shown(self, outputs: Tensor, y: Tensor) -> list[Any]:
        texts = [self.text(tokens) for tokens in self.tokens(outputs)]
        clips = [texts[at : at + self.rooms] for at in range(0, len(texts), self.rooms)]
        return [max(heard, key=heard.count) for heard in clips]


class Transcription(StructuredTask):
    """A transcript is wrong if it is not the recogniser's own for the clean clip."""

    name = pretrained_head = "transcribe"
    takes = ("target", "rooms")
    _goal: Transcript
    _rooms: Rooms | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source, self.names = self.source.unlabelled(), None
        self._set_goal()

    def _set_goal(self) -> None:
        letters, target = tuple(self.classes.names), self.options.target
        if not letters:
            raise FeintError(
                "--task transcribe needs --classes FILE, with each output's letter on a line: the "
                "blank first, and | for a space."
            )
        blank = letters.index(_BLANK) if _BLANK in letters else 0
        self._rooms = Rooms(self.source.rate or 0, _ROOMS) if self.options.rooms else None
        self.goal = self._goal = Transcript(
            letters, blank, target is not None, _ROOMS if self.options.rooms else 1
        )
        self._wanted = None if target is None else self._spelt(str(target))

    def _spelt(self, text: str) -> Tensor:
        places = {
            letter: at for at, letter in enumerate(self._goal.letters) if at != self._goal.blank
        }
        places.setdefault("|", places.get(" ", -1))
        spelling = "|".join(text.replace("\u2019", "'").split())
        found = [places.get(c, places.get(c.swapcase(), -1)) for c in spelling]
        if -1 in found:
            raise FeintError(
                f"The recogniser cannot write {spelling[found.index(-1)]!r}; spell --target in "
                "its own letters, with numbers as words."
            )
        return torch.tensor(found, dtype=torch.long)

    def setup(self, model: Model, first: Shard, batch_size: int | None) -> Runtime:
        module = _Frames(model.module, len(self._goal.letters), self._rooms)
        return self.plain_runtime(replace(model, module=module), first, batch_size)

    def ground_truth(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        goal, outputs = self._goal, self.outputs(runtime, shard)
        if self._wanted is None:
            heard, texts = goal.tokens(outputs), goal.shown(outputs, shard.y)
            rooms = [heard[at : at + goal.rooms] for at in range(0, len(heard), goal.rooms)]
            meant = [
                next(tokens for tokens in clip if goal.text(tokens) == text)
                for clip, text in zip(rooms, texts, strict=True)
            ]
        else:
            meant = [self._wanted] * len(outputs)
            needed = len(self._wanted) + int((self._wanted.diff() == 0).sum())
            if needed > outputs.shape[1] // goal.rooms // len(goal.letters):
                raise FeintError(
                    f"Clip {int(shard.indices[0])} is too short to hold --target; shorten that, or "
                    "pad the clips with --seconds."
                )
        return shard, pad_sequence([*meant, torch.zeros(1, dtype=torch.long)], True, -1)[:-1]

    def _target(self) -> str | None:
        """The wanted transcript, as the report shows it."""
        return None if self._wanted is None else self._goal.text(self._wanted)

    def describe(self) -> str:
        rooms = f", {self._rooms.describe()} that the search never saw" if self._rooms else ""
        if self._target() is None:
            return f"any other transcript{rooms}"
        return f"the transcript “{self._target()}”{rooms}"

    def record(self) -> dict[str, Any]:
        return {"target": self._target(), "rooms": self.options.rooms}

    @classmethod
    def stored_options(cls, record: Mapping[str, Any]) -> dict[str, Any]:
        """The target is text, and is never opened as a file."""
        return super().stored_options({**record, "target": None}) | {"target": record.get("target")}
