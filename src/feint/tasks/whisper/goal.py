"""The goal for Whisper: judged on its decoding, and followed by teacher forcing."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.goals import Goal, straight_through
from feint.models.whisper import Whisper
from feint.tasks.whisper.words import letters, same_words

#: The kinds of the tokens that add no letter to a transcript, and of the one that ends it.
_SILENT, _END = 0, 1


def unpadded(row: Tensor) -> list[int]:
    return [int(token) for token in row.tolist() if token >= 0]


@dataclass(frozen=True, eq=False)
class Words(Goal):
    """The words are no longer those of the sequence in `y`, or if there is a `target` become them.

    A row of outputs is the distance from the goal, which is positive, and then the decoded
    sequence, if the clip was decoded. Sequences are padded by -1.
    """

    whisper: Whisper
    #: The tokens of the wanted text.
    target: list[int] | None
    votes = False

    def row(self, distance: Tensor, decoded: list[int]) -> Tensor:
        """A row of outputs. Only Whisper's second segments can make a sequence too long for it."""
        tokens = distance.new_tensor(decoded[: (room := 2 * self.whisper.longest)])
        return torch.cat([distance[None], F.pad(tokens, (0, room - len(tokens)), value=-1)])

    def forced(self, decoded: list[int]) -> list[int]:
        """The sequence to leave, or to reach, for a clip that is decoded as this one."""
        if self.target is None:
            return decoded
        return [*self.whisper.prompt(decoded), *self.target, self.whisper.end]

    def distance(self, logits: Tensor, sequence: list[int]) -> tuple[Tensor, float]:
        """The distance from the goal, and a margin that is below zero if decoding should reach it.

        `logits` (tokens × vocabulary) follow each token of `sequence` but the last. Greedy decoding
        writes a sequence if each of its tokens leads there, and leaves it if any does not.
        """
        whisper, start = self.whisper, len(self.whisper.prompt(sequence))
        tokens = torch.tensor(sequence[start : len(logits) + 1], device=logits.device)[:, None]
        scores = logits[start - 1 :]
        barred = torch.zeros_like(scores, dtype=torch.bool)
        barred[:, whisper.suppressed] = barred[0, whisper.suppressed_first] = True
        if self.target is None:
            barred |= self._harmless(tokens[:, 0])
        rivals = scores.masked_fill(barred.scatter(1, tokens, True), -torch.inf)
        own = scores.gather(1, tokens)[:, 0]
        leads, odds = own - rivals.amax(1), own - rivals.logsumexp(1)
        if self.target is None:
            margin = leads.min()
            guide = -(-odds).logsumexp(0)  # every token that is near to falling is pushed
            return straight_through(F.softplus(margin), guide), float(margin.detach())
        if sequence[1] in whisper.languages:  # another language would change the prompt
            others = logits[0, [token for token in whisper.languages if token != sequence[1]]]
            lead = logits[:1, sequence[1]] - others.logsumexp(0)
            leads, odds = torch.cat([leads, lead]), torch.cat([odds, lead])
        return F.softplus(-odds).sum(), -float(leads.detach().min())  # the cross-entropy

    @cached_property
    def _kinds(self) -> Tensor:
        """A number for each token of the vocabulary, shared by those with the same letters."""
        whisper, numbers = self.whisper, {"": _SILENT, None: _END}
        every = [[token] for token in range(whisper.network.config.vocab_size)]
        texts = whisper.tokenizer.batch_decode(every[: whisper.end])
        # Part of a character decodes to U+FFFD, whichever it is.
        keys = [f" {at}" if "\ufffd" in text else letters(text) for at, text in enumerate(texts)]
        kinds = [numbers.setdefault(key, len(numbers)) for key in keys]
        return torch.tensor([*kinds, _END] + [_SILENT] * (len(every) - len(kinds) - 1))

    def _harmless(self, tokens: Tensor) -> Tensor:
        """Tokens × vocabulary: punctuation, and the letters that are due next in any case."""
        kinds = self._kinds.to(tokens.device)
        due = kinds[tokens].tolist()
        for at in reversed(range(len(due) - 1)):
            due[at] = due[at + 1] if due[at] == _SILENT else due[at]
        return (kinds == _SILENT) | (kinds == kinds.new_tensor(due)[:, None])

    def meets(self, decoded: list[int], meant: list[int]) -> bool:
        same = same_words(self.whisper.text(decoded), self.whisper.text(meant))
        return same == (self.target is not None)

    def fooled(self, outputs: Tensor, y: Tensor) -> Tensor:
        pairs = zip(map(unpadded, outputs[:, 1:]), map(unpadded, y), strict=True)
        met = [bool(decoded) and self.meets(decoded, meant) for decoded, meant in pairs]
        return torch.tensor(met, device=y.device) | outputs.isnan().any(1)

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        distance = scores[:, 0]
        signed = torch.where(self.fooled(scores, y), -1 / (1 + distance), distance + 1e-6)
        return straight_through(signed, distance)[:, None]

    def answers(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.fooled(outputs, y).long()

    def shown(self, outputs: Tensor, y: Tensor) -> list[Any]:
        return [self.whisper.text(unpadded(row)) for row in outputs[:, 1:]]
