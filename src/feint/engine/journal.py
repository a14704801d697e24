"""Records the outcomes of a search's costly steps, so that an interrupted one can resume.

The search is the same each time from the same seed. Only the outcomes of its runs need be kept.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from feint.models.model import Cost

Note = dict[str, Any]
#: Takes some notes, and before them the number of earlier ones that they follow.
Save = Callable[[int, list[Note]], None]
#: How often new notes are handed over for saving.
SAVE_SECONDS = 15.0


class Journal:
    """With nowhere to `save`, it only runs the work."""

    def __init__(self, notes: Iterable[Note] = (), save: Save | None = None) -> None:
        self._old, self._save = deque(notes), save
        self._new: list[Note] = []
        self._saved, self._saved_at = 0, time.monotonic()

    def once(
        self,
        tag: Tensor,
        generator: torch.Generator,
        cost: Cost,
        work: Callable[[], tuple[Tensor, ...]],
    ) -> tuple[Tensor, ...]:
        """The outcome of `work`, which may change nothing but generators and the cost.

        `tag` names its rows. If the notes have other rows, as after another batch size or device,
        they end.
        """
        if self._save is None:
            return work()
        device, old, shared = tag.device, self._old, torch.default_generator
        if tag.is_cuda:
            shared = torch.cuda.default_generators[device.index]
        if old and old[0]["on"] == device.type and torch.equal(old[0]["tag"], tag.cpu()):
            note, self._saved = old.popleft(), self._saved + 1
            generator.set_state(note["own"]), shared.set_state(note["shared"])
            cost.forward += note["forward"]
            cost.backward += note["backward"]
            return tuple(part.to(device) for part in note["outcome"])
        self._old.clear()
        forward, backward, outcome = cost.forward, cost.backward, work()
        self._new.append(
            {
                "tag": tag.to("cpu", copy=True),
                "on": device.type,
                "outcome": [part.to("cpu", copy=True) for part in outcome],
                "own": generator.get_state(),
                "shared": shared.get_state(),
                "forward": cost.forward - forward,
                "backward": cost.backward - backward,
            }
        )
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.flush()
        return outcome

    def flush(self) -> None:
        if self._save is not None and self._new:
            self._save(self._saved, self._new)
        self._saved += len(self._new)
        self._new, self._saved_at = [], time.monotonic()
