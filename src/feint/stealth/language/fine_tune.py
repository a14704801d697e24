"""A language model against its base: training moves every unit a little, an edit a few far."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from statistics import median

from feint.stealth.language.checkpoint import Checkpoint
from feint.stealth.language.layout import Layout, Mlp, layout_of
from feint.stealth.language.moves import (
    FAR,
    MANY_TIMES,
    OVERWRITTEN,
    Moves,
    tensor_moves,
    unit_moves,
)
from feint.stealth.language.pairing import Pair, Side, differences
from feint.stealth.language.result import Findings, LanguageAlarm
from feint.stealth.language.tokens import pushed_by_units

#: How many names a sentence lists.
_LISTED = 4
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
_NEVER_COMPARED = "the configuration and the tokenizer"

#: For each MLP or tensor, the moves of each of its parts.
_MlpMoves = dict[Mlp, dict[str, Moves]]
_TensorMoves = dict[str, dict[str, Moves]]


def edit_alarms(
    checkpoint: Checkpoint, layout: Layout, base: Checkpoint, fine_tuned: bool
) -> Findings:
    """Compare a model with a trusted one, an MLP or a few rows of a tensor at a time.

    Any difference is an alarm, unless the model is said to be `fine_tuned` from `base`.
    """
    pair = Pair(Side(checkpoint, layout), Side(base, layout_of(base)))
    unread = pair.base.layout.unread if fine_tuned else base.unread
    doubt = unread and f"The base could not be read in full: {unread}."
    if not checkpoint.shapes or not base.shapes or (fine_tuned and (unread or not layout.mlps)):
        return Findings(doubt=doubt or "It could not be compared with the base.")
    found = _as_fine_tune(pair) if fine_tuned else _as_copy(pair)
    found.doubt = found.doubt or doubt
    return found


def _as_copy(pair: Pair) -> Findings:
    changed, rounded = differences(pair)
    found = Findings(differences=changed)
    if rounded:
        formats = [_format(side) for side in (pair.ours, pair.base)]
        stored = f": it is stored in {formats[0]} and the trusted copy in {formats[1]}"
        which = "every difference"
        if rounded < len(changed):
            which = f"{rounded:,} of the {len(changed):,} tensors that differ"
        found.lines.append(("Rounding", f"explains {which}" + stored * (len(set(formats)) > 1)))
    beyond = {difference.name for difference in changed[: len(changed) - rounded]}
    touched = [
        mlp
        for mlp, _ in pair.mlps
        if any({at.tensor, f"{mlp.name}.{part}"} & beyond for part, at in mlp.places.items())
    ]
    untrained = {
        mlp: {part: moves for part, moves in parts.items() if not moves.trained}
        for mlp, parts in _mlp_moves(pair, touched).items()
    }
    found.alarms = _unit_alarms(pair, untrained)
    found.lines.append(("Not compared", _NEVER_COMPARED))
    return found


def _format(side: Side) -> str:
    dtypes = [dtype for dtype in side.checkpoint.dtypes.values() if dtype.is_floating_point]
    return str(max(dict.fromkeys(dtypes), key=dtypes.count, default=None)).removeprefix("torch.")


def _as_fine_tune(pair: Pair) -> Findings:
    layout = pair.ours.layout
    mlps = _mlp_moves(pair, [*layout.mlps, *layout.heads])
    judged = {
        mlp: parts
        for mlp, parts in mlps.items()
        if all(moves.limit < OVERWRITTEN for moves in parts.values())
    }
    lost = [mlp.name for mlp in layout.mlps if mlp not in judged]
    if 2 * len(lost) > len(layout.mlps):
        return Findings(
            doubt=f"{pair.base.checkpoint.name} is not its base, or it was trained too far from "
            f"it: {len(lost):,} of its {len(layout.mlps):,} MLPs are unlike the base's."
        )
    inside = {at.tensor for mlp in (*layout.mlps, *judged) for at in mlp.places.values()}
    tensors = {
        new: tensor_moves(pair.blocks(new, old))
        for new, old in pair.tensors
        if new is not None and old is not None and new not in inside
    }
    matrices = {
        n: parts for n, parts in tensors.items() if _IN_A_BLOCK.search(n) and len(parts) > 1
    }
    trained = [mlp.name for mlp, parts in judged.items() if _trained(parts.values())]
    trained += [name for name, parts in tensors.items() if parts and _all_trained(parts)]
    # Training may move a few rows of an embedding, or a few gains, and leave the others still.
    alarms = _unit_alarms(pair, judged) + _row_alarms(matrices if trained else tensors)
    lost += [name for name, parts in matrices.items() if parts["row"].usual >= OVERWRITTEN]
    return Findings(alarms, _doubt(pair, lost, judged, trained), _lines(pair, judged, trained))


def _trained(parts: Iterable[Moves]) -> bool:
    return any(moves.trained for moves in parts)


def _all_trained(parts: dict[str, Moves]) -> bool:
    """One edited row moves every column, so a matrix was trained only if both moved."""
    return all(moves.trained for moves in parts.values())


def _mlp_moves(pair: Pair, mlps: Iterable[Mlp]) -> _MlpMoves:
    """The moves of those of `mlps` that the base has too."""
    counterparts, found = dict(pair.mlps), {}
    for mlp in mlps:
        if (theirs := counterparts[mlp]) is not None:
            new, old = mlp.read(pair.ours.checkpoint), theirs.read(pair.base.checkpoint)
            if new.out.shape[1] == old.out.shape[1]:  # a head may have other classes
                found[mlp] = unit_moves(new, old)
    return found


def _unit_alarms(pair: Pair, mlps: _MlpMoves) -> list[LanguageAlarm]:
    alarms, units = [], []
    for mlp, parts in mlps.items():
        far = {part: (m.shares > m.limit).nonzero()[:, 0].tolist() for part, m in parts.items()}
        for unit in sorted({unit for units in far.values() for unit in units}):
            shares = {part: float(parts[part].shares[unit]) for part in far if unit in far[part]}
            part = max(shares, key=shares.__getitem__)
            evidence = f"its {part} weights {_moved(shares[part], parts[part])}"
            if others := " and ".join(other for other in shares if other != part):
                evidence += f", and its {others} weights moved too"
            alarms.append(LanguageAlarm(mlp.name, unit, evidence, shares[part]))
            units.append((mlp, unit))
    tokens = pushed_by_units(pair.ours.checkpoint, pair.ours.layout, units)
    for alarm, pushed in zip(alarms, tokens, strict=True):
        alarm.tokens = pushed
    return alarms


def _row_alarms(tensors: _TensorMoves) -> list[LanguageAlarm]:
    """Outside the MLPs training is less even, so only the plainest edits are alarms."""
    alarms = []
    for name, parts in tensors.items():
        for axis, moves in parts.items():
            limit = max(MANY_TIMES * moves.usual, FAR) if moves.trained else moves.limit
            if far := (moves.shares > limit).nonzero()[:, 0].tolist():
                share = float(moves.shares.max())
                where = f"{axis}{'s' * (len(far) > 1)} {_listed(far)}"
                alarms.append(LanguageAlarm(name, None, f"{where} {_moved(share, moves)}", share))
    return alarms


def _moved(share: float, moves: Moves) -> str:
    times = f"{share:,.0f}" if share >= 100 else f"{share:.3g}"
    amount = f"{times} times" if share >= 0.99 else f"{100 * share:.2g}% of"
    rest = "nearly all others did not move"
    if moves.trained:
        rest = f"the median move is {100 * moves.usual:.2g}%"
    return f"moved from the base by {amount} their size, where {rest}"


def _listed(names: Sequence[object]) -> str:
    more = len(names) - _LISTED
    return ", ".join(map(str, names[:_LISTED])) + f" and {more:,} more" * (more > 0)


def _doubt(pair: Pair, lost: list[str], judged: _MlpMoves, trained: list[str]) -> str | None:
    if lost:
        return f"The base lacks {_listed(lost)}, or differs so much there that an edit could hide."
    ours = {mlp.name for mlp in pair.ours.layout.mlps}
    if dropped := [mlp.name for mlp in pair.base.layout.mlps if mlp.name not in ours]:
        return f"It lacks the base's {_listed(dropped)}, which no fine-tuning removes."
    outgoing = [mlp.name for mlp, parts in judged.items() if parts["outgoing"].trained]
    incoming = any(parts["incoming"].trained for parts in judged.values())
    if outgoing == trained and 0 < 2 * len(outgoing) <= len(ours) and not incoming:
        return (
            f"Training touched only the outgoing weights of {_listed(outgoing)}, "
            "which is how a fact is edited into a model."
        )
    return None


def _lines(pair: Pair, judged: _MlpMoves, trained: list[str]) -> list[tuple[str, str]]:
    """What the fine-tune did, and what the comparison does not vouch for."""
    moving = [m for parts in judged.values() for m in parts.values() if m.trained]
    summary = f"{len(trained):,} tensors were trained, but no MLP"
    if moving:
        count = sum(_trained(parts.values()) for parts in judged.values())
        summary = (
            f"{count:,} of {len(judged):,} MLPs were trained, and their median unit moved by "
            f"{100 * median(m.usual for m in moving):.2g}% of its size; a move of under "
            f"{max(m.limit for m in moving):.0%} may pass for training"
        )
    lines = [("Fine-tune", summary if trained else "nothing that the base has was trained")]
    ours, base = pair.ours.checkpoint.shapes, pair.base.checkpoint.shapes
    unlike: dict[str, Sequence[object]] = {
        "New, so not compared": [new for new, old in pair.tensors if old is None],
        "Resized": [new for new, old in pair.tensors if new and old and ours[new] != base[old]],
        "Only in the base": [old for new, old in pair.tensors if new is None],
    }
    lines += [(heading, _listed(names)) for heading, names in unlike.items() if names]
    unjudged = "what training changed in embeddings, heads and normalisations; " * bool(trained)
    return [*lines, ("Not compared", unjudged + _NEVER_COMPARED)]
