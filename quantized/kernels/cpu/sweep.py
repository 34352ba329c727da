"""The loop nest that all CPU products share. A kernel supplies only what happens in one step along a row.

Each output is one accumulator that is fed in column order, so its value does not depend on how many tokens were
multiplied together, nor on the number of threads.
"""

import zlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, Protocol

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from quantized.kernels.cpu.vectors import I8, I64, Portable, Value, instruction_set

PANEL_ROWS = 24  # a thread's unit of work: few enough rows to stay in its cache while all tokens pass
PREFETCH_BYTES = 8192  # measured on Zen 4 and Zen 5: decoding loses a quarter or more of its speed with 512


class Operand:
    """A C-contiguous array, seen from generated code."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kind: Any, value: Value) -> None:
        self.b, array = builder, context.make_array(kind)(context, builder, value)
        self.data = builder.bitcast(array.data, I8.as_pointer())
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.row_bytes = builder.mul(array.itemsize, self.shape[-1])

    def row(self, index: Value) -> Value:
        return self.b.gep(self.data, [self.b.mul(index, self.row_bytes)])


class Steps(Protocol):
    """An inner loop. `left` is None on a whole step; on a row's last, it counts the columns that remain.

    A step may be in parts, each of which is used up before the next is decoded, to spare registers.
    """

    step_columns: int

    def weights(self, row: Value, step: Value, left: Value | None) -> Iterator[Any]: ...
    def activations(self, token: Value, step: Value, left: Value | None) -> Iterator[Any]: ...
    def accumulate(self, weights: Any, activations: Any, sums: Value) -> Value: ...


# (vector operations, the matrix's tensors, the activations, the number of columns)
MakeSteps = Callable[[Portable, list[Operand], Operand, Value], Steps]
_STEPS: dict[int, MakeSteps] = {}  # Numba can cache a kernel that closes over a number, but not over a function


def _emit_tile(v: Portable, steps: Steps, columns: Value, out: Operand, rows: list[Value], tokens: list[Value]) -> None:
    """Compute out[tokens, rows] with every accumulator in a register."""
    b = v.b
    sums = [[cgutils.alloca_once_value(b, v.floats(None)) for _ in rows] for _ in tokens]

    def advance(step: Value, left: Value | None) -> None:
        activations = [steps.activations(token, step, left) for token in tokens]
        for weights in zip(*(steps.weights(row, step, left) for row in rows), strict=True):
            for part, token_sums in zip(map(next, activations), sums, strict=True):
                for row_weights, slot in zip(weights, token_sums, strict=True):
                    b.store(steps.accumulate(row_weights, part, b.load(slot)), slot)

    whole, left = b.udiv(columns, I64(steps.step_columns)), b.urem(columns, I64(steps.step_columns))
    with cgutils.for_range(b, whole) as loop:
        advance(loop.index, None)
    with b.if_then(b.icmp_unsigned("!=", left, I64(0))):
        advance(whole, left)
    for (t, token), (r, row) in product(enumerate(tokens), enumerate(rows)):
        v.store(out.row(token), b.mul(row, I64(4)), v.reduce(b.fadd, b.load(sums[t][r])))


@intrinsic(prefer_literal=True)
def _tile(_: Any, key: Any, height: Any, width: Any, tensors: Any, x: Any, out: Any, place: Any) -> Any:
    """`height` rows, a stride apart, by `width` tokens. Where that overhangs the matrix, it repeats the last."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[Value]) -> None:
        operand, v = partial(Operand, context, b), instruction_set()(b)

        def run(first: Value, stride: Value, length: int, end: Value) -> list[Value]:
            numbers = (b.add(first, b.mul(stride, I64(i))) for i in range(length))
            return [v.call("llvm.smin.i64", I64, number, b.sub(end, I64(1))) for number in numbers]

        columns, row, stride, token = cgutils.unpack_tuple(b, values[6])
        matrix, result = list(map(operand, tensors, cgutils.unpack_tuple(b, values[3]))), operand(out, values[5])
        steps = _STEPS[key.literal_value](v, matrix, operand(x, values[4]), columns)
        rows = run(row, stride, height.literal_value, result.shape[1])
        _emit_tile(v, steps, columns, result, rows, run(token, I64(1), width.literal_value, result.shape[0]))

    return types.void(key, height, width, tensors, x, out, types.UniTuple(types.int64, 4)), generate


def product_kernel(name: str, make_steps: MakeSteps) -> Callable[..., None]:
    """A kernel that fills out [tokens, rows] from (tensors, activations, columns, out). The name keys its cache."""
    key = zlib.crc32(name.encode())
    _STEPS[key] = make_steps
    height, width = (3, 4) if instruction_set().registers > 16 else (2, 4)

    def sweep(tensors: Any, x: Any, columns: int, out: Any) -> None:
        tokens, rows = out.shape
        stride = -(-rows // height)
        for panel in prange(-(-rows // PANEL_ROWS)):
            first = np.int64(panel) * PANEL_ROWS
            for token in range(0, tokens - 1, width):
                for row in range(first, min(first + PANEL_ROWS, rows), height):
                    _tile(key, height, width, tensors, x, out, (columns, row, 1, token))
            if tokens % width == 1:
                # A lone token, as in decoding. Rows far apart share its loads, and each reads memory in one long run.
                for row in range(first // height, min((first + PANEL_ROWS) // height, stride)):
                    _tile(key, height, 1, tensors, x, out, (columns, row, stride, tokens - 1))

    return compiled(sweep, str(key))


def compiled(closure: Callable[..., None], variant: str) -> Callable[..., None]:
    """Each variant needs a name of its own, or two that were cached by different runs could share a symbol."""
    closure.__name__ = closure.__qualname__ = f"{closure.__name__}_{variant}_{_sources_digest()}"
    try:
        kernel: Callable[..., None] = njit(parallel=True, nogil=True, cache=True)(closure)
    except RuntimeError:  # there is nowhere to write a cache
        kernel = njit(parallel=True, nogil=True)(closure)
    return kernel


@cache
def _sources_digest() -> int:
    """Numba notices a change only to the file that a kernel is in, and ours are made from several."""
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))))


def launch(kernel: Callable[..., None], *arguments: object) -> None:
    """Run on as many threads as torch does. They share an OpenMP pool, which is slow to change size."""
    wanted = torch.get_num_threads()
    if numba.get_num_threads() != (threads := min(wanted, numba.config.NUMBA_NUM_THREADS)):  # of the calling thread
        numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # as it starts, Numba sets the pool to every logical CPU
        torch.set_num_threads(wanted)
    kernel(*map(_as_array, arguments))


def _as_array(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_as_array, value))
    return value.numpy() if isinstance(value, torch.Tensor) else value
