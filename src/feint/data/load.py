"""Opens data of any supported format as a `Source`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from feint.data import unsupported
from feint.data.readers import (
    arrays,
    coco,
    datasets,
    folders,
    images,
    listings,
    segmentation,
    sheets,
    tables,
)
from feint.data.readers.batches import Parts, Wanted, split_batch
from feint.data.readers.images import InputSpec
from feint.data.readers.label_columns import split_any_labels
from feint.data.shards import as_inputs, as_tensor
from feint.data.source import Chunk, Indices, Source
from feint.errors import FeintError, explained, shape_text

_FORMS = "give arrays (.npz, .npy), a table (.csv, .tsv, .xlsx, .parquet) or pictures or clips"


def open_data(
    data: Any, input_spec: InputSpec, label: str | None = None,
    expected: tables.Expected | None = None, numerals: Sequence[str] = (),
    wanted: Wanted | None = None,
) -> tuple[Source, tables.Table | None]:  # fmt: skip
    """A source for a path, inputs with or without labels, a Dataset or a DataLoader.

    `label` names the labels' column, array or file. A table comes back with its columns, as they
    are `expected` by the model. `numerals` are class names that are numbers. `wanted` says
    which parts of a batch are the model's inputs.
    """
    name, expected, typed = type(data).__name__, expected or tables.Expected(), False
    wanted = replace(wanted or Wanted(), label=label)
    if isinstance(data, str | os.PathLike):
        typed = Path(data).suffix.lower() != ".parquet"
        name, data = str(data), _from_path(Path(data).expanduser(), input_spec, wanted, numerals)
        if isinstance(data, Source):
            return data, None
    if hasattr(data, "columns"):
        frame, y = split_any_labels(
            data, label, expected.columns, numerals, input_spec.several_labels
        )
        return tables.from_frame(name, frame, y, expected, typed)
    data = (data, None) if hasattr(data, "shape") else data
    sequence = isinstance(data, tuple | list)
    if sequence and len(data) == 2 and hasattr(data[0], "columns"):
        return tables.from_frame("DataFrame", data[0], data[1], expected)
    if sequence and len(data) == 2 and hasattr(data[0], "shape") and not wanted.perturb:
        return _resized(arrays.from_arrays(*data), input_spec), None
    if wanted.perturb and isinstance(data, tuple) and data and isinstance(data[-1], list):
        with explained("The labels are not an array", "give one label for each input"):
            data = (*data[:-1], np.asarray(data[-1]))
    if isinstance(data, Mapping) or (
        sequence and data and any(hasattr(data[at], "shape") for at in (0, -1))
    ):
        x, y = split_batch(data, wanted)
        if hasattr(x, "shape") and (isinstance(data, Mapping | tuple) or isinstance(x, Parts)):
            return _resized(arrays.from_arrays(x, None if label == "none" else y), input_spec), None
    if isinstance(data, DataLoader):
        return _resized(datasets.from_loader(data, wanted), input_spec), None
    if sequence or isinstance(data, Dataset):
        return _resized(datasets.from_dataset(data, wanted), input_spec), None
    raise FeintError(
        f"The data is a {name}; give a pair (inputs, labels), a Dataset, a DataLoader or a path."
    )


def _from_path(path: Path, input_spec: InputSpec, wanted: Wanted, numerals: Sequence[str]) -> Any:
    """A `Source`, or a DataFrame whose labels are still to be split off."""
    suffix, label = path.suffix.lower(), wanted.label
    if not path.exists():
        raise FeintError(f"{path} does not exist; {_FORMS}.")
    flat = path.is_dir() and not any(e.is_dir() and e.name[0] not in "._" for e in path.iterdir())
    if suffix == ".npy" or (flat and any(path.glob("*.npy"))):
        return _resized(arrays.from_npy(path, label), input_spec)
    if path.is_dir():
        return folders.from_folder(path, input_spec, label)
    if suffix == ".json":
        return coco.from_coco(path, input_spec)
    if suffix in folders.SUFFIXES:
        return folders.from_files(path.parent, [path.name], None, input_spec, str(path))
    if suffix == ".npz":
        return _resized(arrays.from_npz(path, wanted), input_spec)
    if suffix not in sheets.SUFFIXES:
        raise FeintError(f"{path} is not a kind of data that Feint reads; {_FORMS}.")
    if suffix == ".parquet" and (source := listings.from_parquet(path, label, input_spec)):
        return source
    frame = sheets.read_sheet(path)
    return listings.from_paths(path, frame, label, input_spec, numerals) or frame


def read_input(path: Path, input_spec: InputSpec, dtype: torch.dtype) -> Tensor:
    """One input, from an image or an `.npy` file."""
    with explained(f"{path} cannot be read", "give an image, or an .npy file of one input"):
        if path.suffix.lower() == ".npy":
            values = np.load(path, allow_pickle=False)
        else:
            values = images.opened(path, path, lambda image: images.to_array(image, input_spec))
    return as_inputs(as_tensor(values)[None], torch.tensor([0]), None, dtype)[0]


def _resized(source: Source, input_spec: InputSpec) -> Source:
    """Arrays of pictures, brought to the size that the model asks for."""
    if input_spec.channels == 3 and not source.labelled and source.size:
        x = next(source.read(None))[0]
        shape, stored = (source.size, *x.shape[1:]), input_spec.size or "uint8" in str(x.dtype)
        if len(shape) == 3 and (shape[0] == 3 or (shape[2] == 3 and stored)):
            raise unsupported.batch_axis(shape_text(shape))
    if input_spec.masks:
        return segmentation.from_arrays(source, input_spec)
    if input_spec.size is None:
        return source

    def fit(chunk: Chunk) -> Iterator[Chunk]:
        x, y = as_tensor(chunk[0]), chunk[1]
        if x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3):
            x = x.permute(0, 3, 1, 2)
        if x.shape[2:] == input_spec.size:
            yield x, y
            return
        for at, picture in enumerate(images.resized(x, input_spec)):
            yield picture[None], y[at : at + 1]

    def read(rows: Indices | None) -> Iterator[Chunk]:
        return (part for chunk in source.read(rows) for part in fit(chunk))

    return replace(source, read=read, cheap=False)
