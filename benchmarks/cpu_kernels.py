"""How fast the CPU kernels read one decoder block's weights, against a loop that does nothing but read them.

python -m benchmarks.cpu_kernels
NUMBA_CPU_NAME=znver3 NUMBA_CPU_FEATURES=+avx2,+fma,+f16c python -m benchmarks.cpu_kernels    # AVX2 on a newer CPU
"""

import time
from functools import partial
from statistics import median

import numba
import torch

from benchmarks import synthetic
from glimmer_local.model.config import read_config
from glimmer_local.model.decoder import Decoder
from glimmer_local.settings import Settings
from offload.bank import HostBank, Layout
from quantized.dense import Dense
from quantized.kernels.cpu.vectors import instruction_set
from quantized.kernels.select import Kernels
from quantized.nvfp4 import NVFP4

ROUNDS = 15
BLOCK = Decoder(read_config(Settings(synthetic.config(1, 1), "")).text).block_units()[0]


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


def random_blocks(kind, count):
    """The matrices of some real-sized blocks, in one bank far larger than any cache."""
    shapes = [*BLOCK.matrices.values()] * count
    storages = [kind.storage(*shape) for shape in shapes]
    layout = Layout(
        {f"{n}.{part}": (s.dtypes[0], s.shape) for n, parts in enumerate(storages) for part, s in parts.items()}
    )
    bank, generator = HostBank(layout.nbytes).bytes, torch.Generator().manual_seed(0)
    views = layout.views(bank)
    for name, view in views.items():
        view.view(-1).copy_(synthetic.random_values(name, view.shape, view.numel(), generator))
    return bank, [kind(**{part: views[f"{n}.{part}"] for part in parts}) for n, parts in enumerate(storages)]


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(kind, blocks):
    bank, matrices = random_blocks(kind, blocks)
    kernels = Kernels(torch.device("cpu"), torch.float32, exact=False)
    reads = [partial(read_all, bank.view(torch.int64).numpy(), torch.get_num_threads(), n) for n in (1, 4)]

    def multiply(tokens):
        calls = [
            partial(kernels.matmul_for(matrix, module in BLOCK.sensitive), torch.randn(tokens, matrix.shape[1]), matrix)
            for module, matrix in zip([*BLOCK.matrices] * blocks, matrices, strict=True)
        ]
        return lambda: [call() for call in calls]

    decode = multiply(1)
    rounds = [(min(map(seconds, reads)), seconds(decode)) for _ in range(1 + ROUNDS)][1:]
    limit, speed = (len(bank) / median(times) / 1e9 for times in zip(*rounds, strict=True))
    share = median(read / kernel for read, kernel in rounds)
    weights = sum(rows * columns for rows, columns in (matrix.shape for matrix in matrices))
    rates = [2 * tokens * weights / median(seconds(multiply(tokens)) for _ in range(3)) / 1e9 for tokens in (16, 256)]
    print(f"| {kind.__name__} | {limit:.1f} | {speed:.1f} | {share:.0%} | {rates[0]:.0f} | {rates[1]:.0f} |")


if __name__ == "__main__":
    print(f"{instruction_set().name}, {torch.get_num_threads()} threads, medians of {ROUNDS} alternating rounds\n")
    print("| Weights | Read loop, GB/s | 1 token, GB/s | Share | 16 tokens, GFLOP/s | 256 tokens, GFLOP/s |")
    print("|---|---:|---:|---:|---:|---:|")
    measure(NVFP4, blocks=3)
    measure(Dense, blocks=1)
