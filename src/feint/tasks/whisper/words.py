"""Compares transcripts by their words, without regard to case or punctuation."""

from __future__ import annotations

import re
import unicodedata

#: Unicode counts these as punctuation, but they are spoken. The last stands for a decimal point.
_SPOKEN = "%&#@\u00b7"


def _parse(text: str) -> tuple[str, dict[int, str]]:
    """The letters of a text, and the spaces and punctuation that stand before each position."""
    text = re.sub(r"(?<=\d)\.(?=\d)", _SPOKEN[-1], unicodedata.normalize("NFKC", text).casefold())
    kept, gaps = "", dict[int, str]()
    for char in text:
        if char.isspace() or (unicodedata.category(char)[0] == "P" and char not in _SPOKEN):
            gaps[len(kept)] = gaps.get(len(kept), "") + char
        else:
            kept += char
    return kept, {at: gap for at, gap in gaps.items() if 0 < at < len(kept)}


def letters(text: str) -> str:
    """The text in lower case, without spaces or punctuation."""
    return _parse(text)[0]


def same_words(one: str, other: str) -> bool:
    """Punctuation may stand for a space or for none: "e-mail" is both "e mail" and "email"."""
    (first, gaps), (second, others) = _parse(one), _parse(other)
    unmatched = ((gaps | others)[at] for at in gaps.keys() ^ others.keys())
    return first == second and not any(gap.isspace() for gap in unmatched)
