"""Tables from CSV, TSV, Parquet and xlsx files, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from feint import limits
from feint.errors import FeintError, explained, extra

if TYPE_CHECKING:
    import pandas as pd

SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
#: What stands for a missing value in any column, and what does where no word is expected.
NOT_AVAILABLE = {"", "na", "n/a", "nan", "null", "#n/a", "<na>"}
MISSING = NOT_AVAILABLE | {"?", "-"}
#: The delimiter is the one that splits most of so many lines into the same number of cells.
SNIFFED_LINES = 200


def read_sheet(path: Path) -> pd.DataFrame:
    """The table in a file. Its index is each row's line in the file, for messages."""
    pandas = extra("pandas", "tables")
    limits.require_file(path, limits.TABLE_BYTES)
    with explained(f"{path} cannot be read", "save it again, and a text file as UTF-8"):
        if path.suffix.lower() == ".parquet":
            about = extra("pyarrow.parquet", "tables").read_metadata(path)
            stored = sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups))
            size = max(stored, 8 * about.num_rows * about.num_columns)
            limits.require(path, size, limits.TABLE_BYTES, "bytes unpacked")
            frame = pandas.read_parquet(path)
            return frame.set_axis(range(1, len(frame) + 1))
        if path.suffix.lower() == ".xlsx":
            extra("openpyxl", "tables")
            sheets = pandas.read_excel(
                path, sheet_name=None, header=None, dtype=str, keep_default_na=False
            )
            filled = [sheet for sheet in sheets.values() if not sheet.empty]
            if len(filled) != 1:
                raise FeintError(f"{path} has {len(filled)} sheets with data; keep just one.")
            if (errors := filled[0].isna().any(axis=1)).any():
                raise FeintError(
                    f"Row {errors.argmax() + 1} of {path} has an error, such as #DIV/0! or #N/A; "
                    "correct that cell, or empty it if the value is missing."
                )
            return _frame(path, filled[0].to_numpy().tolist())
        sniffed = path.read_text(encoding="utf-8-sig").splitlines()[:SNIFFED_LINES]
    with explained(f"{path} cannot be read", "save it again as CSV"):
        delimiter = delimiter_of(sniffed)
        with path.open(encoding="utf-8-sig") as file:
            return _frame(path, list(csv.reader(file, delimiter=delimiter, skipinitialspace=True)))


def delimiter_of(sniffed: list[str]) -> str:
    """What separates the cells in the first lines of a file."""

    def regularity(delimiter: str) -> tuple[int, int]:
        rows = csv.reader(sniffed, delimiter=delimiter)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    return max("\t;,|", key=regularity)


def read_list(path: Path, option: str) -> list[str]:
    """The entries of a text file, one a line, or of a CSV or TSV file's only column."""
    with explained(f"{option} {path} cannot be read", "give a UTF-8 file, one class a line"):
        limits.require_file(path, limits.TABLE_BYTES)
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
        if path.suffix.lower() not in (".csv", ".tsv"):
            return [re.sub(r'^"(.+)"$', r"\1", line) for line in lines if line]
        lines = ["" if re.fullmatch("sep=.?", line) else line for line in lines]  # Excel's hint
        delimiter = next((d for d in "\t;" if all(d in line for line in lines if line)), ",")
        delimiter = "\t" if path.suffix.lower() == ".tsv" else delimiter
        cells = csv.reader(lines, delimiter=delimiter)
        rows = [[cell.strip() for cell in row if cell.strip()] for row in cells]
    for at, row in enumerate(rows, 1):
        if len(row) > 1:
            raise FeintError(
                f"Line {at} of {path} has {len(row)} columns; give {option} one class a line, with "
                "no index or heading."
            )
    return [row[0] for row in rows if row]


