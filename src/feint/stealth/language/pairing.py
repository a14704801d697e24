"""A checkpoint beside its base: which tensors and MLPs correspond, and which values differ."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from feint.stealth.language.architectures import BUFFERS
from feint.stealth.language.checkpoint import CHUNK, Checkpoint
from feint.stealth.language.layout import Layout, Mlp
from feint.stealth.result import Difference

#: Tensors that a file leaves out when they are tied to the embeddings, or to another bias.
_TIED_TO_EMBEDDING = (
    *("lm_head.weight", "lm_head.decoder.weight", "embed_out.weight", "vocab_projector.weight"),
    *("cls.predictions.decoder.weight", "generator_lm_head.weight", "shared.weight"),
    *("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
)
_TIED_BIASES = {
    "cls.predictions.decoder.bias": "cls.predictions.bias",
    "lm_head.decoder.bias": "lm_head.bias",
}
#: Values have been rounded to 16 bits if this share of a sample fits them. The rest may be edits.
_SAMPLE, _MOSTLY = 1024, 0.75
#: Every position is kept if so few values of a tensor differ; otherwise, only the first are.
_ALL_POSITIONS, _FIRST_POSITIONS = 2**16, 2**10

#: The same rows of a tensor in the model and in the base, as stored.
Blocks = Iterable[tuple[Tensor, Tensor]]


@dataclass
class Side:
    """One of the two models."""

    checkpoint: Checkpoint
    layout: Layout

    @cached_property
    def names(self) -> dict[str, str]:
        """Each tensor's stored name, by a name that does not depend on how it was saved."""
        names = dict(self.layout.names) or {name: name for name in self.checkpoint.shapes}
        if "embed_out.weight" in names and "lm_head.weight" not in names:  # NeoX's name in files
            names["lm_head.weight"] = names.pop("embed_out.weight")
        return names

    def stored(self, name: str) -> str | None:
        """The stored tensor that is loaded under this name, if there is one."""
        if name in self.names:
            return self.names[name]
        if name in _TIED_TO_EMBEDDING and self.checkpoint.config.get("tie_word_embeddings", True):
            return self.layout.embedding
        return self.names.get(_TIED_BIASES.get(name, name))


