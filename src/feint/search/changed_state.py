"""The state of a search in which a picture is changed first, and any noise is added to that."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from feint.data.grid import Grid
from feint.engine.runtime import Runtime
from feint.runs.fingerprints import digest
from feint.search.state import AttackState
from feint.threats.threat import Threat
from feint.threats.transforms import Changes

#: The hexadecimal digits of a digest that make a key.
_KEY_DIGITS = 15


def pattern_keys(changes: Changes, x: Tensor, seed: int) -> Tensor:
    """For each picture, the key (batch) that fixes its pattern of noise or fog.

    It follows from the picture itself, so it is the same in any sample, shard or order.
    """
    if not changes.random:
        return torch.zeros(len(x), dtype=torch.long, device=x.device)
    keys = [int(digest([picture, str(seed)])[:_KEY_DIGITS], 16) for picture in x.cpu()]
    return torch.tensor(keys, dtype=torch.long, device=x.device)


class ChangedState(AttackState):
    """An example is its `parameters`, the picture that they make, and a point around that.

    The picture is its row of `origins`, and `threat` limits the noise on top. With a radius of
    zero, the example is the changed picture itself.
    """

    def __init__(
        self,
        changes: Changes,
        keys: Tensor,
        runtime: Runtime,
        threat: Threat,
        x: Tensor,
        y: Tensor,
        seed: int,
        on_batch: Callable[[AttackState], None] = lambda _: None,
        outcomes: int | None = None,
    ) -> None:
        super().__init__(runtime, threat, x, y, seed, on_batch, outcomes=outcomes)
        self.changes, self.keys, self._seed, self.origins = changes, keys, seed, x.clone()
        #: Inputs × P, in float64. They change nothing where there is no example.
        self.parameters = changes.identity.to(x.device).repeat(len(x), 1)

    def changed(self, inputs: Tensor, parameters: Tensor) -> Tensor:
        """The inputs' pictures, each changed by its row of `parameters` (inputs × P)."""

        def make(rows: Tensor) -> Tensor:
            these = inputs[rows]
            return self.changes.apply(self.x[these], parameters[rows], keys=self.keys[these])

        return self.runtime.batches.map(torch.arange(len(inputs)).to(inputs), make)

    def unchanged(self) -> AttackState:
        """The very state in which an audit of the noise alone would begin."""
        given = self.runtime, self.threat, self.x, self.y, self._seed
        return AttackState(*given, lambda _: self.on_batch(self), outcomes=self.outcomes)

    def around(self, inputs: Tensor, parameters: Tensor) -> AttackState:
        """A state for a search of the noise around the inputs' changed pictures."""
        given = self.threat, self.changed(inputs, parameters), self.y[inputs], self.next_seed()
        part = AttackState(
            self.runtime, *given, lambda _: self.on_batch(self), outcomes=self.outcomes
        )
        # A change may give a wrong answer that is not the goal, and the noise may go on from there.
        fooled = self.runtime.goal.fooled(part.outputs, part.y).nonzero()[:, 0]
        part.correct, part.alive = torch.ones_like(part.alive), torch.ones_like(part.alive)
        part.mark_fooled(fooled, part.x[fooled], part.outputs[fooled], "the change alone")
        return part

    def adopt(
        self,
        inputs: Tensor,
        parameters: Tensor,
        part: AttackState,
        name: str,
        by_parts: bool = False,
    ) -> None:
        """Take the examples of `part`, whose rows are the inputs, changed by these parameters.

        Where pictures are lost `by_parts`, an example that leaves fewer replaces an earlier one.
        """
        goal, found = self.runtime.goal, part.correct & ~part.alive & self.correct[inputs]
        better = self.alive[inputs]
        if by_parts:
            better |= goal.answers(part.after, part.y) < goal.answers(self.after[inputs], part.y)
        if not len(rows := (found & better).nonzero()[:, 0]):
            return
        kept = inputs[rows]
        self.parameters[kept], self.origins[kept] = parameters[rows], part.x[rows]
        self.mark_fooled(kept, part.points[rows], part.after[rows], name)

    def try_noise(self) -> None:
        """Give each survivor one random change within the limits."""
        if len(inputs := self.survivors()):
            generator = torch.Generator().manual_seed(self.next_seed())
            parameters = self.changes.sample(len(inputs), generator).to(self.parameters)
            self.adopt(inputs, parameters, self.around(inputs, parameters), "a random change")
        self.noisy &= self.alive

    def try_earlier(self, inputs: Tensor, points: Tensor, parameters: Mapping[str, Tensor]) -> None:
        """Try an earlier run's parameters within these limits, and its noise on top of them."""
        changes, mine = self.changes, self.changes.identity.repeat(len(inputs), 1)
        for at, name in enumerate(changes.names):
            mine[:, at] = parameters.get(name, mine[:, at])
        mine = mine.nan_to_num(0.0).clamp(changes.low, changes.high).to(self.parameters)
        part = self.around(inputs, mine)
        if self.threat.eps:
            part.try_points(torch.arange(len(inputs)).to(inputs), points, "warm start")
        self.adopt(inputs, mine, part, "warm start")

    def among(
        self, inputs: Tensor, radii: Tensor, outcomes: int, y: Tensor | None = None
    ) -> ChangedState:
        given = self.threat, self.x[inputs], self.y[inputs] if y is None else y, self.next_seed()
        more = self.runtime, *given, lambda _: self.on_batch(self), outcomes
        return ChangedState(self.changes, self.keys[inputs], *more)

    def for_file(self, grid: Grid) -> tuple[Tensor, Tensor]:
        """A changed picture is rounded to the grid, as a camera's is, and its noise moves along."""
        rounded = grid.values(grid.levels(self.origins).round_(), self.x.dtype)
        return rounded, rounded + (self.points - self.origins)