def _frame(path: Path, rows: list[list[str]]) -> pd.DataFrame:
    """Rows of cells as a DataFrame, without empty rows and columns or a title above the header."""
    lines = {at: [cell.strip() for cell in row] for at, row in enumerate(rows, 1)}
    lines = {at: row for at, row in lines.items() if any(row)}
    filled = {at: sum(map(bool, row)) for at, row in lines.items()}
    usual = Counter(filled.values()).most_common(1)[0][0] if lines else 0
    first = next((at for at in lines if filled[at] >= max(usual - 1, min(2, usual))), None)
    if first is None:
        raise FeintError(f"{path} is empty; give a header, then a row for each input.")
    header = lines[first]
    positions = [*map(str, range(len(header)))]  # as pandas names the columns of an array
    if header != positions and all(re.fullmatch(r"[-+\d.,eE]*", name) for name in header):
        fix = "put the columns' names above them"
        raise FeintError(f"Line {first} of {path} holds numbers; {fix}.")
    body = {at: row for at, row in lines.items() if at > first}
    # The first column has no name where it is a saved index.
    keep = [at for at, name in enumerate(header) if name and not name.startswith("Unnamed: ")]
    for at, row in body.items():
        if keep and len(row) <= keep[-1]:
            raise FeintError(
                f"Line {at} of {path} ends before the column {header[keep[-1]]}; give it a cell "
                "for each column, empty where a value is missing, or remove it."
            )
        if any(cell for place, cell in enumerate(row) if place and place not in keep):
            raise FeintError(
                f"Line {at} of {path} has a value under no heading; name or remove it."
            )
    names = [header[at] for at in keep]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise FeintError(f"{path} has two columns called {repeated[0]}; rename one.")
    cells = [[row[at] for at in keep] for row in body.values()]
    return extra("pandas", "tables").DataFrame(cells, index=list(body), columns=names, dtype=object)


def _is_missing(column: pd.Series[Any]) -> pd.Series[bool]:
    if column.dtype.kind in "biuf":
        return column.isna()
    return column.isna() | column.astype(str).str.lower().isin(MISSING)


def require_filled(column: pd.Series[Any]) -> None:
    """Refuse a column with a missing value."""
    if (missing := _is_missing(column)).any():
        raise FeintError(
            f"Row {column.index[missing][0]} has no value for {column.name}; fill it in, or "
            "remove the row."
        )


def as_numbers(column: pd.Series[Any]) -> NDArray[np.float64] | None:
    """The column as numbers, NaN where missing, or None if it is text. A mixture is an error."""
    present, numbers = ~_is_missing(column).to_numpy(), np.full(len(column), np.nan)
    if present.any():
        if (parsed := _parse_numbers(column[present])) is None:
            return None
        numbers[present] = parsed
    if (infinite := np.isinf(numbers)).any():
        raise FeintError(
            f"Row {column.index[infinite][0]} has an infinite value for {column.name}; put a "
            "number in its place, or remove the row."
        )
    return numbers


def _parse_numbers(column: pd.Series[Any]) -> pd.Series[float] | None:
    if column.dtype.kind in "biuf":
        return column.astype(float)
    if (
        extra("pandas", "tables")
        .to_numeric(text := column.astype(str), errors="coerce")
        .notna()
        .all()
    ):
        return text.astype(float)
    text = text.str.normalize("NFKC").str.replace("\u2212", "-")
    if (truths := text.str.lower()).isin(("true", "false")).all():
        return (truths == "true").astype(float)
    # A separator of thousands is plain to see if it is a space, is repeated or has decimals after.
    text = text.str.replace(r"(?<=\d)[ '](?=\d{3}(?!\d))", "", regex=True)
    for group, point in (",.", ".,"):
        sure = rf"[-+]?\d{{1,3}}(\{group}\d{{3}})+(\{point}\d+|\{group}\d{{3}})"
        any_form = rf"[-+]?(\d+|\d{{1,3}}(\{group}\d{{3}})+)(\{point}\d+)?"
        if text.str.fullmatch(sure).any() and text.str.fullmatch(any_form).all():
            text = text.str.replace(group, "").str.replace(point, ".")
    commas = text.str.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
    if commas.any() and not text.str.contains(".", regex=False).any():
        if text[commas].str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all():
            raise FeintError(
                f"{text[commas].iloc[0]} in row {text.index[commas][0]} of {column.name} could "
                "have a decimal comma or a thousands separator; write it with a point, or with "
                "neither."
            )
        text = text.str.replace(",", ".")
    bad = extra("pandas", "tables").to_numeric(text, errors="coerce").isna()
    if not bad.any():
        return text.astype(float)
    if bad.mean() < 0.5 or text.str.fullmatch(r"\W{0,2}\d[\d\W]*").all():
        raise FeintError(
            f"{column[bad].iloc[0]!r} in row {column.index[bad][0]} of {column.name} is not a "
            "plain number; correct it, or remove the row or column."
        )
    return None
