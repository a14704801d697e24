"""Which model a run is about, and what kind of model that is."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

#: A network has layers that Feint can read. A function may hide some, and an estimator has none.
Form = Literal["network", "estimator", "function"]


class Identity(Struct):
    """The digests of a model's `weights` and `code`, its task, and the `shape` of one input.

    A language model has one digest, in `weights`, and neither a task nor a shape.
    """

    weights: str
    code: str
    task: str
    form: Form
    data: Literal["table", "sound", "text", "arrays"]
    shape: list[int]
