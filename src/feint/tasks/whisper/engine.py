"""Whisper's passes in an audit: real decoding to judge, and teacher forcing for gradients."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.engine.engine import Engine
from feint.engine.runtime import LEAST_COSINE, Runtime
from feint.models.model import Model
from feint.models.whisper_copy import Padding, WhisperCopy
from feint.tasks.whisper.goal import Words, unpadded

#: How many decoded clips are remembered. An audit asks about each several times.
_REMEMBERED = 1024
#: A descent has its clip decoded at this margin, which also outlasts rounding to 16 bits.
_CONVINCING = -0.25
#: The most steps between two passes over the padding, or two decodings that may succeed.
_LONGEST_WAIT = 16


def _inputs(sequence: list[int], goal: Words, like: Tensor) -> Tensor:
    """What the decoder is fed to predict a sequence: 1 × tokens."""
    return torch.tensor([sequence[:-1][: goal.whisper.longest]], device=like.device)


class Decoding(nn.Module):
    """From clips × samples to the outputs that `Words` reads, by Whisper's own decoding."""

    def __init__(self, goal: Words) -> None:
        super().__init__()
        self.goal, self.whisper, self._rows = goal, goal.whisper, dict[bytes, Tensor]()

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([self._row(clip) for clip in x.detach()])

    @torch.no_grad()
    def _row(self, clip: Tensor) -> Tensor:
        key = hashlib.sha256(clip.cpu().numpy().tobytes()).digest()
        if key not in self._rows:
            if len(self._rows) == _REMEMBERED:
                del self._rows[next(iter(self._rows))]
            decoded, encoded = self.whisper.transcribe(clip)
            forced = self.goal.forced(decoded)
            logits = self.whisper.logits(encoded, _inputs(forced, self.goal, clip))[0]
            self._rows[key] = self.goal.row(self.goal.distance(logits, forced)[0], decoded)
        return self._rows[key]


@dataclass
class _Backoff:
    """Comes due at once, and then after ever longer waits."""

    due: int = 0
    wait: int = 1

    def take(self, step: int) -> bool:
        if step < self.due:
            return False
        self.wait = min(2 * self.wait, _LONGEST_WAIT)
        self.due = step + self.wait
        return True


@dataclass
class _Descent:
    """What is kept from step to step for one clip."""

    forced: list[int]
    step: int = 0
    padding: Padding = field(default_factory=dict)
    refresh: _Backoff = field(default_factory=_Backoff)
    decode: _Backoff = field(default_factory=_Backoff)


class TeacherForcing(Engine):
    """Gradients of the forced distance. A margin is below zero only if real decoding agrees."""

    backpropagates = False

    def __init__(self, model: Model, goal: Words, copy: WhisperCopy | None = None) -> None:
        super().__init__(model, goal)
        self.words, self.copy = goal, copy
        self._y: Tensor | None = None
        self._descents: list[_Descent] = []

    def _differentiable_scores(self, points: Tensor, y: Tensor) -> Tensor:
        if y is not self._y:  # a batch keeps its `y` for as long as it keeps its rows
            self._y, self._descents = y, [_Descent(unpadded(row)) for row in y]
        self.model.cost.forward += len(points)
        rows = map(self._row, points.split(1), y, self._descents)
        return torch.stack(list(rows)).to(points.device)

    def _row(self, point: Tensor, meant: Tensor, descent: _Descent) -> Tensor:
        words, clip = self.words, self.model.prepared(point)
        inputs = _inputs(descent.forced, words, clip)
        if self.copy is None:
            logits = words.whisper(clip, inputs)
        else:
            if descent.refresh.take(descent.step):
                descent.padding = self.copy.padding(clip)
                self.model.cost.forward += 1
            logits = self.copy(clip, inputs, descent.padding)
        distance, margin = words.distance(logits[0], descent.forced)
        decoded: list[int] = []
        if margin < _CONVINCING and descent.decode.take(descent.step):
            decoded = unpadded(self.model.output(point)[0, 1:])
            if not words.meets(decoded, unpadded(meant)):
                # The padding was stale, or the same words came in other tokens or another language.
                descent.forced, descent.refresh.due = words.forced(decoded), 0
        descent.step += 1
        return words.row(distance, decoded)


def prepare(runtime: Runtime, x: Tensor, y: Tensor, fast: bool) -> None:
    """If `fast`, search on a copy with cached padding, provided that its gradient agrees."""
    exact, model = runtime.exact, runtime.model
    assert isinstance(exact, TeacherForcing)
    runtime.diagnosis.cause = None  # nothing between a clip and its logits hides a gradient
    if not fast:
        return
    point, y = x[:1].to(model.device), y[:1].to(model.device)
    whisper, targets = exact.words.whisper, torch.zeros_like(y[:, 0])
    wanted, dtypes = exact.gradient(point, y, targets)[1], [whisper.network.dtype]
    if whisper.network.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        dtypes.insert(0, torch.bfloat16)
    for dtype in dtypes:
        engine = TeacherForcing(model, exact.words, WhisperCopy(whisper, dtype))
        found = engine.gradient(point, y, targets)[1]
        if F.cosine_similarity(found.double(), wanted.double(), eps=1e-300) >= LEAST_COSINE:
            name = str(dtype).removeprefix("torch.")
            runtime.fast, runtime.path = engine, f"a checked copy ({name}, cached padding)"
            return
