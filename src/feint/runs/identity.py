"""Which model a run is about, and what kind of model that is."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct


class Identity(Struct):
    """The digests of a model's `weights` and `code`, its task, and the `shape` of one input.

    `network` says that it has layers which Feint can read, unlike an estimator or a function.
    A language model has one digest, in `weights`, and neither a task nor a shape.
    """

    weights: str
    code: str
    task: str
    network: bool
    data: Literal["table", "sound", "text", "arrays"]
    shape: list[int]
