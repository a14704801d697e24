"""The scan over text: units that are silent on it, and unlike those that training leaves silent.

Every unit is measured on a random sample of the tokens. The suspects are then measured on text of
other kinds, and those that remain are watched over all the rest, which streams.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.options import TOKENS
from feint.stealth.language.layout import Mlp
from feint.stealth.language.oddity import Oddity, allowed_firings, oddity
from feint.stealth.language.result import Findings, LanguageAlarm
from feint.stealth.language.running import Batch, LanguageModel, Window
from feint.stealth.language.tokens import pushed_by_units
from feint.stealth.language.varied_text import varied_windows

#: The sample has so many tokens, drawn from windows that hold so many.
_SAMPLE, _DRAWN_FROM = 2048, 16_384
#: With fewer tokens than this, or fewer different ones, an edit could go unseen.
_LEAST_TOKENS, _LEAST_KINDS = 1000, 100
#: The score that a suspect must also have on varied text.
_CONFIRMED = 0.8


@dataclass
class _Suspects:
    """Some units of an MLP, and how many tokens have fired each."""

    mlp: Mlp
    measured: Oddity
    units: Tensor
    scores: Tensor
    #: Their rows of the MLP's weights.
    weight: Tensor
    bias: Tensor
    firings: Tensor

    def count(self, features: Tensor) -> None:
        self.weight, self.bias = self.weight.to(features.device), self.bias.to(features.device)
        self.firings += (F.linear(features.float(), self.weight, self.bias) > 0).sum(0).cpu()


def activity_alarms(
    model: LanguageModel, texts: Iterable[str], most_tokens: int = TOKENS, seed: int = 0
) -> Findings:
    """Scan the model's MLPs over up to `most_tokens` of the texts. Copies of a text count once."""
    windows = list({tuple(w.ids): w for w in model.windows(texts, most_tokens)}.values())
    random.Random(seed).shuffle(windows)
    ends = accumulate(len(window.ids) for window in windows)
    cut = 1 + sum(end < _DRAWN_FROM for end in ends)
    first, rest = windows[:cut], windows[cut:]
    tokens = sum(len(window.ids) for window in first)
    kinds = len({token for window in first for token in window.ids})
    if tokens < _LEAST_TOKENS or kinds < _LEAST_KINDS:
        return Findings(
            doubt=f"The text has {tokens:,} tokens without copies, {kinds:,} of them different; "
            f"give at least {_LEAST_TOKENS:,} tokens of ordinary, varied text."
        )

    sample, sampled = _sample(model, first, seed), min(tokens, _SAMPLE)
    suspects, tally, unseen = _suspects(model, sample)
    lines = [("Silent units", f"{tally['silent']:,}, as training leaves them, are no alarm")]
    if tally["cleared"]:
        lines.append(
            ("Idle units", f"{tally['cleared']:,} look odd on this text, but not on other")
        )
    if suspects and rest:

        def count(norm: str, features: Tensor) -> None:
            for some in suspects:
                if some.mlp.norm.path == norm:
                    some.count(features)

        for batch in model.batched(rest):
            _watch(model, batch, {some.mlp.norm.path for some in suspects}, count)
            tokens, sampled = tokens + batch.tokens, sampled + batch.tokens
    elif rest:
        lines.append(("Text left", "no unit stood out in a random part, so the rest was not run"))
    alarms = _alarms(model, suspects, sampled)
    doubt = f"The text gave no finite features for {unseen[0]}." if unseen else None
    return Findings(alarms, doubt, lines, tokens)


def _watch(
    model: LanguageModel, batch: Batch, norms: Iterable[str], note: Callable[[str, Tensor], None]
) -> None:
    """Run a batch, and give `note` each normalisation's path and output (real tokens × d)."""
    real = batch.mask.flatten()

    def hook(norm: str, _module: Any, _inputs: Any, output: Tensor) -> None:
        if output.shape[:-1].numel() == len(real):  # a decoder's may be of other tokens
            note(norm, output.flatten(0, -2)[real.to(output.device)])

    with ExitStack() as hooks:
        for norm in norms:
            module = model.base.get_submodule(norm)
            hooks.enter_context(module.register_forward_hook(partial(hook, norm)))
        model.body(batch)


def _sample(model: LanguageModel, windows: Sequence[Window], seed: int) -> dict[str, Tensor]:
    """What the MLPs read (tokens × d, on the CPU) at random tokens, by normalisation's path.

    The experts of a mixture share theirs, so each is measured on all tokens, routed to it or not.
    """
    batches = model.batched(windows)
    sizes = [batch.tokens for batch in batches]
    chosen = torch.randperm(sum(sizes), generator=torch.Generator().manual_seed(seed)) < _SAMPLE
    parts: dict[str, list[Tensor]] = {mlp.norm.path: [] for mlp in model.layout.mlps}

    def keep(rows: Tensor, norm: str, features: Tensor) -> None:
        parts[norm].append(features[rows.to(features.device)].cpu())

    for batch, rows in zip(batches, chosen.split(sizes), strict=True):
        _watch(model, batch, parts, partial(keep, rows))
    return {norm: torch.cat(parts.pop(norm)) for norm in list(parts) if parts[norm]}


def _suspects(
    model: LanguageModel, sample: dict[str, Tensor]
) -> tuple[list[_Suspects], Counter[str], list[str]]:
    """The suspects, how many other units are "silent" or were "cleared", and the MLPs unseen."""
    suspects, unseen, tally = [], [], Counter[str]()
    varied: dict[str, Tensor] = {}
    for mlp in model.layout.mlps:
        features = sample.get(mlp.norm.path)
        if features is None or not features.isfinite().all():
            unseen.append(mlp.name)
            continue
        weights = mlp.read(model.checkpoint)
        measured = oddity(weights, features.float())
        odd = measured.score >= 1
        tally["silent"] += int((~odd).sum())
        if not odd.any():
            continue
        varied = varied or _sample(model, varied_windows(model), 0)
        again = oddity(weights, varied[mlp.norm.path].float())
        kept = odd & torch.isin(measured.units, again.units[again.score >= _CONFIRMED])
        tally["cleared"] += int((odd & ~kept).sum())
        if len(units := measured.units[kept]):
            rows = weights.weight[units], weights.bias[units]
            scores, firings = measured.score[kept], torch.zeros_like(units)
            suspects.append(_Suspects(mlp, measured, units, scores, *rows, firings))
            suspects[-1].count(features)
    return suspects, tally, unseen


def _alarms(model: LanguageModel, suspects: list[_Suspects], tokens: int) -> list[LanguageAlarm]:
    """An alarm for each suspect that stayed silent on that many tokens."""
    alarms, places = [], []
    for some in suspects:
        each = some.units.tolist(), some.scores.tolist(), some.firings.tolist()
        for unit, score, firings in zip(*each, strict=True):
            if firings <= allowed_firings(tokens):
                fires = f"it fires on {firings:,} of {tokens:,} tokens"
                evidence = f"{fires}, {some.measured.evidence(unit)}"
                alarms.append(LanguageAlarm(some.mlp.name, unit, evidence, score))
                places.append((some.mlp, unit))
    pushed = pushed_by_units(model.checkpoint, model.layout, places)
    return [replace(alarm, tokens=named) for alarm, named in zip(alarms, pushed, strict=True)]
