"""How fast the CPU kernels read one decoder block's weights, against a loop that does nothing but read them.

python -m benchmarks.cpu_kernels [FORMAT...]
NUMBA_CPU_NAME=znver3 NUMBA_CPU_FEATURES=+avx2,+fma,+f16c python -m benchmarks.cpu_kernels    # AVX2 on a newer CPU
"""

import sys
import time
from functools import partial
from itertools import cycle
from math import prod
from statistics import median

import numba
import torch

from benchmarks import synthetic
from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.model.config import read_config
from glimmer_local.model.decoder import Decoder
from offload.bank import HostBank, Layout
from quantized.formats import ggml
from quantized.formats.dense import Dense
from quantized.formats.fp8 import FP8
from quantized.formats.int4 import Int4
from quantized.formats.int8 import Int8
from quantized.formats.matrix import Matrix, random_matrix
from quantized.formats.nf4 import NF4
from quantized.formats.nvfp4 import NVFP4
from quantized.kernels.cpu.vectors import instruction_set
from quantized.kernels.select import Kernels

FORMATS = {"NVFP4": NVFP4(), "INT4": Int4(), "NF4": NF4(), "FP4": NF4("fp4"), "FP8": FP8(), "int8": Int8()}
FORMATS |= {type(format).__name__: format for format in ggml.FORMATS.values()}
FORMATS |= {"bf16": Dense(), "F16": Dense(torch.float16)}
ROUNDS = 15
BLOCK = Decoder(read_config(ConfigReader(synthetic.config(1, 1), "")).text).block_units()[0]


@numba.njit(parallel=True)
def read_all(words, threads, streams):
    """Some CPUs read fastest with one stream a thread and some with several, so both are tried."""
    total = 0
    for thread in numba.prange(threads):
        share = len(words) // threads // 4
        mine = words[4 * share * thread : 4 * share * (thread + 1)]
        a, b, c, d = mine[:share], mine[share : 2 * share], mine[2 * share : 3 * share], mine[3 * share :]
        part = 0
        if streams == 1:
            for i in range(len(mine)):
                part += mine[i]
        else:
            for i in range(share):
                part += a[i] + b[i] + c[i] + d[i]
        total += part
    return total


def random_blocks(format):
    """The matrices of some real-sized blocks, in one bank far larger than any cache."""
    block_bytes = sum(s.nbytes for shape in BLOCK.matrices.values() for s in format.storage(*shape).values())
    shapes = [*BLOCK.matrices.values()] * -(-500_000_000 // block_bytes)
    storages = [format.storage(*shape) for shape in shapes]
    layout = Layout({f"{n}.{part}": stored for n, parts in enumerate(storages) for part, stored in parts.items()})
    bank = HostBank(layout.nbytes).bytes
    views = layout.views(bank)
    matrices = [Matrix(format, shapes[n], {p: views[f"{n}.{p}"] for p in parts}) for n, parts in enumerate(storages)]
    for matrix in matrices:
        for name, some in random_matrix(format, (64, matrix.shape[1])).tensors.items():
            whole, some = (tensor.view(-1).view(torch.uint8) for tensor in (matrix.tensors[name], some))
            whole.copy_(some.repeat(-(-len(whole) // len(some)))[: len(whole)])
    return bank, matrices


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def read_rate(bank):
    """In bytes a second."""
    reads = [partial(read_all, bank.view(torch.int64).numpy(), torch.get_num_threads(), n) for n in (1, 4)]
    return len(bank) / min(median(seconds(read) for _ in range(5)) for read in reads)


def measure(name):
    bank, matrices = random_blocks(FORMATS[name])
    kernels = Kernels(torch.device("cpu"), torch.float32, exact=False)
    reads = [partial(read_all, bank.view(torch.int64).numpy(), torch.get_num_threads(), n) for n in (1, 4)]

    def multiply(tokens, matrices=matrices):
        calls = [
            partial(
                kernels.matmul_for(m.format, m.shape[1], module in BLOCK.sensitive), torch.randn(tokens, m.shape[1]), m
            )
            for module, m in zip(cycle(BLOCK.matrices), matrices)
        ]
        return lambda: [call() for call in calls]

    decode = multiply(1)
    rounds = [(min(map(seconds, reads)), seconds(decode)) for _ in range(1 + ROUNDS)][1:]
    limit, speed = (len(bank) / median(times) / 1e9 for times in zip(*rounds, strict=True))
    share = median(read / kernel for read, kernel in rounds)
    one_block, weights = matrices[: len(BLOCK.matrices)], sum(map(prod, BLOCK.matrices.values()))
    rates = [2 * n * weights / median(seconds(multiply(n, one_block)) for _ in range(3)) / 1e9 for n in (16, 256)]
    print(f"| {name} | {limit:.1f} | {speed:.1f} | {share:.0%} | {rates[0]:.0f} | {rates[1]:.0f} |", flush=True)


if __name__ == "__main__":
    print(f"{instruction_set().name}, {torch.get_num_threads()} threads, medians of {ROUNDS} alternating rounds\n")
    print("| Weights | Read loop, GB/s | 1 token, GB/s | Share | 16 tokens, GFLOP/s | 256 tokens, GFLOP/s |")
    print("|---|---:|---:|---:|---:|---:|")
    for name in sys.argv[1:] or FORMATS:
        measure(name)