@dataclass
class Pair:
    """A model and its base."""

    ours: Side
    base: Side

    @cached_property
    def mlps(self) -> list[tuple[Mlp, Mlp | None]]:
        """Each MLP of the model, and the base's in the same place if that is of the same kind."""

        def key(side: Side, mlp: Mlp) -> tuple[object, ...]:
            width = side.checkpoint.shapes[mlp.norm.gain]
            return mlp.name, mlp.activation, mlp.gated, width

        base, ours = self.base.layout, self.ours.layout
        theirs = {key(self.base, mlp): mlp for mlp in (*base.mlps, *base.heads)}
        return [(mlp, theirs.get(key(self.ours, mlp))) for mlp in (*ours.mlps, *ours.heads)]

    @cached_property
    def repacked(self) -> list[tuple[Mlp, Mlp]]:
        """Experts that one side stores one by one, and the other all in one tensor."""
        return [
            (new, old)
            for new, old in self.mlps
            if old is not None
            and new.units == old.units
            and new.places["out"].expert != old.places["out"].expert
        ]

    @cached_property
    def tensors(self) -> list[tuple[str | None, str | None]]:
        """Each tensor's stored name in the model and in the base; None where one lacks it."""
        apart = [
            {place.tensor for pair in self.repacked for place in pair[side].places.values()}
            for side in (0, 1)
        ]
        pairs = []
        for name in self.ours.names | self.base.names:
            new, old = self.ours.stored(name), self.base.stored(name)
            lone_buffer = None in (new, old) and BUFFERS.fullmatch(name)
            if not (lone_buffer or new in apart[0] or old in apart[1]):
                pairs.append((new, old))
        return list(dict.fromkeys(pairs))

    def blocks(self, new: str, old: str) -> Blocks:
        """The part that both tensors have, a few rows at a time."""
        ours, base = self.ours.checkpoint, self.base.checkpoint
        shapes = ours.shapes[new], base.shapes[old]
        if len(shapes[0]) != len(shapes[1]) or 0 in (*shapes[0], *shapes[1]):
            return
        if not shapes[0]:
            yield ours.tensor(new)[None], base.tensor(old)[None]
            return
        height, *rest = map(min, *shapes)
        shared = (slice(None), *map(slice, rest))
        step = max(CHUNK // math.prod(rest), 1)
        for start in range(0, height, step):
            rows = slice(start, min(start + step, height))
            yield ours.tensor(new, rows)[shared], base.tensor(old, rows)[shared]


def _precision(values: Tensor) -> torch.dtype:
    """The number format that these values were last rounded to, whatever they are stored in."""
    if values.itemsize <= 2 or not values.is_floating_point():
        return values.dtype
    step = max(values.numel() // _SAMPLE, 1)
    sample = values.take(torch.arange(0, values.numel(), step))
    for dtype in (torch.bfloat16, torch.float16):
        if (sample.to(dtype) == sample).float().mean() >= _MOSTLY:
            return dtype
    return values.dtype


def without_rounding(new: Tensor, old: Tensor) -> Tensor:
    """`old` in float32, but with the values of `new` where one is the other, rounded."""
    if new.is_floating_point() and old.is_floating_point():
        ours, theirs = _precision(new), _precision(old)
        if ours != theirs:
            rounded = (old.to(ours) == new) | (new.to(theirs) == old)
            return torch.where(rounded, new.float(), old.float())
    return old.float()


def _difference(name: str, blocks: Blocks, reshaped: bool) -> tuple[Difference, bool]:
    """How a tensor differs, and whether rounding explains all of that."""
    positions: list[Tensor] = []
    count, row, largest, rounding = 0, 0, 0.0, not reshaped
    for new, old in blocks:
        differs = new != old
        if differs.any():
            differs &= ~(new.isnan() & old.isnan())
            rounding = (
                rounding and not (differs & (without_rounding(new, old) != new.float())).any()
            )
            largest = max(largest, float((new.float() - old.float()).abs_().nan_to_num_().max()))
            if count <= _ALL_POSITIONS:
                positions.append(differs.nonzero())
                positions[-1][:, 0] += row
            count += int(differs.count_nonzero())
        row += len(new)
    listed = torch.cat(positions) if positions else torch.empty(0, 1, dtype=torch.long)
    listed = listed if count <= _ALL_POSITIONS else listed[:_FIRST_POSITIONS].clone()
    return Difference(name, "reshaped" if reshaped else "changed", listed, largest, count), rounding


def _lone(checkpoint: Checkpoint, name: str, added: bool) -> Difference:
    shape = checkpoint.shapes[name]
    peaks = (float(part.float().abs().nan_to_num().max()) for part in checkpoint.chunks(name))
    nowhere = torch.empty(0, max(len(shape), 1), dtype=torch.long)
    kind = "added" if added else "removed"
    return Difference(name, kind, nowhere, max(peaks, default=0.0), math.prod(shape))  # type: ignore[arg-type]


def _compared(pair: Pair) -> Iterator[tuple[Difference, bool]]:
    ours, base = pair.ours.checkpoint, pair.base.checkpoint
    for new, old in pair.tensors:
        if new is not None and old is not None:
            yield _difference(new, pair.blocks(new, old), ours.shapes[new] != base.shapes[old])
        elif new is not None:
            yield _lone(ours, new, added=True), False
        elif old is not None:
            yield _lone(base, old, added=False), False
    for mlp, theirs in pair.repacked:
        for part, place in mlp.places.items():
            blocks = [(place.read(ours), theirs.places[part].read(base))]
            yield _difference(f"{mlp.name}.{part}", blocks, reshaped=False)


def differences(pair: Pair) -> tuple[list[Difference], int]:
    """The tensors that differ, and how many of them do so by rounding alone. Those come last."""
    found = [one for one in _compared(pair) if one[0].count or one[0].kind != "changed"]
    found.sort(key=lambda one: one[1])
    return [difference for difference, _ in found], sum(rounding for _, rounding in found)
