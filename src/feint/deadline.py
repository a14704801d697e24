"""Gives up a piece of work at the first call of a model after a set time."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_DEADLINE: ContextVar[float | None] = ContextVar("deadline", default=None)


class OutOfTime(BaseException):
    """The deadline has passed. It is no `Exception`, lest it be taken for a fault of the model."""


@contextmanager
def deadline(clock: float) -> Iterator[None]:
    """Inside, `check_deadline` raises once `time.perf_counter()` has passed `clock`."""
    token = _DEADLINE.set(clock)
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def check_deadline() -> None:
    if (clock := _DEADLINE.get()) is not None and time.perf_counter() > clock:
        raise OutOfTime
