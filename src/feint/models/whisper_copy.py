"""A copy of Whisper that spends its time on the clip, and not on the silence that pads it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.models.whisper import Whisper

#: The padding's keys and values (clips × heads × positions × width), for each attention over it.
Padding = dict[nn.Module, tuple[Tensor, Tensor]]
#: Positions after the clip's end that are still computed. The first few overlap the clip.
_TAIL = 8
#: The encoder has a position for every two frames.
_STRIDE = 2


class WhisperCopy:
    """Teacher forcing with the padding's keys and values held fixed.

    Whisper pads every clip to 30 seconds, and fails without that. But the padding's states move
    little when the clip does, so they are kept from an earlier pass. Logits are exact for the clip
    of that pass; gradients leave out the path through the padding.
    """

    def __init__(self, whisper: Whisper, dtype: torch.dtype) -> None:
        frozen = {id(p): nn.Parameter(p.detach().to(dtype), False) for p in whisper.parameters()}
        self.network = copy.deepcopy(whisper.network, frozen)
        self.front_end, self.dtype = whisper.front_end, dtype

    @torch.no_grad()
    def padding(self, x: Tensor) -> Padding:
        """One pass over the whole window, for clips × samples."""
        kept: Padding = {}
        model, live = self.network.model, self._live(x)
        if live == model.encoder.max_source_positions:
            return kept

        def keep(attention: Any, states: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = _keys_and_values(attention, states)
            kept[attention] = keys[:, :, live:].contiguous(), values[:, :, live:].contiguous()
            return keys, values

        def attend(attention: Any, states: Tensor) -> Tensor:
            return _attend(attention, states, *keep(attention, states))

        encoded = self._encode(x, model.encoder.max_source_positions, attend)
        for layer in model.decoder.layers:
            keep(layer.encoder_attn, encoded)
        return kept

    def __call__(self, x: Tensor, sequences: Tensor, padding: Padding) -> Tensor:
        """The logits that follow each token, as clips × tokens × vocabulary."""

        def attend(attention: Any, states: Tensor, source: Tensor | None = None) -> Tensor:
            own = _keys_and_values(attention, states if source is None else source)
            return _attend(attention, states, *own, padding.get(attention))

        encoded, decoder = self._encode(x, self._live(x), attend), self.network.model.decoder
        states = decoder.embed_tokens(sequences)
        states = states + decoder.embed_positions.weight[: sequences.shape[1]]
        for layer in decoder.layers:
            normed = layer.self_attn_layer_norm(states)
            own = _keys_and_values(layer.self_attn, normed)
            states = states + _attend(layer.self_attn, normed, *own, causal=True)
            normed = layer.encoder_attn_layer_norm(states)
            states = _feed_forward(layer, states + attend(layer.encoder_attn, normed, encoded))
        return self.network.proj_out(decoder.layer_norm(states)).float()

    def _live(self, x: Tensor) -> int:
        """How many of the encoder's positions are computed at every pass."""
        covered = x.shape[1] // (_STRIDE * self.front_end.hop)
        return min(covered + _TAIL, self.network.config.max_source_positions)

    def _encode(self, x: Tensor, count: int, attend: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """The encoder's states at its first positions, as clips × `count` × width."""
        encoder = self.network.model.encoder
        features = self.front_end(x)[..., : _STRIDE * (count + 1)].to(self.dtype)
        states = F.gelu(encoder.conv2(F.gelu(encoder.conv1(features)))).mT[:, :count]
        states = states.contiguous() + encoder.embed_positions.weight[:count]
        for layer in encoder.layers:
            attended = attend(layer.self_attn, layer.self_attn_layer_norm(states))
            states = _feed_forward(layer, states + attended)
        return encoder.layer_norm(states)


def _feed_forward(layer: Any, states: Tensor) -> Tensor:
    return states + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(states))))


def _heads(attention: Any, states: Tensor) -> Tensor:
    return states.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)


def _keys_and_values(attention: Any, states: Tensor) -> tuple[Tensor, Tensor]:
    heads = partial(_heads, attention)
    return heads(attention.k_proj(states)), heads(attention.v_proj(states))


def _attend(
    attention: Any,
    states: Tensor,
    keys: Tensor,
    values: Tensor,
    fixed: tuple[Tensor, Tensor] | None = None,
    causal: bool = False,
) -> Tensor:
    """Attention from `states` (clips × positions × width), also over `fixed` keys and values."""
    queries = _heads(attention, attention.q_proj(states))
    if fixed is None:
        mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=causal)
    else:  # kept apart, so that the backward pass computes nothing for them
        queries = queries * queries.shape[3] ** -0.5
        weights = torch.cat([queries @ keys.mT, queries @ fixed[0].mT], 3).softmax(3)
        own, rest = weights.split([keys.shape[2], fixed[0].shape[2]], 3)
        mixed = own @ values + rest @ fixed[1]
    return attention.out_proj(mixed.transpose(1, 2).flatten(2))
