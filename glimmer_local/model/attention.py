"""Attention in bounded memory: a run of keys at a time, merged by log-sum-exp.

Queries are [kv heads, group, rows, size], and always stand at the last positions of the keys.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module

import torch
from torch import Tensor

from glimmer_local.model.layers import chunks
from quantized.kernels import select
from quantized.kernels.splits import MAX_ROWS
from quantized.kernels.verify import verified
from quantized.kvarn import TILE, Codec

RUN_KEYS = 4096

# Attention over some of the keys: outputs shaped like the queries, and the float32 log-sum-exp of each one's scores.
Part = tuple[Tensor, Tensor]
# (queries, keys and values [kv heads, 1, keys, size], mask [rows, keys] or None)
Run = Callable[[Tensor, Tensor, Tensor, Tensor | None], Part]
# (rotated queries, records [kv heads, tiles, bytes], how many of their keys the last query sees, their codec)
TileKernel = Callable[[Tensor, Tensor, int, Codec], Part]


def grouped(q: Tensor, kv_heads: int) -> Tensor:
    """From [rows, heads, size]."""
    return torch.unflatten(q, 1, (kv_heads, -1)).permute(1, 2, 0, 3)


def flat(part: Part, dtype: torch.dtype) -> Tensor:
    """To [rows, heads * size]."""
    return part[0].to(dtype).permute(2, 0, 1, 3).flatten(1)


def joined(first: Part, second: Part) -> Part:
    """May overwrite the first."""
    share = torch.sigmoid(second[1] - first[1])[..., None]
    return first[0].float().lerp_(second[0].float(), share), torch.logaddexp(first[1], second[1])


@dataclass(frozen=True)
class Attention:
    run: Run
    tile_kernel: TileKernel | None = None

    def causal(self, q: Tensor, read: Callable[[slice], tuple[Tensor, Tensor]], keys: int) -> Part:
        """`read` gives a run's keys and values, [kv heads, keys, size]."""
        # The last run holds every query's own key, so no row of it is fully masked. Earlier runs need no mask.
        rows = q.shape[2]
        last = max(0, keys - max(rows, RUN_KEYS))
        part = self._attend(q, *read(slice(last, keys)), _mask(q, keys - last) if rows > 1 else None)
        for span in chunks(0, last, RUN_KEYS):
            part = joined(part, self._attend(q, *read(span), None))
        return part

    def windowed(self, q: Tensor, rows: Tensor, window: int, sink: int = 0) -> Part:
        """Each query sees the newest `window` of rows [2, kv heads, keys, size], and the first `sink`."""
        keys = rows.shape[2]
        hidden = q.shape[2] > 1 or keys > window + sink
        return self._attend(q, rows[0], rows[1], _mask(q, keys, window, sink) if hidden else None)

    def around(self, q: Tensor, rows: Tensor, distance: int) -> Part:
        """Each query sees those of rows [2, kv heads, keys, size] that are within a distance, before it or after."""
        return self._attend(q, rows[0], rows[1], _mask(q, rows.shape[2], distance + 1, ahead=distance))

    def packed(self, q: Tensor, records: Tensor, keys: int, codec: Codec) -> Part:
        """Many rows make it worth expanding a run at a time. That is also the tile kernel's twin."""
        if self.tile_kernel and q.shape[2] <= MAX_ROWS:
            return self.tile_kernel(q, records, keys, codec)
        return self.causal(q, lambda span: codec.expand(records, span, q.dtype), keys)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Part:
        k, v = k[:, None].to(q.dtype), v[:, None].to(q.dtype)
        if q.shape[2] > 1:
            return self.run(q, k, v, mask)
        # With one position, the heads that share a key can be the rows of one product.
        out, total = self.run(q.transpose(1, 2), k, v, None if mask is None else mask.expand(q.shape[1], -1))
        return out.transpose(1, 2), total.transpose(1, 2)


def _mask(q: Tensor, keys: int, window: int | None = None, sink: int = 0, ahead: int = 0) -> Tensor:
    rows = q.shape[2]
    padded = -(-keys // 16) * 16  # CUDA's kernel wants each row aligned
    seen = torch.ones(rows, padded, dtype=torch.bool, device=q.device)
    if window:
        seen.triu_(keys - rows - window + 1)[:, :sink] = True
    return q.new_full((rows, padded), -torch.inf).masked_fill_(seen.tril_(keys - rows + ahead), 0)[:, :keys]


def reference_run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The specification. It takes one head at a time, so that its scores are no larger than a few masks."""
    out, total = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
    for kv_head in range(len(q)):
        keys, values = k[kv_head, 0].float(), v[kv_head, 0].float()
        for head, queries in enumerate(q[kv_head]):
            scores = (queries.float() * q.shape[-1] ** -0.5) @ keys.T
            if mask is not None:
                scores += mask
            total[kv_head, head] = scores.logsumexp(-1)
            out[kv_head, head] = scores.sub_(total[kv_head, head, :, None]).exp_() @ values
    return out, total


def fused_run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """torch's fused kernels, by name: the public function does not return the log-sum-exp."""
    aten, shape = torch.ops.aten, (*q.shape[:2], *k.shape[2:])
    k, v = k.expand(shape), v.expand(shape)
    if not q.is_cuda:
        out, total = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)
    elif mask is None and q.dtype != torch.float32 and torch.backends.cuda.is_flash_attention_available():
        out, total, *_ = aten._scaled_dot_product_flash_attention(q, k, v)  # it splits long runs among the SMs
    else:
        bias = None if mask is None else mask.expand(*q.shape[:2], *mask.shape)
        out, total, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)
    return out, total[..., : q.shape[2]]  # the efficient kernel pads its rows


def checked_attention(heads: int, kv_heads: int, size: int, codec: Codec | None, like: Tensor) -> Attention:
    """The fast kernels that match their twins here, for activations of the dtype and device of `like`."""
    generator = torch.Generator().manual_seed(0)
    q = grouped(torch.randn(MAX_ROWS + 1, heads, size, generator=generator).to(like), kv_heads)
    rows = torch.randn(2, kv_heads, RUN_KEYS + 700, size, generator=generator).to(like)

    def read(span: slice) -> tuple[Tensor, Tensor]:
        return rows[0, :, span], rows[1, :, span]

    def exercise(run: Run) -> Callable[[Tensor], Tensor]:
        across_runs, in_window = Attention(run).causal, Attention(run).windowed
        return lambda q: torch.cat([across_runs(q, read, RUN_KEYS + 700)[0], in_window(q, rows[:, :, :13], 7, 2)[0]])

    twin = exercise(reference_run)
    chosen = verified("attention", lambda: exercise(fused_run), twin, [(q[:, :, :1],), (q[:, :, :5],)])
    attention = Attention(reference_run if chosen is twin else fused_run)
    if not codec or select.family(like.device) == "gpu":  # which reads records in its fused blocks
        return attention
    records = torch.empty(kv_heads, 3, codec.record_bytes, dtype=torch.uint8, device=like.device)
    codec.seal(rows[0, :, : 3 * TILE].float(), rows[1, :, : 3 * TILE].float(), records)
    samples = [(q[:, :, :count], records, 2 * TILE + 3, codec) for count in (1, MAX_ROWS)]
    module = "quantized.kernels.cpu.kvarn"
    expanding: TileKernel = attention.packed
    return replace(attention, tile_kernel=verified("kvarn", lambda: import_module(module).attend, expanding, samples))
