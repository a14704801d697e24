"""Sets Whisper up for an audit, and spells the target in its tokens."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from feint.data.shards import Shard
from feint.engine.batching import Batches
from feint.engine.runtime import Runtime
from feint.errors import FeintError
from feint.models.model import Model
from feint.models.whisper import Whisper
from feint.tasks.transcription import Transcription
from feint.tasks.whisper.engine import Decoding, TeacherForcing, prepare
from feint.tasks.whisper.goal import Words, unpadded
from feint.tasks.whisper.words import letters

#: The tokens of a sequence besides its text: start, language, task, no timestamps, and the end.
_FRAMING = 5


class WhisperTranscription(Transcription):
    """A transcript is wrong if its words are not Whisper's own for the clean clip."""

    only_for = Whisper
    _words: Words

    def _set_goal(self) -> None:
        """The goal needs the model's tokenizer, so `choose_inputs` sets it."""
        if self.options.rooms:
            raise FeintError("Feint lacks simulated rooms for Whisper; leave out --rooms.")
        if self.classes.names:
            raise FeintError("Whisper has its own vocabulary; leave out --classes.")

    def choose_inputs(self, model: Model, bounds: tuple[float, float]) -> None:
        whisper, target = model.module, self._target()
        assert isinstance(whisper, Whisper)
        self.goal = self._words = Words(
            whisper, None if target is None else _spelt(whisper, target)
        )
        if self.source.files:  # a clip that is too long is better found now than in an hour
            for file, (clips, _) in zip(self.source.files, self.source.read(None), strict=False):
                self._check(file, clips.shape[1:])

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        extractor = self._words.whisper.extractor
        if len(shape) != 1:
            raise FeintError(
                f"Whisper takes sound, but {name} has the shape {tuple(shape)}; give sound files, "
                "or an array of clips × samples."
            )
        if shape[0] > extractor.n_samples:
            raise FeintError(
                f"{name} lasts {shape[0] / extractor.sampling_rate:g} seconds, and Whisper hears "
                f"{extractor.chunk_length} at a time; split it, or audit its start with --seconds "
                f"{extractor.chunk_length}."
            )

    def setup(self, model: Model, first: Shard, batch_size: int | None) -> Runtime:
        self._check(f"input {int(first.indices[0])}", first.x.shape[1:])
        # Samples stay in float32, whatever the precision of the weights.
        model = replace(model, module=Decoding(self._words), dtype=torch.float32)
        engine = TeacherForcing(model, self._words)
        batches, gradients = Batches(batch_size or 1), "the model's own, by teacher forcing"
        return Runtime(engine, engine, batches, gradients=gradients, prepare=prepare)

    def ground_truth(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        self._check(f"input {int(shard.indices[0])}", shard.x.shape[1:])
        decoded = map(unpadded, self.outputs(runtime, shard)[:, 1:])
        forced = [torch.tensor(self._words.forced(sequence)) for sequence in decoded]
        return shard, pad_sequence(forced, True, -1)

    def _target(self) -> str | None:
        target: Any = self.options.target
        return None if target is None else " ".join(str(target).split())


def _spelt(whisper: Whisper, text: str) -> list[int]:
    """The tokens of a text as Whisper is likeliest to write it: as a sentence."""
    if not letters(text):
        raise FeintError("--target has no words; give some, or leave it out for any wrong ones.")
    sentence = f" {text[0].upper()}{text[1:]}{'.' * text[-1].isalnum()}"
    tokens = whisper.tokenizer.encode(sentence, add_special_tokens=False)
    for token in tokens:
        if token >= whisper.end or token in whisper.suppressed:
            piece = whisper.tokenizer.decode([token]).strip()
            raise FeintError(f"Whisper never writes {piece!r}; leave it out of --target.")
    if len(tokens) > (most := whisper.longest - _FRAMING):
        raise FeintError(
            f"--target has {len(tokens)} tokens, and Whisper writes at most {most}; shorten it."
        )
    return tokens
