"""One decode step of one full-attention layer at the 30B's head shapes: the k5v4 cache against the exact one.

python -m benchmarks.attention [cpu|cuda]
"""

import sys
import time
from contextlib import closing
from statistics import median

import torch

from benchmarks import synthetic
from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.model.attention import checked_attention
from glimmer_local.model.buffers import ActivationLayout
from glimmer_local.model.cache import CacheLayout
from glimmer_local.model.config import read_config
from glimmer_local.options import LoadOptions
from glimmer_local.planning.target import Target
from quantized.kernels.fused import Attend, in_turn
from quantized.kvarn import TILE, Codec

CONTEXT, LAYERS, ROUNDS = 32_768, 13, 9  # all the layers take turns, so that none stays in a processor's cache
POSITION = CONTEXT - 64
TEXT = read_config(
    ConfigReader(synthetic.config(LAYERS, 1, text={"layer_types": ["full_attention"] * LAYERS}), "")
).text


def filled(target, dtype, codec):
    like = torch.empty(0, dtype=target.dtype, device=target.where)
    attention = checked_attention(TEXT.heads, TEXT.kv_heads, TEXT.head_size, codec, like)
    layers = CacheLayout(TEXT, CONTEXT + 16, dtype, codec).allocate(target.where, attention).layers
    rows = torch.randn(2, TEXT.kv_heads, CONTEXT, TEXT.head_size, device=target.where)
    for keys in (layer.keys for layer in layers):  # written directly, since a prefill would take minutes
        keys.rows.normal_()
        if codec:
            codec.seal(*rows[:, :, : keys.records.shape[1] * TILE], keys.records)
    return layers


def plain_step(layers, target, rows):
    q, k = (torch.randn(rows, n, TEXT.head_size).to(target.where, target.dtype) for n in (TEXT.heads, TEXT.kv_heads))
    return lambda: [layer.attend(q, k, k, POSITION) for layer in layers]


def graphed_step(layers, target, rows):
    """The fused kernels, replayed as decoding replays them."""
    from quantized.kernels.gpu.attention import attention

    work = ActivationLayout(TEXT, rows, target.dtype, on_gpu=True).allocate(target.where)
    for heads in (work.q, work.k, work.v):
        heads.normal_()
    place = torch.tensor([POSITION, rows], dtype=torch.int32, device=target.where)
    plain = dict(gate=None, rotation=None, eps=None, query_scale=1.0, interleaved=False)
    tensors = dict(q=work.q, k=work.k, v=work.v, out=work.attended, place=place, scratch=work.scratch)
    launches = [launch for layer in layers for launch in attention(Attend(keys=layer.keys, **tensors, **plain))]
    in_turn(launches)
    with closing(target.open()) as device:
        replay = device.capture(lambda: in_turn(launches))
    return lambda: (replay(), torch.cuda.synchronize())


def layer_ms(step):
    started = time.perf_counter()
    step()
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
        new_step = graphed_step if target.is_cuda else plain_step
        steps = {name: new_step(layers, target, rows) for name, layers in caches.items()}
        rounds = [{name: layer_ms(step) for name, step in steps.items()} for _ in range(ROUNDS)]
        for name in caches:
            ratio = median(one[name] / one["k5v4"] for one in rounds)
            print(f"| {rows} | {name} | {median(one[name] for one in rounds):.2f} | {ratio:.2f} |")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "cpu")
