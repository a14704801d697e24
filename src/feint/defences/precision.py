"""The precision and the memory layout in which a training step is quickest."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from feint.errors import FeintError, out_of_memory
from feint.models.model import Model

#: bfloat16 pays from so many bytes of activations for each input; sooner for a CPU's convolutions.
_WORTH_BFLOAT16, _WORTH_IN_CONVOLUTIONS = 2**18, 2**15


def _to_channels_last(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        x.to(memory_format=torch.channels_last) if isinstance(x, Tensor) and x.ndim == 4 else x
        for x in args
    )


class MixedPrecision:
    """Runs passes in bfloat16 where that pays, and on a CPU with channels-last activations.

    The weights keep their precision and layout. No timing is involved, so that results repeat.
    """

    def __init__(self, model: Model, activation_bytes: int) -> None:
        self._device = model.device.type
        on_gpu = self._device == "cuda"
        convolutions = [] if on_gpu else [p for p in model.module.modules() if type(p) is nn.Conv2d]
        has_bf16 = torch.cuda.is_bf16_supported if on_gpu else torch.cpu._is_avx512_bf16_supported
        wide = activation_bytes >= (_WORTH_IN_CONVOLUTIONS if convolutions else _WORTH_BFLOAT16)
        self._autocast = wide and model.dtype == torch.float32 and has_bf16()
        self._channels_last = convolutions if self._autocast else []

    def __call__(self, passes: Callable[[], Tensor]) -> Tensor:
        """What `passes` returns. A model that fails goes without the layout, then the precision.

        `view` cannot flatten channels-last activations, and some operations have no bfloat16.
        """
        try:
            with torch.autocast(self._device, torch.bfloat16, self._autocast), ExitStack() as hooks:
                for part in self._channels_last:
                    hooks.enter_context(part.register_forward_pre_hook(_to_channels_last))
                return passes()
        except (FeintError, RuntimeError) as error:
            if not self._autocast or out_of_memory(error):
                raise
        self._autocast, self._channels_last = bool(self._channels_last), []
        return self(passes)
