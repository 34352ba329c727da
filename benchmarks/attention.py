"""One decode step of one full-attention layer at the 30B's head shapes: the k5v4 cache against the exact one.

python -m benchmarks.attention [cpu|cuda]
"""

import sys
import time
from statistics import median

import torch

from benchmarks import synthetic
from glimmer_local.engine.target import Target
from glimmer_local.model.attention import checked_attention
from glimmer_local.model.cache import CacheLayout
from glimmer_local.model.config import read_config
from glimmer_local.options import LoadOptions
from glimmer_local.settings import Settings
from quantized.kvarn import Codec

CONTEXT, LAYERS, ROUNDS = 32_768, 13, 9  # all the layers take turns, so that none stays in a processor's cache
TEXT = read_config(Settings(synthetic.config(LAYERS, 1, text={"layer_types": ["full_attention"] * LAYERS}), "")).text


def filled(target, dtype, codec):
    like = torch.empty(0, dtype=target.dtype, device=target.where)
    attention = checked_attention(TEXT.heads, TEXT.kv_heads, TEXT.head_size, codec, like, exact=False)
    layers = CacheLayout(TEXT, CONTEXT + 16, dtype, codec).allocate(target.where, attention).layers
    rows = torch.randn(2, TEXT.kv_heads, CONTEXT, TEXT.head_size).to(like)
    for layer in layers:  # written directly, since a prefill would take minutes
        if codec:
            codec.seal(*rows[:, :, : layer._records.shape[1] * 128].float(), layer._records)
            layer._ring._rows.normal_()
        else:
            layer._rows[:, :, :CONTEXT] = rows
    return layers


def step_ms(layers, target, rows):
    q, k = (torch.randn(rows, n, TEXT.head_size).to(target.where, target.dtype) for n in (TEXT.heads, TEXT.kv_heads))
    started = time.perf_counter()
    outputs = [layer.attend(q, k, k, CONTEXT - 64) for layer in layers]
    outputs[-1].cpu()
    return 1000 * (time.perf_counter() - started) / LAYERS


@torch.inference_mode()
def main(device):
    target = Target.choose(LoadOptions(device=device))
    caches = {"k5v4": (target.cache_dtype, Codec(5, 4, 128)), "exact": (target.cache_dtype, None)}
    if not target.is_cuda:  # torch's flash kernel at its best, with nothing to widen
        caches["exact, float32"] = torch.float32, None
    caches = {name: filled(target, *cache) for name, cache in caches.items()}
    print("| Query positions | Cache | ms a layer | k5v4's speed against it |\n|---:|---|---:|---:|")
    for rows in (1, 16):
        rounds = [{name: step_ms(layers, target, rows) for name, layers in caches.items()} for _ in range(ROUNDS)]
        for name in caches:
            ratio = median(one[name] / one["k5v4"] for one in rounds)
            print(f"| {rows} | {name} | {median(one[name] for one in rounds):.2f} | {ratio:.2f} |")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "cpu")
