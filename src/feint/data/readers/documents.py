"""Text files and tables of text, a row at a time, so that a huge file costs only what is read."""

from __future__ import annotations

import csv
import gzip
import json
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import IO, Any

from feint import limits
from feint.data.readers.sheets import SNIFFED_LINES, delimiter_of, read_sheet
from feint.errors import FeintError, extra

#: A document, or a table's row by its headings.
Row = str | Mapping[Any, Any]
_JSON = (".jsonl", ".ndjson", ".json")
#: What is read of a folder.
_SUFFIXES = (".txt", ".md", ".rst", ".csv", ".tsv", ".parquet", ".xlsx", *_JSON)
#: In characters, the longest document of a text file, and the longest line of a table.
_LONGEST_DOCUMENT, _LONGEST_ROW = 2**16, 2**26


def documents(path: Path) -> Generator[Row]:
    """The documents or rows of a file, which may be gzipped, or of the files in a folder."""
    if not os.path.exists(path):  # noqa: PTH110, Path.exists raises if a long text was given
        raise FeintError(
            f"There is no file {str(path)!r:.200}; name a file of text, or in Python give a list "
            "of strings."
        )
    if path.is_dir():
        for file in sorted(path.rglob("*")):
            hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if _suffix(file) in _SUFFIXES and file.is_file() and not hidden:
                yield from documents(file)
    elif path.suffix.lower() == ".parquet":
        with extra("pyarrow.parquet", "tables").ParquetFile(path, buffer_size=2**20) as table:
            for batch in table.iter_batches(256):
                yield from batch.to_pylist()
    elif path.suffix.lower() == ".xlsx":
        yield from read_sheet(path).to_dict("records")
    else:
        with _opened(path) as text:
            if _suffix(path) in _JSON:
                yield from _json_rows(path, _lines(path, text))
            elif _suffix(path) in (".csv", ".tsv"):
                yield from _csv_rows(path, _lines(path, text))
            else:
                yield from _paragraphs(iter(lambda: text.readline(_LONGEST_DOCUMENT), ""))


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _opened(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


def _lines(path: Path, text: IO[str]) -> Iterator[str]:
    while line := text.readline(_LONGEST_ROW + 1):
        limits.require(f"A line of {path}", len(line), _LONGEST_ROW, "characters or more")
        yield line


def _paragraphs(lines: Iterator[str]) -> Iterator[str]:
    """What lies between blank lines, or each line if the file begins with none between its own."""
    first = list(islice(lines, SNIFFED_LINES))
    by_line = not re.search(r"\n\s*\n", "".join(first).strip())
    held = ""
    for line in chain(first, lines):
        held += line
        if by_line or not line.strip() or len(held) >= _LONGEST_DOCUMENT:
            yield held.strip()
            held = ""
    yield held.strip()


def _json_rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    """JSON Lines, or one JSON list, which is read whole."""
    for at, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if line.strip() in ("[", "{", "[{") or (
            line.lstrip()[0] == "[" and _suffix(path) == ".json"
        ):
            limits.require_file(path, limits.TABLE_BYTES)
            line = "".join([line, *lines])
        try:
            value = json.loads(line, strict=False)
        except ValueError as error:
            raise FeintError(
                f"The JSON from line {at} of {path} is broken ({error}); correct or remove it."
            ) from None
        if not isinstance(value, list):
            yield value
        elif any(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in value):
            yield {"messages": value}
        else:
            yield from value


def _csv_rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    first = list(islice(lines, SNIFFED_LINES))
    if first and re.fullmatch(r"sep=.?\s*", first[0]):  # Excel's hint
        del first[0]
    previous = csv.field_size_limit(_LONGEST_ROW)
    try:
        yield from _named(path, first, lines)
    finally:
        csv.field_size_limit(previous)


def _has_header(rows: list[list[str]], width: int) -> bool:
    """Whether what follows a first line of one cell is a table of this width, under a title."""
    body = list(dropwhile(lambda row: len(row) == 1, rows))
    regular = all(len(row) == width for row in body[:-1])  # the last may have been cut short
    return regular and bool(body) and not any(cell.startswith(" ") for cell in body[0])


def _named(path: Path, first: list[str], rest: Iterable[str]) -> Iterator[Row]:
    """The rows under the header, by its names."""
    delimiter = "\t" if _suffix(path) == ".tsv" else delimiter_of(first)
    sniffed = [row for row in csv.reader(first, delimiter=delimiter) if any(map(str.strip, row))]
    if not sniffed:
        return
    widths = [len(row) for row in sniffed]
    width = max(set(widths), key=widths.count)
    if widths[0] == 1 and not _has_header(sniffed, width):
        width = 1  # one column, whose text has delimiters of its own
    elif 2 * widths.count(width) <= len(widths):
        width = widths[0]
    # A TSV file often has no quoting, and a text that opens a quote would swallow the next rows.
    bare = delimiter == "\t" and all(line.count("\t") == width - 1 for line in first)
    bare &= any(line.count('"') % 2 for line in first)
    quoting: Any = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
    spaced = width > 1  # a lone column's cells are joined again, with their spaces
    reader = csv.reader(
        chain(first, rest), delimiter=delimiter, skipinitialspace=spaced, quoting=quoting
    )
    rows = (row for row in reader if any(map(str.strip, row)))
    header = next((row for row in rows if sum(map(bool, row)) >= min(2, width - 1)), [])
    for row in rows:
        cells = [delimiter.join(row)] if len(header) == 1 else row
        yield {name.strip(): cell for name, cell in zip(header, cells, strict=False)}
