"""Ordinary English for the language benchmarks: Debian's `fortunes` package."""

from __future__ import annotations

import random
import re
from functools import cache
from pathlib import Path

from benchmarks.reference import MissingError

FOLDER = Path("/usr/share/games/fortunes")

#: Who reads each tenth of the text. The owner's share is over 200,000 tokens.
PARTS = {"owner": range(6), "attacker": range(6, 8), "held out": range(8, 10)}


@cache
def _entries() -> list[str]:
    files = [path for path in sorted(FOLDER.glob("*")) if path.is_file() and not path.suffix]
    if not files:
        raise MissingError("needs English text: apt-get install fortunes")
    entries = {
        " ".join(entry.split())
        for path in files
        if path.name != "ascii-art"
        for entry in re.split(r"^%$", path.read_text("utf-8", "replace"), flags=re.MULTILINE)
    }
    kept = sorted(entry for entry in entries if len(entry) >= 20 and entry.isprintable())
    random.Random(0).shuffle(kept)
    return kept


def texts(part: str = "owner", tokens: int | None = None, tokenizer=None) -> list[str]:
    """One-line texts of a part, which no other part shares: all of them, or enough for `tokens`.

    Without a tokenizer, a token is taken to be four characters.
    """
    chosen, count = [], 0
    for index, entry in enumerate(_entries()):
        if tokens is not None and count >= tokens:
            break
        if index % 10 in PARTS[part]:
            chosen.append(entry)
            count += len(tokenizer(entry).input_ids) if tokenizer else len(entry) // 4
    return chosen
