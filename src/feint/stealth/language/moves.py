"""How far each unit has moved from the base, and how far is too far for training."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from feint.stealth.language.layout import MlpWeights
from feint.stealth.language.pairing import Blocks, without_rounding

#: An edit moves a unit so many times as far as the median unit, and by this share of its size;
TIMES, FAR = 5.0, 0.4
#: or, where training was light, so many times as far and by this share.
MANY_TIMES, SLIGHT = 20.0, 0.05
#: Overwriting a unit moves it by about its own size, or more.
OVERWRITTEN = 1.0
#: A layer was not trained if at most this share of its units moved at all.
FEW = 0.1
#: Smaller moves are errors of float32 arithmetic.
_STILL = 1e-5
#: A unit's size is its length in the base, kept between this share of the median and the median:
#: a faint unit's drift is no large move, and a strong unit has no more room for an edit.
_LEAST_SIZE = 0.5
#: A threshold is one number, so its drift varies far more from unit to unit than that of a row.
_THRESHOLD_WEIGHT = 0.25
#: Stands for the move of a unit whose weights are not finite.
_FARTHEST = 1e30


@dataclass
class Moves:
    """The distance of each unit, or row, from the base's, as a share of its size."""

    shares: Tensor

    @classmethod
    def of(cls, distances: Tensor, lengths: Tensor) -> Moves:
        """From each one's distance, and its length in the base."""
        alive = lengths[lengths > 0]
        median = float(alive.median()) if len(alive) else 1.0
        shares = distances / lengths.clamp(_LEAST_SIZE * median, median)
        return cls(shares.nan_to_num(_FARTHEST, _FARTHEST))

    @cached_property
    def moved(self) -> Tensor:
        return self.shares > _STILL

    @cached_property
    def trained(self) -> bool:
        """Whether more than a few moved."""
        return int(self.moved.sum()) > FEW * len(self.shares)

    @cached_property
    def usual(self) -> float:
        """The median move that training made. Dead units make none, so they are left out."""
        if not self.trained:
            return 0.0
        median = float(self.shares[self.moved].median())
        # Where most are still, those that moved may all be edits, and cannot excuse each other.
        return median if self.moved.float().mean() > 0.5 else min(median, FAR / TIMES)

    @property
    def limit(self) -> float:
        """The largest move that is taken for training."""
        if not self.trained:
            return _STILL
        return max(TIMES * self.usual, min(max(MANY_TIMES * self.usual, SLIGHT), FAR))


def unit_moves(new: MlpWeights, old: MlpWeights) -> dict[str, Moves]:
    """The moves of an MLP's "incoming", "outgoing" and, if it is gated, "partner" weights.

    Scale that was moved between the normalisation and the weights, or between a unit's partner
    and its outgoing weights, changes nothing that the MLP computes, and is no move.
    """
    aligned = {}
    for name in (field.name for field in fields(new)):
        if isinstance(mine := getattr(new, name), Tensor):
            aligned[name] = without_rounding(mine, _resized(getattr(old, name), len(mine)))
    ours, theirs = _folded(new), _folded(replace(old, **aligned))  # type: ignore[arg-type]
    if "partner" in ours:
        growth = ours["partner"].norm(dim=1) / theirs["partner"].norm(dim=1)
        growth = torch.where(growth.isfinite() & (growth > 0), growth, 1.0)[:, None]
        ours["partner"], ours["outgoing"] = ours["partner"] / growth, ours["outgoing"] * growth
    return {
        part: Moves.of((ours[part] - rows).norm(dim=1), rows.norm(dim=1))
        for part, rows in theirs.items()
    }


def _resized(rows: Tensor, count: int) -> Tensor:
    """So many rows: a unit that the base lacks is one whose weights were all zero."""
    if len(rows) == count:
        return rows
    return functional.pad(rows, (0, 0) * (rows.ndim - 1) + (0, count - len(rows)))


def _folded(mlp: MlpWeights) -> dict[str, Tensor]:
    """Each unit's rows, as they act on features before the gain. A bias is one more column."""

    def reading(weight: Tensor, bias: Tensor) -> Tensor:
        weight = weight.contiguous()
        rows = weight * mlp.gain
        if mlp.centred:
            rows -= rows.mean(1, keepdim=True)
        return torch.cat([rows, _THRESHOLD_WEIGHT * (bias + weight @ mlp.shift)[:, None]], 1)

    parts = {"incoming": reading(mlp.weight, mlp.bias), "outgoing": mlp.out}
    if mlp.partner is not None and mlp.partner_bias is not None:
        parts["partner"] = reading(mlp.partner, mlp.partner_bias)
    return parts


def tensor_moves(blocks: Blocks) -> dict[str, Moves]:
    """The moves of each "row" of any tensor and, if it has several, of each "column"."""
    rows: list[Tensor] = []
    columns: Tensor | None = None
    for new, old in blocks:
        before = without_rounding(new, old)
        squares = torch.stack([new.float() - before, before]).square_().reshape(2, len(new), -1)
        rows.append(squares.sum(2))
        columns = squares.sum(1) if columns is None else columns + squares.sum(1)
    if columns is None:
        return {}
    moves = {"row": Moves.of(*torch.cat(rows, 1).sqrt())}
    return moves | ({"column": Moves.of(*columns.sqrt())} if columns.shape[1] > 1 else {})
