"""The exact key-value cache, allocated once. Callers give positions, so layers can be at different lengths."""

import torch
from torch import Tensor

from glimmer_local.model.attention import Attention
from glimmer_local.model.config import TextConfig

ROLLBACK_ROWS = 16  # a ring keeps this many rows beyond its window, so that the newest can be taken back


class FullLayer:
    def __init__(self, rows: Tensor, attention: Attention) -> None:
        self._rows = rows  # [2 (keys, values), kv heads, context, size]
        self._attention = attention

    def attend(self, q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        """Store k and v [rows, kv heads, size] at positions `start` on, and attend up to each of them."""
        stop = start + len(q)
        keys, values = self._rows[:, :, :stop]
        keys[:, start:], values[:, start:] = k.transpose(0, 1), v.transpose(0, 1)
        return self._attention(q, keys, values, None)


class SlidingLayer:
    def __init__(self, rows: Tensor, attention: Attention, window: int) -> None:
        self._rows = rows  # a ring: position p is row p % capacity
        self._attention, self._window = attention, window

    def attend(self, q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        # New rows are rounded as the stored ones were, so that chunking does not change what a query sees.
        new = torch.stack([k, v]).transpose(1, 2).to(self._rows.dtype)
        keys, values = torch.cat([*self._span(max(0, start - self._window + 1), start), new], dim=2)
        kept = new[:, :, -self._rows.shape[2] :]
        pieces = self._span(start + len(q) - kept.shape[2], start + len(q))
        for piece, rows in zip(pieces, kept.split([piece.shape[2] for piece in pieces], dim=2), strict=True):
            piece.copy_(rows)
        return self._attention(q, keys, values, self._window)

    def _span(self, start: int, stop: int) -> list[Tensor]:
        """The one or two stretches of the ring that hold these positions, in order."""
        capacity = self._rows.shape[2]
        first = start % capacity
        overhang = first + stop - start - capacity
        stretch = self._rows[:, :, first : first + stop - start]
        return [stretch, self._rows[:, :, :overhang]] if overhang > 0 else [stretch]


LayerCache = FullLayer | SlidingLayer


def cache_bytes(config: TextConfig, context: int, dtype: torch.dtype) -> int:
    return sum(_capacities(config, context)) * 2 * config.kv_heads * config.head_size * dtype.itemsize


def allocate_cache(
    config: TextConfig, context: int, dtype: torch.dtype, device: torch.device, attention: Attention
) -> list[LayerCache]:
    # Zeroed, because a system hands out its pages only when they are touched, which might be an hour too late.
    memory = torch.zeros(cache_bytes(config, context, dtype) // dtype.itemsize, dtype=dtype, device=device)
    sizes = [2 * config.kv_heads * rows * config.head_size for rows in _capacities(config, context)]
    shares = (share.view(2, config.kv_heads, -1, config.head_size) for share in memory.split(sizes))
    return [
        SlidingLayer(rows, attention, layer.window) if layer.window else FullLayer(rows, attention)
        for layer, rows in zip(config.layers, shares, strict=True)
    ]


def _capacities(config: TextConfig, context: int) -> list[int]:
    return [min(layer.window + ROLLBACK_ROWS, context) if layer.window else context for layer in config.layers]
