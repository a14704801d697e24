"""Data from a PyTorch Dataset or DataLoader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from feint.data.readers.batches import Wanted, split_batch
from feint.data.source import Chunk, Indices, Source, pick
from feint.errors import FeintError, explained

_ITEMS_AT_ONCE = 32


def _chunks(loader: Iterable[Any], wanted: Wanted) -> Iterator[Chunk]:
    fix = "each item must be an (input, label) pair or a dict, of tensors or arrays of one shape"
    with explained("The data could not be read", f"check that every item loads; {fix}"):
        for batch in loader:
            x, y = split_batch(batch, wanted)
            if wanted.label == "none" and hasattr(x, "shape"):
                y = np.zeros(len(x), int)
            if y is None:
                raise FeintError(f"The data gave something other than inputs and labels; {fix}.")
            if not (hasattr(x, "shape") and hasattr(y, "dtype")):
                raise FeintError(f"The data gave inputs or labels that are not numbers; {fix}.")
            if len(x) != len(y):
                raise FeintError(f"The data gave more inputs than labels, or fewer; {fix}.")
            yield x, y


def from_dataset(dataset: Any, wanted: Wanted) -> Source:
    """A Dataset of (input, label) pairs, of longer tuples or of dicts."""
    return from_loader(DataLoader(dataset, batch_size=_ITEMS_AT_ONCE), wanted)


def from_loader(loader: DataLoader[Any], wanted: Wanted) -> Source:
    """A DataLoader's inputs in its data set's order, even if it shuffles or drops a last batch."""
    dataset = loader.dataset
    name, class_names = type(dataset).__name__, getattr(dataset, "classes", None)
    if not isinstance(class_names, list | tuple):
        class_names = None
    source = partial(Source, name, labelled=wanted.label != "none", class_names=class_names)
    indexed = type(loader) is DataLoader and not isinstance(dataset, IterableDataset)
    if not indexed or not loader.batch_size:
        return source(None, lambda rows: pick(_chunks(loader, wanted), rows))

    with explained("The data could not be listed", "give a Dataset that has a length"):
        order = sorted(loader.sampler)

    def read(rows: Indices | None) -> Iterator[Chunk]:
        in_order = DataLoader(
            dataset,
            loader.batch_size,
            sampler=order if rows is None else [order[row] for row in rows],
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        return _chunks(in_order, wanted)

    return source(len(order), read)
