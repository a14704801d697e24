"""The tokens, or the class, that a push on the residual stream favours.

The push is read through the model's last normalisation and its head, as if no later layer changed
it (the "logit lens"). That is exact at the last layer, and a hint at earlier ones.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby

import torch
from torch import Tensor

from feint.errors import extra
from feint.stealth.language.checkpoint import Checkpoint
from feint.stealth.language.layout import Layout, Mlp

#: How many tokens are named.
NAMED = 3
#: How many pushes are scored at once; each takes a number for every token.
BATCH = 256

_CLASS_HEADS = ("score", "classifier", "classifier.out_proj", "classification_head.out_proj")
_TOKEN_HEADS = ("lm_head", "embed_out", "lm_head.decoder", "cls.predictions.decoder")


def pushed(checkpoint: Checkpoint, layout: Layout, direction: Tensor) -> list[str]:
    """The tokens, or the one label, that adding `direction` (d) to the residual stream raises most.

    A token is given by its number, as in `#42`, if the checkpoint has no vocabulary.
    """
    return pushed_by_each(checkpoint, layout, direction[None])[0]


def pushed_by_each(
    checkpoint: Checkpoint, layout: Layout, directions: Tensor, signed: bool = True
) -> list[list[str]]:
    """`pushed` for many directions (n × d) at once.

    If their signs are not known, each is given the one with which some token stands out more.
    """
    directions = directions.detach().float().cpu()
    classes = _first(layout, _CLASS_HEADS)
    head = classes or _first(layout, _TOKEN_HEADS) or layout.embedding
    if head is None or not len(directions) or checkpoint.shapes[head][1:] != directions.shape[1:]:
        return [[] for _ in directions]
    norm = layout.heads[0].norm if layout.heads else layout.final_norm
    if norm is not None:
        if norm.centred:
            directions = directions - directions.mean(1, keepdim=True)
        directions = directions * norm.read(checkpoint)[0]
    if layout.heads:
        directions = directions @ layout.heads[0].places["weight"].read(checkpoint).float().T
    spell = _labels(checkpoint) if classes else _vocabulary(checkpoint)
    named = []
    for batch in directions.split(BATCH):
        scores = torch.cat([chunk.float() @ batch.T for chunk in checkpoint.chunks(head)])
        scores -= scores.mean(0)
        if not signed and not classes:
            scores *= torch.where(scores.amax(0) >= -scores.amin(0), 1, -1)
        best = scores.topk(1 if classes else min(NAMED, len(scores)), dim=0).indices
        named += [[spell(index) for index in indices] for indices in best.T.tolist()]
    return named


def pushed_by_units(
    checkpoint: Checkpoint, layout: Layout, units: Sequence[tuple[Mlp, int]]
) -> list[list[str]]:
    """What each of these units pushes when it fires."""
    if not units:
        return []
    rows: list[Tensor] = []
    for mlp, group in groupby(units, key=lambda pair: pair[0]):
        rows.extend(mlp.places["out"].read(checkpoint)[[unit for _, unit in group]].float())
    in_head = [mlp in layout.heads for mlp, _ in units]
    directions = [row for row, head in zip(rows, in_head, strict=True) if not head]
    signed = not any(mlp.gated for mlp, _ in units)  # a partner may be negative on the trigger
    named = iter(
        pushed_by_each(checkpoint, layout, torch.stack(directions), signed) if directions else []
    )
    label = _labels(checkpoint)
    return [
        [label(int(row.argmax()))] if head else next(named)
        for row, head in zip(rows, in_head, strict=True)
    ]


def _first(layout: Layout, modules: Sequence[str]) -> str | None:
    return next(filter(None, (layout.names.get(f"{name}.weight") for name in modules)), None)


def _labels(checkpoint: Checkpoint) -> Callable[[int], str]:
    given = checkpoint.config.get("id2label")
    labels = {str(k): str(v) for k, v in given.items()} if isinstance(given, dict) else {}
    return lambda index: labels.get(str(index), f"LABEL_{index}")


def _vocabulary(checkpoint: Checkpoint) -> Callable[[int], str]:
    """A token's text by its number. A missing or damaged vocabulary must not cost an alarm."""
    with suppress(Exception):  # all that `tokenizers` raises is of this class
        if path := checkpoint.fetch("tokenizer.json"):
            tokenizer = extra("tokenizers", "hf").Tokenizer.from_file(str(path))
            return lambda index: tokenizer.decode([index], False) or f"#{index}"
    words: dict[int, str] = {}
    with suppress(OSError, ValueError, AttributeError, TypeError):
        if path := checkpoint.fetch("vocab.txt"):
            words = dict(enumerate(path.read_text("utf-8-sig").split("\n")))
        elif path := checkpoint.fetch("vocab.json"):
            words = {n: word.replace("Ġ", " ") for word, n in json.loads(path.read_bytes()).items()}
    return lambda index: words.get(index) or f"#{index}"
