"""Causal attention in bounded memory: a run of keys at a time, merged by log-sum-exp."""

from collections.abc import Callable

import torch
from torch import Tensor

from glimmer_local.model.layers import chunks
from quantized.kernels.verify import verified

RUN_KEYS = 4096

# (queries [kv heads, group, rows, size], keys and values [kv heads, 1, keys, size], mask [rows, keys] or None)
#   -> (outputs shaped like the queries, float32 log-sum-exp of the scores [kv heads, group, rows])
Run = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]


class Attention:
    def __init__(self, run: Run) -> None:
        self._run = run

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        """q [rows, heads, size] stands at the last positions of k and v [kv heads, keys, size].

        With a window, the keys must begin no earlier than the first query's window does.
        """
        (rows, heads, size), (kv_heads, keys, _) = q.shape, k.shape
        grouped = q.view(rows, kv_heads, heads // kv_heads, size).permute(1, 2, 0, 3)
        if rows == 1:  # no mask, so the heads that share a key can be the rows of one product
            grouped = grouped.transpose(1, 2)

        def attend(span: slice, mask: Tensor | None) -> tuple[Tensor, Tensor]:
            return self._run(grouped, k[:, None, span].to(q.dtype), v[:, None, span].to(q.dtype), mask)

        # The last run holds every query's own key, so no row of it is fully masked. Earlier runs need no mask.
        last = 0 if window else max(0, keys - max(rows, RUN_KEYS))
        out, total = attend(slice(last, keys), _mask(q, keys - last, window) if rows > 1 else None)
        for span in chunks(0, last, RUN_KEYS):
            part, weight = attend(span, None)
            out = out.float().lerp_(part.float(), torch.sigmoid(weight - total)[..., None])
            total = torch.logaddexp(total, weight)
        return out.to(q.dtype).reshape(heads, rows, size).transpose(0, 1).reshape(rows, heads * size)


def _mask(q: Tensor, keys: int, window: int | None) -> Tensor:
    rows = len(q)
    padded = -(-keys // 16) * 16  # CUDA's kernel wants each row aligned
    seen = torch.ones(rows, padded, dtype=torch.bool, device=q.device).tril_(keys - rows)
    if window:
        seen.triu_(keys - rows - window + 1)
    return q.new_full((rows, padded), -torch.inf).masked_fill_(seen, 0)[:, :keys]


def twin_run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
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


def checked_attention(heads: int, kv_heads: int, size: int, device: torch.device, dtype: torch.dtype) -> Attention:
    """The fused kernels if they match the twin here: decoding, with a window, and across two runs."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(5, heads, size, generator=generator).to(device, dtype)
    k, v = torch.randn(2, kv_heads, RUN_KEYS + 700, size, generator=generator).to(device, dtype)
    samples = [(q[:1], k, v, None), (q, k, v, None), (q, k[:, :13], v[:, :13], 9)]
    return verified("attention", lambda: Attention(fused_run), Attention(twin_run), samples)
