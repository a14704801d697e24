"""Whisper (Radford et al., 2022) as a model of waveforms: its front end, and its own decoding."""

from __future__ import annotations

from contextlib import suppress
from itertools import count, takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

#: The least power that the front end tells from none, and how many decades it keeps under the peak.
_LEAST_POWER, _DECADES = 1e-10, 8
#: After timestamps, `generate` decodes the rest of the clip anew. After two of 0.00 it never ends.
_MOST_SEGMENTS = 16


class _Endless(Exception):
    """Stops a decoding that does not move on through its clip."""


class LogMel(nn.Module):
    """What a `WhisperFeatureExtractor` computes, with gradients and without its dither."""

    filters: Tensor
    window: Tensor

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.hop, self.samples = extractor.hop_length, extractor.n_samples
        self.register_buffer("filters", torch.tensor(extractor.mel_filters.T).float(), False)
        self.register_buffer("window", torch.hann_window(extractor.n_fft), False)

    def forward(self, x: Tensor) -> Tensor:
        """From clips × samples to clips × mel bins × the frames of the whole padded window."""
        size, frames = len(self.window), self.samples // self.hop
        # Frames further into the padding are silent, and need no transform.
        x = F.pad(x, (0, min(size, self.samples - x.shape[1])))
        spectrum = torch.stft(x, size, self.hop, window=self.window, return_complex=True)
        power = self.filters @ torch.view_as_real(spectrum[..., :frames]).square().sum(3)
        levels = F.pad(power, (0, frames - power.shape[2])).clamp(min=_LEAST_POWER).log10()
        return (levels.maximum(levels.amax((1, 2), keepdim=True) - _DECADES) + 4) / 4


class Whisper(nn.Module):
    """A `WhisperForConditionalGeneration` with its feature extractor and tokenizer.

    A *sequence* is the decoder's tokens: the prompt (start, language, task), the text and the end.
    """

    def __init__(self, network: Any, extractor: Any, tokenizer: Any) -> None:
        super().__init__()
        self.network: Any = network
        self.extractor, self.tokenizer, self.front_end = extractor, tokenizer, LogMel(extractor)
        settings = network.generation_config
        self.end: int = tokenizer.eos_token_id
        self.longest: int = network.config.max_target_positions
        #: Tokens that it never writes, and those that it never begins a text with.
        self.suppressed = list(settings.suppress_tokens or ())
        self.suppressed_first = list(settings.begin_suppress_tokens or ())
        languages = list(getattr(settings, "lang_to_id", {}).values())
        forced = dict(getattr(settings, "forced_decoder_ids", None) or ())
        fixed = getattr(settings, "language", None) or forced.get(1)
        #: The tokens among which it detects the language. None, if that is fixed.
        self.languages = [] if fixed else languages
        self._no_timestamps = getattr(settings, "no_timestamps_token_id", network.config.vocab_size)
        tasks = getattr(settings, "task_to_id", {}).values()
        self._prompts = {settings.decoder_start_token_id, *languages, *tasks, self._no_timestamps}

    def forward(self, x: Tensor, sequences: Tensor) -> Tensor:
        """Teacher forcing: the logits that follow each token, as clips × tokens × vocabulary."""
        features = self.front_end(x).to(self.network.dtype)
        return self.logits(self.network.model.encoder(features), sequences)

    def logits(self, encoded: Any, sequences: Tensor) -> Tensor:
        """As `forward`, from the encoder's output."""
        given = {"encoder_outputs": encoded, "decoder_input_ids": sequences}
        return self.network(**given, use_cache=False).logits.float()

    @torch.no_grad()
    def transcribe(self, clip: Tensor) -> tuple[list[int], Any]:
        """The sequence that transformers decodes from a clip (samples); the encoder's output."""
        given = {"sampling_rate": self.extractor.sampling_rate, "return_tensors": "pt"}
        features = self.extractor(clip.cpu().numpy(), **given).input_features
        features = features.to(clip.device, self.network.dtype)
        # Left to itself, `generate` encodes once for the language and once more for the text.
        encoded = self.network.model.encoder(features)
        found = self.network.generate(encoder_outputs=encoded, force_unique_generate_call=True)
        sequence = found[0].tolist()
        if max(sequence) > self._no_timestamps:
            with suppress(_Endless):  # then the first segment is all that it has to say
                sequence = [*self.prompt(sequence), *self._all_segments(features)]
                sequence += [self.end] * (sequence[-1] != self.end)
        return sequence, encoded

    def _all_segments(self, features: Tensor) -> list[int]:
        passes = count()

        def watch(*_: Any) -> None:
            if next(passes) > _MOST_SEGMENTS:
                raise _Endless

        with self.network.model.encoder.register_forward_pre_hook(watch):
            return self.network.generate(features)[0].tolist()

    def prompt(self, sequence: list[int]) -> list[int]:
        """The tokens before the text."""
        head = list(takewhile(self._prompts.__contains__, sequence))
        return head[: head.index(self._no_timestamps) + 1] if self._no_timestamps in head else head

    def text(self, sequence: list[int]) -> str:
        return self.tokenizer.decode(sequence, skip_special_tokens=True).strip()
