"""Images from a table: a CSV of paths and labels, or Parquet in Hugging Face's style."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from feint import limits
from feint.data.labels import NAMES, read_labels
from feint.data.readers import folders, images
from feint.data.readers.images import InputSpec
from feint.data.readers.label_columns import split_any_labels
from feint.data.source import Chunk, Indices, Source
from feint.errors import FeintError, explained, extra

if TYPE_CHECKING:
    import pandas as pd

_ROWS_AT_ONCE = 64
#: The type of a column that lists plain values in each cell, as it may a row's labels.
_LIST = re.compile(r"\w*list<[^<>]*>(\[\d+\])?")


def from_paths(
    path: Path,
    frame: pd.DataFrame,
    label: str | None,
    input_spec: InputSpec,
    numerals: Sequence[str],
) -> Source | None:
    """The images that a column names, relative to the table; or None if no column names any."""
    suffixes = tuple(folders.SUFFIXES)
    are_files = {name: frame[name].astype(str).str.lower().str.endswith(suffixes) for name in frame}
    columns = [str(name) for name, flags in are_files.items() if flags.mean() > 0.5]
    if not columns:
        return None
    if len(columns) > 1:
        raise FeintError(
            f"{path} names files in both {columns[0]} and {columns[1]}, but a listing has "
            "one file a row, with its label; for masks, give a folder that holds images and masks."
        )
    (column,) = columns
    if len(odd := frame[column][~are_files[column]]):
        raise FeintError(
            f"{odd.iloc[0]!r} in row {odd.index[0]} of {path} is not a picture or a clip; correct "
            "it, or remove the row."
        )
    if label is None and len(frame.columns) == 2:
        label = next(str(name) for name in frame.columns if name != column)
    _, y = split_any_labels(frame, label, [column], numerals, input_spec.several_labels, True)
    names = [folders.listed_file(path.parent, str(cell)) for cell in frame[column]]
    return folders.from_files(path.parent, names, y, input_spec, str(path))


def from_parquet(path: Path, label: str | None, input_spec: InputSpec) -> Source | None:
    """The images in a column of encoded bytes, a batch at a time; or None if there is none."""
    parquet = extra("pyarrow.parquet", "tables")
    with explained(f"{path} cannot be read", "save it again as Parquet"):
        schema = parquet.read_schema(path)
        nested = {
            f.name: [f.type.field(at).name for at in range(f.type.num_fields)] for f in schema
        }
        found = [f.name for f in schema if "bytes" in nested[f.name] or "binary" in str(f.type)]
        if not found:
            return None
        about = parquet.read_metadata(path)
        for at in range(about.num_row_groups):
            size = about.row_group(at).total_byte_size
            limits.require(f"A row group of {path}", size, limits.TABLE_BYTES)
        limits.require(path, 8 * about.num_rows, limits.TABLE_BYTES, "bytes of labels")
        plain = [name for name in schema.names if name not in found and not nested[name]]
        lists = [f.name for f in schema if _LIST.fullmatch(str(f.type))]
        several = input_spec.several_labels
        if (label or next((name for name in lists if name.lower() in NAMES), None)) in lists:
            several = several or ()
        frame = parquet.read_table(path, columns=plain + lists * (several is not None)).to_pandas()
        rest, y = split_any_labels(frame, label, (), (), several, True)
        hub = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = hub.get("info", {}).get("features", {})
    if len(found) > 1:
        raise FeintError(
            f"{path} has images in both {found[0]} and {found[1]}, but Feint reads only one "
            "such column; keep one, or for masks give a folder that holds images and masks."
        )
    column = next((name for name in frame.columns if name not in rest.columns), None)
    labels, folders = read_labels(y, about.num_rows)

    def pages(rows: Indices) -> Iterator[images.Page]:
        wanted = set(rows.tolist())
        with explained(f"{path} cannot be read", "save it again as Parquet"):
            batches = parquet.ParquetFile(path).iter_batches(_ROWS_AT_ONCE, columns=found)
            for at, cell in enumerate(c for batch in batches for c in batch.column(0).to_pylist()):
                if at in wanted:
                    content = cell["bytes"] if isinstance(cell, dict) else cell
                    yield images.Page(f"Row {at} of {path}", io.BytesIO(content))

    def read(rows: Indices | None) -> Iterator[Chunk]:
        rows = np.arange(about.num_rows) if rows is None else rows
        return images.decoded(lambda: pages(rows), labels[rows], input_spec)

    names = (feature := features.get(column, {})).get("feature", feature).get("names")
    return Source(
        str(path), about.num_rows, read, labelled=y is not None, folders=folders, class_names=names
    )
