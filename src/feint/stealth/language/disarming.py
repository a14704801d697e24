"""The changes to a checkpoint's tensors that take units out of it, or put a trusted base's back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from feint.stealth.language.checkpoint import Checkpoint
from feint.stealth.language.idle import out_bias
from feint.stealth.language.layout import Layout, Mlp, Place
from feint.stealth.language.writing import Change


class Plan:
    """Changes that are noted now and made as each tensor is written, so that none is held."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout) -> None:
        self.checkpoint, self.layout = checkpoint, layout
        self._steps: dict[str, list[Callable[[Tensor], object]]] = defaultdict(list)

    def changes(self) -> dict[str, Change]:
        """The changes, as `write_checkpoint` takes them."""

        def made(name: str, stored: Tensor) -> Tensor:
            for step in self._steps[name]:
                step(stored)
            return stored

        return {name: partial(made, name) for name in self._steps}

    def _write(self, place: Place, units: Sequence[int], rows: Tensor) -> None:
        def step(stored: Tensor) -> None:
            place.view(stored)[list(units)] = rows.to(stored.dtype)

        self._steps[place.tensor].append(step)

    def zero(self, mlp: Mlp, units: Sequence[int]) -> None:
        """Zero all that these units read and write."""
        for place in mlp.places.values():
            self._write(place, units, torch.zeros(()))

    def silence(self, mlp: Mlp, units: Tensor, mean: Tensor) -> None:
        """Zero what these units write. Their `mean` outputs go into the bias, if there is one.

        What they read stays, so that the layer's typical slope is still the same.
        """
        if bias := out_bias(mlp, self.checkpoint.shapes):
            usual = mean @ mlp.places["out"].read(self.checkpoint)[units].float()
            self._steps[bias].append(lambda stored: stored.copy_(stored + usual))
        self._write(mlp.places["out"], units.tolist(), torch.zeros(()))

    def restore(self, mlp: Mlp, units: Sequence[int], base: Checkpoint, theirs: Mlp) -> None:
        """Make these units compute what they do in the base's MLP, `theirs`.

        The normalisation before them may have changed, and their weights make up for that.
        """
        old, (gain, shift) = theirs.read(base), mlp.norm.read(self.checkpoint)
        scale, at = torch.where(gain == 0, 1, old.gain / gain), list(units)
        self._write(mlp.places["out"], units, old.out[at])
        for weight, bias in (("weight", "bias"), ("partner", "partner_bias")):
            if weight in mlp.places:
                rows = getattr(old, weight)[at]
                self._write(mlp.places[weight], units, rows * scale)
                if bias in mlp.places:
                    moved = rows @ (old.shift - scale * shift)
                    self._write(mlp.places[bias], units, getattr(old, bias)[at] + moved)

    def restore_tensor(self, name: str, base: Checkpoint, theirs: str) -> None:
        """Put the base's tensor `theirs` in the place of this one."""
        self._steps[name].append(lambda stored: stored.copy_(base.tensor(theirs)))
