"""Data from a PyTorch Dataset or DataLoader."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from feint.data import unsupported
from feint.data.shards import is_one_hot
from feint.data.source import Chunk, Indices, Source, pick
from feint.errors import FeintError, explained

_ITEMS_AT_ONCE = 32


def check_one_input(batch: Any) -> None:
    """Refuse a batch, or a whole data set, that holds text or several inputs for each label."""
    parts = list(batch) if isinstance(batch, tuple | list) and batch else [batch]
    first = parts[0]
    if isinstance(first, Mapping):
        sign = f"The data gave a dict of {', '.join(map(str, first))}"
        if "input_ids" in first:
            raise unsupported.text(sign)
        if len(first) > (2 if first is batch else 1):
            raise unsupported.several_inputs(sign)
    elif isinstance(first, tuple | list) and first:
        if all(isinstance(one, str) for one in first):
            raise unsupported.text("The inputs are strings")
        if len(parts) == 2 and len(first) > 1 and _same_length([*first, parts[1]]):
            raise unsupported.several_inputs(f"The data gave {len(first)} inputs for each label")
    elif len(parts) > 2 and _same_length(parts):
        # After a label, further parts are notes such as an index. This second part is no label.
        second, last = (math.prod(part.shape[1:]) for part in (parts[1], parts[-1]))
        if second > 1 == last and not is_one_hot(parts[1]):
            sign = f"The data gave {len(parts) - 1} inputs for each label"
            raise unsupported.several_inputs(sign)


def _same_length(parts: list[Any]) -> bool:
    """Whether all of these are batches of one size."""
    shapes: list[Any] = [getattr(part, "shape", ()) for part in parts]
    return all(shapes) and len({shape[0] for shape in shapes}) == 1


def _chunks(loader: Iterable[Any]) -> Iterator[Chunk]:
    fix = "each item must be an (input, label) pair of tensors or arrays, all of one shape"
    with explained("The data could not be read", f"check that every item loads; {fix}"):
        for batch in loader:
            check_one_input(batch)
            if not (isinstance(batch, tuple | list) and len(batch) >= 2):
                raise FeintError(f"The data gave something other than inputs and labels; {fix}.")
            if not all(hasattr(part, "dtype") for part in batch[:2]):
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
    indexed = type(loader) is DataLoader and not isinstance(dataset, IterableDataset)
    if not indexed or not loader.batch_size:
        return Source(name, None, lambda rows: pick(_chunks(loader), rows), class_names=class_names)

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
        return _chunks(in_order)

    return Source(name, len(order), read, class_names=class_names)
