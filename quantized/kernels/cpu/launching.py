"""Compiling, caching and calling Numba kernels."""

import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from quantized.kernels.cpu.floats import ARITHMETIC
from quantized.kernels.fused import Launch


def compiled(
    closure: Callable[..., None], variant: str, threads: bool = True, exact: bool = False
) -> Callable[..., None]:
    """Each variant needs a name of its own, or two that were cached by different runs could share a symbol.

    With `exact`, the compiler keeps the order of sums and roundings.
    """
    closure.__name__ = closure.__qualname__ = f"{closure.__name__}_{variant}_{_sources_digest()}"
    make = partial(njit, parallel=threads, nogil=True, error_model="numpy", fastmath=not exact and ARITHMETIC)
    try:
        kernel: Callable[..., None] = make(cache=True)(closure)
    except RuntimeError:  # there is nowhere to write a cache
        kernel = make()(closure)
    return kernel


@cache
def _sources_digest() -> int:
    """Numba notices a change only to a kernel's own file, and ours are made from this folder and the formats."""
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.parents[1].glob("*.py"), *here.parents[1].glob("formats/*.py")])
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))


def share_threads() -> int:
    """Run on as many threads as torch does. They share an OpenMP pool, which is slow to change size."""
    wanted = torch.get_num_threads()
    if numba.get_num_threads() != (threads := min(wanted, numba.config.NUMBA_NUM_THREADS)):  # of the calling thread
        numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # as it starts, Numba sets the pool to every logical CPU
        torch.set_num_threads(wanted)
    return int(threads)


def launch(kernel: Callable[..., None], *arguments: object) -> None:
    share_threads()
    bound(kernel, *arguments)()


def bound(kernel: Callable[..., None], *arguments: object) -> Launch:
    return partial(kernel, *map(as_arrays, arguments))


def as_arrays(value: object) -> Any:
    if isinstance(value, tuple):
        return tuple(map(as_arrays, value))
    return value.numpy() if isinstance(value, torch.Tensor) else value


@intrinsic
def take_turn(_: Any, counter: Any) -> Any:
    """The next number from an int64 array of one. Cores differ in speed, so each takes work as it becomes free."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[Any]) -> Any:
        return b.atomic_rmw(
            "add", context.make_array(counter)(context, b, values[0]).data, ir.IntType(64)(1), "monotonic"
        )

    return types.int64(counter), generate
