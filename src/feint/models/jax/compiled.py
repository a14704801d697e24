"""A JAX function, run and differentiated by JAX itself, on PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

#: A batch is run in parts of this size, so that the function is compiled once.
_PART = 16


class Compiled:
    """Calls a function from a batch to a list of arrays, each batch × ..., with gradients."""

    def __init__(self, function: Callable[[Any], list[Any]], x: Tensor) -> None:
        """`x` is a batch that the function takes."""
        self.forward = jax.jit(function)
        self.backward = jax.jit(lambda x, *gradients: jax.vjp(function, x)[1](list(gradients)))
        alike = np.resize(x[:1].cpu().numpy(), (_PART, *x.shape[1:]))
        among_nan = np.concatenate([alike[:1], np.full_like(alike[1:], np.nan)])
        pairs = zip(self.forward(alike), self.forward(among_nan), strict=True)
        #: Whether an input's output is the same in any batch. If not, batches are run as they are.
        self._separable = all(
            len(one) == _PART and np.array_equal(np.asarray(one)[0], np.asarray(other)[0], True)
            for one, other in pairs
        )

    def __call__(self, x: Tensor) -> list[Tensor]:
        return list(_ThroughJax.apply(x, self))

    def in_parts(self, function: Callable[..., list[Any]], *batches: Tensor) -> list[Tensor]:
        """The results for batches of one length. The last part is padded with its own rows."""
        x, arrays = batches[0], [batch.detach().cpu().numpy() for batch in batches]
        size = _PART if self._separable else len(x)
        parts = [
            function(*(np.resize(one[at : at + size], (size, *one.shape[1:])) for one in arrays))
            for at in range(0, len(x), size)
        ]
        joined = (np.concatenate(results) for results in zip(*parts, strict=True))
        return [torch.from_numpy(one[: len(x)] if self._separable else one).to(x) for one in joined]


class _ThroughJax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, compiled: Compiled) -> tuple[Tensor, ...]:
        ctx.compiled = compiled
        ctx.save_for_backward(x)
        return tuple(compiled.in_parts(compiled.forward, x))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        compiled = ctx.compiled
        try:
            return compiled.in_parts(compiled.backward, *ctx.saved_tensors, *gradients)[0], None
        except (ValueError, TypeError) as error:  # as for a `while_loop` or a callback
            raise RuntimeError("JAX cannot differentiate the function") from error
