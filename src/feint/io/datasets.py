"""Data from a PyTorch Dataset or DataLoader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from feint.core.errors import FeintError, explained
from feint.io.source import Chunk, Rows, Source, pick

_ITEMS_AT_ONCE = 32


def _chunks(loader: Iterable[Any]) -> Iterator[Chunk]:
    fix = "each item must be an (input, label) pair of tensors or arrays, all of one shape"
    with explained("The data could not be read", f"check that every item loads; {fix}"):
        for batch in loader:
            if not (isinstance(batch, tuple | list) and len(batch) >= 2):
                raise FeintError(f"The data gave something other than inputs and labels; {fix}.")
            if not all(isinstance(part, Tensor) or hasattr(part, "dtype") for part in batch[:2]):
                raise FeintError(f"The data gave inputs or labels that are not numbers; {fix}.")
            if len(batch[0]) != len(batch[1]):
                raise FeintError(f"The data gave more inputs than labels, or fewer; {fix}.")
            yield batch[0], batch[1]


def from_dataset(dataset: Any) -> Source:
    """A Dataset of (input, label) pairs."""
    return from_loader(DataLoader(dataset, batch_size=_ITEMS_AT_ONCE))


def from_loader(loader: DataLoader[Any]) -> Source:
    """A DataLoader's inputs in its data set's order, even if it shuffles or drops a last batch."""
    dataset = loader.dataset
    name, class_names = type(dataset).__name__, getattr(dataset, "classes", None)
    if not isinstance(class_names, list | tuple):
        class_names = None
    if (
        type(loader) is not DataLoader
        or isinstance(dataset, IterableDataset)
        or not loader.batch_size
    ):
        return Source(name, None, lambda rows: pick(_chunks(loader), rows), class_names=class_names)

    with explained("The data could not be listed", "give a Dataset that has a length"):
        order = sorted(loader.sampler)

    def read(rows: Rows | None) -> Iterator[Chunk]:
        in_order = DataLoader(
            dataset,
            loader.batch_size,
            sampler=order if rows is None else [order[row] for row in rows],
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        return _chunks(in_order)

    return Source(name, len(order), read, class_names=class_names)
